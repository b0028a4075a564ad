"""The content encodings of HTTP bodies. A tape keeps a body as it came, so readers and redaction decode it."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from dejarun._values import Data

MAX_DECODED = 1 << 30
_SLICE = 1024  # input is fed in slices, so that a small body cannot expand all at once


class Undecodable(Exception):
    """A body is not in the encoding that its headers claim."""


def is_op(op: str, part: str) -> bool:
    """Whether an answer's op is `part` (`head` or `body`), alone or after a listener's prefix."""
    return op.rpartition(".")[2] == part


def as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _is_header(pair: Data, name: str) -> bool:
    return isinstance(pair, (list, tuple)) and len(pair) == 2 and as_text(pair[0]).lower() == name


def _brotli() -> Any:
    for name in ("brotli", "brotlicffi"):
        with suppress(ImportError):
            return import_module(name)
    return None


def _values(headers: Data, name: str) -> list[str]:
    pairs = headers.items() if isinstance(headers, dict) else headers if isinstance(headers, list | tuple) else ()
    return [as_text(pair[1]).lower() for pair in pairs if _is_header(pair, name)]


def content_length(headers: Data) -> int | None:
    return next((int(value) for value in _values(headers, "content-length") if value.strip().isdecimal()), None)


def encodings(headers: Data) -> list[str]:
    """The content encodings in the order they were applied; none if any of them cannot be decoded here."""
    values = _values(headers, "content-encoding")
    names = [name.strip().removeprefix("x-") for value in values for name in value.split(",")]
    names = [name for name in names if name not in ("", "identity")]
    known = all(name in ("gzip", "deflate", "zstd") or (name == "br" and _brotli()) for name in names)
    return names if known and len(names) <= 4 else []


def with_length(headers: Data, length: int) -> Data:
    """The headers with their Content-Length, if they have one, set to `length`."""
    if isinstance(headers, dict):
        return dict(with_length(list(headers.items()), length))
    return [
        [pair[0], b"%d" % length if isinstance(pair[1], bytes) else str(length)]
        if _is_header(pair, "content-length")
        else pair
        for pair in headers
    ]


class Decoder:
    """Decodes one body, piece by piece."""

    def __init__(self, names: list[str]) -> None:
        self._name = names[-1]
        self._inner = Decoder(names[:-1]) if names[:-1] else None
        self._codec: Any = None
        self._start = b""
        self._members = 0

    def feed(self, piece: bytes) -> Iterator[bytes]:
        """What the next piece adds, in parts of bounded size.

        Raises:
            Undecodable: The bytes are not in this encoding.
        """
        for at in range(0, len(piece), _SLICE):
            try:
                part = self._decode(piece[at : at + _SLICE])
            except Exception as error:  # each codec has an error class of its own
                raise Undecodable(str(error)) from None
            yield from self._inner.feed(part) if self._inner else (part,)

    def _decode(self, data: bytes) -> bytes:
        if self._name == "br":
            self._codec = self._codec or _brotli().Decompressor()
            return bytes(self._codec.process(data))
        decoded = b""
        while data:
            if self._codec is None:
                data, self._start = self._start + data, b""
                if len(data) < 2:
                    self._start = data
                    break
                if self._members and not data.startswith((b"\x1f\x8b", b"\x28\xb5")):
                    break  # padding after the last member, which clients ignore too
                self._codec = self._open(data)
            decoded += self._codec.decompress(data)
            data = b""
            if self._codec.eof:
                data, self._codec = self._codec.unused_data, None
                self._members += 1
        return decoded

    def _open(self, start: bytes) -> Any:
        if self._name == "zstd":
            from dejarun._zstd.package import zstandard

            return zstandard.ZstdDecompressor().decompressobj()
        if self._name == "gzip":
            return zlib.decompressobj(31)
        # Servers send "deflate" both with and without the zlib wrapper.
        return zlib.decompressobj(15 if start[0] & 15 == 8 and int.from_bytes(start[:2]) % 31 == 0 else -15)


def encode(names: list[str], pieces: list[bytes]) -> list[bytes]:
    """Encode a body so that each piece can be decoded as soon as it arrives."""
    for name in names:
        if name == "br":
            codec = _brotli().Compressor(quality=4)
            pieces = [codec.process(piece) + codec.flush() for piece in pieces]
            pieces[-1] += codec.finish()
            continue
        if name == "zstd":
            from dejarun._zstd.package import zstandard

            codec, mode = zstandard.ZstdCompressor().compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK
        else:
            codec, mode = zlib.compressobj(wbits=31 if name == "gzip" else 15), zlib.Z_SYNC_FLUSH
        pieces = [codec.compress(piece) + codec.flush(mode) for piece in pieces]
        pieces[-1] += codec.flush()
    return pieces


def decode_body(headers: Data, raw: bytes) -> bytes:
    """A body without its content encoding.

    A stream that was cut gives as much as it holds. Bytes that are not in the stated encoding, or that decode to
    more than `MAX_DECODED`, are returned as they are.
    """
    names = encodings(headers)
    if not names:
        return raw
    decoded = bytearray()
    try:
        for part in Decoder(names).feed(raw):
            decoded += part
            if len(decoded) > MAX_DECODED:
                return raw
    except Undecodable:
        return bytes(decoded) or raw
    return bytes(decoded)
