"""The player's side of an event loop: each event is delivered among the same ticks as it was recorded."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._engine import context
from dejarun._engine.order.loops import Callback, LoopOrder
from dejarun._engine.order.order import NEVER, Waiter
from dejarun._tape.records import Position, Turn
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.tape_index import LoopEvent
    from dejarun._engine.seam import Lane

_SLACK = 2000  # ticks; a loop that stays busy this far past an event's place is polling for it
_A_LONG_TIME = 86400 * 365.0


class Parked(asyncio.Future[None]):
    """What a task waits on during a crossing. It resumes the task at once, and when it is told to.

    Cancelling it only notes the request: the live side took its time over being cancelled, and so must the replay.
    """

    cancel_arguments: tuple[Any, ...] | None = None
    on_cancel: Callable[[], object] | None = None

    def add_done_callback(self, fn: Callable[..., object], /, *, context: Context | None = None) -> None:
        self._resume = (Context() if context is None else context, fn)  # an empty one is false

    def cancel(self, msg: Any = None) -> bool:
        first = self.cancel_arguments is None
        self.cancel_arguments = () if msg is None else (msg,)
        if first and self.on_cancel is not None:
            self.on_cancel()
        return True

    def resume(self) -> None:
        if not self.done():
            self.set_result(None)
            variables, wake_task = self._resume
            variables.run(wake_task, self)


class _Event(NamedTuple):
    """A timer, or a call from another thread."""

    handle: asyncio.Handle
    callback: Callback
    key: str
    value: Data


class TapedLoop(LoopOrder):
    def __init__(self, run: Player, lane: Lane, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(lane, loop)
        self._run = run
        self._order = run.order
        self._upcoming: deque[LoopEvent] = run.index.loop_events.get(lane.n, deque())
        self.delivered_at: Position = None  # of the latest event, for a fork's own tape
        if not self._order.is_recorded:
            self._upcoming.clear()
        self._arrivals: deque[tuple[int, Callable[[], object], object]] = deque()  # other threads add to this
        self._ready: list[tuple[int, int, Callable[[], object], object]] = []  # a heap of the events asked for
        self._serial = itertools.count()
        self._new_timers: list[tuple[float, _Event]] = []
        self._unfired_timers: list[tuple[float, _Event]] = []
        self._skipped_time = 0.0
        self._look_is_due = False
        self.stuck: set[Parked] = set()  # waiting for an answer that the tape does not have

    def expect(self, event: int, deliver: Callable[[], object], stream: object = None) -> None:
        """Call `deliver` on the loop when the event's time comes. Those of one `stream` never overtake each other."""
        self._arrivals.append((event, deliver, stream))
        self.look_soon(wake=context.current_task() is None)  # with no task, this may be a signal handler

    def _first_ready(self) -> int:
        while self._arrivals:
            event, deliver, stream = self._arrivals.popleft()
            heapq.heappush(self._ready, (event, next(self._serial), deliver, stream or deliver))
        if self._ready and not self._order.is_recorded:
            firsts = {id(stream): event for event, _, _, stream in sorted(self._ready, reverse=True)}
            return self._order.choose(list(set(firsts.values())))
        return self._ready[0][0] if self._ready else NEVER

    def _next_recorded(self) -> LoopEvent | None:
        while self._upcoming and self._order.is_past(self._upcoming[0].event):
            self._upcoming.popleft()
        return self._upcoming[0] if self._upcoming else None

    def _deliver(self, event: int, idle: bool) -> None:
        self.delivered_at = [*self.position()[:2], int(idle)]  # type: ignore[index]
        if self._ready[0][0] >= event or self._order.is_recorded:
            chosen = heapq.heappop(self._ready)
        else:
            self._ready.remove(chosen := min(each for each in self._ready if each[0] == event))
            heapq.heapify(self._ready)
        try:
            chosen[2]()
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.loop.call_exception_handler({"message": "Exception in callback", "exception": error})

    def _tick(self, callback: Callback) -> None:
        if self._run.finished:
            return super()._tick(callback)
        self._order.stop_waiting()
        self._is_idle()
        handle = self._waiting.popleft()
        try:
            try:
                self._deliver_those_due()
            except BaseException:  # the loop is stopping, and may be run again
                self.call_soon(callback)
                raise
            if not handle.cancelled():
                self._ticks += 1
                callback.run()
        finally:
            if self._is_idle():
                self.look_soon(wake=False)

    def _deliver_those_due(self) -> None:
        """Deliver the events that were recorded between the last tick and this one."""
        while True:
            recorded, event = self._next_recorded(), self._first_ready()
            if self._ticks > _SLACK + (recorded.ticks if recorded else 0) and event != NEVER:
                pass
            elif recorded is None or recorded.idle or self._ticks < recorded.ticks:
                return
            elif recorded.from_thread:
                event = recorded.event  # its thread may not have got there yet
            elif event != recorded.event or not (self._run.threaded or event == self._order.head):
                return
            self._order.wait(event, self.lane.n)
            if self._first_ready() <= event:
                self._deliver(event, idle=False)

    def look_soon(self, wake: bool = True) -> None:
        """Have the loop see whether an event can be delivered. Only its own callbacks may leave out `wake`."""
        if not self._look_is_due:
            self._look_is_due = True
            self._schedule(wake or asyncio._get_running_loop() is not self.loop, self._look)

    def _schedule(self, wake: bool, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            (self.loop.call_soon_threadsafe if wake else self.loop.call_soon)(function, *args, context=self._direct)

    def _look(self, again: bool = False) -> None:
        self._look_is_due = False
        if not self._is_idle() or self._run.finished:
            return
        recorded, event = self._next_recorded(), self._first_ready()
        if not again and (recorded is None or self._ticks < recorded.ticks):
            # The ticks that are missing may come when the loop has stopped, and is run again.
            self._look_is_due = True
            return self._schedule(False, self._look, True)
        needy = event != NEVER or bool(self.stuck or self._new_timers or self._unfired_timers)
        if self._order.take(Waiter(event, self.look_soon, None, needy)):
            try:
                self._deliver(event, idle=True)
            finally:
                self.look_soon(wake=False)

    def stopped(self) -> None:
        self._order.stop_waiting()

    def post(self, callback: Callback) -> asyncio.Handle:
        sender, lane = callback.lane, callback.lane.child("post")
        callback = callback._replace(lane=lane)
        turn = self._run.index.loop_turns.pop((lane.n, "post", None), None)
        handle = asyncio.Handle(callback.run, (), self.loop, self._direct)
        event = _Event(handle, callback, "post", None)
        if turn is None or self.loop.is_closed():
            self._run.turn(sender, "posting", lambda: None, lambda _: None)
            return self.loop.call_soon_threadsafe(self._fire, event, context=self._direct)
        self.expect(turn, lambda: self._fire(event, self.delivered_at))
        self._run.turn(sender, "posting", lambda: None, lambda _: None)
        return handle

    def timer(self, callback: Callback, delay: float, start: Callable[..., asyncio.TimerHandle]) -> asyncio.TimerHandle:
        lane, run = callback.lane, self._run
        key, ordinal = self._name_timer(lane)
        if run.journal is not None:
            run.journal.keep_value(lane.n, key, None)
        recorded_key = run.moves.key(key)
        turn = run.index.loop_turns.pop((lane.n, recorded_key, ordinal), None)
        is_new = ordinal >= run.ambient.count(lane.n, recorded_key)
        is_sleep = getattr(callback.function, "__name__", "") == "_set_result_unless_cancelled"
        # A live call takes its own time, so a time-out around it has to be a real one.
        is_real = (turn is None and is_new) or (run.goes_live and not is_sleep)
        handle = self.loop.call_later(
            delay if is_real else _A_LONG_TIME, lambda: self._fire(event), context=self._direct
        )
        event: _Event = _Event(handle, callback, key, ordinal)

        def as_recorded() -> None:
            if not (is_real and run.policy.in_flight):
                self._fire(event, self.delivered_at)

        if turn is not None:
            self.expect(turn, as_recorded)
        else:
            timers = self._new_timers if is_new else self._unfired_timers
            if len(timers) % 64 == 63:
                timers[:] = [timer for timer in timers if not timer[1].handle.cancelled()]
            timers.append((self._skipped_time + delay, event))
        return handle

    def _fire(self, event: _Event, at: Position = None) -> None:
        if not event.handle.cancelled():
            event.handle.cancel()
            if self._run.journal is not None:
                self._run.journal.write(Turn(event.callback.lane.n, event.key, event.value, at or self.position()))
            event.callback.run()
            self.look_soon()

    @property
    def has_timers(self) -> bool:
        return any(not event.handle.cancelled() for _, event in list(self._new_timers))

    def fire_next_timer(self, unfired: bool) -> bool:
        """Fire the earliest timer that an edit added, or else that never fired in the recording. For a stall."""
        timers = self._unfired_timers if unfired else self._new_timers
        pending = [timer for timer in list(timers) if not timer[1].handle.cancelled()]
        if not pending or not self.loop.is_running():
            return False
        earliest = deadline, event = min(pending, key=lambda timer: timer[0])
        timers.remove(earliest)
        self._run.ambient.skip_time(max(0.0, deadline - self._skipped_time))
        self._skipped_time = max(self._skipped_time, deadline)
        self._schedule(True, self._fire, event)
        return True

    def release_stuck(self) -> bool:
        stuck = list(self.stuck)
        for parked in stuck:
            self.expect(0, parked.resume)
        self.look_soon()
        return bool(stuck)

    def park(self) -> Parked:
        with context.passthrough():
            return Parked(loop=self.loop)
