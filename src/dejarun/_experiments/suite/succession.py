"""The replays around one tape's update: one that may show it to be up to date, and one that tries its successor."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._engine.replay.report import Report
from dejarun._experiments.suite import sources
from dejarun._experiments.suite.verdicts import UNKNOWN, Verdict
from dejarun._launch import commands
from dejarun._store import successors
from dejarun._tape.header import Header, is_request

if TYPE_CHECKING:
    from dejarun._experiments.suite.trial import Runner

_ONLY_WHERE_IT_DIFFERS = {"allow", "loose"}  # the CHANGES that do nothing to a run which reproduces its tape


class Successor(NamedTuple):
    """A recording of a new run, which has been seen to replay by itself.

    Attributes:
        other_prompts: How many of its replies answered another prompt.
        drifts: Its replay has drift that the new run had too, and that no update can end.
    """

    id: str
    other_prompts: int
    drifts: bool


class Succession:
    """Attributes: `is_up_to_date`, if the tape reproduces with nothing changed; `path`, of its successor."""

    def __init__(self, runner: "Runner", recorded: Tape, command: list[str], changes: Mapping[str, Any], folder: str):
        self._runner, self._recorded, self._command = runner, recorded, command
        self._project, self._header = _settings.find_project(), recorded._recording.header
        self.path = os.path.join(folder, "successor.tape")
        may_be_as_it_was = changes.keys() <= _ONLY_WHERE_IT_DIFFERS and not sources.edited(recorded, self._project)
        self._as_it_is = self._replay_unedited(os.path.join(folder, "same.tape")) if may_be_as_it_was else None
        self.is_up_to_date = self._as_it_is is not None and not self._as_it_is["drift"]

    def _replay_unedited(self, output: str) -> Report | None:
        """The report of a strict replay, if it reaches its end and nothing has changed since the recording."""
        done = self._runner.run(self._recorded.path, self._command, {}, output)
        if done.stopped or not sources.are_as_recorded(self._recorded, replay := Tape(output)):
            return None
        if self._command and not is_request(self._header):
            return done.report if replay.header["argv"][1:] == self._here(self._header.get("argv", [])[1:]) else None
        return done.report

    def _here(self, words: list[str]) -> list[str]:
        return commands.relocated(words, self._header, self._project)

    def make(self, new: Tape, report: Report) -> Successor | Verdict | None:
        """Write the successor of the new run that the runner has just made, and replay it strictly.

        Returns:
            A verdict if it is unfit, and None if it would be no better than the tape.
        """
        if self.is_up_to_date:
            return None
        fields = Header()
        if not self._command and not is_request(self._header):  # with the wrapper that a replay leaves out
            fields["command"] = self._here(self._header["command"])
        successors.write(self._recorded, new, self.path, _settings.load(self._project), fields)
        self._runner.vouch_for(self.path, self._project)
        replayed = self._runner.run(self.path, self._command, {}, None).report
        of_its_own = (each for each in replayed["drift"] if each["subject"] not in _subjects(report))
        if found := replayed["divergence"] or next(of_its_own, None):
            summary = "its new run does not replay by itself"
            return Verdict(UNKNOWN, summary, f"{summary}:\n{found['brief']}", reason="left")
        if self._as_it_is is not None and _subjects(self._as_it_is) == _subjects(replayed):
            return None
        return Successor(str(new.id), len(new.other_prompts), bool(replayed["drift"]))


def _subjects(report: Report) -> set[str]:
    return {each["subject"] for each in report["drift"]}
