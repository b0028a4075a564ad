"""A suite's unit of work: one run of one tape, and its verdict. Jobs and results are plain data, so they can travel.

A scheduler is a function `run(jobs, at_once, timeout) -> Iterator[Result]`; `local.run` is the model. It yields
one result for each job, as they finish. It takes a job from `jobs` only when a worker is free for it, and only after it
has yielded the result that freed the worker: the budget of calls and the journal depend on that.
"""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._engine.replay.report import Report, holds
from dejarun._errors import DejarunError
from dejarun._experiments.budget import Budget
from dejarun._experiments.suite import acceptance, checks, verdicts
from dejarun._experiments.suite.succession import Succession, Successor
from dejarun._experiments.suite.verdicts import CUT, ERROR, SAME, Cost, Verdict
from dejarun._kinds.database import READS
from dejarun._launch.entries import EntryIsGone
from dejarun._providers import prices

if TYPE_CHECKING:
    from dejarun._experiments.suite.trial import Runner

CHANGED_ARM, BASELINE_ARM = "changed", "baseline"
BY_A_TEST = "test"  # in place of a level: whoever made the job judges the run's decisions and its ending
_checks: dict[tuple[str, int], checks.Check] = {}
_checking = threading.RLock()  # a user's check need not be thread-safe


class Job(NamedTuple):
    """Paths are read from the working directory, which is inside the project.

    Attributes:
        number: Its place in the suite. Its result carries the same.
        command: Empty for the recorded one.
        changes: The keywords of `validate.resolve`.
        check: `FILE.py:FUNC`.
        max_calls, max_usd: The most live model calls, a judge's included, and the most to spend on them.
        dearest_usd: The most that one of an earlier job's calls has cost.
        judge: What a model is to find true of the run's reply.
        as_recorded: The code that made the tape is gone, so its recorded prompts, or the recording, stand for it.
        update: Make a successor of the new run, unless the tape is up to date.
    """

    number: int
    tape: str
    command: list[str]
    changes: dict[str, Any]
    level: str = "decision"
    check: str | None = None
    trial: int = 1
    arm: str = CHANGED_ARM
    max_calls: int | None = None
    as_recorded: bool = False
    update: bool = False
    max_usd: float | None = None
    judge: Sequence[str] = ()
    judge_model: str | None = None
    dearest_usd: float = 0.0

    @property
    def live(self) -> set[str]:
        """The WHATs that are always live."""
        given = self.changes
        rewrites = "model" in given or "param" in given
        implied = "from_" in given or (rewrites and {"model", "all"}.isdisjoint(given.get("allow", ())))
        return set(given.get("live") or ["model"] * implied)

    @property
    def may_be_live(self) -> set[str]:
        return self.live | set(self.changes.get("allow", ()))

    @property
    def asks_a_model(self) -> bool:
        return bool(self.judge or {"model", "all"} & self.may_be_live)

    @property
    def acts(self) -> bool:
        """Whether it may have a side effect, and so must never be run twice."""
        return bool(self.may_be_live - {"model", READS})


class Result(NamedTuple):
    """What came of a job. `Result(job.number, Verdict("error", why))` is one that could not be done.

    Attributes:
        calls, usd: The live model calls that it made, and what they cost.
        sources: The project files that it ran or read.
        tape: The new tape of a run that did not pass, or the successor.
    """

    number: int
    verdict: Verdict
    calls: int = 0
    seconds: float = 0.0
    before: Cost | None = None
    after: Cost | None = None
    sources: tuple[str, ...] = ()
    tape: bytes | None = None
    successor: Successor | None = None
    usd: float | None = 0.0
    dearest_usd: float = 0.0


def execute(job: Job, runner: Runner) -> Result:
    """Whatever is wrong with the job is an `error` verdict, and no exception."""
    started = time.monotonic()
    try:
        is_plain = not (job.changes or job.check or job.update or job.judge)
        result = _as_recorded(job) if job.as_recorded else _strictly(job, runner) if is_plain else None
        if result is None:
            with tempfile.TemporaryDirectory(prefix="dejarun-test-") as folder:
                result = _with_new_tape(job, runner, os.path.join(folder, "new.tape"))
    except Exception as error:
        result = Result(job.number, _error(error))
    message = result.verdict.message.replace(os.path.abspath(job.tape), job.tape)
    return result._replace(verdict=result.verdict._replace(message=message), seconds=time.monotonic() - started)


def load_check(spec: str) -> checks.Check:
    """`checks.load`, once for each version of the file."""
    path, changed = spec.rpartition(":")[0], 0
    with suppress(OSError):
        changed = os.stat(path).st_mtime_ns
    with _checking:
        if (key := (os.path.abspath(spec), changed)) not in _checks:
            _checks[key] = checks.load(spec)
        return _checks[key]


def _error(error: Exception) -> Verdict:
    message = str(error) if isinstance(error, DejarunError | OSError) else f"{type(error).__name__}: {error}"
    entry = error.likely if isinstance(error, EntryIsGone) else None
    return Verdict(ERROR, message.partition("\n")[0], message, entry=entry)


def _strictly(job: Job, runner: Runner) -> Result | None:
    """Most replays need no new tape. None for one that drifted, which does."""
    report = runner.run(job.tape, job.command, {}, None).report
    if report["divergence"] is not None:
        return Result(job.number, verdicts.diverged(report["divergence"], has_changes=False))
    is_same = report["verdict"] == "reproduced" or (holds(report) and job.level != "exact")
    return Result(job.number, verdicts.with_notes(Verdict(SAME), report)) if is_same else None


def _with_new_tape(job: Job, runner: Runner, output: str) -> Result:
    recorded, changes = Tape(job.tape), dict(job.changes)
    succession = Succession(runner, recorded, job.command, changes, os.path.dirname(output)) if job.update else None
    if succession and succession.is_up_to_date and not (job.check or job.judge):
        return Result(job.number, Verdict(SAME))
    if job.max_calls is not None:
        changes["max_calls"] = max(job.max_calls - bool(job.judge), 0)
    if job.max_usd is not None:
        changes |= {"max_usd": job.max_usd, "dearest_usd": job.dearest_usd}
    new, calls, successor, for_the_judge = None, None, None, Budget()
    try:
        # A fix ends otherwise than the failure did, so a check gets a new run. A strict replay is quicker, if it holds.
        is_new_run = job.update or bool(job.check and job.changes)
        done = runner.run(job.tape, job.command, changes | ({"new_run": True} if is_new_run else {}), output)
        if job.check and not is_new_run and done.stopped:
            with suppress(FileNotFoundError):
                os.unlink(output)
            done = runner.run(job.tape, job.command, {"new_run": True}, output)
        calls = done.model_calls
        new = Tape(output) if not done.stopped else _readable(output)
        verdict = (_judge_update if job.update else _judge)(job, done.report, recorded, new)
        if job.judge and new and verdicts.is_ready_for_a_judge(verdict):
            for_the_judge = _what_is_left(job, calls, verdicts.spent(new))
            verdict = _ask_the_judge(job, new, for_the_judge)
        if (
            succession
            and new
            and verdict.name != CUT
            and not (done.stopped or verdict.name == ERROR or acceptance.untried(done.report))
        ):
            if isinstance(made := succession.make(new, done.report), Successor):
                output, successor = succession.path, made
            else:
                verdict = made or verdict
        verdict = verdicts.with_notes(verdict, done.report)
    except Exception as error:
        verdict, new = _error(error), new or _readable(output)
    if new is None:
        return Result(job.number, verdict, calls or 0)
    if calls is None:  # it timed out, say, but what it asked is paid for
        calls = verdicts.live_calls(new) if job.may_be_live else 0
    before, after = verdicts.costs(recorded, new)
    kept = None
    if successor or (verdict.name not in (SAME, CUT) and job.arm == CHANGED_ARM):
        with open(output, "rb") as file:
            kept = file.read()
    sources = tuple(recorded.facts.get("source", {}) | new.facts.get("source", {}))
    usd = prices.total([verdicts.spent(new) if job.may_be_live else 0.0, for_the_judge.known_usd])
    calls, dearest = calls + for_the_judge.calls, verdicts.dearest(new) if job.max_usd is not None else 0.0
    return Result(job.number, verdict, calls, 0.0, before, after, sources, kept, successor, usd, dearest)


def _what_is_left(job: Job, calls: int, usd: float | None) -> Budget:
    budget = Budget(job.max_calls, job.max_usd)
    budget.spend(calls, usd)
    return Budget(*budget.left)


def _ask_the_judge(job: Job, tape: Tape, budget: Budget) -> Verdict:
    from dejarun._experiments.suite import judges

    return judges.verdict_on(tape, Tape(job.tape), list(job.judge), job.judge_model, budget)


def _readable(path: str) -> Tape | None:
    try:
        return Tape(path)
    except DejarunError:
        return None


def _judge(job: Job, report: Report, recorded: Tape, new: Tape | None) -> Verdict:
    if report["verdict"] == "diverged" or new is None:
        assert report["divergence"] is not None  # a run that ends has a tape
        verdict = verdicts.diverged(report["divergence"], has_changes=bool(job.changes.keys() - {"entry"}))
        if new is None or verdict.name == CUT:
            return verdict
        return verdicts.outage(new, stopped=True) or verdicts.stopped(verdict, recorded, new, _volatile())
    if outage := verdicts.outage(new, stopped=False):
        return outage
    if job.level == BY_A_TEST:
        return Verdict(SAME)
    if job.check is None:
        return verdicts.compared(report, recorded, new, job.level, _volatile())
    with _checking:
        passed = load_check(job.check)(recorded, new)
    if not passed:
        return verdicts.failed_check(recorded, new, _volatile())
    return acceptance.untried(report) or Verdict(SAME)


def _judge_update(job: Job, report: Report, recorded: Tape, new: Tape | None) -> Verdict:
    report = acceptance.without_expected_drift(report, recorded)
    verdict = _judge(job, report, recorded, new)
    if new is None or verdict.name == ERROR or report["verdict"] == "diverged":
        return verdict
    if (untried := acceptance.untried(report)) or verdict.name not in (SAME, verdicts.UNKNOWN):
        return untried or verdict
    objection = acceptance.objection(report, recorded, new, _settings.load(_settings.find_project()))
    if verdict.name != SAME:  # a write that was lost says more than a doubt does
        return objection if objection and objection.name == verdicts.CHANGED else verdict
    return objection or (None if job.level == BY_A_TEST else acceptance.other_ending(recorded, new)) or verdict


def _volatile() -> tuple[str, ...]:
    return _settings.load(_settings.find_project()).volatile


def _as_recorded(job: Job) -> Result:
    result = _decisions_as_recorded(job)
    if not job.judge or result.verdict.name not in (SAME, verdicts.UNKNOWN):
        return result
    verdict = _ask_the_judge(job, Tape(job.tape), budget := _what_is_left(job, result.calls, result.usd))
    usd = prices.total([result.usd, budget.known_usd])
    return result._replace(verdict=verdict, calls=result.calls + budget.calls, usd=usd)


def _decisions_as_recorded(job: Job) -> Result:
    if job.check:
        recorded = Tape(job.tape)
        with _checking:
            passed = load_check(job.check)(recorded, recorded)
        return Result(job.number, Verdict(SAME if passed else verdicts.CHANGED))
    from dejarun._experiments.resample.questions import Options
    from dejarun._experiments.resample.sampling import Resampling

    work = Resampling([job.tape], Options(None, None, os.environ), 1, job.max_calls, _volatile(), job.max_usd)
    work.tallies = [tally for tally in work.tallies if (tally.step.n or 0) >= job.changes.get("from_", 0)]
    work.run(lambda _: None)
    failures = [why for tally in work.tallies for why in tally.failures] + list(work.sender.given_up.values())
    if failures:
        verdict = Verdict(ERROR, "a recorded prompt got no reply", failures[0], is_transient=True)
    elif not all(tally.trials for tally in work.tallies):
        verdict = Verdict(CUT)
    elif not all(tally.same for tally in work.tallies):
        verdict = Verdict(verdicts.CHANGED)
    else:
        verdict = Verdict(verdicts.UNKNOWN if work.unjudged else SAME)
    return Result(job.number, verdict, work.sender.calls, usd=work.sender.usd)
