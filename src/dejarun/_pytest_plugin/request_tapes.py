"""A service's request as the subject of a test.

It is replayed in a process of its own, as by `dejarun replay`. So the app is imported and started against the tape,
whatever pytest's process has imported.
"""

import os
from contextlib import chdir
from pathlib import Path
from typing import Any

import pytest

from dejarun._analysis import Tape, labels
from dejarun._engine.replay.messages import live_summary, pasteable
from dejarun._engine.replay.report import Report
from dejarun._errors import DejarunError
from dejarun._experiments.suite import verdicts
from dejarun._pytest_plugin import names, tape_files, updates
from dejarun._tape.header import is_request, read_header
from dejarun._values import Data

_ALL_TAPED = {"loose", "reorder"}  # the CHANGES that make no fork


class ReplayedRequest(Tape):
    """The tape of a request that has just been handled again.

    Attributes:
        response: For an app, `{status, headers, body}`. For a function, what it returned, or the list that it yielded.
        recorded: The tape that was replayed.
    """

    def __init__(self, path: str, recorded: Tape) -> None:
        super().__init__(path)
        self.recorded = recorded
        self.response: Data = self.steps[0].response if self.steps else None

    def __repr__(self) -> str:
        return f"<{self.steps[0].name if self.steps else 'request'}: {labels.ending(self)}>"


class RequestTest:
    """Attributes: `replayed`, for the test to look at; `update`, if its tape is being updated."""

    def __init__(self, item: pytest.Item, tape: Path | None, changes: dict[str, Any], scratch: str) -> None:
        """Replay the request. Raises `DejarunError` if it cannot be, or leaves its tape."""
        self._item, self._runner = item, tape_files.runner(item.config)
        self._shown = shown = tape and os.path.relpath(tape, item.config.invocation_params.dir)
        if tape is None:
            raise DejarunError(f'{names.REQUEST} needs a request\'s tape. Name it: @pytest.mark.dejarun("FILE.tape")')
        if not tape.exists():
            raise DejarunError(f"there is no tape {shown}. Copy one there that `dejarun record --each` has made.")
        if not is_request(read_header(tape)):
            raise DejarunError(f"{shown} is not the tape of a request. Make one with `dejarun record --each`.")
        if changes.get("break_") is not None:
            raise DejarunError(
                "a request is replayed in a process of its own, which has no terminal. To debug it: "
                f"dejarun replay {pasteable(str(shown))} --break {pasteable(str(changes['break_']))}"
            )
        changes = {name: value for name, value in changes.items() if name != "break_"}
        self.update = updates.Update(item, tape, changes, scratch) if names.is_updating(item.config) else None
        path = str(tape)
        if self.update and not self.update.obstacle:
            path = self.update.run_apart(self._runner, has_assertions=True)
        with chdir(names.project_of(item)):
            self._report, self.replayed = self._replay(Tape(path), changes, os.path.join(scratch, "request.tape"))

    def _replay(self, recorded: Tape, changes: dict[str, Any], output: str) -> tuple[Report, ReplayedRequest]:
        report = self._runner.run(recorded.path, [], changes, output).report
        if changes.keys() <= _ALL_TAPED and _is_for_the_test_to_judge(report, recorded):
            os.unlink(output)
            report = self._runner.run(recorded.path, [], changes | {"new_run": True}, output).report
        if (found := report["divergence"]) is not None:
            lines = [found["message"].replace(os.path.abspath(recorded.path), pasteable(str(self._shown)))]
            lines += ["  Such a flag is a keyword of the test's marker."] * bool(found["ways_on"])
            lines += updates.advice(self._item, verdicts.diverged(found, bool(changes)))
            raise DejarunError("\n".join(lines))
        return report, ReplayedRequest(output, recorded)

    def said(self, outcome: str) -> list[str]:
        """What to tell of the replay. `outcome` is the test's."""
        lines = [live_summary(self._report["live"])] * bool(self._report["live"])
        if outcome == "passed":
            return lines + [f"drift: {each['message']}" for each in self._report["drift"]]
        see = f"dejarun replay {pasteable(str(self._shown))}"
        return [*lines, f"the request ended with {labels.ending(self.replayed)}. For its output and traceback: {see}"]


def _is_for_the_test_to_judge(report: Report, recorded: Tape) -> bool:
    """Whether a replay diverged only in how it ended or at a tool that had raised, as after the fix of a crash."""
    if (found := report["divergence"]) is None:
        return False
    has_raised = found["step"] is not None and recorded.steps[found["step"] - 1].error is not None
    return found["reason"] in ("ending", "stdout") or (found["reason"] == "result" and has_raised)
