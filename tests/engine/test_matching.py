"""Which recorded call answers a new one."""

import random

import pytest
from support.in_memory import post, query, replay_of, tool

from dejarun._kinds.database import Database

SHOP, MODEL = "https://shop.example/orders", "https://api.openai.com/v1/chat/completions"


def taken(player, call, lane=0):
    entry = player.matcher.take(lane, call)
    return entry and entry.begin.id


@pytest.mark.parametrize(
    ("recorded", "now"),
    [
        (post(SHOP, b'{"a": 1, "b": 2}'), post(SHOP, b'{"b":2,"a":1}')),
        (post(SHOP + "?a=1&b=2", {}), post(SHOP + "?b=2&a=1", {})),
        (post(SHOP, {}, user_agent="sdk/1", authorization="Bearer a"), post(SHOP, {}, user_agent="sdk/2")),
        (post(MODEL, {"model": "m"}), post("http://localhost:1/v1/chat/completions", {"model": "m"})),
        (tool("say", text="<Order object at 0x7f3a5c2e1d50>"), tool("say", text="<Order object at 0x7f0000000000>")),
    ],
)
def test_what_plays_no_part(tmp_path, recorded, now):
    assert taken(replay_of(tmp_path, [recorded]), now) == 1


@pytest.mark.parametrize(
    ("recorded", "now"),
    [
        (post(SHOP, {"n": 1}), post(SHOP, {"n": True})),
        (post(SHOP, {"n": [1, 2]}), post(SHOP, {"n": [2, 1]})),
        (post(SHOP, {}), post("https://other.example/orders", {})),
        (post(SHOP, {}, x_tenant="a"), post(SHOP, {}, x_tenant="b")),
        (query("select ?", "a"), query("select ?", b"a")),
        (tool("refund", amount=1), tool("charge", amount=1)),
    ],
)
def test_what_makes_another_call(tmp_path, recorded, now):
    assert taken(replay_of(tmp_path, [recorded]), now) is None


def test_among_equal_calls_a_lane_gets_its_own_and_then_the_earliest(tmp_path):
    player = replay_of(tmp_path, [tool("roll")] * 4, lanes=[1, 2, 2, 1])
    assert [taken(player, tool("roll"), lane) for lane in (2, 2, 2, 3, 1)] == [2, 3, 1, 4, None]


def test_each_call_is_found_once_in_any_order(tmp_path):
    rng = random.Random(15)
    for _ in range(50):
        keys = [rng.randrange(4) for _ in range(rng.randrange(1, 12))]
        player = replay_of(tmp_path, [tool("get", key=key) for key in keys], lanes=[rng.randrange(3) for _ in keys])
        asked = rng.sample(keys, len(keys))
        found = [taken(player, tool("get", key=key), rng.randrange(4)) for key in asked]
        assert [keys[n - 1] for n in found] == asked and len(set(found)) == len(keys)
        assert taken(player, tool("get", key=keys[0])) is None


def test_an_adapters_rule_applies_to_its_own_calls_alone(tmp_path):
    class Cache(Database):
        name = "cache"

        def match_key(self, request):
            return {"key": request["key"]}

    def get(key, timeout):
        return Cache().marked(Cache().call("get", {"key": key, "timeout": timeout}))

    player = replay_of(tmp_path, [query("select 1"), get("a", 1)])
    assert [taken(player, call) for call in (get("b", 1), get("a", 2), query("select 1"))] == [None, 2, 1]


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        *((sql, True) for sql in ("CALL refund(1)", "EXEC refund", "COPY t FROM 'x.csv'", "select 1; vacuum")),
        *((sql, False) for sql in ("(select 'delete')", "-- why\nBEGIN;", "COPY t TO STDOUT", "SET x = 1", "")),
    ],
)
def test_a_statement_writes_unless_it_is_known_to_read(sql, writes):
    assert Database().writes({"sql": sql}) is writes
