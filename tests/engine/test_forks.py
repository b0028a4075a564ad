"""Each of the CHANGES, with a real SDK, counting what reached the server and the ledger."""

import json
import sqlite3
import threading
from contextlib import closing

import pytest
from support.world import Reply

AGENT = """
import json, os, sqlite3, subprocess, httpx, openai
db = sqlite3.connect(os.environ["SHOP"])
def lookup(sku):
    return httpx.get(os.environ["WORLD_URL"] + "/random").json()["value"]
def refund(cents):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{cents}\\n")
    with db:
        db.execute("insert into refunds values (?)", (cents,))
    return "paid " + os.urandom(4).hex()
def spec(name, field, kind):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {field: {"type": kind}}}}}
TOOLS = [spec("lookup", "sku", "string"), spec("refund", "cents", "integer")]
messages = [{"role": "user", "content": "Help me."}]
while True:
    reply = openai.OpenAI().chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        result = globals()[call.function.name](**json.loads(call.function.arguments))
        print(call.function.name, result)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
print(reply.content)
"""
# 1 model, 2 lookup, 3 its request, 4 refund, 5 its file, 6 and 7 its statement and commit, 8 model


class Shop:
    def __init__(self, project, world):
        self.project, self.world = project, world
        self.ledger, self.database, self.fork_tape = (project.outside / name for name in ("ledger", "db", "fork.tape"))
        with closing(sqlite3.connect(self.database)) as db, db:
            db.execute("create table refunds(cents)")
        db.close()
        self.recorded = project.record(AGENT, env={"LEDGER": self.ledger, "SHOP": self.database})
        assert self.recorded.code == 0, self.recorded.stderr
        self.before = self.counts((0, 0, 0, 0))

    def counts(self, before):
        db = sqlite3.connect(self.database)
        (rows,) = db.execute("select count(*) from refunds").fetchone()
        db.close()
        models = sum("chat" in request.path for request in self.world.requests)
        now = (models, self.world.hits - models, len(self.ledger.read_text().split()), rows)
        return tuple(a - b for a, b in zip(now, before, strict=True))

    @property
    def effects(self):
        """Model calls, other requests, ledger lines and rows, since the recording."""
        return self.counts(self.before)

    def fork(self, *flags, env=None):
        result = self.project.replay(*flags, "-o", self.fork_tape, env=self.project.live_env if env is None else env)
        if result.code == 0:
            effects, again = self.effects, self.project.dejarun("replay", self.fork_tape)
            assert (again.code, again.stdout, self.effects) == (0, result.stdout, effects), again.stderr
        return result

    @property
    def origins(self):
        shown = json.loads(self.project.dejarun("show", self.fork_tape, "--json").stdout)
        assert shown["parent"] == self.project.show()["id"]
        return "".join(step["origin"][0] for step in shown["steps"])

    def edit(self, old, new):
        assert old in AGENT
        self.project.write("agent.py", AGENT.replace(old, new))


@pytest.fixture
def shop(project, world):
    return Shop(project, world)


def test_a_live_model_never_means_a_live_refund(shop):
    result = shop.fork("--live", "model")
    assert (result.code, shop.effects) == (123, (1, 0, 0, 0))
    assert "--default tool:lookup=VALUE" in result.stderr and "--allow tool:lookup" in result.stderr
    assert [each["kind"] for each in result.report["live"]] == ["model"]


@pytest.mark.slow
def test_default_answers_the_calls_that_the_tape_lacks(shop):
    result = shop.fork("--live", "model", "--default", "tool:lookup=none", "--default", 'tool:refund={"ok": false}')
    assert (result.code, result.report["verdict"], shop.effects) == (0, "forked", (2, 0, 0, 0)), result.stderr
    assert result.stdout.startswith("lookup none\nrefund {'ok': False}\n") and shop.origins == "leel"
    assert result.report["seal"] == {"files": "kernel", "network": "kernel"} and "decision" in result.stderr


def test_allow_runs_a_changed_tool_for_real_with_the_steps_inside_it(shop):
    result = shop.fork("--live", "model", "--default", "tool:lookup=none", "--allow", "tool:refund")
    assert (result.code, shop.effects, shop.origins) == (0, (2, 0, 1, 1), "lelllll"), result.stderr


def test_the_flag_that_a_stop_offers_can_be_added_to_model(shop):
    result = shop.fork("--model", "other", "--default", "tool:lookup=none", "--allow", "tool:refund")
    assert (result.code, shop.effects) == (0, (2, 0, 1, 1)), result.stderr


def test_from_replays_the_steps_before(shop):
    result = shop.fork("--from", "8")
    assert (result.code, shop.effects, shop.origins) == (0, (1, 0, 0, 0), "tttttttl"), result.stderr
    assert result.stdout.splitlines()[:2] == shop.recorded.stdout.splitlines()[:2]
    shop.edit("Help me.", "Help!")
    assert (shop.fork("--from", "8").code, shop.effects) == (123, (1, 0, 0, 0))


def test_allow_model_asks_only_what_has_changed(shop):
    assert (shop.fork("--allow", "model").stdout, shop.effects) == (shop.recorded.stdout, (0, 0, 0, 0))
    shop.edit('"paid "', '"refunded "')
    result = shop.fork("--allow", "model")
    assert (result.code, shop.effects) == (0, (1, 0, 0, 0)), result.stderr


@pytest.mark.parametrize(("target", "origins"), [("2", "tettttl"), ("tool:lookup", "tettttl"), ("3", "ttettttl")])
def test_set_answers_a_step(shop, target, origins):
    shop.project.write("answer.json", '{"value": "edited"}' if target == "3" else '"edited"')
    assert shop.fork("--set", f"{target}=@answer.json", env={}).code == 123  # the next prompt is not on the tape
    result = shop.fork("--set", f"{target}=@answer.json", "--allow", "model")
    assert (result.code, shop.effects, shop.origins) == (0, (1, 0, 0, 0), origins), result.stderr
    assert result.stdout.startswith("lookup edited\n")


def test_recorded_tool_calls_are_found_in_any_order(shop):
    calls = [
        {key: call[key] for key in ("name", "arguments")} for call in shop.project.show()["steps"][0]["tool_calls"]
    ]
    result = shop.fork("--set", f"1={json.dumps({'tool_calls': calls[::-1]})}", "--set", "8=Done.", env={})
    lookup, refund, _ = shop.recorded.stdout.splitlines()
    assert (result.stdout, shop.effects) == (f"{refund}\n{lookup}\nDone.\n", (0, 0, 0, 0)), result.stderr


@pytest.mark.parametrize(
    ("what", "effects"),
    [
        ("http:127.0.0.1", (1, 1, 0, 0)),
        ("tool:lookup", (1, 1, 0, 0)),
        ("tool:refund", (1, 0, 1, 1)),
        ("file", (0, 0, 1, 0)),
        ("db", (0, 0, 0, 1)),
        ("all", (2, 1, 1, 1)),
    ],
)
@pytest.mark.slow
def test_live_names_what_is_live_and_nothing_else(shop, what, effects):
    result = shop.fork("--live", what, "--allow", "model")
    assert (result.code, shop.effects) == (0, effects), result.stderr


def test_a_live_process(project):
    recorded = project.record(
        "import subprocess\nprint(subprocess.check_output('head -c8 /dev/urandom | od', shell=True))"
    )
    result = project.replay("--live", "process")
    assert result.code == 0 and result.stdout != recorded.stdout
    assert project.dejarun("replay", result.report["tape"]).stdout == result.stdout


@pytest.mark.slow
def test_loose_keeps_the_recorded_replies(shop):
    shop.edit("Help me.", "Help!")
    result = shop.project.replay("--loose")
    assert (result.stdout, result.report["verdict"], shop.effects) == (shop.recorded.stdout, "drifted", (0, 0, 0, 0))
    shop.edit("(**json.loads(call.function.arguments))", "(7)")
    assert shop.project.replay("--loose").code == 123


def test_last_is_the_recording_and_not_its_fork(project):
    project.write("agent.py", "print(input())")
    project.dejarun("record", "--", "python", "agent.py", stdin="recorded\n")
    assert project.dejarun("replay", "last", "--set", "1=edited").stdout == "edited\n"
    assert project.dejarun("replay", "last").stdout == "recorded\n"


def test_an_old_answer_of_a_person_is_said_to_be_used_again(project):
    project.record("print(input(), input())", stdin="a\nb\n")
    assert "input of step 2 was used again" in project.replay("--set", "1=x").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "99=x"], "1 to 8"),
        (["--set", "tool:nope=x"], "lookup, refund"),
        (["--set", "2=@missing.json"], "cannot read"),
        (["--set", "5=x"], "cannot be given"),
        (["--set", "2"], "no value"),
        (["--param", "stop=[oops"], "not valid JSON"),
        (["--live", "tool:shell"], "lookup, refund"),
        (["--live", "everything"], "tool:NAME"),
        (["--default", "3=x"], "--set 3=VALUE"),
        (["--loose", "--live", "model"], "conflicts"),
        (["--live", "db", "--model", "x"], "--live model"),
        (["--live", "model"], "OPENAI_API_KEY"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(shop, flags, words):
    result = shop.project.replay(*flags)
    assert (result.code, result.stdout) == (125, "") and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_key_never_goes_where_only_the_tape_says(project, world):
    project.record("""
        import os, openai
        openai.OpenAI(base_url=os.environ["WORLD_URL"]).chat.completions.create(model="m", messages=[])
    """)
    result = project.replay("--live", "model", env=project.keys)
    assert (result.code, world.hits) == (125, 1) and "only the tape names" in result.stderr


def test_a_tool_that_is_a_branch_of_an_if_cannot_be_set_and_still_stops(shop):
    source = AGENT.replace("def lookup", "def find").replace("def refund", "def pay")
    source = source.replace("globals()[call.function.name]", "(find if call.function.name == 'lookup' else pay)")
    shop.project.record(source, env={"LEDGER": shop.ledger, "SHOP": shop.database})
    assert "cannot be intercepted" in shop.project.replay("--set", "tool:refund=x").stderr
    lines = shop.ledger.read_text()
    assert (shop.fork("--live", "model").code, shop.ledger.read_text()) == (123, lines)


def test_the_keywords_of_a_block(project, world):
    result = project.python("""
        import dataclasses, dejarun, openai
        @dataclasses.dataclass
        class Stock:
            sku: str
            left: int
        @dejarun.tool
        def stock(sku):
            return Stock(sku, 5)
        def work():
            found = stock("A")
            openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": str(found)}])
            return found
        with dejarun.record("a.tape"):
            work()
        with dejarun.replay("a.tape", set={"tool:stock": {"left": 0}}, allow="model") as run:
            assert work() == Stock("A", 0)
        print(run.report["verdict"], [step.origin for step in run.tape.steps])
    """)
    assert (result.stdout, world.hits) == ("forked ['edited', 'live']\n", 2), result.stderr


CONCURRENT = {
    "tasks": """
import asyncio, openai
found = []
async def ask(client, n):
    async with asyncio.timeout(30):
        found.append((await client.chat.completions.create(model="m", messages=[{"role": "user", "content": n}])).id)
async def main():
    client = openai.AsyncOpenAI()
    await asyncio.gather(*(ask(client, n) for n in "abc"))
    await asyncio.to_thread(print, len((await client.chat.completions.create(model="m", messages=RESULT)).id))
asyncio.run(main())
""",
    "threads": """
import openai
from concurrent.futures import ThreadPoolExecutor
client, found = openai.OpenAI(), []
def ask(n):
    found.append(client.chat.completions.create(model="m", messages=[{"role": "user", "content": n}]).id)
with ThreadPoolExecutor() as pool:
    list(pool.map(ask, "abc"))
print(len(client.chat.completions.create(model="m", messages=RESULT).id))
""",
}


def concurrent(style, result):
    return CONCURRENT[style].replace("RESULT", f'[{{"role": "user", "content": str({result})}}]')


@pytest.mark.parametrize("style", CONCURRENT)
def test_a_concurrent_fork_replays_by_itself(project, world, style):
    project.record(concurrent(style, "found") + "print(found)")
    result = project.replay("--from", "2", env=project.live_env)
    assert (result.code, world.hits) == (0, 7), result.stderr
    again = project.dejarun("replay", result.report["tape"])
    assert (again.code, again.stdout, world.hits) == (0, result.stdout, 7), again.stderr


def test_reorder_swaps_steps_of_which_the_first_to_begin_its_answer_was_the_last_to_end(project, world):
    """The program tells the world how far it has got, on a connection that is not taped."""
    outer_has_begun, inner_has_ended = threading.Event(), threading.Event()

    def outer():
        assert inner_has_ended.wait(100)
        yield "outer"

    world.route("/outer", lambda _: Reply(outer()))
    world.route("/inner", lambda _: Reply("inner" * outer_has_begun.wait(100)))
    world.route("/began", lambda _: outer_has_begun.set() or {})
    world.route("/ended", lambda _: inner_has_ended.set() or {})
    project.live_env["IS_LIVE"] = "1"
    recorded = project.record("""
        import asyncio, os, httpx
        from dejarun import ext
        url, ended = os.environ["WORLD_URL"], []
        def tell(news):
            with ext.passthrough():
                if "IS_LIVE" in os.environ:
                    httpx.get(url + news)
        async def get(client, name):
            async with client.stream("GET", f"{url}/{name}") as reply:
                tell("/began")
                ended.append((await reply.aread()).decode())
            tell("/ended")
        async def main():
            async with httpx.AsyncClient(timeout=None) as client:
                await asyncio.gather(get(client, "outer"), get(client, "inner"))
                await client.post(url + "/echo", json=ended)
        asyncio.run(main())
        print(*ended)
    """)
    assert recorded.stdout == "inner outer\n", recorded.stderr
    result = project.replay("--reorder", "1")
    assert result.code == 123 and "now ends before step" in result.report["divergence"]["message"], result.stderr


@pytest.mark.parametrize("style", CONCURRENT)
def test_reorder_exposes_a_race_and_only_a_race(project, style):
    project.record(concurrent(style, "found"))
    result = project.replay("--reorder", "1")
    assert result.code == 123 and "now ends before step" in result.report["divergence"]["message"]
    project.record(concurrent(style, "sorted(found)"))
    result = project.replay("--reorder", "1")
    assert result.code == 0 and "now ends before step" in result.report["drift"][0]["message"], result.stderr
