"""What one call does to a store, whatever sort of store that is."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from dejarun._patterns import lazy
from dejarun._values import Data

ANYWHERE = "*"  # as a place: it may be any in the store
# A `write` is only acknowledged. One that also gives data back, as a pop does, is `both`. A commit is to `steer`.
Effect = Literal["read", "write", "both", "steer"]
_WITH_A_DIGIT = lazy(r"\b(?!v\d+\b)[\w-]*\d[\w-]*")


class Access(NamedTuple):
    """One call, as a store sees it.

    Attributes:
        store: The database or the host.
        shape: The call without its values. Calls of one shape differ only in `values`.
        reads, writes: Its places in the store: tables, keys, collections or paths.
        rows: How many it writes at once. Its answer may have a part for each.
    """

    store: str
    effect: Effect
    shape: str
    values: Data = None
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    rows: int = 1

    @property
    def pattern(self) -> tuple[str, str]:
        return self.store, self.shape

    @property
    def places(self) -> frozenset[str]:
        return self.writes or self.reads


def overlap(some: Collection[str], others: Collection[str]) -> bool:
    """Whether two sets of places may have one in common."""
    return bool(some and others) and (ANYWHERE in some or ANYWHERE in others or not set(some).isdisjoint(others))


def without_ids(name: str) -> str:
    """A path or a key, with a star for each word that holds a digit."""
    return _WITH_A_DIGIT.sub("*", name)


def text_of(word: Data) -> str:
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else str(word)
