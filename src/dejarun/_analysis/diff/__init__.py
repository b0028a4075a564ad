"""Compares two runs: step by step, by what the model decided, or by how they ended."""

from itertools import islice

from dejarun._analysis import Tape
from dejarun._analysis.diff import absorbed, decisions, exact, outcome
from dejarun._analysis.diff.result import Change, Diff, Findings
from dejarun._errors import DejarunError, TapeError

__all__ = ["LEVELS", "Change", "Diff", "compare"]

LEVELS = ("exact", "decision", "outcome")
_MOST_DOUBTS = 3  # about absorbed writes


def compare(a: Tape, b: Tape, level: str, volatile: tuple[str, ...] = ()) -> Diff:
    """How run `b` differs from run `a`.

    Args:
        volatile: Globs of the arguments to ignore, as `arg`, `tool.arg` or `tool.arg.nested`. `exact` ignores none.

    Raises:
        DejarunError: There is no such level, or a tape's data is nested too deeply.
    """
    if level not in LEVELS:
        raise DejarunError(f"There is no level {level!r}. Choose exact, decision or outcome.")
    try:
        if level == "exact":
            found = exact.compare(a, b)
        else:
            found = (decisions if level == "decision" else outcome).compare(a, b, volatile)
    except RecursionError:
        raise TapeError(f"{a.path} or {b.path} holds data that is nested too deeply to compare.") from None
    if level != "exact" and not found.changes:
        found.doubts += islice(absorbed.doubts(a, b), _MOST_DOUBTS)
    _add_gaps(found, a, b)
    return Diff(level, (a.path, b.path), found)


def _add_gaps(found: Findings, a: Tape, b: Tape) -> None:
    for side, tape in (("A", a), ("B", b)):
        if not tape.complete:
            found.doubts.insert(0, f"{side} is incomplete, so what it would have done next is not compared.")
        if tape.uncaptured:
            found.notes.append(f"{side} did things that were not captured, and so not compared: see `dejarun show`.")
    if "imported" in a.header or "imported" in b.header:
        found.notes.append("An imported tape is compared on what its source held: `dejarun show` says what it lacks.")
