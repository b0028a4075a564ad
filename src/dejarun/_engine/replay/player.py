"""Answers every call from a tape, in the recorded order."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun._engine import callers, context, source_digests
from dejarun._engine.changes import Changes, what_is
from dejarun._engine.order.order import NEVER
from dejarun._engine.pauses import Pauses
from dejarun._engine.record import child_steps
from dejarun._engine.replay import redacted_edits
from dejarun._engine.replay.ambient_values import MISSING, AmbientValues
from dejarun._engine.replay.crossing import TapedCrossing, TapedSetUp
from dejarun._engine.replay.findings import Account
from dejarun._engine.replay.tape_index import Entry
from dejarun._engine.run import Lane
from dejarun._engine.seam import Call, Codec, Crossing, NotOnTape
from dejarun._tape.records import NATIVE_TOOLS, ORIGIN, SCRUBBED, STAND_IN, LaneStart
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.order.taped_loop import TapedLoop
    from dejarun._engine.paths import Paths
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.record.recorder import Recorder
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording

T = TypeVar("T")
_NOT_INHERITED = (
    "outcome",
    "source",
    source_digests.RAN,
    "package",
    "uncaptured",
    "waiting",
    "flag",
    "signature",
    SCRUBBED,
    STAND_IN,
    NATIVE_TOOLS,
    ORIGIN,
)
_DEBUGGERS = ("bdb", "pydevd")  # a pause in one is no stall
_MOST_TIMERS_HURRIED = 200  # in a row; a new timer that repeats must not hold off the end of a stall


class Player(Account):
    """Attributes: `journal`, which writes the replay as a tape of its own; `on_step`, called as each step begins."""

    def __init__(
        self,
        recording: Recording,
        paths: Paths,
        settings: Settings,
        redactor: Redactor,
        shadow: str,
        changes: Changes,
    ) -> None:
        super().__init__(recording, paths, settings, redactor, changes)
        self.journal: Recorder | None = None
        self.on_step: Callable[[Entry], object] | None = None
        self.pauses = self.state(Pauses)
        self._last_lane = max(self.index.lanes.values(), default=0)
        self.id = str(recording.header.get("id"))
        self.replaying, self.shadow = True, shadow
        self.ambient = AmbientValues(self.index.values)
        self._latest_step: dict[int, int] = {}
        self._known_lanes = {0}
        self._new_lanes = itertools.count(self._last_lane + 1)
        self._loops: weakref.WeakSet[TapedLoop] = weakref.WeakSet()
        self._hurried = (0, 0)  # the head of the order, and how many timers were hurried there
        self._given_up = 0
        self._sleepers: set[Lane] = set()
        if changes.reorder is not None:
            self.index.forget_turns()
        if self.order.signals:
            self.order.watch()

    def write_to(self, journal: Recorder) -> None:
        """Have this replay written as a tape that replays by itself."""
        self.journal = journal
        vars(journal).update(loop_order=self.loop_order, number_lane=self.number_lane)  # there is one run, not two
        for table, facts in self._facts.items():
            for key, value in list(facts.items()) if table not in _NOT_INHERITED else ():
                journal.declare(table, key, value)

    # Answering

    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int:
        # The lane of a live tool is named by an id of the new tape's, which means nothing on the old.
        n = None if label.startswith("step ") else self.index.lanes.get((parent.n, label, ordinal))
        return self._start_lane(n, parent, label, ordinal)

    def body_lane(self, entry: Entry, caller: Lane, id: int) -> Lane:
        """A tool call's lane goes with its step, whoever makes the call."""
        label = f"step {id}"
        return Lane(self, self._start_lane(self.index.bodies.get(f"step {entry.begin.id}"), caller, label, 0), label)

    def _start_lane(self, n: int | None, parent: Lane, label: str, ordinal: int) -> int:
        if n is None or n in self._known_lanes:
            n = next(self._new_lanes)
        self._known_lanes.add(n)
        if self.journal is not None:
            self.journal.write(LaneStart(n, parent.n, label, ordinal))
        return n

    def stands_in(self, entry: Entry) -> str | None:
        """Why a tool's body cannot run: what it reaches, or nothing if its result was edited. None if it can."""
        return self.recording.facts.get(STAND_IN, {}).get(str(entry.begin.id))

    def begin(self, lane: Lane, call: Call) -> Crossing:
        with context.passthrough(), self._state_lock:
            entry = self.matcher.take(lane.n, call.kind, call.request)
        return self._from_tape(lane, call, entry)

    def begin_set_up(self, lane: Lane, call: Call) -> Crossing:
        with context.passthrough(), self._state_lock:
            alike = [entry for entry in self.matcher.alike(call.kind, call.request) if entry.begin.lane == lane.n]
        if (entry := next((each for each in alike if not each.used), alike[-1] if alike else None)) is None:
            raise NotOnTape(call.name) if call.optional or call.kind == "note" else self._miss(lane, call)
        entry.used = True
        return TapedSetUp(self, lane, entry, None if self.journal is None else self.journal.begin_set_up(lane, call))

    def _from_tape(self, lane: Lane, call: Call, entry: Entry | None) -> Crossing:
        if entry is None and (call.optional or (self.imported and call.kind == "tool")):
            raise NotOnTape(call.name)
        if entry is None:
            with context.passthrough(), self._state_lock:
                entry = self._stand_by(lane, call)
            if entry is None:
                raise self._miss(lane, call)
        elif entry.is_required and self.is_edited():
            with context.passthrough():
                redacted_edits.check_request(self, entry, call.request)
        if entry.is_required:
            # Its function was renamed or moved. A tape that is being written already has the lane's number.
            if lane.n > self._last_lane and entry.begin.lane not in self._known_lanes and self.journal is None:
                lane.n = entry.begin.lane
                self._known_lanes.add(lane.n)
            self._latest_step[lane.n] = entry.begin.id
            self._recent.append(entry)
        if entry.begin.numbered and self.on_step is not None:
            self.on_step(entry)
        copy = self._copy(lane, call)
        if self.journal is not None and copy is not None and entry.begin.id in self.index.of_children:
            with context.passthrough():
                records = self.index.of_children[entry.begin.id]
                child_steps.copy(self.journal, copy.id, self.recording, records, at=self.journal.now())
        return self._taped(lane, entry, copy)

    def keep_child_steps(self, process: int, tape: Recording) -> None:
        if self.journal is not None:
            self.journal.keep_child_steps(process, tape)

    def _taped(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing:
        return TapedCrossing(self, lane, entry, copy)

    def _stand_by(self, lane: Lane, call: Call) -> Entry | None:
        """What may answer a call that matches nothing unused."""
        alike = self.matcher.alike(call.kind, call.request)
        if housekeeping := next((entry for entry in reversed(alike) if not entry.begin.numbered), None):
            return housekeeping  # it may be done more often than it was
        if not self.changes.loose or what_is(self.informed(call)) != "model":  # or a message to its socket
            return None
        unused = [entry for entry in self.index.unused_steps() if entry.begin.kind == call.kind]
        unused = [entry for entry in unused if entry.begin.name.split("/", 1)[-1] == call.name.split("/", 1)[-1]]
        if (
            entry := next((each for each in unused if each.begin.lane == lane.n), unused[0] if unused else None)
        ) is None:
            return None
        from dejarun._engine.replay import messages

        entry.used = True
        sides = (self.matcher.essence(call.kind, side) for side in (self.recording.request(entry.begin), call.request))
        self.differs("request", entry, ["The request has changed.", *messages.describe_differences(*sides)])
        return entry

    def _copy(self, lane: Lane, call: Call) -> LiveCrossing | None:
        return None if self.journal is None else self.journal.begin(lane, call)

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        if self.journal is None:
            return self._value(lane, source, live, codec, clock)
        return self.journal.value(lane, source, lambda: self._value(lane, source, live, codec, clock), codec, clock)

    def _value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        caller = callers.caller(2)
        taped = self.ambient.take(None if caller.importing else lane.n, source, caller)
        if clock:
            return self.ambient.clock(source, taped, live)  # type: ignore[no-any-return]
        if taped is not MISSING:
            return codec.load(taped)
        if caller.file is not None and source != "traceback":
            self.drift(
                "miss", "", f"{self.site()} draws a value ({source}) that the tape does not hold, so it is a fresh one"
            )
        with context.passthrough():
            return live()

    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        if self.journal is None:
            return self._turn(lane, key, live, forced)
        return self.journal.turn(lane, key, lambda: self._turn(lane, key, live, forced), forced)

    def _turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        latest = 0 if key == "signal" else self._latest_step.get(lane.n, 0)
        if queue := self.index.turns.get((lane.n, latest, key)):
            event, result = queue.popleft()
            self.order.wait(event, lane.n)
            if isinstance(result, dict):
                raise values.load_error(result["error"])
            return forced(result)
        if self.facts("waiting").get(str(lane.n)) == key and not self.is_edited():
            # An idle pool worker outlives a block: later work, or the pool's shutdown, needs it.
            self.wait_for_ever(until_finished=key.startswith("get ") and bool(self.recording.header.get("block")))
        if not key.startswith("sleep"):
            self.order.watch()
            return live()
        self._sleepers.add(lane)
        try:
            return live()
        finally:
            self._sleepers.discard(lane)

    def has_live_calls_pending(self) -> bool:
        return False

    def release_turn(self) -> None:
        self.order.release_turn()

    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> TapedLoop:
        with context.passthrough():
            from dejarun._engine.order.taped_loop import TapedLoop

        order = TapedLoop(self, lane, loop)
        self._loops.add(order)
        return order

    def taped_loop(self, loop: AbstractEventLoop) -> TapedLoop:
        return self.loop_order(loop)  # type: ignore[return-value]

    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        known = self.facts(table)
        if key not in known:
            with context.passthrough():
                known[key] = live()
        return known[key]

    def declare(self, table: str, key: str, value: Data) -> None:
        if self.journal is not None:
            self.journal.declare(table, key, value)

    def source(self, path: str, content: bytes) -> None:
        super().source(path, content)
        if self.journal is not None:
            self.declare("source", path, source_digests.digest(content))

    def output(self, data: bytes) -> None:
        super().output(data)
        if self.journal is not None:
            self.journal.output(data)

    def report(self) -> dict[str, Any]:
        report = super().report()
        return report | {"verdict": "stopped", "divergence": None} if self.pauses.quit else report

    # Stalls

    def is_paused(self) -> bool:
        return self.pauses.held > 0

    def wait_for_ever(self, until_finished: bool = False) -> None:
        """Wait as the recording did when it ended. Returns only if the replay cannot end without this thread."""
        given_up = self._given_up
        self.order.wait(NEVER, None, until=lambda: self._given_up != given_up or (until_finished and self.finished))

    def on_stall(self, nothing_left: bool) -> bool:
        loops = list(self._loops)
        head, count = self._hurried
        self._hurried = (self.order.head, count + 1 if head == self.order.head else 1)
        may_hurry = self._hurried[1] <= _MOST_TIMERS_HURRIED
        if may_hurry and any(loop.fire_next_timer(unfired=False) for loop in loops):
            return True
        # Unchanged code on a whole tape needs no help: it is waiting for something real.
        if not nothing_left or (self.recording.complete and not self.is_edited() and self._hurried[1] < 50):
            return False
        if any([loop.release_stuck() for loop in loops]):  # noqa: C419
            return True
        self._given_up += 1
        self.order.wake_all()
        if not self.recording.complete and next(self.index.unused_steps(), None) is None:
            entry = next((e for e in reversed(self.index.steps) if e.used and not e.over), None)
            unanswered = entry is not None and all(answer.op == "sent" for answer, _ in entry.answers)
            why = "This was sent, and no answer was seen." if unanswered else "The program waits for more."
            self.diverged([why], entry)
        return may_hurry and any(loop.fire_next_timer(unfired=True) for loop in loops)

    def on_deadlock(self) -> None:
        if not self._sleepers and not self.finished and sys.modules.keys().isdisjoint(_DEBUGGERS):
            waiting = ["The program has stalled: every thread waits, and nothing on the tape can wake one."]
            self.diverged(waiting, next(self.index.unused_steps(), None))
