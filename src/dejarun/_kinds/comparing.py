"""Turns data into the form in which a replay compares it with the tape."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NotRequired, TypedDict

from dejarun._kinds.ignored import Ignored
from dejarun._patterns import lazy
from dejarun._redaction.redactor import Redactor, neutral, placeholder_spans
from dejarun._values import Data, texts

Path = tuple[str | int, ...]
ABSENT: Any = object()
_FIELD = lazy(r"\.([^.\[\]]+)$|\]\[(\d+)\]$")
_IN_REPR = lazy(r" at 0x[0-9a-f]{8,16}(?=>)")  # <Order object at 0x7f3a5c2e1d50>


class Difference(TypedDict):
    """A place where two values differ. A side that has nothing there is left out."""

    path: str
    recorded: NotRequired[Any]
    now: NotRequired[Any]


def differing(a: Any, b: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each place where two JSON values differ, with both sides. A side that has nothing there is `ABSENT`."""
    if isinstance(a, dict) and isinstance(b, dict):
        for name in a | b:
            yield from differing(a.get(name, ABSENT), b.get(name, ABSENT), (*path, name))
    elif isinstance(a, list) and isinstance(b, list):
        for index, (old, new) in enumerate(zip_longest(a, b, fillvalue=ABSENT)):
            yield from differing(old, new, (*path, index))
    elif type(a) is not type(b) or (a != b and repr(a) != repr(b)):  # NaN is NaN
        yield path, a, b


def aligned(a: Any, b: Any) -> tuple[Any, Any]:
    """Two JSON values with a gap where a list only lacks some objects, so that those after it do not differ too."""
    if isinstance(a, dict) and isinstance(b, dict):
        both = {name: aligned(a[name], b[name]) for name in a.keys() & b.keys()}
        return a | {name: old for name, (old, _) in both.items()}, b | {name: new for name, (_, new) in both.items()}
    if isinstance(a, list) and isinstance(b, list) and len(a) != len(b) and all(isinstance(x, dict) for x in a + b):
        short, long = sorted((a, b), key=len)
        at, size = next((n for n, each in enumerate(short) if each != long[n]), len(short)), len(long) - len(short)
        if short[at:] == long[at + size :]:
            filled = [*short[:at], *[ABSENT] * size, *short[at:]]
            return (filled, b) if short is a else (a, filled)
    return a, b


def spelled(path: Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def differences(recorded: Any, now: Any, path: str = "$") -> Iterator[Difference]:
    """As `differing`, for a report."""
    for place, old, new in differing(recorded, now):
        sides: Any = {side: value for side, value in (("recorded", old), ("now", new)) if value is not ABSENT}
        yield Difference(path=path + spelled(place)) | sides


def gained_fields(found: Iterable[Difference]) -> list[str]:
    """The fields, or the columns of rows, that a value has gained. Empty if it differs in any other way too."""
    names = [None if "recorded" in each else _FIELD.search(each["path"]) for each in found]
    return list(dict.fromkeys(name[1] or f"[{name[2]}]" for name in names if name)) if all(names) else []


def unfolded(value: Any) -> Any:
    """A JSON value in which each text that is itself JSON, or lines of it, stands parsed."""
    if isinstance(value, dict):
        return {name: unfolded(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(unfolded, value))
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return unfolded(json.loads(value))
        with suppress(ValueError, RecursionError):
            return [unfolded(json.loads(line)) for line in value.splitlines() if line]
    return value


def without_addresses(text: str) -> str:
    return _IN_REPR.sub(" at 0x...", text)


class Comparer:
    """One replay's rules for what makes no difference.

    Attributes:
        neutral_paths: Spells the project's and the interpreter's paths alike, wherever they are.
        neutral_names: Names the code in a stored object or a request alike, whichever module it has moved to.
        imported: The tape came from another tool.
        ignored: What the user leaves out of matching.
        counted_headers: Whether each HTTP header that has been met plays a part in matching.
    """

    def __init__(self, redactor: Redactor, neutral_paths: Callable[[str], str], imported: bool) -> None:
        self.redactor, self.neutral_paths, self.imported = redactor, neutral_paths, imported
        self.neutral_names: Callable[[dict[str, Data]], dict[str, Data]] = dict
        self.ignored = Ignored()
        self.counted_headers: dict[str, bool] = {}

    def comparable(self, value: Data, *, addresses: bool = False) -> Any:
        """Redacted data as a JSON value in which placeholders, moved paths and addresses make no difference."""
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            return self.neutral_paths(neutral(value if addresses else without_addresses(value)))
        if isinstance(value, dict):
            return {self.comparable(name): self.comparable(item) for name, item in self.neutral_names(value).items()}
        if isinstance(value, list | tuple):
            return [self.comparable(item) for item in value]
        # A NaN differs from every NaN, but containers take the very same object for equal.
        return math.nan if isinstance(value, float) and math.isnan(value) else value

    def redacted(self, value: Data, *, addresses: bool = False) -> Any:
        """As `comparable`, for data that may still hold secrets."""
        return self.comparable(self.redactor.data(value), addresses=addresses)

    def own_secret_lengths(self, now: Data, redacted: Data) -> Counter[int]:
        """The lengths of the secrets in `now` that came from neither the tape nor the environment."""
        return Counter(
            end - start
            for plain, hidden in zip(texts(now), texts(redacted), strict=False)
            if plain != hidden
            for start, end in placeholder_spans(hidden)
            if not self.redactor.is_given(plain, start, end)
        )
