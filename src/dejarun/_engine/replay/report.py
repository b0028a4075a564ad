"""What a replay found, as data. `--report` writes it, suites judge by it, and `messages.py` puts it into words."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

if TYPE_CHECKING:  # the launcher reads reports, and starts sooner without the engine
    from dejarun._engine.seam import Reason
    from dejarun._kinds.comparing import Difference


class Finding(TypedDict):
    """A divergence, or one piece of drift. docs/reference.md describes the fields."""

    reason: Reason
    subject: str
    kind: str | None
    summary: str
    differences: list[Difference]
    untried: bool
    step: int | None
    site: str | None
    message: str
    brief: str
    ways_on: list[str]
    allow: str | None


class LiveCall(TypedDict):
    kind: str
    name: str


# Why a write was absorbed: it is to a log or to a table that is ignored, a library's own, or the program's.
Ground = Literal["ignored", "library", "program"]


class Absorbed(TypedDict):
    kind: str
    name: str
    step: int | None  # the recorded step whose place it took
    ground: Ground


class Evaluated(TypedDict):
    expression: str
    value: str | None  # its `repr`, or None if it raised
    error: NotRequired[str]


class Report(TypedDict):
    verdict: Literal["reproduced", "drifted", "forked", "diverged", "stopped"]
    divergence: Finding | None
    live: list[LiveCall]
    drift: list[Finding]
    absorbed: list[Absorbed]
    other_bookkeeping: bool  # a library keeps its books otherwise than the version that was recorded
    unmatched: list[str]  # the rules of the setting `ignore` that apply to nothing in this run
    evaluated: list[Evaluated]
    losses: list[str]  # what a fork's live model requests had to go without, and is harmless
    seal: NotRequired[dict[str, str]]
    tape: NotRequired[str]


def holds(report: Report) -> bool:
    """Whether a replay did all that its recording did and no more, but for an upgraded library's bookkeeping."""
    is_excused = report["verdict"] == "drifted" and not report["drift"]
    return report["verdict"] == "reproduced" or (
        is_excused and all(a["ground"] != "program" for a in report["absorbed"])
    )


def plain_finding(reason: Reason, subject: str, summary: str) -> Finding:
    """A finding that is about no step, and has no more to say than its summary."""
    return Finding(
        reason=reason, subject=subject, kind=None, summary=summary, differences=[],
        untried=False, step=None, site=None, message=summary, brief=summary, ways_on=[], allow=None,
    )  # fmt: skip
