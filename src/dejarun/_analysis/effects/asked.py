"""Finds what a person said to the program, among all that was sent to a model in the user's role."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._analysis.request_step import RequestStep
from dejarun._providers.parts import Json, as_text, listed, mapping
from dejarun._values import Data

_ALL_ARE_READ = 200  # in a run with more model calls, only the prompts that follow an answer are read
_TELLING = 20  # characters: a text so long is not in a message by chance
# Frameworks put what they add between tags such as <system-reminder>, or after a word such as "Observation:".
_ADDED = re.compile(
    r"(?s)<((?!user[-_](?:query|message|input|request))[a-z]+[-_][\w-]+|returncode|output)\b[^<>]*>.*?</\1>"
)
# What Claude Code and Codex themselves say in the user's role.
_OF_THE_PROGRAM = re.compile(
    r"# AGENTS\.md instructions|\[Request interrupted by user|Caveat: The messages below were generated"
    r"|This session is being continued from a previous|Another language model started to solve this"
)
_A_REPORT = re.compile(
    r"(?i)\W*(observation|(tool|function|code|execution|console) ?(output|result|response)s?|system)\W?\s*[:\]]"
)


class Turn(NamedTuple):
    """A person's words, and the step at which they were first passed on."""

    n: int | None
    text: str


def asked(tape: Tape) -> list[Turn]:
    """Each turn once, in order. What a prompt holds from before the run, such as history or examples, is none."""
    typed = [text for text in dict.fromkeys(_typed(tape)) if text]
    candidates = list(_candidates(tape))
    vouched = [_typed_in(turn.text, typed) for turn in candidates]
    # A program that wraps what was typed in a template also writes the messages that hold nothing typed.
    is_bare = any(found == turn.text for found, turn in zip(vouched, candidates, strict=True))
    turns: list[Turn] = []
    for turn, found in zip(candidates, vouched, strict=True):
        if found == turn.text or (not found and (is_bare or not any(vouched)) and not _repeats(turn.text, turns)):
            turns.append(turn)
        elif found and all(found != earlier.text for earlier in turns):
            turns.append(Turn(turn.n, found))
    if not turns and tape.steps and isinstance(first := tape.steps[0], RequestStep):
        return [Turn(1, f"{first.name} {as_text(first.request.get('body', first.request))}")]
    return turns


def _typed(tape: Tape) -> Iterator[str]:
    """What reached the program from outside: its arguments, its input, and the request that it served."""
    for word in listed(tape.header.get("command"))[1:]:
        yield re.sub(r"^--[\w-]+=", "", str(word)).strip()
    for step in tape.steps:
        if isinstance(step, RequestStep):
            yield from _texts(step.request.get("body", step.request.get("arguments")))
        elif step.kind == "input":
            for text in _texts(step.response):
                yield from (text, *map(str.strip, text.splitlines()))


def _typed_in(message: str, typed: list[str]) -> str | None:
    found = (text for text in typed if text == message or (text.count(" ") >= 2 and text in message))
    return max(found, key=len, default=None)


def _candidates(tape: Tape) -> Iterator[Turn]:
    """The user's messages that come after the model last spoke, and that pass on nothing which the run itself made."""
    models = [step for step in tape.steps if isinstance(step, ModelStep) and step.name != "embeddings"]
    passed_over = set()
    if len(models) > _ALL_ARE_READ:
        passed_over = {step for before, step in pairwise(models) if before.tool_calls}
    made: list[Step] = []
    seen: dict[str, set[str]] = {}  # each text, and what the model had said before it
    for step in tape.steps:
        is_a_prompt = isinstance(step, ModelStep) and step.name != "embeddings" and step not in passed_over
        if is_a_prompt and isinstance(step, ModelStep) and not _is_in_a_tool(tape, step):
            last, messages = _since_the_model_spoke(step.messages)
            before = as_text(last.get("content"))
            for message in messages:
                text = _ADDED.sub("", as_text(message.get("content"))).strip()
                is_again = text in seen and (before in seen[text] or not before or bool(last.get("tool_calls")))
                seen.setdefault(text, set()).add(before)
                is_a_persons = text and not _A_REPORT.match(text) and not _OF_THE_PROGRAM.match(text)
                if is_a_persons and not is_again and not _passes_on(text, made[-12:]):
                    yield Turn(step.n, text)
        if step.kind in ("model", "tool", "process"):
            made.append(step)


def _since_the_model_spoke(messages: list[Json]) -> tuple[Json, list[Json]]:
    end = len(messages) - (bool(messages) and messages[-1].get("role") == "assistant")  # that one starts the reply
    last = next((at for at in reversed(range(end)) if messages[at].get("role") == "assistant"), -1)
    return messages[last] if last >= 0 else {}, [each for each in messages[last + 1 :] if each.get("role") == "user"]


def _is_in_a_tool(tape: Tape, step: Step) -> bool:
    while step.inside:
        if isinstance(step := tape.steps[step.inside - 1], ToolStep):
            return True
    return False


def _passes_on(text: str, earlier: list[Step]) -> bool:
    """Whether a message holds a whole reply, result or output of the run, or is a task that a model wrote."""
    for step in earlier:
        if isinstance(step, ModelStep):
            if text in _texts([call["arguments"] for call in step.tool_calls]) and len(text) >= _TELLING:
                return True
            outputs = [step.text]
        elif isinstance(step, ToolStep):
            outputs = [as_text(step.result), str(step.result)]
        else:
            outputs = [as_text(mapping(step.response).get("stdout"))]
        if any(len(output.strip()) >= _TELLING and output.strip() in text for output in outputs):
            return True
    return False


def _repeats(text: str, turns: list[Turn]) -> bool:
    """Whether a message is built around an earlier turn, as the prompt for a title or a summary is."""
    return any(turn.text.count(" ") >= 3 and turn.text != text and turn.text in text for turn in turns)


def _texts(value: Data) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
