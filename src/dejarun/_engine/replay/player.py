"""A replay, as boundaries see it. It holds the parts of a replay together, and hands each question to one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar

from dejarun._engine import callers, context, source_digests
from dejarun._engine.moves.following import Moves
from dejarun._engine.order.order import Order
from dejarun._engine.order.shuffle import Reordering
from dejarun._engine.pauses import Pauses
from dejarun._engine.replay import endings
from dejarun._engine.replay.ambient_values import MISSING, AmbientValues
from dejarun._engine.replay.findings import Findings, Observed
from dejarun._engine.replay.lanes import Lanes
from dejarun._engine.replay.policy import Policy
from dejarun._engine.replay.stalls import Stalls
from dejarun._engine.replay.tape_index import TapeIndex
from dejarun._engine.run import Run, forwarded
from dejarun._engine.seam import Call, Codec, Lane, Reason
from dejarun._errors import USE_A_BOUNDARY, Divergence
from dejarun._kinds.comparing import Comparer
from dejarun._kinds.ignored import Ignored
from dejarun._tape.records import ABSORBED, COPIED, NATIVE_TOOLS, ORIGIN, OTHER_PROMPT, OWN_SECRETS, SCRUBBED, STAND_IN
from dejarun._tape.revision import UNCOMMITTED
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.changes import Changes
    from dejarun._engine.order.taped_loop import TapedLoop
    from dejarun._engine.paths import Paths
    from dejarun._engine.record.recorder import Recorder
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.report import Report
    from dejarun._engine.replay.sent_data import SentCheck
    from dejarun._redaction.redactor import Redactor
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording

T = TypeVar("T")
# The fact tables that describe one run, so that a replay's own tape does not take them from its parent.
_NOT_INHERITED = (
    "outcome", "source", "package", "uncaptured", "waiting", "flag", "signature",
    source_digests.RAN, UNCOMMITTED, SCRUBBED, STAND_IN, NATIVE_TOOLS, ORIGIN, COPIED, OTHER_PROMPT, ABSORBED,
)  # fmt: skip


class Player(Run):
    """A replay or a fork. Its `policy` says which.

    Attributes:
        journal: Writes the replay as a tape of its own.
        judges_ending: How the program ends, and what it prints, is compared with the tape.
        facts_read: The facts that the program has asked for, by table and key.
        sources_read: The project's files that it has read live.
    """

    begin = forwarded("policy.begin")
    begin_set_up = forwarded("policy.begin_set_up")
    is_live = forwarded("policy.is_live")
    number_lane = forwarded("lanes.number")
    is_upgraded = forwarded("findings.is_upgraded")
    release_turn = forwarded("order.release_turn")

    def __init__(
        self,
        recording: Recording,
        paths: Paths,
        settings: Settings,
        redactor: Redactor,
        shadow: str,
        changes: Changes,
        policy: Callable[[Player], Policy] = Policy,
    ) -> None:
        super().__init__(paths, settings, redactor)
        self.recording, self.changes, self.shadow = recording, changes, shadow
        self.replaying, self.is_fork, self.goes_live = True, changes.is_fork, changes.goes_live
        self.id, self.imported = str(recording.header.get("id")), "imported" in recording.header
        self.rules = recording.header.get("rules", self.rules)
        self.journal: Recorder | None = None
        self.judges_ending = True
        self.facts_read: dict[tuple[str, str], Data] = {}
        self.sources_read: set[str] = set()
        self.sending: list[SentCheck] = []
        self.printed: list[bytes] = []
        self._facts = {table: dict(facts) for table, facts in recording.facts.items()}

        self.pauses, self.stalls = self.state(Pauses), Stalls(self)
        self.order = Order(self.stalls) if changes.reorder is None else Reordering(self.stalls, changes.reorder)
        self.comparer = Comparer(redactor, paths.neutral, self.imported)
        self.comparer.ignored = Ignored(settings.ignore)
        self.index = TapeIndex(recording, self.order, settings, self.comparer)
        self.matcher, self.lanes = self.index.matcher, Lanes(self.index)
        self.moves = Moves(self.index, paths)
        self.comparer.neutral_names = self.moves.neutral
        self.ambient = AmbientValues(self.index.values, self.moves)
        self.findings = Findings(self.index, changes, paths, redactor)
        self.findings.likely_causes = self._likely_causes
        self.policy = policy(self)

        self._find_edits()
        if self.facts(OWN_SECRETS):
            from dejarun._engine import own_secrets

            with context.passthrough():
                own_secrets.learn(self, self.facts(OWN_SECRETS), self.moves.homes)
            self.matcher.on_mismatch = partial(own_secrets.learn_by_place, self)
        if isinstance(self.order, Reordering):
            self.index.forget_turns()
            for entry in self.index.steps:
                self.order.note_step([event for _, event in entry.answers if event is not None])
        if self.order.signals:
            self.order.watch()

    def _find_edits(self) -> None:
        for path in self.facts("source"):
            is_code = path.endswith(".py") and not source_digests.is_data(self._facts, path)
            if is_code and (content := source_digests.read(self.paths.of_source(path))) is not None:
                self.source(path, content)
            elif is_code and not os.path.isabs(path):  # it was deleted or moved
                self.edited(path)
        self.sources_read.clear()  # a tape's paths are not trusted, so these files must not vouch for a host
        if self.imported:
            summary = "the tape was imported, and holds only HTTP: clocks, the environment and files are read live"
            self.drift("incomplete", "the tape", summary)

    def _likely_causes(self, reason: Reason) -> list[str]:
        from dejarun._engine.replay import likely_causes

        return likely_causes.explain(self, reason)

    def write_to(self, journal: Recorder) -> None:
        """Have this replay written as a tape that replays by itself."""
        self.journal = self.lanes.journal = journal
        journal.owner = self
        for table, facts in self._facts.items():
            for key, value in list(facts.items()) if table not in _NOT_INHERITED else ():
                journal.declare(table, key, value)

    def note_copy(self, entry: Entry, id: int) -> None:
        """Tell the journal which recorded call answers its crossing `id`."""
        if self.index.entries.get(entry.begin.id) is entry:  # else it is borrowed from another tape
            self.declare(COPIED, str(id), entry.begin.id)
            if asked_in := self.facts(OTHER_PROMPT).get(str(entry.begin.id)):
                self.declare(OTHER_PROMPT, str(id), asked_in)

    # Calls, values and waits

    def take(self, lane: Lane, call: Call) -> Entry | None:
        """Use up the recorded call that matches."""
        with context.passthrough(), self.lock:
            return self.matcher.take(lane.n, call)

    def keep_child_steps(self, process: int, tape: Recording) -> None:
        if self.journal is not None:
            self.journal.keep_child_steps(process, tape)

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        if self.journal is None:
            return self._taped_value(lane, source, live, codec, clock)
        read = self.policy.fresh_value(lane, source, live) or partial(
            self._taped_value, lane, source, live, codec, clock
        )
        return self.journal.value(lane, source, read, codec, clock)

    def number(self, lane: Lane, source: str, native: Callable[[], T], clock: bool) -> T:
        if self.journal is not None or context.thread.collecting:
            return super().number(lane, source, native, clock)
        caller = callers.caller(2)
        if at_hand := lane.numbers[source].get(caller.key):
            taped = at_hand.popleft()
        else:
            n = None if caller.importing else lane.n
            taped = self.ambient.take(n, source, caller)
            lane.numbers[source][caller.key] = next(iter(self.ambient.queues(n, source, caller)), None)
        if clock:
            return self.ambient.clock(source, taped, native)  # type: ignore[no-any-return]
        return self._fresh_value(source, native, caller) if taped is MISSING else taped

    def _taped_value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        caller = callers.caller(2)
        taped = self.ambient.take(None if caller.importing else lane.n, source, caller)
        if clock:
            return self.ambient.clock(source, taped, live)  # type: ignore[no-any-return]
        return self._fresh_value(source, live, caller) if taped is MISSING else codec.load(taped)

    def _fresh_value(self, source: str, live: Callable[[], T], caller: callers.Caller) -> T:
        if caller.file is not None and source != "traceback":
            summary = f"{self.site()} draws a value ({source}) that the tape does not hold, so it is a fresh one"
            self.drift("miss", source, summary)
        return context.call_through(live)

    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        if self.journal is None:
            return self._taped_turn(lane, key, live, forced)
        return self.journal.turn(lane, key, lambda: self._taped_turn(lane, key, live, forced), forced)

    def _taped_turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        latest = 0 if key == "signal" else self.lanes.latest_step.get(lane.n, 0)
        key = self.moves.key(key)
        if queue := self.index.turns.get((lane.n, latest, key)):
            event, result = queue.popleft()
            self.order.wait(event, lane.n)
            if isinstance(result, dict):
                raise values.load_error(result["error"])
            return forced(result)
        if self.facts("waiting").get(str(lane.n)) == key and not self.is_edited():
            # An idle pool worker outlives a block: later work, or the pool's shutdown, needs it.
            self.stalls.wait_for_ever(key.startswith("get ") and bool(self.recording.header.get("block")))
        if key.startswith("sleep"):
            return self.stalls.sleep(live)
        self.order.watch()
        return live()

    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> TapedLoop:
        with context.passthrough():
            from dejarun._engine.order.taped_loop import TapedLoop

        self.stalls.loops.add(order := TapedLoop(self, lane, loop))
        return order

    # Facts, sources and output

    def fact(self, table: str, key: str, live: Callable[[], Data]) -> Data:
        known = self.facts(table)
        if key not in known:
            known[key] = context.call_through(live)
        self.facts_read[table, key] = known[key]
        if self.is_fork:
            self.declare(table, key, known[key])
        return known[key]

    def facts(self, table: str) -> dict[str, Data]:
        return self._facts.setdefault(table, {})

    def declare(self, table: str, key: str, value: Data) -> None:
        if self.journal is not None:
            self.journal.declare(table, key, value)

    def source(self, path: str, content: bytes) -> None:
        self.sources_read.add(path)
        recorded, now = self.facts("source").get(path), source_digests.digest(content)
        if recorded != now and (recorded is not None or (self.recording.complete and not self.imported)):
            self.edited(path)
        self.declare("source", path, now)

    def output(self, data: bytes) -> None:
        if not self.ignores_output:
            self.printed.append(data)
            if self.journal is not None:
                self.journal.output(data)

    # Findings

    def edited(self, why: str) -> None:
        self.findings.edits[why] = None

    def is_edited(self) -> bool:
        findings, changes = self.findings, self.changes
        return bool(findings.edits or findings.divergence or self.policy.departed or changes.env) or (
            changes.reorder is not None
        )

    def has_absorbed(self) -> bool:
        return bool(self.findings.absorbed)

    def drift(self, reason: Reason, subject: str, summary: str, *, untried: bool = False) -> None:
        self.findings.drift(Observed(reason, summary, subject, untried=untried))

    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        if self.journal is not None and self.policy.may_reach_the_world(context.enclosing_lane()):
            return self.journal.uncaptured(what, cure)
        with context.passthrough():
            from dejarun._engine import culprits

            advice = ["The tape cannot answer this, and a replay may not do it."]
            advice.append(culprits.cure(self, cure, culprits.stack())[0])
        raise self.findings.diverge(Observed("refused", f"Refused: {what}", what, advice=advice))

    def refuse(self, message: str) -> NoReturn:
        summary, *advice = message.splitlines()
        raise self.findings.diverge(Observed("refused", summary, advice=advice))

    def abandon_tape(self, error: BaseException) -> None:
        raise self.findings.diverge(Observed("refused", f"dejarun cannot go on: {error}")) from error

    def finish(self, exit_code: int | None = None, exception: dict[str, Data] | None = None) -> None:
        """End the replay, and judge it. Afterwards its findings are final."""
        if not self.finished:
            with suppress(Divergence):
                super().finish()
            self.finished = True
            self.order.wake_all()
            with suppress(Divergence):
                if self.findings.divergence is None:
                    endings.check_undone(self)
        with suppress(Divergence), context.passthrough():
            if self.findings.divergence is None and self.judges_ending:
                self.policy.check_ending(exit_code, exception)

    def report(self) -> Report:
        report = self.findings.report()
        return report | {"verdict": "stopped", "divergence": None} if self.pauses.quit else report
