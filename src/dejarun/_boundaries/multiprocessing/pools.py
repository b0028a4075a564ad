"""`multiprocessing.Pool`.

The program's pool keeps its own methods and result objects. Its jobs go to threads of the run, one for each worker,
which wait for a real pool or for the tape. So results and callbacks are ordered as any threads are.
The private names were checked against CPython 3.11 to 3.14.
"""

import _thread
import multiprocessing
import queue
import threading
from collections.abc import Callable
from multiprocessing import pool as real_pools
from multiprocessing import util
from types import ModuleType
from typing import Any, NamedTuple

from dejarun._boundaries.multiprocessing import jobs
from dejarun._engine import context
from dejarun._patching.patch import wrap
from dejarun.ext import Crossing, Divergence, Lane, here

_READ_AHEAD = 256  # jobs that `imap` takes from an iterator early; a real pool stops when its pipe is full
_pools: Any = real_pools


class _Job(NamedTuple):
    task: tuple[Any, ...]  # the pool's own: result number, index, function, args, kwargs
    name: str
    crossing: Crossing | None


def _thread_of_the_run(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


class _Dispatcher:
    """Stands where a pool has its queue of tasks."""

    def __init__(self, lane: Lane, workers: jobs.Workers, real: Any, size: int) -> None:
        self.cache: dict[int, Any] = {}
        self._lane, self._workers, self._real = lane, workers, real
        self._batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(_READ_AHEAD)
        self._stopping = threading.Event()
        self._gates: set[_thread.LockType] = set()
        self._gates_lock = _thread.RLock()
        self._terminated = False
        self._runners = [_thread_of_the_run(self._run_jobs) for _ in range(size)]
        _thread_of_the_run(self._feed)
        self._deliverer = _thread_of_the_run(self._deliver)

    def put(self, batch: tuple[Any, Any]) -> None:
        tasks, set_length = batch
        # Where the jobs are known at once they begin here, at the program's line.
        self._batches.put(batch if set_length else ([self._begin(task) for task in tasks], None))

    def _begin(self, task: tuple[Any, ...]) -> _Job:
        function, args, kwargs = task[2:]
        if function in (_pools.mapstar, _pools.starmapstar):
            function, chunk = args[0]
            args, kwargs = (), {"each of" if task[2] is _pools.mapstar else "each unpacked": chunk}
        if (lane := here()) is None:
            return _Job(task, "", None)
        call = jobs.job_call(lane.run, function, args, kwargs)
        return _Job(task, call.name, lane.begin(call))

    def _feed(self) -> None:
        for tasks, set_length in iter(self._batches.get, None):
            count = 0
            for task in tasks:
                if set_length is None:
                    self._jobs.put(task)
                    continue
                self._room.acquire()
                if self._stopping.is_set():
                    return
                count += 1
                try:
                    self._jobs.put(self._begin(task))
                except Divergence as divergence:
                    self._outcomes.put((task, (False, divergence)))
            if set_length is not None:
                set_length(count)
        self._dismiss()

    def _dismiss(self) -> None:
        for _ in self._runners:
            self._jobs.put(None)

    def _run_jobs(self) -> None:
        for job in iter(self._jobs.get, None):
            self._room.release()
            if not self._stopping.is_set():
                self._outcomes.put((job.task, self._outcome(job)))
            elif job.crossing is not None:
                job.crossing.close()
        self._outcomes.put(None)

    def _outcome(self, job: _Job) -> tuple[bool, Any]:
        try:
            if job.crossing is None:
                return True, self._call_live(job.task)
            codec = jobs.results(self._lane.run, job.name)
            return True, job.crossing.answer("result", lambda: self._call_live(job.task), codec, last=True)
        except BaseException as error:
            return False, error.with_traceback(None)

    def _call_live(self, task: tuple[Any, ...]) -> Any:
        gate = _thread.allocate_lock()
        outcome: list[tuple[bool, Any]] = []

        def settle(succeeded: bool, value: Any) -> None:
            outcome.append((succeeded, value))
            self._open(gate)

        with self._gates_lock:
            if not self._terminated:
                _pools.Pool.apply_async(self._real, *task[2:], lambda v: settle(True, v), lambda e: settle(False, e))
                gate.acquire()
                self._gates.add(gate)
        gate.acquire()
        succeeded, value = outcome[0] if outcome else (False, ChildProcessError("the pool was terminated"))
        if not succeeded:
            raise value
        return value

    def _open(self, gate: _thread.LockType) -> None:
        with self._gates_lock:
            if gate in self._gates:
                self._gates.remove(gate)
                gate.release()

    def _deliver(self) -> None:
        for _ in self._runners:
            for (number, index, *_), outcome in iter(self._outcomes.get, None):
                if not self._stopping.is_set() and (result := self.cache.get(number)) is not None:
                    result._set(index, outcome)
        if not self._stopping.is_set():
            self._workers.end(self._close_live)

    def _close_live(self) -> None:
        _pools.Pool.close(self._real)
        _pools.Pool.join(self._real)

    def close(self) -> None:
        self._batches.put(None)

    def join(self) -> None:
        self._deliverer.join()

    def terminate(self) -> None:
        self._stopping.set()
        self._dismiss()
        self._batches.put(None)
        self._room.release()
        self._workers.end(self._terminate_live)
        if not context.collecting():
            for runner in self._runners:
                if runner is not threading.current_thread():
                    runner.join()

    def _terminate_live(self) -> None:
        with self._gates_lock:
            self._terminated = True
        _pools.Pool.terminate(self._real)
        for gate in list(self._gates):
            self._open(gate)


def install(module: ModuleType) -> None:
    cls = module.Pool
    initialize, check_running, close, join = cls.__init__, cls._check_running, cls.close, cls.join

    @wrap(cls, "__init__")
    def _(
        self: Any,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        if (lane := here()) is None or isinstance(self, module.ThreadPool):
            return initialize(self, processes, initializer, initargs, maxtasksperchild, context)  # type: ignore[no-any-return]
        self._state, self._pool = module.INIT, []
        self._ctx = context or multiprocessing.get_context()
        real = object.__new__(type(self))
        vars(real).update(vars(self))
        jobs.flush_streams()
        workers = jobs.Workers(lane, "Pool", {"initializer": initializer, "initargs": initargs})

        def start() -> Any:
            initialize(real, processes, initializer, initargs, maxtasksperchild, workers.redirecting(self._ctx))
            for each in (real._inqueue, real._outqueue, real._change_notifier):
                setattr(each, jobs.OF_A_REAL_POOL, True)
            return real._processes

        self._processes = workers.start(start)
        self._pool = getattr(real, "_pool", None) or [None] * self._processes
        self._taskqueue = dispatcher = _Dispatcher(lane, workers, real, self._processes)
        self._cache = dispatcher.cache
        # At exit this runs just before the real pool's own.
        self._terminate = util.Finalize(self, dispatcher.terminate, exitpriority=16)
        self._state = module.RUN

    @wrap(cls, "_check_running")  # each way to give it a job begins with this
    def _(self: Any) -> None:
        check_running(self)
        if not isinstance(self._taskqueue, _Dispatcher) and not isinstance(self, module.ThreadPool):
            jobs.report_foreign(self)

    @wrap(cls, "close")
    def _(self: Any) -> None:
        if not isinstance(self._taskqueue, _Dispatcher):
            close(self)
        elif self._state == module.RUN:
            self._state = module.CLOSE
            self._taskqueue.close()

    @wrap(cls, "join")
    def _(self: Any) -> None:
        if isinstance(self._taskqueue, _Dispatcher) and self._state != module.RUN:
            self._taskqueue.join()
        else:
            join(self)
