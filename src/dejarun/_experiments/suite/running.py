"""Feeds a plan's jobs to a scheduler, within a budget, and skips those that are already paid for."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from dejarun._experiments.budget import Budget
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

    def __init__(self, plan: Plan, folder: Folder, budget: Budget) -> None:
        self._jobs, self._folder, self.budget = plan.jobs, folder, budget
        self.runs = {n: Run(plan.jobs[n], *earlier) for n, earlier in folder.earlier(plan.jobs).items()}
        self._is_used_up = False
        self._dearest: dict[str | None, float] = defaultdict(float)  # the cost of one call, by the model of --model
        self.resumed = len(self.runs)
        self.todo = [job for job in plan.jobs if job.number not in self.runs]

    @property
    def is_over(self) -> bool:
        """False if running it again would add to it."""
        verdicts = [run.result.verdict for run in self.runs.values()]
        return len(verdicts) == len(self._jobs) and not any(each.is_transient for each in verdicts)

    def _due(self) -> Iterator[Job]:
        """A job is given all that is left of the budget. So under a cap, a scheduler must run one at a time."""
        for job in self.todo:
            if self.budget.is_capped and job.asks_a_model:
                calls, usd = self.budget.left
                always_asks = job.judge or ((job.acts or "model" in job.live) and not (job.as_recorded and job.check))
                if always_asks and (calls == 0 or self._is_used_up):
                    continue
                job = job._replace(max_calls=calls, max_usd=usd, dearest_usd=self._dearest[job.changes.get("model")])
            self._folder.starting(job)
            yield job

    def run(self, scheduler: Scheduler, progress: Callable[[], None]) -> None:
        with closing(scheduler(self._due())) as results:
            for result in results:
                job = self._jobs[result.number]
                self.budget.spend(result.calls, result.usd)
                model = job.changes.get("model")
                self._dearest[model] = max(self._dearest[model], result.dearest_usd)
                self._is_used_up |= result.verdict.name == CUT
                kept = self._folder.finished(job, result)
                if result.verdict.name != CUT:
                    self.runs[job.number] = Run(job, result._replace(tape=None), kept)
                progress()
