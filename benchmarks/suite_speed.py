"""How much faster `dejarun test --jobs 1` is than one `dejarun replay` for each tape.

    python benchmarks/suite_speed.py [--tapes 200] [--replays 200]

The tapes are short runs of an agent on the OpenAI SDK: two model calls and one tool call.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.project import Project
from support.world import World

AGENT = """
import json, sys
from openai import OpenAI

def stock(item):
    return {"item": item, "left": len(item)}

schema = {"type": "object", "properties": {"item": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "stock", "parameters": schema}}]
client, messages = OpenAI(), [{"role": "user", "content": f"Question {sys.argv[1]}"}]
while True:
    reply = client.chat.completions.create(model="small", messages=messages, tools=tools).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        result = stock(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
print(reply.content)
"""


def record(project, count):
    project.write("agent.py", AGENT)
    (project.path / "tapes").mkdir()

    def one(n):
        tape = project.path / "tapes" / f"{n}.tape"
        done = project.dejarun("record", "-o", tape, "--", sys.executable, "agent.py", n, env=project.live_env)
        assert done.code == 0, done.stderr
        return tape

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(one, range(count)))


def clocks():
    """Elapsed seconds, and the processor seconds of all children that have ended. Load affects the second less."""
    times = os.times()
    return time.perf_counter(), times.children_user + times.children_system


def per_tape(started, count):
    return [(now - then) / count for now, then in zip(clocks(), started, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tapes", type=int, default=200)
    parser.add_argument("--replays", type=int, default=200, help="how many of them are also replayed one by one")
    args = parser.parse_args()
    world = World()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder).resolve(), world)
        tapes = record(project, args.tapes)
        world.stop()

        started = clocks()
        done = project.dejarun("test", "tapes", "--jobs", "1", "--json")
        suite = per_tape(started, len(tapes))
        assert [each["verdict"] for each in json.loads(done.stdout)["tapes"]] == ["same"] * len(tapes), done.stderr

        started = clocks()
        codes = [project.dejarun("replay", tape).code for tape in tapes[: args.replays]]
        single = per_tape(started, len(codes))
        assert not any(codes)
    for clock, fast, slow in zip(("elapsed", "processor"), suite, single, strict=True):
        print(
            f"{clock}: test {fast * 1000:.0f} ms a tape, replay {slow * 1000:.0f} ms; {slow / fast:.1f} times as fast"
        )
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} processors")


if __name__ == "__main__":
    main()
