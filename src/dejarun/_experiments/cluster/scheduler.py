"""Runs a suite's jobs on the workers of a Dask scheduler.

Dask repeats the tasks of a lost worker. So each attempt at a job has one ticket on the scheduler, and a task that finds
it taken does nothing. Whether there is another attempt is decided here alone.
"""

import logging
import os
import pickle
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from dejarun import __version__
from dejarun._analysis import Tape
from dejarun._errors import DejarunError, say
from dejarun._experiments.cluster import project_copy, worker
from dejarun._experiments.suite.jobs import Job, Result
from dejarun._experiments.suite.verdicts import CUT, ERROR, Verdict

_MOST_LOSSES = 3
_LOOK_EVERY = 0.5  # seconds
_NOT_REPEATED = "its worker was lost, and it is not run again as it may have had a side effect"


@dataclass
class _Task:
    """A job, through all its attempts.

    Attributes:
        share: The most that an attempt gets of the job's calls, since a lost one is charged all that it got.
        spent: By earlier attempts.
    """

    job: Job
    share: int | None = None
    spent: int = 0
    losses: int = 0
    ticket: Any = None
    future: Any = None

    @property
    def left(self) -> int | None:
        return None if self.job.max_calls is None else self.job.max_calls - self.spent

    @property
    def allowed(self) -> int | None:
        return self.left if self.share is None or self.left is None else min(self.share, self.left)

    def failed(self, why: str) -> Result:
        verdict = Verdict(ERROR, why.partition("\n")[0], why, is_transient=not self.job.acts)
        return Result(self.job.number, verdict, self.spent + (self.allowed or 0))

    def settle(self, result: Result | None) -> Result | None:
        """Takes an attempt's result, or None for one that was lost. Returns None if there is to be another."""
        if result is not None:
            was_short = result.verdict.name == CUT and self.allowed != self.left
            self.spent, self.share = self.spent + result.calls, None
            return None if was_short else result._replace(calls=self.spent)
        self.losses += 1
        charge = f" The {self.allowed} calls that it could make count as made." if self.allowed else ""
        say(f"a worker was lost during a run of {self.job.tape}.{charge}")
        if self.job.acts:
            return self.failed(_NOT_REPEATED)
        if self.losses == _MOST_LOSSES:
            return self.failed(f"its worker was lost {_MOST_LOSSES} times. See whether the run uses up the memory.")
        self.spent += self.allowed or 0
        return Result(self.job.number, Verdict(CUT), self.spent) if self.left == 0 else None


def run(address: str, jobs: Iterable[Job], at_once: int | None, timeout: float | None) -> Generator[Result, None, None]:
    """The scheduler that `suite` describes. Without `at_once`, each thread of each worker has a job, unless jobs act.

    Raises:
        DejarunError: The cluster cannot be used. If it fails later, the jobs under way are errors, and no more are run.
    """
    jobs = iter(jobs)
    with _connect(address) as cluster:
        while True:
            while len(cluster.tasks) < (at_once or max(cluster.threads, 1)) and (job := next(jobs, None)) is not None:
                at_once = at_once or (1 if job.acts else None)
                try:
                    cluster.add(job)
                except (DejarunError, OSError) as error:
                    yield Result(job.number, Verdict(ERROR, str(error).partition("\n")[0], str(error)))
            if not cluster.tasks:
                return
            try:
                result = cluster.advance(timeout)
            except Exception as error:
                why = str(error) if isinstance(error, DejarunError) else f"the cluster at {address} failed: {error!r}"
                yield from [task.failed(why) for task in cluster.tasks.values()]
                return
            if result is not None:
                yield result


@contextmanager
def _connect(address: str) -> Iterator["_Cluster"]:
    try:
        import dask
        import distributed
    except ImportError as error:
        raise DejarunError(f"--cluster needs Dask ({error}). Install it: pip install 'dejarun[dask]'") from None
    patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    logging.disable()  # Dask's tracebacks would bury our account of the same failure
    warnings.filterwarnings("ignore", "Sending large graph")
    try:
        client = distributed.Client(address, timeout=patience, set_as_default=False, name="dejarun")
    except Exception as error:
        raise DejarunError(
            f"cannot reach a Dask scheduler at {address}: {error.__cause__ or error}\n"
            "  Give --cluster the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from None
    with ExitStack() as stack:
        stack.callback(_quietly, client.close, timeout=5)
        cluster = _Cluster(client, address, patience)
        stack.callback(cluster.close)
        yield cluster


def _quietly(call: Any, *args: object, **keywords: object) -> None:
    """Tidy up on a cluster that may be gone."""
    with suppress(Exception):
        call(*args, **keywords)


class _Cluster:
    """Attributes: `tasks`, those without a result, by job number; `threads`, of all workers when last counted."""

    def __init__(self, client: Any, address: str, patience: float) -> None:
        self._client, self._address, self._patience = client, address, patience
        self._suite = f"dejarun-{os.urandom(8).hex()}"
        self._done: SimpleQueue[_Task] = SimpleQueue()
        self._counted, self._staffed = 0.0, time.monotonic()
        self.tasks: dict[int, _Task] = {}
        self.threads = 0
        while not self._count():
            time.sleep(_LOOK_EVERY)
        self._check_versions()
        self._project = project_copy.Project()
        for path, why in self._project.withheld.items():
            say(f"{path} is not sent to the cluster, as it {why}")
        # As a task's result, unlike scattered data, it outlives the workers that hold it.
        self._copy = client.submit(bytes, pickle.dumps(self._project.copy), key=f"{self._suite}-project")

    def _count(self) -> int:
        if (now := time.monotonic()) >= self._counted + _LOOK_EVERY:
            if self._client.status != "running":
                raise DejarunError(f"the scheduler at {self._address} was lost. Start it, and run this again.")
            self.threads, self._counted = sum(self._client.nthreads().values()), now
            if self.threads:
                self._staffed = now
            elif now > self._staffed + self._patience:
                raise DejarunError(
                    f"the scheduler at {self._address} has had no worker for {self._patience:g} s. "
                    f"Start one: dask worker {self._address}"
                )
        return self.threads

    def _check_versions(self) -> None:
        cure = f"Install 'dejarun[dask]=={__version__}' for the scheduler and every worker."
        try:
            found = {"the scheduler": self._client.run_on_scheduler(worker.version)}
            found |= self._client.run(worker.version, on_error="return")
        except Exception as error:
            found = {f"the cluster at {self._address}": error}
        for where, version in found.items():
            if isinstance(version, OSError) and where != f"the cluster at {self._address}":
                continue  # a worker that has just left
            if version != __version__:
                what = f"has dejarun {version}" if isinstance(version, str) else f"cannot load dejarun: {version!r}"
                raise DejarunError(f"{where} {what}. {cure}")

    def add(self, job: Job) -> None:
        tape = Tape(job.tape)
        self._project.check(job, tape)
        share = 20 + 5 * sum(step.kind == "model" for step in tape.steps)
        self.tasks[job.number] = _Task(job, None if job.acts else share)

    def advance(self, timeout: float | None) -> Result | None:
        """Start what is due, and wait a moment for a result."""
        from distributed import KilledWorker

        for task in self.tasks.values():
            if task.future is None:
                self._start(task, timeout)
        try:
            task = self._done.get(timeout=_LOOK_EVERY)
        except Empty:
            self._count()
            return None
        try:
            if not task.future.done():  # its worker was lost between finishing and now
                raise TimeoutError
            answer = task.future.result(timeout=self._patience)
        except TimeoutError:
            self._watch(task)
            return None
        except KilledWorker:
            answer = None
        except Exception:
            self._counted = 0.0
            self._count()  # a lost scheduler is the better explanation
            raise
        task.ticket.close()
        task.future = None
        if (result := task.settle(answer)) is not None:
            del self.tasks[task.job.number]
        return result

    def _start(self, task: _Task, timeout: float | None) -> None:
        from distributed import Queue

        self._count()
        name = f"{self._suite}-{os.urandom(8).hex()}"
        job = project_copy.portable(task.job._replace(max_calls=task.allowed))
        with open(job.tape, "rb") as file:
            order = worker.Order(__version__, self._suite, name, job, file.read(), timeout)
        task.ticket = Queue(name, self._client)
        task.ticket.put(1)
        task.future = self._client.submit(worker.work, self._copy, pickle.dumps(order), key=name, retries=0)
        self._watch(task)

    def _watch(self, task: _Task) -> None:
        task.future.add_done_callback(lambda _: self._done.put(task))

    def close(self) -> None:
        if self._client.status == "running":
            for task in self.tasks.values():
                if task.future is not None:
                    _quietly(task.ticket.get, batch=True)  # so that it cannot start any more
                    _quietly(task.ticket.close)
            _quietly(self._client.run, worker.release, self._suite, on_error="ignore", callback_timeout=10)
