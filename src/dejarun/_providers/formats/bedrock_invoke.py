"""The text formats behind Bedrock's InvokeModel: Titan, Llama, Mistral, Cohere, AI21 and Claude's completions."""

from dejarun._providers import parts
from dejarun._providers.parts import Json, Prompt, Reply, as_text, mapping, objects, string

_TEXTS = ("outputText", "generation", "completion", "text")
_LISTS = ("results", "outputs", "generations", "completions")
_COHERE_ROLES = {"CHATBOT": "assistant", "SYSTEM": "system", "TOOL": "tool"}


def prompt(body: Json) -> Prompt:
    messages = [parts.message("system", as_text(body["preamble"]))] if body.get("preamble") else []
    for item in objects(body.get("chat_history")):
        role = _COHERE_ROLES.get(string(item.get("role")), "user")
        said = parts.message(role, string(item.get("message")), tool_calls=_calls(item))
        messages += _results(item) or [said]
    asked = ("prompt", "inputText", "message")
    messages += (parts.message("user", as_text(body[key])) for key in asked if body.get(key))
    tools = [
        parts.tool(item.get("name"), item.get("description"), item.get("parameter_definitions"))
        for item in objects(body.get("tools"))
    ]
    params = parts.without(body, *asked, "preamble", "chat_history", "tools", "tool_results", "textGenerationConfig")
    return Prompt(None, mapping(body.get("textGenerationConfig")) | params, messages + _results(body), tools)


def _calls(item: Json) -> list[Json]:
    return [parts.call(None, call.get("name"), call.get("parameters")) for call in objects(item.get("tool_calls"))]


def _results(item: Json) -> list[Json]:
    return [
        parts.message("tool", as_text(result.get("outputs")), name=mapping(result.get("call")).get("name"))
        for result in objects(item.get("tool_results"))
    ]


def _first(event: Json) -> Json:
    """The first of several outputs, flattened into its event."""
    item = next((found for key in _LISTS for found in objects(event.get(key))), {})
    return event | item | mapping(item.get("data"))


def recognises(event: Json) -> bool:
    return any(isinstance(_first(event).get(key), str) for key in _TEXTS) or "generation_id" in event


def reply(events: list[Json]) -> Reply:
    found, texts = Reply(), []
    latest: Json = {}
    for event in map(_first, events):
        if event.get("event_type") != "tool-calls-generation":  # which repeats the text so far
            texts.append(string(parts.first(event, *_TEXTS)))
        found.tool_calls = _calls(event) or _calls(mapping(event.get("response"))) or found.tool_calls
        latest |= {key: value for key, value in event.items() if value is not None}
    reason = parts.first(latest, "completionReason", "stop_reason", "finish_reason", "finishReason")
    found.text, found.finish_reason = "".join(texts), string(mapping(reason).get("reason", reason)) or None
    found.model = string(latest.get("model")) or None
    found.usage = parts.usage(
        parts.first(latest, "inputTextTokenCount", "prompt_token_count"),
        parts.first(latest, "tokenCount", "totalOutputTextTokenCount", "generation_token_count"),
    )
    return found
