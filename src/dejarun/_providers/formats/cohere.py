"""Cohere's chat. Its second API is close to OpenAI's, and its first is the one that Bedrock serves."""

from dejarun._providers import parts
from dejarun._providers.formats import bedrock_invoke, openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, mapping, objects, string

_EVENTS = ("message-start", "content-delta", "tool-plan-delta", "tool-call-start", "message-end")


def prompt(body: Json) -> Prompt:
    if "messages" not in body:
        return bedrock_invoke.prompt(parts.without(body, "model"))
    return openai_chat.prompt(body | {"messages": list(map(_as_openais, objects(body["messages"])))})


def _as_openais(item: Json) -> Json:
    """A result may be given as documents, and the plan before a call is the model's reasoning."""
    content = item.get("content")
    if isinstance(content, list):
        documents = (mapping(mapping(block).get("document")) for block in content)
        content = [as_text(d["data"]) if "data" in d else block for d, block in zip(documents, content, strict=True)]
    return item | {"content": content, "reasoning": item.get("tool_plan")}


def recognises(event: Json) -> bool:
    if event.get("type") in _EVENTS or "generation_id" in event:
        return True
    return string(event.get("finish_reason")).isupper() and mapping(event.get("message")).get("role") == "assistant"


def reply(events: list[Json]) -> Reply:
    found = _first_api(events) if any("generation_id" in event for event in events) else _second_api(events)
    if found.finish_reason in ("ERROR", "TIMEOUT"):
        found.error = found.error or {"type": found.finish_reason, "message": "the model did not finish its reply"}
    return found


def _first_api(events: list[Json]) -> Reply:
    found = bedrock_invoke.reply(events)
    whole = mapping(events[-1].get("response")) or events[-1]
    found.id, found.usage = string(whole.get("response_id")) or None, _usage(mapping(whole.get("meta")))
    return found


def _second_api(events: list[Json]) -> Reply:
    found, turn = Reply(), Turn()
    calls: list[Json] = []
    for event in events:
        whole = mapping(event.get("delta")) or event
        message = mapping(whole.get("message"))
        found.id = found.id or string(event.get("id")) or None
        found.finish_reason = string(whole.get("finish_reason")) or found.finish_reason
        found.error = parts.failure(whole["error"]) if whole.get("error") else found.error
        found.usage = _usage(mapping(whole["usage"])) if whole.get("usage") else found.usage
        turn.reasoning.append(string(message.get("tool_plan")))
        for block in objects(message.get("content")):
            turn.text.append(string(block.get("text")))
            turn.reasoning.append(string(block.get("thinking")))
        for entry in objects(message.get("tool_calls")):
            spec = mapping(entry.get("function"))
            if event.get("type") != "tool-call-delta" or not calls:
                calls.append({"id": entry.get("id"), "name": spec.get("name"), "arguments": ""})
            calls[-1]["arguments"] += as_text(spec.get("arguments"))
    turn.calls = [parts.call(call["id"], call["name"], call["arguments"]) for call in calls]
    return turn.into(found)


def _usage(used: Json) -> Json:
    """Cohere adds tokens of its own to a prompt, and does not bill them."""
    billed = mapping(used.get("billed_units") or used.get("tokens"))
    return parts.usage(billed.get("input_tokens"), billed.get("output_tokens"))
