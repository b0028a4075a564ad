"""Fits a live request to a history with a reply that the provider never gave, such as one that `--set` wrote."""

from urllib.parse import urlsplit

from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import MADE_UP, UNSIGNED, Json, first, mapping, objects, string
from dejarun._providers.rewrite import json_body, with_body


class UnknownReply(Exception):
    """The request continues such a reply by its id, and the turns cannot be written out in its place."""


def fitted(request: Json) -> tuple[Json | None, list[str]]:
    """The request as its provider takes it, or None if that is no other, and what it has lost.

    Raises:
        UnknownReply: See there.
    """
    format, body, losses = format_of(urlsplit(request["url"]).path), json_body(request) or {}, []
    if _is_made_up(body.get("previousResponseId"), mapping(body.get("thread")).get("previous_message_id")):
        raise UnknownReply
    made_up = [item for item in objects(body.get("input")) if _is_made_up(item.get("id"))]
    for item in made_up:
        if format == "interactions" and item.get("type") == "function_call":
            item.setdefault("signature", UNSIGNED)
        elif item.get("type") in ("message", "function_call", "custom_tool_call"):
            del item["id"]  # OpenAI would look for the stored item
    # Claude wants a turn's calls to follow its signed thinking, unless it decides for itself when to think.
    holder = mapping(body.get("additionalModelRequestFields")) or body
    key = "reasoning_config" if "reasoning_config" in holder else "thinking"
    if mapping(holder.get(key)).get("type") == "enabled" and _began_the_turn(objects(body.get("messages"))):
        del holder[key]
        holder.pop("context_management", None)  # its rule for clearing thinking needs thinking
        losses.append("after a reply that was set, the model does not think for the rest of that turn")
    return with_body(request, body) if made_up or losses else None, losses


def _is_made_up(*ids: object) -> bool:
    return any(MADE_UP in string(each) for each in ids)


def _began_the_turn(messages: list[Json]) -> bool:
    """Whether made-up calls were the first reply to the user's latest words, in Anthropic's or Bedrock's format."""
    found = False
    for message in reversed(messages):
        blocks = objects(message.get("content"))
        if message.get("role") == "assistant":
            found = _is_made_up(*(first(block.get("toolUse", block), "toolUseId", "id") for block in blocks))
        elif not any(block.get("type") == "tool_result" or "toolResult" in block for block in blocks):
            break
    return found
