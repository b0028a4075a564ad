"""The transport that an asyncio protocol gets for a taped connection, on asyncio's own loop and on uvloop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries.network import blocking, links
from dejarun._boundaries.network.connection import Connection
from dejarun._engine import context
from dejarun._providers.protocols.base import Request
from dejarun.ext import Divergence, NotOnTape

_HIGH_WATER = 1 << 16
_FACTS = {"peername": "getpeername", "sockname": "getsockname", "peercert": "getpeercert", "cipher": "cipher"}


class Relay(asyncio.Protocol, links.Link):
    """The link of a recording: the protocol of the real transport."""

    def __init__(self, connection: Connection) -> None:
        self.transport: Any = None
        self.is_full = self.is_lost = False
        self._connection = connection
        self._early: list[Callable[[], None]] | None = []  # what came before the program's protocol was there

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def _pass_on(self, action: Callable[[], None]) -> None:
        if self._early is not None:
            self._early.append(action)
        elif self._connection.link is self:
            context.call_through(action)

    def data_received(self, data: bytes) -> None:
        self._pass_on(lambda: self._connection.arrived(data))

    def eof_received(self) -> bool:
        self._pass_on(lambda: self._connection.arrived(b""))
        return self.transport.get_extra_info("sslcontext") is None

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self._pass_on(lambda: self._connection.arrived(error) if error else self._connection.tell("lost"))

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self._pass_on(lambda: self._connection.tell("drained"))

    def facts(self) -> dict[str, Any]:
        """What the program may ask about the real transport."""
        info = self.transport.get_extra_info
        facts = {"getpeername": info("peername"), "getsockname": info("sockname")}
        if (sock := info("socket")) is not None:
            facts["family"] = int(sock.family)
        return facts if (secured := info("ssl_object")) is None else facts | links.tls_facts(secured)

    def hold(self) -> None:
        self._early = self._early or []

    def push_to(self, loop: asyncio.AbstractEventLoop, arrived: Any) -> None:
        def release() -> None:
            early, self._early = self._early, None
            for action in early or ():
                self._pass_on(action)

        if arrived is not None and self._early is not None:
            loop.call_soon(release) if self._early else release()

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():  # the program is yet to hear of that
            self.transport.write(data)


class _Secured:
    """What a replay has in place of an `SSLObject`."""

    session, session_reused, server_side = None, False, False

    def __init__(self, facts: dict[str, Any], tls: links.Tls) -> None:
        self._facts, self.context, self.server_hostname = facts, tls.context, tls.hostname

    def compression(self) -> None:
        return None

    def getpeercert(self, binary_form: bool = False) -> Any:
        return self._facts["certificate" if binary_form else "getpeercert"]

    def __getattr__(self, name: str) -> Any:
        if name not in self._facts:
            raise AttributeError(name)
        return lambda *_: self._facts[name]


class _Socket:
    """The `socket` of a transport. Its options go to the real one, or to one that is not connected."""

    def __init__(self, transport: Transport, inner: Any) -> None:
        self._transport, self._inner = transport, inner

    def __getattr__(self, name: str) -> Any:
        facts = self._transport.connection.facts
        if name in ("getpeername", "getsockname") and name in facts:
            return lambda: facts[name]
        if name == "shutdown" and self._transport.relay is None:
            return lambda how: None
        return getattr(self._inner, name)

    def fileno(self) -> int:
        self._transport.shows_descriptor = True
        return self._inner.fileno()  # type: ignore[no-any-return]

    def dup(self) -> Any:
        """The copy takes the connection over. That is how clients started TLS before `start_tls`."""
        connection = self._transport.connection
        with context.passthrough():
            copy = self._inner.dup()
            if self._transport.relay is not None:
                connection.link_up(None, copy)
        self._transport.has_handed_over = True
        connection.push_to(self._transport._loop, None)
        blocking.attach(copy, connection)
        return copy


class Transport(asyncio.Transport):
    _start_tls_compatible = True

    def __init__(self, loop: Any, connection: Connection, protocol: Any, sock: Any = None) -> None:
        super().__init__()
        self.connection, self._loop, self._protocol = connection, loop, protocol
        self._dejarun_connection = connection  # for `blocking._is_taped`
        self.relay = connection.link if isinstance(connection.link, Relay) else None
        self.tls: links.Tls | None = None
        self.has_handed_over = self.shows_descriptor = self._has_just_written = False
        self._spare = sock  # the unconnected socket of a replay
        self._is_closing = self._is_lost = self._is_paused = self._is_full = self._told_of_end = False
        self._limits = (_HIGH_WATER // 4, _HIGH_WATER)
        self._unchecked = 0  # bytes written since the real transport was asked whether it is full

    def start(self) -> None:
        self.connection.push_to(self._loop, self._on_event)
        if self.connection.buffer:
            self._loop.call_soon(self._flush)

    def _really(self, method: str, *args: Any) -> Any:
        if self.relay is not None and not self.relay.is_lost:
            with context.passthrough(), suppress(RuntimeError):  # it is closed
                return getattr(self.relay.transport, method)(*args)

    # From the server

    def _on_event(self, event: str) -> None:
        if event == "drained" and self._is_full:
            self._is_full = False
            self._protocol.resume_writing()
        self._flush()
        if event == "lost":
            self._lose(self.connection.error)

    def _flush(self) -> None:
        connection = self.connection
        try:
            while connection.buffer and self.is_reading():
                if isinstance(self._protocol, asyncio.BufferedProtocol):
                    view = memoryview(self._protocol.get_buffer(len(connection.buffer))).cast("B")
                    if not (size := min(len(view), len(connection.buffer))):
                        raise RuntimeError("get_buffer() returned an empty buffer")
                    view[:size] = connection.buffer[:size]
                    del connection.buffer[:size], view
                    self._protocol.buffer_updated(size)
                else:
                    data, connection.buffer = bytes(connection.buffer), bytearray()
                    self._protocol.data_received(data)
            if connection.has_ended and self.is_reading() and not self._told_of_end:
                self._told_of_end = True
                if not self._protocol.eof_received() or self.tls is not None:
                    self.close()
        except Exception as error:
            if not isinstance(error, OSError | Divergence):
                details = {"exception": error, "transport": self, "protocol": self._protocol}
                self._loop.call_exception_handler({"message": "Fatal error: a call of the protocol failed.", **details})
            self._really("abort")
            self._lose(error)

    def _lose(self, error: BaseException | None) -> None:
        if self._is_lost:
            return
        self._is_lost = self._is_closing = True
        if not self.has_handed_over:
            self.connection.close()
        if self._spare is not None:
            self._spare.close()
        self._protocol.connection_lost(error)

    def is_reading(self) -> bool:
        return not (self._is_paused or self._is_closing)

    def pause_reading(self) -> None:
        if self.is_reading():
            self._is_paused = True
            self._really("pause_reading")

    def resume_reading(self) -> None:
        if self._is_paused and not self._is_closing:
            self._is_paused = False
            self._really("resume_reading")
            if self.connection.buffer or self.connection.has_ended:
                self._loop.call_soon(self._flush)

    # To the server

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data argument must be a bytes-like object, not {type(data).__name__!r}")
        if self._is_closing:
            return
        try:
            self.connection.send(bytes(data), waits=False)
        except Exception as error:  # this may be a task that nobody waits for
            self._is_closing = True
            self._loop.call_soon(self._lose, error)
            if isinstance(error, OSError):
                return
            raise
        self._has_just_written = True
        self._unchecked += len(data)
        if self._unchecked > _HIGH_WATER and not self._is_full:
            self._unchecked, crossing = 0, self.connection.exchanges[-1].crossing
            with suppress(NotOnTape):
                if crossing.answer("full", lambda: self.relay is not None and self.relay.is_full, optional=True):
                    self._is_full = True
                    self._protocol.pause_writing()

    def writelines(self, list_of_data: Any) -> None:
        self.write(b"".join(list_of_data))

    def can_write_eof(self) -> bool:
        return self.tls is None

    def write_eof(self) -> None:
        self._really("write_eof")
        if isinstance(link := self.connection.link, links.ForkLink):
            with context.passthrough(), suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._really("set_write_buffer_limits", high, low)
        high = high if high is not None else _HIGH_WATER if low is None else 4 * low
        self._limits = (high // 4 if low is None else low, high)

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._limits

    def get_write_buffer_size(self) -> int:
        """A client that holds the descriptor may write to it, past the tape, when it is told that nothing waits.

        So one byte waits after each write, until that is asked a second time.
        """
        waits, self._has_just_written = self.shows_descriptor and self._has_just_written, False
        return self._limits[1] if self._is_full else int(waits)

    def _end(self, method: str) -> None:
        """The real transport may have much to send yet, so the protocol hears of the end when that does."""
        was_closing, self._is_closing = self._is_closing, True
        if self._is_lost or (was_closing and method == "close"):
            return
        waits = False
        if not (was_closing or self.has_handed_over or self._loop.is_closed() or context.collecting()):
            lane = context.here()
            if self.shows_descriptor:
                self.connection.report_unseen_writes(self._really("get_extra_info", "socket"))
            if lane is None or self.connection.is_taped_for(lane):
                exchange = self.connection.begin(b"", Request("close", "close the transport", "chore", False))
                waits = self.relay is not None if exchange.is_live else exchange.crossing.has_answer("response.lost")
            else:
                waits = self.relay is not None
        self._really(method)
        if not waits and not (was_closing and self.relay is not None and not self.has_handed_over):
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon(self._lose, None)

    def close(self) -> None:
        self._end("close")

    def abort(self) -> None:
        self._end("abort")

    def is_closing(self) -> bool:
        return self._is_closing or self.connection.is_left_over

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    def get_protocol(self) -> Any:
        return self._protocol

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        facts, real = self.connection.facts, self.relay and self.relay.transport
        if name == "socket":
            if not real and self._spare is None:
                self._spare = socket.socket(facts.get("family", socket.AF_INET))
            return _Socket(self, real.get_extra_info(name) if real else self._spare)
        if real:
            return real.get_extra_info(name, default)
        if name in ("sslcontext", "ssl_object") and self.tls is not None:
            return self.tls.context if name == "sslcontext" else _Secured(facts, self.tls)
        return facts.get(_FACTS.get(name, ""), default)
