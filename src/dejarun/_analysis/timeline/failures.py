"""Where a run first went wrong."""

import re
from itertools import chain

from dejarun._analysis import Step, Tape
from dejarun._analysis.request_step import RequestStep


def first_failure(tape: Tape) -> Step | None:
    """The first step that failed, and that no retry made good. Looking for a file that is not there is no failure."""

    def failed(step: Step) -> bool:
        kind = str((step.error or {}).get("type", ""))
        is_routine = kind.endswith(("CancelledError", "FileNotFoundError", "EOFError")) and step.kind != "tool"
        return (bool(step.error) and not is_routine) or (isinstance(step.status, int) and step.status >= 500)

    made_good = {step.retry_of for step in tape.steps if step.retry_of and not failed(step)}
    lasting = (step for step in tape.steps if not step.derived and (step.retry_of or step.n) not in made_good)
    # A service's request begins first, but fails last.
    return min(filter(failed, lasting), key=lambda step: isinstance(step, RequestStep), default=None)


def fatal_step(tape: Tape) -> Step | None:
    """The step that explains why a run failed or diverged. After a crash, never an earlier error that was handled.

    It is the latest step that raised the very exception which ended the run, or one of its causes, or whose bad
    status they name. Failing that, the program's own code raised it, and this is the last step to begin.
    """
    if step := divergence_step(tape):
        return step
    if not (exception := tape.outcome.exception):
        return first_failure(tape) if tape.outcome.failed else None
    own = [step for step in tape.steps if not step.derived and not isinstance(step, RequestStep)]
    raised = {(each.get("type"), each.get("message")) for each in (exception, *tape.causes)}
    same = (step for step in reversed(own) if step.error and (step.error["type"], step.error["message"]) in raised)
    named = {int(word) for _, message in raised for word in re.findall(r"\b[45]\d\d\b", str(message))}
    refused = (step for step in reversed(own) if isinstance(step.status, int) and step.status in named)
    return next(chain(same, refused), own[-1] if own else tape.steps[0] if tape.steps else None)


def divergence_step(tape: Tape) -> Step | None:
    """Where a fork was stopped: the innermost step that was cut off by that, or else the last one that it reached."""
    if "divergence" not in tape._table("outcome") or not tape.steps:
        return None
    cut_off = (
        step
        for step in reversed(tape.steps)
        if step.kind == "tool" and not step.derived and (not step.answered or "Divergence" in str(step.error))
    )
    return next(cut_off, tape.steps[-1])
