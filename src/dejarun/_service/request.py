"""One request, as the wrappers of functions and apps see it, whether it is being recorded or replayed."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol, TypeVar

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Crossing, Lane, Listener, NotOnTape
from dejarun._tape.records import RESPONSE, RESPONSE_HEAD
from dejarun._values import Data

T = TypeVar("T")
_started_by = ContextVar[object]("started_by", default=None)  # tasks and callbacks inherit their request's mark


class Host(Protocol):
    """The service that records, or the replay."""

    def open(self, describe: Callable[[], Call]) -> Handling | None:
        """Start a request's run, whose first step is the request. None if it is to go unrecorded."""

    def warn(self, message: str) -> None:
        """Say something at once, and only once."""

    def note_lifespan(self) -> Run:
        """The server has begun an ASGI lifespan. Returns the run that takes its set-up."""

    def close(self) -> None:
        """The service is shutting down. Safe to repeat."""


def is_within_a_request() -> bool:
    lane = context.enclosing_lane()
    return lane is not None and lane.run.is_request and not lane.run.finished


class Handling:
    """One request. `with` runs a stretch of the program in the request's run. Stretches must not nest or overlap."""

    def __init__(self, run: Run, call: Call, on_end: Callable[[Handling, BaseException | None], None]) -> None:
        self.run, self.name = run, call.name
        self.status: int | None = None
        self.responded: list[tuple[str, Data]] | None = None if not run.replaying else []
        self._on_end, self._ended = on_end, False
        self._outer: Lane | None = None
        self._push: Listener | None = None
        with self:
            self.crossing: Crossing = run.begin(run.root, call)

    def __enter__(self) -> None:
        self._mark = context.passthrough(False)  # a server may start a request from within the live side of another
        self._mark.__enter__()
        self._task = context.current_task()
        self._outer = context.enter(self.run.root)

    def __exit__(self, *_: object) -> None:
        if context.current_task() is self._task:  # else an abandoned coroutine is being finalized
            context.enter(self._outer)
            if self._task is not None and context.thread.lane is self.run.root:  # the rest of this tick is the server's
                context.thread.lane = self._outer
        self._mark.__exit__()

    def respond(self, value: Data, head: bool = False) -> None:
        op = RESPONSE_HEAD if head else RESPONSE
        if head:
            self.status = value["status"]
        if self.responded is not None:
            self.responded.append((op, value))
        self.crossing.send(op, value)

    async def cancellable(self, work: Awaitable[T]) -> T:
        """Await `work`, and tape its cancelling: a server's or a caller's timeout is outside the run."""
        if (task := self._task) is None:
            return await work
        if self._push is None:
            self._push = self.crossing.listen("caller", task.get_loop(), self._cancel)
        push = self._push
        _started_by.set(mark := object())

        def cancel(msg: object = None) -> bool:
            # A live call may cancel its own task, as anyio does once it has connected.
            is_own = context.PASSTHROUGH.get() and _started_by.get() is mark
            if task.done() or is_own or ((lane := context.enclosing_lane()) is not None and lane.run is self.run):
                return bool(type(task).cancel(task, msg))
            push("cancel", msg and str(msg), False)
            return True

        if not self.run.replaying:
            task.cancel = cancel
        try:
            return await work
        finally:
            with suppress(AttributeError):
                del task.cancel

    def _cancel(self, _event: str, message: Data) -> None:
        type(self._task).cancel(self._task, message)

    def is_wanted(self, wanted: bool) -> bool:
        """Whether the caller asks for more of a stream. In a replay, whether it did."""
        try:
            return bool(self.crossing.answer("more", lambda: wanted, optional=True))
        except NotOnTape:
            return wanted

    def end(self, error: BaseException | None) -> None:
        """End the request, once its function or response is over. Call it outside `with`. Safe to repeat."""
        if not self._ended:
            self._ended, self._push = True, None
            with self, suppress(NotOnTape):
                self.crossing.answer("end", lambda: None, last=True, optional=True)
            self._on_end(self, error)


def trace_id() -> str | None:
    """That of the current OpenTelemetry span. Ask it in `passthrough`."""
    with suppress(Exception):
        if (trace := sys.modules.get("opentelemetry.trace")) and (n := trace.get_current_span().get_span_context()[0]):
            return f"{n:032x}"
    return None
