"""Gemini's generateContent, also as Vertex serves it."""

import re
from typing import Any

from dejarun._providers import parts
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, listed, mapping, objects, string

# Clients built on protobuf ask for enums as numbers.
_FINISH_REASONS = (
    None, "STOP", "MAX_TOKENS", "SAFETY", "RECITATION", "OTHER", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII",
    "MALFORMED_FUNCTION_CALL",
)  # fmt: skip
_PATH_STEP = re.compile(r"\.([^.\[]+)|\[(\d{1,6})\]|\[['\"](.*?)['\"]\]")


def _camel(data: Any) -> Json:
    """The API takes each field under two spellings."""
    return {parts.camel(key): value for key, value in mapping(data).items()}


def prompt(body: Json) -> Prompt:
    body = _camel(body)
    messages = _turn(body["systemInstruction"]).messages("system") if body.get("systemInstruction") else []
    instructions = len(messages)
    for item in listed(body.get("contents")):
        messages += _turn(item).messages(string(mapping(item).get("role")))
    tools = []
    for group in map(_camel, objects(body.get("tools"))):
        for spec in map(_camel, objects(group.pop("functionDeclarations", None))):
            schema = spec.get("parameters") or spec.get("parametersJsonSchema")
            tools.append(parts.tool(spec.get("name"), spec.get("description"), schema))
        tools += (parts.tool(name, None, None) for name in group)
    params = parts.without(body, "model", "systemInstruction", "contents", "tools", "generationConfig")
    return Prompt(None, _camel(body.get("generationConfig")) | params, messages, tools, None, instructions)


def _turn(content: Any, into: Turn | None = None) -> Turn:
    turn = into or Turn()
    for item in listed(content.get("parts") if isinstance(content, dict) else content):
        part = _camel(item) if isinstance(item, dict) else {"text": as_text(item)}
        if part.get("functionCall") is not None:
            _add_call(turn.calls, _camel(part["functionCall"]))
        elif result := mapping(part.get("functionResponse")):
            read = parts.content(as_text(result.get("response")))
            read.attachments = objects(result.get("parts"))
            turn.result(result.get("id"), result.get("name"), read)
        elif part.get("text") is not None:
            (turn.reasoning if part.get("thought") else turn.text).append(string(part["text"]))
        elif rest := parts.without(part, "thought", "thoughtSignature"):
            turn.attachments.append(rest)
    return turn


def _add_call(calls: list[Json], spec: Json) -> None:
    """Vertex can stream a call's arguments, as values at JSON paths in parts that have no name."""
    if spec.get("name"):
        calls.append(parts.call(spec.get("id"), spec["name"], spec.get("args")))
    for piece in map(_camel, objects(spec.get("partialArgs"))):
        keys = [int(index) if index else key or quoted for key, index, quoted in _PATH_STEP.findall(piece["jsonPath"])]
        value = next((piece[key] for key in ("stringValue", "numberValue", "boolValue") if key in piece), None)
        calls[-1]["arguments"] = _put(calls[-1]["arguments"], keys, value)


def _put(target: Any, keys: list[Any], value: Any) -> Any:
    if not keys:
        return target + string(value) if isinstance(target, str) else value
    if isinstance(keys[0], str):
        return mapping(target) | {keys[0]: _put(mapping(target).get(keys[0]), keys[1:], value)}
    items, at = listed(target), keys[0]
    return [*items[:at], _put(items[at] if at < len(items) else None, keys[1:], value), *items[at + 1 :]]


def recognises(event: Json) -> bool:
    if any("content" in item or "finishReason" in item for item in objects(event.get("candidates"))):
        return True
    return "promptFeedback" in event or ("usageMetadata" in event and not {"embedding", "embeddings"} & event.keys())


def reply(events: list[Json]) -> Reply:
    found, turn = Reply(), Turn()
    used: Json = {}
    for event in map(_camel, events):
        found.id = string(event.get("responseId")) or found.id
        found.model = string(event.get("modelVersion")) or found.model
        used |= _camel(event.get("usageMetadata"))
        firsts = (item for item in objects(event.get("candidates")) if not parts.count(item.get("index")))
        candidate = _camel(next(firsts, None))
        _turn(candidate.get("content"), into=turn)
        reason = candidate.get("finishReason") or _camel(event.get("promptFeedback")).get("blockReason")
        if isinstance(reason, int) and candidate and 0 < reason < len(_FINISH_REASONS):
            reason = _FINISH_REASONS[reason]
        found.finish_reason = as_text(reason or None) or found.finish_reason
    found.usage = parts.usage(
        parts.total(used.get("promptTokenCount"), used.get("toolUsePromptTokenCount")),
        parts.total(used.get("candidatesTokenCount"), used.get("thoughtsTokenCount")),
        cache_read_tokens=used.get("cachedContentTokenCount"),
        reasoning_tokens=used.get("thoughtsTokenCount"),
        input_audio_tokens=_of_audio(used.get("promptTokensDetails")),
        output_audio_tokens=_of_audio(used.get("candidatesTokensDetails")),
    )
    if found.finish_reason and "promptTokenCount" in used:  # it leaves out a count of 0
        found.usage["output_tokens"] = found.usage["output_tokens"] or 0
    return turn.into(found)


def _of_audio(details: Any) -> int | None:
    return parts.total(*(each.get("tokenCount") for each in objects(details) if each.get("modality") == "AUDIO"))
