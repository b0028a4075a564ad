"""Pieces in a row of one streamed body, as one record. A reply may come in thousands, each of a few bytes."""

from array import array
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, repeat, starmap

from dejarun._tape.records import Answer


class Pieces:
    """It stands for answers of the op `body` that have no error and no position, and are not the last.

    Attributes:
        data: Their bytes, joined, or a function that fetches those.
    """

    __slots__ = ("_delays", "_lengths", "_start", "data", "id")
    op = "body"

    def __init__(self, id: int, data: bytes, lengths: list[int], delays: list[int], start: int) -> None:
        """Raises `ValueError`, `TypeError` or `OverflowError` if the parts do not fit."""
        self._lengths, self._delays = array("I", lengths), array("q", delays)
        sizes = self._lengths
        if type(id) is not int or type(data) is not bytes or len(sizes) != len(self._delays):
            raise ValueError("a row of pieces is malformed")
        if min(sizes) == 0 or sum(sizes) != len(data):
            raise ValueError("a row of pieces does not add up")
        self.id, self._start = id, start
        self.data: bytes | Callable[[], bytes] = data

    def __len__(self) -> int:
        return len(self._lengths)

    def values(self) -> Iterator[bytes]:
        data = self.data if isinstance(self.data, bytes) else self.data()
        return map(data.__getitem__, starmap(slice, pairwise(accumulate(self._lengths, initial=0))))

    def __iter__(self) -> Iterator[Answer]:
        times = map(self._start.__add__, accumulate(self._delays))
        nothing = repeat(None)
        fields = zip(repeat(self.id), repeat(self.op), self.values(), nothing, times, nothing, repeat(False))
        return map(tuple.__new__, repeat(Answer), fields)
