"""How much faster `dejarun test --jobs 1` is than one `dejarun replay` for each tape.

    python benchmarks/suite_speed.py [--tapes 200] [--replays 200]

The tapes are short runs of an agent on the OpenAI SDK: two model calls and one tool call.
"""

import argparse
import json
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

        started = time.perf_counter()
        done = project.dejarun("test", "tapes", "--jobs", "1", "--json")
        suite = (time.perf_counter() - started) / len(tapes)
        assert [each["verdict"] for each in json.loads(done.stdout)["tapes"]] == ["same"] * len(tapes), done.stderr

        started = time.perf_counter()
        codes = [project.dejarun("replay", tape).code for tape in tapes[: args.replays]]
        single = (time.perf_counter() - started) / len(codes)
        assert not any(codes)
    print(
        f"test --jobs 1: {suite * 1000:.0f} ms a tape; replay: {single * 1000:.0f} ms; {single / suite:.1f} times as fast"
    )


if __name__ == "__main__":
    main()
