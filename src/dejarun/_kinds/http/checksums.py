"""Makes a response's checksum headers fit its redacted body, so that a client which checks them accepts it."""

import hashlib
import re
import zlib
from binascii import b2a_base64
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from dejarun._redaction import http
from dejarun._redaction.redactor import placeholder_spans
from dejarun._tape.pieces import Pieces
from dejarun._tape.reader import Recording
from dejarun._tape.records import Begin, Output

_IN_BASE64 = (b"UkVEQUNURU", b"JFREFDVEVE", b"SRURBQ1RFR")  # the word of a placeholder, at each offset
_LISTED = re.compile(r"([\w-]+)=(:?)([\w+/]+=*)")  # `crc32c=AAAA==, md5=...` and `sha-256=:...:`
_LISTS = ("digest", "content-digest", "repr-digest", "x-goog-hash")


@cache
def _crc_table(polynomial: int) -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ polynomial * (entry & 1) for entry in table]
    return table


def _crc(polynomial: int, size: int, data: bytes) -> bytes:
    table = _crc_table(polynomial)
    value = ones = (1 << 8 * size) - 1
    for byte in data:
        value = value >> 8 ^ table[(value ^ byte) & 255]
    return (value ^ ones).to_bytes(size)


def _hash(name: str, data: bytes) -> bytes:
    return hashlib.new(name, data, usedforsecurity=False).digest()


_ALGORITHMS: dict[str, Callable[[bytes], bytes]] = {
    "crc32": lambda data: zlib.crc32(data).to_bytes(4),
    "crc32c": partial(_crc, 0x82F63B78, 4),
    "crc64nvme": partial(_crc, 0x9A6C9329AC4BC9B5, 8),
    "sha": partial(_hash, "sha1"),
    **{name: partial(_hash, name) for name in ("md5", "sha1", "sha256", "sha512")},
}


def _like(recorded: str, algorithm: str, body: bytes) -> str:
    """The checksum of `body`, in hex or base64 as `recorded` is. That stays if it is not such a checksum."""
    if (compute := _ALGORITHMS.get(algorithm.lower().replace("-", ""))) is None:
        return recorded
    digest = compute(body)
    if len(recorded) == 2 * len(digest) and re.fullmatch(r"[0-9a-fA-F]+", recorded):
        return digest.hex().upper() if recorded.isupper() else digest.hex()
    encoded = b2a_base64(digest, newline=False).decode()
    return encoded if len(encoded) == len(recorded) else recorded


def refitted(name: str, value: str, body: bytes) -> str:
    """The value of a header, as it would be for `body`."""
    if (name := name.lower()) in _LISTS:
        return _LISTED.sub(lambda item: f"{item[1]}={item[2]}{_like(item[3], item[1], body)}", value)
    if name == "etag":
        return re.sub(r'(?<![^"])[0-9a-fA-F]{32}(?![^"])', lambda tag: _like(tag[0], "md5", body), value)
    return _like(value, name.rpartition("-")[2], body)


def fitted_to_body(answers: list[Any], recording: Recording) -> list[Any]:
    """A response's answers and rows of pieces. If its body holds a placeholder, its head has other checksums."""
    head = [each for each in answers if http.is_op(each.op, "head") and each.value][-1]
    rows = (each for each in answers if http.is_op(each.op, "body"))
    pieces = (piece for row in rows for piece in (row.values() if type(row) is Pieces else [row.value]))
    body = b"".join(piece for piece in pieces if isinstance(piece, bytes))
    decoded = http.decode_body(head.value["headers"], body)
    if not (placeholder_spans(decoded) or any(word in decoded for word in _IN_BASE64)):
        return answers
    headers = [
        [name, value if name.lower() == "etag" and _is_used(recording, value) else refitted(name, value, body)]
        for name, value in head.value["headers"]
    ]
    return [each._replace(value=head.value | {"headers": headers}) if each is head else each for each in answers]


def _is_used(recording: Recording, etag: str) -> bool:
    """Whether the program printed this tag or passed it on, and so took it for a version, not a checksum."""
    tag = etag.strip('"')
    output = b"".join(record.data for record in recording.packed if type(record) is Output)
    requests = (recording.request(record) for record in recording.packed if type(record) is Begin and record.numbered)
    return tag.encode() in output or any(tag in repr(request) for request in requests)
