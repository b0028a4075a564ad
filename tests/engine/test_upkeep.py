"""What keeps old tapes useful: the setting `ignore`, and the advice for a result or a query that has grown."""

import json
import random
import re
import sqlite3
from contextlib import closing

import pytest
from support.plain_model import completion, edit, serve

from dejarun._kinds.ignored import Ignored
from dejarun._kinds.stores import sql

AGENT = """
import json, net, os, sqlite3, urllib.request
db = sqlite3.connect("../outside/shop.db")
db.row_factory = sqlite3.Row
def find_order():
    return json.dumps(dict(db.execute("select id from orders").fetchone()))
body = json.dumps({"client": {"build": 1}, "sku": "A1"}).encode()
urllib.request.urlopen(urllib.request.Request(os.environ["WORLD_URL"] + "/stock?v=1", body, {"X-Build": "1"}))
with db:
    db.execute("insert into audit values ('start')")
messages = [{"role": "user", "content": "Where is it?"}]
messages.append(net.chat(messages, "find_order"))
messages.append({"role": "tool", "tool_call_id": "c0", "content": find_order()})
with db:
    db.execute("insert into history values (?)", (net.chat(messages)["content"],))
"""


@pytest.fixture
def asked(project, world):
    with closing(sqlite3.connect(project.outside / "shop.db")) as db, db:
        db.executescript("create table orders(id, eta); create table audit(what); create table history(said)")
        db.execute("insert into orders values ('A1', 'Monday')")
    world.route("/stock")(lambda request: {"left": 1})

    def answer(body):
        return completion(find_order={}) if body["tools"] else completion(f"It is on its way, I say {len(asked)}.")

    asked = serve(project, world, answer)
    assert project.record(AGENT).code == 0
    return asked


@pytest.mark.parametrize(
    "old, new, rule",
    [
        ('"X-Build": "1"', '"X-Build": "2"', "header:x-build"),
        ("?v=1", "?v=2", "query:v"),
        ('"build": 1', '"build": 2', "$.client.build"),
        ("('start')\")", "('go')\")\nwith db: db.execute('insert into audit(what) values (2)')", "table:audit"),
    ],
)
def test_the_line_that_a_report_suggests_works(project, asked, old, new, rule):
    edit(project, "agent.py", old, new)
    stopped = project.replay()
    line = re.search(r"ignore = .*", stopped.stderr)[0]
    assert stopped.code == 123 and line == f'ignore = ["{rule}"]'
    project.write("pyproject.toml", f"[tool.dejarun]\n{line}\n")
    assert project.replay().report["verdict"] == "reproduced"
    edit(project, "agent.py", '"A1"', '"B2"')
    assert project.replay().code == 123


def test_a_rule_that_matches_nothing_is_named(project, asked):
    project.write("pyproject.toml", '[tool.dejarun]\nignore = ["header:x-biuld", "table:audit", "query:v"]\n')
    for done in (project.replay(), project.dejarun("test", project.tape)):
        assert done.code == 0 and re.findall(r'"(\S+)" in the setting', done.stderr) == ["header:x-biuld"]
    project.write("pyproject.toml", '[tool.dejarun]\nignore = ["cookie:x"]\n')
    assert "'cookie:x' names nothing that can be left out" in project.replay().stderr


def test_a_gained_field(project, asked):
    edit(project, "agent.py", "fetchone()))", "fetchone(), kind='order'))")
    stopped = project.replay()
    assert "has gained a field, and is otherwise the same: kind" in stopped.stderr and "--loose" in stopped.stderr
    assert project.replay("--loose").report["verdict"] == "drifted"
    assert project.dejarun("test", project.tape, "--allow", "model", env=project.live_env).code == 0


def test_a_gained_column(project, asked):
    edit(project, "agent.py", "select id", "select id, eta")
    before, stopped = (project.outside / "shop.db").read_bytes(), project.replay()
    assert "gained a column, for which the tape has no values: eta" in stopped.stderr
    flags = re.search(r"Add (--allow \S+), .* (--allow model)", stopped.stderr).expand(r"\1 \2").split()
    updated = project.dejarun("test", project.tape, "--update", *flags, env=project.live_env)
    assert updated.code == 0, updated.stdout
    assert json.loads(asked[-1]["messages"][-1]["content"]) == {"id": "A1", "eta": "Monday"}
    assert project.replay().report["verdict"] == "reproduced"
    assert (project.outside / "shop.db").read_bytes() == before


@pytest.mark.frameworks
def test_a_cached_value_that_native_code_orders_is_drift(project):
    project.record("""
        import diskcache
        diskcache.Cache("../outside/cache")["tags"] = id(object), id(lambda: 0)
    """)
    assert [each["subject"] for each in project.replay().report["drift"]] == ["a cache"]


@pytest.mark.parametrize(
    "rule, left",
    [
        ("$.a.b", {"a": {}, "c": [{"b": 2}]}),
        ("a.b", {"a": {}, "c": [{"b": 2}]}),
        ("$..b", {"a": {}, "c": [{}]}),
        ("$.c[*].b", {"a": {"b": 1}, "c": [{}]}),
        ("$.b", {"a": {"b": 1}, "c": [{"b": 2}]}),
    ],
)
def test_json_paths(rule, left):
    assert Ignored([rule]).left_out_of({"a": {"b": 1}, "c": [{"b": 2}]}) == left


def test_no_value_changes_a_statements_shape_or_tables():
    rng, pieces = random.Random(16), ["'", "--", "/*", ";", '"', " from x", "delete from y", "?", "%s", "\\", "é", "7"]
    for _ in range(500):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(rng.randrange(1, 4))]
        rows = ", ".join("('{}', {})".format(text.replace("'", "''"), rng.randrange(-9, 9)) for text in texts)
        access = sql.access("db", f'INSERT INTO main."History" (said, n) VALUES {rows} -- why', [])
        assert (access.shape, access.effect) == ("insert into main.history (said, n) values (?)", "write")
        assert (access.writes, access.reads, access.values[0][::2]) == ({"history"}, set(), texts)


@pytest.mark.parametrize(
    "statement, effect, reads, writes",
    [
        ("select * from a, b x join c on 1 where z in (select 1 from d) for update", "read", "abcd", ""),
        ("insert into a select * from b on conflict (k) do update set v = 1", "write", "b", "a"),
        ("with gone as (delete from a returning *) select * from gone", "both", ["a", "gone"], "a"),
        ("update a set n = n + 1 returning n", "both", "a", "a"),
        ("call refund(1)", "both", "*", "*"),
        ("savepoint s1", "steer", "", ""),
    ],
)
def test_what_a_statement_touches(statement, effect, reads, writes):
    access = sql.access("db", statement, [])
    assert (access.effect, access.reads, access.writes) == (effect, set(reads), set(writes))
