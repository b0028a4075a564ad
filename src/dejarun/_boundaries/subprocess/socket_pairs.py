"""Socket pairs that the program shares with a child. They are taped as the pipes of `descriptors.py` are."""

import socket
import sys
from types import ModuleType
from typing import Any

from dejarun._boundaries.subprocess import descriptors
from dejarun._boundaries.subprocess.child import pipe_at
from dejarun._engine.context import here
from dejarun._patching.patch import read_into, wrap


class _End(socket.socket):
    """One end of a pair. Until the other is given to a child, it is a socket like any other."""

    __slots__ = ()

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        real = super().recv
        if (pipe := pipe_at(self)) is None:
            return real(size, flags)
        return pipe.child.crossing.answer(pipe.name, lambda: real(size, flags) or None) or b""

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> Any:
        if pipe_at(self) is None:
            return super().recv_into(buffer, nbytes, flags)
        return read_into(lambda size: self.recv(nbytes or size, flags), buffer)

    def send(self, data: Any, flags: int = 0, /) -> int:
        real = super().send
        if (pipe := pipe_at(self)) is None:
            return real(data, flags)
        count = pipe.child.crossing.answer("written", lambda: real(data, flags))
        pipe.child.crossing.send(pipe.name, bytes(memoryview(data).cast("B")[:count]))
        return count

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        real = super().sendall
        if (pipe := pipe_at(self)) is None:
            return real(data, flags)
        pipe.child.crossing.send(pipe.name, bytes(memoryview(data)), lambda: None)
        pipe.child.ask("written", lambda: real(data, flags))


_End.__module__ = _End.__name__ = _End.__qualname__ = "socket"  # as the program would see it without dejarun


def install(module: ModuleType) -> None:
    real = module.socketpair

    @wrap(module, "socketpair")
    def _(*args: Any, **kwargs: Any) -> Any:
        pair, lane = real(*args, **kwargs), here()
        if lane is None or lane.run.rules < 2 or sys._getframe(1).f_globals.get("__name__", "").startswith("asyncio."):
            return pair
        first, second = pair
        kind = first.family, first.type, first.proto
        ends = descriptors.note_pair(lane, "socket", (first.detach(), second.detach()))
        return tuple(_End(*kind, end) for end in ends)
