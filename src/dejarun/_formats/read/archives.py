"""Unpacks gzip, Zstandard and ZIP, within one limit on all that comes out."""

import gzip
import io
import struct
import zipfile
import zlib
from typing import IO

import zstandard

from dejarun._formats.read.errors import BadSource

MAX_BYTES = 256 << 20
_ZIP_ZSTANDARD = 93  # Inspect uses it, and `zipfile` reads it only from Python 3.14
_PIECE = 1 << 20


def bounded(file: IO[bytes] | io.BufferedIOBase, spent: int = 0) -> bytes:
    """All of a file, if that and the `spent` bytes before it are within the limit."""
    pieces = []
    while piece := file.read(_PIECE):
        if (spent := spent + len(piece)) > MAX_BYTES:
            raise BadSource(f"it holds more than {MAX_BYTES >> 20} MiB, which is the limit. Split it.")
        pieces.append(piece)
    return b"".join(pieces)


def decompressed(content: bytes) -> bytes:
    """The content without its gzip or Zstandard compression, if it has any."""
    is_gzip = content.startswith(b"\x1f\x8b")
    if not is_gzip and not content.startswith(b"\x28\xb5\x2f\xfd"):
        return content
    try:
        return bounded(gzip.GzipFile(fileobj=io.BytesIO(content)) if is_gzip else _zstandard(content))
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise BadSource(f"its {'gzip' if is_gzip else 'Zstandard'} data is damaged or cut short: {error}.") from None


def _zstandard(content: bytes) -> IO[bytes]:
    return zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True)


def is_zip(content: bytes) -> bool:
    return content.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def members(content: bytes) -> dict[str, bytes]:
    """The files of a ZIP archive, by name. Of two with one name, the later counts. Nothing is written to disk."""
    found, spent = {}, 0
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name, entry in {entry.filename: entry for entry in archive.infolist()}.items():
                if not entry.is_dir() and not name.startswith("__MACOSX/"):
                    found[name] = _member(archive, content, entry, spent)
                    spent += max(len(found[name]), entry.compress_size)  # members may overlap
    except (zipfile.BadZipFile, EOFError, NotImplementedError, struct.error, zlib.error, zstandard.ZstdError) as error:
        raise BadSource(f"its ZIP archive is damaged or cut short: {error}.") from None
    return found


def _member(archive: zipfile.ZipFile, content: bytes, entry: zipfile.ZipInfo, spent: int) -> bytes:
    if entry.flag_bits & 1:
        raise BadSource("it is a ZIP archive with a password. Unpack it first.")
    if entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(entry) as file:
            return bounded(file, spent)
    if entry.compress_type != _ZIP_ZSTANDARD:  # `zipfile` unpacks the others without a bound
        raise BadSource("it is a ZIP archive that uses neither deflate nor Zstandard. Unpack it first.")
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", content, entry.header_offset + 26))
    unpacked = bounded(_zstandard(content[start : start + entry.compress_size]), spent)
    if zlib.crc32(unpacked) != entry.CRC:
        raise zipfile.BadZipFile(f"bad CRC-32 for {entry.filename!r}")
    return unpacked
