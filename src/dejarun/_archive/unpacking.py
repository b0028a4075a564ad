"""Unpacks what is compressed within some bytes: the members of a zip-based file, a PDF's streams, gzip and its like.

Each is found by its own first bytes and not through a directory, since a tape often holds an archive cut short, or in
the middle of an upload.
"""

from __future__ import annotations

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dejarun._tape.zstd import zstandard

MOST_BYTES = 1 << 28
_CHUNK = 1 << 12
_ZIP_MEMBER, _ZIP_HEADER = b"PK\x03\x04", 30
_STORED, _DEFLATED = 0, 8
_BY_FIRST_BYTES: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b\x08": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    b"\xfd7zXZ\0": lzma.LZMADecompressor,
    b"\x28\xb5\x2f\xfd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}
_PDF_STREAM = re.compile(rb"stream\r?\n(?=x)")
_PDF_KERNING = re.compile(rb"\)\s*-?[\d.]*\s*\(")


def _is_zlib(data: bytes) -> bool:
    return data[:1] == b"\x78" and int.from_bytes(data[:2]) % 31 == 0


def inflate(data: bytes) -> bytes | None:
    """What gzip or zlib has compressed, as far as it goes."""
    if data[:2] == b"\x1f\x8b" or _is_zlib(data):
        with suppress(zlib.error):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_BYTES) or None
    return None


def parts(data: bytes, on_unreadable: Callable[[str], object]) -> Iterator[bytes]:
    """The content of each compressed part. `on_unreadable` hears of those that cannot be read whole."""
    budget = MOST_BYTES
    for start, decompressor in _starts(data, on_unreadable):
        pieces = []
        with suppress(zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError, EOFError):
            for at in range(start, len(data), _CHUNK):
                pieces.append(decompressor.decompress(data[at : at + _CHUNK]))
                if (budget := budget - len(pieces[-1])) < 0 or getattr(decompressor, "eof", False):
                    break
        yield (content := b"".join(pieces))
        if b"TJ" in content and data[start - 1 : start] == b"\n":
            yield _PDF_KERNING.sub(b"", content)
        if budget < 0:
            on_unreadable(f"an archive of more than {MOST_BYTES >> 20} MiB")
            return


def _places(data: bytes, mark: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(mark, at + 1)) >= 0:
        yield at


def _starts(data: bytes, on_unreadable: Callable[[str], object]) -> Iterator[tuple[int, Any]]:
    if _is_zlib(data):
        yield 0, zlib.decompressobj()
    if data.startswith(b"BZh"):
        yield 0, bz2.BZ2Decompressor()
    for mark, make in _BY_FIRST_BYTES.items():
        yield from ((at, make()) for at in _places(data, mark))
    if b"%PDF-" in data:
        yield from ((found.end(), zlib.decompressobj()) for found in _PDF_STREAM.finditer(data))
    for at in _places(data, _ZIP_MEMBER):
        version, flags, method, name, extra = (
            int.from_bytes(data[at + field : at + field + 2], "little") for field in (4, 6, 8, 26, 28)
        )
        if version > 100 or method > 100:  # those four bytes came by chance
            continue
        if flags & 1 or method not in (_STORED, _DEFLATED):
            on_unreadable("a zip file that is encrypted, or compressed in an unusual way")
        elif method == _DEFLATED:
            yield at + _ZIP_HEADER + name + extra, zlib.decompressobj(-zlib.MAX_WBITS)
