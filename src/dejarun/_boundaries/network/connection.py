"""One taped connection. Its replies are pulled by blocking reads, or pushed on an event loop.

In a recording and in a replay alike, the program gets the bytes that the protocol makes of each stored reply.
"""

from __future__ import annotations

import _thread
import errno
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.ambient.clock import real_monotonic
from dejarun._boundaries.concurrency.locks import in_order
from dejarun._boundaries.network import exchanges, replaying
from dejarun._boundaries.network.conversation import Conversation
from dejarun._boundaries.network.exchanges import Exchange
from dejarun._boundaries.network.links import SocketLink, would_block
from dejarun._engine import context
from dejarun._providers.protocols.base import END, MALFORMED, Request
from dejarun._seal import audit
from dejarun.ext import TYPED, Data, Lane, NotOnTape, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


BODY, PUSHED = "body", "response"  # the ops of replies: `body` when pulled, and `response.body` when pushed
_SLICE = 0.01  # seconds between looks, for a thread that waits for both the tape and a link
_HEAD = {"status": 200, "reason": "OK", "version": "WebSocket", "headers": []}


class Connection(Conversation):
    """Attributes: `buffer`, what has come and is unread; `has_ended` and `error`, how the server ended it."""

    def __init__(self, address: Any) -> None:
        super().__init__(address)
        self.buffer = bytearray()
        self.has_ended = self.is_connecting = False
        self.error: BaseException | None = None
        self.on_event: Callable[[str], None] | None = None  # called on the loop, while replies are pushed
        self._is_shut = False
        self._arrived: deque[Data] = deque()  # read from the link, and not yet an answer
        self._last_live: Exchange | None = None
        self._gate = _thread.allocate_lock()

    # Sending

    def opened(self, exchange: Exchange, facts: dict[str, Data]) -> None:
        """Note the answer to `begin_opening`."""
        self.facts |= facts
        if exchange.kept is not None:
            with context.passthrough():
                exchange.keep("open", TYPED.dump(facts))

    def send(self, data: bytes, waits: bool = True) -> None:
        """With `waits`, sending is a place in the order, and may fail."""
        for raw, request in self.requests(data) if data else ():
            if request.role == "aside":
                self.send_aside(raw, request)
            else:
                self._send(self.begin(raw, request), raw, waits)

    def _send(self, exchange: Exchange, raw: bytes, waits: bool) -> None:
        def live() -> Data:
            data = self.bytes_for(exchange, raw)
            self.go_online(exchange).send(data)
            return _HEAD if exchange.request.asks_model else None

        if not waits:
            return exchange.crossing.only_live(live)
        with suppress(NotOnTape):
            exchange.crossing.answer("head" if exchange.request.asks_model else "sent", live, optional=True)

    def send_aside(self, raw: bytes, request: Request) -> None:
        if self.link is not None and (self.in_a_fork or self.exchanges[-1].is_live):
            with context.passthrough():
                self.link.send(raw)

    def _began(self, exchange: Exchange) -> None:
        if exchange.is_live:
            self._last_live = exchange
        self.exchanges.append(exchange)
        if self.loop is not None:
            self._listen(exchange)
        for earlier in list(self.exchanges)[:-1]:
            if not (earlier.holds_replies or earlier.crossing.has_answer(BODY)):
                with suppress(ValueError):
                    self.exchanges.remove(earlier)
                earlier.crossing.close()
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):
            self._gate.release()

    def shut(self) -> None:
        """The program will read no more."""
        self._is_shut = True
        self._wake()

    def close(self) -> None:
        self.shut()
        self.on_event = None
        if self.link is not None:
            context.call_through(self.link.close)
        for exchange in list(self.exchanges):
            exchange.crossing.close()

    # Receiving, either way

    def _stored(self, data: bytes) -> list[Data]:
        """The answers for bytes from the link. Call it in `passthrough`."""
        if not data:
            return [END]
        unread = bytes(self.protocol.unread) if len(self.protocol.unread) < len(data) else None
        try:
            replies = self.protocol.replies(data)
        except Exception as error:
            return [self.give_up(error, unread, self.protocol.unread, data)]
        receiver = self._receiver()
        if receiver.request.role == "greeting":
            return self._scram.hidden(replies)  # type: ignore[no-any-return]
        for stored in replies if receiver.run is not None else ():
            with suppress(*MALFORMED):  # this teaches the redactor the secrets that only their names show
                receiver.run and receiver.run.redactor.data(self.protocol.contents(stored))
        return replies

    def _receiver(self) -> Exchange:
        """The exchange that a live reply belongs to."""
        holding = (each for each in list(self.exchanges) if each.holds_replies and each.is_live)
        return next(holding, None) or self._last_live or self.exchanges[-1]

    def _is_last(self, exchange: Exchange, stored: Data) -> bool:
        return exchange.holds_replies and self.protocol.ends_model_reply(stored)

    def _take(self, exchange: Exchange, op: str, stored: Data) -> None:
        if stored is None or stored == END:  # None ends an answer that `--set` gave
            self.has_ended |= stored == END
            return
        is_last, exchange.was_answered = self._is_last(exchange, stored), True
        data = self._scram.restored(self.protocol.wire(stored))
        self.buffer += data
        self.detect(data, from_client=False)
        if exchange.kept is not None:
            exchange.keep(op, stored)
            if self.protocol.takes_turns:
                exchanges.share_greetings(self.address, self._greetings)
        if is_last:
            exchange.holds_replies = False
            if self.in_a_fork and not exchange.is_live:
                self._missed += ((None, raw) for raw in self.protocol.retold(stored))
        if (unasked := self.protocol.unasked) is not None:
            self.protocol.unasked = None
            self._send(self.begin(b"", unasked), b"", waits=False)

    # Pulling

    def _with_answer(self) -> Exchange | None:
        return next((each for each in list(self.exchanges) if each.crossing.has_answer(BODY)), None)

    @property
    def is_real(self) -> bool:
        """Whether the program's own socket is the link, and is in use."""
        return not self.in_a_fork and self.link is not None and self.exchanges[-1].is_live

    @property
    def is_left_over(self) -> bool:
        """Whether it was opened by a replay that has ended, and so leads nowhere."""
        return self.link is None and self._opener is not None and self._opener.set_up().finished

    def is_idle(self, lane: Lane) -> bool:
        """Whether no reply is due to a step of this lane's run."""
        latest = self.exchanges[-1]
        return self.protocol.takes_turns and not (latest.is_step and latest.run is lane.run)

    def has_input(self) -> bool:
        """Whether a read would not wait, as far as the program's own descriptor does not show that."""
        if self.buffer or self.has_ended or self._arrived or self._with_answer() or self._is_shut:
            return True
        if not isinstance(self.link, SocketLink):
            return self.is_left_over
        with context.passthrough():
            return self.link.is_readable() if self.in_a_fork else self.link.has_unread

    def receive(self, size: int, timeout: float | None, peek: bool = False) -> bytes:
        if (lane := context.here()) is not None and not self.is_taped_for(lane):
            audit.connecting(self.address)
        while size and not (self.buffer or self.has_ended):
            if self.error is not None:
                raise self.error
            if self.on_event is not None:
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            self._pull(timeout)
        data = bytes(self.buffer[:size])
        if not peek:
            del self.buffer[:size]
        return data

    def _pull(self, timeout: float | None) -> None:
        if not self.is_real:
            self._wait_for_input(timeout)
        exchange: Exchange | None = self._with_answer()
        failure: list[BaseException] = []
        if exchange is None:
            if self.link is None or (self._is_shut and not self.is_real):
                self.has_ended = True
                return
            try:
                with context.passthrough():
                    while not self._arrived:
                        self._arrived += self._stored(self.link.receive())
            except BaseException as error:
                if self.in_a_fork and would_block(error):
                    return
                failure.append(error)
            exchange = self._receiver()

        def live() -> Data:
            if failure:
                raise failure.pop()
            return self._arrived.popleft()

        is_last = exchange.is_live and not failure and self._is_last(exchange, self._arrived[0])
        try:
            stored = exchange.crossing.answer(BODY, live, last=is_last)
        finally:
            if not exchange.is_step:  # a chore has no place in the order, and its thread needs one
                in_order("reply", lambda: None, lambda _: None)
        self._take(exchange, BODY, stored)

    def _wait_for_input(self, timeout: float | None) -> None:
        """Wait until the tape or a fork's link has something: another thread may have yet to send the request."""
        if self.has_input() or self._opener is None:
            return
        if timeout == 0:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        latest, lane = self.exchanges[-1], context.here()
        if latest.is_step and not latest.is_live and lane is not None and not lane.run.threaded:
            latest.crossing.answer(BODY, lambda: None)  # diverges, or waits as the recording did when it ended
        # Otherwise the tape says when a read timed out.
        times_out = self.in_a_fork or (self.protocol.takes_turns and not latest.is_step)
        deadline = real_monotonic() + timeout if timeout is not None and times_out else None
        while not self.has_input():
            left = -1 if deadline is None else deadline - real_monotonic()
            if deadline is not None and left <= 0:
                raise TimeoutError("timed out")
            with replaying.waiting(self._opener, for_the_world=self.link is not None and self.exchanges[-1].is_live):
                self._gate.acquire(timeout=_SLICE if self.in_a_fork and self.link is not None else left)

    # Pushing

    def push_to(self, loop: AbstractEventLoop, on_event: Callable[[str], None] | None) -> None:
        """Have replies come on a loop, or with None stop that."""
        self.on_event = on_event
        if on_event is not None:
            self.listen_on(loop)
        self._linked()

    def listen_on(self, loop: AbstractEventLoop) -> None:
        if self.loop is not loop:
            self.loop = loop
            for exchange in list(self.exchanges):
                self._listen(exchange)

    def _linked(self) -> None:
        if self.loop is not None and self.link is not None and not self.has_ended:
            with context.passthrough():
                self.link.push_to(self.loop, self.on_event and self.arrived)
        self._wake()

    def _listen(self, exchange: Exchange) -> None:
        exchange.push = exchange.crossing.listen(PUSHED, self.loop, partial(self._deliver, exchange))

    def arrived(self, found: bytes | Exception) -> None:
        """For the link to call, on the loop."""
        if isinstance(found, Exception):
            return self.tell("lost", values.dump_error(found))
        for stored in self._stored(found):
            self.tell(BODY, stored)

    def tell(self, event: str, value: Data = None) -> None:
        exchange = self._receiver()
        if exchange.push is not None:
            exchange.push(event, value, event == BODY and self._is_last(exchange, value))

    def _deliver(self, exchange: Exchange, event: str, value: Data) -> None:
        if event == BODY:
            self._take(exchange, f"{PUSHED}.{BODY}", value)
        elif event == "lost":
            self.error = value and values.load_error(value)
            self.has_ended |= value is None
        if self.on_event is not None:
            self.on_event(event)
