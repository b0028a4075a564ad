"""Many small answers in a row as one record: the pieces of a streamed body, or the rows of a query."""

from array import array
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, repeat, starmap
from typing import Any

from dejarun._tape.records import Answer
from dejarun._values import Data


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


class Gathered:
    """Items that keep their place in a writer's queue, and become one answer when it gets there.

    Args:
        join: Makes that answer's value of the items.
        now: Gives its time.
    """

    def __init__(self, id: int, op: str, join: Callable[[list[Any]], Data], now: Callable[[], int]) -> None:
        self.items: list[Any] = []
        self._id, self._op, self._join, self._now = id, op, join, now

    def take(self) -> Iterator[Answer]:
        """Empty it. Another thread may be adding items meanwhile."""
        while taken := self.items[:]:
            del self.items[: len(taken)]
            yield Answer(self._id, self._op, self._join(taken), None, self._now(), None, False)
