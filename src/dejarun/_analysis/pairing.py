"""Finds the recorded tool step for each call that a model asked for."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from dejarun._analysis.model_steps import ModelStep
from dejarun._analysis.steps import Step
from dejarun._analysis.tool_steps import ToolStep
from dejarun._providers.parts import Json, arguments, mapping, string
from dejarun._values import Data

_REACH = 512  # how many unanswered calls back a tool step's own is looked for


class Asked(NamedTuple):
    """The call at this place in a model step's `tool_calls`."""

    step: ModelStep
    place: int


def pair(steps: list[Step]) -> set[Asked]:
    """Tell each recorded tool step which call it answers, and give the calls that were answered."""
    paired: set[Asked] = set()
    # The surest test goes first over the whole tape, so that a looser one cannot take another step's call.
    for fits in (_by_id, _exactly, _tolerantly, _by_values, _by_name):
        _pass(steps, paired, fits)
    return paired


def nest_mcp_requests(steps: list[Step]) -> None:
    """Put each MCP `tools/call` request inside the tool step that it serves. The session's own task sends it."""
    waiting: list[ToolStep] = []
    for step in steps:
        if isinstance(step, ToolStep) and not step.hosted:
            waiting = [*waiting[-_REACH:], step]
        elif waiting and step.kind == "http" and step.n and b"tools/call" in step._posted():
            message = mapping(step.request.get("body"))
            params = mapping(message.get("params")) if message.get("method") == "tools/call" else {}
            call = {"name": string(params.get("name")), "arguments": params.get("arguments") or {}}
            beside = (tool for tool in waiting if tool.inside == step.inside and _may_be_running(tool, step))
            served = [tool for tool in beside if _tolerantly(tool, tool.arguments, call)]
            if served:
                tool = max(served, key=lambda candidate: candidate.asked_by or 0)
                waiting.remove(tool)
                step.inside, tool.ran = tool.n, True


def _may_be_running(tool: ToolStep, step: Step) -> bool:
    return tool.derived or tool._last is None or tool._last.time > step._begin.time


def _pass(steps: list[Step], paired: set[Asked], fits: Callable[[ToolStep, Data, Json], bool]) -> None:
    waiting: list[Asked] = []
    for step in steps:
        if isinstance(step, ModelStep):
            # Reversed, so that a search from the end meets the latest reply first, and its calls in order.
            calls = (Asked(step, place) for place in reversed(range(len(step.tool_calls))))
            waiting = [*waiting[-_REACH:], *(asked for asked in calls if asked not in paired)]
        elif isinstance(step, ToolStep) and step._asker is None and waiting:
            given = step.arguments
            found = [asked for asked in reversed(waiting) if fits(step, given, asked.step.tool_calls[asked.place])]
            if found:
                asked = found[0]
                waiting.remove(asked)
                paired.add(asked)
                call = asked.step.tool_calls[asked.place]
                step._asker, step.call_id = asked.step, call["id"] or step.call_id
                step._renamed = _renamed(given, call["arguments"])


def _by_id(step: ToolStep, given: Data, call: Json) -> bool:
    return step.call_id is not None and step.call_id == call["id"] and _same_tool(step.name, call["name"])


def _exactly(step: ToolStep, given: Data, call: Json) -> bool:
    return bool(step.name == call["name"] and given == call["arguments"])


def _tolerantly(step: ToolStep, given: Data, call: Json) -> bool:
    if not _same_tool(step.name, call["name"]):
        return False
    # A function may take all the arguments as one object.
    wrapped = [value for value in given.values() if isinstance(value, dict | str)] if isinstance(given, dict) else []
    return any(_covers(value, call["arguments"]) for value in (given, *wrapped))


def _by_values(step: ToolStep, given: Data, call: Json) -> bool:
    return step.name == call["name"] and _renamed(given, call["arguments"]) is not None


def _renamed(given: Data, asked: Data) -> Json | None:
    """What a function got, by the model's names, if it got all of the model's values and names some otherwise."""
    if not isinstance(given, dict) or not isinstance(asked, dict) or asked.keys() <= given.keys():
        return None
    others = [value for name, value in given.items() if name not in asked]
    found = {}
    for name, value in asked.items():
        if name in given:
            found[name] = given[name]
        elif same := [other for other in others if _covers(other, value)]:
            found[name] = same[0]
        elif value is not None:
            return None
    return found


def _by_name(step: ToolStep, given: Data, call: Json) -> bool:
    return bool(step.name == call["name"])


def _same_tool(recorded: str, asked: str) -> bool:
    """Clients put the server's name before an MCP tool's, and replace characters that providers refuse."""
    short, long = sorted((re.sub(r"[\W_]+", "_", name).lower() for name in (recorded, asked)), key=len)
    return long == short or long.endswith(f"_{short}")


def _covers(given: Data, asked: Data) -> bool:
    """Whether a function that got `given` was called with `asked`, give or take defaults and coercion."""
    if isinstance(asked, dict | list) != isinstance(given, dict | list):
        given, asked = arguments(given), arguments(asked)
    if isinstance(asked, dict) and isinstance(given, dict):
        return all(value is None or (key in given and _covers(given[key], value)) for key, value in asked.items())
    if isinstance(asked, list) and isinstance(given, list):
        return len(asked) == len(given) and all(map(_covers, given, asked))
    return bool(given == asked or _scalar(given) == _scalar(asked))


def _scalar(value: Data) -> float | str:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return (value if isinstance(value, str) else json.dumps(value)).strip().lower()
