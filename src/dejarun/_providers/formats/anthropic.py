"""Anthropic's Messages API, also as Vertex and Bedrock serve it."""

from typing import Any

from dejarun._providers import parts
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, listed, mapping, objects, string


def prompt(body: Json) -> Prompt:
    messages = _turn(body["system"]).messages("system") if body.get("system") else []
    instructions = len(messages)
    for item in objects(body.get("messages")):
        messages += _turn(item.get("content")).messages(string(item.get("role")))
    tools = [
        parts.tool(item.get("name") or item.get("type"), item.get("description"), item.get("input_schema"))
        for item in objects(body.get("tools"))
    ]
    continues = string(mapping(body.get("thread")).get("previous_message_id")) or None
    params = parts.without(body, "model", "system", "messages", "tools", "thread")
    return Prompt(None, params, messages, tools, continues, instructions, inherits=True)


def _turn(content: Any) -> Turn:
    turn = Turn()
    for block in listed(content):
        match mapping(block).get("type"):
            case None:
                turn.text.append(as_text(block))
            case "text":
                turn.text.append(string(block.get("text")))
            case "thinking":
                turn.reasoning.append(string(block.get("thinking")))
            case "tool_use":
                turn.calls.append(parts.call(block.get("id"), block.get("name"), block.get("input")))
            case "tool_result":
                turn.result(block.get("tool_use_id"), None, _turn(block.get("content")), block.get("is_error"))
            case "redacted_thinking":
                pass
            case _:  # images, documents, and the tools that the provider runs itself
                turn.attachments.append(parts.without(block, "cache_control"))
    return turn


def recognises(event: Json) -> bool:
    if event.get("type") in ("message_start", "content_block_start", "content_block_delta"):
        return True
    return isinstance(event.get("content"), list) and (event.get("role") == "assistant" or "stop_reason" in event)


def reply(events: list[Json]) -> Reply:
    found = Reply()
    used: Json = {}
    blocks: list[tuple[Json, list[str]]] = []
    by_index: dict[int | None, list[str]] = {}
    for event in events:
        kind, index, delta = event.get("type"), parts.count(event.get("index")), mapping(event.get("delta"))
        whole = mapping(event.get("message")) if kind == "message_start" else event
        found.id, found.model = string(whole.get("id")) or found.id, string(whole.get("model")) or found.model
        found.finish_reason = string((delta or whole).get("stop_reason")) or found.finish_reason
        used |= {key: value for key, value in mapping(whole.get("usage")).items() if value or key not in used}
        blocks += ((block, []) for block in objects(whole.get("content")))
        if kind == "content_block_start" or (kind == "content_block_delta" and index not in by_index):
            by_index[index] = []
            blocks.append((mapping(event.get("content_block")) or {"type": "text"}, by_index[index]))
        if kind == "content_block_delta":
            by_index[index] += (string(delta.get(key)) for key in ("text", "thinking", "partial_json"))
        elif kind == "content_block_stop" and event.get("incomplete"):  # the provider takes the block back
            taken_back = by_index.pop(index, None)
            blocks = [(block, pieces) for block, pieces in blocks if pieces is not taken_back]
        # A stream opens with the first model's name, even if another one takes over.
        found.model = string(mapping(mapping(event.get("content_block")).get("to")).get("model")) or found.model
    found.usage = _usage(used)
    return _turn([_joined(block, "".join(pieces)) for block, pieces in blocks]).into(found)


def _usage(used: Json) -> Json:
    # The totals leave out what it cost to compact the history, and to ask an advisor.
    apart = (each for each in objects(used.get("iterations")) if each.get("type") in ("compaction", "advisor_message"))
    counted = [used, *apart]
    for_an_hour = (mapping(each.get("cache_creation")).get("ephemeral_1h_input_tokens") for each in counted)
    fresh, read, written, output = (
        parts.total(*(each.get(f"{kind}_tokens") for each in counted))
        for kind in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    return parts.usage(
        parts.total(fresh, read, written),
        output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=mapping(used.get("output_tokens_details")).get("thinking_tokens"),
        cache_write_1h_tokens=parts.total(*for_an_hour),
        web_searches=mapping(used.get("server_tool_use")).get("web_search_requests"),
    )


def _joined(block: Json, streamed: str) -> Json:
    if (kind := block.get("type")) in ("text", "thinking"):
        return block | {kind: string(block.get(kind)) + streamed}
    return block | {"input": streamed} if streamed else block
