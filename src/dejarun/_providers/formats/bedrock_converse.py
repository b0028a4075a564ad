"""Bedrock's Converse API. Amazon's Nova models speak it through InvokeModel too."""

from typing import Any

from dejarun._providers import parts
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, mapping, objects, string


def prompt(body: Json) -> Prompt:
    messages = _turn(body["system"]).messages("system") if body.get("system") else []
    instructions = len(messages)
    for item in objects(body.get("messages")):
        messages += _turn(item.get("content")).messages(string(item.get("role")))
    config = mapping(body.get("toolConfig"))
    specs = [mapping(item.get("toolSpec") or item.get("systemTool")) for item in objects(config.get("tools"))]
    tools = [
        parts.tool(spec.get("name"), spec.get("description"), mapping(spec.get("inputSchema")).get("json"))
        for spec in specs
        if spec
    ]
    params = mapping(body.get("inferenceConfig")) | parts.without(config, "tools")
    params |= parts.without(body, "system", "messages", "toolConfig", "inferenceConfig")
    return Prompt(None, params, messages, tools, None, instructions)


def _turn(content: Any) -> Turn:
    turn = Turn()
    for block in objects(content):
        use, result = mapping(block.get("toolUse")), mapping(block.get("toolResult"))
        if "text" in block or "json" in block:
            turn.text.append(as_text(block.get("text", block.get("json"))))
        elif "reasoningContent" in block:
            turn.reasoning.append(string(mapping(mapping(block["reasoningContent"]).get("reasoningText")).get("text")))
        elif guarded := mapping(mapping(block.get("guardContent")).get("text")):
            turn.text.append(string(guarded.get("text")))
        elif "citationsContent" in block:
            turn.text += _turn(mapping(block["citationsContent"]).get("content")).text
        elif use and use.get("type") != "server_tool_use":
            turn.calls.append(parts.call(use.get("toolUseId"), use.get("name"), use.get("input")))
        elif result:
            turn.result(result.get("toolUseId"), None, _turn(result.get("content")), result.get("status") == "error")
        elif "cachePoint" not in block:
            turn.attachments.append(block)
    return turn


def recognises(event: Json) -> bool:
    streamed = {"messageStart", "contentBlockStart", "contentBlockDelta"} & event.keys()
    return bool(streamed) or isinstance(mapping(event.get("output")).get("message"), dict)


def reply(events: list[Json]) -> Reply:
    found = Reply()
    blocks: list[Json] = []
    used: Json = {}
    uses: dict[int | None, Json] = {}
    for event in events:
        blocks += objects(mapping(mapping(event.get("output")).get("message")).get("content"))
        found.finish_reason = string(mapping(event.get("messageStop", event)).get("stopReason")) or found.finish_reason
        used |= mapping(mapping(event.get("metadata", event)).get("usage"))
        piece = mapping(event.get("contentBlockStart") or event.get("contentBlockDelta"))
        index, delta = parts.count(piece.get("contentBlockIndex")), mapping(piece.get("delta"))
        if use := mapping(mapping(piece.get("start")).get("toolUse")):
            uses[index] = use | {"input": ""}
            blocks.append({"toolUse": uses[index]})
        elif "toolUse" in delta and index in uses:
            uses[index]["input"] += as_text(mapping(delta["toolUse"]).get("input"))
        elif "reasoningContent" in delta:
            blocks.append({"reasoningContent": {"reasoningText": delta["reasoningContent"]}})
        elif "text" in delta:
            blocks.append(delta)
    read, written = (used.get(f"cache{k}InputTokens", used.get(f"cache{k}InputTokenCount")) for k in ("Read", "Write"))
    found.usage = parts.usage(
        parts.total(used.get("inputTokens"), read, written),
        used.get("outputTokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=parts.total(
            *(each.get("inputTokens") for each in objects(used.get("cacheDetails")) if each.get("ttl") == "1h")
        ),
    )
    return _turn(blocks).into(found)
