"""Reads the tools that the provider ran, from the blocks of a reply that are neither text nor a client's call."""

import re
from dataclasses import dataclass
from typing import Any

from dejarun._providers import parts
from dejarun._providers.parts import Json, first, mapping, string

_CALL = re.compile(r"(.+)_(?:tool_use|call)")
_RESULT = re.compile(r".+_(?:result|call_output)")
_GIVEN = ("arguments", "input", "args", "action")
_GOT = ("output", "outputs", "result", "results", "content", "response")
_ENVELOPE = ("type", "id", "call_id", "status", "error", "name", "container_id", "signature", *_GOT)


@dataclass
class HostedCall:
    """One call of a tool that the provider runs.

    Attributes:
        kind: The provider's word for such tools, such as `mcp` or `web_search`.
        ended: The reply says how it ended.
    """

    id: str | None
    name: str
    kind: str
    arguments: Any
    result: Any = None
    error: str | None = None
    ended: bool = False


def read(blocks: list[Json]) -> list[HostedCall]:
    """The calls in order, each with the result that it holds or that a later block does."""
    calls: list[HostedCall] = []
    for block in map(_typed, blocks):
        kind = string(block.get("type"))
        if named := _CALL.fullmatch(kind):
            calls.append(call := _call(block, named[1]))
            if block.get("status") in ("completed", "failed") or first(block, "error", *_GOT) is not None:
                _end(call, block)
        elif _RESULT.fullmatch(kind):
            answers = first(block, "tool_use_id", "call_id")
            waiting = (each for each in calls if (each.id == answers if answers else not each.ended))
            if answered := next(waiting, None):
                _end(answered, block)
    return calls


def _typed(block: Json) -> Json:
    """Gemini and Bedrock name a block's type by its key."""
    if code := mapping(block.get("executableCode")):
        return {"type": "code_execution_call", "arguments": parts.without(code, "id")}
    if ran := mapping(block.get("codeExecutionResult")):
        failed = ran.get("outcome") not in (None, "OUTCOME_OK", 1)
        return {"type": "code_execution_result", "output": ran.get("output"), "is_error": failed}
    if use := mapping(block.get("toolUse")):
        return use | {"type": "server_tool_use", "id": use.get("toolUseId")}
    if block.get("role") == "tool":
        return block | {"type": "server_result", "call_id": block.get("tool_call_id")}
    return block


def _call(block: Json, kind: str) -> HostedCall:
    given = first(block, *_GIVEN)
    arguments = parts.without(block, *_ENVELOPE) if given is None else parts.arguments(given)
    name = string(block.get("name")) or kind
    return HostedCall(
        string(first(block, "call_id", "id")) or None, name, name if kind == "server" else kind, arguments
    )


def _end(call: HostedCall, block: Json) -> None:
    result = first(block, *_GOT)
    texts = [item.get("text") for item in parts.objects(result)] if isinstance(result, list) else []
    call.result = "\n".join(map(str, texts)) if texts and all(isinstance(text, str) for text in texts) else result
    call.ended = True
    inner = mapping(result)
    if block.get("error") or inner.get("error_code"):
        call.error = parts.as_text(block.get("error") or inner["error_code"])
    elif block.get("is_error") or block.get("status") == "failed" or inner.get("return_code"):
        call.error = parts.as_text(call.result) or "it failed"
