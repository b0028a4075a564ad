"""Splits a body into its JSON events, however it is framed. The bytes decide, as headers are often wrong or lost."""

import re
import struct
import zlib
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

from dejarun._providers.parts import DECODER, Json, mapping, objects, string

_LINE_END = re.compile(r"\r\n|\r|\n")  # splitlines also cuts at U+2028, which JSON strings may hold
_BETWEEN = re.compile(r"[\s,]*")
_HEADER_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def events(body: bytes) -> list[Json]:
    """The objects of plain JSON, a JSON array, JSON lines, server-sent events or an AWS event stream.

    A stream that was cut gives its whole events.

    Raises:
        ValueError: A stream is damaged before its end.
    """
    if len(body) >= 12 and zlib.crc32(body[:8]) == int.from_bytes(body[8:12]):
        return list(_aws(body))
    text = body.decode("utf-8-sig", "replace").lstrip()
    return objects(list(_values(text))) if text.startswith(("{", "[")) else list(_server_sent(text))


def _values(text: str) -> Iterator[Any]:
    at = int(text.startswith("["))
    while True:
        gap = _BETWEEN.match(text, at)
        try:
            value, at = DECODER.raw_decode(text, gap.end() if gap else at)
        except ValueError:
            return
        yield value


def _server_sent(text: str) -> Iterator[Json]:
    name, broken = "", False
    data: list[str] = []
    for line in (*_LINE_END.split(text), ""):
        if line.startswith("data:"):
            data.append(line[5:].strip())
        elif line.startswith("event:"):
            name = line[6:].strip()
        elif not line:
            payload = "\n".join(data)
            found = objects(list(_values(payload)))
            if found and broken:
                raise ValueError("an event amid the stream is not JSON")
            broken = broken or (payload.startswith("{") and not found)
            if name == "error" and not any(event.get("error") for event in found):
                found = [{"error": found[0] if found else payload or "error"}]
            yield from ({"type": name} | event if name else event for event in found)
            name, data = "", []
        elif (data or line.startswith("{")) and not line.startswith((":", "id:", "retry:")):
            data.append(line)  # Gemini ends a failing stream with bare JSON


def _aws(body: bytes) -> Iterator[Json]:
    at = 0
    while at + 16 <= len(body):
        size, header_size = struct.unpack_from(">II", body, at)
        if size < 16 + header_size or at + size > len(body):
            return
        headers = _aws_headers(body[at + 12 : at + 12 + header_size])
        payload = mapping(next(_values(body[at + 12 + header_size : at + size - 4].decode(errors="replace")), None))
        at += size
        if kind := headers.get(":exception-type") or headers.get(":error-code"):
            yield {"error": {"message": headers.get(":error-message")} | payload | {"type": kind}}
        elif headers.get(":event-type") == "chunk":
            yield from objects(list(_values(b64decode(string(payload.get("bytes"))).decode(errors="replace"))))
        else:
            yield {headers.get(":event-type", ""): payload}


def _aws_headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        end = at + 1 + data[at]
        name, kind, at = data[at + 1 : end].decode(), data[end], end + 1
        if kind in _HEADER_SIZES:
            at += _HEADER_SIZES[kind]
        else:
            end = at + 2 + int.from_bytes(data[at : at + 2])
            headers[name], at = data[at + 2 : end].decode(errors="replace"), end
    return headers
