"""Where, among an event loop's callbacks, the outside world came in.

A loop runs callbacks first in, first out, so a program's own callbacks follow one another in the same way every time.
Only *events* differ: a crossing that resumes its task, a timer, a call from another thread. So the run's own callbacks
(*ticks*) are counted, and each event is placed by the ticks since the one before, and by whether any were waiting.
Callbacks of a boundary's live side are not ticks, and neither are those of other runs on the same loop.

Say that task A awaits a reply while task B runs three callbacks in a row, and that the reply comes after B's second.
The tape then places the reply at 2 ticks, with callbacks waiting. A replay has the reply at hand from the start, but
holds it back until it has counted B's two callbacks. So A resumes before B's third, as it did.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._engine import callers, context
from dejarun._tape.records import Position

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Handle, TimerHandle

    from dejarun._engine.seam import Lane


class Callback(NamedTuple):
    """Something of the program's for the loop to call."""

    lane: Lane
    function: Callable[..., object]
    args: tuple[Any, ...]
    variables: Context

    @classmethod
    def of(cls, lane: Lane, function: Callable[..., object], args: tuple[Any, ...], given: Context | None) -> Callback:
        return cls(lane, function, args, copy_context() if given is None else given)

    def run(self) -> None:
        thread = context.thread
        previous, thread.lane = thread.lane, self.lane
        try:
            self.variables.run(self.function, *self.args)
        finally:
            thread.lane = previous


callers.add_root(Callback.run)


class LoopOrder(ABC):
    """One run's work on one loop."""

    def __init__(self, lane: Lane, loop: AbstractEventLoop) -> None:
        self.lane = lane
        self.loop = loop
        self.last_time = 0.0  # what `loop.time()` last told the program
        self._ticks = 0
        self._waiting: deque[Handle] = deque()
        self._timers: dict[tuple[int, str], int] = {}
        # Scheduling with this context goes straight to the loop.
        self._direct = Context()
        self._direct.run(context.PASSTHROUGH.set, True)

    def call_soon(self, callback: Callback) -> Handle:
        handle = self.loop.call_soon(self._tick, callback, context=self._direct)
        self._waiting.append(handle)
        return handle

    def _tick(self, callback: Callback) -> None:
        self._is_idle()
        self._waiting.popleft()
        self._ticks += 1
        callback.run()

    def _is_idle(self) -> bool:
        waiting = self._waiting
        while waiting and waiting[0].cancelled():
            waiting.popleft()
        return not waiting

    def position(self) -> Position:
        """Where the event that is happening now falls."""
        ticks, self._ticks = self._ticks, 0
        return [self.lane.n, ticks, int(self._is_idle())]

    def _name_timer(self, lane: Lane) -> tuple[str, int]:
        key = f"timer {callers.caller().key}"
        ordinal = self._timers[lane.n, key] = self._timers.get((lane.n, key), -1) + 1
        return key, ordinal

    def stopped(self) -> None:  # noqa: B027
        """The loop has stopped running, and its thread goes on with other work."""

    @abstractmethod
    def timer(self, callback: Callback, delay: float, start: Callable[..., TimerHandle]) -> TimerHandle:
        """`call_later` and `call_at`. `start(function, context=...)` sets the real timer that was asked for."""

    @abstractmethod
    def post(self, callback: Callback) -> Handle:
        """`call_soon_threadsafe`, from any thread. The callback's lane is the sender's."""
