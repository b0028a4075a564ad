"""The result of a comparison, and its report for people."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import wrap

from dejarun._analysis.diff.align import Pair
from dejarun._analysis.diff.data import cut
from dejarun._values import Data

# Control characters, and those that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
ONLY_FREE_TEXT = "Free text is all there is to judge, and it differs."
_WIDTH = 110
_MOST_ROWS = 30  # under one heading
_SCREEN, _HEADINGS = 24, 6  # lines: in all, and those that are no change and no cause
_FEWEST_CAUSES, _MOST_CAUSES = 3, 6  # lines
_VERDICTS = {
    "exact": ("The runs took exactly the same steps", "The runs took different steps", "took the same steps"),
    "decision": ("The runs made the same decisions", "The runs made different decisions", "made the same decisions"),
    "outcome": ("The runs had the same outcome", "The runs had different outcomes", "had the same outcome"),
}


def _inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass
class Change:
    """One way in which run B differs from run A.

    Attributes:
        a: The step of run A, or None if it has none.
        b: The same for run B.
        message: What B did otherwise, with the values.
        summary: The same without any value of these runs, so that like changes have equal summaries.
        writes: It concerns a tool that wrote, or is assumed to.
    """

    a: int | None
    b: int | None
    message: str
    summary: str
    writes: bool = False

    def __post_init__(self) -> None:
        self.message, self.summary = _inert(self.message), _inert(self.summary)

    def to_json(self) -> dict[str, Data]:
        return {"a": self.a, "b": self.b, "message": self.message, "summary": self.summary, "writes": self.writes}


@dataclass
class Findings:
    """What one level found.

    Attributes:
        lead: Lines that show the first change.
        cause: Lines that say what differed in its input.
        doubts: Why the runs cannot be called the same, even with no change.
        notes: What was assumed or left out.
        pairs: The numbers of the steps that were lined up, with None where a run has no such step.
        parting: The steps that `lead` names, if they are not those of the first change.
    """

    changes: list[Change] = field(default_factory=list)
    lead: list[str] = field(default_factory=list)
    cause: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    parting: Pair | None = None


class Diff:
    """How run B differs from run A. `str()` gives the report for people.

    Attributes:
        same: True, False, or None if the tapes cannot tell.
        first: The first change, or None.
        parting: The steps of A and B at which the runs part, as the report names them, or None. Where one run has a
            decision that the other lacks, `first` has that step alone, and this also has what the other did instead.
        pairs: The steps that were lined up and judged, as pairs of numbers.
        changes: All of them, in the order of the runs.
        cause: What differed in the input of the first changed decision.
        notes: Why the answer is unknown, and what was assumed or left out.
    """

    def __init__(self, level: str, paths: tuple[str, str], found: Findings) -> None:
        self.level = level
        self.changes = found.changes
        self.first = found.changes[0] if found.changes else None
        parting = found.parting or (self.first and (self.first.a, self.first.b))
        self.parting = parting if parting and any(parting) else None
        self.pairs = found.pairs
        self.same = False if found.changes else None if found.doubts else True
        self.cause = [_inert(line) for line in found.cause]
        self.notes = [_inert(note) for note in found.doubts + found.notes]
        self.differs_only_in_wording = not found.changes and set(found.doubts) == {ONLY_FREE_TEXT}
        self._paths, self._lead = paths, found.lead

    def __repr__(self) -> str:
        return f"<Diff {self.level}: same={self.same}, {len(self.changes)} changes>"

    def __str__(self) -> str:
        return "\n".join(map(_inert, self._lines()))

    def to_json(self) -> dict[str, Data]:
        return {
            "same": self.same,
            "first": self.first and {"a": self.first.a, "b": self.first.b},
            "changes": [change.to_json() for change in self.changes],
            "level": self.level,
            "cause": self.cause,
            "notes": self.notes,
        }

    def _lines(self) -> Iterator[str]:
        same, different, whether = _VERDICTS[self.level]
        if self.changes:
            yield f"{different}: {len(self.changes)} change{'s' * (len(self.changes) > 1)} from A to B."
        else:
            yield f"{same}." if self.same else f"It is unknown whether the runs {whether}."
        yield from (f"  {side}  {path}" for side, path in zip("AB", self._paths, strict=True))
        rest = self.changes[1:] if self._lead else self.changes
        # What changed the world comes first, however late it happened, and the cause makes room for it.
        writing = [change for change in rest if change.writes]
        room = _SCREEN - len(self._lead) - _HEADINGS - len(writing)
        cause, most = self.cause, min(max(room - 2, _FEWEST_CAUSES), _MOST_CAUSES)
        if len(cause) > most:
            cause = [*cause[: most - 1], "  and more (--json has all)"]
        if self._lead:
            yield from ("", *(cut(line, _WIDTH) for line in self._lead + [f"  {line}" for line in cause]))
        if self.level == "decision":
            yield from _rows("Later changes to calls that write", writing, room - len(cause))
            yield from _rows("Other changes" if writing else "Later changes", [c for c in rest if not c.writes], 0)
        else:
            yield from _rows("Later changes" if self._lead else "Changes", rest, 0 if self._lead else room)
        if self.notes:
            yield ""
            for note in self.notes:
                yield from wrap(note, _WIDTH, subsequent_indent="  ")


def _rows(title: str, changes: list[Change], spare: int) -> Iterator[str]:
    """The last `spare` changes may take two lines: where a call was tried again, the last try counts."""
    if not changes:
        return
    yield from ("", f"{title}:")
    shown = changes[:_MOST_ROWS]
    digits = max(len(str(n or "-")) for change in shown for n in (change.a, change.b))
    for at, change in enumerate(shown):
        steps = f"  A {change.a or '-':<{digits}}  B {change.b or '-':<{digits}}  "
        message, width = change.message, _WIDTH - len(steps)
        if len(message) > width and len(shown) - at <= spare:
            end = message.rfind(" ", width // 2, width) + 1 or width
            yield steps + message[:end].rstrip()
            steps, message = " " * len(steps), message[end:]
        yield steps + cut(message, width)
    if len(changes) > len(shown):
        yield f"  and {len(changes) - len(shown)} more (--json has all)"


def place(a: int | None, b: int | None) -> str:
    return ", ".join(f"step {n} of {side}" for side, n in (("A", a), ("B", b)) if n)
