"""Embeddings from any provider. Each input is a user message, and the vectors stay in the step's `response`."""

from typing import Any

from dejarun._providers import parts
from dejarun._providers.formats import openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, as_text, mapping, objects, string

_INPUTS = ("input", "prompt", "inputText", "texts", "content", "requests", "instances")


def prompt(body: Json) -> Prompt:
    messages = [parts.message("user", _text(item)) for key in _INPUTS for item in openai_chat.texts(body.get(key))]
    return Prompt(None, parts.without(body, "model", *_INPUTS), messages)


def _text(item: Any) -> str:
    content = mapping(item).get("content", item)
    pieces = objects(mapping(content).get("parts"))
    return "\n".join(as_text(piece.get("text", piece)) for piece in pieces) if pieces else as_text(content)


def recognises(event: Json) -> bool:
    holders = (event, *objects(event.get("data"))[:1], *objects(event.get("predictions"))[:1])
    return any("embedding" in holder or "embeddings" in holder for holder in holders)


def reply(events: list[Json]) -> Reply:
    event = events[0]
    used = mapping(event.get("usage"))
    statistics = (mapping(mapping(p.get("embeddings")).get("statistics")) for p in objects(event.get("predictions")))
    tokens = parts.total(
        used.get("prompt_tokens", used.get("total_tokens")),
        event.get("prompt_eval_count"),
        event.get("inputTextTokenCount"),
        mapping(event.get("usageMetadata")).get("promptTokenCount"),
        *(item.get("token_count") for item in statistics),
    )
    return Reply(model=string(event.get("model")) or None, usage=parts.usage(tokens, 0))
