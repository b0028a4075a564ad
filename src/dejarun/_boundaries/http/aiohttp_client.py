"""aiohttp's client. Its protocol object talks to a transport of ours, and parses responses as ever.

Its private names were checked against aiohttp 3.8.3 and 3.14.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from dejarun import ext
from dejarun._boundaries.http import http11
from dejarun.ext import PLAIN, TYPED, Crossing, Divergence, Lane, NotOnTape, here, http, passthrough
from dejarun.ext._sockets import taping

_Push = Callable[[str, Any, bool], None]  # what `Crossing.listen` gives
_CLIENT = "aiohttp"
_FOR_A_WEBSOCKET = ContextVar("dejarun.websocket", default=False)  # its connection is taped as any other socket is


class _Relay(asyncio.Protocol):
    """Receives from the real transport, where there is one."""

    def __init__(self, connect: Callable[[], Awaitable[Any]], refs: dict[str, object]) -> None:
        self.transport: Any = None
        self.refs = refs
        self._connect = connect
        self._connecting: asyncio.Task[None] | None = None  # for one live request of a fork
        self._exchange: tuple[http11.ResponseReader, _Push] | None = None
        self._lost: list[Exception | None] = []

    async def connect(self) -> None:
        self.transport = (await self._connect()).transport
        self.transport.set_protocol(self)

    async def _connect_and_write(self, request: http11.Request, push: _Push) -> None:
        try:
            await self.connect()
        except Exception as error:
            push("refused", ext.values.dump_error(error, self.refs), True)
        else:
            self.transport.write(request.raw)

    def renewed(self) -> _Relay:
        """The relay for the next request. In a fork that may come from the tape, so no connection is kept for it."""
        if self._connecting is None:
            return self
        self.close(abort=False)
        return _Relay(self._connect, self.refs)

    def start(self, request: http11.Request, push: _Push) -> None:
        self._exchange = http11.ResponseReader(request.method), push
        if self.transport is None:  # the connection was made on the tape
            self._connecting = asyncio.get_running_loop().create_task(self._connect_and_write(request, push))
        elif self._lost:
            asyncio.get_running_loop().call_soon(self.connection_lost, self._lost.pop())
        else:
            self.transport.write(request.raw)

    def data_received(self, data: bytes) -> None:
        if self._exchange is not None:
            reader, push = self._exchange
            reader.feed(data)
            while reader.events:
                op, value = reader.events.popleft()
                push(op, value, http11.is_end(value))

    def connection_lost(self, error: Exception | None) -> None:
        if self._exchange is None:
            self._lost.append(error)
            return
        push = self._exchange[1]
        if error is None:
            self.data_received(b"")
        push("lost", error and ext.values.dump_error(error), False)

    def close(self, abort: bool) -> None:
        self._exchange = None
        if self._connecting is not None:
            with passthrough(), suppress(RuntimeError):  # the loop is closed
                self._connecting.cancel()
        if self.transport is not None:
            with passthrough():  # nobody waits for this, so TLS is not shut down politely
                abort = abort or self.transport.get_extra_info("sslcontext")
                self.transport.abort() if abort else self.transport.close()


class _Transport(asyncio.Transport):
    def __init__(self, lane: Lane, origin: str, protocol: Any, relay: _Relay) -> None:
        super().__init__()
        self._lane, self._origin, self._protocol, self._relay = lane, origin, protocol, relay
        self._loop = asyncio.get_running_loop()
        self._request = http11.RequestReader()
        self._crossing: Crossing | None = None
        self._upgraded = self._closing = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closing:
            return
        if self._upgraded and self._crossing is not None:
            self._crossing.send("body", bytes(data), lambda: self._relay.transport.write(data))
        elif (request := self._request.feed(bytes(data))) is not None:
            self._request = http11.RequestReader()
            try:
                self._send(request)
            except Divergence as divergence:  # this may be the writer's task, which nobody is waiting for
                self._protocol.set_exception(divergence)
                raise
        elif self._request.expects_continue():
            self._loop.call_soon(self._protocol.data_received, b"HTTP/1.1 100 Continue\r\n\r\n")

    def _send(self, request: http11.Request) -> None:
        url, lane = request.url(self._origin), here() or self._lane
        try:
            crossing = http.begin(lane, _CLIENT, request.method, url, request.headers, request.body)
        except NotOnTape:
            return self._end(http.unreachable())
        self._crossing, writer = crossing, http11.ResponseWriter(request.method)
        self._relay = self._relay.renewed()

        def deliver(event: str, value: Any) -> None:
            if self._closing:
                return
            if event == "lost":
                self._closing = True
                self._protocol.connection_lost(value and ext.values.load_error(value))
            elif event == "refused":
                self._protocol.set_exception(ext.values.load_error(value, self._relay.refs))
            elif data := writer.wire(value):
                self._upgraded |= event == "head" and value.get("status") == 101
                self._protocol.data_received(data)
                if isinstance(value, dict) and "wire" in value:
                    _fail_malformed_body(self._protocol)

        push = crossing.listen("response", self._loop, deliver)
        crossing.only_live(lambda: self._relay.start(request.replaced(crossing.outgoing), push))

    def _end(self, error: Exception | None, abort: bool = False) -> None:
        if not self._closing:
            self._closing = True
            self._relay.close(abort)
            if self._crossing is not None:
                self._crossing.close()
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon(self._protocol.connection_lost, error)

    def close(self) -> None:
        self._end(None)

    def abort(self) -> None:
        self._end(None, abort=True)

    def is_closing(self) -> bool:
        # A connection ends with its run, so that a session that outlives the run makes a new one.
        return self._closing or self._lane.run.finished

    def get_write_buffer_size(self) -> int:
        return 0

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        def live() -> Any:
            return None if self._relay.transport is None else self._relay.transport.get_extra_info(name)

        lane = here() if name in ("peername", "sockname", "peercert") else None
        found = live() if lane is None else lane.value(name, live, TYPED)
        return default if found is None else found

    def pause_reading(self) -> None:
        if self._relay.transport is not None:
            with passthrough():
                self._relay.transport.pause_reading()

    def resume_reading(self) -> None:
        if self._relay.transport is not None:
            with passthrough():
                self._relay.transport.resume_reading()


def _fail_malformed_body(protocol: Any) -> None:
    """Fail the reader of a malformed body. aiohttp's native parser does so only for one that comes with its head."""
    from aiohttp import ClientPayloadError

    error, payload = protocol.exception(), protocol._payload
    if error is not None and payload is not None and not payload.is_eof() and payload.exception() is None:
        payload.set_exception(ClientPayloadError(str(error)))


def install(module: ModuleType) -> None:
    @ext.patch_method(module.BaseConnector, "connect", always=True)
    async def _(lane: Lane | None, real: Any, self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        token = _FOR_A_WEBSOCKET.set(taping() is not None and req.headers.get("Upgrade", "").lower() == "websocket")
        try:
            return await real(self, req, *args, **kwargs)
        finally:
            _FOR_A_WEBSOCKET.reset(token)

    @ext.patch_method(module.BaseConnector, "_get", always=True)
    def _(lane: Lane | None, real: Any, self: Any, key: Any, *args: Any) -> Any:
        # A pooled connection from outside the run would pass the tape by, and one of ours is for the run alone.
        for protocol, _ in list(self._conns.get(key, ())):
            if _FOR_A_WEBSOCKET.get() or (type(protocol.transport) is _Transport) != (lane is not None):
                protocol.close()
        return real(self, key, *args)

    @ext.patch_method(module.TCPConnector, "_create_connection")
    @ext.patch_method(module.UnixConnector, "_create_connection")
    async def _(lane: Lane, real: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _FOR_A_WEBSOCKET.get():
            return await real(self, request, *args, **kwargs)
        origin = str(request.url.origin())
        relay = _Relay(lambda: real(self, request, *args, **kwargs), {"key": request.connection_key})
        failure: list[Exception] = []

        async def attempt() -> dict[str, Any]:
            try:
                await relay.connect()
            except Exception as error:
                failure.append(error)
            return {"failed": bool(failure)}

        with suppress(NotOnTape):
            if (await lane.cross_async(http.connecting(origin), attempt, PLAIN))["failed"]:
                http.fail_to_connect(lane, _CLIENT, origin, failure, relay.refs)
        protocol = self._factory()
        protocol.connection_made(_Transport(lane, origin, protocol, relay))
        return protocol
