"""Lines up two sequences, so that one inserted, removed or altered item is one difference."""

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import NamedTuple

Pair = tuple[int | None, int | None]

_MOST_CELLS = 60_000  # of the table of costs; a larger stretch is first cut at the items that it shares
# Altering an item costs less than removing it and adding another, but shifting a row of like items costs more.
_GAP, _MINOR_GAP, _AKIN, _UNLIKE = 6, 3, 7, 11


class Item(NamedTuple):
    """One thing to line up.

    Attributes:
        key: Equal for items that are the same.
        family: Equal for items that are versions of one another.
        minor: It is a poor landmark, and gives way to the others.
    """

    key: Hashable
    family: Hashable
    minor: bool = False


def align(a: Sequence[Item], b: Sequence[Item]) -> list[Pair]:
    """Every index of both, in order, each with its counterpart or None."""
    return _stretch(a, b, range(len(a)), range(len(b)), 0)


def join_moves(a: Sequence[Item], b: Sequence[Item], pairs: list[Pair]) -> tuple[list[Pair], set[Pair]]:
    """The pairs again, with an item that is missing in one place and turns up in another as one pair; and those.

    A move stands where its earlier half stood.
    """
    loose = [(i, j) for i, j in pairs if i is None or j is None or a[i].family != b[j].family]
    added: dict[Hashable, deque[int]] = {}
    for _, j in loose:
        if j is not None and not b[j].minor:
            added.setdefault(b[j].key, deque()).append(j)
    to: dict[int | None, int] = {
        i: added[a[i].key].popleft() for i, _ in loose if i is not None and added.get(a[i].key)
    }
    back: dict[int | None, int | None] = {j: i for i, j in to.items()}
    joined: list[Pair] = []
    for i, j in pairs:
        if i in to or j in back:
            joined += [(i, to.get(i)), (back.get(j), j)]
        else:
            joined.append((i, j))
    return [pair for pair in dict.fromkeys(joined) if pair != (None, None)], set(to.items())


def without_tail(pairs: list[Pair], a_complete: bool, b_complete: bool) -> list[Pair]:
    """Without what one run did after the other's tape breaks off."""
    end = len(pairs)
    for side, complete in enumerate((a_complete, b_complete)):
        while not complete and end and pairs[end - 1][side] is None:
            end -= 1
    return pairs[:end]


def _stretch(a: Sequence[Item], b: Sequence[Item], left: range, right: range, field: int) -> list[Pair]:
    head: list[Pair] = []
    tail: list[Pair] = []
    while left and right and a[left[0]].key == b[right[0]].key:
        head.append((left[0], right[0]))
        left, right = left[1:], right[1:]
    while left and right and a[left[-1]].key == b[right[-1]].key:
        tail.append((left[-1], right[-1]))
        left, right = left[:-1], right[:-1]
    if len(left) * len(right) <= _MOST_CELLS:
        head += _cheapest(a, b, left, right)
    elif field > 1:  # neither keys nor families are shared
        head += zip_longest(left, right)
    else:
        i, j = left.start, right.start
        for x, y in _common([a[n][field] for n in left], [b[n][field] for n in right]):
            head += _stretch(a, b, range(i, left[x]), range(j, right[y]), field + 1)
            head.append((left[x], right[y]))
            i, j = left[x] + 1, right[y] + 1
        head += _stretch(a, b, range(i, left.stop), range(j, right.stop), field + 1)
    return head + tail[::-1]


def _common(a: list[Hashable], b: list[Hashable]) -> list[tuple[int, int]]:
    """A longest common subsequence. Each row of the usual table is one integer, with a 0 bit where the length grows."""
    places: dict[Hashable, int] = {}
    for j, key in enumerate(b):
        places[key] = places.get(key, 0) | 1 << j
    ones = (1 << len(b)) - 1
    rows = [ones]
    for key in a:
        matches = rows[-1] & places.get(key, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & ones)
    found = []
    i, j = len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            found.append((i, j))
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return found[::-1]


def _gap(item: Item) -> int:
    return _MINOR_GAP if item.minor else _GAP


def _swap(x: Item, y: Item) -> int:
    if x.key == y.key:
        return 0
    if x.minor or y.minor:
        return _gap(x) + _gap(y) - (2 if x.family == y.family else 1)
    return _AKIN if x.family == y.family else _UNLIKE


def _cheapest(a: Sequence[Item], b: Sequence[Item], left: range, right: range) -> list[Pair]:
    xs, ys = [a[i] for i in left], [b[j] for j in right]
    gaps = [_gap(y) for y in ys]
    rest = [[0] * (len(ys) + 1) for _ in range(len(xs) + 1)]  # the least cost of xs[i:] against ys[j:]
    for j in reversed(range(len(ys))):
        rest[-1][j] = rest[-1][j + 1] + gaps[j]
    for i in reversed(range(len(xs))):
        row, below, gap = rest[i], rest[i + 1], _gap(xs[i])
        row[-1] = below[-1] + gap
        for j in reversed(range(len(ys))):
            row[j] = min(below[j + 1] + _swap(xs[i], ys[j]), below[j] + gap, row[j + 1] + gaps[j])
    pairs: list[Pair] = []
    i = j = 0
    while i < len(xs) or j < len(ys):
        if i < len(xs) and j < len(ys) and rest[i][j] == rest[i + 1][j + 1] + _swap(xs[i], ys[j]):
            pairs.append((left[i], right[j]))
            i, j = i + 1, j + 1
        elif i < len(xs) and rest[i][j] == rest[i + 1][j] + _gap(xs[i]):
            pairs.append((left[i], None))
            i += 1
        else:
            pairs.append((None, right[j]))
            j += 1
    return pairs
