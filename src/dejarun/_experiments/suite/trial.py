"""One replay among many, in a process of its own, with its output out of sight."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from dejarun._engine.replay.report import Report, holds
from dejarun._launch import record, replay, start, warm
from dejarun._launch.protocol import Plan
from dejarun._launch.unattended import Fresh, TimedOut
from dejarun._session.scratch import make_scratch, remove_scratch

_MOST_PARENTS = 4
_MOST_STRIKES = 3


class Trial(NamedTuple):
    report: Report
    tape: str | None  # what the replay wrote

    @property
    def stopped(self) -> bool:
        return self.report["verdict"] == "diverged"

    @property
    def model_calls(self) -> int:
        return sum(call["kind"] == "model" for call in self.report["live"])


class Runner:
    """Runs replays one after another, and forks them from a warm parent where it can.

    The first tape that a program reproduces shows which libraries it imports. A forked replay counts only if it
    reproduces its tape too; any other result comes from a new process, and so does every fork.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self.forked = 0  # replays that a warm parent served
        self._timeout = timeout
        self._parents: list[tuple[str, warm.Parent]] = []  # the latest used is first
        self._cold: set[str] = set()  # programs that do not replay when forked
        self._latest: start.Outcome | None = None  # of a new process
        self._copies: str | None = None  # a folder of the tapes that parents start from

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._parents:
            self._parents.pop()[1].close()
        if self._copies is not None:
            remove_scratch(self._copies)
            self._copies = None

    def run(self, tape: str, command: list[str], changes: dict[str, Any], output: str | None) -> Trial:
        """Raises `DejarunError` if dejarun could not do the job, as opposed to the replay diverging."""
        replayed = replay.replay(tape, command, changes, output, launch=self._launch)
        return Trial(replayed.report, replayed.tape)

    def vouch_for(self, tape: str, project: str) -> None:
        """Have the store vouch for the command of a tape that holds the latest fork."""
        if self._latest is not None:
            record.remember_command(tape, project, self._latest)

    @contextmanager
    def _launch(
        self,
        command: list[str],
        plan: Plan,
        env: dict[str, str],
        hidden: dict[str, str],
        cwd: str | None,
        prepare: Callable[[str], object] | None,
    ) -> Iterator[start.Outcome]:
        hidden = hidden | {"PYTHONBREAKPOINT": "0"}
        plan = plan | {"unattended": True}
        is_plain = not any(value for name, value in plan["wanted"].items() if name not in ("loose", "entry"))
        is_plain = is_plain and plan["wanted"].get("reorder") is None
        key = warm.key(command, env, hidden, cwd) if is_plain else None
        key = None if key in self._cold else key
        tried = None
        for each in [each for each in self._parents if each[0] == key]:
            outcome = None
            with suppress(warm.Unfit):
                try:
                    with each[1].launch(self._timeout, command, plan, env, hidden, cwd) as outcome:
                        tried = each[1]
                except TimedOut:
                    tried = each[1]
            if outcome is not None and _is_reproduced(outcome):
                each[1].strikes = 0
                self._parents.sort(key=lambda other: other is not each)
                self.forked += 1
                yield outcome
                return
            if tried is not None:
                break
        if tried is not None and (fork := plan.get("fork")):
            with suppress(FileNotFoundError):
                os.unlink(fork)
        fresh = partial(Fresh, self._timeout)
        with start.launch(command, plan | {"learn": key is not None}, env, hidden, cwd, prepare, fresh) as outcome:
            self._latest = outcome
            if key is not None and _is_reproduced(outcome):
                self._learn(key, tried, warm.Parent(self._lasting(plan), outcome.heard["replayed"]["modules"]))
            yield outcome

    def _lasting(self, plan: Plan) -> Plan:
        """The plan with a copy of its tape, which may be gone by the time that a parent is needed and starts."""
        self._copies = self._copies or make_scratch()
        return plan | {"tape": shutil.copyfile(plan["tape"], os.path.join(self._copies, os.urandom(8).hex()))}

    def _learn(self, key: str, tried: warm.Parent | None, new: warm.Parent) -> None:
        """A new process reproduced what no parent did."""
        if tried is not None:
            tried.strikes += 1
        else:
            self._parents.insert(0, (key, new))
        own = [parent for other, parent in self._parents if other == key]
        if len(own) > _MOST_PARENTS or any(each.broken or each.strikes >= _MOST_STRIKES for each in own):
            self._cold.add(key)
        kept = [each for each in self._parents if each[0] not in self._cold][:_MOST_PARENTS]
        for each in self._parents:
            if each not in kept:
                each[1].close()
        self._parents = kept


def _is_reproduced(outcome: start.Outcome) -> bool:
    return "started" in outcome.heard and holds(replay.judge(outcome, False).report)
