"""Holds the viewer's comparison of two tapes against the report that `dejarun diff` prints."""

import re

import dejarun
from dejarun._viewer.comparison import comparison


def printed_first_pair(report):
    """The steps of A and B in the line "First change: ...", or None if there is no such line."""
    if line := re.search(r"^First change.*", report, re.MULTILINE):
        numbers = {side: int(n) for n, side in re.findall(r"step (\d+) of ([AB])", line[0])}
        return numbers.get("A"), numbers.get("B")
    return None


def check_against_diff(a, b):
    for level in ("decision", "exact", "outcome"):
        diff, shown = dejarun.diff(a, b, level=level), comparison(a, b, level, ())
        rows = shown.pop("rows")
        assert shown == diff.to_json()
        for side, tape in (("a", a), ("b", b)):
            assert [row[side] for row in rows if row[side]] == [step.n for step in tape.steps]
        first = [(row["a"], row["b"]) for row in rows if row["mark"] == "first"]
        if printed := printed_first_pair(str(diff)):
            assert first == [printed], (level, a.path, b.path)
        placed = {at for at, change in enumerate(diff.changes) if change.a or change.b}
        assert {at for row in rows if row["mark"] in ("first", "change") for at in row["changes"]} == placed
        assert all(row["changes"] for row in rows if row["mark"] == "change")
