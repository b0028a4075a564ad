"""Two runs, lined up step by step around their first changed decision."""

import json
from hashlib import sha256

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._analysis.diff import compare
from dejarun._analysis.diff.align import Item, Pair, align, join_moves
from dejarun._analysis.diff.data import Cleaner
from dejarun._providers.parts import Json, mapping, without


def comparison(a: Tape, b: Tape, level: str, volatile: tuple[str, ...]) -> Json:
    diff = compare(a, b, level, volatile)
    (left, old), (right, new) = _items(a), _items(b)
    first = diff.first
    if first is not None and first.a and first.b:
        i, j = first.a - 1, first.b - 1
        pairs = [*_pairs(left, right, 0, 0, i, j), (i, j), *_pairs(left, right, i + 1, j + 1, len(left), len(right))]
    else:
        pairs = _pairs(left, right, 0, 0, len(left), len(right))
    rows = [
        {
            "a": None if x is None else x + 1,
            "b": None if y is None else y + 1,
            "same": x is not None and y is not None and (left[x].key, old[x]) == (right[y].key, new[y]),
        }
        for x, y in pairs
    ]
    return diff.to_json() | {"rows": rows}


def _pairs(left: list[Item], right: list[Item], i: int, j: int, end_i: int, end_j: int) -> list[Pair]:
    xs, ys = left[i:end_i], right[j:end_j]
    pairs: list[Pair] = []
    for x, y in join_moves(xs, ys, align(xs, ys))[0]:
        is_unlike = x is not None and y is not None and xs[x].family != ys[y].family
        one, other = None if x is None else x + i, None if y is None else y + j
        pairs += [(one, None), (None, other)] if is_unlike else [(one, other)]
    return pairs


def _items(tape: Tape) -> tuple[list[Item], list[bytes]]:
    """What lines each step up, and a digest of what it gave."""
    cleaner = Cleaner(tape)

    def digest(value: object) -> bytes:
        return sha256(json.dumps(cleaner.data(value), sort_keys=True, default=str).encode()).digest()

    items, results = [], []
    for step in tape.steps:
        asked, given = _sides(step)
        family = (step.kind, step.name if step.kind == "tool" else None)
        is_answer = isinstance(step, ModelStep) and not step.tool_calls  # these all have one key
        items.append(Item((family, digest(asked)), family, minor=is_answer))
        results.append(digest([given, step.error]))
    return items, results


def _sides(step: Step) -> tuple[object, object]:
    if isinstance(step, ModelStep):
        return [[call["name"], call["arguments"]] for call in step.tool_calls], step.text
    if isinstance(step, ToolStep):
        return step.arguments, step.result
    if step.kind == "http":
        return without(step.request, "headers", "extra"), without(mapping(step.response), "headers")
    return [step.name, step.request, step.sent], step.response
