"""A small agent whose tapes are updated, and a world that counts what it is asked."""

import time

from support import plain_model

DESK = """
import json, sys
from net import chat, post

PROMPT = "Be careful."

def check_stock(order):
    return {"left": 3}

def refund(order):
    return post("/refund", {"order": order})

def handle(order):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": order}]
    while (reply := chat(messages, "check_stock", "refund")).get("tool_calls"):
        function = reply["tool_calls"][0]["function"]
        result = globals()[function["name"]](**json.loads(function["arguments"]))
        messages += [reply, {"role": "tool", "tool_call_id": "c0", "content": json.dumps(result)}]
    post("/audit", {"order": order})
    return f"{result['receipt']}: {reply['content']}"

if __name__ == "__main__":
    print(handle(sys.argv[1]))
"""


class Desk:
    """The model checks the stock, unless its prompt says `hasty`, and refunds. It never signs off twice alike."""

    def __init__(self, project, world):
        self.project, self.writes, self.latency = project, [], 0.0
        self.asked = plain_model.serve(project, world, self._model)
        world.route("/refund", self._write)
        world.route("/audit", self._write)
        project.write("desk.py", DESK)

    def _write(self, request):
        self.writes.append(request.path)
        return {"error": "declined"} if request.json()["order"] == "declined" else {"receipt": "R1"}

    def _model(self, body):
        time.sleep(self.latency)
        prompt, order = (message["content"] for message in body["messages"][:2])
        names = ["check_stock", "refund"]["hasty" in prompt :][len(body["messages"]) // 2 - 1 :]
        words = f"That is all done for you, as reply number {time.monotonic_ns()} of mine."
        reply = plain_model.completion(**{names[0]: {"order": order}}) if names else plain_model.completion(words)
        return reply | {"usage": {"prompt_tokens": 90, "completion_tokens": 10}}

    def edit(self, old, new):
        plain_model.edit(self.project, "desk.py", old, new)

    def counts(self):
        """The model calls and the writes since it was last asked."""
        counts = len(self.asked), len(self.writes)
        self.asked.clear(), self.writes.clear()
        return counts
