"""The model calls of a child that reports them on its standard output, as the Claude Agent SDK's does.

That stream is JSON Lines. It has each message, but neither the system prompt nor the schemas of the tools.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict

from dejarun._analysis.steps import Step
from dejarun._providers import parts
from dejarun._providers.formats import anthropic
from dejarun._providers.parts import Json, mapping, objects, string
from dejarun._tape.records import Answer, Begin


class _Call:
    """One call of the model. Its reply comes as a message for each block."""

    def __init__(self, began: int, history: list[Json]) -> None:
        self.began = self.ended = began
        self.history = history
        self.blocks: list[Json] = []
        self.message: Json = {}
        self.output_tokens: int | None = None


def reports_its_calls(begin: Begin) -> bool:
    """Whether a step is a process that was asked to print its model calls."""
    return begin.kind == "process" and "stream-json" in begin.request.get("argv", ())


def model_steps(process: Step) -> list[Step]:
    """A step for each model call that a process reported. They are still to be read as `ModelStep`s."""
    if not reports_its_calls(process._begin):
        return []
    calls: dict[str, _Call] = {}
    histories: dict[str, list[Json]] = {}  # the main conversation, and that of each subagent
    session: Json = {}
    latest = process._begin.time
    for time, event in sorted(_events(process), key=lambda timed: timed[0]):
        message, kind = mapping(event.get("message")), event.get("type")
        history = histories.setdefault(string(event.get("parent_tool_use_id")), [])
        if kind == "system" and event.get("subtype") == "init":
            session = event
        elif kind == "user":
            history += anthropic.prompt({"messages": [message]}).messages
            latest = time
        elif kind == "assistant" and message.get("model") != "<synthetic>":  # that is the child's own word
            if (call := calls.get(key := string(message.get("id")))) is None:
                call = calls[key] = _Call(latest, history[:])
                history.append({})
            call.blocks += objects(message.get("content"))
            call.message, call.ended = message | {"content": call.blocks}, time
            history[len(call.history) : len(call.history) + 1] = anthropic.prompt({"messages": [call.message]}).messages
        elif kind == "result" and calls:  # each message has only the count at its start, and this has the turn's
            next(reversed(calls.values())).output_tokens = parts.count(mapping(event.get("usage")).get("output_tokens"))
    return [_step(process, call, session) for call in calls.values()]


def _events(process: Step) -> Iterator[tuple[int, Json]]:
    """Each line that was sent or received, with the time at which it was complete."""
    received = [answer for answer in process._answers if answer.op.endswith("stdout")]
    for pieces in (process._sent, received):
        unfinished = b""
        for piece in pieces:
            if isinstance(piece.value, bytes):
                *lines, unfinished = (unfinished + piece.value).split(b"\n")
                for line in lines:
                    try:
                        yield piece.time, mapping(json.loads(line))
                    except ValueError:
                        continue


def _step(process: Step, call: _Call, session: Json) -> Step:
    reply = asdict(anthropic.reply([call.message]))
    reply["usage"]["output_tokens"] = call.output_tokens
    tools = [parts.tool(name, None, None) for name in parts.listed(session.get("tools"))]
    request = {
        "provider": "anthropic",
        "requested_model": session.get("model"),
        "messages": call.history,
        "tools": tools,
    }
    began = Begin(-1, process.lane, "model", "messages", request, process.site, call.began, True, process.id)
    step = Step(process._recording, began)
    step._take(Answer(-1, "result", reply, None, call.ended, None, True))
    step.id, step.in_child = None, True
    return step
