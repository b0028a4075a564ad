"""Keeps long downloads out of a replay's memory, in a temporary file that has no name."""

from __future__ import annotations

import mmap
import os
from collections import Counter
from io import FileIO
from typing import Any

from dejarun._tape import http
from dejarun._tape.records import Answer

_KEPT = 4 << 20  # bytes at the start of each body
_SMALLEST = 1 << 10
_NEARBY = 2 << 20  # the kernel maps pages around the one that is read


class Spilled(Answer):
    """A piece whose field holds its place. `value` reads it."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        held = self[2]
        return held[0].read(*held[1:]) if type(held) is tuple else held


class Spill:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sizes: Counter[int] = Counter()
        self._file: FileIO | None = None
        self._map: mmap.mmap | None = None
        self._end = 0
        self._is_full = False

    def keep(self, answer: Answer) -> Answer:
        """The answer, or one that stands for it. Without room on the disk, it stays in memory."""
        size = len(answer.value)
        if size < _SMALLEST or self._is_full or not http.is_op(answer.op, "body"):
            return answer
        self._sizes[answer.id] += size
        if self._sizes[answer.id] <= _KEPT:
            return answer
        try:
            if self._file is None:
                # Not `tempfile`: what that remembers would change what the program asks of it.
                self._file = FileIO(path := os.path.join(self._folder, ".spill"), "x+")
                os.unlink(path)
            self._is_full = self._file.write(answer.value) != size
        except OSError:
            self._is_full = True
        if self._is_full:
            return answer
        self._end += size
        return Spilled(answer.id, answer.op, (self, self._end - size, self._end), *answer[3:])

    def close(self) -> None:
        """From here on it is read through a mapping, which the program cannot close."""
        if self._file is not None:
            with self._file:
                self._remap()
            self._file = None

    def _remap(self) -> None:
        if self._file is not None and self._end:
            self._map = mmap.mmap(self._file.fileno(), self._end, access=mmap.ACCESS_READ)

    def read(self, start: int, end: int) -> bytes:
        if self._map is None or len(self._map) < end:
            self._remap()
        assert self._map is not None
        piece, low = self._map[start:end], max(start // _NEARBY - 1, 0) * _NEARBY
        self._map.madvise(mmap.MADV_DONTNEED, low, end - low)
        return piece
