"""pyzmq, whose sockets do their I/O in a native thread. It is how a program talks to a Jupyter kernel.

Each message that is sent is a step, and what is received afterwards answers it. Only the blocking primitives are
patched: pyzmq's sockets for asyncio and Tornado are built on those and on `add_reader`, which `watching.py` tapes.
A socket that has only `inproc:` addresses reaches nothing, and is left alone. Checked against pyzmq 25 to 27.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

from dejarun._boundaries.subprocess import watching
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.run import Lane, Run
from dejarun._engine.seam import Call, Codec, Crossing
from dejarun._patching.patch import wrap

T = TypeVar("T")
_SEND_MORE, _RECEIVE_MORE, _DESCRIPTOR, _EVENTS, _LAST_ENDPOINT = 2, 13, 14, 15, 32  # from zmq.h


class _Line:
    """The taped side of one native socket, which all its shadows share."""

    def __init__(self, address: str, descriptor: int) -> None:
        self.address, self.descriptor = address, descriptor
        self.frames: list[bytes] = []  # of a message that is being sent
        self.unsent: list[Callable[[], object]] = []  # sends those of them that a replay has kept back
        self.latest: Crossing | None = None  # what is received answers this
        self.has_more = False  # of a message that is being received
        self.put_off: list[Callable[[], object]] = []  # what a replay did not do to the native socket

    def really(self, action: Callable[[], T]) -> T:
        """Run `action` on the native socket. A fork that goes live here first binds and connects it."""
        while self.put_off:
            self.put_off.pop(0)()
        return action()

    def call(self, verb: str, numbered: bool = False, **request: Any) -> Call:
        return Call("socket", f"ZeroMQ {verb} {self.address}", {"zeromq": self.address, verb: True} | request, numbered)


def _lines(_: Run) -> dict[int, _Line]:
    """A run's taped sockets, by their native address."""
    return {}


def _found(sock: Any) -> tuple[Lane, _Line] | None:
    if (lane := here()) is None or not isinstance(sock, sys.modules["zmq.sugar.socket"].Socket):
        return None
    line = lane.run.state(_lines).get(sock.underlying)
    return None if line is None else (lane, line)


def is_taped(sock: Any) -> bool:
    """Whether this boundary answers for a socket. It may be asked from the live side."""
    lane = context.enclosing_lane()
    return lane is not None and sock.underlying in lane.run.state(_lines)


def install(module: ModuleType) -> None:
    if module.__name__ == "zmq.sugar.poll":
        return _patch_poll(module)
    for verb in ("bind", "connect", "unbind", "disconnect"):
        _patch_address(module.Socket, verb)
    _patch_sending(module.Socket)
    _patch_receiving(module.Socket)
    _patch_options(module.Socket)
    _patch_closing(module.Socket)


def _patch_address(cls: Any, verb: str) -> None:
    real = getattr(cls, verb)

    @wrap(cls, verb)
    def _(self: Any, addr: Any) -> Any:
        lane = here()
        if lane is None or lane.run.rules < 2 or not isinstance(addr, str) or addr.startswith("inproc:") or self.closed:
            return real(self, addr)
        lines = lane.run.state(_lines)
        if (line := lines.get(self.underlying)) is None:
            line = lines[self.underlying] = _Line(addr, self.get(_DESCRIPTOR))
            lane.run.state(watching.named_by_libraries)[line.descriptor] = f"ZeroMQ {addr}"
        line.put_off.append(action := lambda: real(self, addr))
        try:
            lane.cross(line.call(verb, at=addr), lambda: line.really(lambda: None))
        except Exception:
            with suppress(ValueError):
                line.put_off.remove(action)
            raise
        leaving = getattr(self, f"_{verb}_cm", None)  # what `with socket.bind(...)` enters
        return leaving and leaving(addr)


def _patch_sending(cls: Any) -> None:
    real = cls.send

    @wrap(cls, "send")
    def _(self: Any, data: Any, flags: int = 0, copy: bool = True, track: bool = False, **more: Any) -> Any:
        def live() -> Any:
            return real(self, data, flags, copy, track, **more)

        if (found := _found(self)) is None or isinstance(data, str):  # pyzmq refuses text
            return live()
        lane, line = found
        tracker = Codec(lambda _: None, lambda _: None if copy else sys.modules["zmq"].MessageTracker())
        frames, unsent = [*line.frames, bytes(memoryview(data))], [*line.unsent, live]
        line.frames, line.unsent = [], []  # a failure drops the message

        def flush() -> Any:
            results = [line.really(send) for send in unsent]
            unsent.clear()
            return results[-1]

        if not flags & _SEND_MORE:
            line.latest = lane.begin(line.call("send", numbered=True, frames=frames))
            return line.latest.answer("sent", flush, tracker, last=True)
        # Nothing leaves before the last frame, and only the first can be refused.
        if len(frames) == 1:
            sent = lane.cross(line.call("start"), flush, tracker)
        else:
            sent = context.call_through(flush) if len(unsent) == 1 else tracker.load(None)
        line.frames, line.unsent = frames, unsent
        return sent


def _patch_receiving(cls: Any) -> None:
    real = cls.recv

    def receive(sock: Any, lane: Lane, line: _Line, flags: int, track: bool) -> bytes:
        def live() -> list[Any]:
            frame = line.really(lambda: real(sock, flags, True, track))
            return [frame, bool(sock.get(_RECEIVE_MORE))]

        if line.latest is None:
            line.latest = lane.begin(line.call("receive", numbered=True))
        frame, line.has_more = line.latest.answer("received", live, last=lambda result: not result[1])
        return frame  # type: ignore[no-any-return]

    @wrap(cls, "recv")
    def _(self: Any, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        if (found := _found(self)) is None:
            return real(self, flags, copy, track)
        content = receive(self, *found, flags, track)
        if copy:
            return content
        frame = sys.modules["zmq"].Frame(content, track=track)
        frame.more = found[1].has_more
        return frame

    if (real_into := getattr(cls, "recv_into", None)) is not None:

        @wrap(cls, "recv_into")
        def _(self: Any, buffer: Any, /, *, nbytes: int = 0, flags: int = 0) -> int:
            if (found := _found(self)) is None:
                return real_into(self, buffer, nbytes=nbytes, flags=flags)  # type: ignore[no-any-return]
            content, target = receive(self, *found, flags, False), memoryview(buffer).cast("B")
            size = min(nbytes or len(target), len(content))
            target[:size] = content[:size]
            return len(content)


def _patch_options(cls: Any) -> None:
    real = cls.get

    def get(self: Any, option: int) -> Any:
        if option not in (_RECEIVE_MORE, _EVENTS, _LAST_ENDPOINT) or self.closed or (found := _found(self)) is None:
            return real(self, option)
        lane, line = found
        if option == _RECEIVE_MORE:
            return int(line.has_more)
        return lane.value(f"ZeroMQ option {int(option)}", lambda: real(self, option))

    cls.get = cls.getsockopt = get


def _patch_closing(cls: Any) -> None:
    real = cls.close

    @wrap(cls, "close")
    def _(self: Any, linger: int | None = None) -> None:
        if (found := _found(self)) is not None:
            lane, line = found
            del lane.run.state(_lines)[self.underlying]
            lane.run.state(watching.named_by_libraries).pop(line.descriptor, None)
        real(self, linger)


def _patch_poll(module: ModuleType) -> None:
    real = module.zmq_poll

    def zmq_poll(sockets: list[tuple[Any, int]], timeout: int = -1) -> list[tuple[Any, int]]:
        if (found := next(filter(None, (_found(sock) for sock, _ in sockets)), None)) is None:
            return real(sockets, timeout)  # type: ignore[no-any-return]
        # It gives a ZeroMQ socket back as it came, and any other file as its descriptor.
        names = [s if isinstance(s, int) or hasattr(s, "underlying") else s.fileno() for s, _ in sockets]

        def live() -> list[list[int]]:
            with context.passthrough():
                return [[names.index(ready), int(events)] for ready, events in real(sockets, timeout)]

        lane = found[0]
        return [(names[index], events) for index, events in lane.run.turn(lane, "ZeroMQ ready", live, lambda r: r)]

    vars(module)["zmq_poll"] = zmq_poll
