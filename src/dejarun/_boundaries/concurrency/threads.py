"""A lane for each thread and each pool job, and the order in which they start and are joined.

The private names were checked against CPython 3.11 to 3.14.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries import telemetry
from dejarun._boundaries.concurrency.locks import in_order
from dejarun._engine import callers, context
from dejarun._patching.patch import pin_hash, wrap
from dejarun._seal import bystanders, leftovers
from dejarun.ext import Lane, here, patch_method


def install(module: ModuleType) -> None:
    if module is threading:
        _patch_threads()
    elif module.__name__ == "concurrent.futures._base":
        _patch_futures(module)
    else:
        _patch_jobs(module._WorkItem)
        _patch_pool(module.ThreadPoolExecutor)


def label_of(function: Any) -> str:
    while hasattr(type(function), "func"):  # a partial
        function = function.func
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__


def run_in(lane: Lane, work: Callable[..., Any], *args: Any) -> Any:
    previous = context.enter(lane)
    try:
        if not lane.run.finished:
            lane.run.turn(lane, "start", lambda: None, lambda _: None)
        return work(*args)
    finally:
        context.enter(previous)


callers.add_root(run_in)


def _patch_threads() -> None:
    thread_class: Any = threading.Thread
    initialize, start, bootstrap = thread_class.__init__, thread_class.start, thread_class._bootstrap_inner
    join, is_alive = thread_class.join, thread_class.is_alive

    @patch_method(threading, "_newname")  # the live sides of boundaries use up numbers too
    def _(lane: Lane, new_name: Any, template: str) -> Any:
        return lane.value("threadname", lambda: new_name(template))

    @wrap(thread_class, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        with context.passthrough():
            self._started = threading.Event()  # not an ordered one: this handshake is no part of the run

    @wrap(thread_class, "start")
    def _(self: Any) -> None:
        target = getattr(self, "_target", None) or self
        if (lane := here()) is not None and (lane := telemetry.lane_for_thread(lane, target)) is not None:
            self._dejarun_lane = lane.child(label_of(target))
            lane.run.threaded = True
            lane.run.spawned(lambda: not is_alive(self))
        elif bystanders.imports and callers.owner(sys._getframe(1)) == callers.USER and bystanders.is_sealed():
            self.run = partial(bystanders.run_sealed, self.run)
        start(self)

    @wrap(thread_class, "_bootstrap_inner")
    def _(self: Any) -> None:
        lane: Lane | None = getattr(self, "_dejarun_lane", None)
        context.thread.outside = True
        if lane is None:
            return bootstrap(self)  # type: ignore[no-any-return]

        def run() -> None:
            del self.run
            if own_run is not None:
                self.run = own_run
            try:
                run_in(lane, self.run)
            except Exception as error:
                if not leftovers.was_refused(error):  # a thread that outlived its replay ends quietly
                    raise

        own_run, self.run = vars(self).get("run"), run
        try:
            bootstrap(self)
        finally:
            lane.run.release_turn()

    def ends(thread: Any, wait: Callable[[], None]) -> bool:
        """Whether the thread had ended after `wait`."""

        def live() -> bool:
            wait()
            return not is_alive(thread)

        def forced(ended: bool) -> bool:
            if ended:
                join(thread)
            return ended

        return in_order(f"join {thread._dejarun_lane.n}", live, forced)

    @wrap(thread_class, "join")
    def _(self: Any, timeout: float | None = None) -> None:
        if hasattr(self, "_dejarun_lane"):
            ends(self, lambda: join(self, timeout))
        else:
            join(self, timeout)

    @wrap(thread_class, "is_alive")
    def _(self: Any) -> bool:
        return not ends(self, lambda: None) if hasattr(self, "_dejarun_lane") else is_alive(self)


def _patch_futures(futures: Any) -> None:
    pin_hash(futures.Future)

    @wrap(futures._AcquireFutures, "__init__")
    def _(self: Any, waited_for: Any) -> None:
        self.futures = sorted(waited_for, key=lambda future: (hash(future), id(future)))  # it went by address alone


def _patch_pool(pool_class: Any) -> None:
    """Keep the threads of a pool that is older than a block out of the run: it may have them already, or not."""

    @patch_method(pool_class, "__init__")
    def _(lane: Lane, initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._dejarun_maker = weakref.ref(lane.run)

    @patch_method(pool_class, "_adjust_thread_count")
    def _(lane: Lane, adjust: Any, self: Any) -> Any:
        if context.process_lane() is not None:
            return adjust(self)
        maker = getattr(self, "_dejarun_maker", None)
        with context.passthrough(lane.value("pool", lambda: maker is None or maker() is not lane.run)):
            adjust(self)


def _patch_jobs(job_class: Any) -> None:
    initialize, run = job_class.__init__, job_class.run

    @wrap(job_class, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._dejarun_lane, self._dejarun_is_sealed = None, bystanders.is_replayed()
        if (lane := here()) is not None:
            self._dejarun_lane = lane.child(label_of(getattr(self, "fn", self)))
            lane.run.threaded = True
            lane.run.spawned(self.future.done)

    @wrap(job_class, "run")
    def _(self: Any, *args: Any) -> None:
        lane = getattr(self, "_dejarun_lane", None)
        if lane is None and getattr(self, "_dejarun_is_sealed", False):
            bystanders.run_sealed(run, self, *args)
        elif lane is None:
            with context.passthrough():  # whoever started this worker, the job is not theirs
                run(self, *args)
        else:
            try:
                run_in(lane, lambda: run(self, *args))
            finally:
                if here() is None:  # a worker from before the run, whose next wait is no event
                    lane.run.release_turn()
