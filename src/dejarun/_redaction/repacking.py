"""Redacts what is compressed within some bytes, and keeps their length, so that every offset and size holds."""

import zlib
from collections.abc import Callable, Iterator
from importlib import import_module

from dejarun._redaction import unpacking
from dejarun._redaction.known_secrets import ARCHIVE_CURE, MOST_PACKED, Traces
from dejarun._zstd.package import zstandard

_DEEPEST = 4
_WINDOW_BITS = {"gzip": 31, "zlib": 15, "deflate": -15}
_REPACKED = f"an archive held a secret, and is packed again without it, so its own bytes differ. {ARCHIVE_CURE}"
_WITHHELD = f"an archive held a secret and did not fit without it, so that part is left off the tape. {ARCHIVE_CURE}"


def redacted(data: bytes, hide: Callable[[bytes], bytes], traces: Traces) -> bytes:
    """`data` with `hide` applied to the content of each part. It is the same object if nothing changed."""
    left = 4 * MOST_PACKED  # bytes of the archives within archives

    def within(data: bytes, depth: int) -> bytes:
        nonlocal left
        result = None
        for part in unpacking.parts(data):
            if part.method == "encrypted":
                continue
            left -= len(part.content) if depth else 0
            if part.unreadable or depth >= _DEEPEST or (depth and left < 0):
                traces.note_blanked(part.unreadable or "an archive within an archive")
                result = result or bytearray(data)
                # A member whose size is not given ahead of it may reach to the end.
                end = len(data) if part.end == part.start or left < 0 else part.end
                result[part.start : end] = bytes(end - part.start)
                if end == len(data):
                    break
                continue
            content = hide(within(part.content, depth + 1))
            traces.note_joined(content)
            if content == part.content:
                continue
            result, size = result or bytearray(data), part.end - part.start
            packed = next((each for each in _packings(part.method, content) if len(each) <= size), None)
            traces.notes[_WITHHELD if packed is None else _REPACKED] = None
            result[part.start : part.end] = _padded(part.method, packed or b"", size)
            if part.is_in_zip:  # before each of its sizes, here and in the directory, is its checksum
                old, new = (zlib.crc32(each).to_bytes(4, "little") for each in (part.content, content))
                for after in (size.to_bytes(4, "little"), b"\xff" * 4):
                    result = result.replace(old + after, new + after)
        return data if result is None else bytes(result)

    return within(data, 0)


def _packings(method: str, content: bytes) -> Iterator[bytes]:
    if method == "stored":
        yield content
    elif method == "bz2":
        yield import_module("bz2").compress(content)
    elif method == "xz":
        yield from (import_module("lzma").compress(content, check=check) for check in (-1, 0))
    elif method == "lzma":
        packed = import_module("lzma").compress(content, format=2)  # an .lzma file, whose head differs from zip's
        yield b"\x09\x04\x05\x00" + packed[:5] + packed[13:]
    elif method == "zstd":
        yield from (zstandard.ZstdCompressor(level=level).compress(content) for level in (9, 19))
    else:
        for strategy in (zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_FIXED):
            stream = zlib.compressobj(9, zlib.DEFLATED, _WINDOW_BITS[method], strategy=strategy)
            yield stream.compress(content) + stream.flush()


def _padded(method: str, packed: bytes, size: int) -> bytes:
    """Filled up with what a reader passes over."""
    if method == "zstd" and packed and (gap := size - len(packed) - 8) >= 0:
        packed += b"\x50\x2a\x4d\x18" + gap.to_bytes(4, "little")  # a frame to skip
    return packed.ljust(size, b"\xff" if method == "xz" else b"\0")
