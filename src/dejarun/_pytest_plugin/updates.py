"""`pytest --dejarun=update`: a test runs as a new run of its tape, which takes the tape's place if the test passes."""

import os
from contextlib import chdir
from pathlib import Path
from typing import Any

import pytest

from dejarun._analysis import Tape, labels
from dejarun._engine.replay.messages import pasteable
from dejarun._engine.replay.player import Player
from dejarun._errors import DejarunError
from dejarun._experiments.suite import acceptance, jobs, trial, verdicts
from dejarun._experiments.suite.verdicts import SAME, Verdict
from dejarun._pytest_plugin import names
from dejarun._store import successors
from dejarun._store.replacing import Replacer
from dejarun._tape.header import Header
from dejarun._tape.records import ORIGIN

# A marker's changes that give the test other answers than its tape has. A tape is made without them.
_THE_TESTS_OWN = frozenset({*acceptance.FALSIFYING, "model", "env"})
_GO_LIVE = frozenset({"allow", "live", "from_"})


def advice(item: pytest.Item, verdict: Verdict, tape: str | None = None) -> list[str]:
    """Lines with the commands that update a test which left its tape.

    Args:
        tape: Its path, if that is for `dejarun test` to update.
    """
    given = names.update_changes(item.config)
    allowed, is_updating = given.get("allow", []), names.is_updating(item.config)
    ways: list[tuple[dict[str, Any], str]]
    if verdict.allow == "model":
        ways = [({"allow": [*allowed, "model"]}, "   (ask the model what has changed)")]
        if verdict.is_reworded and not given:
            ways.append(({"loose": True}, "   (offline: keep the reply to the old prompt)"))
    elif verdict.allow.endswith(":read"):
        ways = [({"allow": [*allowed, *["model"] * ("loose" in given), verdict.allow]}, "   (really ask)")]
    else:  # a new run gets past bookkeeping and what is left out, and no other new call
        ways = [({}, "")] * (not is_updating and verdict.allow in ("", "db", "file"))
    accepts_changes = item.config.getoption("dejarun") == names.UPDATE_ALL
    commands = (_command(item, accepts_changes, changes, tape) + note for changes, note in ways)
    return [f"  {'or' if n else 'Update it:':<14} {command}" for n, command in enumerate(commands)]


def _command(item: pytest.Item, accepts_changes: bool, changes: dict[str, Any], tape: str | None = None) -> str:
    flags = [f"allow={what}" for what in changes.get("allow", ())] + ["loose"] * ("loose" in changes)
    if tape is not None:
        words = ["dejarun", "test", tape, "--update" + "=all" * accepts_changes, *(f"--{flag}" for flag in flags)]
    else:
        words = ["pytest", f"--dejarun={names.UPDATE_ALL if accepts_changes else names.UPDATE}"]
        words += [*(f"--dejarun-{flag}" for flag in flags), names.typed_id(item)]
    return " ".join(map(pasteable, words))


class Update:
    """One tape's update. Call `run_apart` or `take_block` to make its successor, and `conclude` if the test passes.

    Attributes:
        obstacle: Why the tape may not be updated.
        changes: The CHANGES of its new run.
        lacks_its_changes: The test's assertions are about a run with other answers, so its decisions judge this one.
    """

    def __init__(self, item: pytest.Item, tape: Path, marked: dict[str, Any], scratch: str) -> None:
        self._item, self._tape, self._project = item, str(tape), names.project_of(item)
        self._shown = os.path.relpath(tape, item.config.invocation_params.dir)
        self._successor = os.path.join(scratch, "successor.tape")
        self._objection: Verdict | None = None
        why = Replacer(self._project).obstacle(self._tape)
        self.obstacle = why and f"{self._shown} is not updated: {why}"
        self.lacks_its_changes = not _THE_TESTS_OWN.isdisjoint(marked)
        self.changes = {name: value for name, value in marked.items() if name not in _THE_TESTS_OWN}
        given, own = names.update_changes(item.config), self.changes.get("allow", [])
        self.changes |= given
        if "allow" in given:
            self.changes["allow"] = [*([own] if isinstance(own, str) else own), *given["allow"]]
        if not _GO_LIVE.isdisjoint(self.changes):
            self.changes.pop("loose", None)

    def run_apart(self, runner: trial.Runner, has_assertions: bool) -> str:
        """Make the new run in a process of its own. Returns the tape that the test is now about.

        Raises:
            DejarunError: The run stopped, or cannot be kept.
        """
        level = jobs.BY_A_TEST if has_assertions and not self.lacks_its_changes else "decision"
        with chdir(self._project):
            result = jobs.execute(jobs.Job(0, self._tape, [], self.changes, level, update=True), runner)
        verdict = result.verdict
        if result.successor is None or result.tape is None:
            if verdict.name == SAME:
                return self._tape
            ways = advice(self._item, verdict) or ["  Undo that change, or record the run again."]
            raise DejarunError(
                "\n".join([f"{self._shown} is not updated. {verdict.message or verdict.summary}", *ways])
            )
        Path(self._successor).write_bytes(result.tape)
        self._objection = None if verdict.name == SAME else verdict
        return self._successor

    def take_block(self, player: Player, written: str, is_in_order: bool) -> None:
        """Make the successor from a test that has just passed in this process.

        Args:
            is_in_order: The test loaded what it did in the recording, and nothing that another test had loaded then.

        Raises:
            DejarunError: The run cannot be kept.
        """
        if player.journal is not None and player.journal.problem:
            raise DejarunError(f"{self._shown} is not updated, since the new tape was lost: {player.journal.problem}")
        recorded, new, whole = Tape(player.recording), Tape(written), player.report()
        is_as_it_was = not (player.findings.edits or ORIGIN in new.facts or any(player.index.unused_steps()))
        if is_as_it_was and all(each["kind"] is None for each in whole["drift"]):
            return
        report = acceptance.without_expected_drift(whole, recorded)
        if untried := acceptance.untried(report):
            cure = f"Record anew:   pytest --dejarun=record {pasteable(names.typed_id(self._item))}"
            raise DejarunError(f"the test passes, but {self._shown} is not updated: {untried.message}\n  {cure}")
        if not is_in_order:
            raise DejarunError(
                f"the test passes, but {self._shown} is not updated: what a library loads on first use was loaded by "
                "another test than in the recording. Update all the tests in one process, in their usual order."
            )
        if self.lacks_its_changes:
            judged = verdicts.compared(report, recorded, new, "decision", player.settings.volatile)
            self._objection = None if judged.name == SAME else judged
        self._objection = self._objection or acceptance.objection(report, recorded, new, player.settings)
        seed = os.environ.get("PYTHONHASHSEED", "")
        fields = Header(hash_seed=seed if seed.isdigit() else None)
        try:
            successors.write(recorded, new, self._successor, player.settings, fields, dict(player.paths._folders))
        except OSError as error:
            raise DejarunError(f"{self._shown} is not updated, since the new tape was lost: {error}") from error

    def conclude(self) -> str | None:
        """Replace the tape, unless it is up to date. Returns what to say of that.

        Raises:
            DejarunError: The run changed more than was to be accepted, or the tape cannot be written.
        """
        if not os.path.exists(self._successor):
            return None
        found = self._objection and (self._objection.message or self._objection.summary)
        if found and self._item.config.getoption("dejarun") != names.UPDATE_ALL:
            command = _command(self._item, True, names.update_changes(self._item.config))
            raise DejarunError(
                f"{self._shown} is not updated, since more has changed than an update accepts:\n  {found}\n"
                f"  Accept it:     {command}"
            )
        try:
            place = Replacer(self._project).replace(self._tape, self._successor)
        except DejarunError as error:
            raise DejarunError(f"{self._shown} is not updated: {error}") from None
        notes = [labels.other_prompts(Tape(place)), found and f"accepted: {found}"]
        return "; ".join([f"updated {self._shown}", *filter(None, notes)])
