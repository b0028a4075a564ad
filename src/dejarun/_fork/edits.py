"""The answers that `--set` and `--default` put in place of a tape's."""

from __future__ import annotations

import dataclasses
import json
from contextlib import suppress
from typing import Any

from dejarun._engine.changes import is_model
from dejarun._engine.replay.tape_index import Entry
from dejarun._engine.seam import Call
from dejarun._providers import rewrite
from dejarun._redaction import http
from dejarun._tape.records import Answer, Begin
from dejarun._values import Data, values

Answers = list[tuple[str, Data]]


def entry_for(call: Call, value: Data, original: Entry | None, sample: Data = None) -> Entry:
    """A crossing that gives `value`, at the place in the order of the one that it replaces.

    Args:
        sample: Some recorded result of the same tool, whose type the value should have.
    """
    begin = original.begin if original else Begin(-1, 0, call.kind, call.name, call.request, None, 0, True)
    recorded = original.answers if original else []
    answers = _answers(call, value, [answer for answer, _ in recorded], sample)
    entry = Entry(begin, original is not None)
    entry.used = entry.over = True
    entry.sent = original.sent if original else []
    places = [(answer.position, event) for answer, event in recorded if answer.op not in ("sent", "close")]
    for index, (op, data) in enumerate(answers):
        last = index == len(answers) - 1
        position, event = places[-1 if last else 0] if places else (None, None)
        entry.answers.append((Answer(begin.id, op, data, None, 0, position, last), event))
    return entry


def _text(value: Any) -> bytes:
    return value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()


def _answers(call: Call, stored: Data, recorded: list[Answer], sample: Data) -> Answers:
    value = values.load(stored)
    first = next((answer.value for answer in recorded if answer.op == "result" and isinstance(answer.value, dict)), {})
    if call.kind == "http":
        return _reply(call, value, recorded)
    if call.kind == "tool":
        if any(answer.op == "item" for answer in recorded):
            items = value if isinstance(value, list) else [value]
            return [*(("item", values.dump(item)) for item in items), ("result", None)]
        return [("result", values.dump(_shaped_like(value, sample)))]
    if call.kind == "call":
        return [("result", {"value": values.dump(_shaped_like(value, first.get("value")))})]
    if call.kind == "input":
        line = _text(value).removesuffix(b"\n")
        return [
            ("result", {"stdin": line + b"\n", "terminal": line.decode()}.get(call.name, {"password": line.decode()}))
        ]
    if call.kind == "db":
        head = {"columns": None, "rowcount": -1, "lastrowid": None, "in_transaction": False, "total_changes": 0}
        return [("result", head | first | {"rows": value})]
    content = _text(value)
    head = {"number": -1, "block": 4096, "folder": False, "stream": False, "seekable": True, "terminal": False}
    return [("result", head | first | {"size": len(content)}), ("content", content), ("content", None)]


def _reply(call: Call, value: Any, recorded: list[Answer]) -> Answers:
    if is_model(call.kind, call.request):
        body = http.decode_body(call.request["headers"], call.request["body"])
        content_type, pieces = rewrite.reply(call.request["url"], body, value)
    else:
        content_type, pieces = "text/plain" if isinstance(value, str) else "application/json", [_text(value)]
    headers = [["content-type", content_type], ["content-length", str(sum(map(len, pieces)))]]
    head = {"status": 200, "reason": "OK", "version": "HTTP/1.1", "headers": headers}
    client = call.request["extra"].get("client", "")
    pushed = "response." if client in ("aiohttp", "websocket on a loop") else ""
    sent: Answers = [("sent", None)] if client == "http.client" else []
    end = [] if client.startswith("websocket") else [None]  # there a reply's last message ends it
    return [*sent, (f"{pushed}head", head), *((f"{pushed}body", piece) for piece in (*pieces, *end))]


def _shaped_like(value: Any, sample: Data) -> Any:
    """JSON from a command line, as the model or dataclass that the code expects."""
    like: Any = None
    with suppress(values.Unloadable):
        like = values.load(sample)
    if type(value) not in (dict, list, str, int, float, bool):
        return value
    if type(like).__name__ == "CallToolResult" and not (isinstance(value, dict) and "content" in value):
        structured = value if isinstance(value, dict) else {"result": value}
        value = {"content": [{"type": "text", "text": _text(value).decode()}], "structuredContent": structured}
        return like.model_validate(value)
    if isinstance(value, dict):
        if hasattr(like, "model_validate"):
            return like.model_validate(dict(like) | value)
        if dataclasses.is_dataclass(like) and not isinstance(like, type):
            return dataclasses.replace(like, **value)
    return value
