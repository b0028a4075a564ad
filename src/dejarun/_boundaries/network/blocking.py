"""`socket.socket` and `ssl.SSLSocket`, once the program connects them. In a replay they stay unconnected.

The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

import errno
import io
import os
import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.native import interrupted
from dejarun._boundaries.network import exchanges, listeners, names
from dejarun._engine import context
from dejarun._engine.seam import TYPED, NotOnTape
from dejarun._patching.patch import patch_unless_passing_through
from dejarun._seal import audit
from dejarun._seal.tripwires import traffic

if TYPE_CHECKING:
    from dejarun._boundaries.network.connection import Connection

_attached: dict[int, tuple[weakref.ref[Any], Connection]] = {}  # by descriptor
_FAMILIES = (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)
# The kernel tunes these as it connects, and a client may cut its writes by them.
_SIZES = {
    (socket.SOL_SOCKET, socket.SO_SNDBUF): "send buffer",
    (socket.SOL_SOCKET, socket.SO_RCVBUF): "receive buffer",
    (socket.IPPROTO_TCP, socket.TCP_MAXSEG): "segment size",
}


def connection_of(file: Any, _attached: dict[int, Any] = _attached) -> Connection | None:
    """The taped connection of a socket, of a descriptor, or of anything that has one."""
    if not _attached:
        return None
    try:
        number = file if isinstance(file, int) else file.fileno()
        reference, connection = _attached[number]
    except (KeyError, OSError, ValueError, AttributeError, TypeError):
        return None
    sock = reference()
    return connection if sock is not None and sock.fileno() == number else None


def _is_taped(way: Any) -> bool:
    connection, lane = getattr(way, "_dejarun_connection", None) or connection_of(way), context.enclosing_lane()
    return connection is not None and lane is not None and connection.is_taped_for(lane)


def attach(sock: Any, connection: Connection) -> None:
    _attached[sock.fileno()] = weakref.ref(sock), connection


def detach(sock: Any, _attached: dict[int, Any] = _attached) -> None:
    _attached.pop(sock.fileno(), None)


def new_connection(address: Any) -> Connection:
    with context.passthrough():  # most programs have none, and need not import all this
        from dejarun._boundaries.network.connection import Connection

    return Connection(address)


def may_tape(sock: Any, address: Any) -> bool:
    is_valid = len(address) > 1 if isinstance(address, tuple) else sock.family == socket.AF_UNIX
    return sock.type == socket.SOCK_STREAM and sock.family in _FAMILIES and is_valid and names.follows()


def unreachable() -> OSError:
    return ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused (a host in ignore_hosts, during a replay)")


def install(module: ModuleType) -> None:
    if module is not socket:
        _patch_traffic(module.SSLSocket)
        return _patch_tls(module.SSLSocket)
    names.install()
    traffic.taped_by_boundaries.append(_is_taped)
    interrupted.patch_connecting(socket.socket)
    _patch_connecting(socket.socket)
    _patch_traffic(socket.socket)
    _patch_questions(socket.socket)
    _patch_closing(socket.socket)


def _patch(cls: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates what a method does on a taped socket. It is given the connection and the real method first."""

    def install(taped: Callable[..., Any]) -> None:
        find = connection_of  # at exit, this module's names may be gone

        @patch_unless_passing_through(cls, name, _attached)
        def _(real: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (connection := find(self)) is None:
                return real(self, *args, **kwargs)
            return taped(connection, real, self, *args, **kwargs)

    return install


def _patch_connecting(cls: Any) -> None:
    connect = cls.connect

    def taped(sock: Any, address: Any) -> None:
        connection = new_connection(address)
        exchange = connection.begin_opening("connect")

        def live() -> dict[str, Any]:
            try:
                connection.in_a_fork or connect(sock, address)
            except BlockingIOError as error:
                if error.errno != errno.EINPROGRESS:
                    raise
                return connection.link_up(exchange, sock) | {"getpeername": address, "pending": True}
            return connection.link_up(exchange, sock)

        try:
            facts = exchange.crossing.answer("open", live, TYPED)
        except BaseException as error:
            connection.close()
            raise unreachable() if isinstance(error, NotOnTape) else error from error.__cause__
        connection.opened(exchange, facts)
        attach(sock, connection)
        if facts.get("pending"):
            connection.is_connecting = True
            raise BlockingIOError(errno.EINPROGRESS, os.strerror(errno.EINPROGRESS))

    @patch_unless_passing_through(cls, "connect", _attached)
    def _(connect: Any, self: Any, address: Any, /) -> Any:
        if connection_of(self) is not None:  # asked again, to learn whether it has connected
            return _ask(self, "connect", lambda: connect(self, address)) or None
        if not may_tape(self, address):
            return connect(self, address)
        return None if listeners.pair_up(self, address, connect) else taped(self, address)

    @patch_unless_passing_through(cls, "connect_ex", _attached)
    def _(connect_ex: Any, self: Any, address: Any, /) -> Any:
        if connection_of(self) is not None:
            return _ask(self, "connect_ex", lambda: connect_ex(self, address))
        if not may_tape(self, address):
            return connect_ex(self, address)
        try:
            taped(self, address)
        except socket.gaierror:
            raise
        except OSError as error:
            return error.errno or errno.EAGAIN  # a time-out has no number
        return 0


def _ask(sock: Any, what: str, real: Callable[[], Any]) -> Any:
    """A question whose answer depends on how connecting went. With none on the tape, it went well."""
    connection, lane = connection_of(sock), names.taping()
    assert connection is not None
    if lane is None:
        return real() if connection.is_real else 0
    try:
        crossing = exchanges.begin_chore(lane, connection.question(what), is_needed=False)
        return crossing.answer("result", real if connection.is_real else lambda: 0, TYPED, last=True)
    except NotOnTape:
        return 0


def _receive(connection: Connection, sock: Any, size: int, flags: int) -> bytes:
    timeout = 0 if flags & socket.MSG_DONTWAIT else sock.gettimeout()
    try:
        if timeout == 0 != sock.gettimeout() and not (connection.has_input() or _is_readable(connection, sock)):
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        data = connection.receive(size, timeout, peek=bool(flags & socket.MSG_PEEK))
        while (
            flags & socket.MSG_WAITALL and len(data) < size and (more := connection.receive(size - len(data), timeout))
        ):
            data += more
    except BlockingIOError:
        if hasattr(sock, "_sslobj") and "version" in connection.facts:
            ssl = sys.modules["ssl"]
            raise ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "The operation did not complete (read)") from None
        raise
    return data


def _is_readable(connection: Connection, sock: Any) -> bool:
    with context.passthrough():
        return connection.is_real and connection.link is not None and connection.link.is_readable()


def _leave(connection: Connection, sock: Any, why: str) -> None:
    """The program is about to use a socket in a way that cannot be taped."""
    audit.connecting(f"{connection.address} {why}")
    detach(sock)


def _patch_traffic(cls: Any) -> None:
    def send(connection: Connection, real: Any, sock: Any, data: Any, flags: int = 0) -> int:
        connection.send(data := bytes(memoryview(data)), waits=connection.loop is None)
        return len(data)

    def recv(connection: Connection, real: Any, sock: Any, buflen: int = 1024, flags: int = 0) -> bytes:
        return _receive(connection, sock, buflen, flags)

    def recv_into(connection: Connection, real: Any, sock: Any, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer).cast("B")
        data = _receive(connection, sock, min(nbytes or len(view), len(view)), flags)
        view[: len(data)] = data
        return len(data)

    def read(connection: Connection, real: Any, sock: Any, len: int = 1024, buffer: Any = None) -> Any:
        return recv(connection, real, sock, len) if buffer is None else recv_into(connection, real, sock, buffer, len)

    def sendfile(connection: Connection, real: Any, sock: Any, *args: Any, **kwargs: Any) -> Any:
        return sock._sendfile_use_send(*args, **kwargs)

    def sendmsg(connection: Connection, real: Any, sock: Any, buffers: Any, ancillary: Any = (), *more: Any) -> Any:
        if not (ancillary := list(ancillary)):
            return send(connection, real, sock, b"".join(buffers))
        _leave(connection, sock, "that passes descriptors")
        return real(sock, buffers, ancillary, *more)

    def recvmsg(connection: Connection, real: Any, sock: Any, size: int, room: int = 0, flags: int = 0) -> Any:
        if not room or sock.family != socket.AF_UNIX or connection.buffer:
            return _receive(connection, sock, size, flags), [], 0, None
        _leave(connection, sock, "that passes descriptors")
        return real(sock, size, room, flags)

    def recvmsg_into(connection: Connection, real: Any, sock: Any, buffers: Any, *more: Any) -> Any:
        views = [memoryview(each).cast("B") for each in buffers]
        data, *rest = sock.recvmsg(sum(map(len, views)), *more)
        source = io.BytesIO(data)
        return sum(map(source.readinto, views)), *rest

    for method in (send, recv, recv_into, sendfile):
        _patch(cls, method.__name__)(method)
    _patch(cls, "sendall")(lambda *args: send(*args) and None)
    if cls is socket.socket:
        for method in (sendmsg, recvmsg, recvmsg_into):
            _patch(cls, method.__name__)(method)
        _patch(cls, "recvfrom")(lambda *args: (recv(*args), None))
        _patch(cls, "recvfrom_into")(lambda *args, **kwargs: (recv_into(*args, **kwargs), None))
    else:
        _patch(cls, "write")(send)
        _patch(cls, "read")(read)
        _patch(cls, "pending")(lambda connection, real, sock: len(connection.buffer))


def _patch_questions(cls: Any) -> None:
    def address(name: str, connection: Connection, real: Any, sock: Any) -> Any:
        return real(sock) if connection.is_real or name not in connection.facts else connection.facts[name]

    for name in ("getpeername", "getsockname"):
        _patch(cls, name)(partial(address, name))

    @_patch(cls, "getsockopt")
    def _(connection: Connection, real: Any, sock: Any, *args: Any) -> Any:
        if args == (socket.SOL_SOCKET, socket.SO_ERROR):
            return _ask(sock, "error", lambda: real(sock, *args))
        if args in _SIZES:
            return _ask(sock, _SIZES[args], lambda: real(sock, *args)) or real(sock, *args)
        return real(sock, *args)


def _patch_closing(cls: Any) -> None:
    @_patch(cls, "shutdown")
    def _(connection: Connection, real: Any, sock: Any, how: int) -> None:
        if connection.is_real:
            return real(sock, how)  # type: ignore[no-any-return]
        if how != socket.SHUT_WR:
            connection.shut()
        if connection.link is not None:
            with context.passthrough(), suppress(OSError):
                connection.link.socket.shutdown(how)  # type: ignore[attr-defined]

    @_patch(cls, "detach")
    def _(connection: Connection, real: Any, sock: Any) -> Any:
        _leave(connection, sock, "whose descriptor the program takes out of its socket")
        return real(sock)

    @_patch(cls, "_real_close")
    def _(connection: Connection, real: Any, sock: Any, detach: Any = detach, leaving: Any = sys.is_finalizing) -> None:
        detach(sock)
        try:
            if not leaving():
                connection.report_unseen_writes(sock)
                connection.close()
        finally:
            real(sock)


def _patch_tls(cls: Any) -> None:
    create = cls._create.__func__

    def _create(
        cls: Any, /, sock: Any, server_side: bool = False, do_handshake_on_connect: bool = True, **more: Any
    ) -> Any:
        if (connection := connection_of(sock)) is None:
            return create(cls, sock, server_side, do_handshake_on_connect, **more)
        number, is_real = sock.fileno(), connection.is_real
        detach(sock)
        try:
            with context.passthrough():
                secured = create(cls, sock, server_side, False, **more)
        except BaseException:
            if sock.fileno() == number:
                attach(sock, connection)
            raise
        attach(secured, connection)
        if is_real:
            with context.passthrough():
                connection.link_up(None, secured)
        secured.do_handshake_on_connect = do_handshake_on_connect
        if do_handshake_on_connect:
            try:
                secured.do_handshake()
            except (OSError, ValueError):
                secured.close()
                raise
        return secured

    cls._create = classmethod(_create)

    @_patch(cls, "do_handshake")
    def _(connection: Connection, real: Any, sock: Any, block: bool = False) -> None:
        from dejarun._boundaries.network.links import Tls

        def own() -> Any:
            connection.link.shake_hands(lambda: real(sock, block))  # type: ignore[union-attr]
            return sock

        if "version" not in connection.facts:
            exchange = connection.begin_opening("tls", tls := Tls(sock.context, sock.server_hostname))
            connection.opened(exchange, exchange.crossing.answer("open", lambda: connection.secure(tls, own), TYPED))

    @_patch(cls, "getpeercert")
    def _(connection: Connection, real: Any, sock: Any, binary_form: bool = False) -> Any:
        if connection.is_real:
            return real(sock, binary_form)
        return connection.facts.get("certificate" if binary_form else "getpeercert")

    def fact(name: str, connection: Connection, real: Any, sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        return real(sock, *args, **kwargs) if connection.is_real else connection.facts.get(name)

    for name in ("version", "cipher", "selected_alpn_protocol", "get_channel_binding"):
        _patch(cls, name)(partial(fact, name))

    @_patch(cls, "unwrap")
    def _(connection: Connection, real: Any, sock: Any) -> Any:
        return context.call_through(lambda: real(sock)) if connection.is_real else sock
