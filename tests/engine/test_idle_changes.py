"""A change either acts or is refused, and acts on nothing that it does not name."""

import json
import shlex
import sqlite3
import subprocess
from contextlib import closing

import pytest
from support.plain_model import CLIENT, completion, edit, serve

import dejarun
from dejarun._engine.replay import messages
from dejarun._fork import variables

BY_VARIABLE = "import net, os\nprint(net.chat('Hi.', model=os.environ.get('MODEL', 'usual'))['content'])"


def fork(project, *flags, **env):
    return project.replay(*flags, env=project.live_env | env)


def test_a_live_model_is_asked_behind_a_gateway_and_other_posts_are_not_sent(project, world):
    asked = serve(project, world, lambda _: completion("Hello."), path="/llm/ask")
    for path in ("/tickets/7/responses", "/api/generate", "/v1/models/7:deploy"):
        world.route(path)(lambda _: {"ok": True})
    project.record("""
        import net
        net.chat("Hi.", path="/llm/ask")
        net.post("/tickets/7/responses", {"text": "Sorry.", "device": {"model": "X2"}})
        net.post("/api/generate", {"invoice": 7, "model": "standard"})
        net.post("/v1/models/7:deploy", {})
    """)
    assert [step["kind"] for step in project.show()["steps"]] == ["model", "http", "http", "http"]
    forked = fork(project, "--model", "small")
    assert forked.report["verdict"] == "forked" and not forked.report["drift"], forked.stderr
    assert ([each["model"] for each in asked], world.hits) == (["m", "small"], 5)


def test_a_stored_prompt_is_a_model_call(project, world):
    asked = serve(project, world, lambda _: {"object": "response", "output": []}, path="/v1/responses")
    project.record("import net\nnet.post('/v1/responses', {'prompt': {'id': 'pmpt_1'}, 'input': 'Hi.'})")
    assert fork(project, "--live", "model", "--allow", "tool:prompt").code == 0 and len(asked) == 2


@pytest.mark.parametrize("flags", [("--live", "model"), ("--model", "b"), ("--model", "b", "--allow", "model")])
def test_a_model_that_cannot_be_read_is_never_passed_over(project, world, flags):
    asked = serve(project, world, lambda _: {"said": "Hello."}, path="/v9/talk")
    project.record("import net\nnet.post('/v9/talk', {'model': 'a', 'messages': []})")
    forked = fork(project, *flags)
    assert forked.code == 123 and "had no chance to act" in forked.stderr and "--live http:" in forked.stderr
    tested = project.dejarun("test", project.tape, "--json", *flags, env=project.live_env)
    assert (tested.code, json.loads(tested.stdout)["tapes"][0]["verdict"], len(asked)) == (1, "unknown", 1)


def test_a_live_host_that_was_never_called_is_no_pass(project, world):
    project.write("net.py", CLIENT)
    project.record("import net\nnet.post('/echo', {})")
    mistyped = fork(project, "--live", "http:127.0.0.11")
    assert mistyped.code == 123 and "--live http:127.0.0.11 had no chance to act" in mistyped.stderr
    assert "--live db had no chance to act" in fork(project, "--live", "db").stderr
    assert (fork(project, "--live", "http:127.0.0.1").code, world.hits) == (0, 2)


@pytest.mark.parametrize("recorded", [{"MODEL": "big"}, {}])
@pytest.mark.slow
def test_a_variable_that_the_caller_sets_is_used_or_refused(project, world, recorded):
    asked = serve(project, world, lambda body: completion(body["model"]))
    first = project.record(BY_VARIABLE, env=recorded).stdout
    assert project.replay(env={"MODEL": "small"}).stdout == first

    refused = fork(project, "--live", "model", MODEL="small")
    assert (
        (refused.code, len(asked)) == (125, 1) and "--env MODEL=" in refused.stderr and "unset MODEL" in refused.stderr
    )
    assert fork(project, "--live", "model", "--env", "MODEL=small").stdout == "small\n"
    assert fork(project, "--live", "model", "--", "env", "MODEL=tiny", "python", "agent.py").stdout == "tiny\n"
    assert project.dejarun("replay", "last").stdout == "tiny\n"

    misspelled = fork(project, "--live", "model", "--env", "MODLE=small")
    assert misspelled.code == 123 and "--env MODLE had no chance to act" in misspelled.stderr


def test_a_variable_that_a_service_reads_at_import_is_used_or_refused(project, world):
    asked = serve(project, world, lambda body: completion(body["model"]))
    project.write(
        "worker.py",
        "import net, os\nMODEL = os.environ['MODEL']\ndef handle():\n    return net.chat('Hi.', model=MODEL)\n"
        "if __name__ == '__main__':\n    handle()\n",
    )
    live = project.live_env
    project.dejarun("record", "--each", "worker:handle", "--", "python", "worker.py", env=live | {"MODEL": "big"})
    refused = project.dejarun("replay", "last", "--live", "model", env=live | {"MODEL": "small"})
    assert (refused.code, len(asked)) == (125, 1) and "--env MODEL=" in refused.stderr
    changed = project.dejarun("replay", "last", "--live", "model", "--env", "MODEL=small", env=live)
    assert (changed.code, asked[-1]["model"]) == (0, "small"), changed.stderr


def test_env_in_a_block_and_its_secret_stays_off_the_tape(project):
    project.write("job.py", "import os\ndef run():\n    return os.environ['MODE'], len(os.environ['SHOP_TOKEN'])\n")
    done = project.python(
        """
        import dejarun, job
        with dejarun.record("a.tape"):
            job.run()
        with dejarun.replay("a.tape", env={"MODE": "new", "SHOP_TOKEN": "n3w" * 7}, output="b.tape"):
            print(job.run())
        """,
        env={"MODE": "old", "SHOP_TOKEN": "0ld" * 5},
    )
    assert done.stdout == "('new', 21)\n", done.stderr
    tape = dejarun.open(project.path / "b.tape")
    assert "n3w" not in repr([tape.header, tape.facts])


@pytest.mark.parametrize(
    ("taped", "body", "is_carried"),
    [("big", b'{"model": "big"}', True), ("0.20", b'{"t": 0.2}', True), ("big", b'{"model": "bigger"}', False)],
)
def test_a_variable_is_carried_only_as_a_whole_value(taped, body, is_carried):
    reads = variables.Reads(None)
    reads.by_anyone.add("X")
    request = {"url": "http://host/", "headers": [], "body": body}
    assert variables.steering({"X": taped}, request, reads, "") == ["X"] * is_carried


STEERED = """
import net, os, sdk, settings
cheap = "cheap" in (os.environ["TIER"], settings.get("PLAN")), os.environ["CI_JOB_ID"], settings.show()
sdk.ask(net.chat, "small" if cheap[0] else "big")
"""
LIBRARIES = {
    "settings": "def get(name): return os.environ[name]\ndef show(): return os.environ['FANCY_STYLE']",
    "sdk": "def ask(chat, model): os.environ['SDK_LOG'], os.environ['SDK_TRIM']; return chat('Hi.', model=model)",
}


def test_a_variable_that_steers_a_call_without_being_in_it_is_never_ignored(project, world):
    asked = serve(project, world, lambda body: completion(body["model"]))
    for name, source in LIBRARIES.items():
        project.write(f"site-packages/{name}.py", f"import os\n{source}")
    steering, idle = ("TIER", "PLAN", "SDK_TRIM"), ("CI_JOB_ID", "FANCY_STYLE", "SDK_LOG")
    source = "import sys\nsys.path.append('site-packages')" + STEERED
    assert project.record(source, env=dict.fromkeys(steering + idle, "usual")).code == 0

    refused = fork(project, "--live", "model", **dict.fromkeys(steering + idle, "cheap"))
    assert (refused.code, len(asked)) == (125, 1) and "unset PLAN SDK_TRIM TIER." in refused.stderr, refused.stderr
    assert fork(project, "--live", "model", **dict.fromkeys(idle, "cheap")).code == 0
    tested = project.dejarun("test", project.tape, "--json", "--allow", "model", env=project.live_env | {"TIER": "x"})
    [result] = json.loads(tested.stdout)["tapes"]
    assert result["verdict"] == "unknown" and "--env TIER=" in result["message"] and "unset TIER" in result["message"]
    assert fork(project, "--allow", "model", "--env", "TIER=cheap").code == 0 and asked[-1]["model"] == "small"


def test_a_variable_with_a_name_like_the_shells_is_still_a_choice():
    chosen = {"TEMP": "0.9", "LANGUAGE": "French", "LANG": "de", "TERMS": "v2"}
    ambient = {"TEMP": "/tmp", "LANGUAGE": "en_GB:en", "LANG": "C.UTF-8", "TERM": "xterm", "TERM_PROGRAM": "tmux"}
    assert variables.set_otherwise(dict.fromkeys(chosen, "old"), chosen) == sorted(chosen)
    assert variables.set_otherwise(dict.fromkeys(ambient, "old"), ambient) == []


def test_a_live_fork_leaves_a_stored_conversation_as_it_was(project, world):
    stored = []
    world.route("/v1/conversations")(lambda request: stored.extend(request.json()["items"]) or {"id": "conv_1"})

    def answer(body):
        given = body["input"] if isinstance(body["input"], list) else [{"role": "user", "content": body["input"]}]
        seen = stored * ("conversation" in body) + given
        reply = {"type": "message", "id": "msg_1", "role": "assistant", "content": f"{len(seen)} items"}
        if "conversation" in body:
            stored.extend([*given, reply])
        return {"id": "resp", "object": "response", "output": [reply], "conversation": body.get("conversation")}

    asked = serve(project, world, answer, path="/v1/responses")
    source = """
        import net
        id = net.post("/v1/conversations", {"items": [{"role": "user", "content": "I am Ann."}]})["id"]
        for text in ("One.", "Two.", "Three."):
            print(net.post("/v1/responses", {"model": "m", "conversation": id, "input": text})["output"][0]["content"])
    """
    recorded = project.record(source)
    forked = fork(project, "--from", 3)
    assert (forked.stdout, len(stored), len(asked)) == (recorded.stdout, 7, 5), forked.stderr
    said = [item["content"] for item in asked[-1]["input"]]
    assert said == ["I am Ann.", "One.", "2 items", "Two.", "4 items", "Three."]

    project.record("import net\nnet.post('/v1/responses', {'model': 'm', 'conversation': 'conv_1', 'input': 'Four.'})")
    refused = fork(project, "--live", "model")
    assert (refused.code, len(stored)) == (123, 9) and "conv_1" in refused.stderr


def test_a_json_file_with_a_slip_is_refused(project):
    project.record("print(input())", stdin="a\n")
    project.write("value.json", '{"a": [1,]}')
    refused = project.replay("--set", "1=@value.json")
    assert refused.code == 125 and "value.json is not valid JSON" in refused.stderr and not refused.stdout


@pytest.mark.parametrize(
    ("connect", "begin", "end", "rows"),
    [
        ("", "", "db.commit()", 2),
        ("", "", "db.rollback()", 0),
        (", isolation_level=None", "db.execute('begin')", "db.execute('commit')", 2),
        (", isolation_level=None", "db.execute('begin')", "db.execute('rollback')", 0),
    ],
)
def test_an_allowed_write_ends_as_the_program_ends_it(project, connect, begin, end, rows):
    path = project.outside / "db"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("create table notes(text)")
    project.record(
        f"import sqlite3\ndb = sqlite3.connect({str(path)!r}{connect})\n{begin}\n"
        f"db.execute(\"insert into notes values ('old')\")\n{end}"
    )
    edit(project, "agent.py", "old", "new")
    assert project.replay("--allow", "db").code == 0
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("select count(*) from notes").fetchone() == (rows,)

    path.unlink()
    refused = project.replay("--allow", "db")
    assert refused.code == 123 and "is missing" in refused.stderr and not path.exists()


def test_advice_puts_a_write_last(project, world):
    project.write("net.py", CLIENT)
    project.record("import net\nnet.post('/echo', {'cents': 1})")
    edit(project, "agent.py", "1", "2")
    advice = project.replay().stderr.partition("Carry on")[2]
    assert 0 < advice.index("--set 1=VALUE") < advice.index("--allow http:")


@pytest.mark.parametrize("name", ["tool:a$(echo b)", "tool:it's", "tool:a\nb\x1b[2J", "tool:\u202eé!"])
def test_advice_is_one_word_to_a_shell(name):
    word = messages.pasteable(name)
    assert word.isprintable() and messages.printable(word) == word
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]).decode() == name
    assert name.isprintable() == (word == shlex.quote(name))
