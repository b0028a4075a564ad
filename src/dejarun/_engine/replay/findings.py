"""Collects how a replay differed from its tape: the edits that it knows of, its drift, and its divergence."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from dejarun._engine import callers, context
from dejarun._engine.replay.provenance import Provenance
from dejarun._engine.replay.report import Absorbed, Evaluated, Finding, LiveCall, Report, plain_finding
from dejarun._errors import DejarunError, Divergence
from dejarun._kinds import KINDS
from dejarun._tape.header import is_request

if TYPE_CHECKING:
    from dejarun._engine.changes import Changes
    from dejarun._engine.paths import Paths
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.messages import Flag
    from dejarun._engine.replay.tape_index import TapeIndex
    from dejarun._engine.seam import Call, Reason
    from dejarun._kinds.comparing import Difference
    from dejarun._redaction.redactor import Redactor

# What may differ about a step: when it ends, that it is made at all, its request, its result, or its further input.
Aspect = Literal["order", "unused", "request", "result", "gained", "sent"]  # a result may only have gained fields
_REASONS: dict[Aspect, Reason] = {
    "order": "order", "unused": "unused", "request": "miss", "sent": "miss", "result": "result", "gained": "result",
}  # fmt: skip
_MOST_SWAPS = 8  # more would bury the rest of a report


class Observed(NamedTuple):
    """A difference, as the code that met it describes it.

    Attributes:
        summary: One sentence, the same for all runs that differ alike.
        subject: What differs, if that is no step and no call.
        entry: The recorded step.
        call: What the program asked for.
        advice: Further lines for people.
        sentence: What to print in place of the summary, with this run's values.
        untried: It is an edit or a change that had no way to act.
        is_stale: The call reads what the run has written otherwise, so making it live alone would not help.
    """

    reason: Reason
    summary: str
    subject: str = ""
    entry: Entry | None = None
    call: Call | None = None
    differences: Sequence[Difference] = ()
    advice: Sequence[str] = ()
    sentence: str | None = None
    untried: bool = False
    is_stale: bool = False


class Findings:
    """One replay's findings.

    Attributes:
        edits: Why the program is not the recording's: the changed files, packages and so on.
        provenance: How the code stands to the recorded code.
        divergence: The first one. It sticks, whether or not it was raised.
        problem: Set if the divergence is dejarun's failure, and not the program's.
        losses: What a fork's live model requests had to go without, and is harmless.
        recent: The latest steps to begin.
        swaps: The steps that `--reorder` made end in another order.
        is_upgraded: A library, or Python, has another version than in the recording.
        keeps_order: Steps must end in their recorded order. That is over once a write is absorbed.
        tolerances: Each says whether a difference in a step is only drift.
        likely_causes: Gives more lines for the first divergence.
        spell_flag: Writes a flag that is advised, if it is not to be given on a command line.
        tape_name: The tape's path, as messages show it.
        is_fenced: The kernel stops native code, so a message may say that nothing was called live.
    """

    def __init__(self, index: TapeIndex, changes: Changes, paths: Paths, redactor: Redactor) -> None:
        self._index, self._changes, self._paths, self._redactor = index, changes, paths, redactor
        self.edits: dict[str, None] = {}
        self.provenance = Provenance(index.recording, paths)
        self.divergence: Divergence | None = None
        self.problem: DejarunError | None = None
        self.on_divergence: Callable[[Divergence], object] | None = None
        self.live: list[LiveCall] = []
        self.absorbed: list[Absorbed] = []
        self.evaluated: list[Evaluated] = []
        self.unmatched: list[str] = []
        self.losses: dict[str, None] = {}
        self.is_upgraded = self.has_other_bookkeeping = False
        self.keeps_order = True
        self.recent: deque[Entry] = deque(maxlen=3)
        self.swaps: list[str] = []
        self.tolerances: list[Callable[[Aspect, Entry], bool]] = []
        self.likely_causes: Callable[[Reason], list[str]] = lambda reason: []
        self.spell_flag: Callable[[Flag], str] | None = None
        self.tape_name = str(index.recording.path)
        self.is_fenced = True
        self._first: Finding | None = None
        self.drifts: dict[str, tuple[Observed, Entry | None]] = {}  # each with the step that it is reported at
        self._last_finished: tuple[int, Entry] | None = None

    def drift(self, seen: Observed) -> None:
        """Note a difference that is tolerated. Repeats count once."""
        latest = self.recent[-1] if self.recent and seen.reason != "stdout" else None
        self.drifts.setdefault(f"{seen.sentence or seen.summary} {seen.differences}", (seen, seen.entry or latest))

    def tolerates(self, aspect: Aspect, entry: Entry) -> bool:
        return any(tolerance(aspect, entry) for tolerance in self.tolerances)

    def differs(
        self, aspect: Aspect, entry: Entry, summary: str, found: Sequence[Difference] = (), advice: Sequence[str] = ()
    ) -> None:
        """Note drift if this difference in a step is tolerated, and else raise a divergence."""
        seen = Observed(_REASONS[aspect], summary, entry=entry, differences=found, advice=advice)
        if self.tolerates(aspect, entry):
            name = self._index.name(entry)
            return self.drift(seen._replace(summary=name, sentence=f"{name}: {summary}"))
        if aspect == "sent" and self._changes.is_fork:
            from dejarun._engine.replay import messages

            seen = seen._replace(advice=messages.other_input(entry.begin.kind))
        if aspect == "gained":
            from dejarun._engine.replay import messages

            seen = seen._replace(advice=["", *messages.ways_on("model", None, False, self.spell_flag)])
        raise self.diverge(seen)

    def step_finished(self, entry: Entry, event: int) -> None:
        """Check that a step ends in its recorded order. `event` is the place of its last answer."""
        if not entry.is_required:
            return
        if self._last_finished is None or event > self._last_finished[0]:
            self._last_finished = (event, entry)
        elif not context.collecting():
            other, title = self._last_finished[1], self._index.title
            if self._changes.reorder is not None:
                if len(self.swaps) < _MOST_SWAPS:
                    self.swaps.append(swap := f"step {title(other)} now ends before step {title(entry)}")
                    summary = f"{self._index.name(other)} now ends before {self._index.name(entry)}"
                    self.drift(Observed("order", summary, entry=other, sentence=swap))
            elif self.keeps_order and not self._changes.is_fork:
                with suppress(Divergence):
                    summary = f"It was recorded as ending before step {title(other)}, and now ends after."
                    self.differs("order", entry, summary)

    def give_up(self, message: str) -> Divergence:
        """Make a divergence that says that dejarun cannot do what was asked."""
        from dejarun._engine.replay import messages

        self.problem = self.problem or DejarunError(messages.printable(message))
        return self.diverge(Observed("refused", message))

    def diverge(self, seen: Observed) -> Divergence:
        """Make a divergence, for the caller to raise if it can."""
        with context.passthrough():
            from dejarun._engine.replay import messages

            index, entry = self._index, seen.entry
            finding = self._as_data(seen, entry, callers.site(self._paths))
            finding["allow"] = self._redactor.data(self._what(seen.call)) if seen.call and not seen.is_stale else None
            is_past_the_end = not index.recording.complete and next(index.unused_steps(), None) is None
            if is_past_the_end and seen.reason != "budget":
                finding["reason"] = "incomplete"
            around = messages.Surroundings(
                steps=len(index.tape.steps) if index.steps else None,
                last_step=index.number(self.recent[-1]) if self.recent else None,
                after=[index.title(other) for other in list(self.recent) if other is not entry][-2:],
                notes=self._notes(seen, is_past_the_end),
                edits=(edits := self.provenance.all_edits(list(self.edits))),
                commit=self.provenance.commit,
                could_go_back=self.provenance.could_go_back(edits),
                live=messages.live_summary(self.live, self.is_fenced),
                tape=self.tape_name,
                ways_on=self._ways_on(seen.call, seen) if seen.call and self._changes.reorder is None else [],
            )
            brief = messages.of_divergence(finding, seen, around._replace(live=around.live * bool(self.live)), True)
            texts = self._redactor.data([messages.of_divergence(finding, seen, around), brief, around.ways_on])
            finding["message"], finding["brief"], finding["ways_on"] = texts
            divergence = Divergence(**{name: finding[name] for name in Divergence.FIELDS})  # type: ignore[literal-required]
            if self.divergence is None:
                self.divergence, self._first = divergence, finding
                index.order.hurried = True
                if self.on_divergence is not None:
                    self.on_divergence(divergence)
        return divergence

    def _as_data(self, seen: Observed, at: Entry | None, site: str | None) -> Finding:
        """A finding that is redacted and is strict JSON, without its message."""
        call, entry, step = seen.call, seen.entry, self._index.number(at)
        subject, kind = seen.subject or seen.summary, None
        if entry is not None and (call is None or (call.kind, call.name) == (entry.begin.kind, entry.begin.name)):
            subject, kind = self._index.name(entry), entry.begin.kind
        elif call is not None:
            subject, kind = f"{call.kind} {call.name}", call.kind
        finding = plain_finding(seen.reason, *self._redactor.data([subject, seen.summary]))
        found = json.loads(json.dumps(list(seen.differences)), parse_constant=str)  # NaN and the like become text
        found, site = self._redactor.data(found), site or (entry.begin.site if entry else None)
        finding.update({"kind": kind, "differences": found, "untried": seen.untried, "step": step, "site": site})
        return finding

    def _notes(self, seen: Observed, is_past_the_end: bool) -> list[str]:
        """What is known of the run as a whole that may explain a divergence."""
        from dejarun._engine.replay import messages

        recording, notes = self._index.recording, []
        if is_past_the_end:
            notes.append(messages.cut_short(recording.facts.get("outcome", {}).get("signal")))
        is_whole_request = is_request(recording.header) and recording.complete and not self._changes.is_fork
        if is_whole_request and not self.provenance.has_other_code(
            edits := self.provenance.all_edits(list(self.edits))
        ):
            notes += messages.earlier_requests(self.provenance.is_unchanged(edits), callers.user_function())
        if self.swaps:
            notes += ["", "The result depends on the order in which steps finish:", *self.swaps]
        if self.divergence is None and self.problem is None:
            notes += self.likely_causes(seen.reason)
        return notes

    def _what(self, call: Call) -> str:
        """The WHAT with which `--allow` lets a call be made."""
        kind = call.adapter or KINDS[call.kind]
        return kind.narrowest_what(kind.informed(call, self._index))

    def _ways_on(self, call: Call, seen: Observed) -> list[str]:
        from dejarun._engine.replay import messages

        kind, entry = call.adapter or KINDS[call.kind], seen.entry
        only_reads = kind.only_reads(call.request)
        is_in_its_place = entry is not None and entry.begin.name == call.name
        can_be_set = kind.can_be_set(call.request, "") or (only_reads and kind.can_be_set(call.request, []))
        step = self._index.number(entry) if is_in_its_place and can_be_set else None
        if seen.is_stale:
            return messages.ways_past_a_stale_read(kind.what(call), step, self.spell_flag)
        return messages.ways_on(self._what(call), step, only_reads, self.spell_flag)

    def report(self) -> Report:
        drift = []
        with context.passthrough():
            for seen, at in list(self.drifts.values()):
                from dejarun._engine.replay import messages

                drift.append(finding := self._as_data(seen, at, None))
                finding["message"] = self._redactor.data(messages.of_drift(seen))
        grounds = {each["ground"] for each in self.absorbed}
        is_other = self.has_other_bookkeeping or (self.is_upgraded and "library" in grounds)
        ended = "forked" if self._changes.is_fork else "drifted" if drift or is_other or grounds - {"ignored"} else None
        return Report(
            verdict="diverged" if self._first else ended or "reproduced",  # type: ignore[typeddict-item]
            divergence=self._first, live=list(self.live), drift=drift, absorbed=list(self.absorbed),
            other_bookkeeping=is_other, unmatched=list(self.unmatched), evaluated=list(self.evaluated),
            losses=self._redactor.data(list(self.losses)),
        )  # fmt: skip
