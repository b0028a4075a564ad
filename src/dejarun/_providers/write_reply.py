"""Writes a model's reply, plain or streamed, as the provider would have sent it."""

import hashlib
import json
import struct
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from dejarun._errors import DejarunError
from dejarun._providers.endpoints import format_of
from dejarun._providers.formats.openai_chat import read_tool
from dejarun._providers.formats.openai_responses import CLIENT_CALLS
from dejarun._providers.parts import Json, mapping, objects

Body = tuple[str, list[bytes]]
_SHAPE = 'Give text, or {"text": "...", "tool_calls": [{"name": "...", "arguments": {...}}]}.'
_ID_STARTS = {"computer_call": "cu", "local_shell_call": "lsh", "shell_call": "sh", "apply_patch_call": "apc"}


class _Call(NamedTuple):
    id: str
    name: str
    arguments: Json | str

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


class _Said(NamedTuple):
    """What to answer, and to which request."""

    url: str
    asked: Json
    id: str
    text: str
    calls: list[_Call]

    @property
    def model(self) -> str:
        return str(self.asked.get("model") or "edited")

    def offer(self, call: _Call) -> Json:
        """How an OpenAI request declares the called tool, with the `namespace` that holds it."""
        for group in objects(self.asked.get("tools")):
            for tool in objects(group.get("tools")) or [group]:
                if (read_tool(tool)["name"]).removesuffix("_use_preview") == call.name:
                    return tool if tool is group else tool | {"namespace": group.get("name")}
        return {}


def check_reply(url: str, value: object) -> None:
    """Raises `DejarunError` unless `reply` can write this value for a call to `url`."""
    writer, calls = _writer(url), _parts(value)[1]
    if calls and _is_completion(url):
        raise DejarunError("this model step is a text completion, which cannot call tools. Give text.")
    if writer not in (_chat, _responses, _xai) and any(isinstance(arguments, str) for _, arguments in calls):
        raise DejarunError(f"in this provider's format a call's arguments are an object, and never text. {_SHAPE}")


def reply(url: str, request_body: bytes, value: object) -> Body:
    """The content type and the pieces of a reply that says `value`. Its ids depend on the request and value alone."""
    text, calls = _parts(value)
    asked = json.loads(request_body)
    id = hashlib.sha256(json.dumps([asked, text, calls], sort_keys=True).encode()).hexdigest()[:20]
    made = [_Call(f"{id}{index}", name, arguments) for index, (name, arguments) in enumerate(calls)]
    return _writer(url)(_Said(url, asked, id, text, made))


def _is_completion(url: str) -> bool:
    path = urlsplit(url).path.rstrip("/")
    return path.endswith(("/completions", "/api/generate")) and not path.endswith("/chat/completions")


def _writer(url: str) -> Callable[[_Said], Body]:
    path = unquote(urlsplit(url).path)
    format = format_of(path)
    if format == "invoke" and "anthropic." in path:
        format = "anthropic"
    if format not in _WRITERS:
        raise DejarunError(
            f"dejarun cannot write a reply for {path}. It can for OpenAI Chat and Responses, Anthropic, Gemini, "
            "Bedrock Converse, Ollama and xAI. Set a later step, or make this one live."
        )
    return _WRITERS[format]


def _parts(value: object) -> tuple[str, list[tuple[str, Json | str]]]:
    if isinstance(value, str):
        return value, []
    try:
        written = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise DejarunError(f"a model's reply cannot be this {type(value).__name__}. {_SHAPE}") from None
    if not isinstance(value, dict) or not ("tool_calls" in value or set(value) == {"text"}):
        return written, []
    text, calls = value.get("text") or "", value.get("tool_calls") or []
    if extra := set(value) - {"text", "tool_calls"}:
        raise DejarunError(f"a model's reply has no field {min(map(str, extra))!r}. {_SHAPE}")
    if not isinstance(text, str) or not isinstance(calls, list | tuple):
        raise DejarunError(f"a reply's text must be a string, and its tool_calls a list. {_SHAPE}")
    return text, [_call(each) for each in calls]


def _call(call: Any) -> tuple[str, Json | str]:
    if isinstance(call, dict) and set(call) <= {"id", "name", "arguments"}:
        name, arguments = call.get("name"), call.get("arguments", {})
        if name and isinstance(name, str) and isinstance(arguments, dict | str):
            return name, arguments
    raise DejarunError(f"{call!r} is no tool call, which has a name and an object of arguments. {_SHAPE}")


def _encoded(data: object) -> bytes:
    return json.dumps(data).encode()


def _plain(data: object) -> Body:
    return "application/json", [_encoded(data)]


def _events(events: list[Json], named: bool = False, end: tuple[bytes, ...] = ()) -> Body:
    heads = [f"event: {event['type']}\n".encode() if named else b"" for event in events]
    pieces = [b"%bdata: %b\n\n" % (head, _encoded(event)) for head, event in zip(heads, events, strict=True)]
    return "text/event-stream", [*pieces, *end]


def _aws_events(events: list[tuple[str, Json]]) -> Body:
    pieces = []
    for kind, payload in events:
        fields = {b":event-type": kind.encode(), b":content-type": b"application/json", b":message-type": b"event"}
        head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
        content = _encoded(payload)
        prelude = struct.pack(">II", 16 + len(head) + len(content), len(head))
        message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + content
        pieces.append(message + struct.pack(">I", zlib.crc32(message)))
    return "application/vnd.amazon.eventstream", pieces


def _chat_call(said: _Said, call: _Call) -> Json:
    id = call.id[-9:]  # Mistral refuses a history with any id but one of nine letters and digits
    if said.offer(call).get("type") == "custom":
        return {"id": id, "type": "custom", "custom": {"name": call.name, "input": call.text}}
    return {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _chat(said: _Said) -> Body:
    calls = [_chat_call(said, call) for call in said.calls]
    head = {"id": f"chatcmpl-{said.id}", "created": 1, "model": said.model}
    usage = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    ending = {"index": 0, "logprobs": None, "finish_reason": "tool_calls" if calls else "stop"}
    message: Json = {"role": "assistant", "content": said.text or (None if calls else "")}
    if _is_completion(said.url):
        whole = head | usage | {"object": "text_completion", "choices": [ending | {"text": said.text}]}
        return _events([whole], end=(b"data: [DONE]\n\n",)) if said.asked.get("stream") else _plain(whole)
    if not said.asked.get("stream"):
        choice = ending | {"message": message | ({"tool_calls": calls} if calls else {})}
        return _plain(head | usage | {"object": "chat.completion", "choices": [choice]})
    head["object"] = "chat.completion.chunk"
    deltas: list[Json] = [{"role": "assistant", "content": None if calls and not said.text else ""}]
    deltas += [{"content": said.text}] if said.text else []
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)]
    chunks = [head | {"choices": [ending | {"delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(head | {"choices": [ending | {"delta": {}}]})
    if (said.asked.get("stream_options") or {}).get("include_usage"):
        chunks.append(head | usage | {"choices": []})
    return _events(chunks, end=(b"data: [DONE]\n\n",))


def _call_item(said: _Said, call: _Call) -> Json:
    offer = said.offer(call)
    item = {"call_id": f"call_{call.id}", "status": "completed"}
    named = item | {"name": call.name} | ({"namespace": offer["namespace"]} if "namespace" in offer else {})
    if offer.get("type") == "custom":
        return named | {"type": "custom_tool_call", "id": f"ctc_{call.id}", "input": call.text}
    if offer and "name" not in offer and (field := CLIENT_CALLS.get(kind := f"{call.name}_call")):
        given = call.arguments if "actions" in mapping(call.arguments) else {field: call.arguments}
        checks: Json = {"pending_safety_checks": []} if kind == "computer_call" else {}
        return item | {"type": kind, "id": f"{_ID_STARTS[kind]}_{call.id}"} | mapping(given) | checks
    return named | {"type": "function_call", "id": f"fc_{call.id}", "arguments": call.text}


def _responses(said: _Said) -> Body:
    part = {"type": "output_text", "text": said.text, "annotations": [], "logprobs": []}
    message = {"type": "message", "id": f"msg_{said.id}", "role": "assistant", "status": "completed", "content": [part]}
    output: list[Json] = [message] if said.text or not said.calls else []
    output += (_call_item(said, call) for call in said.calls)
    usage = {
        "input_tokens": 0, "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": 0, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": 0,
    }  # fmt: skip
    whole = {
        "id": f"resp_{said.id}", "object": "response", "created_at": 1, "model": said.model, "status": "completed",
        "error": None, "incomplete_details": None, "output": output, "usage": usage,
        "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
    }  # fmt: skip
    on_a_socket = said.url.startswith("ws")
    if not (said.asked.get("stream") or on_a_socket):
        return _plain(whole)
    begun = {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    events: list[tuple[str, Json]] = [("created", begun), ("in_progress", begun)]
    for index, item in enumerate(output):
        events += ((kind, event | {"output_index": index}) for kind, event in _item_events(item))
    events.append(("completed", {"response": whole}))
    numbered = [{"type": f"response.{kind}", "sequence_number": n} | event for n, (kind, event) in enumerate(events)]
    if not on_a_socket:
        return _events(numbered, named=True)
    is_realtime = urlsplit(said.url).path.rstrip("/").endswith("/realtime")
    return "application/x-ndjson", [
        _encoded(e) + b"\n" for e in (_realtime(said, numbered) if is_realtime else numbered)
    ]


def _realtime(said: _Said, events: list[Json]) -> Iterator[Json]:
    """The events of the Responses API, as the Realtime API names them. Its beta has older names still."""
    is_beta, call_id = "modalities" in said.asked, None
    for event in events:
        kind = event["type"].replace(".completed", ".done")
        call_id = mapping(event.get("item")).get("call_id", call_id)
        event = event | {"type": kind, "event_id": f"event_{said.id}{event['sequence_number']}"}
        if "response" in event:
            event["response"] = event["response"] | {"object": "realtime.response"}
        else:
            event |= {"response_id": f"resp_{said.id}"} | ({"call_id": call_id} if "arguments" in kind else {})
        if is_beta:
            event = json.loads(json.dumps(event).replace('"type": "output_text"', '"type": "text"'))
            event["type"] = kind.replace("output_text", "text")
        if kind != "response.in_progress":
            yield event


def _xai(said: _Said) -> Body:
    calls = [
        {
            "id": f"call_{c.id}",
            "type": "TOOL_CALL_TYPE_CLIENT_SIDE_TOOL",
            "function": {"name": c.name, "arguments": c.text},
        }
        for c in said.calls
    ]
    field = "delta" if said.url.endswith("Chunk") else "message"
    output = {field: {"role": "ROLE_ASSISTANT", "content": said.text, "toolCalls": calls}}
    ending = {"finishReason": "REASON_TOOL_CALLS" if calls else "REASON_STOP"}
    return _plain({"id": said.id, "model": said.model, "outputs": [output | ending]})


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    at: Json = {"item_id": item["id"]}
    empty = {key: type(item[key])() for key in ("content", "arguments", "input") if key in item}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if item["type"] == "message":
        part, at = item["content"][0], at | {"content_index": 0}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", at | {"text": part["text"], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    elif item["type"] == "custom_tool_call":
        yield "custom_tool_call_input.delta", at | {"delta": item["input"]}
        yield "custom_tool_call_input.done", at | {"input": item["input"]}
    elif item["type"] == "function_call":
        yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
        yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"item": item}


def _anthropic(said: _Said) -> Body:
    blocks: list[Json] = [{"type": "text", "text": said.text}] if said.text or not said.calls else []
    blocks += ({"type": "tool_use", "id": f"toolu_{c.id}", "name": c.name, "input": c.arguments} for c in said.calls)
    usage = {"input_tokens": 0, "output_tokens": 0}
    ending = {"stop_reason": "tool_use" if said.calls else "end_turn", "stop_sequence": None}
    head = {"id": f"msg_{said.id}", "type": "message", "role": "assistant", "model": said.model, "usage": usage}
    on_bedrock = urlsplit(said.url).path.endswith("-stream")
    if not (said.asked.get("stream") or on_bedrock):
        return _plain(head | ending | {"content": blocks})
    events: list[Json] = [{"type": "message_start", "message": head | dict.fromkeys(ending) | {"content": []}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    if on_bedrock:
        return _aws_events([("chunk", {"bytes": b64encode(_encoded(event)).decode()}) for event in events])
    return _events(events, named=True)


def _gemini(said: _Said) -> Body:
    parts: list[Json] = [{"text": said.text}] if said.text or not said.calls else []
    # Gemini refuses a call in the history that bears no signature, unless it bears this documented stand-in.
    unsigned = {"thoughtSignature": "skip_thought_signature_validator"}
    parts += ({"functionCall": {"name": call.name, "args": call.arguments}} | unsigned for call in said.calls)
    address = urlsplit(said.url)
    model, _, method = unquote(address.path).rpartition("/")[2].rpartition(":")
    whole = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}],
        "usageMetadata": {"promptTokenCount": 0, "candidatesTokenCount": 0, "totalTokenCount": 0},
        "modelVersion": model or said.model.rpartition("/")[2],
        "responseId": said.id,
    }
    if not method.startswith("stream"):
        return _plain(whole)
    return _events([whole]) if "alt=sse" in address.query else _plain([whole])


def _interactions(said: _Said) -> Body:
    text = {"type": "text", "text": said.text}
    steps: list[Json] = [{"type": "model_output", "content": [text]}] if said.text or not said.calls else []
    steps += ({"type": "function_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in said.calls)
    head = {"id": f"v1_{said.id}", "object": "interaction", "model": said.model}
    usage = {"total_input_tokens": 0, "total_output_tokens": 0, "total_tokens": 0}
    ended = head | {"status": "requires_action" if said.calls else "completed", "usage": usage}
    if not said.asked.get("stream"):
        return _plain(ended | {"steps": steps})
    events: list[tuple[str, Json]] = [("interaction.created", {"interaction": head | {"status": "in_progress"}})]
    for index, step in enumerate(steps):
        at: Json = {"index": index}
        start: Json = {"type": "model_output"}
        delta = text
        if step["type"] == "function_call":
            start = step | {"arguments": {}}
            delta = {"type": "arguments_delta", "arguments": json.dumps(step["arguments"])}
        events += [("step.start", at | {"step": start}), ("step.delta", at | {"delta": delta}), ("step.stop", at)]
    events.append(("interaction.completed", {"interaction": ended}))
    return _events([{"event_type": kind} | event for kind, event in events], end=(b"data: [DONE]\n\n",))


def _converse(said: _Said) -> Body:
    blocks: list[Json] = [{"text": said.text}] if said.text or not said.calls else []
    blocks += ({"toolUse": {"toolUseId": f"tooluse_{c.id}", "name": c.name, "input": c.arguments}} for c in said.calls)
    ending = {"stopReason": "tool_use" if said.calls else "end_turn"}
    counts = {"usage": {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}, "metrics": {"latencyMs": 0}}
    if not urlsplit(said.url).path.endswith("-stream"):
        return _plain({"output": {"message": {"role": "assistant", "content": blocks}}} | ending | counts)
    events: list[tuple[str, Json]] = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(blocks):
        at, delta = {"contentBlockIndex": index}, block
        if use := block.get("toolUse"):
            delta = {"toolUse": {"input": json.dumps(use.pop("input"))}}
            events.append(("contentBlockStart", at | {"start": block}))
        events += [("contentBlockDelta", at | {"delta": delta}), ("contentBlockStop", at)]
    return _aws_events([*events, ("messageStop", ending), ("metadata", counts)])


def _ollama(said: _Said) -> Body:
    def saying(text: str, calls: list[_Call]) -> Json:
        made = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        message = {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})
        content: Json = {"response": text} if _is_completion(said.url) else {"message": message}
        return {"model": said.model, "created_at": "1970-01-01T00:00:01Z", "done": False} | content

    ending = {"done": True, "done_reason": "stop", "prompt_eval_count": 0, "eval_count": 0}
    if said.asked.get("stream") is False:
        return _plain(saying(said.text, said.calls) | ending)
    lines = (saying(said.text, said.calls), saying("", []) | ending)
    return "application/x-ndjson", [_encoded(line) + b"\n" for line in lines]


_WRITERS: dict[str | None, Callable[[_Said], Body]] = {
    "openai": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "interactions": _interactions,
    "converse": _converse,
    "ollama": _ollama,
    "xai": _xai,
}
