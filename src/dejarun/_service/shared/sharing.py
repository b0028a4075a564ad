"""What the requests of a service share: semaphores, locks, queues, worker threads and MCP sessions.

A wait for another request ends at a time that this run cannot explain. So it is a crossing, with a place in the order.
A shared worker belongs to no run, and joins a request for the length of each job.
"""

from __future__ import annotations

import _thread
import asyncio
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from types import ModuleType, coroutine
from typing import Any

from dejarun._boundaries.concurrency.anyio_backend import Start, around_jobs
from dejarun._boundaries.concurrency.locks import in_order
from dejarun._boundaries.concurrency.threads import label_of, run_in
from dejarun._engine import callers, context
from dejarun._engine.context import here
from dejarun._engine.run import Lane, Run, diversions
from dejarun._engine.seam import TYPED, Call, Codec, Crossing, NotOnTape
from dejarun._engine.startup import setting_up
from dejarun._patching.import_hook import patch_when_imported
from dejarun._patching.patch import wrap
from dejarun._service.shared import batches

_QUEUED = "queued work"
_FUTURES = (asyncio.Future, Future)
_MAKER = "_dejarun_maker"
_NOTHING: Codec[Any] = Codec(lambda _: None, lambda _: None)


@cache
def install() -> None:
    diversions.append(batches.guard)
    _patch_wait(asyncio.Semaphore, "acquire")
    _patch_wait(asyncio.Lock, "acquire")
    _patch_semaphore()
    for cls in (asyncio.Queue, queue.Queue):
        _patch_queue(cls)
    _patch_simple_queue()
    _patch_async_get()
    patch_when_imported("concurrent.futures.thread", _patch_executor)
    patch_when_imported("anyio._backends._asyncio", _patch_anyio)
    patch_when_imported("mcp.client.session", _patch_mcp)
    patch_when_imported("langgraph.checkpoint.sqlite", _patch_saver)
    patch_when_imported("langgraph.checkpoint.sqlite.aio", _patch_async_saver)


def _in_a_request() -> Lane | None:
    lane = here()
    return lane if lane is not None and lane.run.is_request else None


def _begin_wait(lane: Lane, what: str) -> Crossing | None:
    try:
        return lane.begin(Call("wait", what, {"for": what, "by": callers.caller().key}, numbered=False, optional=True))
    except NotOnTape:
        return None


async def _wait(lane: Lane, what: str, real: Callable[[], Awaitable[Any]]) -> Any:
    """A replay has no neighbours. It waits for the recorded moment, and then takes the thing for real."""
    if (crossing := _begin_wait(lane, what)) is None:
        return await real()
    result = await crossing.answer_async("result", real, _NOTHING, last=True)
    return result if not lane.run.replaying else await _without_pause(real().__await__())


@coroutine
def _without_pause(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """anyio yields to the loop even where it need not wait. In the recording, that was on the live side."""
    try:
        for _ in range(3):
            if (waits_for := next(steps)) is not None:
                break
        while True:
            try:
                sent = yield waits_for
            except BaseException as error:
                waits_for = steps.throw(error)
            else:
                waits_for = steps.send(sent)
    except StopIteration as stop:
        return stop.value


def _patch_wait(cls: Any, name: str) -> None:
    real = getattr(cls, name)

    @wrap(cls, name)
    async def _(self: Any, *args: Any) -> Any:
        if (lane := _in_a_request()) is None:
            return await real(self, *args)
        return await _wait(lane, cls.__name__, lambda: real(self, *args))


def _patch_semaphore() -> None:
    acquire = threading.Semaphore.acquire

    def take(self: Any, blocking: bool = True, timeout: float | None = None) -> bool:
        def live(*args: Any) -> bool:
            with context.passthrough():
                return acquire(self, *args)

        if _in_a_request() is None:
            return acquire(self, blocking, timeout)
        return in_order("semaphore", lambda: live(blocking, timeout), lambda got: got and live(), alone_too=True)

    wrap(threading.Semaphore, "acquire")(take)
    wrap(threading.Semaphore, "__enter__")(take)


def _taken(run: Run) -> set[tuple[int, int]]:
    """What a run has taken from queues. To put such an item back is to return it to a pool, and not to queue work."""
    return set()


def _patch_queue(cls: Any) -> None:
    initialize = cls.__init__

    @wrap(cls, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        setattr(self, _MAKER, (lane := _in_a_request()) and lane.run.id)

    for each in (cls, *cls.__subclasses__()):
        if "_put" in vars(each) and "_get" in vars(each):
            _patch_ends(each)
    if cls is queue.Queue:
        get = cls.get

        @wrap(cls, "get")
        def _(self: Any, *args: Any, **kwargs: Any) -> Any:
            _leave_job(self)
            return get(self, *args, **kwargs)


def _join_job(source: Any, lane: Lane, done: list[bool]) -> None:
    done.clear()
    own = context.enter(lane)  # in a replay, that of start-up keeps the worker from reaching anything
    vars(source).setdefault("_dejarun_jobs", {})[lane] = done, own if own and own.run.afterwards else None


def _leave_job(source: Any) -> None:
    """A worker that comes back to its queue has done the last item."""
    lane = context.enclosing_lane()
    if lane is not None and (job := vars(source).get("_dejarun_jobs", {}).pop(lane, None)) is not None:
        done, own = job
        done.append(True)
        context.thread.lane = None
        context.enter(own)
        lane.run.release_turn()


def _patch_ends(cls: Any) -> None:
    put, get = cls._put, cls._get

    @wrap(cls, "_put")
    def _(self: Any, item: Any) -> None:
        put(self, item)
        _note_put(self, item)

    @wrap(cls, "_get")
    def _(self: Any) -> Any:
        return _note_got(self, get(self))


def _patch_simple_queue() -> None:
    """As aiosqlite has, for its thread. The jobs of a thread pool have lanes already."""
    cls: Any = queue.SimpleQueue
    new, put, get = cls.__new__, cls.put, cls.get

    def make(kind: Any, *args: Any, **kwargs: Any) -> Any:
        self = new(kind, *args, **kwargs)
        setattr(self, _MAKER, (lane := _in_a_request()) and lane.run.id)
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
        return _note_got(self, item) if "_dejarun_queued" in vars(self) else item


def _is_work(item: Any) -> bool:
    """What a library queues, such as telemetry, is its own affair, unless a future waits for the result."""
    return (type(item) is tuple and any(isinstance(each, _FUTURES) for each in item)) or bool(callers.caller().file)


def _note_put(source: Any, item: Any) -> None:
    lane = _in_a_request()
    if lane is not None and (id(source), id(item)) not in lane.run.state(_taken) and _is_work(item):
        done: list[bool] = []
        if getattr(source, _MAKER, None) != lane.run.id:
            lane.run.threaded |= not isinstance(source, asyncio.Queue)
            lane.run.spawned(done.__len__)
        queued = vars(source).setdefault("_dejarun_queued", {})
        queued.setdefault(id(item), deque()).append((lane.child(_QUEUED), done))


def _note_got(source: Any, item: Any) -> Any:
    getter = context.enclosing_lane()
    vars(source).pop("_dejarun_job", None)
    if getter is not None and getter.run.finished:
        getter = None
    if getter is not None:
        getter.run.state(_taken).add((id(source), id(item)))
    if jobs := (queued := vars(source).get("_dejarun_queued", {})).get(id(item)):
        lane, done = jobs.popleft()
        if not jobs:
            del queued[id(item)]
        is_a_job = getter is None or (getter.run is not lane.run and getter is not getter.run.root)
        if not lane.run.replaying and getattr(source, _MAKER, None) != lane.run.id:
            batches.note_taken(lane, item)
        if is_a_job and not isinstance(source, asyncio.Queue):
            _join_job(source, lane, done)
        else:
            done.append(True)
            vars(source)["_dejarun_job"] = (lane, done) if is_a_job else None
    return item


def _patch_async_get() -> None:
    real = asyncio.Queue.get

    @wrap(asyncio.Queue, "get")
    async def _(self: Any) -> Any:
        job: tuple[Lane, list[bool]] | None = None

        async def get() -> Any:
            nonlocal job
            item = await real(self)
            job = vars(self).pop("_dejarun_job", None)
            return item

        _leave_job(self)
        lane = _in_a_request()
        is_shared = lane is not None and getattr(self, _MAKER, None) != lane.run.id
        item = await (_wait(lane, "Queue", get) if lane is not None and is_shared else get())
        if job is not None and not job[0].run.finished:
            _join_job(self, *job)
            if (crossing := _begin_wait(job[0], "a worker")) is not None:  # the job starts at a place in the order
                await crossing.answer_async("result", lambda: asyncio.sleep(0), _NOTHING, last=True)
        return item


def _patch_executor(module: ModuleType) -> None:
    adjust = module.ThreadPoolExecutor._adjust_thread_count

    @wrap(module.ThreadPoolExecutor, "_adjust_thread_count")
    def _(self: Any) -> None:
        with context.passthrough():
            adjust(self)


def _patch_anyio(module: ModuleType) -> None:
    for name, method in (("Semaphore", "acquire"), ("Lock", "acquire"), ("CapacityLimiter", "acquire_on_behalf_of")):
        if hasattr(module, name):
            _patch_wait(getattr(module, name), method)

    async def on_a_worker(real: Start, func: Any, args: tuple[Any, ...]) -> Any:
        if (lane := _in_a_request()) is None or (crossing := _begin_wait(lane, "a thread")) is None:
            return await real(func, args)
        job = _Job(lane, partial(func, *args))
        start = partial(real, job.run, ())
        if not lane.run.replaying:
            await crossing.answer_async("result", start, _NOTHING, last=True)
        else:
            with context.passthrough():
                task = asyncio.ensure_future(start())
            await crossing.answer_async("result", start, _NOTHING, last=True)
            await job.join(task)
        return job.result()

    around_jobs(module, on_a_worker)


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
        """Its last event has passed, and the loop must not move on while it computes the rest."""
        if self._started and self._running.acquire(timeout=2):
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


def _patch_saver(module: ModuleType) -> None:
    """LangGraph makes its tables in whichever request comes first. So that is no step, and a replay leaves it out."""
    real = module.SqliteSaver.setup

    @wrap(module.SqliteSaver, "setup")
    def _(self: Any) -> None:
        if (lane := _in_a_request()) is None:
            real(self)
        elif not lane.run.replaying:
            with context.passthrough():
                real(self)


def _patch_async_saver(module: ModuleType) -> None:
    real = module.AsyncSqliteSaver.setup

    @wrap(module.AsyncSqliteSaver, "setup")
    async def _(self: Any) -> None:
        if (lane := _in_a_request()) is None:
            await real(self)
        elif (crossing := _begin_wait(lane, "tables")) is not None:
            await crossing.answer_async("result", lambda: real(self), _NOTHING, last=True)


def _patch_mcp(module: ModuleType) -> None:
    """A session that start-up opened carries the calls of all requests on one stream. So it is cut at each call."""
    session = module.ClientSession
    initialize, send = session.__init__, session.send_request

    @wrap(session, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        setattr(self, _MAKER, (lane := _in_a_request()) and lane.run.id)

    validating = next(filter(session.__dict__.__contains__, ("validate_tool_result", "_validate_tool_result")), None)
    if validating is not None:
        validate = getattr(session, validating)

        @wrap(session, validating)  # the first call of a tool asks for its schema
        async def _(self: Any, name: str, result: Any) -> Any:
            lane = _in_a_request()
            if lane is None or getattr(self, _MAKER, None) == lane.run.id or name in self._tool_output_schemas:
                return await validate(self, name, result)
            with setting_up(once=f"MCP schema of {name}"):
                return await validate(self, name, result)

    @wrap(session, "send_request")
    async def _(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (lane := here()) is None or getattr(self, _MAKER, None) == lane.run.id:
            return await send(self, request, *args, **kwargs)
        message = request.model_dump(by_alias=True, mode="json", exclude_none=True)
        with suppress(AttributeError, KeyError):
            message["params"].pop("_meta", None)
        call = Call("call", f"MCP {message.get('method')}", message)
        return await lane.cross_async(call, lambda: send(self, request, *args, **kwargs), TYPED)
