"""A lane for each task, and every callback of a run passed to the engine. For asyncio's own loop and uvloop.

The private names were checked against CPython 3.11 to 3.14, and uvloop 0.18 and 0.24.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import sys
import time
from collections.abc import Callable
from contextvars import Context
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

from dejarun._boundaries.ambient.clock import real_monotonic
from dejarun._boundaries.concurrency.threads import label_of
from dejarun._engine import context
from dejarun._engine.context import AWAY, LANE, PASSTHROUGH, here
from dejarun._engine.order.loops import Callback
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._patching.patch import give_hash, patch_method, pin_hash, pinned_hash, wrap


class Task(asyncio.Task[Any]):
    __hash__ = pinned_hash

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        give_hash(self)
        super().__init__(*args, **kwargs)


class Future(asyncio.Future[Any]):
    __hash__ = pinned_hash


Task.__module__ = Future.__module__ = "_asyncio"


def _task_numbers(run: Run) -> itertools.count[int]:
    """Number a run's tasks by itself, since the live sides of boundaries use up asyncio's."""
    return itertools.count(1)


def _current_task() -> Any:
    loop = asyncio._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def install(module: ModuleType) -> None:
    if module is not asyncio:
        return _patch_loop(module.Loop)
    context.current_task = _current_task
    # The loop schedules by the real clock. What it tells the program is taped in `_patch_loop`.
    real_clock = SimpleNamespace(monotonic=real_monotonic, get_clock_info=time.get_clock_info)
    asyncio.base_events.time = real_clock  # type: ignore[attr-defined]
    _patch_loop(asyncio.BaseEventLoop)
    pin_hash(asyncio.tasks._GatheringFuture)  # type: ignore[attr-defined]
    _patch_as_completed()
    if hasattr(asyncio, "eager_task_factory"):
        patch_method(asyncio, "eager_task_factory")(_start_eagerly)


def _lane_for(callback: Any, given: Context | None) -> Lane | None:
    """The lane in which a callback that is being scheduled will run, or None if it is no run's."""
    if given is not None and given.get(PASSTHROUGH):
        return None
    if type(callback).__name__ == "TaskStepMethWrapper" or getattr(callback, "__name__", None) == "task_wakeup":
        task = callback.__self__
        lane: Lane | None = getattr(task, LANE, None) or _adopt(task)
        return None if lane is None or lane.run.finished or getattr(task, AWAY, False) else lane
    if given is None or not PASSTHROUGH.get():
        return here()
    with context.passthrough(False):  # the live side has completed one of the program's futures
        return here()


def _adopt(task: Any) -> Lane | None:
    """Give a lane to a task that is being made, or had no `create_task`. It belongs to whoever first schedules it."""
    if hasattr(task, LANE):
        return None
    lane = context.thread.starting
    if lane is None and (process := context.process_lane()) is not None:
        lane = (here() or process).child(label_of(task.get_coro()))
    elif lane is None and _is_new(task):
        if (parent := here()) is not None:
            lane = parent.child(label_of(task.get_coro()))
            parent.run.spawned(task.done)
        setattr(task, LANE, lane)
    if lane is not None:
        setattr(task, LANE, lane)
    return lane


def _is_new(task: Any) -> bool:
    coroutine = task.get_coro()
    return inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


def _patch_loop(cls: Any) -> None:
    call_soon, threadsafe, run_forever = cls.call_soon, cls.call_soon_threadsafe, cls.run_forever
    real_time, run_in_executor = cls.time, cls.run_in_executor

    @patch_method(cls, "__init__")
    def _(lane: Lane, initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        lane.run.loop_order(self, lane)  # named by its maker: threads may race to be the first to use it

    @wrap(cls, "call_soon")
    def _(self: Any, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if (lane := _lane_for(callback, context)) is None:
            return call_soon(self, callback, *args, context=context)
        return lane.run.loop_order(self).call_soon(Callback.of(lane, callback, args, context))

    @wrap(cls, "call_soon_threadsafe")
    def _(self: Any, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if (lane := _sender(context)) is None:
            return threadsafe(self, callback, *args, context=context)
        return lane.run.loop_order(self).post(Callback.of(lane, callback, args, context))

    @wrap(cls, "run_forever")
    def _(self: Any) -> None:
        try:
            run_forever(self)
        finally:
            for order in list(vars(self).get("_dejarun_orders", {}).values()):
                order.stopped()

    @wrap(cls, "time")
    def _(self: Any) -> Any:
        if sys._getframe(1).f_globals is vars(asyncio.base_events) or (lane := here()) is None:
            return real_time(self)
        now = lane.run.loop_order(self).last_time = lane.value("loop", lambda: real_time(self), clock=True)
        return now

    @wrap(cls, "run_in_executor")
    def _(self: Any, executor: Any, func: Any, *args: Any) -> Any:
        if executor is None and PASSTHROUGH.get():
            executor = live_executor(context.generation)
        return run_in_executor(self, executor, func, *args)

    _patch_timer(cls, "call_later", lambda order, delay: delay)
    _patch_timer(cls, "call_at", lambda order, when: when - order.last_time)
    _patch_creation(cls)


def _sender(given: Context | None) -> Lane | None:
    return None if context.collecting() or (given is not None and given.get(PASSTHROUGH)) else here()


def _patch_timer(cls: Any, name: str, delay_of: Callable[[Any, float], float]) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    def _(self: Any, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if (lane := _sender(context)) is None or when is None:
            return real(self, when, callback, *args, context=context)
        order = lane.run.loop_order(self)
        call = Callback.of(lane, callback, args, context)
        return order.timer(call, delay_of(order, when), partial(_set, real, self, when))


def _set(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with context.passthrough():  # it reads the clock, and may call its twin
        return real(*args, **kwargs)


def _settle_lane(task: Any, lane: Lane | None) -> None:
    if not hasattr(task, LANE):
        setattr(task, LANE, lane)


def _start_task(parent: Lane, coro: Any, make: Callable[[], Any]) -> Any:
    """Make a task that has a new lane."""
    lane, thread = parent.child(label_of(coro)), context.thread
    previous = thread.lane, thread.starting
    thread.lane = thread.starting = lane  # a task is scheduled, or even started, before it is returned
    try:
        task = make()
    finally:
        thread.lane, thread.starting = previous
    _settle_lane(task, lane)
    parent.run.spawned(task.done)
    return task


def _patch_creation(cls: Any) -> None:
    create_task = cls.create_task

    @wrap(cls, "create_task")
    def _(self: Any, coro: Any, *, name: Any = None, **kwargs: Any) -> Any:
        if (parent := here()) is None or self.is_closed():
            _settle_lane(task := create_task(self, coro, name=name, **kwargs), None)
            return task
        name = f"Task-{next(parent.run.state(_task_numbers))}" if name is None else name
        make = partial(Task, loop=self) if self.get_task_factory() is None else partial(create_task, self)
        return _start_task(parent, coro, partial(make, coro, name=name, **kwargs))

    @patch_method(cls, "create_future")
    def _(lane: Lane, real: Any, self: Any) -> Any:
        give_hash(future := Future(loop=self))
        return future


def _start_eagerly(parent: Lane, real: Any, loop: Any, coro: Any, **kwargs: Any) -> Any:
    """`eager_task_factory`, which LangGraph calls directly. The loop sees its task too late to tell whose it is."""
    make = partial(real, loop, coro, **kwargs)
    return _start_task(parent, coro, make) if context.process_lane() is None or parent.run.is_request else make()


@cache
def live_executor(generation: int) -> Any:
    """Threads for the live side, such as name look-ups. A replay has none, so the program must not come to use them."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max_workers=64, thread_name_prefix="dejarun")


def _patch_as_completed() -> None:
    """Start coroutines in the order given. `as_completed` uses that of a set, which goes by address."""
    real = asyncio.as_completed

    def started(awaitables: Any) -> Any:
        if here() is None or asyncio.isfuture(awaitables) or asyncio.iscoroutine(awaitables):
            return awaitables
        return [asyncio.ensure_future(each) for each in dict.fromkeys(awaitables)]

    def eager(fs: Any, *, timeout: float | None = None) -> Any:
        return real(started(fs), timeout=timeout)

    def lazy(fs: Any, *, timeout: float | None = None) -> Any:
        yield from eager(fs, timeout=timeout)

    wrap(asyncio, "as_completed")(eager if sys.version_info >= (3, 13) else lazy)
    asyncio.tasks.as_completed = asyncio.as_completed
