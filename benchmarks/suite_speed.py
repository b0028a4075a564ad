"""How much faster `dejarun test --jobs 1` is than one `dejarun replay` for each tape.

    python benchmarks/suite_speed.py [--tapes 200] [--replays 10] [--only WORD]

Each tape holds two model calls on the OpenAI SDK and one tool call: a run of a script, or a request to a FastAPI app.
Both kinds are measured plain and with live changes, against a replay with the same flags. The model is a local server
that answers at once. A suite's time includes its start, so few tapes gain less.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import support.project
from support.project import Project
from support.world import World

AGENT = """
import json, sys
from openai import OpenAI

def stock(item):
    return {"item": item, "left": len(item)}

schema = {"type": "object", "properties": {"item": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "stock", "parameters": schema}}]

def answer(n):
    client, messages = OpenAI(), [{"role": "user", "content": f"Question {n}"}]
    while True:
        reply = client.chat.completions.create(model="small", messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = stock(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})

if __name__ == "__main__":
    print(answer(sys.argv[1]))
"""
APP = """
import agent, fastapi

app = fastapi.FastAPI()

@app.get("/ask")
def ask(n: int):
    return agent.answer(n)
"""
SERVER = """
import socket, sys, threading, urllib.request, uvicorn

listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config("app:app", log_level="error"))

def ask():
    try:
        for n in range(int(sys.argv[1])):
            urllib.request.urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}/ask?n={n}").read()
    finally:
        server.should_exit = True

threading.Thread(target=ask).start()
server.run([listener])
"""
RECORDED = 10  # runs of the script, each of which takes seconds. Further tapes are copies of them.
CHANGES = {
    "plain": [],
    "--live model": ["--live", "model", "--allow", "tool:stock"],
    "--model": ["--model", "large", "--default", 'tool:stock={"left": 1}'],
}


def record_scripts(project, count):
    (project.path / "tapes").mkdir()

    def one(n):
        tape = project.path / "tapes" / f"{n}.tape"
        done = project.dejarun("record", "-o", tape, "--", sys.executable, "agent.py", n, env=project.live_env)
        assert done.code == 0, done.stderr
        return tape

    with ThreadPoolExecutor(2) as pool:
        tapes = list(pool.map(one, range(min(count, RECORDED))))
    copies = (shutil.copy(tapes[n % RECORDED], project.path / "tapes" / f"{n}.tape") for n in range(RECORDED, count))
    return [*tapes, *copies]


def record_requests(project, count):
    done = project.dejarun("record", "--each", "app:app", "--", sys.executable, "serve.py", count, env=project.live_env)
    tapes = sorted((project.path / ".dejarun").glob("*.tape"))
    assert len(tapes) == count, done.stderr
    return tapes


def clocks():
    """Elapsed seconds, and the processor seconds of all children that have ended. Load affects the second less."""
    times = os.times()
    return time.perf_counter(), times.children_user + times.children_system


def per_tape(started, count):
    return [(now - then) / count for now, then in zip(clocks(), started, strict=True)]


def compare(project, tapes, flags, replays):
    """The clocks for each tape: in a suite, and in replays of which half come before it and half after."""
    env = project.live_env if flags else {}

    def one_by_one(some):
        started = clocks()
        for tape in some:
            done = project.dejarun("replay", tape, *flags, env=env)
            assert done.code == 0, done.stderr
        return per_tape(started, replays)

    before = one_by_one(tapes[: replays // 2])
    started = clocks()
    done = project.dejarun("test", *tapes, *flags, "--jobs", "1", "--json", env=env)
    suite = per_tape(started, len(tapes))
    verdicts = {each["verdict"] for each in json.loads(done.stdout)["tapes"]}
    assert verdicts <= ({"same", "changed"} if flags else {"same"}), done.stdout
    return suite, [a + b for a, b in zip(before, one_by_one(tapes[replays // 2 : replays]), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tapes", type=int, default=200)
    parser.add_argument("--replays", type=int, default=10, help="how many of them are also replayed one by one")
    parser.add_argument("--only", metavar="WORD", default="", help="measure only the rows whose names hold this")
    args = parser.parse_args()
    support.project.TIME_LIMIT = 3600
    world = World()
    for kind, record in (("scripts", record_scripts), ("requests", record_requests)):
        rows = {name: flags for change, flags in CHANGES.items() if args.only in (name := f"{kind}, {change}")}
        with tempfile.TemporaryDirectory() as folder:
            project = Project(Path(folder).resolve(), world)
            for name, source in (("agent.py", AGENT), ("app.py", APP), ("serve.py", SERVER)):
                project.write(name, source)
            tapes = record(project, args.tapes) if rows else []
            for name, flags in rows.items():
                suite, single = compare(project, tapes, flags, min(args.replays, args.tapes))
                for clock, fast, slow in zip(("elapsed", "processor"), suite, single, strict=True):
                    times = f"test {fast * 1000:.0f} ms a tape, replay {slow * 1000:.0f} ms"
                    print(f"{name}, {clock}: {times}; {slow / fast:.1f} times as fast", flush=True)
    world.stop()
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} processors")


if __name__ == "__main__":
    main()
