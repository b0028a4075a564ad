"""Judges one run against its recording, in words that are equal for runs that changed alike."""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from dejarun._analysis import ModelStep, Tape
from dejarun._analysis.diff import Change, compare
from dejarun._analysis.diff.outcome import ending_changes
from dejarun._engine.replay.report import Finding, Report, holds
from dejarun._experiments.suite.judging import Judgement
from dejarun._kinds.comparing import gained_fields
from dejarun._providers import prices

SAME, CHANGED, UNKNOWN, ERROR = "same", "changed", "unknown", "error"
CUT = "cut"  # by --max-calls, which says nothing of the run
_OUTAGES = (401, 402, 403, 404, 408, 429)


class Verdict(NamedTuple):
    """`summary` names the group, and `message` has this run's values.

    Attributes:
        step: Where the recording and the run part, on the recording.
        stopped: The run did not reach its end.
        is_transient: An error that may be gone at the next try.
        reason: `drift`, or if no decision differs, `check` for a failed check, `left` for leaving the tape, or
            `ending` for what only an update looks at. It is `wording` if free text is all that differs.
        brief: A shorter form of `message`, if there is one.
        allow: The WHAT that would let the run go on.
        is_reworded: That call stands in the place of a recorded one.
        entry: What a request's entry seems to be called now, if it is gone.
        other_bookkeeping, losses: As in the run's report.
        unmatched: As in the run's report, or None if the run did not reach its end.
    """

    name: str
    summary: str = ""
    message: str = ""
    step: int | None = None
    stopped: bool = False
    is_transient: bool = False
    reason: str = ""
    brief: str = ""
    allow: str = ""
    is_reworded: bool = False
    other_bookkeeping: bool = False
    unmatched: list[str] | None = None
    judgement: Judgement | None = None
    entry: str | None = None
    losses: Sequence[str] = ()


class Cost(NamedTuple):
    """The tokens of a run's model calls, the time that they took together, and their price today."""

    tokens: int
    seconds: float
    usd: float | None = None


def _of(name: str, change: Change) -> Verdict:
    return Verdict(name, change.summary, change.message, change.a)


def with_notes(verdict: Verdict, report: Report) -> Verdict:
    unmatched = None if report["divergence"] else report["unmatched"]
    return verdict._replace(other_bookkeeping=report["other_bookkeeping"], unmatched=unmatched, losses=report["losses"])


def only_gains_fields(drift: Finding) -> bool:
    return drift["reason"] == "result" and bool(gained_fields(drift["differences"]))


def diverged(finding: Finding, has_changes: bool) -> Verdict:
    reason, said = finding["reason"], finding["summary"]
    verdict = partial(Verdict, message=finding["message"], step=finding["step"], brief=finding["brief"])
    if reason == "budget":
        return Verdict(CUT)
    if reason == "incomplete":
        return verdict(UNKNOWN, "reaches the end of an incomplete tape", stopped=True)
    if finding["untried"]:
        return verdict(UNKNOWN, said)
    if reason in ("ending", "stdout"):
        return verdict(CHANGED, f"ends differently: {said[:1].lower()}{said[1:].rstrip('.:')}")
    subject = re.sub(r"(?<=/)(?!v\d)[^/ ]*\d[^/ ]*", "*", finding["subject"])  # calls that differ in an id are alike
    if reason == "unused":
        return verdict(CHANGED, f"ends without {subject}")
    paths = [each["path"] for each in finding["differences"][:1] if reason == "miss" and each["path"].startswith("$")]
    summary = ", in ".join([f"leaves the tape at {subject}", *paths]) if finding["kind"] else f"leaves the tape: {said}"
    if only_gains_fields(finding):  # the model has not seen them
        summary = f"{subject} gives a new field: {', '.join(gained_fields(finding['differences']))}"
        verdict = partial(verdict, allow="model", is_reworded=True)
    else:
        verdict = partial(verdict, allow=finding["allow"] or "", is_reworded=bool(finding["differences"]))
    return verdict(UNKNOWN if has_changes else CHANGED, summary, stopped=True, reason="left")


def stopped(verdict: Verdict, recorded: Tape, new: Tape, volatile: tuple[str, ...]) -> Verdict:
    """A run that left the tape is grouped by the decision that led it off, if one did."""
    first = compare(recorded, new, "decision", volatile).first
    if first is None or first.b is None or not verdict.stopped:
        return verdict
    summary = f"{first.summary}, and leaves the tape"
    message, brief = (f"{first.message}\n{text}" for text in (verdict.message, verdict.brief))
    return verdict._replace(summary=summary, message=message, step=first.a, reason="", brief=brief)


def compared(report: Report, recorded: Tape, new: Tape, level: str, volatile: tuple[str, ...]) -> Verdict:
    diff = compare(recorded, new, level, volatile)
    if diff.first is not None:
        decision = None if level == "decision" else compare(recorded, new, "decision", volatile).first
        return _of(CHANGED, decision or diff.first)
    if new.outcome.failed and (endings := ending_changes(recorded, new)):  # a new crash passes at no level
        return _of(CHANGED, endings[0])
    was_asked = any(call["kind"] == "model" for call in report["live"])  # so it has seen any new field of a result
    if drift := [each for each in report["drift"] if not (was_asked and only_gains_fields(each))]:
        return drifted(drift)
    if diff.same or holds(report):
        return Verdict(SAME)
    reason = "wording" if diff.differs_only_in_wording else ""
    return Verdict(UNKNOWN, f"cannot be compared at the {level} level", " ".join(diff.notes), reason=reason)


def drifted(drift: list[Finding]) -> Verdict:
    message = "\n".join(each["message"] for each in drift)
    return Verdict(UNKNOWN, f"drifts: {drift[0]['summary']}", message, drift[0]["step"], reason="drift")


def failed_check(recorded: Tape, new: Tape, volatile: tuple[str, ...]) -> Verdict:
    first = compare(recorded, new, "decision", volatile).first or next(iter(ending_changes(recorded, new)), None)
    if first is not None:
        return Verdict(CHANGED, f"{first.summary}, and fails the check", first.message, first.a)
    error = new.outcome.exception
    ending = f"it raises {error.get('type')}: {error.get('message')}" if error else "the check returned False"
    return Verdict(CHANGED, "fails the check, with the recorded decisions", ending, reason="check")


def outage(new: Tape, stopped: bool) -> Verdict | None:
    """A run that was lost because its model could not be asked says nothing of the change."""
    asked = [step for step in new.steps if step.origin == "live" and (step.kind == "model" or _is_unanswered(step))]
    if not asked or not (last := asked[-1]).error or (stopped and not last.answered):
        return None
    status = last.status if isinstance(last.status, int) else None
    if last.kind != "model" and not (new.outcome.failed and not any(step.kind == "model" for step in asked)):
        return None
    if status is not None and status < 500 and status not in _OUTAGES:
        return None  # the request was at fault, and the change made the request
    what = "the live model call" if last.kind == "model" else "a live connection"
    summary = f"{what} failed with {f'HTTP {status}' if status else last.error['type']}"
    return Verdict(ERROR, summary, f"{summary}, at step {last.n}: {last.error['message']}", is_transient=True)


def _is_unanswered(step: Any) -> bool:
    return bool(step.kind == "http" and step.error and step.status is None)


def _models(tape: Tape) -> list[ModelStep]:
    return [step for step in tape.steps if isinstance(step, ModelStep)]


def live_calls(new: Tape) -> int:
    return sum(step.origin == "live" for step in _models(new))


def spent(new: Tape) -> float | None:
    """What a run's live model calls have cost. Tokens that were not counted are guessed."""
    return prices.total(_live_prices(new))


def dearest(new: Tape) -> float:
    """The most that one of them has cost."""
    return max(filter(None, _live_prices(new)), default=0.0)


def _live_prices(new: Tape) -> list[float | None]:
    return [step.price(step.expected_usage) for step in _models(new) if step.origin == "live" and not step.error]


def judged(judgement: Judgement) -> Verdict:
    """The verdict on a run that passes in all else, once a model has judged its reply."""
    passed, reason, model = judgement
    verdict = Verdict(SAME if passed else UNKNOWN if passed is None else CHANGED, judgement=judgement, reason="check")
    if passed:
        return verdict
    summary = "the judge gave no verdict" if passed is None else "the judge fails its reply"
    return verdict._replace(summary=summary, message=f"{summary}. {model}: {reason}")


def is_ready_for_a_judge(verdict: Verdict) -> bool:
    return verdict.name == SAME or (verdict.name == UNKNOWN and verdict.reason == "wording")


def costs(recorded: Tape, new: Tape) -> tuple[Cost, Cost]:
    """A replayed call is counted at the time that it took in the recording."""

    def said(step: ModelStep) -> str:
        return json.dumps([step.text, step.tool_calls], sort_keys=True)

    def tokens(steps: list[ModelStep]) -> int:
        return sum(step.usage.get(kind) or 0 for step in steps for kind in ("input_tokens", "output_tokens"))

    def usd(steps: list[ModelStep]) -> float | None:
        return prices.total(step.price(step.usage) for step in steps if not step.error) if steps else None

    old, now = _models(recorded), _models(new)
    took = {said(step): step.seconds for step in old}
    after = sum((step.seconds if step.origin == "live" else took.get(said(step))) or 0 for step in now)
    before = sum(step.seconds or 0 for step in old)
    return Cost(tokens(old), before, usd(old)), Cost(tokens(now), after, usd(now))
