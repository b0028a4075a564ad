"""An event loop's ways to a socket: transports, the `sock_` methods, and `add_reader`. For asyncio and uvloop.

The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.network import blocking, names
from dejarun._boundaries.network.blocking import connection_of
from dejarun._boundaries.network.readiness import OF_A_LOOP
from dejarun._engine import context
from dejarun._engine.seam import TYPED, NotOnTape
from dejarun._patching.patch import patch_method, wrap

if TYPE_CHECKING:
    from dejarun._boundaries.network.connection import Connection
    from dejarun._boundaries.network.transports import Transport

_WATCHES = "_dejarun_socket_watches"  # the attribute of a loop that holds how to end each, by direction and descriptor


def install(module: ModuleType) -> None:
    if module is asyncio:
        selecting = asyncio.selector_events.BaseSelectorEventLoop
        owners: list[Any] = [asyncio.BaseEventLoop, asyncio.unix_events._UnixSelectorEventLoop, selecting]
        _mark_selectors()
    else:
        owners = [module.Loop] * 3
    names.patch_loop(owners[0])
    _patch_connection(owners[0], "create_connection", ("host", "port"))
    _patch_connection(owners[1], "create_unix_connection", ("path",))
    patch_method(owners[0], "start_tls", always=True)(_start_tls)
    patch_method(owners[2], "sock_connect", always=True)(_sock_connect)
    for name in ("recv", "recv_into"):
        patch_method(owners[2], f"sock_{name}", always=True)(partial(_sock_receive, name))
    _patch_sock_sendall(owners[2])
    for direction in ("reader", "writer"):
        _patch_watching(owners[2], direction)


def _mark_selectors() -> None:
    initialize = asyncio.selector_events.BaseSelectorEventLoop.__init__

    @wrap(asyncio.selector_events.BaseSelectorEventLoop, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        setattr(self._selector, OF_A_LOOP, True)

    if (running := asyncio._get_running_loop()) is not None and hasattr(running, "_selector"):
        setattr(running._selector, OF_A_LOOP, True)


async def _open(connection: Connection, name: str, tls: Any, own: Callable[[], Awaitable[dict[str, Any]]]) -> None:
    """A chore that makes or changes the link. In a recording `own` does that."""
    exchange = connection.begin_opening(name, tls)

    async def live() -> dict[str, Any]:
        if not connection.in_a_fork:
            return await own()
        facts = connection.link_up(exchange, None)
        return facts if tls is None else facts | connection.secure(tls, own)

    try:
        connection.opened(exchange, await exchange.crossing.answer_async("open", live, TYPED))
    except BaseException as error:
        if isinstance(error, NotOnTape) and name == "transport":
            return
        connection.close()
        raise blocking.unreachable() if isinstance(error, NotOnTape) else error from error.__cause__


def _tls(ssl: Any, hostname: Any) -> Any:
    from dejarun._boundaries.network.links import Tls

    if ssl is True:
        with context.passthrough():
            from ssl import create_default_context

            ssl = create_default_context()
            ssl.check_hostname = bool(hostname)
    return Tls(ssl, hostname or None) if ssl else None


def _patch_connection(cls: Any, name: str, places: tuple[str, ...]) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any, protocol_factory: Any, *args: Any, **options: Any) -> Any:
        given = dict(zip(places, args, strict=False)) | options
        address, sock = tuple(given.get(place) for place in places), options.get("sock")
        connection = None if sock is None else connection_of(sock)
        is_new = sock is None and None not in address and names.follows()
        if connection is None and not is_new:
            return await real(self, protocol_factory, *args, **options)
        with context.passthrough():
            from dejarun._boundaries.network import transports
        hostname = options.get("server_hostname")
        if connection is None:
            connection = blocking.new_connection(address if len(address) > 1 else address[0])
        else:
            connection.push_to(self, None)
            blocking.detach(sock)
        tls = _tls(options.get("ssl"), given.get("host") if hostname is None else hostname)

        async def own() -> dict[str, Any]:
            relay = transports.Relay(connection)
            await real(self, lambda: relay, *args, **options | ({"ssl": tls.context} if tls else {}))
            connection.link = relay
            return relay.facts()

        await _open(connection, "connect" if is_new else "tls" if tls else "transport", tls, own)
        protocol = protocol_factory()
        transport = transports.Transport(self, connection, protocol, None if connection.is_real else sock)
        transport.tls = tls
        transport.start()
        protocol.connection_made(transport)
        return transport, protocol


def is_taped(transport: Any) -> bool:
    return type(transport).__module__ == f"{__package__}.transports"


async def _start_tls(
    lane: object, real: Any, self: Any, transport: Any, protocol: Any, sslcontext: Any, **options: Any
) -> Any:
    if not is_taped(transport):
        return await real(self, transport, protocol, sslcontext, **options)
    taped: Transport = transport
    relay, tls = taped.relay, _tls(sslcontext, options.get("server_hostname"))

    async def own() -> dict[str, Any]:
        assert relay is not None
        relay.hold()
        relay.transport = await real(self, relay.transport, relay, sslcontext, **options)
        return relay.facts()

    if taped.connection.in_a_fork:
        taped.connection.push_to(self, None)
    await _open(taped.connection, "tls", tls, own)
    taped.tls = tls
    taped.set_protocol(protocol)
    taped.start()
    taped.resume_reading()
    return taped


async def _sock_connect(lane: object, real: Any, self: Any, sock: Any, address: Any) -> Any:
    if not blocking.may_tape(sock, address):
        return await real(self, sock, address)
    connection = blocking.new_connection(address)

    async def own() -> dict[str, Any]:
        await real(self, sock, address)
        return connection.link_up(None, sock)

    await _open(connection, "connect", None, own)
    blocking.attach(sock, connection)


async def _sock_receive(name: str, lane: object, real: Any, loop: Any, sock: Any, *args: Any, **options: Any) -> Any:
    if (connection := connection_of(sock)) is None:
        return await real(loop, sock, *args, **options)
    try:
        while not (connection.buffer or connection.has_ended or connection.error):
            came = loop.create_future()
            connection.push_to(loop, lambda _, came=came: came.done() or came.set_result(None))  # type: ignore[misc]
            await came
    finally:
        connection.push_to(loop, None)
    return getattr(sock, name)(*args, *options.values())


def _patch_sock_sendall(cls: Any) -> None:
    sendall = cls.sock_sendall

    async def really_send(loop: Any, connection: Connection, exchange: Any, sock: Any, raw: bytes) -> None:
        data = connection.bytes_for(exchange, raw)
        if connection.in_a_fork:
            return connection.go_online(exchange).send(data)
        with socket.fromfd(sock.fileno(), sock.family, sock.type) as untaped:
            untaped.setblocking(False)
            await sendall(loop, untaped, data)

    @wrap(cls, "sock_sendall")
    async def _(self: Any, sock: Any, data: Any) -> Any:
        if (connection := connection_of(sock)) is None:
            return await sendall(self, sock, data)
        connection.listen_on(self)
        for raw, request in connection.requests(bytes(data)) if data else ():
            if request.role == "aside":
                connection.send_aside(raw, request)
                continue
            exchange = connection.begin(raw, request)
            with suppress(NotOnTape):
                live = partial(really_send, self, connection, exchange, sock, raw)
                await exchange.crossing.answer_async("sent", live, optional=True)


class _Watch:
    """A callback of `add_reader` or `add_writer`. The loop calls it for as long as the connection is ready."""

    def __init__(self, loop: Any, connection: Connection, reads: bool, callback: Callable[[], object]) -> None:
        self._loop, self._connection, self._reads, self._callback = loop, connection, reads, callback
        self._is_wanted, self._is_due = True, False

    def start(self, number: int) -> None:
        connection = self._connection
        if self._reads:
            connection.push_to(self._loop, lambda _: self._call_soon())
        elif connection.is_connecting:
            self._task = self._loop.create_task(self._connected(number))
            return
        self._call_soon()

    async def _connected(self, number: int) -> None:
        async def writable() -> None:
            ready = self._loop.create_future()
            self._loop.add_writer(number, lambda: ready.done() or ready.set_result(None))
            try:
                await ready
            finally:
                self._loop.remove_writer(number)

        with suppress(NotOnTape):
            await self._connection.exchanges[-1].crossing.answer_async("writable", writable, optional=True)
        self._connection.is_connecting = False
        self._call_soon()

    def _call_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._call)

    def _is_ready(self) -> bool:
        connection = self._connection
        return self._is_wanted and (
            not self._reads or bool(connection.buffer or connection.has_ended or connection.error)
        )

    def _call(self) -> None:
        self._is_due = False
        if self._is_ready():
            self._callback()
        if self._is_ready():
            self._call_soon()

    def stop(self) -> None:
        self._is_wanted = False
        if self._reads:
            self._connection.push_to(self._loop, None)
        elif hasattr(self, "_task"):
            self._task.cancel()


def _patch_watching(cls: Any, direction: str) -> None:
    add, remove = getattr(cls, f"add_{direction}"), getattr(cls, f"remove_{direction}")

    def end(loop: Any, file: Any) -> bool:
        watches = vars(loop).get(_WATCHES)
        if not watches:
            return False
        number = next((key for key, (given, _) in watches.items() if key[0] == direction and given is file), None)
        with suppress(AttributeError, OSError, ValueError):
            number = number or (direction, file if isinstance(file, int) else file.fileno())
        if (found := watches.pop(number, None)) is not None:
            found[1].stop()
        return found is not None

    @wrap(cls, f"add_{direction}")
    def _(self: Any, fd: Any, callback: Callable[..., object], *args: Any) -> Any:
        if (connection := connection_of(fd)) is None or _is_a_links():
            return add(self, fd, callback, *args)
        end(self, fd)
        number = fd if isinstance(fd, int) else fd.fileno()
        watch = _Watch(self, connection, direction == "reader", lambda: callback(*args))
        vars(self).setdefault(_WATCHES, {})[direction, number] = fd, watch
        return watch.start(number)

    @wrap(cls, f"remove_{direction}")
    def _(self: Any, fd: Any) -> Any:
        return (not _is_a_links() and end(self, fd)) or remove(self, fd)


def _is_a_links() -> bool:
    """Whether the loop's method was called for the real side of a connection."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(str(__package__))
