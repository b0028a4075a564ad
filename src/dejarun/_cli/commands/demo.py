"""`dejarun demo`: an agent fails by chance, and the failure is replayed, forked, compared and blamed."""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from dejarun._errors import DejarunError

_AGENT = """\
import json, os, urllib.request, uuid


def chat(messages):
    fields = {"lookup": "ticket", "refund": "amount"}
    tools = [{"function": {"name": name, "parameters": {"properties": {fields[name]: {}}}}} for name in fields]
    body = json.dumps({"model": "stand-in", "messages": messages, "tools": tools}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)["choices"][0]["message"]


def lookup(ticket):
    return "one kettle, $24.99"


def refund(amount):
    return f"{round(float(amount) * 100)} cents"


ticket = uuid.uuid4().hex[:6]
messages = [{"role": "user", "content": f"Ticket {ticket}: my kettle arrived broken."}]
while calls := (reply := chat(messages)).get("tool_calls"):
    messages.append(reply)
    for call in calls:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        print(f"{name}({arguments})")
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": globals()[name](**arguments)})
print(reply["content"])
"""
_MOST_RUNS = 4
_REPLAYS = 3


class _Model(HTTPServer):
    """Copies the currency sign into an amount on one of its first few tickets, chosen at random."""

    def __init__(self, slips: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._until_slip = random.randint(2, _MOST_RUNS) if slips else -1

    def answer(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        last = messages[-1]["content"]
        if last.endswith("cents"):
            return {"role": "assistant", "content": f"Sorry about the kettle. I refunded {last}."}
        if last.startswith("Ticket"):
            function = {"name": "lookup", "arguments": json.dumps({"ticket": last[7:13]})}
        else:
            self._until_slip -= 1
            function = {
                "name": "refund",
                "arguments": json.dumps({"amount": "24.99" if self._until_slip else "$24.99"}),
            }
        call = {"id": f"call_{random.getrandbits(32):08x}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}


class _Handler(BaseHTTPRequestHandler):
    server: _Model

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"index": 0, "message": self.server.answer(asked["messages"])}
        body = json.dumps({"object": "chat.completion", "model": "stand-in", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs no key and no network, and leaves its runs in a temporary folder."


def run(args: argparse.Namespace) -> int:
    print("A refund agent, and a stand-in for its model: a few lines of Python on loopback, not a real model.")
    print("Like a real one, it does not always answer the same way.")
    folder = tempfile.mkdtemp(prefix="dejarun-demo-")
    Path(folder, "agent.py").write_text(_AGENT)
    Path(folder, "pyproject.toml").touch()
    print("\n1. Record runs until one fails.")
    failure = _record_until_failure(folder)
    print("\n2. The model is now switched off. Replay the failure.")
    for _ in range(_REPLAYS):
        if (again := _dejarun(folder, "replay last", ["replay", "last"], {})) != failure:
            raise DejarunError(f"the replay differs from the recording: {again}")
    print(f"\nThe same ticket, the same amount and the same crash, {_REPLAYS} times out of {_REPLAYS}.")
    print("\n3. Change one thing: what if the model had left out the $? The fork ends with its diff.")
    fixed = json.dumps({"tool_calls": [{"name": "refund", "arguments": {"amount": "24.99"}}]})
    with _serving(slips=False) as env:
        fork = ["replay", "last", "--set", f"3={fixed}", "--allow", "model", "--allow", "tool:refund"]
        _dejarun(folder, shlex.join(fork), fork, env, everything=True)
        print("\n4. Which decision doomed the run? Go live from different steps, and count.")
        blame = ["blame", "last", "--allow", "tool:refund", "--trials", "4"]
        _dejarun(folder, shlex.join(blame), blame, env, everything=True)
    print("\nNow with your own agent:\n  dejarun record -- python agent.py\n  dejarun replay last")
    print(f"\nOr look at these runs in the viewer:\n  cd {shlex.quote(folder)} && dejarun view last")
    return 0


@contextmanager
def _serving(slips: bool) -> Iterator[dict[str, str]]:
    with _Model(slips) as model:
        threading.Thread(target=model.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield {"OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1"}
        finally:
            model.shutdown()


def _record_until_failure(folder: str) -> tuple[int, list[str]]:
    with _serving(slips=True) as env:
        for _ in range(_MOST_RUNS):
            ran = _dejarun(folder, "record -- python agent.py", ["record", "--", sys.executable, "agent.py"], env)
            if ran[0] == 1:
                return ran
    raise DejarunError("the demo's agent did not fail as it should")


def _dejarun(
    folder: str, title: str, words: list[str], env: dict[str, str], everything: bool = False
) -> tuple[int, list[str]]:
    """Run a command and show it. Returns its exit code and what the agent said, with a traceback's last line."""
    print(f"\n$ dejarun {title}", flush=True)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DEJARUN_")}
    done = subprocess.run(
        [sys.executable, "-m", "dejarun", *words],
        cwd=folder,
        env=inherited | env | {"no_proxy": "127.0.0.1", "PYTHON_COLORS": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):
        raise DejarunError(f"`dejarun {title}` exited with {done.returncode}:\n{done.stderr}")
    errors = done.stderr.splitlines()
    said = done.stdout.splitlines() + [line for line in errors if line.startswith("ValueError")]
    ours = [line.replace(f"{folder}{os.sep}", "") for line in errors if everything or line.startswith("dejarun:")]
    for line in ours + said if words[0] == "blame" else said + ours:
        print(f"  {line}".rstrip())
    return done.returncode, said
