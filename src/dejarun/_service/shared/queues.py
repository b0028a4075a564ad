"""Queues that requests share. Their worker belongs to no run, and joins a request for the length of each job."""

import asyncio
import queue
from concurrent.futures import Future
from typing import Any

from dejarun._boundaries.concurrency import queued
from dejarun._engine import callers, context
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._patching.patch import wrap
from dejarun._service.shared import batches, waits

_Job = tuple[Lane, list[bool]]  # the lane to do it in, and a list that is empty until it is done
_JOBS: queued.Tags[_Job] = queued.Tags("_dejarun_queued")
_FUTURES = (asyncio.Future, Future)


def install() -> None:
    for cls in (asyncio.Queue, queue.Queue):
        waits.note_makers(cls)
        queued.watch_ends(cls, _note_put, _note_got)
    get = queue.Queue.get

    @wrap(queue.Queue, "get")
    def _(self: Any, *args: Any, **kwargs: Any) -> Any:
        _leave_job(self)
        return get(self, *args, **kwargs)

    _patch_simple_queue()
    _patch_async_get()


def _taken(run: Run) -> set[tuple[int, int]]:
    """What a run has taken from queues. To put such an item back is to return it to a pool, and not to queue work."""
    return set()


def _join_job(source: Any, lane: Lane, done: list[bool]) -> None:
    done.clear()
    own = context.enter(lane)  # in a replay, that of start-up keeps the worker from reaching anything
    vars(source).setdefault("_dejarun_jobs", {})[lane] = done, own if own and own.run.afterwards else None


def _leave_job(source: Any) -> None:
    """End the job of a worker that comes back to its queue."""
    lane = context.enclosing_lane()
    if lane is not None and (job := vars(source).get("_dejarun_jobs", {}).pop(lane, None)) is not None:
        done, own = job
        done.append(True)
        context.thread.lane = None
        context.enter(own)
        lane.run.release_turn()


def _patch_simple_queue() -> None:
    """Follow work through a `SimpleQueue`, such as aiosqlite's. The jobs of a thread pool have lanes already."""
    cls: Any = queue.SimpleQueue
    new, put, get = cls.__new__, cls.put, cls.get

    def make(kind: Any, *args: Any, **kwargs: Any) -> Any:
        waits.note_maker(self := new(kind, *args, **kwargs))
        return self

    cls.__new__ = staticmethod(make)

    @wrap(cls, "put")
    def _(self: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        if item is not None and not hasattr(item, context.LANE) and not context.collecting():
            _note_put(self, item)
        put(self, item, *args, **kwargs)

    @wrap(cls, "get")
    def _(self: Any, *args: Any, **kwargs: Any) -> Any:
        _leave_job(self)
        item = get(self, *args, **kwargs)
        if _JOBS.are_used_on(self):
            _note_got(self, item)
        return item


def _is_work(item: Any) -> bool:
    """Whether an item is a request's work. What a library queues, such as telemetry, is only if a future waits."""
    return (type(item) is tuple and any(isinstance(each, _FUTURES) for each in item)) or bool(callers.caller().file)


def _note_put(source: Any, item: Any) -> None:
    lane = waits.in_a_request()
    if lane is not None and (id(source), id(item)) not in lane.run.state(_taken) and _is_work(item):
        done: list[bool] = []
        if waits.is_shared(lane, source):
            lane.run.threaded |= not isinstance(source, asyncio.Queue)
            lane.run.spawned(done.__len__)
        _JOBS.add(source, item, (lane.child(queued.LANE_LABEL), done))


def _note_got(source: Any, item: Any) -> None:
    getter = context.enclosing_lane()
    vars(source).pop("_dejarun_job", None)
    if getter is not None and getter.run.finished:
        getter = None
    if getter is not None:
        getter.run.state(_taken).add((id(source), id(item)))
    if (job := _JOBS.take(source, item)) is not None:
        lane, done = job
        is_a_job = getter is None or (getter.run is not lane.run and getter is not getter.run.root)
        if not lane.run.replaying and waits.is_shared(lane, source):
            batches.note_taken(lane, item)
        if is_a_job and not isinstance(source, asyncio.Queue):
            _join_job(source, lane, done)
        else:
            done.append(True)
            vars(source)["_dejarun_job"] = job if is_a_job else None


def _patch_async_get() -> None:
    real = asyncio.Queue.get

    @wrap(asyncio.Queue, "get")
    async def _(self: Any) -> Any:
        job: _Job | None = None

        async def get() -> Any:
            nonlocal job
            item = await real(self)
            job = vars(self).pop("_dejarun_job", None)
            return item

        _leave_job(self)
        lane = waits.in_a_request()
        item = await (waits.wait(lane, "Queue", get) if lane is not None and waits.is_shared(lane, self) else get())
        if job is not None and not job[0].run.finished:
            _join_job(self, *job)
            if (crossing := waits.begin_wait(job[0], "a worker")) is not None:  # the job starts at a place in the order
                await crossing.answer_async("result", lambda: asyncio.sleep(0), waits.NOTHING, last=True)
        return item
