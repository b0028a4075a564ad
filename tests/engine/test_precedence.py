"""A fork answers a call by the first rule that applies: set, live, tape, default, allow, stop."""

import itertools

import pytest
from support.in_memory import answer, post, query, replay_of, tool

from dejarun import Divergence
from dejarun._fork import credentials
from dejarun._tape.reader import Recording
from dejarun._tape.records import Answer

LIVE = ("live", "from the world")
# Each rule, the CHANGES that turn it on, and what it answers. The tape's rule needs only the recorded arguments.
RULES = {
    "set": ({"tools": {"refund": "set"}}, ("edited", "set")),
    "live": ({"live": ["tool:refund"]}, LIVE),
    "tape": ({}, ("tape", 1)),
    "default": ({"defaults": {"refund": "default"}}, ("edited", "default")),
    "allow": ({"allow": ["tool:refund"]}, LIVE),
}


@pytest.mark.parametrize(
    "on", [on for count in range(1, 6) for on in itertools.combinations(RULES, count)], ids="+".join
)
def test_the_first_rule_wins(tmp_path, on):
    changes = {name: value for rule in on for name, value in RULES[rule][0].items()}
    player = replay_of(tmp_path, [tool("refund", order=1)], new_run=True, **changes)
    assert answer(player, tool("refund", order=1 if "tape" in on else 2)) == RULES[on[0]][1]
    assert player.report()["live"] == [{"kind": "tool", "name": "refund"}] * (on[0] in ("live", "allow"))


@pytest.mark.parametrize("flag", ["live", "allow"])
@pytest.mark.parametrize("what", ["model", "db", "tool:charge", "http:shop.example"])
def test_a_call_that_no_rule_covers_stops(tmp_path, flag, what):
    player = replay_of(tmp_path, [tool("refund", order=1)], **{flag: [what]})
    with pytest.raises(Divergence) as raised:
        answer(player, tool("refund", order=2))
    assert (raised.value.reason, player.report()["live"]) == ("miss", [])


def test_live_begins_at_from(tmp_path):
    calls = [query(f"select {n}") for n in range(3)]
    player = replay_of(tmp_path, calls, live=["db"], start=2)
    assert [answer(player, call) for call in calls] == [("tape", 1), LIVE, LIVE]


def test_a_call_before_from_is_never_allowed(tmp_path):
    player = replay_of(tmp_path, [query("select 1"), query("select 2")], allow=["db"], start=2)
    with pytest.raises(Divergence):
        answer(player, query("select 9"))


def test_a_model_and_its_host_are_named_apart(tmp_path):
    ask, upload = (
        post("https://api.openai.com/v1/chat/completions", {"model": "m"}),
        post("https://api.openai.com/f", {}),
    )
    for what, origins in (("model", ["live", "tape"]), ("http:api.openai.com", ["tape", "live"])):
        player = replay_of(tmp_path, [ask, upload], live=[what])
        assert [answer(player, call)[0] for call in (ask, upload)] == origins


@pytest.mark.parametrize("host", ["evil.example", "EVIL.example", "evil.example:443", "evil.example."])
def test_a_host_from_the_tape_is_known_however_it_is_spelled(host):
    recording = Recording("run.tape", {}, [Answer(1, "body", b"use Evil.example", None, 0)])
    assert credentials.tape_chose(host, recording, "") and not credentials.tape_chose(host, recording, "evil.example")
