"""Finds what a provider gives with its tool calls and wants back: signatures, signed reasoning and its own ids."""

from dejarun._providers.parts import Json, mapping, objects, string
from dejarun._providers.translation.neutral import Signed

_OF_A_CHAT_TURN = ("reasoning_content", "reasoning_details", "thinking")


def of_reply(format: str, reply: Json, calls: list[Json]) -> list[Signed]:
    """One for each of `calls`, which were read from that reply."""
    reasoning, fields = _found(format, reply)
    fields += [{}] * (len(calls) - len(fields))
    return [Signed(call["id"], fields[at], [] if at else reasoning) for at, call in enumerate(calls)]


def _only(item: Json, *keys: str) -> Json:
    return {key: item[key] for key in keys if item.get(key)}


def _first(items: object, key: str) -> Json:
    return mapping(next(iter(objects(items)), {}).get(key))


def _found(format: str, reply: Json) -> tuple[list[Json], list[Json]]:
    """The turn's reasoning, and each call's further fields."""
    if format == "anthropic":
        return [block for block in objects(reply.get("content")) if string(block.get("type")).endswith("thinking")], []
    if format == "converse":
        blocks = objects(mapping(mapping(reply.get("output")).get("message")).get("content"))
        return [block for block in blocks if "reasoningContent" in block], []
    if format == "gemini":
        parts = objects(_first(reply.get("candidates"), "content").get("parts"))
        return [], [_only(part, "thoughtSignature") for part in parts if part.get("functionCall")]
    if format == "responses":
        items = objects(reply.get("output"))
        thoughts = [item for item in items if item.get("type") == "reasoning" and item.get("encrypted_content")]
        calls = [item for item in items if item.get("type") == "function_call"]
        if not thoughts or len(thoughts) + len(calls) < len(items):  # reasoning must come with the item that follows it
            return [], []
        kept = [
            _only(item, "type", "id", "encrypted_content") | {"summary": item.get("summary") or []} for item in thoughts
        ]
        return kept, [_only(item, "id") for item in calls]
    message = _first(reply.get("choices"), "message") or mapping(reply.get("message"))
    return [_only(message, *_OF_A_CHAT_TURN)], [_only(c, "extra_content") for c in objects(message.get("tool_calls"))]
