"""The tools that a request offers, read without parsing its whole history."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

_LISTS = (b'"tools"', b'"functions"')  # inside a string these quotes would be escaped
UNLISTED: Collection[str] = frozenset()  # the fields of a schema that does not list them, and so allows any
_START = re.compile(rb"\s*:\s*(?=\[)")


def read(body: bytes) -> tuple[bytes, dict[str, Collection[str]]] | None:
    """The list as it stands in the body, and each tool's name with the fields of its schema."""
    for key in _LISTS:
        at = len(body)
        while (at := body.rfind(key, 0, at)) >= 0:
            if (start := _START.match(body, at + len(key))) is None:
                continue
            text = body[start.end() :].decode(errors="surrogateescape")
            try:
                listed, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                continue
            if tools := dict(_tools(listed)):
                return text[:end].encode(errors="surrogateescape"), tools
    return None


def _parsed(schema: Any) -> Any:
    """xAI takes a schema as text."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        return None


def _tools(listed: Any) -> Iterator[tuple[str, Collection[str]]]:
    for entry in listed if isinstance(listed, list) else ():
        if not isinstance(entry, dict):
            continue
        for group in ("functionDeclarations", "function_declarations", "tools"):
            yield from _tools(entry.get(group))
        tool = entry.get("function") or entry.get("toolSpec") or entry.get("custom") or entry
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            schemas = (_parsed(value) for key, value in tool.items() if key.startswith(("parameters", "input")))
            schema: Any = next((each.get("json", each) for each in schemas if isinstance(each, dict)), {})
            fields = schema.get("properties") if isinstance(schema, dict) else None
            yield tool["name"], tuple(fields) if isinstance(fields, dict) else UNLISTED
