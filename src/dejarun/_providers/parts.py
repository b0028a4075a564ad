"""What every provider's format is read into, and the helpers that the readers share.

Providers send null, or leave a field out, where their own reference promises a value. So readers take each value
through `mapping`, `objects` or `string`.
"""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# Gemini refuses a call in the history that bears no signature, unless it bears this documented stand-in.
UNSIGNED = "skip_thought_signature_validator"
MADE_UP = "dejarun"  # is in each id that no provider issued, so that later requests can be kept from naming one
# The header of a translated reply that says, in JSON, who really answered and what they billed.
ANSWERED_BY = "dejarun-answered-by"


class Unreadable(Exception):
    """A model endpoint's request or reply is in no layout that we know."""


@dataclass
class Prompt:
    """What was asked.

    Attributes:
        continues: The id of a reply or a conversation, whose turns the provider puts before `messages`.
        instructions: How many of the first messages come from a field of their own, and are no part of the history.
        inherits: The provider also keeps the instructions and tools of the turn that began the conversation.
    """

    requested_model: str | None = None
    params: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    continues: str | None = None
    instructions: int = 0
    inherits: bool = False


@dataclass
class Reply:
    """What came back. Of several choices, this is the first.

    Attributes:
        other_blocks: What is neither text nor a call for the client, such as the tools that the provider ran.
    """

    id: str | None = None
    conversation: str | None = None
    model: str | None = None
    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    usage: Json = field(default_factory=lambda: usage(None, None))
    finish_reason: str | None = None
    error: Json | None = None
    other_blocks: list[Json] = field(default_factory=list, compare=False)


@dataclass
class Reading(Prompt, Reply):
    """One model call."""

    provider: str = ""


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def first(record: Any, *names: str) -> Any:
    """The first of these fields that is there and not null."""
    return next((value for name in names if (value := mapping(record).get(name)) is not None), None)


def listed(value: Any) -> list[Any]:
    """Several formats take one item in place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def objects(value: Any) -> list[Json]:
    return [item for item in listed(value) if isinstance(item, dict)]


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without(data: Json, *keys: str) -> Json:
    return {key: value for key, value in data.items() if key not in keys}


def snake(name: str) -> str:
    return re.sub(r"[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def camel(name: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), name) if "_" in name else name


def _number(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


DECODER = json.JSONDecoder(parse_constant=str, parse_float=_number, strict=False)


def arguments(value: Any) -> Any:
    """A call's arguments, parsed. What the model wrote stays text if it is not JSON."""
    for _ in range(2):  # some models encode them twice
        if not isinstance(value, str) or not value.strip():
            break
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError):
            return value
    return {} if value is None or (isinstance(value, str) and not value.strip()) else value


def as_object(given: Any) -> Json:
    """A call's arguments, for the formats in which they cannot be text."""
    return given if isinstance(given, dict) else {"INVALID_JSON": as_text(given)}


def call(call_id: Any, name: Any, given: Any) -> Json:
    return {"id": as_text(call_id) or None, "name": string(name), "arguments": arguments(given)}


def tool(name: Any, description: Any, parameters: Any) -> Json:
    return {"name": string(name), "description": string(description), "parameters": mapping(parameters)}


def message(role: str, content: str, **rest: Any) -> Json:
    role = {"developer": "system", "model": "assistant", "function": "tool"}.get(role, role or "user")
    return {"role": role, "content": content} | {key: value for key, value in rest.items() if value}


def count(value: Any) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 63 else None


def total(*values: Any) -> int | None:
    known = [number for value in values if (number := count(value)) is not None]
    return sum(known) if known else None


def usage(input_tokens: Any, output_tokens: Any, **more: Any) -> Json:
    """Input includes cached tokens and output includes reasoning. None means that the provider did not say."""
    known = {key: number for key, value in more.items() if (number := count(value))}
    return {"input_tokens": count(input_tokens), "output_tokens": count(output_tokens)} | known


def with_the_rest(input_tokens: Any, output_tokens: Any, total_tokens: Any) -> int | None:
    """The output, where some providers count their reasoning only in the total."""
    asked, said, whole = count(input_tokens), count(output_tokens), count(total_tokens)
    return said if asked is None or whole is None or whole < asked else max(said or 0, whole - asked)


def failure(error: Any) -> Json:
    """A provider's error object as `{type, message}`."""
    fields = mapping(error)
    kind = next((fields[key] for key in ("type", "status", "code") if fields.get(key) not in (None, "error")), "error")
    return {"type": str(kind), "message": as_text(fields.get("message") or fields.get("Message") or error)}


class Turn:
    """Gathers the blocks of one wire message, which may hold text, calls and the results of earlier calls."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Json] = []
        self.attachments: list[Json] = []
        self.results: list[Json] = []

    def result(self, call_id: Any, name: Any, content: "Turn", is_error: Any = False) -> None:
        self.results.append(
            message(
                "tool", "\n".join(content.text), tool_call_id=as_text(call_id), name=name,
                attachments=content.attachments, is_error=bool(is_error),
            )
        )  # fmt: skip

    def messages(self, role: str, **rest: Any) -> list[Json]:
        """One message for each result, then one for the rest."""
        glue = "" if role in ("assistant", "model") else "\n"
        own = message(
            role, glue.join(self.text), reasoning="".join(self.reasoning), tool_calls=self.calls,
            attachments=self.attachments, **rest,
        )  # fmt: skip
        if self.results and not (own["content"] or self.calls or self.attachments):
            return self.results
        return [own, *self.results] if self.calls else [*self.results, own]

    def spoken(self) -> list[Json]:
        """As the model's own message, if it holds anything."""
        return self.messages("assistant") if self.text or self.reasoning or self.calls or self.attachments else []

    def into(self, reply: Reply) -> Reply:
        reply.text, reply.reasoning, reply.tool_calls = "".join(self.text), "".join(self.reasoning), self.calls
        reply.other_blocks = self.attachments + self.results
        return reply


def content(blocks: Any, into: Turn | None = None) -> Turn:
    """Add text, or typed blocks, to a turn or to a new one. Blocks without text are attachments."""
    turn = into or Turn()
    for block in listed(blocks):
        if not isinstance(block, dict) or not ("type" in block or "text" in block):
            turn.text.append(as_text(block))
        elif "text" in block or "refusal" in block:
            turn.text.append(string(block.get("text") or block.get("refusal")))
        else:
            turn.attachments.append(block)
    return turn
