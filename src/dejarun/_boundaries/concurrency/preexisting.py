"""What a program made before a block began, and uses inside it. None of it may carry an effect past a replay."""

import atexit
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache, partial, partialmethod
from typing import Any

from dejarun._boundaries.concurrency import queued
from dejarun._boundaries.files import older
from dejarun._engine import callers, context
from dejarun._engine.run import Run
from dejarun._errors import or_a_boundary
from dejarun._patching.import_hook import when_imported
from dejarun._patching.patch import live_objects, replace, set_on_type, wrap
from dejarun._seal import bystanders, leftovers
from dejarun.ext import Divergence, Lane, here

_LANES: queued.Tags[Lane] = queued.Tags("_dejarun_lanes")


def guard(run: Run) -> None:
    patch_once()
    older.guard_block(run)
    if run.replaying:
        _patch_simple_queue()
    if "sqlite3" in sys.modules:
        _guard_databases(run)


@cache
def patch_once() -> None:
    real = atexit.register

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_for_all = callers.owner(sys._getframe(1)) < callers.LIBRARY or callers.importing()
        if is_for_all or not bystanders.is_replayed():
            return real(function, *args, **kwargs)
        real(_AtExit(function, *args, **kwargs))
        return function

    replace(atexit, "register", register)
    when_imported("logging.handlers", lambda module: _patch_log_buffer(module.BufferingHandler))
    for name in ("queue", "asyncio"):
        when_imported(name, lambda module: queued.watch_ends(module.Queue, _note_put, _join_the_putter))


class _AtExit(partial[Any]):
    """What a replay left to be done at exit. It is equal to its function, for `atexit.unregister`."""

    def __eq__(self, other: object) -> bool:
        return bool(self.func == other)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            bystanders.run_sealed(super().__call__)
        except Exception as error:
            if not leftovers.was_refused(error):
                raise


def _patch_log_buffer(cls: Any) -> None:
    """Drop the records that a replay leaves in a `MemoryHandler`, as it ends."""
    emit = cls.emit

    @wrap(cls, "emit")
    def _(self: Any, record: Any) -> None:
        def forget() -> None:
            with suppress(ValueError):
                self.buffer.remove(record)

        if not bystanders.is_replayed():
            emit(self, record)
        elif (lane := here()) is not None:
            lane.run.at_finish(forget)
            emit(self, record)


@cache
def _patch_simple_queue() -> None:
    """Seal a worker from when it takes an item that a replay queued, until it takes another."""
    from _queue import SimpleQueue

    handed: weakref.WeakKeyDictionary[Any, dict[int, list[Any]]] = weakref.WeakKeyDictionary()

    def put(self: Any, real: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        if self in handed and SimpleQueue.empty(self):  # a `get` from before this patch may have taken them
            handed[self].clear()
        if bystanders.is_replayed() and here() is not None:
            handed.setdefault(self, {}).setdefault(id(item), []).append(item)
        real(self, item, *args, **kwargs)

    def get(self: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
        item = real(self, *args, **kwargs)
        if self in handed and threading.current_thread() is not threading.main_thread():
            bystanders.HANDED_OVER.set(bool((same := handed[self].get(id(item))) and [same.pop()]))
        return item

    for name in ("put", "put_nowait", "get", "get_nowait"):
        set_on_type(SimpleQueue, name, partialmethod(put if "put" in name else get, getattr(SimpleQueue, name)))


def _note_put(queue: Any, item: Any) -> None:
    if (lane := here()) is not None and callers.caller().file is not None:
        lane.run.threaded |= hasattr(queue, "mutex")
        _LANES.add(queue, item, lane.child(queued.LANE_LABEL))


def _join_the_putter(queue: Any, item: Any) -> None:
    """Have a worker from before the block join it for as long as it works on an item that the block queued."""
    if _LANES.are_used_on(queue):
        lane = _LANES.take(queue, item)
        if not context.PASSTHROUGH.get() and ((current := here()) is None or current.label == queued.LANE_LABEL):
            context.enter(lane)


def _guard_databases(run: Run) -> None:
    """Report or stop each use of a connection from before the first block. It is native, and cannot be taped."""
    import sqlite3

    def authorize(*_: object) -> int:
        try:
            if (lane := here()) is not None:
                cure = or_a_boundary("connect inside the block")
                lane.run.uncaptured("a sqlite connection from before the block", cure)
        except Divergence:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    taped, bases = sqlite3.Connection, sqlite3.Connection.__bases__
    native = [each for each in live_objects() if issubclass(type(each), bases) and not isinstance(each, taped)]

    def set_all(authorizer: Any) -> None:
        for connection in native:
            with suppress(sqlite3.Error):  # it is closed, or another thread's
                connection.set_authorizer(authorizer)

    set_all(authorize)
    run.at_finish(lambda: set_all(None))
