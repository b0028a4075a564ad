"""Threads that requests share: those of executors and of anyio. They belong to no run, and each job to its request.

The private names were checked against CPython 3.11 to 3.14, and anyio 3.5 and 4.16.
"""

import _thread
import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.concurrency.anyio_backend import Start, around_jobs
from dejarun._boundaries.concurrency.threads import label_of, run_in
from dejarun._engine import context
from dejarun._service.shared import waits
from dejarun.ext import Lane, patch_method

_LAST_STRETCH = 2  # seconds: ample for what a job computes after its last event, and a short delay for edited code


def patch_executor(module: ModuleType) -> None:
    @patch_method(module.ThreadPoolExecutor, "_adjust_thread_count", always=True)
    def _(lane: Lane | None, adjust: Any, self: Any) -> None:
        with context.passthrough():
            adjust(self)


async def _on_a_worker(real: Start, func: Any, args: tuple[Any, ...]) -> Any:
    if (lane := waits.in_a_request()) is None or (crossing := waits.begin_wait(lane, "a thread")) is None:
        return await real(func, args)
    job = _Job(lane, partial(func, *args))
    start, task = partial(real, job.run, ()), None
    if crossing.origin != "live":  # the tape has only the wait, and the job is the program's own code
        with context.passthrough():
            task = asyncio.ensure_future(start())
    await crossing.answer_async("result", start, waits.NOTHING, last=True)
    if task is not None:
        await job.join(task)
    return job.result()


def patch_anyio(module: ModuleType) -> None:
    around_jobs(module, _on_a_worker)


class _Job:
    """The program's function, on a worker of anyio's. Its result never passes through the tape."""

    def __init__(self, parent: Lane, function: Callable[[], Any]) -> None:
        self._lane, self._function = parent.child(label_of(function)), function
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self._started, self._running = False, _thread.allocate_lock()
        self._running.acquire()
        parent.run.threaded = True

    def run(self) -> None:
        self._started = True
        self._lane.run.spawned(lambda: not self._running.locked())
        try:
            with context.passthrough(False):
                self._outcome.append((run_in(self._lane, self._function), None))
        except BaseException as error:
            self._outcome.append((None, error))
        finally:
            self._running.release()
            self._lane.run.release_turn()

    async def join(self, task: Awaitable[None]) -> None:
        """Wait for the job to end. Its last event has passed, and the loop must not move on in the meantime."""
        if self._started and self._running.acquire(timeout=_LAST_STRETCH):
            self._running.release()
        else:  # edited code, which needs the loop
            await task

    def result(self) -> Any:
        value, error = self._outcome.pop()
        if error is None:
            return value
        try:
            if isinstance(error, StopIteration):
                raise RuntimeError("coroutine raised StopIteration") from error
            raise error
        finally:
            del error
