"""Properties of alignment, on seeded random sequences."""

import random

import pytest

from dejarun._analysis.diff.align import Item, _common, align, join_moves


def items(keys):
    return [Item(key, key % 7, minor=key == 0) for key in keys]


def changes(a, b):
    a, b = items(a), items(b)
    pairs, moves = join_moves(a, b, align(a, b))
    assert sorted(i for i, _ in pairs if i is not None) == list(range(len(a)))
    assert sorted(j for _, j in pairs if j is not None) == list(range(len(b)))
    return [(i, j) for i, j in pairs if i is None or j is None or (i, j) in moves or a[i].key != b[j].key]


def sequence(rng):
    alphabet = rng.choice([2, 5, 1000])
    return [rng.randrange(alphabet) for _ in range(rng.choice([0, 1, 2, 10, 40, 400]))]


@pytest.mark.parametrize("seed", range(4))
def test_every_item_is_placed_once_and_in_order(seed):
    rng = random.Random(seed)
    for _ in range(25):
        a, b = sequence(rng), sequence(rng)
        pairs = align(items(a), items(b))
        assert [i for i, _ in pairs if i is not None] == list(range(len(a)))
        assert [j for _, j in pairs if j is not None] == list(range(len(b)))
        assert bool(changes(a, b)) == (a != b)


@pytest.mark.parametrize("seed", range(4))
def test_one_edit_is_one_change_even_among_repeats(seed):
    rng = random.Random(seed)
    for _ in range(100):
        a = sequence(rng)
        at = rng.randint(0, len(a))
        longer = [*a[:at], rng.randrange(5), *a[at:]]
        assert [i for i, _ in changes(a, longer)] == [None]
        assert [j for _, j in changes(longer, a)] == [None]
        assert changes(longer, [*a[:at], -1, *a[at:]]) == [(at, at)]


@pytest.mark.parametrize("seed", range(4))
def test_scattered_edits_are_no_more_changes_than_edits(seed):
    rng = random.Random(seed)
    for length in (30, 100, 2000):
        a = list(range(1, length))
        b, edits = list(a), rng.randint(2, 9)
        for edit in range(edits):
            at = rng.randrange(len(b))
            b[at : at + rng.randint(0, 1)] = [-1 - edit] * rng.randint(0, 1)
        assert len(changes(a, b)) <= edits


@pytest.mark.parametrize("seed", range(4))
def test_one_move_is_one_change(seed):
    rng = random.Random(seed)
    for length in (5, 50, 2000):
        a = list(range(1, length))
        b = list(a)
        old, new = rng.sample(range(len(a)), 2)
        b.insert(new, b.pop(old))
        assert len(changes(a, b)) == 1


def test_the_common_subsequence_is_a_longest():
    rng = random.Random(0)
    for _ in range(200):
        a, b = ([rng.randrange(4) for _ in range(rng.randrange(20))] for _ in "ab")
        row = [0] * (len(b) + 1)
        for x in a:
            above, row = row, [0]
            for j, y in enumerate(b):
                row.append(above[j] + 1 if x == y else max(above[j + 1], row[j]))
        found = _common(a, b)
        assert len(found) == row[-1]
        assert all(a[i] == b[j] for i, j in found)
