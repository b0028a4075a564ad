"""Runs a suite's jobs on this machine."""

import threading
from collections.abc import Generator, Iterable
from queue import SimpleQueue

from dejarun._experiments.suite import trial
from dejarun._experiments.suite.jobs import Job, Result, execute


def run(jobs: Iterable[Job], at_once: int, timeout: float | None) -> Generator[Result, None, None]:
    """The scheduler that `suite` describes. Each worker is a thread that waits on a `Runner`'s processes."""
    todo: SimpleQueue[Job | None] = SimpleQueue()
    done: SimpleQueue[Result | BaseException] = SimpleQueue()

    def work() -> None:
        try:
            with trial.Runner(timeout=timeout) as runner:
                while (job := todo.get()) is not None:
                    done.put(execute(job, runner))
        except BaseException as error:
            done.put(error)

    workers: list[threading.Thread] = []
    jobs, out = iter(jobs), 0
    try:
        while True:
            while out < at_once and (job := next(jobs, None)) is not None:
                if (out := out + 1) > len(workers):
                    workers.append(threading.Thread(target=work, daemon=True))
                    workers[-1].start()
                todo.put(job)
            if not out:
                return
            if isinstance(result := done.get(), BaseException):
                raise result
            out -= 1
            yield result
    finally:
        for _ in workers:
            todo.put(None)
        for worker in workers:
            worker.join(0.2 if out else None)
