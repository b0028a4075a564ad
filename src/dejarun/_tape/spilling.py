"""Keeps bodies, rows and long series of reads out of a replay's memory, in a temporary file that has no name."""

import mmap
import os
from collections.abc import Callable
from functools import partial
from io import FileIO
from typing import Any

from dejarun._redaction import http
from dejarun._tape import wire
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import Answer, Values
from dejarun._values import Data

_KEPT = 6 << 20  # bytes, of the tape's first bodies
_KEPT_ITEMS = 1 << 12  # of its first rows and reads, which take many times their size on the tape
_FEWEST = 16  # items
_SMALLEST, _LARGE = 1 << 10, 48 << 10  # a large piece is cheap to fetch for its size, so it goes sooner
_NEARBY = 2 << 20  # the kernel maps pages around the one that is read


class Spilled(Answer):
    """An answer whose field holds what fetches it. `value` does so."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        held = self[2]
        return held() if type(held) is partial else held


class SpilledValues(Values):
    """Reads whose field holds what fetches them. `values` does so."""

    __slots__ = ()

    @property
    def values(self) -> Any:
        held: Any = self[2]
        return held() if type(held) is partial else held


class Spill:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._seen = self._items = 0
        self._file: FileIO | None = None
        self._map: mmap.mmap | None = None
        self._end = 0
        self._is_full = False

    def keep(self, answer: Answer) -> Answer:
        """The answer, or one that stands for it."""
        is_long = len(answer.value) >= _SMALLEST and http.is_op(answer.op, "body")
        fetch = self._put(answer.value) if is_long else None
        return answer if fetch is None else Spilled(answer.id, answer.op, fetch, *answer[3:])

    def keep_pieces(self, pieces: Pieces) -> None:
        if isinstance(pieces.data, bytes) and len(pieces.data) >= _SMALLEST:
            pieces.data = self._put(pieces.data) or pieces.data

    def keep_rows(self, answer: Answer) -> Answer:
        """As `keep`, for a page of a query's rows."""
        rows = answer.value.get("rows")
        fetch = self._put_items(answer.value, len(rows)) if type(rows) is list else None
        return answer if fetch is None else Spilled(answer.id, answer.op, fetch, *answer[3:])

    def keep_values(self, record: Values) -> Values:
        fetch: Any = self._put_items(record.values, len(record.values))
        return record if fetch is None else SpilledValues(record.lane, record.key, fetch)

    def _put_items(self, data: Data, count: int) -> Callable[[], Data] | None:
        self._items += count
        if count < _FEWEST or self._items <= _KEPT_ITEMS or (fetch := self._write(wire.packer().pack(data))) is None:
            return None
        return partial(_unpack, fetch)

    def _put(self, data: bytes) -> Callable[[], bytes] | None:
        """What fetches the data, unless it is to stay in memory."""
        self._seen += len(data)
        return self._write(data) if self._seen > (_KEPT if len(data) < _LARGE else _KEPT // 4) else None

    def _write(self, data: bytes) -> Callable[[], bytes] | None:
        """What fetches the data from the file. None if there is no room on the disk."""
        if self._is_full:
            return None
        try:
            if self._file is None:
                # Not `tempfile`: what that remembers would change what the program asks of it.
                self._file = FileIO(path := os.path.join(self._folder, ".spill"), "x+")
                os.unlink(path)
            self._is_full = self._file.write(data) != len(data)
        except OSError:
            self._is_full = True
        if self._is_full:
            return None
        self._end += len(data)
        return partial(self._read, self._end - len(data), self._end)

    def close(self) -> None:
        """From here on it is read through a mapping, which the program cannot close."""
        if self._file is not None:
            with self._file:
                self._remap()
            self._file = None

    def _remap(self) -> None:
        if self._file is not None and self._end:
            self._map = mmap.mmap(self._file.fileno(), self._end, access=mmap.ACCESS_READ)

    def _read(self, start: int, end: int) -> bytes:
        if self._map is None or len(self._map) < end:
            self._remap()
        assert self._map is not None
        piece, low = self._map[start:end], max(start // _NEARBY - 1, 0) * _NEARBY
        self._map.madvise(mmap.MADV_DONTNEED, low, end - low)
        return piece


def _unpack(fetch: Callable[[], bytes]) -> Data:
    return wire.unpack(fetch())
