"""Finds the tool calls that changed the world."""

import re
from collections.abc import Collection
from typing import NamedTuple

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._analysis.tool_steps import HostedToolStep
from dejarun._analysis.writing import is_write, only_reads

_REFUSAL = re.compile(r"\s*error\b", re.IGNORECASE)


class Writes(NamedTuple):
    """What a run wrote.

    Attributes:
        seen: The calls whose steps show a write.
        assumed: The calls that are taken to have written, from their names.
        hidden: The tools whose steps the tape cannot show.
        loose: The steps that wrote outside any tool call.
    """

    seen: list[ToolStep]
    assumed: list[ToolStep]
    hidden: set[str]
    loose: list[Step]


def writes(tape: Tape, unseen: Collection[str] = ()) -> Writes:
    """The tools in `unseen` are judged as if the tape could not show their steps."""
    imported = "imported" in tape.header
    calls = [step for step in tape.steps if isinstance(step, ToolStep)]
    hidden = {call for call in calls if imported or call.name in unseen or _is_remote(call)}
    seen: set[ToolStep] = set()
    loose = []
    # By enclosing step and lane, with None for any lane: the derived calls since the model last spoke.
    batches: dict[tuple[int | None, int | None], list[ToolStep]] = {}
    for step in tape.steps:
        if isinstance(step, ModelStep):
            if step.name != "embeddings":
                batches[step.inside, step.lane] = batches[step.inside, None] = []
        elif isinstance(step, ToolStep):
            if step.derived and not step.hosted:
                batches.setdefault((step.inside, step.lane), []).append(step)
        elif (wrote := is_write(step)) or step.kind == "call":
            owners = batches.get((step.inside, step.lane), batches.get((step.inside, None))) or _enclosing(tape, step)
            # The tape does not say which call of a batch made the step.
            owners = [owner for owner in owners if not only_reads(owner.name)] or owners
            if not wrote:
                hidden.update(owners)
            elif owners:
                seen.update(owner for owner in owners if not _is_remote(owner) and not is_rpc(step))
                hidden.update(owners)
            elif not is_rpc(step):
                loose.append(step)
    hidden -= seen
    assumed = [call for call in calls if call in hidden and not only_reads(call.name) and not _failed(call)]
    return Writes([call for call in calls if call in seen], assumed, {call.name for call in hidden}, loose)


def _enclosing(tape: Tape, step: Step) -> list[ToolStep]:
    while step.inside:
        step = tape.steps[step.inside - 1]
        if isinstance(step, ToolStep):
            return [step]
    return []


def _failed(call: ToolStep) -> bool:
    result = call.result
    if isinstance(result, dict) and (result.get("isError") or result.get("is_error")):
        return True
    return bool(call.error or (isinstance(result, str) and _REFUSAL.match(result)))


def _is_remote(call: ToolStep) -> bool:
    """The provider or an MCP server ran it, out of sight. Of the latter, only the form of its result tells."""
    if isinstance(call, HostedToolStep):
        return not call.only_reads
    result = None if call.derived else call.result
    return isinstance(result, dict) and "content" in result and ("isError" in result or "is_error" in result)


def is_rpc(step: Step) -> bool:
    """MCP posts every message, whether it reads or writes."""
    content = step.request.get("body") if step.kind == "http" else None
    return isinstance(content, dict) and "jsonrpc" in content
