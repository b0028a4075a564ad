"""Pickles of equal values match, whichever strings they share."""

import json
import pickle
import random

import pytest

from dejarun._kinds.pickles import unshared


def value(chance, depth=0):
    if depth > 3 or chance.random() < 0.4:
        return chance.choice(["name", "kind", "long" * 100, 7, None])
    items = [value(chance, depth + 1) for _ in range(chance.randrange(5))]
    return items if chance.random() < 0.5 else dict(zip(("name", "kind", "more"), items, strict=False))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_equal_values_give_one_pickle_that_still_holds_them(protocol):
    chance = random.Random(protocol)
    for _ in range(100):
        shared = value(chance)
        rebuilt = json.loads(json.dumps(shared))
        first, second = (unshared(pickle.dumps([each, "name", each], protocol)) for each in (shared, rebuilt))
        assert first == second and pickle.loads(first) == [shared, "name", shared]


@pytest.mark.parametrize("data", [b"\x80\x04 is no pickle.", b"\x80\x04h\x09.", pickle.dumps(["x" * 9999] * 9999)])
def test_what_is_malformed_or_would_grow_vast_is_left_alone(data):
    assert unshared({"rows": [data]}) == {"rows": [data]}


def test_a_boundarys_result_can_be_pickled_into_a_database(roundtrip):
    roundtrip("""
        import dejarun, pickle, sqlite3
        @dejarun.boundary
        def tags(file):
            return [(file, "def"), (file, "ref")]
        cache = sqlite3.connect("cache.db")
        cache.execute("create table cache(value)")
        cache.execute("insert into cache values (?)", [pickle.dumps(tags("cart.py"))])
    """)
