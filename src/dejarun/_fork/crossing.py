"""A crossing that a fork makes live. It is recorded as ever, while the rest of the replay goes on around it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun._engine import context
from dejarun._engine.changes import is_model
from dejarun._engine.record.crossing import LiveCrossing
from dejarun._engine.seam import PLAIN, Call, Codec, Listener
from dejarun._redaction import http
from dejarun._tape.records import Position
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._fork.policy import Fork

T = TypeVar("T")


class ForkedCrossing(LiveCrossing):
    def __init__(self, fork: Fork, begun: LiveCrossing, call: Call, outgoing: dict[str, Data] | None) -> None:
        vars(self).update(vars(begun))
        self._fork, self._call = fork, call
        self.outgoing = outgoing
        self._reply = b""
        self._head: dict[str, Data] = {}
        self._pieces: list[bytes] | None = [] if is_model(call.kind, call.request) else None

    def keep_reply(self) -> Callable[[], bytes]:
        """A function that gives the body of this HTTP call's reply, once that is whole."""
        self._pieces = []
        return lambda: self._reply

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._fork.in_flight.add(token := object())
        try:
            yield
        finally:
            self._fork.in_flight.discard(token)

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        self._fork.release_turn()
        with self._waiting():
            result = super().answer(op, live, codec, **options)
        self._raise_trouble()
        return result

    async def answer_async(
        self, op: str, live: Callable[[], Awaitable[T]], codec: Codec[T] = PLAIN, **options: Any
    ) -> T:
        with self._waiting():
            result = await super().answer_async(op, live, codec, **options)
        self._raise_trouble()
        return result

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        self._fork.in_flight.add(self)
        return super().listen(op, loop, deliver)

    def _raise_trouble(self) -> None:
        if self._fork.problem is not None and self._fork.divergence is not None:
            raise self._fork.divergence

    def write(self, op: str, value: Data, error: dict[str, Data] | None, last: bool, at: Position) -> None:
        super().write(op, value, error, last, at)
        if last:
            self._fork.in_flight.discard(self)
        if self._pieces is None:
            return
        if http.is_op(op, "head") and isinstance(value, dict):
            self._head = value
        elif isinstance(value, bytes):
            self._pieces.append(value)
        if last:
            body, self._pieces = b"".join(self._pieces), None
            with context.passthrough():
                self._reply = http.decode_body(self._head.get("headers"), body)
                self._read_reply(self._reply)

    def _read_reply(self, body: bytes) -> None:
        from dejarun import _providers
        from dejarun._providers import rewrite

        fork, request, status = self._fork, self.outgoing or self._call.request, self._head.get("status")
        asked = rewrite.requested_model(request)
        pinned = not fork.changes.model and asked in fork.changes.snapshots.values()
        if pinned and rewrite.is_unknown_model(status, body):
            alias = rewrite.requested_model(self._call.request)
            fork.trouble(
                f"the provider no longer offers {asked}, the snapshot that answered in the recording. Choose another, "
                f"as in --model {alias if alias != asked else 'NAME'}. An exact replay is not affected."
            )
            return
        try:
            sent = http.decode_body(request["headers"], request["body"])
            reading = _providers.read(request["url"], sent, status, self._head.get("headers"), body)
        except _providers.Unreadable:
            return
        if reading is not None:
            fork.asked_for = {call["name"] for call in reading.tool_calls}
            if pinned and reading.model not in (None, asked):
                fork.drift("miss", "", f"the live model was asked for {asked}, and answered as {reading.model}")
