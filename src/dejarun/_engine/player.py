"""Answers every call from a tape, in the recorded order."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from dejarun._engine import context, frames, hidden_edits
from dejarun._engine.account import Account
from dejarun._engine.order import NEVER
from dejarun._engine.readings import MISSING, Readings
from dejarun._engine.run import Lane
from dejarun._engine.script import Entry
from dejarun._engine.seam import Call, Codec, Crossing, NotOnTape
from dejarun._engine.taped_crossing import TapedCrossing
from dejarun._tape import values
from dejarun._tape.records import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.paths import Paths
    from dejarun._engine.taped_loop import TapedLoop
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording
    from dejarun._tape.redaction import Redactor

T = TypeVar("T")
_DEBUGGERS = ("bdb", "pydevd")  # a pause in one is no stall
_MOST_TIMERS_HURRIED = 200  # in a row; a new timer that repeats must not hold off the end of a stall


class Player(Account):
    def __init__(
        self, recording: Recording, paths: Paths, settings: Settings, redactor: Redactor, shadow: str | None
    ) -> None:
        super().__init__(recording, paths, settings, redactor)
        self.shadow = shadow
        self.readings = Readings(self.script.values)
        self._latest_step: dict[int, int] = {}
        self._known_lanes = {0}
        self._new_lanes = itertools.count(-1, -1)
        self._loops: weakref.WeakSet[TapedLoop] = weakref.WeakSet()
        self._hurried = (0, 0)  # the head of the order, and how many timers were hurried there
        self._given_up = 0
        self._sleepers: set[Lane] = set()
        if self.order.signals:
            self.order.watch()

    # Answering

    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int:
        n = self.script.lanes.get((parent.n, label, ordinal))
        if n is None or n in self._known_lanes:
            return next(self._new_lanes)
        self._known_lanes.add(n)
        return n

    def body_lane(self, entry: Entry) -> Lane:
        """A tool call's lane goes with its step, whoever makes the call."""
        label = f"step {entry.begin.id}"
        n = self.script.bodies.get(label) or next(self._new_lanes)
        self._known_lanes.add(n)
        return Lane(self, n, label)

    def begin(self, lane: Lane, call: Call) -> Crossing:
        with context.live(), self._state_lock:
            entry = self.matcher.take(lane.n, call.kind, call.request)
            if entry is None and not call.optional:  # housekeeping may be done more often than it was
                entry = next(
                    (e for e in reversed(self.matcher.alike(call.kind, call.request)) if not e.begin.numbered), None
                )
        if entry is None:
            optional = call.optional or (self.imported and call.kind == "tool")
            raise NotOnTape(call.name) if optional else self._miss(lane, call)
        if entry.is_required:
            if lane.n < 0 and entry.begin.lane not in self._known_lanes:  # its function was renamed or moved
                lane.n = entry.begin.lane
                self._known_lanes.add(lane.n)
            self._latest_step[lane.n] = entry.begin.id
            self._recent.append(entry)
            if self.is_edited():
                with context.live():
                    hidden_edits.check_request(self, entry, call.request)
        return TapedCrossing(self, lane, entry)

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        caller = frames.caller()
        taped = self.readings.take(None if caller.importing else lane.n, source, caller)
        if clock:
            return self.readings.clock(source, taped, live)  # type: ignore[no-any-return]
        if taped is not MISSING:
            return codec.load(taped)
        if caller.file is not None and source != "traceback":
            self.drift(f"{self.site()} draws a value ({source}) that the tape does not hold, so it is a fresh one")
        with context.live():
            return live()

    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        latest = 0 if key == "signal" else self._latest_step.get(lane.n, 0)
        if queue := self.script.turns.get((lane.n, latest, key)):
            event, result = queue.popleft()
            self.order.wait(event, lane.n)
            if isinstance(result, dict):
                raise values.load_error(result["error"])
            return forced(result)
        if self.facts("waiting").get(str(lane.n)) == key and not self.is_edited():
            self.wait_for_ever()
        if not key.startswith("sleep"):
            self.order.watch()
            return live()
        self._sleepers.add(lane)
        try:
            return live()
        finally:
            self._sleepers.discard(lane)

    def rest(self) -> None:
        self.order.rest()

    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> TapedLoop:
        with context.live():
            from dejarun._engine.taped_loop import TapedLoop

        order = TapedLoop(self, lane, loop)
        self._loops.add(order)
        return order

    def taped_loop(self, loop: AbstractEventLoop) -> TapedLoop:
        return self.loop_order(loop)  # type: ignore[return-value]

    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        known = self.facts(table)
        if key not in known:
            with context.live():
                known[key] = live()
        return known[key]

    def declare(self, table: str, key: str, value: Data) -> None:
        """A replay writes no tape."""

    # Stalls

    def wait_for_ever(self) -> None:
        """Wait as the recording did when it ended. Returns only if the replay cannot end without this thread."""
        given_up = self._given_up
        self.order.wait(NEVER, None, until=lambda: self._given_up != given_up)

    def on_stall(self, nothing_left: bool) -> bool:
        loops = list(self._loops)
        head, count = self._hurried
        self._hurried = (self.order.head, count + 1 if head == self.order.head else 1)
        may_hurry = self._hurried[1] <= _MOST_TIMERS_HURRIED
        if may_hurry and any(loop.hurry(unfired=False) for loop in loops):
            return True
        # Unchanged code on a whole tape needs no help: it is waiting for something real.
        if not nothing_left or (self.recording.complete and not self.is_edited() and self._hurried[1] < 50):
            return False
        if any([loop.release_stuck() for loop in loops]):  # noqa: C419
            return True
        self._given_up += 1
        self.order.wake_all()
        if not self.recording.complete and next(self.script.unused_steps(), None) is None:
            entry = next((e for e in reversed(self.script.steps) if e.used and not e.over), None)
            unanswered = entry is not None and all(answer.op == "sent" for answer, _ in entry.answers)
            why = "This was sent, and no answer was seen." if unanswered else "The program waits for more."
            self.diverged([why], entry)
        return may_hurry and any(loop.hurry(unfired=True) for loop in loops)

    def on_deadlock(self) -> None:
        if not self._sleepers and not self.finished and sys.modules.keys().isdisjoint(_DEBUGGERS):
            waiting = ["The program has stalled: every thread waits, and nothing on the tape can wake one."]
            self.diverged(waiting, next(self.script.unused_steps(), None))
