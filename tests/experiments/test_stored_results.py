"""Suite results that an earlier version stored still open in the viewer."""

import json

import pytest

from dejarun._viewer.library import Library

COST = {"tokens": {"before": 100.0, "after": 50.0}, "seconds": {"before": 1.0, "after": 2.0}}
EXAMPLE = {
    "tape": "a.tape", "new_tape": "new.tape", "step": 1, "message": "It skips refund(7).",
    "open": "dejarun diff a.tape new.tape",
}  # fmt: skip
COUNTS = {"trials": 1, "passed": 0, "interval": [0.0, 0.79]}
PAIRED = {"before": 1.0, "after": 0.5, "difference": -0.5, "low": -1.0, "high": 0.4, "p": 0.5, "tapes": 2}
FIRST_LAYOUT = {
    "tapes": [{**EXAMPLE, **COUNTS, "verdict": "changed", "summary": "now skips refund", "seconds": 0.4}],
    "groups": [
        {"message": "now skips refund", "tapes": ["a.tape"], "verdict": "changed", "cost": COST, "example": EXAMPLE}
    ],
    "counts": {"same": 0, "changed": 1, "unknown": 0, "error": 0},
    "level": "decision", "check": None, "changes": ["--model", "small"], "trials": 1, "baseline": None, "cost": COST,
    "calls": 2, "resumed": 0, "not_run": 0, "notes": [], "finished": "2026-01-01T00:00:00+00:00", "exit_code": 1,
}  # fmt: skip


@pytest.mark.parametrize(
    "baseline, says",
    [
        (None, "0 of 1 run passed"),
        (PAIRED | {"regression": False}, "No regression is shown"),
        (PAIRED | {"regression": True}, "This is a regression"),
    ],
)
def test_results_in_the_first_layout_open_whole(project, monkeypatch, baseline, says):
    monkeypatch.chdir(project.path)
    stored = FIRST_LAYOUT | {"baseline": baseline, "folder": str(project.path)}
    project.write(".dejarun/suites/0123456789/results.json", json.dumps(stored))
    [suite] = Library(str(project.path)).questions["suites"]({})
    assert (suite["outcome"], suite["headline"]) == ("failed", "1 tape at the decision level: 1 changed")
    assert suite["conclusions"][0] == "For each run: tokens 100 → 50 (-50%), model latency 1.00 s → 2.00 s (+100%)."
    assert any(says in line for line in suite["conclusions"])
    assert suite["tapes"][0]["comparison"]["level"] == "decision" and suite["candidates"] == []
    assert suite["groups"][0]["example"]["message"] == EXAMPLE["message"]
