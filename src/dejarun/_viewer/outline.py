"""A run as the timeline draws it: one short row for each step. It reads no prompt of a long conversation."""

import re
import shlex
from collections.abc import Sized

from dejarun._analysis import ModelStep, Step, Tape, ToolStep, labels
from dejarun._analysis.fork_flags import fork_flags
from dejarun._analysis.timeline import story
from dejarun._analysis.timeline.failures import fatal_step, first_failure
from dejarun._analysis.timeline.overlaps import finishing_places
from dejarun._providers.parts import Json, count, mapping
from dejarun._viewer.commands import offered_commands

_BRIEF = 200  # characters
_FOLDERS = re.compile(r"(?<!\S)/(?:[^/\s]+/){2,}(?=[^/\s]+/)")  # all but the last of a long path
_QUICK_TO_READ = 50 << 20  # bytes, of all prompts together


def start_of(tape: Tape) -> int:
    return min((step._begin.time for step in tape.steps), default=0)


def outline(tape: Tape, name: str) -> Json:
    """`name` is what a command calls the tape."""
    bodies = (step._begin.request.get("body") for step in tape.steps if isinstance(step, ModelStep))
    is_short = sum(len(body) for body in bodies if isinstance(body, Sized)) < _QUICK_TO_READ
    start = start_of(tape)
    places = finishing_places(tape.steps)
    rows = [_row(step, start, is_short) | {"finished": list(places.get(step, ())) or None} for step in tape.steps]
    folds = (item for item in story.folded(tape) if isinstance(item, story.Fold))
    used = {step.lane for step in tape.steps}
    divergence = mapping(tape._table("outcome").get("divergence"))
    return {
        "id": str(tape.id),
        "name": shlex.quote(name),
        "command": labels.command(tape),
        "started": str(tape.header.get("started") or ""),
        "parent": None if tape.parent is None else str(tape.parent),
        "flags": fork_flags(tape),
        "commands": offered_commands(tape),
        "labels": {name: str(value) for name, value in tape.labels.items()},
        "imported": "imported" in tape.header,
        "complete": tape.complete,
        "failed": tape.outcome.failed,
        "ending": labels.ending(tape),
        "divergence": str(divergence["message"]) if "message" in divergence else None,
        "seconds": tape.seconds,
        "lanes": {"0": "main"} | {str(lane["n"]): lane["label"] for lane in tape.lanes if lane["n"] in used},
        "opens": _opening(tape, rows),
        "folds": [{"first": fold.steps[0].n, "last": fold.steps[-1].n, "text": str(fold)} for fold in folds],
        "steps": rows,
    }


def _opening(tape: Tape, rows: list[Json]) -> int | None:
    """What ended a run that failed. Of any other, a fork's first step of its own, or a model's or tool's failure."""
    if tape.outcome.failed and rows:
        return step.n if (step := fatal_step(tape)) else len(rows)
    if tape.parent and (own := next((row["n"] for row in rows if row["origin"] != "tape"), None)):
        return int(own)
    failed: list[int] = [row["n"] for row in rows if row["derived"] and row["problem"]]
    if (step := first_failure(tape)) is not None and step.n and step.kind in ("model", "tool"):
        failed.append(step.n)
    return min(failed, default=None)


def problem_of(step: Step) -> str | None:
    if step.error:
        return labels.error(step.error)
    if step._refused:
        return f"status {step.status}"
    return None if step.answered or step.derived or step.kind == "note" else "sent, and no answer was seen"


def _row(step: Step, start: int, is_short: bool) -> Json:
    problem = problem_of(step) if is_short or not step.derived else None  # a derived step's is in a later prompt
    row: Json = {
        "n": step.n,
        "kind": step.kind,
        "title": _FOLDERS.sub("…/", step.name) if step.kind == "file" else step.name,
        "brief": "",
        "lane": step.lane,
        "inside": step.inside,
        "origin": step.origin,
        "start": (step._begin.time - start) / 1e6,
        "seconds": 0 if step.derived else step.seconds,
        "retry_of": step.retry_of,
        "derived": step.derived,
        "ran": step.ran if isinstance(step, ToolStep) else True,
        "hosted": isinstance(step, ToolStep) and step.hosted,
        "problem": problem and problem[:_BRIEF],
        "tokens": None,
        "usd": step.usd if isinstance(step, ModelStep) else None,
    }
    if isinstance(step, ModelStep):
        calls = ", ".join(call["name"] for call in step.tool_calls)
        row["title"] = step.model or (is_short and step.requested_model) or step.name
        row["brief"] = f"calls {calls}" if calls else step.text and labels.brief(step.text)[:_BRIEF]
        tokens = [count(step.usage.get(f"{side}_tokens")) or 0 for side in ("input", "output")]
        row["tokens"] = tokens if any(tokens) else None
    elif isinstance(step, ToolStep):
        row["brief"] = labels.signature(step.arguments)[1:-1][:_BRIEF]
    elif is_short:
        row["brief"] = str(step.status or labels.result(step))[:_BRIEF]
    return row
