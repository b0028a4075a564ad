"""OpenAI's Responses API."""

from dejarun._providers import parts
from dejarun._providers.formats import openai_chat
from dejarun._providers.parts import Json, Prompt, Reply, Turn, as_text, listed, mapping, objects, string

# Built-in tools that the client has to run, and the field that holds their arguments.
CLIENT_CALLS = {
    "computer_call": "action", "local_shell_call": "action", "shell_call": "action", "apply_patch_call": "operation",
}  # fmt: skip
_STREAMED_FIELD = {
    "output_text": "text", "refusal": "text", "reasoning_summary_text": "text", "reasoning_text": "text",
    "audio.transcript": "text", "function_call_arguments": "arguments", "custom_tool_call_input": "input",
}  # fmt: skip


def prompt(body: Json) -> Prompt:
    system = [parts.message("system", as_text(body["instructions"]))] if body.get("instructions") else []
    messages: list[Json] = []
    turn = Turn()  # one reply is resent as several items
    for item in listed(body.get("input")):
        item = item if isinstance(item, dict) else {"role": "user", "content": item}
        kind = string(item.get("type"))
        if kind.endswith(("_call_output", "_search_output")) and not _is_hosted(item):
            read, output = Turn(), item.get("output", as_text(item.get("tools")))
            read.result(item.get("call_id") or item.get("id"), item.get("name"), parts.content(output))
            found = read.results
        elif kind == "additional_tools":
            found = [parts.message("system", "", attachments=[item])]
        elif item.get("role") not in (None, "assistant"):
            read = parts.content(item.get("content"))
            read.text += _transcripts(item)
            found = read.messages(string(item["role"]))
        else:
            _add(turn, item)
            continue
        messages += turn.spoken() + found
        turn = Turn()
    tools = [
        openai_chat.read_tool(spec)
        for item in objects(body.get("tools"))
        for spec in (objects(item.get("tools")) if item.get("type") == "namespace" else [item])
    ]
    continues = string(body.get("previous_response_id")) or _conversation(body)
    params = parts.without(body, "model", "instructions", "input", "tools", "previous_response_id", "conversation")
    return Prompt(None, params, system + messages + turn.spoken(), tools, continues, len(system))


def _transcripts(item: Json) -> list[str]:
    """What was spoken, in the Realtime API."""
    return [string(part["transcript"]) for part in objects(item.get("content")) if part.get("transcript")]


def _is_hosted(output: Json) -> bool:
    if output["type"] == "tool_search_output":
        return output.get("execution") == "server" or not output.get("call_id")
    return output["type"] == "clock_call_output" or output.get("execution") == "server"


def _conversation(data: Json) -> str | None:
    return string(mapping(data.get("conversation")).get("id", data.get("conversation"))) or None


def _add(turn: Turn, item: Json) -> None:
    kind, call_id = string(item.get("type")), item.get("call_id") or item.get("id")
    if kind == "message" or "role" in item:
        parts.content(item.get("content"), into=turn)
        turn.text += _transcripts(item)
    elif kind == "reasoning":
        turn.reasoning.append("\n\n".join(parts.content(item.get("content") or item.get("summary")).text))
    elif kind in ("function_call", "custom_tool_call"):
        turn.calls.append(parts.call(call_id, item.get("name"), item.get("arguments", item.get("input"))))
    elif kind in CLIENT_CALLS and not string(mapping(item.get("environment")).get("type")).startswith("container"):
        given = item.get(CLIENT_CALLS[kind]) or {"actions": item.get("actions")}
        turn.calls.append(parts.call(call_id, kind.removesuffix("_call"), given))
    elif kind.endswith("_call") and item.get("execution") == "client":
        given = item.get("arguments", parts.without(item, "type", "id", "call_id", "status", "execution"))
        turn.calls.append(parts.call(call_id, kind.removesuffix("_call"), given))
    else:
        turn.attachments.append(item)


def recognises(event: Json) -> bool:
    if event.get("object") == "response" or string(event.get("type")).startswith("response."):
        return True
    return any(item.get("type") in ("message", "function_call") for item in objects(event.get("output")))


def reply(events: list[Json]) -> Reply:
    response: Json = {}
    items: dict[int | None, Json] = {}
    pieces: dict[int | None, dict[str, list[str]]] = {}
    for event in events:
        kind, index = string(event.get("type")).removeprefix("response."), parts.count(event.get("output_index"))
        whole = mapping(event.get("response")) if kind else event
        response |= {key: value for key, value in whole.items() if value}
        if kind in ("output_item.added", "output_item.done"):
            items[index] = mapping(event.get("item"))
            pieces.pop(index, None)
        elif field := _STREAMED_FIELD.get(kind.removesuffix(".delta") if kind.endswith(".delta") else ""):
            items.setdefault(index, {"type": "reasoning" if kind.startswith("reasoning") else "message"})
            pieces.setdefault(index, {}).setdefault(field, []).append(string(event.get("delta")))
    for index, fields in pieces.items():  # the items that a cut stream left open
        items[index] = items[index] | {"content" if f == "text" else f: "".join(p) for f, p in fields.items()}
    turn = Turn()
    # Some servers leave the output out of the last event.
    for item in objects(response.get("output")) or items.values():
        _add(turn, item)
    used, status = mapping(response.get("usage")), string(response.get("status"))
    used = {name.replace("_token_", "_tokens_"): value for name, value in used.items()}  # as Realtime spells them
    if error := mapping(response.get("status_details")).get("error"):
        response["error"] = error
    reason = string(mapping(response.get("incomplete_details")).get("reason")) or status
    found = Reply(
        id=string(response.get("id")) or None,
        conversation=_conversation(response),
        model=string(response.get("model")) or None,
        usage=parts.usage(
            used.get("input_tokens"),
            parts.with_the_rest(used.get("input_tokens"), used.get("output_tokens"), used.get("total_tokens")),
            cache_read_tokens=mapping(used.get("input_tokens_details")).get("cached_tokens"),
            cache_write_tokens=mapping(used.get("input_tokens_details")).get("cache_write_tokens"),
            reasoning_tokens=mapping(used.get("output_tokens_details")).get("reasoning_tokens"),
            input_audio_tokens=mapping(used.get("input_tokens_details")).get("audio_tokens"),
            output_audio_tokens=mapping(used.get("output_tokens_details")).get("audio_tokens"),
            web_searches=sum(item.get("type") == "web_search_call" for item in turn.attachments),
        ),
        finish_reason=None if reason in ("", "in_progress", "queued") else reason,
        error=parts.failure(response["error"]) if "error" in response else None,
    )
    return turn.into(found)
