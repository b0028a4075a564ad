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


class Report(TypedDict):
    verdict: Literal["reproduced", "drifted", "forked", "diverged", "stopped"]
    divergence: Finding | None
    live: list[LiveCall]
    drift: list[Finding]
    seal: NotRequired[dict[str, str]]
    tape: NotRequired[str]


def plain_finding(reason: Reason, subject: str, summary: str) -> Finding:
    """A finding that is about no step, and has no more to say than its summary."""
    return Finding(
        reason=reason, subject=subject, kind=None, summary=summary, differences=[],
        untried=False, step=None, site=None, message=summary, brief=summary, ways_on=[], allow=None,
    )  # fmt: skip
