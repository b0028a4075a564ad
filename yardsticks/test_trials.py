"""The diff of a passing and a failing trial of tau-bench shows the call that differs on its first screen."""

import json
import os
from collections import Counter
from itertools import permutations
from pathlib import Path

import pytest

import dejarun
from dejarun._cli import main

FILES = sorted((Path(os.environ.get("SHARED", "../shared")) / "samples" / "trials").glob("*.json"))
# The airline's tools that change its database, which is what the reward is computed from.
WRITERS = ("book_", "cancel_", "update_", "send_")


def calls(trial):
    """Each call with its result, read from the sample without dejarun."""
    messages = trial["traj"]
    for at, message in enumerate(messages):
        for offset, call in enumerate(message.get("tool_calls") or (), 1):
            arguments = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True)
            yield call["function"]["name"], arguments, messages[at + offset]["content"]


def written(trial):
    return {(n, a) for n, a, result in calls(trial) if n.startswith(WRITERS) and not result.startswith("Error")}


def test_the_samples_are_there():
    assert len(FILES) == 13


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_pair_of_trials(file, tmp_path):
    assert main(["import", str(file), "-o", str(tmp_path / "tapes")]) == 0
    tapes = [dejarun.open(path) for path in sorted((tmp_path / "tapes").iterdir())]
    trials = list(zip(json.loads(file.read_text()), tapes, strict=True))
    for _, tape in trials:
        assert all(dejarun.diff(tape, tape, level=level).same for level in ("exact", "decision", "outcome"))
    for (x, a), (y, b) in permutations(trials, 2):
        diff = dejarun.diff(a, b)
        screen = "\n".join(str(diff).split("\n")[:24])
        if Counter(call[:2] for call in calls(x)) != Counter(call[:2] for call in calls(y)):
            assert diff.same is False
        if x["reward"] == y["reward"]:
            continue
        differing = written(x) ^ written(y)
        assert differing, "the rewards differ for another reason"
        assert dejarun.diff(a, b, level="outcome").same is False
        for name, _ in differing:
            assert name in screen, screen
        assert "user message" in " ".join(diff.cause) or "no input to compare" in screen
