"""The debugger: pdb with piped commands and on a terminal, other hooks, and a real debugpy session."""

import json
import os
import pty
import re
import select
import socket
import sys
from pathlib import Path

import pytest
from support.project import DEJARUN, TIME_LIMIT
from support.service import GUNICORN, Service, rows

AGENT = """
import json, os, random, httpx, openai
URL = os.environ["WORLD_URL"]
def lookup(sku):
    found = httpx.get(URL + "/random").json()["value"]
    return f"{found} {random.random()}"
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"properties": {"sku": {"type": "string"}}}}}]
def main():
    messages = [{"role": "user", "content": input()}]
    print("started")
    for turn in range(2):
        reply = openai.OpenAI().chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
        messages.append(reply)
        for call in reply.tool_calls or ():
            result = lookup(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(reply.content)
main()
"""  # noqa: E501
# 1 input, 2 model, 3 lookup, 4 its request, 5 model

FETCH = """
import os, random, time, urllib.request
URL = os.environ["WORLD_URL"]
def fetch(path="/random"):
    return urllib.request.urlopen(URL + path).read().decode()
"""
THREE = f"""{FETCH}
for n in range(3):
    got = fetch()
    print("line", n, got, random.random(), flush=True)
"""


def debug(project, *commands, flags=(), at=None, env=None):
    flags = [*flags, *(() if at is None else ("--break", at))]
    return project.replay(*flags, stdin="".join(f"{command}\n" for command in commands), env=env)


def said(result):
    """What the expressions `p "=", ...` printed."""
    return re.findall(r"\('=', (.*)\)", result.stderr)


def assert_reproduced(result, recorded):
    assert (result.report["verdict"], result.stdout) == ("reproduced", recorded.stdout), result.stderr


def test_moves_along_the_tape_in_the_users_frames(project, world):
    recorded, hits = project.record(AGENT, stdin="Help.\n"), world.hits
    commands = ['p "=", turn, len(messages)', "tape", "nextstep", 'p "=", type(sku)', "where", "goto 5"]
    result = debug(project, *commands, 'p "=", turn, len(messages)', "tape 3", "c", at=2)
    assert said(result) == ["0, 1", "<class 'str'>", "1, 3"], result.stderr
    assert "agent.py(4)lookup()" in result.stderr and "agent.py(3)lookup()" not in result.stderr
    assert '"Help."' in result.stderr and "result: " in result.stderr and "dejarun/_" not in result.stderr
    assert_reproduced(result, recorded)
    assert world.hits == hits


@pytest.mark.slow
def test_stepping_replays_and_never_enters_dejarun(project):
    recorded = project.record(AGENT, stdin="Help.\n")
    into_the_tool = [*["n"] * 3, "s", "r", "s"]  # line 14 calls `json.loads` first
    result = debug(project, *into_the_tool, *["s"] * 40, "b agent.py:16", "c", 'p "=", turn', "c", at=2)
    assert said(result) == ["1"] and "agent.py(4)lookup()" in result.stderr, result.stderr
    assert "dejarun/_" not in result.stderr
    assert_reproduced(result, recorded)


def test_back_hides_repeated_output_and_keeps_breakpoints(project):
    recorded = project.record(THREE)
    commands = ["b 8, n == 2", "back", "up", 'p "=", n', "c", 'p "=", n', "goto 1", "back", "q"]
    result = debug(project, *commands, at=3)
    assert said(result) == ["1", "2"], result.stderr
    lines = recorded.stdout.splitlines()
    assert result.stdout.splitlines() == [lines[0], lines[1], lines[1]]
    assert "No step comes before" in result.stderr
    assert (result.code, result.report["verdict"], result.report["divergence"]) == (1, "stopped", None)


def test_expressions_use_up_nothing_and_touch_nothing(project, world):
    ledger = project.outside / "ledger"
    source = f"import dejarun\n@dejarun.boundary\ndef pay():\n    print('paid' * 2)\n{THREE}"
    recorded, hits = project.record(source), world.hits
    commands = ["p random.random(), time.time()", "fetch()", f"open({str(ledger)!r}, 'w')", "os.system('true')"]
    result = debug(project, *commands, "pay()", "print('mine')", "p print('mine')", "c", at=2)
    assert result.stderr.count("no part of the replay") == 4 and "paidpaid" not in result.stderr, result.stderr
    assert_reproduced(result, recorded)
    assert world.hits == hits and not ledger.exists()


def test_an_assignment_reaches_the_program(project):
    project.record(f"{FETCH}\ndef main():\n    word = 'old'\n    fetch()\n    print(word)\nmain()")
    assert debug(project, "up", "word = 'new'", "c", at=1).stdout == "new\n"


@pytest.mark.parametrize("where", ["0", "4", "soon"])
def test_an_unknown_step_is_refused(project, where):
    project.record(THREE)
    result = debug(project, at=where)
    assert (result.code, result.stdout) == (125, "") and "1 to 3" in result.stderr


def test_a_derived_step_stops_at_the_next(project):
    project.record(
        AGENT.replace('"name": "lookup"', '"name": "find"').replace("lookup(**", "str(").replace("def lookup", "def _"),
        stdin="Help.\n",
    )
    result = debug(project, 'p "=", turn', "c", at=3)
    assert "stops at step 4 of 4" in result.stderr and said(result) == ["1"], result.stderr


def test_it_combines_with_changes_and_does_not_go_back_over_live_calls(project, world):
    project.record(AGENT, stdin="Help.\n")
    edited = debug(project, 'p "=", turn', "back", "c", flags=["--set", "5=Done."], at=5)
    assert said(edited) == ["1"] and "before step 4" in edited.stderr, edited.stderr
    assert edited.report["verdict"] == "forked" and edited.stdout.endswith("Done.\n")
    hits = world.hits
    live = debug(project, "back", "httpx.get(URL)", "c", flags=["--from", "5"], at=5, env=project.live_env)
    assert "would repeat live calls" in live.stderr and live.report["verdict"] == "forked", live.stderr
    assert world.hits == hits + 1


def test_eval_prints_values_with_no_prompt(project, world):
    project.record(f"{FETCH}\ndef main():\n    page = 7\n    fetch()\n    fetch('/status/404')\nmain()")
    asked = ["path", "[page * n for n in (1, 2)]", "missing", "open('new', 'w')"]
    done = project.replay("--break", 2, *(f"--eval={each}" for each in asked), env={"PYTHONBREAKPOINT": "0"})
    assert [each["value"] for each in done.report["evaluated"]] == ["'/status/404'", "[7, 14]", None, None]
    assert "path = '/status/404'\n" in done.stdout and "missing: NameError" in done.stdout
    assert done.report["verdict"] == "reproduced" and not (project.path / "new").exists()
    crashed = project.replay("--break", "error", "--eval", "page")
    assert crashed.report["evaluated"] == [{"expression": "page", "value": "7"}]
    for flags in (["--eval", "page"], ["--break", "1", "--eval", "x = 1"]):
        assert project.replay(*flags).code == 125


def test_error_opens_a_post_mortem(project):
    project.record(f"{FETCH}\ndef main():\n    page = 7\n    fetch('/status/404')\nmain()")
    result = debug(project, 'p "=", path', "back", "c", "up", 'p "=", page', "q", at="error")
    assert said(result) == ["'/status/404'", "7"], result.stderr
    assert (result.code, result.report["verdict"]) == (1, "reproduced")


def test_error_passes_over_a_failure_that_a_retry_made_good(project):
    paths = "('/flaky?fail=1', '/flaky?fail=1', '/status/500')"
    project.record(f"{FETCH}\nfor each in {paths}:\n    try: fetch(each)\n    except OSError: pass\nexit(1)")
    assert said(debug(project, 'p "=", path', "c", at="error")) == ["'/status/500'"]


def test_error_in_a_service_stops_at_the_call_that_failed_its_request(project):
    app = """
def app(environ, start_response):
    try:
        fetch("/status/500")
    except OSError:
        start_response("502 Bad Gateway", [])
    return [b""]
"""
    project.write("app.py", FETCH + app)
    service = Service(project, GUNICORN)
    assert service.post("/")[0] == 502
    service.stop()
    (row,) = rows(project)
    project.tape = row["id"]
    assert said(debug(project, 'p "=", path', "c", at="error")) == ["'/status/500'"]


@pytest.mark.slow
def test_error_stops_at_a_divergence_for_as_long_as_it_takes(project):
    project.record(THREE)
    project.write("agent.py", THREE.replace("fetch()", "fetch('/echo')"))
    result = debug(project, "time.sleep(3.5)", 'p "=", path', "q", at="error")
    assert said(result) == ["'/echo'"] and result.code == 123, result.stderr


def test_pythonbreakpoint_is_honoured(project):
    recorded = project.record(THREE)
    hooks = "import pdb, sys\ndef look():\n    print('saw', sys._getframe(1).f_locals['path'], file=sys.stderr)\n"
    hooks += "def other():\n    pdb.Pdb(stdout=sys.stderr).set_trace(sys._getframe(1))\n"
    (project.outside / "hooks.py").write_text(hooks)
    for hook, seen in (("0", "does not stop"), ("hooks.look", "saw /random"), ("hooks.other", "('=', '/random')")):
        env = {"PYTHONBREAKPOINT": hook, "PYTHONPATH": project.outside}
        result = debug(project, 'p "=", path', "p random.random()", "c", at=2, env=env)
        assert seen in result.stderr, result.stderr
        assert_reproduced(result, recorded)


@pytest.mark.parametrize("call", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_plain_breakpoint_leaves_stdin_to_the_tape(project, call):
    source = f"a = input()\n{call}\nb = input()\nprint(a, b)"
    recorded = project.record(source, stdin="one\np 'private'\nc\ntwo\n")
    assert recorded.stdout == "one two\n" and "private" in recorded.stderr
    assert [step["response"] for step in project.show()["steps"]] == ["one\n", "two\n"]
    result = debug(project, 'p "=", a', "back", "c", "c")
    assert said(result) == ["'one'"] and "before step 1" in result.stderr, result.stderr
    assert_reproduced(result, recorded)


THREADS = f"""{FETCH}
from concurrent.futures import ThreadPoolExecutor
def job(n):
    print(n, fetch(), fetch())
with ThreadPoolExecutor(3) as pool:
    for future in [pool.submit(job, n) for n in range(3)]:
        future.result(timeout=60)
"""
TASKS = """
import asyncio, os, time, httpx
async def job(client, n):
    print(n, (await client.get(os.environ["WORLD_URL"] + "/random")).text)
async def main():
    async with httpx.AsyncClient() as client:
        await asyncio.gather(*(job(client, n) for n in range(3)))
        await asyncio.create_task(client.get(os.environ["WORLD_URL"] + "/random"))
asyncio.run(main())
"""


@pytest.mark.parametrize("source", [THREADS, TASKS], ids=["threads", "tasks"])
@pytest.mark.slow
def test_a_pause_keeps_the_recorded_order(project, source):
    recorded = project.record(source)
    result = debug(project, "time.sleep(1.2)", "nextstep", "n", "c", at=2)
    assert result.stderr.count("stopped before") == 2, result.stderr
    assert_reproduced(result, recorded)


def test_a_pause_fires_no_new_timeout_and_a_librarys_task_stops_in_its_waiter(project):
    project.record(TASKS)
    project.write("agent.py", TASKS.replace("    async with httpx", "    async with asyncio.timeout(3), httpx"))
    result = debug(project, 'p "=", type(client).__name__', "time.sleep(3.2)", "c", at=4)
    assert said(result) == ["'AsyncClient'"] and result.code == 0, result.stderr


def test_a_block_takes_break(project):
    source = f"""{FETCH}
import dejarun
def work():
    return fetch(), fetch("/echo")
with dejarun.record("block.tape"):
    first = work()
with dejarun.replay("block.tape", break_=2):
    assert work() == first
try:
    with dejarun.replay("block.tape", **{{"break": 1}}) as run:
        work()
except SystemExit:
    print(run.report["verdict"])
"""
    result = project.python(source, stdin='p "=", path\nback\nfetch()\nc\nq\n')
    assert said(result) == ["'/echo'"] and "break_=1" in result.stderr, result.stderr
    assert "no part of the replay" in result.stderr and result.stdout == "stopped\n"


def test_on_a_terminal(project):
    recorded = project.record(THREE)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = project.start(*DEJARUN, "replay", project.tape, "--break", 3, **streams)
    os.close(theirs)

    def screen(typed, until="(Pdb) "):
        os.write(ours, typed.encode())
        text = ""
        while until not in text:
            assert select.select([ours], [], [], TIME_LIMIT)[0], text
            text += os.read(ours, 4096).decode()
        return text

    assert "line 1" in screen("")
    earlier = screen("back\n")
    assert "before step 2" in earlier and "line 0" not in earlier
    assert "before step 1" in screen("\n")  # an empty line repeats the command
    assert "42" in screen("p n + 42\n")
    assert recorded.stdout.splitlines()[2] in screen("c\n", until="reproduced")
    assert process.wait(TIME_LIMIT) == 0
    os.close(ours)


class Editor:
    """A client of the Debug Adapter Protocol."""

    def __init__(self, process, address):
        port = next(found[1] for line in process.stderr if (found := re.search(rb"attach to .*:(\d+)", line)))
        address["port"] = int(port)  # any that was free, in place of the manual's
        with socket.create_connection((address["host"], address["port"]), TIME_LIMIT) as connection:
            self.stream = connection.makefile("rwb")
        self.seq, self.heard = 0, []

    def send(self, command, **arguments):
        self.seq += 1
        body = json.dumps({"seq": self.seq, "type": "request", "command": command, "arguments": arguments}).encode()
        self.stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.stream.flush()

    def wait(self, **fields):
        while not (found := [message for message in self.heard if fields.items() <= message.items()]):
            size = int(self.stream.readline().split(b":")[1])
            self.heard.append(json.loads(self.stream.read(size + 2)))
        self.heard.remove(found[0])
        return found[0]

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.wait(request_seq=self.seq).get("body")

    def stopped(self):
        self.thread = self.wait(event="stopped")["body"]["threadId"]
        self.frames = self.ask("stackTrace", threadId=self.thread)["stackFrames"]
        return [(frame["name"], frame["line"]) for frame in self.frames]

    def evaluate(self, expression):
        self.send("evaluate", expression=expression, frameId=self.frames[0]["id"], context="repl")
        response = self.wait(request_seq=self.seq)
        return response["body"]["result"] if response["success"] else response["message"]


@pytest.mark.parametrize("ending", ["continue", "terminate"])
def test_debugpy_under_the_seal(project, world, ending):
    recorded, hits = project.record(AGENT, stdin="Help.\n"), world.hits
    fences, report = project.replay().report["seal"], project.outside / "report.json"
    process = project.start(*DEJARUN, "replay", project.tape, "--debugpy", 0, "--break", 2, "--report", report)
    manual = (Path(__file__).parents[1] / "docs" / "debugging.md").read_text()
    (configuration,) = json.loads(manual.split("```json")[1].split("```")[0])["configurations"]
    editor = Editor(process, configuration["connect"])
    with editor.stream:
        editor.ask("initialize", adapterID=configuration["type"], pathFormat="path", linesStartAt1=True)
        editor.send(configuration["request"], **configuration)
        editor.wait(event="initialized")
        editor.ask("setBreakpoints", source={"path": str(project.path / "agent.py")}, breakpoints=[{"line": 5}])
        editor.ask("configurationDone")
        assert editor.stopped()[0] == ("main", 11)
        assert editor.evaluate("turn") == "0"
        editor.ask("next", threadId=editor.thread)
        assert editor.stopped()[0] == ("main", 12)
        editor.ask("continue", threadId=editor.thread)
        assert editor.stopped() == [("lookup", 5), ("main", 14), ("<module>", 17)]
        assert editor.evaluate("random.random() < 1") == "True"
        assert "no part of the replay" in editor.evaluate("httpx.get(URL)")
        if sys.platform == "linux" and fences["network"] == "kernel":
            tasks = "[open(f'/proc/self/task/{n}/status').read() for n in os.listdir('/proc/self/task')]"
            assert editor.evaluate(f"all('NoNewPrivs:\\t1' in each for each in {tasks})") == "True"
        if ending == "continue":
            editor.send("continue", threadId=editor.thread)
        else:
            editor.send("disconnect", terminateDebuggee=True)
        process.wait(TIME_LIMIT)
    told = json.loads(report.read_text())
    assert (told["verdict"], told["seal"]) == ("reproduced" if ending == "continue" else "stopped", fences), told
    assert ending != "continue" or process.stdout.read().decode() == recorded.stdout
    assert world.hits == hits
