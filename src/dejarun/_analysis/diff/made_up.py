"""Tells the times and ids that differ between any two runs from those that an edit has changed."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import zip_longest

from dejarun._analysis import Tape
from dejarun._kinds.stores.values import FRESH

_SLACK = 60  # seconds, for what a run does before its first step and after its last
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?")
_SINCE_1970 = re.compile(r"(1\d{9})\.?(\d*)\.*")  # in seconds, or in a smaller unit
_OF_A_PROVIDER = ("call_", "toolu_", "msg_")
_SHORTEST_RANDOM = 6  # characters


class MadeUp:
    """A fork's clock begins where its parent's did, and a live server's is later by the time between the two runs."""

    def __init__(self, parent: Tape, fork: Tape) -> None:
        then, now = (_seconds(str(tape.header.get("started"))) or 0.0 for tape in (parent, fork))
        self._start, self._shifts = then, (0.0, now - then)
        self._length = parent.seconds + fork.seconds + _SLACK

    def explains(self, old: str, new: str, said: str) -> bool:
        """Whether each time and id that only `new` holds is a clock's, is random, or is in the conversation `said`."""
        before, after = FRESH.findall(old), FRESH.findall(new)
        lost, gained = [each for each in before if each not in after], [each for each in after if each not in before]
        pairs = zip_longest(lost[: len(gained)], gained, fillvalue="")
        return all(now in said or self._is_made_up(was, now, before) for was, now in pairs)

    def _is_made_up(self, old: str, new: str, others: list[str]) -> bool:
        if (time := _seconds(new)) is None:
            parts = set(re.split(r"[_.-]", new)) - set(re.split(r"[_.-]", old))
            return not old or new.startswith(_OF_A_PROVIDER) or any(map(_may_be_random, parts))
        if (was := _seconds(old)) is not None and was % 60 == time % 60 == 0:
            return False  # whole minutes are chosen
        earlier = [was] if was is not None else [self._start, *filter(None, map(_seconds, others))]
        return any(abs(time - each - shift) <= self._length for each in earlier for shift in self._shifts)


def _may_be_random(part: str) -> bool:
    return len(part) >= _SHORTEST_RANDOM and not re.fullmatch(r"[A-Z]?[a-z]*[g-z][a-z]*\d?", part)  # a word


def _seconds(text: str) -> float | None:
    """The time that a text gives, whatever its zone."""
    if found := _SINCE_1970.fullmatch(text):
        return float(f"{found[1]}.{found[2]}")
    with suppress(ValueError):
        if found := _DATE.match(text):
            return datetime.fromisoformat(found[0]).replace(tzinfo=UTC).timestamp()
    return None
