"""Where telemetry's calls go, in place of the tape."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from dejarun._boundaries.network import exchanges
from dejarun._engine import context
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.run import Run
from dejarun._engine.seam import PLAIN, Call, Codec, Crossing, Lane, Listener, NotOnTape
from dejarun._engine.startup import Background
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")


class Untaped(Recorder):
    """In a recording: a recorder with no tape, so that each call is made and nothing is kept."""

    def __init__(self, run: Run) -> None:
        super().__init__(None, run.paths, run.settings, run.redactor)


class Sink(Background):
    """In a replay or a fork: a collector that accepts everything, so that no sender waits or tries again."""

    def begin(self, lane: Lane, call: Call) -> Crossing:
        return _Accepted(call) if call.kind == "http" else super().begin(lane, call)

    def refuse(self, message: str) -> NoReturn:
        raise PermissionError(f"dejarun refused {message}: a replay sends no telemetry")


class _Accepted(exchanges.Untaped):
    """An HTTP request that is answered with 200 and an empty message."""

    def __init__(self, call: Call) -> None:
        super().__init__(is_live=False)
        is_protobuf = any(
            name.lower() == "content-type" and "proto" in value for name, value in call.request["headers"]
        )
        content_type, content = ("application/x-protobuf", b"") if is_protobuf else ("application/json", b"{}")
        headers = [["content-type", content_type], ["content-length", str(len(content))]]
        self._answers: dict[str, list[Data]] = {
            "head": [{"status": 200, "reason": "OK", "version": "HTTP/1.1", "headers": headers}],
            "body": [content, None] if content else [None],
        }

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        if options.get("optional"):
            raise NotOnTape(op)
        left = self._answers.get(op)
        with context.passthrough():
            return codec.load(left.pop(0) if left else None)

    async def answer_async(
        self, op: str, live: Callable[[], Awaitable[T]], codec: Codec[T] = PLAIN, **options: Any
    ) -> T:
        return self.answer(op, cast("Callable[[], T]", live), codec, **options)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        for event, values in self._answers.items():
            for value in values:
                loop.call_soon(partial(deliver, event, value))
        return lambda event, value, last: None
