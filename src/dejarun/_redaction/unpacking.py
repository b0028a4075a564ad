"""Unpacks what is compressed within some bytes: the members of a zip-based file, a PDF's streams, gzip and its like.

Each is found by its own first bytes and not through a directory, since a tape often holds an archive cut short, or in
the middle of an upload.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from dejarun._redaction.known_secrets import MOST_PACKED
from dejarun._redaction.words import places
from dejarun._zstd.package import zstandard

_MOST_UNPACKED = 4 * MOST_PACKED  # bytes of all the parts together, which bounds the time that a bomb takes
_CHUNK = 1 << 10
_ZIP_MEMBER, _ZIP_HEADER = b"PK\x03\x04", 30
_ZIP_METHODS = {0: "stored", 8: "deflate", 12: "bz2", 14: "lzma", 93: "zstd", 95: "xz"}
_MARKS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "zlib": zlib.decompressobj,
    "deflate": lambda: zlib.decompressobj(-zlib.MAX_WBITS),
    "bz2": lambda: import_module("bz2").BZ2Decompressor(),  # a Python may be built without these three
    "xz": lambda: import_module("lzma").LZMADecompressor(),
    "lzma": lambda: import_module("lzma").LZMADecompressor(),
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}
_PDF_STREAM = re.compile(rb"stream\r?\n(?=x)")
_PDF_KERNING = re.compile(rb"\)\s*-?[\d.]*\s*\(")


class Part(NamedTuple):
    """A compressed stretch. If it cannot be read whole, `unreadable` says what it is, and `content` has its start."""

    start: int
    end: int
    method: str
    content: bytes
    is_in_zip: bool
    unreadable: str = ""


def _is_zlib(data: bytes) -> bool:
    return data[:1] == b"\x78" and int.from_bytes(data[:2]) % 31 == 0


def inflate(data: bytes) -> bytes | None:
    """What gzip or zlib has compressed, as far as it goes."""
    if data[:2] == b"\x1f\x8b" or _is_zlib(data):
        with suppress(zlib.error):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_PACKED) or None
    return None


def parts(data: bytes) -> Iterator[Part]:
    """Each compressed part, in order."""
    left, done = _MOST_UNPACKED, 0
    for start, size, method in sorted(_starts(data)):
        if start < done:
            continue
        if method in ("encrypted", "unusual"):
            what = "encrypted" if method == "encrypted" else "compressed in an unusual way"
            yield Part(start, min(start - size, len(data)), method, b"", True, f"a zip file that is {what}")
            continue
        if method == "stored":
            content, end, is_whole = data[start : start - size], start - size, True
        else:
            stop = start - size if method == "lzma" and size else len(data)  # LZMA need not mark its own end
            content, end, is_whole = _unpack(data, start, stop, method, most := min(left, MOST_PACKED))
            if len(content) > most:
                too_much = f"an archive of more than {(MOST_PACKED if most < left else _MOST_UNPACKED) >> 20} MiB"
                yield Part(start, len(data), method, content, size <= 0, too_much)
                return
            left -= len(content)
        done = end if is_whole else done
        if content:
            yield Part(start, min(end, len(data)), method, content, size <= 0)


def _unpack(data: bytes, start: int, stop: int, method: str, most: int) -> tuple[bytes, int, bool]:
    """Returns a part's content, to just over `most` bytes; where the part ends; and whether that is its own end."""
    end, content, is_whole = start, bytearray(), False
    with suppress(Exception):  # each codec has an error class of its own
        decompressor = _DECOMPRESSORS[method]()
        if method == "lzma":  # zip has 4 bytes before the 5 of properties; an .lzma file has a size after them
            decompressor.decompress(data[start + 4 : (end := start + 9)] + b"\xff" * 8)
        while end < min(stop, len(data)) and len(content) <= most and not is_whole:
            chunk = data[end : min(end + _CHUNK, stop)]
            content += decompressor.decompress(chunk, *[most - len(content) + 1] * (method != "zstd"))
            end += len(chunk) - len(getattr(decompressor, "unused_data", b""))
            is_whole = decompressor.eof
    return bytes(content), end, is_whole


def contents(data: bytes, on_unreadable: Callable[[str], object]) -> Iterator[bytes]:
    """What is in each part. A PDF's text is also given without the spacing that cuts its words."""
    for part in parts(data):
        if part.unreadable:
            on_unreadable(part.unreadable)
        yield part.content
        if b"TJ" in part.content and data[part.start - 1 : part.start] == b"\n":
            yield _PDF_KERNING.sub(b"", part.content)


def _starts(data: bytes) -> Iterator[tuple[int, int, str]]:
    """Where each may start; for a zip file's member its size, negated so that it sorts first, else 1; its method."""
    if _is_zlib(data):
        yield 0, 1, "zlib"
    yield from ((at - 4, 1, "bz2") for at in places(data, b"1AY&SY") if at >= 4 and data.startswith(b"BZh", at - 4))
    for mark, method in _MARKS.items():
        yield from ((at, 1, method) for at in places(data, mark))
    if b"%PDF-" in data:
        yield from ((found.end(), 1, "zlib") for found in _PDF_STREAM.finditer(data))
    for at in places(data, _ZIP_MEMBER):
        version, flags, number, low, high, name, extra = (
            int.from_bytes(data[at + field : at + field + 2], "little") for field in (4, 6, 8, 18, 20, 26, 28)
        )
        if version > 100 or number > 100:  # those four bytes came by chance
            continue
        size, method = high << 16 | low, "encrypted" if flags & 1 else _ZIP_METHODS.get(number, "unusual")
        if method == "unusual" and min(data[at + _ZIP_HEADER : at + _ZIP_HEADER + name], default=0) < ord(" "):
            continue  # with no name, it is no member either
        yield at + _ZIP_HEADER + name + extra, -size if size < len(data) else 0, method
