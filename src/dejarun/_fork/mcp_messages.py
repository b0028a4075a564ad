"""Reads and renumbers the JSON-RPC messages of MCP."""

import json
from typing import Any

from dejarun._values import Data


def parsed(data: bytes) -> dict[str, Any]:
    try:
        message = json.loads(data) if b'"jsonrpc"' in data else None
    except ValueError:
        return {}
    return message if isinstance(message, dict) and "jsonrpc" in message and "id" in message else {}


def message_of(request: dict[str, Data]) -> dict[str, Any]:
    """The numbered JSON-RPC request in an HTTP call, or nothing."""
    message = parsed(request["body"]) if isinstance(request["body"], bytes) else {}
    return message if isinstance(message.get("method"), str) else {}


def tool_called(message: dict[str, Any]) -> str | None:
    params = message.get("params")
    return params.get("name") if message.get("method") == "tools/call" and isinstance(params, dict) else None


def with_id(body: bytes, old: Data, new: Data) -> bytes:
    """A reply, plain or of server-sent events, that answers request `new` in place of `old`."""

    def changed(data: bytes) -> bytes:
        message = parsed(data)
        is_reply = message and message["id"] == old and "method" not in message
        return json.dumps(message | {"id": new}).encode() + data[len(data.rstrip()) :] if is_reply else data

    if parsed(body):
        return changed(body)
    return b"".join(b"data:" + changed(line[5:]) if line[:5] == b"data:" else line for line in body.splitlines(True))
