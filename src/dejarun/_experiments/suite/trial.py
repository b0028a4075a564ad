"""One replay among many, in a process of its own, with its output out of sight."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from dejarun._engine.changes import Changes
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


class _Setting(NamedTuple):
    """How a program is started."""

    command: list[str]
    env: dict[str, str]
    hidden: dict[str, str]
    cwd: str | None


class Runner:
    """Runs replays one after another, and forks them from a warm parent where it can.

    A program's first run is made in a new process, and shows which libraries it imports. `warm.py` says when the result
    of a parent's child counts. Use it from one thread, which must last: a parent ends with the thread that started it.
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
        setting = _Setting(command, env, hidden | {"PYTHONBREAKPOINT": "0"}, cwd)
        plan, changes = plan | {"unattended": True}, Changes(**plan["wanted"])
        key = warm.key(command, changes, env, hidden, cwd)
        key = None if key in self._cold else key
        tried = None
        for parent in [parent for other, parent in self._parents if other == key]:
            with ExitStack() as running:
                try:
                    forked = (self._fork if changes.is_fork else self._replay)(parent, plan, setting, running)
                except warm.Unfit:
                    _remove_output(plan)
                    continue
                if forked is not None:
                    parent.strikes, self.forked = 0, self.forked + 1
                    self._parents.sort(key=lambda each: each[1] is not parent)
                    if key is not None and "unfit" in forked.heard:
                        self._cold.add(key)
                    yield forked
                    return
            tried = parent
            _remove_output(plan)
            if not changes.is_fork:
                break
        fresh, plan = partial(Fresh, self._timeout), plan | {"learn": key is not None}
        with start.launch(command, plan, env, setting.hidden, cwd, prepare, fresh) as outcome:
            self._latest = outcome
            yield outcome  # after which a fork's tape is whole
            if key is not None and changes.is_fork:
                self._learn_from_a_fork(key, tried, plan, outcome, command)
            elif key is not None and _is_reproduced(outcome):
                self._learn(key, tried, warm.Parent(self._lasting(plan), outcome.heard["replayed"]["learned"]))

    def _replay(self, parent: warm.Parent, plan: Plan, setting: _Setting, running: ExitStack) -> start.Outcome | None:
        """None unless a child of the parent reproduces the tape."""
        with suppress(TimedOut):
            outcome = running.enter_context(parent.launch(self._timeout, setting.command, plan, *setting[1:]))
            if _is_reproduced(outcome):
                return outcome
        return None

    def _fork(self, parent: warm.Parent, plan: Plan, setting: _Setting, running: ExitStack) -> start.Outcome | None:
        """None if the parent fails its proof. Once the fork has run, its result stands, whatever it is."""
        if parent.proof is not None:
            proof, command = parent.proof
            with ExitStack() as proving, suppress(warm.Unfit):
                if self._replay(parent, proof, setting._replace(command=command), proving):
                    parent.proof = None
        if parent.proof is not None:
            return None
        self._latest = running.enter_context(parent.launch(self._timeout, setting.command, plan, *setting[1:]))
        return self._latest

    def _lasting(self, plan: Plan) -> Plan:
        """The plan with a copy of its tape, which may be gone by the time that a parent is needed and starts."""
        self._copies = self._copies or make_scratch()
        return plan | {"tape": shutil.copyfile(plan["tape"], os.path.join(self._copies, os.urandom(8).hex()))}

    def _learn_from_a_fork(
        self, key: str, tried: warm.Parent | None, plan: Plan, outcome: start.Outcome, command: list[str]
    ) -> None:
        """The proof is the fork's own tape, which today's code made. One that was stopped has only its parent's."""
        if (closed := outcome.heard.get("replayed")) is None or closed["lost"] or _was_refused(closed["report"]):
            return
        has_ended, own = closed["report"]["divergence"] is None, plan["fork"]
        assert own is not None
        strict = Changes(entry=plan["wanted"]["entry"])._asdict()
        proof = plan | {"tape": own if has_ended else plan["tape"], "wanted": strict, "fork": None, "learn": False}
        if tried is None:
            self._learn(key, None, warm.Parent(self._lasting(plan), closed["learned"], (self._lasting(proof), command)))
        elif has_ended or tried.broken:
            tried.proof = self._lasting(proof), command
            self._learn(key, tried, tried)

    def _learn(self, key: str, tried: warm.Parent | None, new: warm.Parent) -> None:
        """A new process did what no parent could."""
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


def _was_refused(report: Report) -> bool:
    """Whether the seal stopped something. If that was a library's import, a parent would hide it."""
    return any(each and each["reason"] == "refused" for each in (report["divergence"], *report["drift"]))


def _remove_output(plan: Plan) -> None:
    if output := plan.get("fork"):
        with suppress(FileNotFoundError):
            os.unlink(output)
