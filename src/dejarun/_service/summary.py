"""The row that a request leaves, whether or not its tape is kept."""

from __future__ import annotations

from typing import Any

from dejarun._analysis import Tape
from dejarun._analysis.summary import usage_of
from dejarun._service.recorders import RequestRecorder
from dejarun._service.request import Handling
from dejarun._tape.reader import Recording


def row(
    run: RequestRecorder, handling: Handling, labels: dict[str, str], code: int, failed: bool, is_kept: bool
) -> dict[str, Any]:
    exception = run.facts("outcome").get("exception")
    said = {
        "name": handling.name,
        "labels": {key: run.redactor.named(key, value) for key, value in (labels | run.facts("label")).items()},
        "exception": exception and exception["type"],
        "flags": list(run.facts("flag")),
        "problem": run.problem,
    }
    return {
        "id": run.id,
        "started": run.began,
        "seconds": run.seconds(),
        "failed": failed,
        "kept": is_kept,
        "exit_code": code,
        "status": handling.status,
        "steps": run.steps,
        **run.redactor.data(said),
        **usage_of(Tape(Recording("", {"format": 1}, run.digest))),
    }
