"""Ollama's own chat and generate endpoints."""

from dejarun._providers import parts
from dejarun._providers.formats import openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, mapping, objects, string


def prompt(body: Json) -> Prompt:
    found = openai_chat.prompt(parts.without(body, "options", "system", "prompt", "images"))
    found.params = mapping(body.get("options")) | found.params
    if body.get("system"):
        found.messages.insert(0, parts.message("system", string(body["system"])))
        found.instructions = 1
    if body.get("prompt"):
        found.messages += openai_chat.read_message({"content": body["prompt"], "images": body.get("images")})
    return found


def recognises(event: Json) -> bool:
    return "model" in event and (isinstance(event.get("message"), dict) or isinstance(event.get("response"), str))


def reply(events: list[Json]) -> Reply:
    found, turn = Reply(), parts.Turn()
    for event in events:
        item = mapping(event.get("message")) or {"content": event.get("response"), "thinking": event.get("thinking")}
        turn.text.append(string(item.get("content")))
        turn.reasoning.append(string(item.get("thinking")))
        for entry in objects(item.get("tool_calls")):
            spec = mapping(entry.get("function"))
            turn.calls.append(parts.call(entry.get("id"), spec.get("name"), spec.get("arguments")))
        found.model = string(event.get("model")) or found.model
        if event.get("done"):
            found.finish_reason = string(event.get("done_reason")) or "stop"
            found.usage = parts.usage(event.get("prompt_eval_count"), event.get("eval_count"))
    return turn.into(found)
