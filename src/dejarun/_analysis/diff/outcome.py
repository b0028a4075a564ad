"""The outcome level: whether two runs ended alike, by any road."""

from collections import Counter

from dejarun._analysis import Tape
from dejarun._analysis.diff import effects
from dejarun._analysis.diff.calls import Call, Mismatch, mismatch
from dejarun._analysis.diff.conversations import threads
from dejarun._analysis.diff.data import (
    Cleaner,
    brief,
    canonical,
    changed_fields,
    cut,
    describe,
    has_facts,
    listed,
    structured,
    without_prose,
)
from dejarun._analysis.diff.result import ONLY_FREE_TEXT, Change, Findings
from dejarun._analysis.diff.turns import Turn, turns
from dejarun._analysis.diff.writes import writes
from dejarun._tape.header import is_request
from dejarun._values import Data

_ANSWERING = ("final_result", "final_answer")  # the tools through which frameworks take a model's answer


class _Side:
    def __init__(self, tape: Tape, volatile: tuple[str, ...], unseen: set[str]) -> None:
        cleaner = Cleaner(tape, volatile)
        self.imported = "imported" in tape.header
        self.writes = found = writes(tape, unseen)
        self.calls: dict[str, tuple[Call, int | None]] = {}
        self.times: Counter[str] = Counter()
        self.worded: set[str] = set()
        for step in (*found.seen, *found.assumed):
            call = Call.of(step.name, step.arguments, cleaner)
            self.worded.add(call.key)
            if step.name in found.hidden | unseen:  # a guess is not enough to make wording a difference
                call = call._replace(key=canonical([call.name, without_prose(call.arguments)]))
            self.calls.setdefault(call.key, (call, step.n))
            self.times[call.key] += 1
        self.effects = effects.of(tape, found, cleaner)
        stdout = cleaner.text(tape.stdout.decode(errors="replace")).strip()
        last = _last_turns(turns(tape, volatile))
        self.labels = sorted(turn.label for turn in last if turn.label is not None)
        self.step = last[-1].step.n if last else None
        printed = structured(stdout)
        self.printed = cleaner.data(structured(stdout.rpartition("\n")[2]) if printed is None else printed)
        if is_request(tape.header) and tape.steps:  # what a service prints is its log
            response = tape.steps[0].response if tape.steps[0].status is None else tape.steps[0].response["body"]
            self.printed = cleaner.data(structured(response) if isinstance(response, str) else response)
        answers = sorted((data for data in map(_answer, last) if data is not None), key=_facts)
        self.answer = answers[0] if len(answers) == 1 else answers or None
        self.words = [stdout, *sorted(cleaner.text(turn.step.text).strip() for turn in last)]


def _facts(data: Data) -> str:
    return canonical(without_prose(data))


def _last_turns(found: list[Turn]) -> list[Turn]:
    """The run's last decision; or, if it ends in conversations side by side, the last of each."""
    outer = threads([turn for turn in found if turn.step.inside is None] or found)
    outer.sort(key=lambda thread: thread.turns[-1].step.n or 0)
    if not outer:
        return []
    last = outer[-1].turns[0].step
    beside = (t for t in outer[:-1] if t.concurrent and (t.turns[-1].step.ended or "") > (last.started or ""))
    if outer[-1].concurrent and last.inside is None and any(beside):
        return [thread.turns[-1] for thread in outer if thread.concurrent]
    return [outer[-1].turns[-1]]


def _answer(turn: Turn) -> Data:
    return next((call.arguments for call in turn.calls if call.name.startswith(_ANSWERING)), turn.data)


def ending_changes(a: Tape, b: Tape) -> list[Change]:
    """Another exception type, or else another exit status. A run that is incomplete has neither."""
    if not a.complete or not b.complete:
        return []
    old, new = (tape.outcome.exception and tape.outcome.exception.get("type") for tape in (a, b))
    codes = f"exits with {b.outcome.exit_code} instead of {a.outcome.exit_code}"
    if old != new:
        summary = f"raises {new} instead of {old}" if old and new else f"now raises {new}" if new else None
        summary = summary or f"no longer raises {old}"
        detail = f": {brief(b.outcome.exception.get('message'))}" if b.outcome.exception else ""
        also = f", and {codes}" if a.outcome.exit_code != b.outcome.exit_code else ""
        return [Change(None, None, summary + detail + also, summary)]
    if a.status != b.status:
        summary = f"answers with {b.status} instead of {a.status}"
        return [Change(None, None, summary, summary)]
    return [Change(None, None, codes, "exits with another status")] * (a.outcome.exit_code != b.outcome.exit_code)


def compare(a: Tape, b: Tape, volatile: tuple[str, ...]) -> Findings:
    # What is only a guess for an imported run is guessed for both, or the same call would write in one alone.
    unseen = {name for tape in (a, b) if "imported" in tape.header for name in writes(tape).hidden}
    old, new = _Side(a, volatile, unseen), _Side(b, volatile, unseen)
    found = Findings(_write_changes(old, new, a.complete, b.complete))
    printed = old.printed is not None or new.printed is not None
    x, y = (without_prose(side.printed if printed else side.answer) for side in (old, new))
    if a.complete and b.complete and canonical(x) != canonical(y):
        steps = (None, None) if printed else (old.step, new.step)
        if x is None or y is None:
            summary = "now has a structured result" if x is None else "no longer has a structured result"
            found.changes.append(Change(*steps, f"{summary}: {brief(y if x is None else x)}", summary))
        else:
            summary = f"the result has another {changed_fields(x, y)}"
            found.changes.append(Change(*steps, f"the result differs: {describe(x, y)}", summary))
    elif a.complete and b.complete and not printed and old.labels != new.labels:
        if len(old.labels) == len(new.labels):
            message = (
                f"answers {listed(list(map(brief, new.labels)))} instead of {listed(list(map(brief, old.labels)))}"
            )
            found.changes.append(Change(old.step, new.step, message, "answers with another label"))
        else:
            found.doubts.append("One run ends with a label and the other with free text.")
    if a.complete and b.complete and not (old.imported or new.imported):
        effects.compare(old.effects, new.effects, found)
    found.changes += ending_changes(a, b)
    if a.uncaptured or b.uncaptured:
        found.doubts.append("What was not captured may have written.")
    if not found.changes:
        has_result = bool(old.labels) or (x is not None and has_facts(x))
        _add_doubts(found, old, new, bool(old.calls or has_result or a.outcome.exception or a.outcome.exit_code))
    if hidden := sorted(old.writes.hidden | new.writes.hidden):
        assumed = sorted({step.name for side in (old, new) for step in side.writes.assumed})
        found.notes.append(
            f"The tapes cannot show whether {cut(listed(hidden), 60) if len(hidden) < 3 else 'the tools'} wrote. "
            f"From their names, and leaving out calls that failed, these are assumed to: {listed(assumed) or 'none'}."
        )
    return found


def _add_doubts(found: Findings, old: _Side, new: _Side, judged: bool) -> None:
    if old.worded != new.worded:
        found.doubts.append("The calls that are assumed to write differ in free text alone.")
    if old.words != new.words or canonical(old.answer) != canonical(new.answer):
        if judged:
            found.notes.append("The final answer or the output is worded differently, which was not judged.")
        else:
            found.doubts.append(ONLY_FREE_TEXT)
    elif not judged and not any(old.words) and (old.imported or new.imported):
        found.doubts.append("There is nothing to judge: no exit status, no answer and no call that wrote.")
    elif not judged and not any(old.words) and not (old.effects.counts or new.effects.counts):
        found.notes.append("Only the exit status was judged: there is no result, no output and no call that wrote.")


def _write_changes(old: _Side, new: _Side, a_complete: bool, b_complete: bool) -> list[Change]:
    left = mismatch(*([call for call, _ in side.calls.values()] for side in (old, new)))
    parts = [(old.calls[x.key][1], new.calls[y.key][1], Mismatch([], [], [(x, y)])) for x, y in left.altered]
    parts += [(old.calls[x.key][1], None, Mismatch([x], [], [])) for x in left.removed if b_complete]
    parts += [(None, new.calls[y.key][1], Mismatch([], [y], [])) for y in left.added if a_complete]
    parts.sort(key=lambda part: part[0] or part[1] or 0)
    changes = [Change(i, j, part.message, part.summary, writes=True) for i, j, part in parts]
    for key, before in old.times.items():
        if (now := new.times[key]) not in (0, before) and (a_complete if now > before else b_complete):
            call, at = old.calls[key]
            summary = f"calls {call.name} {'more' if now > before else 'less'} often"
            message = f"calls {call} {effects.times(now)} instead of {effects.times(before)}"
            changes.append(Change(at, new.calls[key][1], message, summary, writes=True))
    return changes
