"""The real side of a taped connection. A strict replay has none."""

from __future__ import annotations

import _socket
import errno
import os
import select
import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._engine import context
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_BLOCK = 1 << 16
_ACKNOWLEDGED = slice(120, 128)  # `tcpi_bytes_acked`, in Linux's `struct tcp_info`
_PATIENCE, _QUIET = 60.0, 0.05  # seconds: for a server to answer at all, and for it to have said everything


class Tls(NamedTuple):
    """How the program asked for TLS."""

    context: Any
    hostname: str | None


def would_block(error: BaseException) -> bool:
    return isinstance(error, BlockingIOError) or type(error).__name__ in ("SSLWantReadError", "SSLWantWriteError")


def tls_facts(secured: Any) -> dict[str, Data]:
    """What a program may ask of an `SSLSocket` or an `SSLObject`, by the names of their methods."""
    facts = {name: getattr(secured, name)() for name in ("version", "cipher", "selected_alpn_protocol", "getpeercert")}
    return facts | {"certificate": secured.getpeercert(True), "get_channel_binding": secured.get_channel_binding()}


def socket_facts(sock: Any) -> dict[str, Data]:
    facts: dict[str, Data] = {"family": int(sock.family)}
    for name in ("getsockname", "getpeername"):
        with suppress(OSError):
            facts[name] = getattr(sock, name)()
    return facts


def bytes_acknowledged(sock: Any) -> int:
    """At least so many bytes have reached the server. Only Linux tells, and only for TCP."""
    if sys.platform != "linux" or sock is None:
        return 0
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACKNOWLEDGED.stop)
    except (OSError, ValueError):
        return 0
    return int.from_bytes(info[_ACKNOWLEDGED], sys.byteorder) - 2  # opening and closing count as one each


class Link:
    """The real connection. Call all its methods in `passthrough`."""

    def send(self, data: bytes) -> None:
        raise NotImplementedError

    def receive(self) -> bytes:
        raise NotImplementedError

    def is_readable(self, timeout: float = 0) -> bool:
        return False

    def push_to(self, loop: AbstractEventLoop, arrived: Callable[[bytes | Exception], None] | None) -> None:
        """Have the loop pass on whatever comes, or with None stop that."""

    def close(self) -> None:
        """The program has closed its socket."""


class SocketLink(Link):
    """The program's own socket, which closes when the program drops it."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket: Callable[[], Any] = weakref.ref(sock)
        self._early = bytearray()  # read while waiting to write
        self._watched: tuple[AbstractEventLoop, int] | None = None

    @property
    def socket(self) -> Any:
        if (sock := self._socket()) is None or sock.fileno() < 0:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return sock

    def _wait(self, events: int, timeout: float | None) -> int:
        poller = select.poll()
        poller.register(self.socket.fileno(), events)
        return sum(found for _, found in poller.poll(None if timeout is None else timeout * 1000))

    def _read(self) -> bytes:
        sock = self.socket
        if (secured := getattr(sock, "_sslobj", None)) is None:
            return _socket.socket.recv(sock, _BLOCK)
        try:
            return secured.read(_BLOCK)  # type: ignore[no-any-return]
        except OSError as error:
            if type(error).__name__ == "SSLEOFError" and sock.suppress_ragged_eofs:
                return b""
            raise

    def receive(self) -> bytes:
        if not self._early:
            return self._read()
        data, self._early = bytes(self._early), bytearray()
        return data

    def send(self, data: bytes) -> None:
        """Send all of it, even on a socket that does not block: a step is whole."""
        sock, rest = self.socket, memoryview(data)
        secured = getattr(sock, "_sslobj", None)
        while rest:
            try:
                rest = rest[secured.write(rest) if secured else _socket.socket.send(sock, rest) :]
            except OSError as error:
                if not would_block(error):
                    raise
                if self._wait(select.POLLIN | select.POLLOUT, None) & select.POLLIN:  # the server may be waiting too
                    with suppress(OSError):
                        self._early += self._read()

    def is_readable(self, timeout: float = 0) -> bool:
        return self.has_unread or bool(self._wait(select.POLLIN, timeout))

    @property
    def has_unread(self) -> bool:
        """Whether something has come that the descriptor no longer shows."""
        secured = getattr(self._socket(), "_sslobj", None)
        return bool(self._early or (secured is not None and secured.pending()))

    def shake_hands(self, handshake: Callable[[], None]) -> None:
        while True:
            try:
                return handshake()
            except OSError as error:
                if not would_block(error):
                    raise
                if not self._wait(select.POLLIN if "Read" in type(error).__name__ else select.POLLOUT, _PATIENCE):
                    raise TimeoutError("The handshake operation timed out") from None

    def push_to(self, loop: AbstractEventLoop, arrived: Callable[[bytes | Exception], None] | None) -> None:
        if self._watched is not None:
            self._watched[0].remove_reader(self._watched[1])
            self._watched = None
        if arrived is None:
            return

        def read() -> None:
            while self._watched is not None:
                try:
                    found: bytes | Exception = self.receive()
                except OSError as error:
                    if would_block(error):
                        return
                    found = error
                if not found or isinstance(found, Exception):
                    self.push_to(loop, None)
                arrived(found)
                if not self.has_unread:
                    return

        self._watched = loop, self.socket.fileno()
        loop.add_reader(self._watched[1], read)
        if self.has_unread:
            loop.call_soon(read)

    def close(self) -> None:
        if self._watched is not None and not self._watched[0].is_closed():
            self.push_to(self._watched[0], None)


class ForkLink(SocketLink):
    """A fork's own socket. It goes to the host that the program named, and never to an address from the tape."""

    def __init__(self, target: Any) -> None:
        if isinstance(target, tuple):
            sock = socket.create_connection(target, _PATIENCE)
        else:
            sock = socket.socket(socket.AF_UNIX)
            sock.connect(target)
        super().__init__(sock)
        self._own(sock)

    def _own(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = lambda: sock

    def start_tls(self, tls: Tls) -> None:
        self.socket.settimeout(_PATIENCE)
        self._own(tls.context.wrap_socket(self.socket, server_hostname=tls.hostname))

    def discard_reply(self) -> bytes:
        """Read the reply to something that the tape has answered already."""
        reply = b""
        while self.is_readable(_QUIET if reply else _PATIENCE):
            try:
                if not (data := self.receive()):
                    break
                reply += data
            except OSError as error:
                if not would_block(error):
                    raise
        return reply

    def close(self) -> None:
        with context.passthrough():
            super().close()
            self._socket().close()
