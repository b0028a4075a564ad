"""How writes came out: in transactions, in forks, and at a provider."""

import json
import socket
import threading

import pytest

from dejarun._analysis import Tape
from dejarun._analysis.effects.fates import says_no
from dejarun._providers import hosted_calls
from dejarun._providers.formats import anthropic, bedrock_converse, gemini, openai_chat
from dejarun._viewer.summary import summary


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


def test_a_setting_that_makes_sqlite_commit_is_a_commit(project):
    recorded = project.record("""
        import sqlite3, sys
        db = sqlite3.connect("shop.db")
        db.execute("create table orders(state)")
        for name, value in [("isolation_level", None), ("autocommit", True)][: 1 + (sys.version_info >= (3, 12))]:
            db.isolation_level = "DEFERRED"
            db.execute("insert into orders values ('done')")
            setattr(db, name, value)
        print(db.isolation_level, len(sqlite3.connect("shop.db").execute("select * from orders").fetchall()))
    """)
    found = states(project.show())
    assert found == [("done", "done")] * int(recorded.stdout.split()[1]) != []
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "reproduced")


def test_sqlite_writes_are_followed_through_several_connections_and_scripts(project):
    project.record("""
        import contextlib, sqlite3
        def connect():
            return sqlite3.connect("shop.db")
        def put(state):
            return f"insert into orders values ('{state}')"
        db = connect()
        db.executescript("create table orders(state); create table once(n unique)")
        with db:
            db.execute(put("done"))
        other = connect(); other.execute(put("undone")); other.close()
        with db:
            db.execute(put("done"))
        db.execute(put("undone"))
        with connect() as reader:
            reader.execute("select * from orders").fetchall()
        db.rollback()
        db.execute(put("undone"))
        with contextlib.suppress(sqlite3.Error):
            db.execute("insert or rollback into once values (1), (1)")
        db.commit()
        db.executescript(f"begin; {put('undone')}; rollback;")
        with contextlib.suppress(sqlite3.Error):
            db.executescript(f"{put('unknown')}; insert into missing values (1);")
        with db, contextlib.suppress(sqlite3.Error):
            db.executemany("insert into once select ? where 'unknown' not null", [(2,), (2,)])
        with db:
            db.execute("update orders set state = 'failed' where 0 returning state").fetchall()
    """)
    found = states(project.show())
    assert len(found) == 9 and all(wanted == state for wanted, state in found), found
    assert project.replay().code == 0


def test_a_tool_that_a_fork_sets_by_hand_leaves_no_gap(project):
    project.record("import dejarun\n@dejarun.tool\ndef pay(): return 1\npay()")
    fork = project.outside / "fork.tape"
    assert project.replay("--set", "tool:pay=2", "-o", fork).code == 0
    assert "not captured" not in project.dejarun("show", fork).stdout
    assert summary(Tape(fork))["gaps"] == []


def test_a_mail_is_named_by_the_recipients_that_were_accepted(project):
    def serve():
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            peer.sendall(b"220 hello\r\n")
            for line in lines:
                if line.lower() == b"data\r\n":
                    peer.sendall(b"354 go on\r\n")
                    list(iter(lines.readline, b".\r\n"))
                peer.sendall(b"550 no\r\n" if b"gone@" in line else b"250 ok\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        project.record(f"""
            import smtplib
            mail = smtplib.SMTP("127.0.0.1", {listener.getsockname()[1]}, "localhost")
            mail.sendmail("a@example.org", ["gone@example.org", "bcc@example.org"], "To: gone@example.org")
        """)
    done = [each["text"] for each in project.show()["effects"] if each["state"] == "done"]
    assert done == ["email to bcc@example.org"]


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
