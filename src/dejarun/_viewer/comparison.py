"""Lays two runs side by side. The verdict, the changes and the pairs of steps that were judged are the diff's own."""

import json
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from itertools import pairwise

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._analysis.diff import Diff, compare
from dejarun._analysis.diff.align import Item, Pair, align
from dejarun._analysis.diff.data import Cleaner
from dejarun._providers.parts import Json, mapping, without


def comparison(a: Tape, b: Tape, level: str, volatile: tuple[str, ...]) -> Json:
    """The diff's JSON, and `rows`, in which each step of both runs stands once.

    A row has the steps `a` and `b`; the places of its `changes` in the diff's list; `elsewhere`, the other run's step
    that a lone one was judged against; and a `mark`: first, change, wording, other (this level ignores it) or same.
    """
    diff = compare(a, b, level, volatile)
    old, new = _Side(a), _Side(b)
    judged = [*diff.pairs, *((change.a, change.b) for change in diff.changes)]
    in_b, in_a = {x: y for x, y in judged if x and y}, {y: x for x, y in judged if x and y}
    changes_at: defaultdict[Pair, list[int]] = defaultdict(list)
    for place, change in enumerate(diff.changes):
        changes_at[change.a, None].append(place)
        changes_at[None, change.b].append(place)
    changes_at.pop((None, None), None)
    rows = []
    for x, y in _lined_up(old, new, [diff.parting, *judged] if diff.parting else judged):
        changes = sorted({*changes_at[x, None], *changes_at[None, y]})
        other_x, other_y = x or in_a.get(y or 0), y or in_b.get(x or 0)
        mark = "change" if changes else _unchanged_mark(diff, old, new, other_x, other_y)
        rows.append(
            {
                "a": x,
                "b": y,
                "mark": "first" if (x, y) == diff.parting else mark,
                "changes": changes,
                "elsewhere": None if x and y else other_y if x else other_x,
            }
        )
    return diff.to_json() | {"rows": rows}


class _Side:
    """One run. By step number, `items` has what lines a step up, and `results` a digest of what it gave."""

    def __init__(self, tape: Tape) -> None:
        cleaner = Cleaner(tape)

        def digest(value: object) -> bytes:
            return sha256(json.dumps(cleaner.data(value), sort_keys=True, default=str).encode()).digest()

        self.steps = tape.steps
        self.items: dict[int, Item] = {}
        self.results: dict[int, bytes] = {}
        for n, step in enumerate(tape.steps, 1):
            asked, given = _asked_and_given(step)
            family = (step.kind, step.name if step.kind == "tool" else None)
            is_answer = isinstance(step, ModelStep) and not step.tool_calls  # these all have one key
            self.items[n] = Item((family, digest(asked)), family, minor=is_answer)
            self.results[n] = digest([given, step.error])

    def to_line_up(self, numbers: range, judged: set[int | None]) -> list[Item]:
        """The items of some steps. One that the diff has judged is like no other, so that it gets no second partner."""
        return [Item(alone := object(), alone) if n in judged else self.items[n] for n in numbers]


def _unchanged_mark(diff: Diff, old: _Side, new: _Side, x: int | None, y: int | None) -> str:
    """The mark of two steps in which the diff found no change."""
    if not x or not y:
        return "other"
    is_asked_alike = old.items[x].key == new.items[y].key
    if diff.level == "exact" or (is_asked_alike and old.results[x] == new.results[y]):
        return "same"
    steps = old.steps[x - 1], new.steps[y - 1]
    return "wording" if is_asked_alike and all(step.kind == "model" and not step.error for step in steps) else "other"


def _lined_up(old: _Side, new: _Side, judged: list[Pair]) -> Iterator[Pair]:
    """Keeps each judged pair that crosses no earlier one, and lines up the steps between those by their likeness."""
    anchors = [(0, 0), (len(old.steps) + 1, len(new.steps) + 1)]
    taken_in_a: set[int | None] = set()
    taken_in_b: set[int | None] = set()
    for x, y in judged:
        if x and y and x not in taken_in_a and y not in taken_in_b:
            place = bisect(anchors, (x, y))
            if anchors[place - 1][1] < y < anchors[place][1]:
                anchors.insert(place, (x, y))
        taken_in_a.add(x)
        taken_in_b.add(y)
    for (after_x, after_y), (x, y) in pairwise(anchors):
        xs, ys = range(after_x + 1, x), range(after_y + 1, y)
        left, right = old.to_line_up(xs, taken_in_a), new.to_line_up(ys, taken_in_b)
        for i, j in align(left, right):
            one, other = None if i is None else xs[i], None if j is None else ys[j]
            is_unlike = i is not None and j is not None and left[i].family != right[j].family
            yield from [(one, None), (None, other)] if is_unlike else [(one, other)]
        if x <= len(old.steps):
            yield x, y


def _asked_and_given(step: Step) -> tuple[object, object]:
    if isinstance(step, ModelStep):
        return [[call["name"], call["arguments"]] for call in step.tool_calls], step.text
    if isinstance(step, ToolStep):
        return step.arguments, step.result
    if step.kind == "http":
        return without(step.request, "headers", "extra"), without(mapping(step.response), "headers")
    return [step.name, step.request, step.sent], step.response
