"""Frames JSON events as a reply's body. `framing.py` is the way back."""

import json
import struct
import zlib

from dejarun._providers.parts import Json

Body = tuple[str, list[bytes]]  # a content type, and the pieces


def encoded(data: object) -> bytes:
    return json.dumps(data).encode()


def plain(data: object) -> Body:
    return "application/json", [encoded(data)]


def server_sent(events: list[Json], named: bool = False, end: tuple[bytes, ...] = ()) -> Body:
    heads = [f"event: {event['type']}\n".encode() if named else b"" for event in events]
    pieces = [b"%bdata: %b\n\n" % (head, encoded(event)) for head, event in zip(heads, events, strict=True)]
    return "text/event-stream", [*pieces, *end]


def aws_events(events: list[tuple[str, Json]]) -> Body:
    pieces = []
    for kind, payload in events:
        fields = {b":event-type": kind.encode(), b":content-type": b"application/json", b":message-type": b"event"}
        head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
        content = encoded(payload)
        prelude = struct.pack(">II", 16 + len(head) + len(content), len(head))
        message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + content
        pieces.append(message + struct.pack(">I", zlib.crc32(message)))
    return "application/vnd.amazon.eventstream", pieces


def lines(events: list[Json]) -> Body:
    return "application/x-ndjson", [encoded(event) + b"\n" for event in events]
