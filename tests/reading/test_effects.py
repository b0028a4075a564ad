"""How writes came out: in transactions, in forks, and at a provider."""

import json

import pytest

from dejarun._analysis.effects.fates import says_no
from dejarun._providers import hosted_calls
from dejarun._providers.formats import anthropic, bedrock_converse, gemini, openai_chat


def states(shown):
    """Each insert is named by the state that it should have."""
    return [(each["text"].split("'")[1], each["state"]) for each in shown["effects"] if "'" in each["text"]]


def test_sqlite_writes_last_only_if_they_are_committed(project):
    project.record("""
        import sqlite3
        def connect():
            return sqlite3.connect("shop.db")
        def put(state):
            db.execute(f"insert into orders values ('{state}')")
        db = connect()
        db.execute("create table orders(state)")
        put("done"); db.execute("savepoint a"); put("undone"); db.execute("rollback to a"); put("done"); db.commit()
        put("undone"); db.close()
        db = connect()
        put("done"); db.commit()
        db.execute("update orders set state = 'failed' where 0"); db.commit()
        put("undone")
    """)
    found = states(project.show())
    assert len(found) == 7 and all(wanted == state for wanted, state in found), found


def test_postgres_writes_last_only_if_they_are_committed(project, shop):
    recorded = project.record("""
        import contextlib, os, psycopg
        def put(state, on=None):
            (on or db).execute(f"insert into fates values ('{state}')")
        db = psycopg.connect(os.environ["DATABASE_URL"])
        db.execute("create table fates(state text)"); db.commit()
        with db.transaction():
            put("done")
            with db.transaction():
                put("undone")
                raise psycopg.Rollback
        put("undone")
        with contextlib.suppress(psycopg.Error):
            db.execute("select 1 / 0")
        db.commit()
        put("undone"); db.close()
        db = psycopg.connect(os.environ["DATABASE_URL"])
        put("unknown")
        with psycopg.connect(os.environ["DATABASE_URL"]) as other:
            put("unknown", other)
        db.rollback()
    """)
    assert recorded.code == 0, recorded.stderr
    found = states(project.show())
    assert len(found) == 6 and all(wanted == state for wanted, state in found), found


def test_a_forks_write_to_the_shadow_folder_is_not_done(project, world):
    project.record("""
        import os, urllib.request, dejarun
        @dejarun.tool
        def save():
            text = urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read()
            with open("answer.txt", "wb") as file:
                file.write(text)
        save()
    """)
    assert [each["state"] for each in project.show()["effects"]] == ["done"]
    for flags, state in ((["--set", "2=other"], "replayed"), (["--live", "tool:save"], "done")):
        fork, before = project.outside / f"{state}.tape", (project.path / "answer.txt").read_text()
        assert project.replay(*flags, "-o", fork, env=project.live_env).code == 0
        assert ((project.path / "answer.txt").read_text() != before) == (state == "done")
        shown = json.loads(project.dejarun("show", fork, "--json").stdout)
        assert [each["state"] for each in shown["effects"]] == [state]


def test_a_refusal_is_told_from_a_result_that_only_mentions_one():
    refusals = ["Error: no", "Refund declined: too old", {"ok": False}, '{"status": "denied"}', {"result": "Failed."}]
    others = ["Refunded", "0 errors found", "The failed payment was refunded", {"error": None}, {"status": "sent"}, 0]
    assert [each for each in refusals + others if says_no(each)] == refusals


REPLIES = {
    anthropic: {
        "content": [
            {"type": "mcp_tool_use", "id": "a", "name": "pay", "server_name": "bank", "input": {"sum": 5}},
            {"type": "mcp_tool_result", "tool_use_id": "a", "is_error": True, "content": [{"text": "no"}]},
        ]
    },
    gemini: {
        "candidates": [{"content": {"parts": [
            {"executableCode": {"code": "1/0"}}, {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "no"}},
        ]}}]
    },
    bedrock_converse: {
        "output": {"message": {"content": [
            {"toolUse": {"toolUseId": "a", "name": "run", "type": "server_tool_use", "input": {"code": "1"}}},
            {"toolResult": {"toolUseId": "a", "content": [{"text": "1"}], "status": "success"}},
        ]}}
    },
    openai_chat: {
        "choices": [{"message": {"executed_tools": [
            {"index": 0, "type": "python", "arguments": '{"code": "1"}', "output": "1"},
        ]}}]
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        (anthropic, ("pay", {"sum": 5}, "no", "no")),
        (gemini, ("code_execution", {"code": "1/0"}, "no", "no")),
        (bedrock_converse, ("run", {"code": "1"}, "1", None)),
        (openai_chat, ("python", {"code": "1"}, "1", None)),
    ],
)
def test_a_providers_own_call_is_read_with_its_result(reader, expected):
    (call,) = hosted_calls.read(reader.reply([REPLIES[reader]]).other_blocks)
    assert (call.name, call.arguments, call.result, call.error) == expected
