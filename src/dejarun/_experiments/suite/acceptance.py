"""What an update accepts unasked. A new run is freer than a replay, so some of what a replay checks is checked here."""

import json
from typing import Any

from dejarun._analysis import ModelStep, Step, Tape, labels
from dejarun._analysis.diff.data import Cleaner
from dejarun._analysis.diff.outcome import ending_changes
from dejarun._analysis.writing import is_write
from dejarun._engine.replay import difference_text, messages
from dejarun._engine.replay.report import Finding, Report
from dejarun._experiments.suite.verdicts import CHANGED, UNKNOWN, Verdict, drifted, only_gains_fields
from dejarun._kinds import KINDS
from dejarun._kinds.comparing import Difference, differences
from dejarun._settings import Settings
from dejarun._tape.header import is_request
from dejarun._tape.records import COPIED

# The CHANGES that would put on a tape what never happened, and why.
FALSIFYING = {
    "set": "its answers are made up",
    "default": "its answers are made up",
    "param": "the replies would answer requests that the program does not make",
    "reorder": "its order is made up",
}


def without_expected_drift(report: Report, recorded: Tape) -> Report:
    """The report, less the drift that an update is there to accept."""
    left = report.copy()
    left["drift"] = [each for each in report["drift"] if not _is_expected(each, recorded)]
    return left


def _is_expected(drift: Finding, recorded: Tape) -> bool:
    if drift["untried"] or drift["kind"] is None:
        return False
    if drift["reason"] == "miss":  # `--loose` kept the reply to a changed prompt
        return drift["step"] is not None and recorded.steps[drift["step"] - 1].kind == "model"
    return only_gains_fields(drift)


def other_ending(recorded: Tape, new: Tape) -> Verdict | None:
    """How the new run ends otherwise, or gives other output than a live model's wording explains."""
    if endings := ending_changes(recorded, new):
        return Verdict(CHANGED, endings[0].summary, endings[0].message, reason="ending")
    if flags := [why for why in new.flags if why not in recorded.flags]:
        return Verdict(CHANGED, "is now flagged", f"is now flagged: {flags[0]}", reason="ending")
    is_reworded = _said(recorded) != _said(new) and any(s.origin == "live" for s in new.steps if s.kind == "model")
    then, now = _output(recorded), _output(new)
    for what in then:
        found = [*differences(then[what], now[what], "")]
        if is_reworded:  # that explains any other text, and no other field
            found = [each for each in found if what == "the response" and _is_of_a_field(each)]
        if found:
            lines = (line.lstrip(".") for line in difference_text.describe_differences(found))
            message = "\n".join(map(messages.printable, [f"{what} differs from the recording:", *lines]))
            return Verdict(UNKNOWN, f"drifts: {what} differs", message, reason="ending")
    return None


def _is_of_a_field(difference: Difference) -> bool:
    """Whether an object has gained or lost a field."""
    return not ("recorded" in difference and "now" in difference) and not difference["path"].endswith("]")


def _said(tape: Tape) -> str:
    return json.dumps([[step.text, step.tool_calls] for step in tape.steps if isinstance(step, ModelStep)])


def _output(tape: Tape) -> dict[str, Any]:
    cleaner = Cleaner(tape)
    response = tape.steps[0].response if is_request(tape.header) and tape.steps else None
    if tape.status is not None and isinstance(response, dict):
        response = response | {"headers": [pair for pair in response["headers"] or () if not _is_a_length(pair)]}
    lines = cleaner.text(tape.stdout.decode(errors="replace")).split("\n")
    return {
        "the exception": cleaner.data(tape.outcome.exception),
        "the response": cleaner.data(response),
        "standard output": {f"line {n}": line for n, line in enumerate(lines, 1)},
    }


def _is_a_length(header: list[str]) -> bool:
    """The body speaks for itself, and is longer where it names a project that has moved."""
    return header[0].lower() == "content-length"


def untried(report: Report) -> Verdict | None:
    """The edits that the run had no way to try. A tape that accepted one would vouch for code that never ran."""
    found = [each for each in report["drift"] if each["untried"]]
    return drifted(found) if found else None


def objection(report: Report, recorded: Tape, new: Tape, settings: Settings) -> Verdict | None:
    """A write of the recording that the new run has lost, or else the drift that is left in the report."""
    copied = set(new._recording.facts.get(COPIED, {}).values())
    unused = (step for step in recorded.steps if step.id is not None and step.id not in copied and not step.in_child)
    for step in (step for step in unused if is_write(step) and not (step.retry_of or step._refused)):
        if KINDS[step._begin.kind].is_required(step._begin, settings) and not _has_a_stand_in(step, recorded, new):
            what = f"{step.kind} {labels.brief(step.name)}"
            message = f"The recording made this call, at step {step.n}, and the new run does not: {what}"
            return Verdict(CHANGED, f"ends without {what}", message, step.n, reason="ending")
    return drifted(report["drift"]) if report["drift"] else None


def _has_a_stand_in(step: Step, recorded: Tape, new: Tape) -> bool:
    """Whether a live step or absorbed bookkeeping of the new run goes for a write, under its name or a new one."""
    known = {each.name for each in recorded.steps if each.kind == step.kind}
    alike = [each for each in new.steps if each.kind == step.kind]
    is_still_made = any(each.name == step.name for each in alike)
    for each in alike:
        is_in_its_place = each.name == step.name or each.name not in known
        if each.origin == "live" and is_in_its_place:
            return True
        if each.origin == "absorbed" and step.inside is None and (is_in_its_place or is_still_made):
            return True
    return False
