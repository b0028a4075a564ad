"""Unpacks what is compressed within some bytes: the members of a zip-based file, a PDF's streams, gzip and its like.

Each is found by its own first bytes and not through a directory, since a tape often holds an archive cut short, or in
the middle of an upload.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from dejarun._zstd.package import zstandard

MOST_BYTES = 1 << 28
_CHUNK = 1 << 10
_ZIP_MEMBER, _ZIP_HEADER = b"PK\x03\x04", 30
_ZIP_METHODS = {0: "stored", 8: "deflate", 12: "bz2", 93: "zstd"}
_MARKS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "zlib": zlib.decompressobj,
    "deflate": lambda: zlib.decompressobj(-zlib.MAX_WBITS),
    "bz2": lambda: import_module("bz2").BZ2Decompressor(),  # a Python may be built without these two
    "xz": lambda: import_module("lzma").LZMADecompressor(),
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}
_PDF_STREAM = re.compile(rb"stream\r?\n(?=x)")
_PDF_KERNING = re.compile(rb"\)\s*-?[\d.]*\s*\(")


class Part(NamedTuple):
    start: int
    end: int
    method: str
    content: bytes
    is_in_zip: bool


def _is_zlib(data: bytes) -> bool:
    return data[:1] == b"\x78" and int.from_bytes(data[:2]) % 31 == 0


def inflate(data: bytes) -> bytes | None:
    """What gzip or zlib has compressed, as far as it goes."""
    if data[:2] == b"\x1f\x8b" or _is_zlib(data):
        with suppress(zlib.error):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_BYTES) or None
    return None


def parts(data: bytes, on_unreadable: Callable[[str], object], budget: int = MOST_BYTES) -> Iterator[Part]:
    """Each compressed part, in order. `on_unreadable` hears of those that cannot be read whole."""
    left, done = budget, 0
    for start, size, method in sorted(_starts(data, on_unreadable)):
        if start < done:
            continue
        end, pieces = start, []
        if method == "stored":
            end, pieces = start - size, [data[start : start - size]]
        else:
            with suppress(Exception):  # each codec has an error class of its own
                decompressor = _DECOMPRESSORS[method]()
                while end < len(data) and left >= 0 and not getattr(decompressor, "eof", False):
                    chunk = data[end : end + _CHUNK]
                    pieces.append(decompressor.decompress(chunk, *[left + 1] * (method != "zstd")))
                    left -= len(pieces[-1])
                    end += len(chunk) - len(getattr(decompressor, "unused_data", b""))
                done = end if decompressor.eof else done
        if content := b"".join(pieces):
            done = end if method == "stored" else done
            yield Part(start, min(end, len(data)), method, content, size <= 0)
        if left < 0:
            on_unreadable(f"an archive of more than {budget >> 20} MiB")
            return


def contents(data: bytes, on_unreadable: Callable[[str], object]) -> Iterator[bytes]:
    """What is in each part. A PDF's text is also given without the spacing that cuts its words."""
    for part in parts(data, on_unreadable):
        yield part.content
        if b"TJ" in part.content and data[part.start - 1 : part.start] == b"\n":
            yield _PDF_KERNING.sub(b"", part.content)


def _places(data: bytes, mark: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(mark, at + 1)) >= 0:
        yield at


def _starts(data: bytes, on_unreadable: Callable[[str], object]) -> Iterator[tuple[int, int, str]]:
    """Where each may start; for a zip file's member its size, negated so that it sorts first, else 1; its method."""
    if _is_zlib(data):
        yield 0, 1, "zlib"
    yield from ((at - 4, 1, "bz2") for at in _places(data, b"1AY&SY") if at >= 4 and data.startswith(b"BZh", at - 4))
    for mark, method in _MARKS.items():
        yield from ((at, 1, method) for at in _places(data, mark))
    if b"%PDF-" in data:
        yield from ((found.end(), 1, "zlib") for found in _PDF_STREAM.finditer(data))
    for at in _places(data, _ZIP_MEMBER):
        version, flags, number, low, high, name, extra = (
            int.from_bytes(data[at + field : at + field + 2], "little") for field in (4, 6, 8, 18, 20, 26, 28)
        )
        if version > 100 or number > 100:  # those four bytes came by chance
            continue
        if flags & 1 or number not in _ZIP_METHODS:
            on_unreadable("a zip file that is encrypted, or compressed in an unusual way")
        else:
            size = high << 16 | low
            yield at + _ZIP_HEADER + name + extra, -size if size < len(data) else 0, _ZIP_METHODS[number]
