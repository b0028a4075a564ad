"""What children write to the standard output and error that they inherit.

A recording puts a channel in between, and copies from it as output comes. Each piece is taped with how many bytes the
program itself had written to that stream, which is all that a replay needs to put it in the same place.
"""

from __future__ import annotations

import _thread
import os
import posix
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Crossing, NotOnTape

_MOST_READS = 64  # at one go; more than a channel holds, so that an endless writer cannot hold up the program
_INPUT_MODES = (0, 3, 6)  # of `tcgetattr`: input flags, local flags, special characters
_CALL = Call("process", "output of children", {"output": "inherited"}, numbered=False, optional=True)


class _Piece(NamedTuple):
    child: str
    after: int  # bytes of the program's own
    epoch: int  # how often the program had waited for this child
    data: bytes


def write_all(fd: int, data: bytes | memoryview) -> None:
    while data:
        try:
            data = data[posix.write(fd, data) :]
        except BlockingIOError:
            import select

            select.select([], [fd], [])


class Output:
    """The two streams, for one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.lock = _thread.RLock()
        self.channels: list[Channel] = []
        self.relays: dict[str, Relay] = {}
        self._written = {1: 0, 2: 0}
        self._taped: dict[int, deque[_Piece]] = {1: deque(), 2: deque()}
        self._live: Crossing | None = None  # takes what real children write, if that is recorded

    def join(self, relay: Relay) -> None:
        with self.lock:
            if not self.relays:
                self.run.at_finish(self._finish)
                self._begin()
            self.relays[relay.name] = relay
            self._release()

    def _begin(self) -> None:
        with suppress(NotOnTape):
            crossing = self.run.root.begin(_CALL)
            self._live = crossing if crossing.origin == "live" else None
            while self._live is None:
                place: list[Any] = crossing.answer("place", list, optional=True)
                child, fd, after, epoch = place
                data = crossing.answer(f"{child}.{fd}", bytes, optional=True)
                self._taped[1 if fd == 1 else 2].append(_Piece(child, after, epoch, data))

    def copy(self, relay: Relay, fd: int, data: bytes) -> None:
        """Pass on what a real child wrote. The caller holds the lock."""
        if self._live is not None:
            self._live.answer("place", lambda: [relay.name, fd, self._written[fd], relay.epoch])
            self._live.answer(f"{relay.name}.{fd}", lambda: data)
        write_all(fd, data)

    def write(self, fd: int, write: Callable[[Any], int | None], data: Any) -> int | None:
        """The program's own write."""
        with self.lock:
            self.drain()
            written = write(data)
            self._written[fd] += written or 0
            self._release()
        return written

    def drain(self) -> None:
        for channel in list(self.channels):
            channel.drain()

    def _release(self) -> None:
        for fd, pieces in self._taped.items():
            while pieces and pieces[0].child in self.relays and pieces[0].after <= self._written[fd]:
                with suppress(OSError):
                    write_all(fd, pieces.popleft().data)

    def release_overdue(self, is_due: Callable[[_Piece], bool]) -> None:
        """Write the pieces that are due. After an edit, or with other buffering, the program may write less."""
        for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
            with self.lock:
                overdue = any(map(is_due, self._taped[fd]))
            if not overdue:
                continue
            with suppress(OSError, ValueError):
                if stream is not None:
                    stream.flush()
                with self.lock:
                    pieces = self._taped[fd]
                    self._taped[fd] = deque(piece for piece in pieces if not is_due(piece))
                    write_all(fd, b"".join(piece.data for piece in pieces if is_due(piece)))
                    self._release()

    def _finish(self) -> None:
        self.release_overdue(lambda piece: piece.child in self.relays)
        with self.lock, context.passthrough():
            for relay in self.relays.values():
                relay.close()
            for channel in list(self.channels):
                channel.hand_over()
            if self._live is not None:
                self._live.answer("end", lambda: None, last=True)


class Relay:
    """The inherited streams of one child, or of all the workers of a pool."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.name = ""
        self.epoch = 0
        self._channels: dict[int, Channel] = {}

    def instead_of(self, fd: int) -> int:
        """On the live side: the descriptor to give a child in place of `fd`, which is 1 or 2."""
        try:
            identity = posix.fstat(fd)
        except OSError:
            return fd
        for other, channel in self._channels.items():
            if os.path.samestat(posix.fstat(other), identity):  # one channel keeps the order of the two streams
                return channel.inlet
        channel = self._channels[fd] = Channel(self, fd)
        return channel.inlet

    def close(self) -> None:
        """Close the channels' inlets, once no more processes will be given these streams."""
        for channel in self._channels.values():
            channel.close_inlet()

    def start(self, name: str) -> None:
        self.name = name
        self.output.join(self)
        for channel in self._channels.values():
            channel.start()

    def catch_up(self) -> None:
        """Pass on what the child wrote. The program has waited for it, so that comes before all that follows."""
        with self.output.lock:
            self.output.drain()
            self.epoch += 1
        self.output.release_overdue(lambda piece: piece.child == self.name and piece.epoch < self.epoch)


class Channel:
    """The pipe, or pseudo-terminal, between a real child and a stream that it inherits."""

    def __init__(self, relay: Relay, target: int) -> None:
        import select  # importing it brings the socket boundary, which a program with no child can do without

        self._relay, self._target = relay, target
        self._modes: list[Any] | None = None
        self._open = True
        if os.isatty(target):
            self._open_terminal()
        if self._modes is None:
            self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        self._poller = select.poll()
        self._poller.register(self._outlet, select.POLLIN)
        self._started = False

    def _open_terminal(self) -> None:
        import termios

        with suppress(OSError, termios.error):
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
        while self._open:
            self._poller.poll()
            with self._relay.output.lock:
                self.drain()
        with self._relay.output.lock:  # `hand_over` may be giving it to `cat` just now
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
        """Copy changed input modes to the real terminal. An editor sets up the keyboard through its output."""
        if self._modes is None:
            return
        import termios

        with suppress(termios.error):
            if (now := termios.tcgetattr(self._outlet)) != self._modes:
                self._modes, real = now, termios.tcgetattr(self._target)
                for index in _INPUT_MODES:
                    real[index] = now[index]
                termios.tcsetattr(self._target, termios.TCSANOW, real)

    def _end(self) -> None:
        if self._open:
            self._open = False
            self._relay.output.channels.remove(self)

    def hand_over(self) -> None:
        """Have `cat` take over the copying as the run ends. A child that lives on would die of a broken pipe."""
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


def install(module: ModuleType) -> None:
    for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
        if stream is not None and not stream.closed:
            _count_writes(fd, getattr(stream.buffer, "raw", stream.buffer))


def _count_writes(fd: int, raw: Any) -> None:
    real = raw.write

    def write(data: Any, /) -> Any:
        lane = context.here()
        return real(data) if lane is None else lane.run.state(Output).write(fd, real, data)

    raw.write = write
