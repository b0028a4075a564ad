"""Feeds a plan's jobs to a scheduler, within a budget of model calls, and skips those that are already paid for."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from dejarun._experiments.suite.folder import Folder
from dejarun._experiments.suite.jobs import Job, Result
from dejarun._experiments.suite.planning import Plan
from dejarun._experiments.suite.verdicts import CUT

Scheduler = Callable[[Iterable[Job]], Generator[Result, None, None]]


class Run(NamedTuple):
    job: Job
    result: Result
    new_tape: str | None


class Running:
    """Attributes: `runs`, by job number, which are good after Ctrl-C too; `todo`, the jobs not done earlier."""

    def __init__(self, plan: Plan, folder: Folder, max_calls: int | None) -> None:
        self._jobs, self._folder, self._calls_left = plan.jobs, folder, max_calls
        self._lent: dict[int, int] = {}
        self.runs = {n: Run(plan.jobs[n], *earlier) for n, earlier in folder.earlier(plan.jobs).items()}
        self.calls = 0
        self.resumed = len(self.runs)
        self.todo = [job for job in plan.jobs if job.number not in self.runs]

    @property
    def is_over(self) -> bool:
        """False if running it again would add to it."""
        verdicts = [run.result.verdict for run in self.runs.values()]
        return len(verdicts) == len(self._jobs) and not any(each.is_transient for each in verdicts)

    def _due(self) -> Iterator[Job]:
        """A job borrows the whole budget, so no scheduler can overspend it."""
        for job in self.todo:
            if self._calls_left is not None and {"model", "all"} & job.may_be_live:
                if not self._calls_left and (job.acts or "model" in job.live) and not (job.as_recorded and job.check):
                    continue
                job = job._replace(max_calls=self._calls_left)
                self._lent[job.number], self._calls_left = self._calls_left, 0
            self._folder.starting(job)
            yield job

    def run(self, scheduler: Scheduler, progress: Callable[[], None]) -> None:
        with closing(scheduler(self._due())) as results:
            for result in results:
                job = self._jobs[result.number]
                self.calls += result.calls
                if self._calls_left is not None:
                    self._calls_left += max(self._lent.pop(job.number, 0) - result.calls, 0)
                kept = self._folder.finished(job, result)
                if result.verdict.name != CUT:
                    self.runs[job.number] = Run(job, result._replace(tape=None), kept)
                progress()
