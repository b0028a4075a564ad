"""What `record --each --keep failures` costs a service: latency, processor time, memory and open files.

    python benchmarks/service_cost.py [--requests 20000] [--rate 20] [--seconds 20]

The service is FastAPI on uvicorn and uvloop. Each request makes two calls of the OpenAI SDK and one tool call, so it
has four steps. For latency the model answers in 200 ms, and requests arrive at a steady rate, at a plain and a recorded
service in alternating seconds. For the rest the model answers at once, and 20 requests are in flight.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.project import Project
from support.service import UVICORN, Service
from support.world import World

STEPS = 4
APP = """
import json, os
from fastapi import FastAPI, Request
from openai import AsyncOpenAI

app, client = FastAPI(), AsyncOpenAI()
schema = {"type": "object", "properties": {"item": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "stock", "parameters": schema}}]

def stock(item):
    return {"item": item, "left": len(item)}

@app.post("/pid")
async def pid():
    return os.getpid()

@app.post("/")
async def ask(request: Request):
    messages = [{"role": "user", "content": "Is it in stock? " * 100 + (await request.json())["user"]}]
    while True:
        reply = (await client.chat.completions.create(model="small", messages=messages, tools=tools)).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = stock(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
"""


class Watched:
    def __init__(self, folder: Path, world: World, is_recorded: bool) -> None:
        folder.mkdir()
        self.project = Project(folder, world)
        self.project.write("app.py", APP)
        self.service = Service(self.project, UVICORN, "--keep", "failures", each="app:app" if is_recorded else None)
        self._proc = Path("/proc", self.service.post("/pid")[1])
        self.latencies: list[float] = []
        self.send(200)

    def send(self, count: int) -> None:
        assert {status for status, _ in self.service.post_all(["/"] * count)} == {200}, self.service.log

    def time_one(self) -> None:
        started = time.perf_counter()
        assert self.service.post("/")[0] == 200
        self.latencies.append(time.perf_counter() - started)

    def processor_seconds(self) -> float:
        return sum(map(int, (self._proc / "stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

    def footprint(self) -> str:
        pages = int((self._proc / "statm").read_text().split()[1])
        return f"{pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f} MiB, {len(os.listdir(self._proc / 'fd'))} open files"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--requests", 20_000), ("--rate", 20), ("--seconds", 20)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    world, delay = World(), [0.0]

    @world.route("/v1/chat/completions")
    def model(request):
        time.sleep(delay[0])
        return world.answer(replace(request, path="/chat/completions"))

    with tempfile.TemporaryDirectory() as folder:
        plain, recorded = both = [Watched(Path(folder, str(n)), world, bool(n)) for n in range(2)]
        try:
            delay[0] = 0.2
            with ThreadPoolExecutor(100) as pool:
                sent = []
                for n in range(2 * args.seconds * args.rate):
                    sent.append(pool.submit(both[n // args.rate % 2].time_one))
                    time.sleep(1 / args.rate)
                for each in sent:
                    each.result()
            before, after = (statistics.median(each.latencies) * 1000 for each in both)
            print(f"median latency: {before:.1f} ms plain, {after:.1f} ms recorded ({after / before - 1:+.1%})")

            delay[0] = 0
            started = [each.processor_seconds() for each in both]
            for each in both * 5:
                each.send(200)
            before, after = (each.processor_seconds() - at for each, at in zip(both, started, strict=True))
            added = (after - before) / STEPS
            print(f"processor: {before:.2f} ms a request plain, {after:.2f} ms recorded: {added:.2f} ms for each step")

            plain.service.stop()
            for done in range(0, args.requests + 1, part := max(args.requests // 4, 1)):
                recorded.send(part if done else 20)
                world.requests.clear()
                print(f"after {done} more requests: {recorded.footprint()}", flush=True)
            print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} processors")
        finally:
            for each in both:
                each.project.close()
            world.stop()


if __name__ == "__main__":
    main()
