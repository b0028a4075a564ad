"""Tapes of made-up conversations, which are quicker to make than recordings."""

import json

import dejarun
from dejarun import _cli


def import_chat(path, turns, result="done"):
    """Each turn is a reply, or a call such as `refund()` or `refund(5)`, which gets `result`."""
    chat = [{"role": "user", "content": "Hello"}]
    for n, turn in enumerate(turns):
        if turn.endswith(")"):
            name, _, value = turn[:-1].partition("(")
            call = {"id": f"c{n}", "function": {"name": name, "arguments": json.dumps({"id": value} if value else {})}}
            chat += [{"role": "assistant", "tool_calls": [call]}]
            chat += [{"role": "tool", "tool_call_id": call["id"], "content": result}]
        else:
            chat += [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": turn}]
    (source := path.with_suffix(".json")).write_text(json.dumps(chat))
    assert _cli.main(["import", str(source), "-o", str(path)]) == 0
    source.unlink()
    return dejarun.open(path)
