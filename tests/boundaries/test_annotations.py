"""From Python 3.14 an annotation may name what does not exist. Before that, it takes an import from `__future__`."""

import sys

AGENT = """
import json, os, typing, urllib.request, dejarun
if typing.TYPE_CHECKING:
    from decimal import Decimal

MARK
def refund(cents: Decimal = 5) -> Decimal:
    return cents

tools = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Refund."}], "tools": tools}).encode()
with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
    print(refund(**json.loads(json.load(reply)["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])))
"""


def test_a_function_with_an_undefined_annotation_is_a_step(project, roundtrip):
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    for mark in ("", "@dejarun.tool", "@dejarun.boundary"):
        recorded, _ = roundtrip(future + AGENT.replace("MARK", mark))
        assert recorded.stdout == "5\n"
        assert [step for step in project.show()["steps"] if step["name"] == "refund" and not step.get("derived")], mark
