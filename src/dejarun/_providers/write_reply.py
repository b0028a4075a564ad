"""Writes a model's reply, plain or streamed, as the provider would have sent it."""

import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from dejarun._errors import DejarunError
from dejarun._providers.endpoints import format_of
from dejarun._providers.formats.openai_chat import read_tool
from dejarun._providers.formats.openai_responses import CLIENT_CALLS
from dejarun._providers.parts import MADE_UP, UNSIGNED, Json, Reply, as_object, mapping, objects
from dejarun._providers.rewrite import stand_ins
from dejarun._providers.write_frames import Body, aws_events, encoded, lines, plain, server_sent

_CUT = re.compile(r"length|max_(output_)?tokens|model_context_window_exceeded|incomplete")
_FILTERED = re.compile(r"content_filter|refusal|guardrail|\w*safety|recitation|blocklist|\w*prohibited|spii")
_SHAPE = 'Give text, or {"text": "...", "tool_calls": [{"name": "...", "arguments": {...}}]}.'
_ID_STARTS = {"computer_call": "cu", "local_shell_call": "lsh", "shell_call": "sh", "apply_patch_call": "apc"}


class _Call(NamedTuple):
    """Attributes: `given_id`, the id that a real model's call has, which is then used as it is."""

    id: str
    name: str
    arguments: Json | str
    given_id: str = ""

    def id_after(self, start: str) -> str:
        return self.given_id or start + self.id

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


class _Said(NamedTuple):
    """What to answer, and to which request. The last three are given for a real model's reply."""

    url: str
    asked: Json
    id: str
    text: str
    calls: list[_Call]
    real_model: str = ""
    usage: Json = {}  # noqa: RUF012
    finish_reason: str = ""

    @property
    def model(self) -> str:
        return self.real_model or str(self.asked.get("model") or "edited")

    def tokens(self, *kinds: str) -> int:
        return sum(self.usage.get(f"{kind}_tokens") or 0 for kind in kinds)

    @property
    def uncached(self) -> int:
        return max(0, self.tokens("input") - self.tokens("cache_read", "cache_write"))

    def ending(self, stop: str, calls: str, cut: str, filtered: str) -> str:
        """Why the reply ended, as one of a format's words."""
        reason = self.finish_reason.lower()
        return cut if _CUT.match(reason) else filtered if _FILTERED.match(reason) else calls if self.calls else stop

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
    if not _takes_text_arguments(url, writer) and any(isinstance(arguments, str) for _, arguments in calls):
        raise DejarunError(f"in this provider's format a call's arguments are an object, and never text. {_SHAPE}")


def reply(url: str, request_body: bytes, value: object) -> Body:
    """The content type and the pieces of a reply that says `value`. Its ids depend on the request and value alone."""
    text, calls = _parts(value)
    asked = json.loads(request_body)
    id = made_up_id([asked, text, calls])
    made = [_Call(f"{id}{index}", name, arguments) for index, (name, arguments) in enumerate(calls)]
    return _writer(url)(_Said(url, asked, id, text, made))


def translated(url: str, asked: Json, real: Reply, model: str) -> Body:
    """As `reply`, for what another provider's `model` really said."""
    writer, id = _writer(url), made_up_id([asked, real.id, real.text, real.tool_calls])
    calls = []
    for index, call in enumerate(real.tool_calls):
        is_text = isinstance(call["arguments"], str) and _takes_text_arguments(url, writer)
        given = call["arguments"] if is_text else as_object(call["arguments"])
        calls.append(_Call(f"{id}{index}", call["name"], given, call["id"]))
    return writer(_Said(url, asked, id, real.text, calls, model, real.usage, real.finish_reason or ""))


def made_up_id(content: object) -> str:
    return MADE_UP + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _takes_text_arguments(url: str, writer: object) -> bool:
    return writer in (_chat, _responses, _xai) or (writer is _cohere and "/v2/" in url)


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
            "Bedrock Converse, Cohere, Ollama and xAI. Set a later step, or make this one live."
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


def _chat_call(said: _Said, call: _Call) -> Json:
    id = call.given_id or call.id[-9:]  # Mistral refuses a history with any id but one of nine letters and digits
    if said.offer(call).get("type") == "custom":
        return {"id": id, "type": "custom", "custom": {"name": call.name, "input": call.text}}
    return {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _chat(said: _Said) -> Body:
    of_turn, of_call = stand_ins(said.model) if said.calls and not said.real_model else ({}, {})
    calls = [_chat_call(said, call) | of_call for call in said.calls]
    head = {"id": f"chatcmpl-{said.id}", "created": 1, "model": said.model}
    counts: Json = {"prompt_tokens": said.tokens("input"), "completion_tokens": said.tokens("output")}
    if said.real_model:
        counts["prompt_tokens_details"] = {"cached_tokens": said.tokens("cache_read")}
        counts["completion_tokens_details"] = {"reasoning_tokens": said.tokens("reasoning")}
    usage = {"usage": counts | {"total_tokens": said.tokens("input", "output")}}
    reason = said.ending("stop", "tool_calls", "length", "content_filter")
    ending = {"index": 0, "logprobs": None, "finish_reason": reason}
    message: Json = {"role": "assistant", "content": said.text or (None if calls else "")} | of_turn
    if _is_completion(said.url):
        whole = head | usage | {"object": "text_completion", "choices": [ending | {"text": said.text}]}
        return server_sent([whole], end=(b"data: [DONE]\n\n",)) if said.asked.get("stream") else plain(whole)
    if not said.asked.get("stream"):
        choice = ending | {"message": message | ({"tool_calls": calls} if calls else {})}
        return plain(head | usage | {"object": "chat.completion", "choices": [choice]})
    head["object"] = "chat.completion.chunk"
    deltas: list[Json] = [{"role": "assistant", "content": None if calls and not said.text else ""} | of_turn]
    deltas += [{"content": said.text}] if said.text else []
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)]
    chunks = [head | {"choices": [ending | {"delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(head | {"choices": [ending | {"delta": {}}]})
    if (said.asked.get("stream_options") or {}).get("include_usage"):
        chunks.append(head | usage | {"choices": []})
    return server_sent(chunks, end=(b"data: [DONE]\n\n",))


def _call_item(said: _Said, call: _Call) -> Json:
    offer = said.offer(call)
    item = {"call_id": call.id_after("call_"), "status": "completed"}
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
    cached = {"cached_tokens": said.tokens("cache_read"), "cache_write_tokens": said.tokens("cache_write")}
    usage = {
        "input_tokens": said.tokens("input"), "input_tokens_details": cached, "output_tokens": said.tokens("output"),
        "output_tokens_details": {"reasoning_tokens": said.tokens("reasoning")},
        "total_tokens": said.tokens("input", "output"),
    }  # fmt: skip
    reason = said.ending("", "", "max_output_tokens", "content_filter")
    status = "incomplete" if reason else "completed"
    whole = {
        "id": f"resp_{said.id}", "object": "response", "created_at": 1, "model": said.model, "status": status,
        "error": None, "incomplete_details": {"reason": reason} if reason else None, "output": output, "usage": usage,
        "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
    }  # fmt: skip
    on_a_socket = said.url.startswith("ws")
    if not (said.asked.get("stream") or on_a_socket):
        return plain(whole)
    begun = {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    events: list[tuple[str, Json]] = [("created", begun), ("in_progress", begun)]
    for index, item in enumerate(output):
        events += ((kind, event | {"output_index": index}) for kind, event in _item_events(item))
    events.append((status, {"response": whole}))
    numbered = [{"type": f"response.{kind}", "sequence_number": n} | event for n, (kind, event) in enumerate(events)]
    if not on_a_socket:
        return server_sent(numbered, named=True)
    is_realtime = urlsplit(said.url).path.rstrip("/").endswith("/realtime")
    return lines(list(_realtime(said, numbered)) if is_realtime else numbered)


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
    return plain({"id": said.id, "model": said.model, "outputs": [output | ending]})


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
    blocks += (
        {"type": "tool_use", "id": c.id_after("toolu_"), "name": c.name, "input": c.arguments} for c in said.calls
    )
    usage = {"input_tokens": said.uncached, "output_tokens": said.tokens("output")}
    if said.real_model:
        usage["cache_read_input_tokens"] = said.tokens("cache_read")
        usage["cache_creation_input_tokens"] = said.tokens("cache_write")
    ending = {"stop_reason": said.ending("end_turn", "tool_use", "max_tokens", "refusal"), "stop_sequence": None}
    head = {"id": f"msg_{said.id}", "type": "message", "role": "assistant", "model": said.model, "usage": usage}
    on_bedrock = urlsplit(said.url).path.endswith("-stream")
    if not (said.asked.get("stream") or on_bedrock):
        return plain(head | ending | {"content": blocks})
    begun = head | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    events: list[Json] = [{"type": "message_start", "message": begun}]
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
        return aws_events([("chunk", {"bytes": b64encode(encoded(event)).decode()}) for event in events])
    return server_sent(events, named=True)


def _gemini(said: _Said) -> Body:
    parts: list[Json] = [{"text": said.text}] if said.text or not said.calls else []
    for call in said.calls:
        made = {"name": call.name, "args": call.arguments} | ({"id": call.given_id} if call.given_id else {})
        parts.append({"functionCall": made, "thoughtSignature": UNSIGNED})
    usage = {
        "promptTokenCount": said.tokens("input"),
        "candidatesTokenCount": max(0, said.tokens("output") - said.tokens("reasoning")),
        "totalTokenCount": said.tokens("input", "output"),
    }
    more = {"thoughtsTokenCount": said.tokens("reasoning"), "cachedContentTokenCount": said.tokens("cache_read")}
    reason = said.ending("STOP", "STOP", "MAX_TOKENS", "SAFETY")
    address = urlsplit(said.url)
    model, _, method = unquote(address.path).rpartition("/")[2].rpartition(":")
    whole = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason, "index": 0}],
        "usageMetadata": usage | {key: number for key, number in more.items() if number},
        "modelVersion": said.real_model or model or said.model.rpartition("/")[2],
        "responseId": said.id,
    }
    if not method.startswith("stream"):
        return plain(whole)
    return server_sent([whole]) if "alt=sse" in address.query else plain([whole])


def _interactions(said: _Said) -> Body:
    text = {"type": "text", "text": said.text}
    steps: list[Json] = [{"type": "model_output", "content": [text]}] if said.text or not said.calls else []
    steps += (
        {"type": "function_call", "id": c.id_after(""), "name": c.name, "arguments": c.arguments} for c in said.calls
    )
    head = {"id": f"v1_{said.id}", "object": "interaction", "model": said.model}
    usage = {f"total_{kind}_tokens": said.tokens(kind) for kind in ("input", "output")}
    usage["total_tokens"] = said.tokens("input", "output")
    ended = head | {"status": said.ending("completed", "requires_action", "incomplete", "incomplete"), "usage": usage}
    if not said.asked.get("stream"):
        return plain(ended | {"steps": steps})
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
    return server_sent([{"event_type": kind} | event for kind, event in events], end=(b"data: [DONE]\n\n",))


def _converse(said: _Said) -> Body:
    blocks: list[Json] = [{"text": said.text}] if said.text or not said.calls else []
    blocks += (
        {"toolUse": {"toolUseId": c.id_after("tooluse_"), "name": c.name, "input": c.arguments}} for c in said.calls
    )
    ending = {"stopReason": said.ending("end_turn", "tool_use", "max_tokens", "content_filtered")}
    usage = {"inputTokens": said.uncached, "outputTokens": said.tokens("output")}
    usage |= {f"cache{k}InputTokens": n for k in ("Read", "Write") if (n := said.tokens(f"cache_{k.lower()}"))}
    counts = {"usage": usage | {"totalTokens": said.tokens("input", "output")}, "metrics": {"latencyMs": 0}}
    if not urlsplit(said.url).path.endswith("-stream"):
        return plain({"output": {"message": {"role": "assistant", "content": blocks}}} | ending | counts)
    events: list[tuple[str, Json]] = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(blocks):
        at, delta = {"contentBlockIndex": index}, block
        if use := block.get("toolUse"):
            delta = {"toolUse": {"input": json.dumps(use.pop("input"))}}
            events.append(("contentBlockStart", at | {"start": block}))
        events += [("contentBlockDelta", at | {"delta": delta}), ("contentBlockStop", at)]
    return aws_events([*events, ("messageStop", ending), ("metadata", counts)])


def _ollama(said: _Said) -> Body:
    def saying(text: str, calls: list[_Call]) -> Json:
        made = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        message = {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})
        content: Json = {"response": text} if _is_completion(said.url) else {"message": message}
        return {"model": said.model, "created_at": "1970-01-01T00:00:01Z", "done": False} | content

    ending = {"done": True, "done_reason": said.ending("stop", "stop", "length", "stop")}
    ending |= {"prompt_eval_count": said.tokens("input"), "eval_count": said.tokens("output")}
    if said.asked.get("stream") is False:
        return plain(saying(said.text, said.calls) | ending)
    return lines([saying(said.text, said.calls), saying("", []) | ending])


def _cohere(said: _Said) -> Body:
    counts = {f"{kind}_tokens": said.tokens(kind) for kind in ("input", "output")}
    usage = {"billed_units": counts, "tokens": counts}
    if "messages" not in said.asked:
        return _coheres_first_api(said, usage)
    calls = [_chat_call(said, call) for call in said.calls]
    texts = [{"type": "text", "text": said.text}] if said.text or not calls else []
    ending = {"finish_reason": said.ending("COMPLETE", "TOOL_CALL", "MAX_TOKENS", "COMPLETE"), "usage": usage}
    if not said.asked.get("stream"):
        held = {key: value for key, value in {"content": texts, "tool_calls": calls}.items() if value}
        whole: Json = {"id": said.id, "message": {"role": "assistant", **held}}
        return plain(whole | ending)
    blocks: list[tuple[str, int, str, Json, Json]]  # the kind, index and field of each, its start and its delta
    blocks = [("content", 0, "content", text | {"text": ""}, {"text": said.text}) for text in texts]
    for index, call in enumerate(calls):
        start, delta = call["function"] | {"arguments": ""}, {"arguments": call["function"]["arguments"]}
        blocks.append(("tool-call", index, "tool_calls", call | {"function": start}, {"function": delta}))
    events: list[Json] = [{"type": "message-start", "id": said.id, "delta": {"message": {"role": "assistant"}}}]
    for kind, index, field, start, delta in blocks:
        events += [
            {"type": f"{kind}-start", "index": index, "delta": {"message": {field: start}}},
            {"type": f"{kind}-delta", "index": index, "delta": {"message": {field: delta}}},
            {"type": f"{kind}-end", "index": index},
        ]
    return server_sent([*events, {"type": "message-end", "delta": ending}], named=True, end=(b"data: [DONE]\n\n",))


def _coheres_first_api(said: _Said, usage: Json) -> Body:
    calls = {"tool_calls": [{"name": call.name, "parameters": call.arguments} for call in said.calls]}
    ending = {"finish_reason": said.ending("COMPLETE", "COMPLETE", "MAX_TOKENS", "ERROR_TOXIC")}
    whole: Json = {"response_id": said.id, "generation_id": said.id, "text": said.text, "meta": usage} | ending
    whole |= calls if said.calls else {}
    asked = said.asked  # a program sends this history back in its next request
    turns = [{"role": "USER", "message": asked["message"]}] if asked.get("message") else []
    turns += [{"role": "TOOL", "tool_results": asked["tool_results"]}] if asked.get("tool_results") else []
    own = {"role": "CHATBOT", "message": said.text} | (calls if said.calls else {})
    whole["chat_history"] = [*objects(asked.get("chat_history")), *turns, own]
    if not said.asked.get("stream"):
        return plain(whole)
    events: list[Json] = [{"event_type": "stream-start", "generation_id": said.id}]
    events += [{"event_type": "text-generation", "text": said.text}] if said.text else []
    events += [{"event_type": "tool-calls-generation"} | calls] if said.calls else []
    return lines([*events, {"event_type": "stream-end", "response": whole} | ending])


_WRITERS: dict[str | None, Callable[[_Said], Body]] = {
    "openai": _chat,
    "responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "interactions": _interactions,
    "converse": _converse,
    "cohere": _cohere,
    "ollama": _ollama,
    "xai": _xai,
}
