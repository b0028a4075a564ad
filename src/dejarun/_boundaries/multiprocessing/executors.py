"""`ProcessPoolExecutor`. Its futures are those of a thread pool of the run, whose jobs wait for the real ones.

The private names were checked against CPython 3.11 to 3.14.
"""

import functools
import threading
from concurrent.futures import Future
from concurrent.futures import thread as thread_pools
from types import ModuleType
from typing import Any

from dejarun._boundaries.multiprocessing import jobs
from dejarun._engine.seam import Lane
from dejarun._patching.patch import patch_method, wrap


class _StandIn:
    def __init__(self, workers: jobs.Workers, size: int) -> None:
        self.workers = workers
        self.threads = thread_pools.ThreadPoolExecutor(size)
        self.launched = False
        self.closing: threading.Thread | None = None


def install(module: ModuleType) -> None:
    cls = module.ProcessPoolExecutor
    patch_method(cls, "__init__")(_start)
    _patch_submit(cls, module)
    _patch_shutdown(cls)
    # At exit, the latest runs first: jobs that wait in our threads must reach the real pool before it closes.
    threading._register_atexit(thread_pools._python_exit)  # type: ignore[attr-defined]


def _start(
    lane: Lane,
    real: Any,
    self: Any,
    max_workers: Any = None,
    mp_context: Any = None,
    initializer: Any = None,
    initargs: Any = (),
    **more: Any,
) -> None:
    workers = jobs.Workers(lane, "ProcessPoolExecutor", {"initializer": initializer, "initargs": initargs})
    self._broken, self._processes = False, {}

    def start() -> Any:
        real(self, max_workers, mp_context, initializer, initargs, **more)
        self._mp_context = workers.redirecting(self._mp_context)
        return self._max_workers

    self._max_workers = workers.start(start)
    self._dejarun = _StandIn(workers, self._max_workers)


def _patch_submit(cls: Any, module: ModuleType) -> None:
    @patch_method(cls, "submit")
    def _(lane: Lane, real: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (stand_in := getattr(self, "_dejarun", None)) is None:
            jobs.report_foreign(self)
            return real(self, fn, *args, **kwargs)
        if broken := lane.value("broken pool", lambda: self._broken):
            raise module.BrokenProcessPool(broken)
        if not stand_in.launched and stand_in.closing is None:
            stand_in.launched = True
            jobs.flush_streams()
            # Forked workers must see memory as it is now, not when a thread gets round to it.
            stand_in.workers.only_live(lambda: _launch(self))
        is_chunk = isinstance(fn, functools.partial) and fn.func is module._process_chunk
        call = jobs.job_call(lane.run, fn, args, kwargs, jobs.function_name(fn.args[0] if is_chunk else fn))
        crossing, codec = lane.begin(call), jobs.results(lane.run, call.name)

        def job() -> Any:  # tapes hold its qualified name, as the label of a lane
            return crossing.answer("result", lambda: real(self, fn, *args, **kwargs).result(), codec, last=True)

        future: Future[Any] = stand_in.threads.submit(job)
        future.add_done_callback(lambda _: crossing.close())
        return future


def _launch(executor: Any) -> None:
    with executor._shutdown_lock:
        if executor._shutdown_thread:
            return
        if executor._safe_to_dynamically_spawn_children:
            executor._adjust_process_count()
        executor._start_executor_manager_thread()
        executor._call_queue._start_thread()  # the first job may come as Python exits, when no thread can start


def _patch_shutdown(cls: Any) -> None:
    real = cls.shutdown

    @wrap(cls, "shutdown")
    def _(self: Any, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if (stand_in := getattr(self, "_dejarun", None)) is None:
            return real(self, wait, cancel_futures=cancel_futures)  # type: ignore[no-any-return]

        def finish() -> None:  # tapes hold its qualified name, as the label of a lane
            stand_in.threads.shutdown()
            stand_in.workers.end(lambda: real(self))

        stand_in.threads.shutdown(wait=False, cancel_futures=cancel_futures)
        if stand_in.closing is None:
            if wait:
                return finish()
            stand_in.closing = threading.Thread(target=finish)
            stand_in.closing.start()
        if wait:
            stand_in.closing.join()
