"""Writes a request from normalised messages, for a model call whose own bytes are not to be had."""

import re
from collections.abc import Iterable

from dejarun._providers.parts import Json, as_text, mapping, objects, string

_CHAT_PARAMS = (
    "temperature", "top_p", "max_tokens", "max_completion_tokens", "stop", "seed", "frequency_penalty",
    "presence_penalty", "response_format", "reasoning_effort",
)  # fmt: skip
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}


def inferred_tools(calls: Iterable[Json]) -> list[Json]:
    """Schemas for the tools that were called, as far as their arguments show them."""
    seen: dict[str, Json] = {}
    for call in calls:
        if name := string(call.get("name")):
            fields = seen.setdefault(name, {})
            for key, value in mapping(call.get("arguments")).items():
                kind = {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
                fields[key] = kind if fields.get(key, kind) == kind else {}
    return [{"name": name, "parameters": {"type": "object", "properties": fields}} for name, fields in seen.items()]


def _linked(messages: list[Json]) -> list[Json]:
    """The messages with an id on each call and its result. Traces lose ids, and providers refuse a call without one."""
    linked: list[Json] = []
    waiting: list[tuple[Json, str]] = []

    def close_batch() -> None:
        linked.extend({"role": "tool", "tool_call_id": id, "content": ""} for _, id in waiting)
        waiting.clear()

    for place, given in enumerate(messages):
        message = given | {"content": as_text(given.get("content"))}
        if message.get("role") != "tool":
            close_batch()
            for index, call in enumerate(objects(message.get("tool_calls"))):
                usable = re.fullmatch(r"[\w-]{1,40}", string(call.get("id")), re.ASCII)
                waiting.append((call, call["id"] if usable else f"call_{place}_{index}"))
            message["tool_calls"] = [call | {"id": id} for call, id in waiting]
        elif waiting:
            by_id = (each for each in waiting if each[0].get("id") and each[0]["id"] == message.get("tool_call_id"))
            by_name = (each for each in waiting if each[0].get("name") == message.get("name"))
            answered = next(by_id, None) or next(by_name, waiting[0])
            waiting.remove(answered)
            message["tool_call_id"] = answered[1]
        else:
            message["role"] = "user"
        linked.append(message)
    close_batch()
    return linked


def _schema(tool: Json) -> Json:
    return mapping(tool.get("parameters")) or {"type": "object", "properties": {}}


def _named(tool: Json) -> Json:
    return {"name": tool.get("name")} | ({"description": tool["description"]} if tool.get("description") else {})


def _function(call: Json) -> Json:
    return {"name": call.get("name"), "arguments": as_text(call.get("arguments") or {})}


def chat(messages: list[Json], tools: list[Json], params: Json) -> Json:
    """An OpenAI Chat request, without its model."""
    written = []
    for message in _linked(messages):
        item = {"role": message.get("role"), "content": message["content"]}
        if item["role"] == "tool":
            item["tool_call_id"] = message["tool_call_id"]
        elif calls := message.get("tool_calls"):
            item["tool_calls"] = [{"id": call["id"], "type": "function", "function": _function(call)} for call in calls]
            item["content"] = item["content"] or None
        written.append(item)
    offered = [{"type": "function", "function": _named(tool) | {"parameters": _schema(tool)}} for tool in tools]
    params = {"stop": params.get("stop_sequences")} | params
    body = {name: params[name] for name in _CHAT_PARAMS if params.get(name) is not None}
    choice = params.get("tool_choice")
    if offered and (choice in ("auto", "none", "required") or "function" in mapping(choice)):
        body["tool_choice"] = choice
    return body | {"messages": written} | ({"tools": offered} if offered else {})


def anthropic(messages: list[Json], tools: list[Json], params: Json) -> Json:
    """An Anthropic request, without its model."""
    system: list[str] = []
    turns: list[Json] = []
    for message in _linked(messages):
        role, text = message.get("role"), message["content"]
        if role == "system":
            system.append(text)
            continue
        blocks: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
        if role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
        for call in objects(message.get("tool_calls")):
            use = {"type": "tool_use", "id": call.get("id"), "name": call.get("name")}
            blocks.append(use | {"input": mapping(call.get("arguments"))})
        role = "assistant" if role == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    body = {
        "max_tokens": params.get("max_tokens") or params.get("max_completion_tokens") or 4096,
        "system": "\n\n".join(system) or None,
        "messages": turns,
        "tools": [_named(tool) | {"input_schema": _schema(tool)} for tool in tools] or None,
        **{name: params.get(name) for name in ("temperature", "top_p", "top_k", "stop_sequences")},
    }
    if tools and mapping(params.get("tool_choice")).get("type") in ("auto", "any", "tool", "none"):
        body["tool_choice"] = params["tool_choice"]
    return {key: value for key, value in body.items() if value is not None}


def responses_input(messages: list[Json]) -> list[Json]:
    """The `input` of an OpenAI Responses request."""
    items: list[Json] = []
    for message in _linked(messages):
        if message.get("role") == "tool":
            result = {"type": "function_call_output", "call_id": message["tool_call_id"]}
            items.append(result | {"output": message["content"]})
            continue
        if message["content"]:
            items.append({"role": message.get("role"), "content": message["content"]})
        for call in objects(message.get("tool_calls")):
            items.append({"type": "function_call", "call_id": call.get("id")} | _function(call))
    return items
