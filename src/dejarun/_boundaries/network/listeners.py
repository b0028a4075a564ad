"""Binding and listening. A replay does neither, and gives the program the recorded address.

A listener is harmless until somebody calls it. What a caller sends is not recorded, so that is left to the seal.
A thread that calls its own listener has only made a socket pair, and in a replay gets one.
"""

from __future__ import annotations

import _socket
import _thread
import os
import socket
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dejarun._engine import context
from dejarun._patching.patch import patch_unless_passing_through, wrap
from dejarun._seal import audit
from dejarun._seal.tripwires.traffic import pairs
from dejarun.ext import TYPED, Call, Lane, NotOnTape, here, patch_method

_CALLED = "called listener"  # a table of facts: the addresses at which the recording accepted a connection
_unbound: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # in a replay: a socket -> its recorded address


class _Listening(NamedTuple):
    """Attributes: `thread`, which began it; `callers`, its own: their addresses, or in a replay their peers."""

    thread: int
    callers: list[Any]


_listening: WeakKeyDictionary[Any, _Listening] = WeakKeyDictionary()


def install(module: ModuleType) -> None:
    if module.__name__ == "uvloop":
        for name in ("create_server", "create_unix_server"):
            _patch_native_server(module.Loop, name)
        return
    cls = module.socket
    _patch_bind(cls)
    patch_method(cls, "listen")(_listen)
    _patch_accept(cls)
    _patch_stand_ins(cls)


def _patch_bind(cls: Any) -> None:
    getsockname = cls.getsockname

    @patch_method(cls, "bind")
    def _(lane: Lane, bind: Any, self: Any, address: Any) -> Any:
        def live() -> Any:
            bind(self, address)
            return getsockname(self)

        if self.type != _socket.SOCK_STREAM:
            return bind(self, address)
        place = audit.address_text(address)
        try:
            bound = lane.cross(Call("socket", f"bind {place}", {"bind": place}, numbered=False, optional=True), live)
        except NotOnTape:
            return bind(self, address)
        if bound != getsockname(self):
            _unbound[self] = bound


def _refuse_if_called(lane: Lane, address: Any) -> None:
    if audit.address_text(address) in lane.run.facts(_CALLED):
        audit.serving(address)


def _note_call(lane: Lane, address: Any) -> None:
    lane.run.declare(_CALLED, audit.address_text(address), True)
    audit.serving(address)


def _listen(lane: Lane, real: Any, self: Any, *args: Any) -> None:
    _listening[self] = _Listening(_thread.get_ident(), [])
    if self in _unbound:
        _refuse_if_called(lane, self.getsockname())
        return _silence(self)
    if lane.run.replaying:  # a replay whose tape does not hold the binding
        audit.serving(self.getsockname())
    real(self, *args)


def _silence(sock: Any) -> None:
    """Swap in a descriptor that never becomes readable. A stream socket that is not connected always is."""
    quiet = _socket.socket(sock.family, _socket.SOCK_DGRAM)
    with context.passthrough():
        os.dup2(quiet.fileno(), sock.fileno(), inheritable=False)
    quiet.close()


def _patch_accept(cls: Any) -> None:
    real = cls.accept

    @wrap(cls, "accept")
    def _(self: Any) -> Any:
        if (lane := here()) is None or self not in _listening:
            return real(self)
        thread, callers = _listening[self]
        is_a_loops = sys._getframe(1).f_globals.get("__name__", "").startswith("asyncio.")
        if callers and thread == _thread.get_ident() and not is_a_loops:
            if self in _unbound:
                return callers[0], pairs[callers.pop(0)]
            end, caller = real(self)
            if caller in callers:
                callers.remove(caller)
                pairs[end] = None
            else:
                _note_call(lane, self.getsockname())
            return end, caller
        accepted = []

        def live() -> None:
            with context.passthrough():
                accepted.append(_nobody_calls(self) if self in _unbound else real(self))

        if is_a_loops:
            live()
        else:
            lane.run.turn(lane, "accept", live, lambda _: None)
        _note_call(lane, self.getsockname())
        return accepted[0]


def pair_up(sock: Any, address: Any, connect: Any) -> bool:
    """Connect a socket, if that is to a listener that this thread began."""
    if here() is None:
        return False
    for listener, (thread, callers) in list(_listening.items()):
        if thread == _thread.get_ident() and listener.fileno() >= 0 and listener.getsockname() == address:
            with context.passthrough():
                if listener in _unbound:
                    callers.append(_stand_in_pair(sock, address))
                    return True
                pairs[sock] = None
                try:
                    connect(sock, address)
                finally:
                    callers.append(sock.getsockname())
            return True
    return False


def _stand_in_pair(sock: Any, address: Any) -> Any:
    """Make a socket one end of a pair of Unix sockets, and give the other."""
    near, far = socket.socketpair()
    with near:
        os.dup2(near.fileno(), sock.fileno(), inheritable=False)
    sock.settimeout(sock.gettimeout())
    own = (address[0], 0, *address[2:]) if isinstance(address, tuple) else ""
    _unbound[sock], _unbound[far] = pairs[far], pairs[sock] = own, address
    return far


def _patch_stand_ins(cls: Any) -> None:
    """Make a replay's unbound sockets and pairs answer as the recorded ones did."""

    @patch_unless_passing_through(cls, "getsockname", _unbound)
    def _(real: Any, self: Any, unbound: Any = _unbound) -> Any:
        return unbound.get(self, real(self))

    @patch_unless_passing_through(cls, "getpeername", pairs)
    def _(real: Any, self: Any, pairs: Any = pairs) -> Any:
        peer = real(self)
        return pairs.get(self) or peer

    @patch_unless_passing_through(cls, "setsockopt", pairs)
    def _(real: Any, self: Any, level: int, /, *args: Any) -> None:
        if level != _socket.IPPROTO_TCP or not pairs.get(self):
            real(self, level, *args)


def _nobody_calls(sock: Any) -> Any:
    if sock.gettimeout() == 0:
        raise BlockingIOError
    _socket.socket.recv(sock, 1)  # times out, or waits for ever


def _patch_native_server(cls: Any, name: str) -> None:
    """uvloop listens and accepts in native code."""

    @patch_method(cls, name)
    async def _(lane: Lane, real: Any, self: Any, protocol_factory: Any, *args: Any, **options: Any) -> Any:
        crossing = lane.begin(Call("socket", name, {"serve": name}, numbered=False))
        addresses: list[Any] = []

        def protocol() -> Any:
            if addresses and here() is not None:
                _note_call(lane, addresses[0][1])
            return protocol_factory()

        def outcome() -> list[Any]:
            if isinstance(server, Exception):
                raise server
            return [(int(sock.family), sock.getsockname()) for sock in server.sockets]

        server: Any = None
        if crossing.origin == "live":  # not in `passthrough`, which the handlers of its connections would inherit
            try:
                server = await real(self, protocol, *args, **options)
            except Exception as error:
                server = error
        addresses += crossing.answer("result", outcome, TYPED, last=True)
        if server is None:
            _refuse_if_called(lane, addresses[0][1])
            server = await _idle_server(self, addresses)
        return server


async def _idle_server(loop: Any, addresses: list[Any]) -> Any:
    import asyncio

    class Server(asyncio.base_events.Server):
        def _start_serving(self) -> None:
            self._serving = True

        def close(self) -> None:
            self._sockets: Any = self._sockets and []  # uvloop has no `_stop_serving`, which is called for each
            super().close()
            for sock in sockets:
                with suppress(OSError):
                    sock.close()

    sockets = [socket.socket(family) for family, _ in addresses]
    _unbound.update({sock: address for sock, (_, address) in zip(sockets, addresses, strict=True)})
    server = Server(loop, sockets, asyncio.Protocol, None, 0, None)
    server._start_serving()
    return server
