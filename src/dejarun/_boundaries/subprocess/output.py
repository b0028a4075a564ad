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
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Crossing, NotOnTape

if TYPE_CHECKING:
    from dejarun._boundaries.subprocess.channel import Channel

_CALL = Call("process", "output of children", {"output": "inherited"}, numbered=False, optional=True)


class _Piece(NamedTuple):
    child: str
    after: int  # bytes of the program's own
    epoch: int  # how often the program had waited for this child
    data: bytes


def write_all(fd: int, data: bytes) -> None:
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
        self._crossing: Crossing | None = None

    def join(self, relay: Relay) -> None:
        with self.lock:
            if not self.relays:
                self.run.at_finish(self._finish)
                self._begin()
            self.relays[relay.name] = relay
            self._release()

    @property
    def _records(self) -> bool:
        return not self.run.replaying or (self._crossing is not None and self._crossing.origin == "live")

    def _begin(self) -> None:
        with suppress(NotOnTape):
            crossing = self._crossing = self.run.root.begin(_CALL)
            while not self._records:
                place: list[Any] = crossing.answer("place", list, optional=True)
                child, fd, after, epoch = place
                data = crossing.answer(f"{child}.{fd}", bytes, optional=True)
                self._taped[1 if fd == 1 else 2].append(_Piece(child, after, epoch, data))

    def copy(self, relay: Relay, fd: int, data: bytes) -> None:
        """Pass on what a real child wrote. The caller holds the lock."""
        if self._crossing is not None and self._records:
            self._crossing.answer("place", lambda: [relay.name, fd, self._written[fd], relay.epoch])
            self._crossing.answer(f"{relay.name}.{fd}", lambda: data)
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
        """After an edit, or with other buffering, the program may not have written as much as it had."""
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
            if self._crossing is not None and self._records:
                self._crossing.answer("end", lambda: None, last=True)


class Relay:
    """The inherited streams of one child, or of all the workers of a pool."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.name = ""
        self.epoch = 0
        self._channels: dict[int, Channel] = {}

    def instead_of(self, fd: int) -> int:
        """On the live side: the descriptor to give a child in place of `fd`, which is 1 or 2."""
        from dejarun._boundaries.subprocess.channel import Channel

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
        """No more processes will be given these streams."""
        for channel in self._channels.values():
            channel.close_inlet()

    def start(self, name: str) -> None:
        self.name = name
        self.output.join(self)
        for channel in self._channels.values():
            channel.start()

    def catch_up(self) -> None:
        """The program has waited for the child, so what it wrote comes before all that follows."""
        with self.output.lock:
            self.output.drain()
            self.epoch += 1
        self.output.release_overdue(lambda piece: piece.child == self.name and piece.epoch < self.epoch)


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
