"""The decision level: the same tools with the same arguments at each junction."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dejarun._analysis import Tape, ToolStep, declined
from dejarun._analysis.diff import exact, inputs
from dejarun._analysis.diff.align import align, join_moves, without_tail
from dejarun._analysis.diff.calls import mismatch, names, spelled
from dejarun._analysis.diff.conversations import paired, threads
from dejarun._analysis.diff.data import Cleaner, brief, changed_fields, describe
from dejarun._analysis.diff.outcome import ending_changes
from dejarun._analysis.diff.result import ONLY_FREE_TEXT, Change, Findings, place
from dejarun._analysis.diff.turns import Turn, turns
from dejarun._analysis.diff.writes import writes


class _Difference(NamedTuple):
    """Two decisions that differ, or one that the other run lacks.

    Attributes:
        junction: What each run decided at this point of the conversation, if it got so far.
    """

    old: Turn | None
    new: Turn | None
    junction: tuple[Turn | None, Turn | None]
    order: int


def compare(a: Tape, b: Tape, volatile: tuple[str, ...]) -> Findings:
    old, new = turns(a, volatile), turns(b, volatile)
    if not old and not new:
        return _without_decisions(a, b)
    sequences = paired(threads(old), threads(new))
    found = Findings()
    differences = [each for xs, ys in sequences for each in _differences(xs, ys, a.complete, b.complete, found)]
    differences.sort(key=lambda each: each.order)
    if differences:
        writers = _writers(a, b)
        found.changes = [change_between(each.old, each.new, writers) for each in differences]
        _explain(found, differences[0], (Cleaner(a), Cleaner(b)))
    elif changes := _declined(a, b, found):
        found.changes = changes
    elif not any(turn.calls or turn.step.text for turn in (*old, *new)):
        found.doubts.append("The tapes do not hold what the model said.")
    elif _wording(old, a) != _wording(new, b):
        if all(turn.is_free_text for turn in (*old, *new)):
            found.doubts.append(ONLY_FREE_TEXT)
        else:
            found.notes.append("The replies are worded differently, which this level ignores.")
    found.notes += [f"B also ends differently: it {change.message}." for change in ending_changes(a, b)]
    for side, tape in (("A", a), ("B", b)):
        if unread := next((step for step in tape.steps if step.kind == "http" and step.warning), None):
            found.doubts.append(f"Step {unread.n} of {side} is a model call that could not be read or compared.")
    return found


def _writers(a: Tape, b: Tape) -> set[str]:
    """The tools that wrote in either run."""
    return {call.name for found in (writes(a), writes(b)) for call in (*found.seen, *found.assumed)}


def _declined(a: Tape, b: Tape, found: Findings) -> list[Change]:
    """The tools that the code ran less often in one run, though the model decided alike."""
    if not all(tape.complete and "imported" not in tape.header for tape in (a, b)):
        return []
    left_out = {
        each for x, y in ((a, b), (b, a)) for each in declined.declined(x.steps, declined.writing_tools(y.steps))
    }
    by_the_code = ([step for step in x.steps if isinstance(step, ToolStep) and not step.hosted] for x in (a, b))
    old, new = ([step for step in steps if step not in left_out] for steps in by_the_code)
    for call in declined.in_doubt(a.steps, b.steps)[:1] if b.parent is not None and b.parent == a.id else ():
        found.doubts.append(f"Step {call.n} of B gives {call.name} another result: the code may have declined it.")
    before, after = (Counter(step.name for step in steps) for steps in (old, new))
    changes = []
    for name in [*(before - after), *(after - before)]:
        is_fewer = after[name] < before[name]
        more, fewer = (
            [step for step in side if step.name == name] for side in ((old, new) if is_fewer else (new, old))
        )
        unasked = [step for step in more if not step.asked_by][sum(not step.asked_by for step in fewer) :]
        last, when = (unasked or more)[-1].n, "though no reply asks for it" if unasked else "when the model asks for it"
        words = f"{'no longer runs' if is_fewer else 'now runs'} {name} {when}"
        in_a, in_b = (last, None) if is_fewer else (None, last)
        changes.append(Change(in_a, in_b, words, words, writes=name in _writers(a, b)))
    return changes


def _wording(found: list[Turn], tape: Tape) -> list[str]:
    return sorted(map(Cleaner(tape).text, (turn.step.text.strip() for turn in found)))


def _without_decisions(a: Tape, b: Tape) -> Findings:
    steps = exact.compare(a, b)
    if a.steps and not (steps.changes or steps.doubts) and a.stdout == b.stdout:
        return Findings(notes=["Neither tape holds a decision of a model, but all their steps are the same."])
    return Findings(doubts=["Neither tape holds a decision of a model. Try --level exact or --level outcome."])


def _differences(
    xs: list[Turn], ys: list[Turn], a_complete: bool, b_complete: bool, found: Findings
) -> Iterator[_Difference]:
    left, right = [turn.item for turn in xs], [turn.item for turn in ys]
    lined_up = align(left, right)
    pairs, moves = join_moves(left, right, lined_up)
    # Each index of a run -> the place in both runs where it was lined up.
    places: dict[tuple[int, int | None], tuple[int, int]] = {}
    at_a = at_b = 0
    for i, j in lined_up:
        places[0, i] = places[1, j] = at_a, at_b
        at_a, at_b = at_a + (i is not None), at_b + (j is not None)
    found.pairs += [
        (None if i is None else xs[i].step.n, None if j is None else ys[j].step.n)
        for i, j in pairs
        if (i, j) not in moves
    ]
    for i, j in without_tail(pairs, a_complete, b_complete):
        if i is None or j is None or (i, j) in moves or left[i].key != right[j].key or xs[i].has_another_label(ys[j]):
            at_a, at_b = min(places[side, index] for side, index in enumerate((i, j)) if index is not None)
            junction = (xs[at_a] if at_a < len(xs) else None, ys[at_b] if at_b < len(ys) else None)
            # In A's numbers, so that the changes of one conversation keep their order.
            order = (xs[min(at_a, len(xs) - 1)] if xs else ys[at_b]).step.n or 0
            yield _Difference(None if i is None else xs[i], None if j is None else ys[j], junction, order)
        elif (xs[i].label is None) != (ys[j].label is None):
            where = place(xs[i].step.n, ys[j].step.n)
            found.doubts.append(f"One run answers with a label and the other with free text: {where}.")


def _number(turn: Turn | None) -> int | None:
    return turn.step.n if turn else None


def change_between(old: Turn | None, new: Turn | None, writers: set[str]) -> Change:
    """How two decisions differ, in words."""
    left = mismatch(old.calls if old else [], new.calls if new else [])
    message, summary, tools = left.message, left.summary, left.tools
    if old and new and old.has_another_label(new):
        summary = "answers with another label"
        message = f"answers {brief(new.said)} instead of {brief(old.said)}"
    elif old and new and old.item.key == new.item.key:
        summary = f"calls {names(new.calls)} at another point" if new.calls else "answers at another point"
        message, tools = f"{summary}: {spelled(new.calls) or new}", {call.name for call in new.calls}
    elif old and new and bool(old.calls) != bool(new.calls):
        words = "answers instead of calling {}" if old.calls else "calls {} instead of answering"
        calls = old.calls or new.calls
        summary = words.format(names(calls))
        message = words.format(spelled(calls))
    elif old and new and not summary:
        if old.data is None or new.data is None:
            summary = "answers with JSON instead of text" if old.data is None else "answers with text instead of JSON"
            message = f"{summary}: {old} -> {new}"
        else:
            summary = f"answers with another {changed_fields(old.facts, new.facts)}"
            message = f"answers with {describe(old.facts, new.facts)}"
    elif not summary:
        summary = "gives one answer fewer" if old else "gives one more answer"
        message = f"{summary}: {str(old or new).removeprefix('answers ')}"
    return Change(_number(old), _number(new), message, summary, writes=bool(tools & writers))


def _explain(found: Findings, first: _Difference, cleaners: tuple[Cleaner, Cleaner]) -> None:
    x, y = first.junction
    change = found.changes[0]
    found.parting = _number(x), _number(y)
    found.lead = [f"First changed decision: {place(*found.parting)}"]
    # The two lines below may be cut before the argument that differs.
    altered = first.old and first.new and first.old.item.family == first.new.item.family
    found.lead.append(f"  B {change.message if altered else change.summary}")
    found.lead += [f"    {side}: {turn or 'no further model call'}" for side, turn in (("A", x), ("B", y))]
    if x and y and x.is_the_reply_of(y) and x.item.key != y.item.key:
        found.cause = ["The model's reply was the same: the code made the difference."]
    elif x and y:
        found.cause = inputs.cause(x.step, y.step, cleaners)
        if mismatch(x.unasked, y.unasked).tools:
            found.cause.append("Calls differ that no reply names, so the code may be the cause instead.")
    else:
        found.cause = [f"{'B' if x else 'A'} got no reply from a model at this point, so there is no input to compare."]
