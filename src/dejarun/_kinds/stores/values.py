"""Sorts the values in which two writes differ, by what they look like."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from dejarun._kinds.comparing import ABSENT, differing, unfolded

# What a program makes up, an id or a time, is `fresh`. `packed` data cannot be read. A `measure` is a reply's size or
# price. A `plain` value may be a decision.
Sort = Literal["fresh", "measure", "packed", "wording", "plain"]
FRESH = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\w:.+-]*|\b1\d{9}[\d.]*|\b(?=[\w.-]*\d|call_|toolu_|msg_)[\w.-]{16,}")
_PACKED = re.compile(r"[\0-\x08\x0e-\x1a\udc80-\udcff]")
_DURATION = re.compile(r"(?i)latency|duration|elapsed|seconds|(^|_)(ms|time)$")
_MEASURE = re.compile(r"(?i)token|usage|(^|_)(len|length|chars|size)$")
_LIMIT = re.compile(r"(?i)(?<![a-z])(ttl|max|min|limit|timeout|delay|interval|expir|retry|wait|budget|page|batch)")
_NUMBER = re.compile(r"-?[\d.:]+(e-?\d+)? ?[a-z]{0,7}|None")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:00)?")
_COST = re.compile(r"(?i)cost|usd")
_DEAREST_RUN = 5  # in dollars: a larger sum is taken for the program's own business, and not for a model's price
_ACCOUNT = re.compile(r"(?!1\d{9})(?!.{26}$)[A-Z\d]+")  # unlike a time, a ULID or another id that is made up


class Changed(NamedTuple):
    """One value that differs. A side that has none is `ABSENT`."""

    name: str
    old: Any
    new: Any
    sort: Sort


def changed(old: Any, new: Any) -> Iterator[Changed]:
    """How the `values` of two writes differ. Both are as `Comparer.comparable` gives them."""
    for path, before, now in differing(unfolded(old), unfolded(new)):
        name = next((part for part in reversed(path) if isinstance(part, str)), "")
        yield Changed(name, before, now, _sort_of(name, [side for side in (before, now) if side is not ABSENT]))


def _sort_of(name: str, sides: list[Any]) -> Sort:
    texts = [str(side) for side in sides]
    if any(isinstance(side, str) and _PACKED.search(side) for side in sides):
        return "packed"
    is_made_up = len({FRESH.sub("\0", text) for text in texts}) < len(texts) and not all(map(_ACCOUNT.fullmatch, texts))
    is_measured = not _LIMIT.search(name) and all(not isinstance(s, str) or _NUMBER.fullmatch(s) for s in sides)
    if is_made_up or (is_measured and _DURATION.search(name) and not all(map(_TIME_OF_DAY.fullmatch, texts))):
        return "fresh"
    is_a_price = _COST.search(name) and all(not side or _is_a_small_sum(side) for side in sides)
    if (is_measured and _MEASURE.search(name)) or is_a_price:
        return "measure"
    return "wording" if any(len(text.split()) > 1 for text in texts) else "plain"


def _is_a_small_sum(value: Any) -> bool:
    found = re.fullmatch(r"\$?(\d+\.\d+(e-\d+)?|\de-\d+)", str(value))
    return found is not None and float(found[1]) < _DEAREST_RUN
