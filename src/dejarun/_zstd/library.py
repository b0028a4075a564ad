"""The few names of `zstandard` that tapes need, on the C library inside that package. See `package.py`.

The functions and constants are those of https://facebook.github.io/zstd/zstd_manual.html.
"""

from __future__ import annotations

import ctypes
import glob
import os
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p
from importlib.util import find_spec
from typing import Any

_CONTINUE, COMPRESSOBJ_FLUSH_BLOCK, _END = 0, 1, 2
_PARAMETERS = {"level": 100, "window_log": 101, "hash_log": 102}
_LARGEST_WINDOW = 100
_BLOCK = 1 << 17


class ZstdError(Exception):
    pass


class _Buffer(ctypes.Structure):
    _fields_ = (("start", c_char_p), ("size", c_size_t), ("position", c_size_t))


def _load() -> ctypes.CDLL:
    spec = find_spec("zstandard")
    for path in glob.glob(os.path.join(glob.escape(os.path.dirname((spec and spec.origin) or "")), "_cffi*.so")):
        library = ctypes.CDLL(path, os.RTLD_LAZY)
        if hasattr(library, "ZSTD_compressStream2"):
            library.ZSTD_createCCtx.restype = library.ZSTD_createDCtx.restype = c_void_p
            library.ZSTD_compressStream2.restype = library.ZSTD_decompressStream.restype = ctypes.c_ssize_t
            library.ZSTD_getErrorName.restype = c_char_p
            return library
    raise ImportError("the package zstandard is missing, or was built for another Python")


_library = _load()


def _pump(step: Callable[[Any, Any], int], data: bytes, write: Callable[[bytes], object], drain: bool) -> int:
    """Run `data` through a stream. Returns how much was taken if a frame ended or was flushed, and else -1."""
    source, space = _Buffer(data, len(data), 0), ctypes.create_string_buffer(_BLOCK)
    while True:
        target = _Buffer(ctypes.cast(space, c_char_p), _BLOCK, 0)
        if (left := step(byref(target), byref(source))) < 0:
            raise ZstdError(_library.ZSTD_getErrorName(ctypes.c_ssize_t(left)).decode())
        write(ctypes.string_at(space, target.position))
        if left == 0 and (drain or source.position == source.size):
            return int(source.position)
        if source.position == source.size and target.position < _BLOCK:
            return -1


class ZstdCompressionParameters:
    @staticmethod
    def from_level(level: int, **more: int) -> dict[str, int]:
        return {"level": level, **more}


class ZstdCompressor:
    """It is its own `compressobj`."""

    def __init__(self, compression_params: dict[str, int] | None = None) -> None:
        self._context, self._free = c_void_p(_library.ZSTD_createCCtx()), _library.ZSTD_freeCCtx
        for name, value in (compression_params or {}).items():
            _library.ZSTD_CCtx_setParameter(self._context, _PARAMETERS[name], value)

    def __del__(self) -> None:
        self._free(self._context)

    def compressobj(self) -> ZstdCompressor:
        return self

    def compress(self, data: bytes | bytearray, mode: int = _CONTINUE) -> bytes:
        def step(target: Any, source: Any) -> int:
            return int(_library.ZSTD_compressStream2(self._context, target, source, mode))

        parts: list[bytes] = []
        _pump(step, bytes(data), parts.append, drain=False)
        return b"".join(parts)

    def flush(self, mode: int = _END) -> bytes:
        return self.compress(b"", mode)


class ZstdDecompressor:
    """It is its own `decompressobj` and `stream_writer`."""

    eof, unused_data = False, b""

    def __init__(self, max_window_size: int = 0) -> None:
        self._context, self._free = c_void_p(_library.ZSTD_createDCtx()), _library.ZSTD_freeDCtx
        if max_window_size:
            _library.ZSTD_DCtx_setParameter(self._context, _LARGEST_WINDOW, max_window_size.bit_length() - 1)

    def __del__(self) -> None:
        self._free(self._context)

    def _step(self, target: Any, source: Any) -> int:
        return int(_library.ZSTD_decompressStream(self._context, target, source))

    def decompressobj(self) -> ZstdDecompressor:
        return self

    def decompress(self, data: bytes) -> bytes:
        parts: list[bytes] = []
        if (taken := _pump(self._step, data, parts.append, drain=True)) >= 0:
            self.eof, self.unused_data = True, data[taken:]
        return b"".join(parts)

    def stream_writer(self, sink: Any, write_size: int) -> ZstdDecompressor:
        self._sink = sink
        return self

    def write(self, data: bytes) -> None:
        _pump(self._step, data, self._sink.write, drain=False)
