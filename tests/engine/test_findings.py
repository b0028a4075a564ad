"""Divergences and drift are data, and verdicts are drawn from that data alone."""

import json

import pytest
from support.in_memory import answer, post, replay_of, tool

from dejarun import Divergence

MODEL = "https://api.openai.com/v1/chat/completions"
AGENT = """
    import dejarun
    @dejarun.boundary
    def ask(text): return len(text)
    @dejarun.tool
    def double(n): return 2 * n
    ask("Say hello")
    double(2)
    print("done")
"""


def test_a_miss_has_its_differences_on_the_exception_and_in_the_report(tmp_path):
    player = replay_of(tmp_path, [post(MODEL, {"model": "m", "seed": 1, "top_p": 1}, x_tenant="a")])
    with pytest.raises(Divergence) as raised:
        answer(player, post(MODEL, {"model": "m", "seed": float("nan"), "n": 2}, x_tenant="b"))
    assert raised.value.differences == [
        {"path": "headers.x-tenant", "recorded": "a", "now": "b"},
        {"path": "$.seed", "recorded": 1, "now": "NaN"},
        {"path": "$.top_p", "recorded": 1},
        {"path": "$.n", "now": 2},
    ]
    reported = json.loads(json.dumps(player.report(), allow_nan=False))["divergence"]
    assert {name: reported[name] for name in Divergence.FIELDS} == vars(raised.value)
    assert (reported["reason"], reported["step"], reported["kind"]) == ("miss", 1, "http")


def test_a_secret_is_in_no_field(tmp_path):
    key = "sk-proj-" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3fG5hJ7k"
    player = replay_of(tmp_path, [tool("send", text="hello")])
    with pytest.raises(Divergence):
        answer(player, tool("send", text=key)._replace(name=f"send {key}"))
    assert key not in json.dumps(player.report())


def test_drift_has_a_reason_a_subject_and_differences(tmp_path):
    player = replay_of(tmp_path, [post(MODEL, {"model": "m"}), tool("refund")], loose=True)
    assert answer(player, post(MODEL, {"model": "other"})) == ("tape", 1)
    player.finish()
    changed, unused = player.report()["drift"]
    assert (changed["reason"], changed["differences"]) == (
        "miss",
        [{"path": "$.model", "recorded": "m", "now": "other"}],
    )
    assert (unused["reason"], unused["subject"], unused["step"]) == ("unused", "tool refund", 2)


@pytest.mark.parametrize(
    ("old", "new", "reason", "subject"),
    [
        ("Say hello", "Say goodbye", "miss", "call ask"),
        ("double(2)", "", "unused", "tool double"),
        ("2 * n", "3 * n", "result", "tool double"),
        ('ask("Say hello")\n    double(2)', 'double(2)\n    ask("Say hello")', "order", "call ask"),
        ('print("done")', "raise KeyError", "ending", "the exception"),
        ('print("done")', "raise SystemExit(3)", "ending", "the exit code"),
        ('print("done")', "import os; os.fork()", "refused", None),
    ],
)
def test_each_way_to_diverge_has_its_reason(project, old, new, reason, subject):
    assert project.record(AGENT).code == 0
    project.write("agent.py", AGENT.replace(old, new))
    found = project.replay().report["divergence"]
    assert found["reason"] == reason and found["subject"] == (subject or found["subject"])


@pytest.mark.parametrize(
    "words",
    ["The tape is incomplete", "\\n  Stopped: this would be more than 1 live model calls", "had no chance to act:"],
)
def test_a_prompt_that_reads_like_a_message_changes_no_verdict(project, words):
    project.record(AGENT)
    project.write("agent.py", AGENT.replace("Say hello", words))
    (tape,) = json.loads(project.dejarun("test", project.tape, "--json").stdout)["tapes"]
    assert tape["verdict"] == "changed"


def test_a_secret_that_the_tape_shows_is_in_no_difference(tmp_path):
    key = "sk-proj-" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3fG5hJ7k"
    player = replay_of(tmp_path, [tool("read")])
    (entry,) = player.index.steps
    entry.packed = [(recorded._replace(value=key), event) for recorded, event in entry.packed]
    with pytest.raises(Divergence) as raised:
        player.root.begin(tool("read")).observe("result", "other", None, last=True)
    assert raised.value.differences and key not in json.dumps(player.report())


def test_another_snapshot_is_drift_where_the_ending_is_not_judged(tmp_path):
    player = replay_of(tmp_path, [], live=["model"], snapshots={"m": "m-1"})
    player.judges_ending = False  # as under pytest
    crossing = player.root.begin(post(MODEL, {"model": "m-1", "messages": []}))
    reply = {"model": "m-2", "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}}]}
    crossing.answer("head", lambda: {"status": 200, "headers": [["content-type", "application/json"]]})
    crossing.answer("body", json.dumps(reply).encode, last=True)
    player.finish()
    assert [each["subject"] for each in player.report()["drift"]] == ["m-1"]
