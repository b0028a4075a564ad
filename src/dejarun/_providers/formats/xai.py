"""xAI's gRPC chat service, with its messages as JSON. It follows OpenAI's chat closely, under other names."""

from typing import Any

from dejarun._providers import parts
from dejarun._providers.formats import openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, mapping, objects, snake, string

_OF_THE_CLIENT = (None, "TOOL_CALL_TYPE_CLIENT_SIDE_TOOL")  # the provider runs the others itself
_FINISH_REASONS = {"max_len": "length", "max_context": "length"}


def _message(item: Json) -> Json:
    content: Any = item.get("content")
    if isinstance(content, list):
        content = [block if "text" in block else {"type": snake(min(block))} | block for block in content if block]
    calls = [call for call in objects(item.get("toolCalls")) if call.get("type") in _OF_THE_CLIENT]
    return {
        "role": string(item.get("role")).removeprefix("ROLE_").lower(), "content": content, "tool_calls": calls,
        "reasoning_content": item.get("reasoningContent"), "tool_call_id": item.get("toolCallId"),
        "name": item.get("name"),
    }  # fmt: skip


def _tool(item: Json) -> Json:
    if spec := mapping(item.get("function")):
        return parts.tool(spec.get("name"), spec.get("description"), parts.arguments(spec.get("parameters")))
    return parts.tool(snake(min(item, default="")), None, None)


def prompt(body: Json) -> Prompt:
    messages = [found for item in objects(body.get("messages")) for found in openai_chat.read_message(_message(item))]
    params = {snake(k): v for k, v in parts.without(body, "model", "messages", "tools", "previousResponseId").items()}
    tools = list(map(_tool, objects(body.get("tools"))))
    return Prompt(None, params, messages, tools, string(body.get("previousResponseId")) or None)


def recognises(event: Json) -> bool:
    outputs = objects(event.get("outputs"))
    return any(isinstance(each.get("message", each.get("delta")), dict) and "type" not in each for each in outputs)


def reply(events: list[Json]) -> Reply:
    outputs = [output for event in events for output in objects(event.get("outputs"))]
    # Where the provider runs tools, each of its turns has an index of its own. Otherwise those are other choices.
    results = {each.get("index") for each in outputs if _said(each).get("role") == "ROLE_TOOL"}
    chunks = [{"id": event.get("id"), "model": event.get("model")} for event in events]
    for output in outputs:
        if output.get("index") not in results and (results or not output.get("index")):
            reason = string(output.get("finishReason")).removeprefix("REASON_").lower()
            choice = {"delta": _message(_said(output)), "finish_reason": _FINISH_REASONS.get(reason, reason)}
            chunks.append({"choices": [choice]})
    found = openai_chat.reply(chunks)
    used = next((mapping(event["usage"]) for event in reversed(events) if event.get("usage")), {})
    found.usage = parts.usage(
        used.get("promptTokens"),
        parts.total(used.get("completionTokens"), used.get("reasoningTokens")),
        cache_read_tokens=used.get("cachedPromptTextTokens"),
        reasoning_tokens=used.get("reasoningTokens"),
    )
    return found


def _said(output: Json) -> Json:
    return mapping(output.get("message") or output.get("delta"))
