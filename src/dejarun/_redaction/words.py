"""Finds many fixed words in a text. Once a run has had enough text, a native matcher does it in one pass."""

from collections.abc import Callable, Iterator
from functools import lru_cache

_WORTH_LOADING = 128 << 10  # bytes. To search so many word by word takes about as long as to load the matcher.
_searched = 0


def places(text: bytes, word: bytes) -> Iterator[int]:
    at = text.find(word)
    while at >= 0:
        yield at
        at = text.find(word, at + 1)


def all_places(text: bytes, words: tuple[bytes, ...]) -> list[tuple[int, bytes]]:
    """Every place where one of the words starts, and that word, in no order. The words may overlap."""
    global _searched
    _searched += len(text)
    if _searched < _WORTH_LOADING or (matches := _matcher(words)) is None:
        # `find` is several times faster than `in`, which first tries its operand as an integer.
        return [(at, word) for word in words if text.find(word) >= 0 for at in places(text, word)]
    # The matcher is fast only if it may skip what overlaps a match, so that is looked for here.
    overlaps = _overlaps(words)
    return [
        (start + shift, word)
        for found, start, _ in matches(text)
        for shift, word in overlaps[found]
        if text.startswith(word, start + shift)
    ]


@lru_cache(maxsize=16)
def _overlaps(words: tuple[bytes, ...]) -> list[list[tuple[int, bytes]]]:
    """For each word, those that could start within it, itself included, and how far in."""
    return [
        [(n, other) for n in range(len(word)) for other in words if word.startswith(other[: len(word) - n], n)]
        for word in words
    ]


@lru_cache(maxsize=16)
def _matcher(words: tuple[bytes, ...]) -> Callable[[bytes], list[tuple[int, int, int]]] | None:
    """None in a program that runs on another version of Python than the one that dejarun is installed for."""
    try:
        from ahocorasick_rs import BytesAhoCorasick, MatchKind
    except ImportError:
        return None
    return BytesAhoCorasick(words, matchkind=MatchKind.LeftmostFirst).find_matches_as_indexes
