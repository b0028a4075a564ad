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

from dejarun.ext import Call, Codec, Crossing, Lane, passthrough, patch_method
from dejarun.ext._internal import call_through
from dejarun.ext._sockets import named_by_libraries, taped_zeromq_sockets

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


def _line_of(lane: Lane, sock: Any) -> _Line | None:
    is_zeromq = isinstance(sock, sys.modules["zmq.sugar.socket"].Socket)
    return lane.run.state(taped_zeromq_sockets).get(sock.underlying) if is_zeromq else None


def install(module: ModuleType) -> None:
    if module.__name__ == "zmq.sugar.poll":
        patch_method(module, "zmq_poll")(_poll)
        return
    cls = module.Socket
    for verb in ("bind", "connect", "unbind", "disconnect"):
        _patch_address(cls, verb)
    patch_method(cls, "send")(_send)
    _patch_receiving(cls)
    patch_method(cls, "get")(_get_option)
    cls.getsockopt = cls.get
    patch_method(cls, "close")(_close)


def _patch_address(cls: Any, verb: str) -> None:
    @patch_method(cls, verb)
    def _(lane: Lane, real: Any, self: Any, addr: Any) -> Any:
        if lane.run.rules < 2 or not isinstance(addr, str) or addr.startswith("inproc:") or self.closed:
            return real(self, addr)
        lines = lane.run.state(taped_zeromq_sockets)
        if (line := lines.get(self.underlying)) is None:
            line = lines[self.underlying] = _Line(addr, self.get(_DESCRIPTOR))
            lane.run.state(named_by_libraries)[line.descriptor] = f"ZeroMQ {addr}"
        line.put_off.append(action := lambda: real(self, addr))
        try:
            lane.cross(line.call(verb, at=addr), lambda: line.really(lambda: None))
        except Exception:
            with suppress(ValueError):
                line.put_off.remove(action)
            raise
        leaving = getattr(self, f"_{verb}_cm", None)  # what `with socket.bind(...)` enters
        return leaving and leaving(addr)


def _send(
    lane: Lane, real: Any, self: Any, data: Any, flags: int = 0, copy: bool = True, track: bool = False, **more: Any
) -> Any:
    def live() -> Any:
        return real(self, data, flags, copy, track, **more)

    if (line := _line_of(lane, self)) is None or isinstance(data, str):  # pyzmq refuses text
        return live()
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
        sent = call_through(flush) if len(unsent) == 1 else tracker.load(None)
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

    @patch_method(cls, "recv")
    def _(lane: Lane, real: Any, self: Any, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        if (line := _line_of(lane, self)) is None:
            return real(self, flags, copy, track)
        content = receive(self, lane, line, flags, track)
        if copy:
            return content
        frame = sys.modules["zmq"].Frame(content, track=track)
        frame.more = line.has_more
        return frame

    if hasattr(cls, "recv_into"):

        @patch_method(cls, "recv_into")
        def _(lane: Lane, real_into: Any, self: Any, buffer: Any, /, *, nbytes: int = 0, flags: int = 0) -> int:
            if (line := _line_of(lane, self)) is None:
                return real_into(self, buffer, nbytes=nbytes, flags=flags)  # type: ignore[no-any-return]
            content, target = receive(self, lane, line, flags, False), memoryview(buffer).cast("B")
            size = min(nbytes or len(target), len(content))
            target[:size] = content[:size]
            return len(content)


def _get_option(lane: Lane, real: Any, self: Any, option: int) -> Any:
    if option not in (_RECEIVE_MORE, _EVENTS, _LAST_ENDPOINT) or self.closed or (line := _line_of(lane, self)) is None:
        return real(self, option)
    if option == _RECEIVE_MORE:
        return int(line.has_more)
    return lane.value(f"ZeroMQ option {int(option)}", lambda: real(self, option))


def _close(lane: Lane, real: Any, self: Any, linger: int | None = None) -> None:
    if (line := _line_of(lane, self)) is not None:
        del lane.run.state(taped_zeromq_sockets)[self.underlying]
        lane.run.state(named_by_libraries).pop(line.descriptor, None)
    real(self, linger)


def _poll(lane: Lane, real: Any, sockets: list[tuple[Any, int]], timeout: int = -1) -> Any:
    if not any(_line_of(lane, sock) for sock, _ in sockets):
        return real(sockets, timeout)
    # It gives a ZeroMQ socket back as it came, and any other file as its descriptor.
    names = [s if isinstance(s, int) or hasattr(s, "underlying") else s.fileno() for s, _ in sockets]

    def live() -> list[list[int]]:
        with passthrough():
            return [[names.index(ready), int(events)] for ready, events in real(sockets, timeout)]

    return [(names[index], events) for index, events in lane.run.turn(lane, "ZeroMQ ready", live, lambda r: r)]
