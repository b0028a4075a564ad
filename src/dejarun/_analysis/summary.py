"""A run in one row."""

from typing import Any

from dejarun._analysis import ModelStep, Tape
from dejarun._tape.header import is_request


def usage_of(tape: Tape) -> dict[str, Any]:
    """The models that answered, the tools that were called or asked for, and the tokens."""
    asked = [step for step in tape.steps if isinstance(step, ModelStep)]
    usages = [step.usage or {} for step in asked]
    return {
        "models": list(dict.fromkeys(filter(None, (step.model or step.requested_model for step in asked)))),
        "tools": list(dict.fromkeys(step.name for step in tape.steps if step.kind == "tool")),
        "tokens": {side: sum(each.get(f"{side}_tokens") or 0 for each in usages) for side in ("input", "output")},
    }


def row_of(tape: Tape) -> dict[str, Any]:
    """With the fields of a service's summaries."""
    command = tape.header.get("command")
    words = " ".join(map(str, command)) if isinstance(command, list) else ""
    return {
        "id": tape.id,
        "started": tape.header.get("started"),
        "seconds": tape.seconds,
        "failed": tape.outcome.failed,
        "exit_code": tape.outcome.exit_code,
        "status": tape.status,
        "steps": len(tape.steps),
        "name": tape.steps[0].name if is_request(tape.header) and tape.steps else words,
        "labels": tape.labels,
        "replaces": tape.replaces,
        "exception": tape.outcome.exception and tape.outcome.exception.get("type"),
        "flags": tape.flags,
        "problem": None if tape.complete else "the tape is incomplete",
        **usage_of(tape),
    }
