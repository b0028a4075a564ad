"""`http.client`, and so urllib, urllib3, requests, botocore and httplib2.

The cut is below the connection's own parsing, so responses and errors are made by the client in a replay too.
Its private names were checked against CPython 3.11 to 3.14, urllib3 1.26.5 and 2.8, and botocore from 1.34.
"""

from __future__ import annotations

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from dejarun._boundaries.http import http11
from dejarun.ext import PLAIN, Crossing, Lane, NotOnTape, here, http, patch_method

_CLIENT = "http.client"
_READ_SIZE = 1 << 16
_FLAGS = ("is_verified", "proxy_is_verified", "_has_connected_to_proxy")  # what urllib3 learns by connecting


class _NoSocket:
    """What a connection holds in a replay."""

    def __init__(self, peer: Any = None) -> None:
        self._peer = peer

    def getpeername(self) -> Any:
        return tuple(self._peer) if isinstance(self._peer, list) else self._peer or self._refuse()

    def settimeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def gettimeout(self) -> float | None:
        return getattr(self, "_timeout", None)

    def _nothing(self, *args: Any) -> None:
        pass

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        _note_raw_use()
        raise OSError(errno.ENOTCONN, "a connection from a replay has no socket")

    close = shutdown = setsockopt = _nothing
    send = sendall = recv = recv_into = getpeercert = getsockname = _refuse


def _note_raw_use() -> None:
    if (lane := here()) is not None:
        lane.run.uncaptured("the socket under an HTTP connection")


class _Exchange(io.RawIOBase):
    """One request on a connection, and the stream from which its response is parsed."""

    def __init__(self, crossing: Crossing, method: str, socket: Any) -> None:
        self.crossing = crossing
        self.socket = socket
        self._file: Any = None
        self._reader, self._writer = http11.ResponseReader(method, True), http11.ResponseWriter(method, True)
        self._unread = memoryview(b"")
        self._ended = False

    def makefile(self, *args: Any, **kwargs: Any) -> io.BufferedReader:
        """The file keeps the socket open after the connection has let go of it."""
        self.crossing.only_live(lambda: setattr(self, "_file", self.socket.makefile("rb", buffering=0)))
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    @property
    def _sock(self) -> Any:
        """As `socket.SocketIO` has it. Clients reach for it to lift a time-out, or to end a stream."""
        return self.socket

    def fileno(self) -> int:
        if not self._writer.is_framed:  # the client is taking the connection over, as Docker's does for a terminal
            _note_raw_use()
        return self.socket.fileno() if self._file is not None else super().fileno()

    def _receive(self) -> Any:
        while not self._reader.events:
            self._reader.feed(self._file.read(_READ_SIZE))
        return self._reader.events.popleft()[1]

    def _next(self) -> bytes:
        op = "body" if self._writer.in_body else "head"
        value = self.crossing.answer(op, self._receive, last=http11.is_end)
        self._ended = http11.is_end(value)
        data = self._writer.wire(value)
        # A client that has all it was promised reads no further, so the end is taken for it.
        return data + self._next() if self._writer.left == 0 and not self._ended else data

    def readinto(self, buffer: Any) -> int:
        while not self._unread and not self._ended:
            self._unread = memoryview(self._next())
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self.crossing.close()
        super().close()


def install(module: ModuleType) -> None:
    if module.__name__ == "urllib3.connection":
        return _patch_liveness(module.HTTPConnection)
    if module.__name__ == "urllib3.connectionpool":
        return _patch_dropped(module)
    connection = module.HTTPConnection
    _patch_connects(connection)
    connection.__init_subclass__ = classmethod(lambda cls, **_: _patch_connects(cls))
    _patch_send(connection, module.NotConnected)
    patch_method(connection, "getresponse", always=True)(_get_response)


def _origin(connection: Any) -> str:
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    scheme = "https" if connection.default_port == 443 else "http"
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return f"{scheme}://{host}" + ("" if port in (None, connection.default_port) else f":{port}")


def _patch_connects(cls: Any) -> None:
    """Patch a class and its subclasses. Each connects in a way of its own: through TLS, a proxy or a Unix socket."""
    if vars(cls).get("connect") is not None:
        patch_method(cls, "connect")(_connect)
    for subclass in cls.__subclasses__():
        _patch_connects(subclass)


def _connect(lane: Lane, real: Any, self: Any) -> None:
    failure: list[Exception] = []
    origin = _origin(self)  # urllib3 forgets its tunnel when that fails

    def attempt() -> dict[str, Any]:
        try:
            real(self)
        except Exception as error:
            failure.append(error)
        flags = {name: getattr(self, name) for name in _FLAGS if hasattr(self, name)}
        return {"failed": bool(failure), "flags": flags, "peer": _peer(self.sock)}

    try:
        outcome = lane.cross(http.connecting(origin), attempt, PLAIN)
    except NotOnTape:
        outcome = {"failed": False, "flags": {"is_verified": True}}
    vars(self).update((name, value) for name, value in outcome["flags"].items() if name in _FLAGS)
    if outcome["failed"]:
        try:
            http.fail_to_connect(lane, _CLIENT, origin, failure, {"connection": self})
        except NotOnTape:
            raise http.unreachable() from None
    if self.sock is None:
        self.sock = _NoSocket(outcome.get("peer"))


def _peer(socket: Any) -> Any:
    with suppress(AttributeError, OSError):
        return list(peer) if isinstance(peer := socket.getpeername(), tuple) else peer


def _blocks(connection: Any, data: Any) -> Iterator[bytes]:
    if hasattr(data, "read"):
        while block := data.read(connection.blocksize):
            yield block.encode("iso-8859-1") if isinstance(block, str) else block
        return
    try:
        yield bytes(memoryview(data))
    except TypeError:
        yield from data


def _patch_send(cls: Any, not_connected: type[Exception]) -> None:
    @patch_method(cls, "putrequest", always=True)
    def _(lane: Lane | None, real: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        self._dejarun_request, self._dejarun_exchange = http11.RequestReader(), None

    @patch_method(cls, "send", always=True)
    def _(lane: Lane | None, real: Any, self: Any, data: Any) -> None:
        reader = getattr(self, "_dejarun_request", None)
        if lane is None or reader is None:
            if type(self.sock) is _NoSocket:  # left over from a replay
                self.sock = None
            return real(self, data)  # type: ignore[no-any-return]
        if self.sock is None:
            if not self.auto_open:
                raise not_connected()
            self.connect()
        self._expect_header_set = False  # botocore would wait for an answer to a head that is not sent yet
        for block in _blocks(self, data):
            if self._dejarun_exchange is not None:
                self._dejarun_exchange.crossing.send("body", block, lambda: real(self, block))  # noqa: B023
            elif (request := reader.feed(block)) is not None:
                _send_request(self, lane, request, real)


def _send_request(connection: Any, lane: Lane, request: http11.Request, send: Any) -> None:
    url = request.url(_origin(connection))
    try:
        crossing = http.begin(lane, _CLIENT, request.method, url, request.headers, request.body)
    except NotOnTape:
        raise http.unreachable() from None
    connection._dejarun_exchange = current = _Exchange(crossing, request.method, connection.sock)
    connects = crossing.origin == "live" and lane.run.goes_live  # in a fork

    def transmit() -> None:
        if connects:
            current.socket = _connect_afresh(connection)
        send(connection, request.replaced(crossing.outgoing).raw)

    codec = PLAIN._replace(refs={"connection": connection})
    with suppress(NotOnTape):  # sending does not end the step, but a failure to connect does
        crossing.answer("sent", transmit, codec, last=connects and (lambda _: False), optional=lane.run.imported)


def _connect_afresh(connection: Any) -> Any:
    """Connect for a fork's live request. The tape says whether a connection is open, so the old one is not trusted."""
    old, connection.sock = connection.sock, None
    try:
        connection.connect()
        if old is not None and (timeout := old.gettimeout()) is not None:
            connection.sock.settimeout(timeout)
    except BaseException:
        if connection.sock is not None:
            connection.sock.close()
        connection.sock = _NoSocket()  # as a replay of this fork will have it
        raise
    finally:
        if old is not None:
            old.close()
    return connection.sock


def _get_response(lane: Lane | None, real: Any, self: Any) -> Any:
    current, reader = getattr(self, "_dejarun_exchange", None), getattr(self, "_dejarun_request", None)
    if current is None and reader is not None and lane is not None and (request := reader.rest()):
        _send_request(self, lane, request, sys.modules["http.client"].HTTPConnection.send)  # shorter than it said
        current = self._dejarun_exchange
    if current is None:
        return real(self)
    self._dejarun_request = self._dejarun_exchange = None
    own, make = vars(self).get("response_class"), self.response_class
    self.response_class = lambda socket, *args, **kwargs: make(current, *args, **kwargs)
    try:
        return real(self)
    finally:
        del self.response_class
        if own is not None:
            self.response_class = own


def _patch_liveness(cls: Any) -> None:
    """Tape whether the server has hung up, which urllib3 asks the socket."""
    if hasattr(cls, "is_connected"):
        real = cls.is_connected.fget
        cls.is_connected = property(lambda self: _is_connected(self, real))


def _patch_dropped(pools: Any) -> None:
    """As `_patch_liveness`, for urllib3 1.x, where it is the pool that asks."""
    if not hasattr(pools.HTTPConnection, "is_connected"):
        dropped = pools.is_connection_dropped
        pools.is_connection_dropped = lambda connection: not _is_connected(connection, lambda c: not dropped(c))


def _is_connected(connection: Any, real: Any) -> bool:
    def live() -> bool:
        return type(connection.sock) is not _NoSocket and bool(real(connection))

    lane = here()
    return live() if lane is None or connection.sock is None else lane.value("connected", live)
