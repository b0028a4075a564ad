"""Finds the earlier body that a new one mostly repeats, as each turn of a conversation repeats the last."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

MIN_SIZE = 512
_MAX_BODIES = 48
_MAX_BYTES = 64 << 20


class Overlap(NamedTuple, Generic[T]):
    """A new body starts with `prefix` bytes of `base`, and ends with `suffix` bytes of it."""

    base: bytes
    note: T
    prefix: int
    suffix: int


def _shared(a: bytes, b: bytes, limit: int, from_end: bool) -> int:
    view, low, high = memoryview(b), 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        if from_end:
            same = a.startswith(view[len(b) - middle : len(b) - low], len(a) - middle)
        else:
            same = a.startswith(view[low:middle], low)
        low, high = (middle, high) if same else (low, middle - 1)
    return low


class Recent(Generic[T]):
    """The latest bodies, about one for each conversation, with a note on each. It needs no lock."""

    def __init__(self) -> None:
        self._bodies: list[tuple[bytes, T]] = []

    def closest(self, body: bytes) -> Overlap[T] | None:
        best: Overlap[T] | None = None
        for base, note in self._bodies:
            # Only a body that still agrees where the best one stopped can do better.
            reach = best.prefix + 1 if best else 1
            if base[max(reach - 32, 0) : reach] != body[max(reach - 32, 0) : reach]:
                continue
            limit = min(len(base), len(body))
            prefix = _shared(body, base, limit, from_end=False)
            suffix = _shared(body, base, limit - prefix, from_end=True)
            if best is None or prefix + suffix > best.prefix + best.suffix:
                best = Overlap(base, note, prefix, suffix)
        return best if best and best.prefix + best.suffix >= MIN_SIZE // 2 else None

    def add(self, body: bytes, note: T, overlap: Overlap[T] | None) -> None:
        """Remember a body, in place of the one that it continues."""
        if len(body) > _MAX_BYTES:
            return
        spent = overlap.base if overlap and len(overlap.base) - overlap.prefix - overlap.suffix < 16 else None
        bodies = [(body, note), *(entry for entry in self._bodies if entry[0] is not spent)][:_MAX_BODIES]
        while sum(len(kept) for kept, _ in bodies) > _MAX_BYTES:
            bodies.pop()
        self._bodies = bodies
