"""Answers every call from a tape, in the recorded order, and keeps the account of how the replay differed."""

from __future__ import annotations

import itertools
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dejarun._engine import context, frames, hidden_edits, hosts, sources
from dejarun._engine.matching import Matcher
from dejarun._engine.order import NEVER, Order
from dejarun._engine.readings import MISSING, Readings
from dejarun._engine.run import Lane, Run
from dejarun._engine.script import Entry, Script
from dejarun._engine.seam import Call, Codec, Crossing, NotOnTape
from dejarun._engine.taped_crossing import TapedCrossing
from dejarun._errors import Divergence
from dejarun._tape import values
from dejarun._tape.records import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.paths import Paths
    from dejarun._engine.sending import SentCheck
    from dejarun._engine.taped_loop import TapedLoop
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording
    from dejarun._tape.redaction import Redactor

T = TypeVar("T")
_ADDRESS = r"\b0x[0-9a-f]{8,16}\b|\b1[234]\d{13}\b"  # of an object, or of a thread
_DEBUGGERS = ("bdb", "pydevd")  # a pause in one is no stall
_MOST_TIMERS_HURRIED = 200  # in a row; a new timer that repeats must not hold off the end of a stall


class Player(Run):
    def __init__(
        self, recording: Recording, paths: Paths, settings: Settings, redactor: Redactor, shadow: str | None
    ) -> None:
        super().__init__(paths, settings, redactor)
        self.shadow = shadow
        self.recording = recording
        self.divergence: Divergence | None = None
        self.on_divergence: Callable[[Divergence], object] | None = None
        self.order = Order(self)
        self.script = Script(recording, self.order, settings.ignore_hosts)
        self.readings = Readings(self.script.values)
        self.matcher = Matcher(self, recording, self.script)
        self.sending: list[SentCheck] = []
        self._facts = {table: dict(facts) for table, facts in recording.facts.items()}
        self._drift: dict[str, int | None] = {}
        self._edits: dict[str, None] = {}
        self._output: list[bytes] = []
        self._recent: deque[Entry] = deque(maxlen=3)
        self._latest_step: dict[int, int] = {}
        self._last_finished: tuple[int, Entry] | None = None
        self._known_lanes = {0}
        self._new_lanes = itertools.count(-1, -1)
        self._loops: weakref.WeakSet[TapedLoop] = weakref.WeakSet()
        self._hurried = (0, 0)  # the head of the order, and how many timers were hurried there
        self._given_up = 0
        self._sleepers: set[Lane] = set()
        for path in self.facts("source"):
            if path.endswith(".py") and (content := sources.read(os.path.join(paths.project, path))) is not None:
                self.source(path, content)
        if self.order.signals:
            self.order.watch()

    # Answering

    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int:
        n = self.script.lanes.get((parent.n, label, ordinal))
        if n is None or n in self._known_lanes:
            return next(self._new_lanes)
        self._known_lanes.add(n)
        return n

    def begin(self, lane: Lane, call: Call) -> Crossing:
        with context.live(), self._state_lock:
            entry = self.matcher.take(lane.n, call.kind, call.request)
            if entry is None and not call.optional:  # housekeeping may be done more often than it was
                entry = next((e for e in reversed(self.matcher.alike(call.kind, call.request)) if not e.step), None)
        if entry is None:
            raise NotOnTape(call.name) if call.optional else self._miss(lane, call)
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

    def facts(self, table: str) -> dict[str, Data]:
        return self._facts.setdefault(table, {})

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

    # The account

    def source(self, path: str, content: bytes) -> None:
        recorded = self.facts("source").get(path)
        if recorded != sources.digest(content) and (recorded is not None or self.recording.complete):
            self.edited(path)

    def edited(self, why: str) -> None:
        self._edits[why] = None

    def is_edited(self) -> bool:
        return bool(self._edits) or self.divergence is not None

    def output(self, data: bytes) -> None:
        self._output.append(data)

    def drift(self, message: str) -> None:
        self._drift.setdefault(message, self._recent[-1].step if self._recent else None)

    def uncaptured(self, what: str, cure: str) -> None:
        raise self.diverged([f"Refused: {what}", "The tape cannot answer this, and a replay may not do it.", cure])

    def refuse(self, message: str) -> NoReturn:
        raise self.diverged(message.splitlines())

    def lose(self, error: BaseException) -> None:
        raise self.diverged([f"dejarun cannot go on: {error}"]) from error

    def step_finished(self, entry: Entry, event: int) -> None:
        if not entry.is_required:
            return
        if self._last_finished is None or event > self._last_finished[0]:
            self._last_finished = (event, entry)
        elif not context.collecting():
            other = self._last_finished[1]
            self.diverged([f"It was recorded as ending before step {other.step} ({other}), and now ends after."], entry)

    def diverged(self, details: list[str], entry: Entry | None = None, subject: str | None = None) -> Divergence:
        """Make a divergence. The first one sticks, whether or not it is raised."""
        with context.live():
            from dejarun._engine import explain

            site = self.site() or (entry.begin.site if entry else None)
            step = entry.step if entry else None
            before = [f"{other.step} {other}" for other in list(self._recent) if other is not entry][-2:]
            done = self._recent[-1].step if self._recent else 0
            where = f"at step {step} of" if step else f"after step {done} of" if done else "before the first step of"
            headline = f"Replay diverged {where} {len(self.script.steps)}" if self.script.steps else "Replay diverged"
            headline += (f": {subject or entry}" if subject or entry else "") + (f" ({site})" if site else "")
            if not self.recording.complete and next(self.script.unused_steps(), None) is None:
                cause = f" by {name}" if (name := self.facts("outcome").get("signal")) else ""
                details = [*details, f"The tape is incomplete, and ends here: its recording was cut short{cause}."]
            text = explain.report(headline, before, details, list(self._edits), str(self.recording.path), step)
            divergence = Divergence(self.redactor.data(text), step, site)
            if self.divergence is None:
                self.divergence = divergence
                self.order.hurried = True
                if self.on_divergence is not None:
                    self.on_divergence(divergence)
        return divergence

    def _miss(self, lane: Lane, call: Call) -> Divergence:
        with context.live():
            from dejarun._engine import explain

            now = self.matcher.essence(call.kind, call.request)
            if used := self.matcher.alike(call.kind, call.request):
                steps = ", ".join(str(entry.step) for entry in used)
                details = [f"The tape holds this call, but it was already used, at step {steps}. This is one more."]
                return self.diverged(details, None, f"{call.kind} {call.name}")
            advice = hosts.advice(call.kind, call.request, frames.calling_library())
            unused = [entry for entry in self.script.unused_steps() if entry.begin.kind == call.kind]
            candidates = [entry for entry in unused if entry.begin.lane == lane.n][:1] or unused[:20]
            recorded = [(self.matcher.essence(call.kind, self.recording.request(e.begin)), e) for e in candidates]
            if not recorded:
                details = ["The tape holds no such call:", *explain.describe_request(now), *advice]
                return self.diverged(details, None, f"{call.kind} {call.name}")
            nearest, entry = min(recorded, key=lambda pair: sum(1 for _ in explain.differences(pair[0], now)))
            details = explain.describe_differences(nearest, now) + (
                advice if nearest.get("url") != now.get("url") else []
            )
            return self.diverged(details, entry, f"{call.kind} {call.name}")

    def finish(self) -> None:
        if self.finished:
            return
        with suppress(Divergence):
            super().finish()
        self.finished = True
        if self.divergence is not None:
            return
        with suppress(Divergence):
            for check in self.sending:
                check.finish()
        for entry in self.script.steps:
            if entry.is_log and not entry.used:
                self.drift(f"other lines were logged to {entry.begin.request['path']}")
        # A daemon thread may have been cut off anywhere, so a step that it never finished need not be begun.
        if unused := [entry for entry in self.script.unused_steps() if entry.answers or entry.begin.lane == 0]:
            left = "it" if len(unused) == 1 else f"it, and left {len(unused) - 1} later steps unused too"
            first = unused[0].begin
            advice = hosts.advice(first.kind, self.recording.request(first), None) if len(unused) == 1 else []
            self.diverged(
                [f"The recording made this call. The replay ended without making {left}.", *advice], unused[0]
            )
        elif not self.recording.complete:
            self.diverged(["The replay went on to an end that the tape does not hold."])

    def ended(self, exit_code: int | None, exception: dict[str, Data] | None) -> None:
        """Compare how the program ended, and then what it printed."""
        if self.divergence is not None or self.recording.end is None:
            return
        was = (self.facts("outcome").get("exception") or {}).get("type")
        now = (exception or {}).get("type")
        if was != now:
            detail = f": {exception['message']}" if exception else ""
            self.diverged(
                [f"The recording ended with {was or 'no exception'}; the replay with {now or 'none'}{detail}."]
            )
        elif exit_code is not None and exit_code != self.recording.end.exit_code:
            self.diverged([f"The recording exited with {self.recording.end.exit_code}; the replay with {exit_code}."])
        else:
            self._compare_output()
            if exception is not None and self.divergence is None:
                texts = (self.facts("outcome")["exception"]["message"], exception["message"])
                then, message = (re.sub(_ADDRESS, "", self.matcher.comparable(self.redactor.data(t))) for t in texts)
                if then != message:
                    self.drift(f"the {now} that ends the run says {message!r}; it said {then!r}")

    def _compare_output(self) -> None:
        both = b"".join(self.script.output), b"".join(self._output)
        if both[0] == both[1]:
            return
        recorded, now = (self.matcher.comparable(self.redactor.data(side), addresses=True) for side in both)
        if recorded == now:
            return
        from dejarun._engine import explain

        lines = [line.removeprefix("$.") for line in explain.first_different_line(recorded, now)]
        if self._edits or self._drift or re.sub(_ADDRESS, "", recorded) == re.sub(_ADDRESS, "", now):
            self._drift[explain.printable("stdout differs from the recording: " + "\n  ".join(lines))] = None
        else:
            cause = "The code is unchanged, so it read something that is not captured, or threads raced without a lock."
            self.diverged(["Standard output differs:", *lines, cause])

    def report(self) -> dict[str, Any]:
        found = self.divergence
        return {
            "verdict": "diverged" if found else "drifted" if self._drift else "reproduced",
            "divergence": {"step": found.step, "site": found.site, "message": found.message} if found else None,
            "live": [],
            "drift": [{"step": step, "message": message} for message, step in self._drift.items()],
        }
