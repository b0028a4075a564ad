"""Finds the step that brought a passage into a prompt."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._analysis.request_step import RequestStep
from dejarun._experiments.causes.prompt import ASSISTANT, DEFINITION, SYSTEM, TOOL, Passage, Prompt
from dejarun._providers.parts import arguments, string
from dejarun._values import Data

_RUN = 3  # words in a row, by which a text is known again after the code has framed or cut it
_MOST = 0.7  # the share of those that a result must hold
_TELLING = 12  # characters: a shorter text may be in any step's result by chance


class Origin(NamedTuple):
    """A step's number, and in words how the text came from it."""

    step: int
    source: str


def origin(tape: Tape, step: ModelStep, prompt: Prompt, passage: Passage) -> Origin:
    """The step whose result held the text. What the program itself wrote has the first step that sent it."""
    message, text, earlier = passage.message, _words(passage.text), tape.steps[: (step.n or 1) - 1]
    later = prompt.messages[prompt.messages.index(message) + 1 :]
    repeats = sum(
        text in _words([prompt.passages[each].text for each in other.passages])
        for other in later
        if other.role == message.role and message.name in ("", other.name) and message.call_id in ("", other.call_id)
    )
    found: list[Step] = []
    if message.role == TOOL:
        tools = [each for each in earlier if isinstance(each, ToolStep)]
        named: list[Step] = [each for each in tools if message.call_id and each.call_id == message.call_id]
        named = named or [each for each in tools if each.name == message.name]
        found = _holding(named or [each for each in tools if each.asked_by] or [*tools], text) or named
    elif message.role == ASSISTANT:
        found = _holding([each for each in earlier if isinstance(each, ModelStep)], text)
    if found:
        return _from(found[max(len(found) - 1 - repeats, 0)])
    senders = (each for each in earlier if isinstance(each, ModelStep) and each.name != "embeddings")
    first = next((each for each in senders if _was_sent(each, passage)), step)
    # A user who repeats the model's words has brought them in anew. Another agent's reply counts.
    own = {string(each.get("content")) for each in step.messages if each.get("role") == ASSISTANT}
    before = [
        each for each in tape.steps[: (first.n or 1) - 1] if not (isinstance(each, ModelStep) and each.text in own)
    ]
    found = _holding(before, text) if len(text) > _TELLING else []
    if found := [each for each in found if each.inside == step.inside] or found:
        return _from(found[-1])
    kinds = {SYSTEM: "the system prompt", DEFINITION: f"the definition of {message.name or 'a tool'}"}
    kinds |= {ASSISTANT: "an earlier reply", TOOL: "a tool's result"}
    return Origin(first.n or 0, f"{kinds.get(message.role, 'a user message')}, first sent there")


def _from(step: Step) -> Origin:
    if isinstance(step, ModelStep):
        return Origin(step.n or 0, "the model's reply")
    if isinstance(step, RequestStep):
        return Origin(step.n or 0, "the request")
    return Origin(step.n or 0, f"the result of {step.kind} {step.name}")


def _was_sent(step: ModelStep, passage: Passage) -> bool:
    if passage.text.startswith("[") and not passage.field and any(each.get("attachments") for each in step.messages):
        return True
    return _words(passage.text) in _words(step.tools if passage.message.role == DEFINITION else step.messages)


def _holding(steps: list[Step], text: str) -> list[Step]:
    """The steps whose results hold the text, or else those that hold the most of it."""
    words = text.split()
    runs = [f" {' '.join(words[at : at + _RUN])} " for at in range(len(words) - _RUN + 1)]
    shares = []
    for step in steps:
        given = _words(_result(step))
        shares.append(2 if text in given else sum(run in given for run in runs) / max(len(runs), 1))
    best = max([_MOST, *shares])
    return [step for step, share in zip(steps, shares, strict=True) if share == best]


def _result(step: Step) -> Data:
    if isinstance(step, ModelStep):
        return [step.text, step.reasoning, [call["arguments"] for call in step.tool_calls]]
    return step.request if isinstance(step, RequestStep) else [step.response, step.error]


def _words(value: Data) -> str:
    """A value's words, between spaces, which are the same however it is quoted, nested or laid out."""
    words = re.findall(r"[^\W_]+", " ".join(_texts(value)).casefold())
    return f" {' '.join(words)} "


def _texts(value: Data) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str) and value.lstrip().startswith(("{", "[")):
            value = arguments(value)
        if isinstance(value, dict | list | tuple):
            waiting += reversed(value.items() if isinstance(value, dict) else value)
        else:
            yield "null" if value is None else str(value).replace("\\n", " ")
