"""How often `blame` and `--reorder` find a planted cause, over seeded scenarios of 4 to 30 steps.

    python benchmarks/planted_causes.py [SEEDS]

A real agent is recorded against a loopback model and then forked. To save starting a process for each of some
thousands of trials, it uses the commands' own search with `dejarun.replay` blocks.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

import dejarun
from dejarun._experiments.blame import Tally, search

TRIALS, SLIPS = 10, 0.3  # at the planted step, a live answer is wrong this often


class World(BaseHTTPRequestHandler):
    planted, recording, rng = None, False, random.Random()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        place = (self.path, asked["messages"][0]["content"].count(","))
        word = "bad" if place == World.planted and (World.recording or World.rng.random() < SLIPS) else "fine"
        body = json.dumps({"model": "m", "choices": [{"index": 0, "message": {"content": word}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def request(text):
    return {"model": "m", "messages": [{"role": "user", "content": text}]}


def post(path, text):
    with urllib.request.urlopen(os.environ["PLANTED_URL"] + path, json.dumps(request(text)).encode()) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


@dejarun.tool
def stock(turn):
    return post("/stock", "," * turn)


def agent(turns, with_tool):
    heard = ""
    for turn in range(turns):
        heard += post("/chat/completions", heard) + (stock(turn) if with_tool else "") + ","
    return "bad" not in heard


def blamed(cause):
    """Whether blame names the planted step, or none where there is none."""
    rng, with_tool = World.rng, cause == "misleading tool result"
    turns = rng.randint(2, 10) if with_tool else rng.randint(4, 30)
    turn = rng.randrange(turns)
    World.planted, World.recording = ("/stock" if with_tool else "/chat/completions", turn), True
    with dejarun.record("run.tape"):
        agent(turns, with_tool)
    World.recording = False
    live = ["model", "tool:stock"] if with_tool else ["model"]

    def probe(n):
        passed = 0
        for _ in range(TRIALS):
            with dejarun.replay("run.tape", from_=n, live=live, output="fork.tape"):
                passed += agent(turns, with_tool) and cause != "none"
            os.unlink("fork.tape")
        return Tally(n, TRIALS, passed, 0)

    steps = [step.n for step in dejarun.open("run.tape").steps if step.kind in ("model", "tool")]
    return search(steps, probe).step == (None if cause == "none" else 3 * turn + 2 if with_tool else turn + 1)


async def racing(count, races):
    order = []
    async with httpx.AsyncClient(base_url=os.environ["PLANTED_URL"], verify=False) as client:

        async def one(n):
            await client.post("/chat/completions", json=request(str(n)))
            order.append(n)

        await asyncio.gather(*map(one, range(count)))
        await client.post("/chat/completions", json=request(str(order[0] if races else sorted(order))))


def reordered(cause):
    count, races = World.rng.randint(3, 29), cause == "race"
    with dejarun.record("run.tape"):
        asyncio.run(racing(count, races))
    try:
        with dejarun.replay("run.tape", reorder=World.rng.randrange(1000)):
            asyncio.run(racing(count, races))
    except dejarun.Divergence as divergence:
        return races and "now ends before" in str(divergence)
    return not races


def main():
    seeds = int(sys.argv[1]) if sys.argv[1:] else 20
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), World) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(PLANTED_URL=f"http://127.0.0.1:{server.server_port}", no_proxy="127.0.0.1")
        os.chdir(folder)
        causes = dict.fromkeys(["bad decision", "misleading tool result", "none"], blamed)
        for cause, finds in (causes | dict.fromkeys(["race", "no race"], reordered)).items():
            right = 0
            for seed in range(seeds):
                World.rng.seed(f"{cause} {seed}")
                right += finds(cause)
                os.unlink("run.tape")
            print(f"{cause:24} right in {right} of {seeds}", flush=True)


if __name__ == "__main__":
    main()
