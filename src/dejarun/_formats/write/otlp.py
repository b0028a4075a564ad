"""A tape as one trace in OTLP JSON, by the GenAI conventions. `dejarun.*` attributes hold what those cannot."""

import json
import math
import os
from collections.abc import Iterator
from hashlib import sha256
from urllib.parse import urlsplit

from dejarun import __version__
from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._errors import say
from dejarun._formats.read import conventions
from dejarun._formats.read.coerce import as_text, instant, integer
from dejarun._formats.write import jsonl
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_INTERNAL, _CLIENT = 1, 3
_ERROR = 2
LARGE = 20 << 20  # bytes
_PROVIDERS = {
    "azure": "azure.ai.openai", "bedrock": "aws.bedrock", "gemini": "gcp.gemini", "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai", "xai": "x_ai",
}  # fmt: skip
_FINISH = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "safety", "refusal"), "content_filter"),
}
# The conventions' name of a parameter -> its type, and the providers' other names for it.
_PARAMS: dict[str, tuple[type, tuple[str, ...]]] = {
    "temperature": (float, ()),
    "top_p": (float, ("topP",)),
    "top_k": (float, ("topK",)),
    "frequency_penalty": (float, ("frequencyPenalty",)),
    "presence_penalty": (float, ("presencePenalty",)),
    "max_tokens": (int, ("max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")),
    "seed": (int, ("random_seed",)),
    "stream": (bool, ()),
    "stop_sequences": (list, ("stop", "stopSequences")),
}


def export(tape: Tape) -> Iterator[str]:
    """One `ExportTraceServiceRequest`, on one line, in small pieces. A tape always gets the same ids."""
    size = 0
    for piece in _pieces(tape):
        size += len(piece)
        yield piece
    if size > LARGE:
        say(
            f"this export is {size / 1e6:,.0f} MB, since each model span repeats the history before it. "
            "A collector may refuse so much in one request. The tape is far smaller, and `dejarun view` reads it."
        )


def _pieces(tape: Tape) -> Iterator[str]:
    trace = sha256(as_text(tape.id).encode(errors="replace")).hexdigest()[:32]
    command = [as_text(word) for word in listed(tape.header.get("command"))]
    script = next((os.path.basename(word) for word in command if word.endswith(".py")), "agent")
    service = os.path.basename(as_text(tape.header.get("project"))) or "dejarun"
    resource = json.dumps({"attributes": _attributes({"service.name": service})})
    scope = json.dumps({"name": "dejarun", "version": __version__})
    yield f'{{"resourceSpans": [{{"resource": {resource}, "scopeSpans": [{{"scope": {scope}, "spans": ['

    moments = [tape.header.get("started"), *(time for step in tape.steps for time in (step.started, step.ended))]
    times = [time for moment in moments if (time := instant(moment))] or [0]
    outcome = tape.outcome
    ending = "the tape is incomplete" if outcome.exit_code is None else f"exit {outcome.exit_code}"
    error = (outcome.exception or {"type": "_OTHER", "message": ending}) if outcome.failed else None
    models = (step for step in tape.steps if isinstance(step, ModelStep))
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": next(map(_provider, models), "unknown"),
        "gen_ai.agent.name": script,
        "dejarun.run": jsonl.summary(tape),
        **{f"dejarun.label.{name}": value for name, value in tape.labels.items()},
    }
    root = _span(trace, 0, f"invoke_agent {script}", _INTERNAL, min(times), max(times), attributes, error)
    yield json.dumps(root)
    history = _History()
    for step in tape.steps:
        name, kind, attributes = _describe(step)
        started = instant(step.started) or min(times)
        span = _span(trace, step.n or 0, name, kind, started, instant(step.ended) or max(times), attributes, step.error)
        attributes = span.pop("attributes")
        yield ", " + json.dumps(span | {"parentSpanId": _span_id(trace, step.inside or 0)})[:-1] + ', "attributes": ['
        if isinstance(step, ModelStep):
            yield from history.attribute(step.messages)
            yield ", "
        yield json.dumps(attributes)[1:] + "}"
    yield "]}]}]}\n"


class _History:
    """Writes a prompt message by message, so that no text as long as the whole prompt is ever built."""

    def __init__(self) -> None:
        self._latest: list[tuple[dict[str, Data], str]] = []  # a prompt mostly begins with the one before

    def attribute(self, messages: list[dict[str, Data]]) -> Iterator[str]:
        yield '{"key": "gen_ai.input.messages", "value": {"stringValue": "['
        for at, message in enumerate(messages):
            if at >= len(self._latest) or self._latest[at][0] is not message:
                self._latest[at : at + 1] = [(message, json.dumps(_text(_message(message)))[1:-1])]
            yield (", " if at else "") + self._latest[at][1]
        yield ']"}}'


def _span_id(trace: str, n: int) -> str:
    return sha256(f"{trace} {n}".encode()).hexdigest()[:16]


def _span(
    trace: str, n: int, name: str, kind: int, started: int, ended: int, attributes: dict[str, Data], error: Data
) -> dict[str, Data]:
    return {
        "traceId": trace,
        "spanId": _span_id(trace, n),
        "name": _text(name),
        "kind": kind,
        "startTimeUnixNano": str(started * 1000),
        "endTimeUnixNano": str(max(started, ended) * 1000),
        "attributes": _attributes(attributes | {"error.type": error and (error.get("type") or "_OTHER")}),
        "status": {"code": _ERROR, "message": _text(error.get("message"))} if error else {},
    }


def _text(value: Data) -> str:
    """Protobuf's strings are UTF-8, which has no lone surrogates."""
    return as_text(value).encode(errors="backslashreplace").decode()


def _attributes(attributes: dict[str, Data]) -> list[Data]:
    return [{"key": _text(key), "value": _value(value)} for key, value in attributes.items() if value is not None]


def _value(value: Data) -> dict[str, Data]:
    """A tuple is an array. Lists and objects are written as JSON, which every backend can show."""
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int) and value.bit_length() < 64:
        return {"intValue": str(value)}
    if isinstance(value, float) and math.isfinite(value):
        return {"doubleValue": value}
    if isinstance(value, tuple):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {"stringValue": _text(value)}


def _describe(step: Step) -> tuple[str, int, dict[str, Data]]:
    own = {field: getattr(step, field) for field in ("n", "kind", "name", "site", "answered", "ended")}
    file, _, line = (step.site or "").rpartition(":")
    common = {"code.file.path": file or None, "code.line.number": integer(line), "dejarun.step": own}
    if isinstance(step, ModelStep):
        attributes = _model(step)
        own |= {"provider": step.provider or None, "finish_reason": step.finish_reason, "usage": step.usage}
        name = f"{attributes['gen_ai.operation.name']} {step.requested_model or ''}".strip()
        return name, _CLIENT, attributes | common
    if isinstance(step, ToolStep):
        result = step.result
        # The conventions' attribute cannot tell a number, or text that holds JSON, from its spelling.
        own |= {"hosted": True, "asked_by": step.asked_by} if step.hosted else {}
        own |= {"derived": step.derived} | ({} if isinstance(result, dict | list) else {"result": result})
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": step.name,
            "gen_ai.tool.call.id": step.call_id,
            "gen_ai.tool.call.arguments": as_text(step.arguments),
            "gen_ai.tool.call.result": None if result is None else as_text(result),
        }
        return f"execute_tool {step.name}", _INTERNAL, attributes | common
    request = step.request
    own |= {"request": request, "response": step.response}
    if step.kind != "http":
        return f"{step.kind} {step.name}", _INTERNAL, common
    attributes = {
        "http.request.method": request.get("method"),
        "url.full": request.get("url"),
        "server.address": _host(as_text(request.get("url"))),
        "http.response.status_code": step.status,
    }
    return step.name, _CLIENT, attributes | common


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _provider(step: ModelStep) -> str:
    return _PROVIDERS.get(step.provider, step.provider) or "unknown"


def _model(step: ModelStep) -> dict[str, Data]:
    reason = "tool_call" if step.tool_calls else _FINISH.get((step.finish_reason or "").lower(), "stop")
    reply = _message(step.reply_message) | {"finish_reason": "error" if step.error else reason}
    said = step.text or step.reasoning or step.tool_calls or (step.answered and not step.error)
    return {
        "gen_ai.operation.name": {"embeddings": "embeddings", "completion": "text_completion"}.get(step.name, "chat"),
        "gen_ai.provider.name": _provider(step),
        "gen_ai.request.model": step.requested_model,
        **dict(_params(step.params)),
        "gen_ai.response.model": step.model,
        "gen_ai.response.finish_reasons": (step.finish_reason,) if step.finish_reason else None,
        **{names[0]: step.usage.get(key) for key, names in conventions.USAGE.items()},
        "gen_ai.output.messages": [reply] if said and step.name != "embeddings" else None,
        "gen_ai.tool.definitions": [{"type": "function"} | tool for tool in step.tools] or None,
        "dejarun.params": step.params,
        "dejarun.other_prompt": step.other_prompt,
    }


def _params(params: dict[str, Data]) -> Iterator[tuple[str, Data]]:
    flat = params | mapping(first(params, "generationConfig", "inferenceConfig", "options"))
    for name, (kind, others) in _PARAMS.items():
        value = first(flat, name, *others)
        if kind is list and value:
            yield f"gen_ai.request.{name}", tuple(map(as_text, listed(value)))
        elif kind is not list and isinstance(value, int | float) and abs(value) < 1 << 63:
            yield f"gen_ai.request.{name}", kind(value)


def _message(message: dict[str, Data]) -> dict[str, Data]:
    named = {key: message[key] for key in ("name", "is_error") if message.get(key)}
    attachments = [{"type": "attachment"} | mapping(each) for each in message.get("attachments", ())]
    if message.get("role") == "tool":
        result = {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": message.get("content")}
        return {"role": "tool", "parts": [result | named | ({"attachments": attachments} if attachments else {})]}
    texts = (("reasoning", message.get("reasoning")), ("text", message.get("content")))
    parts = [{"type": kind, "content": text} for kind, text in texts if text]
    parts += [{"type": "tool_call"} | call for call in message.get("tool_calls", ())]
    return {"role": message.get("role"), "parts": parts + attachments} | named
