"""Forks from a warm parent give the results of new processes, and make each live call once."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from dejarun._seal import kernel
from dejarun._tape.header import read_header

DRIVER = """
import json, sys
from dejarun._errors import DejarunError
from dejarun._experiments.suite.trial import Runner

with Runner(timeout=60) as runner:
    results = []
    for n, tape in enumerate(sys.argv[2:]):
        before = runner.forked
        try:
            report = runner.run(tape, [], json.loads(sys.argv[1]), f"{n}.new").report
            verdict = report["divergence"]["reason"] if report["divergence"] else report["verdict"]
        except DejarunError as error:
            verdict = str(error)
        results.append([verdict, "warm" if runner.forked > before else "cold"])
    print(json.dumps(results))
"""
ASK = """
import json, os, sys, urllib.request

def ask(text):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": str(text)}]}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})).read()
"""
LIVE = {"live": ["model"]}
COLD, WARM = ["forked", "cold"], ["forked", "warm"]
needs_a_fence = pytest.mark.skipif(not kernel.can_enforce(), reason="this kernel has no fence")


@pytest.fixture
def library(project):
    """Writes the library `lib`."""
    folder = project.outside / "site-packages"
    folder.mkdir()
    project.env["PYTHONPATH"] = str(folder)
    return (folder / "lib.py").write_text


def record(project, *args, **env):
    """A tape for each argument."""
    for each in args:
        command = ("record", "-o", f"{each}.tape", "--", sys.executable, "agent.py", each)
        assert project.dejarun(*command, env=project.live_env | env).code == 0
    return [f"{each}.tape" for each in args]


def suite(project, world, changes, *tapes):
    """Each verdict with where it came from, and the prompts that really were sent."""
    world.requests.clear()
    done = project.run(sys.executable, "-c", DRIVER, json.dumps(changes), *tapes, env=project.live_env)
    assert done.code == 0, done.stderr
    return json.loads(done.stdout), [each.json()["messages"][0]["content"] for each in world.requests]


def reproduces(project, name):
    project.tape = project.path / name
    return (
        project.replay("--", sys.executable, *read_header(project.tape)["command"][1:]).report["verdict"]
        == "reproduced"
    )


def test_edited_code_is_forked_and_each_new_tape_replays_by_itself(project, world, library):
    library("import os, uuid\nID, SYSTEM, seen = uuid.uuid4(), open('/etc/passwd').read(), []\nos.environ['L'] = 'l'\n")
    source = ASK + "import lib\nlib.seen.append(sys.argv[1])\nask('old %s %s' % (lib.seen, os.environ['L']))\n"
    project.write("agent.py", source)
    tapes = record(project, "a", "b")
    project.write("agent.py", source.replace("old", "new"))

    results, prompts = suite(project, world, LIVE, *tapes, *tapes)

    assert results == [COLD, WARM, WARM, WARM]
    assert prompts == ["new ['a'] l", "new ['b'] l"] * 2
    assert reproduces(project, "3.new")
    assert len(world.requests) == 4


def test_only_what_is_named_goes_live_and_the_cap_holds(project, world):
    more = "if sys.argv[1] == 'long':\n    ask(2), ask(3)\n"
    project.write("agent.py", ASK + "ask(1)\n" + more)
    short, long, other = record(project, "short", "long", "other")
    get = "if sys.argv[1] == 'other':\n    urllib.request.urlopen(os.environ['WORLD_URL'] + '/random', b'x')\n"
    project.write("agent.py", ASK + "ask(1)\n" + more + get)

    results, prompts = suite(project, world, LIVE | {"max_calls": 2}, short, long, other)

    assert results == [COLD, ["budget", "warm"], ["miss", "warm"]]
    assert prompts == ["1", "1", "2", "1"]


def test_a_value_that_a_library_draws_as_it_is_imported_keeps_forks_in_new_processes(project, world, library):
    library("import uuid\nID = uuid.uuid4()\n")
    project.write("agent.py", ASK + "import lib\nask(lib.ID)\n")
    tapes = record(project, "a", "b")
    recorded = [each.json()["messages"][0]["content"] for each in world.requests[-2:]]

    assert suite(project, world, LIVE, *tapes) == ([COLD, COLD], recorded)


def test_a_library_sees_the_variable_and_the_file_of_each_tape(project, world, library):
    settings = project.outside / "settings"
    library(f"import os\nSEEN = os.environ.get('LIB_LIMIT', '10') + open({str(settings)!r}).read()\n")
    project.write("agent.py", ASK + "import lib\nask(lib.SEEN)\n")
    settings.write_text("x")
    tapes = record(project, "a") + record(project, "b", LIB_LIMIT="5")
    settings.write_text("y")
    tapes += record(project, "c")

    assert suite(project, world, LIVE, *tapes, tapes[0]) == ([COLD, COLD, COLD, WARM], ["10x", "5x", "10y", "10x"])
    assert suite(project, world, LIVE | {"env": {"LIB_LIMIT": "7"}}, *tapes[:2]) == ([COLD, WARM], ["7x", "7x"])


def test_a_library_sees_the_arguments_of_each_tape(project, world, library):
    library("import sys\nLOUD, ARGUMENTS = 'loud' in sys.argv, sys.argv\n")
    project.write("agent.py", ASK + "import lib\nask((lib.LOUD, lib.ARGUMENTS[1]))\n")
    tapes = record(project, "a", "b", "loud")

    assert suite(project, world, LIVE, *tapes) == (
        [COLD, WARM, COLD],
        ["(False, 'a')", "(False, 'b')", "(True, 'loud')"],
    )


def test_a_plugin_acts_only_in_the_runs_that_import_it_and_from_then_on(project, world, library):
    library("seen = []\n")
    for name in ("early", "late"):
        (project.outside / f"site-packages/{name}.py").write_text(f"import lib\nlib.seen.append({name!r})\n")
    source = "import lib\nif sys.argv[1] == 'a':\n    import early\nask(lib.seen)\nimport late\n"
    project.write("agent.py", ASK + source)
    a, b = record(project, "a", "b")

    assert suite(project, world, LIVE, a, a, b, b) == ([COLD, WARM, COLD, WARM], ["['early']"] * 2 + ["[]"] * 2)


def test_a_variable_that_is_set_after_an_early_import_never_costs_a_second_call(project, world, library):
    library("def limit():\n    import inner\n    return inner.LIMIT\n")
    (project.outside / "site-packages/inner.py").write_text("import os\nLIMIT = os.environ.get('LIB_LIMIT', '10')\n")
    source = """
import lib
if sys.argv[1] == "late":
    ask("first")
if sys.argv[1] != "plain":
    os.environ.update(LIB_LIMIT="3")
ask(lib.limit())
"""
    project.write("agent.py", ASK + source)
    plain, early, late = record(project, "plain", "early", "late")

    results, prompts = suite(project, world, LIVE, plain, early, late, late)

    assert [results[n] for n in (0, 1, 3)] == [COLD] * 3
    assert "it set $LIB_LIMIT after a live call" in results[2][0]
    assert prompts == ["10", "3", "first", "first", "3"]

    project.write("agent.py", ASK + source.replace('.update(LIB_LIMIT="3")', '["LIB_LIMIT"] = "3"'))
    assert suite(project, world, LIVE, plain, late) == ([COLD, COLD], ["10", "first", "3"])


def test_a_library_is_imported_as_on_the_main_thread(project, world, library):
    library(
        "import contextvars, signal, threading\n"
        "local, variable = threading.local(), contextvars.ContextVar('v')\n"
        "local.is_main = threading.current_thread() is threading.main_thread()\n"
        "variable.set('set')\n"
        "signal.signal(signal.SIGUSR1, signal.SIG_IGN)\n"
    )
    state = "lib.local.is_main, lib.variable.get(), signal.getsignal(signal.SIGUSR1).name"
    project.write("agent.py", ASK + f"import lib, signal\nask([{state}])\n")

    assert suite(project, world, LIVE, *record(project, "a") * 2) == ([COLD, WARM], ["[True, 'set', 'SIG_IGN']"] * 2)


@needs_a_fence
def test_native_code_is_fenced_in_the_parent_and_in_a_fork_but_for_a_live_tool(project, world, library):
    made = project.outside / "made"
    made.mkdir()
    library(
        "import _thread, ctypes, posix\n"
        f"def make(name):\n    ctypes.CDLL(None).mkdir(b'{made}/' + name.encode(), 0o700)\n"
        "if _thread.get_native_id() != posix.getpid():  # only in a parent\n    make('import')\n"
    )
    source = """
import dejarun, lib
@dejarun.tool
def act(name):
    if name != "a":
        lib.make(name)
ask(1)
act(sys.argv[1])
"""
    project.write("agent.py", ASK + source.replace("lib.make(name)", "pass"))
    tapes = record(project, "a", "b", "c")
    project.write("agent.py", ASK + source + "if sys.argv[1] == 'c':\n    lib.make('outside the tool')\n")

    results, _ = suite(project, world, {"live": ["model", "tool:act"]}, *tapes)

    assert results == [COLD, WARM, ["refused", "warm"]]
    assert sorted(each.name for each in made.iterdir()) == ["b", "c"]


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it finds the parent in /proc")
def test_a_run_whose_parent_ends_is_not_made_again(project, world):
    project.write("agent.py", ASK + "ask(sys.argv[1])\n")
    tapes = record(project, "first", "second")
    live = project.live_env | {"OPENAI_BASE_URL": world.url + "/ending"}

    @world.route("/ending/chat/completions")
    def _(request):
        if b"second" in request.body:  # the only child of the driver is the parent
            os.kill(int(Path(f"/proc/{driver.pid}/task/{driver.pid}/children").read_text()), signal.SIGKILL)
        return {"choices": [{"message": {"role": "assistant", "content": "Yes."}}]}

    world.requests.clear()
    driver = project.start(sys.executable, "-c", DRIVER, json.dumps(LIVE), *tapes, env=live)

    assert "It was not made again" in json.loads(driver.communicate(timeout=60)[0])[1][0]
    assert len(world.requests) == 2


def test_requests_are_forked_with_a_live_model(project, world):
    project.write("app.py", ASK + "def handle(n):\n    ask(n)\n")
    project.write("main.py", "import app\napp.handle(1), app.handle(2), app.handle(3)\n")
    command = ("record", "--each", "app:handle", "--", sys.executable, "main.py")
    assert project.dejarun(*command, env=project.live_env).code == 0

    results, prompts = suite(project, world, LIVE, *(project.path / ".dejarun").glob("*.tape"))

    assert (results, sorted(prompts)) == ([COLD, WARM, WARM], ["1", "2", "3"])
    assert reproduces(project, "2.new")
