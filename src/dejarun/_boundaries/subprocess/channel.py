"""While recording: the pipe, or pseudo-terminal, between a real child and a stream that it inherits."""

from __future__ import annotations

import _thread
import os
import posix
import select
import termios
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dejarun._engine import context

if TYPE_CHECKING:
    from dejarun._boundaries.subprocess.output import Relay

_MOST_READS = 64  # at one go; more than a channel holds, so that an endless writer cannot hold up the program
_INPUT_MODES = (0, 3, 6)  # of `tcgetattr`: input flags, local flags, special characters


class Channel:
    def __init__(self, relay: Relay, target: int) -> None:
        self._relay, self._target = relay, target
        self._modes: list[Any] | None = None
        self._open = True
        if os.isatty(target):
            with suppress(OSError, termios.error):
                self._open_terminal()
        if self._modes is None:
            self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        self._started = False

    def _open_terminal(self) -> None:
        modes, size = termios.tcgetattr(self._target), termios.tcgetwinsize(self._target)
        self._outlet, self.inlet = os.openpty()
        modes[1] &= ~termios.OPOST  # the real terminal translates line ends
        termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
        termios.tcsetwinsize(self.inlet, size)
        self._modes = termios.tcgetattr(self.inlet)

    def close_inlet(self) -> None:
        inlet, self.inlet = self.inlet, -1
        if inlet >= 0:
            posix.close(inlet)

    def __del__(self) -> None:
        if not self._started:  # the child could not be started
            posix.close(self._outlet)

    def start(self) -> None:
        self._started = True
        self._relay.output.channels.append(self)
        _thread.start_new_thread(self._copy, ())

    def _copy(self) -> None:
        context.PASSTHROUGH.set(True)
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        while self._open:
            poller.poll()
            with self._relay.output.lock:
                self.drain()
        posix.close(self._outlet)

    def drain(self) -> None:
        """Copy what has come so far. The caller holds the lock."""
        for _ in range(_MOST_READS):
            if not self._open:
                return
            try:
                data = posix.read(self._outlet, 1 << 16)
                self._mirror_modes()
                self._relay.output.copy(self._relay, self._target, data) if data else self._end()
            except BlockingIOError:
                return
            except OSError:  # a terminal's end of file; or nobody reads our stream, which the child learns in turn
                self._mirror_modes()
                self._end()

    def _mirror_modes(self) -> None:
        """An editor sets up the keyboard through its output."""
        with suppress(termios.error):
            if self._modes is not None and (now := termios.tcgetattr(self._outlet)) != self._modes:
                self._modes, real = now, termios.tcgetattr(self._target)
                for index in _INPUT_MODES:
                    real[index] = now[index]
                termios.tcsetattr(self._target, termios.TCSANOW, real)

    def _end(self) -> None:
        if self._open:
            self._open = False
            self._relay.output.channels.remove(self)

    def hand_over(self) -> None:
        """The run is ending. A child that lives on would die of a broken pipe, so `cat` takes over the copying."""
        self.drain()
        if self._open:
            self._end()
            os.set_blocking(self._outlet, True)
            actions = [
                (os.POSIX_SPAWN_DUP2, self._outlet, 0),
                (os.POSIX_SPAWN_DUP2, self._target, 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            ]
            with suppress(OSError):  # a group of its own, since conda's Pythons have no `setsid` here
                os.posix_spawnp("cat", ["cat"], {}, file_actions=actions, setpgroup=0)
