"""What a program made before a block began, and uses inside it. None of it may carry an effect past a replay."""

from __future__ import annotations

import sys
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any

from dejarun._boundaries._importing import when_imported
from dejarun._boundaries._patching import live_objects, wrap
from dejarun._boundaries.files import older
from dejarun._engine import context, frames
from dejarun._engine.context import here
from dejarun._engine.run import Run
from dejarun._errors import Divergence

_WRAP = "put `@dejarun.boundary` on the function that does this"
_ADOPTED = "queued work"


def guard(run: Run) -> None:
    _patch_once()
    older.guard_block(run)
    if "sqlite3" in sys.modules:
        _guard_databases(run)


@cache
def _patch_once() -> None:
    when_imported("queue", lambda module: _patch_queue(module.Queue))
    when_imported("asyncio", lambda module: _patch_queue(module.Queue))


def _patch_queue(cls: Any) -> None:
    """A worker from before the block joins it for as long as it works on an item that the block queued."""
    for each in (cls, *cls.__subclasses__()):
        if "_put" in vars(each) and "_get" in vars(each):
            _patch_ends(each)


def _patch_ends(cls: Any) -> None:
    put, get = cls._put, cls._get

    @wrap(cls, "_put")
    def _(self: Any, item: Any) -> None:
        put(self, item)
        if (lane := here()) is not None and frames.caller().file is not None:
            lane.run.threaded |= hasattr(self, "mutex")
            vars(self).setdefault("_dejarun_lanes", {}).setdefault(id(item), deque()).append(lane.child(_ADOPTED))

    @wrap(cls, "_get")
    def _(self: Any) -> Any:
        item = get(self)
        if (queued := vars(self).get("_dejarun_lanes")) is not None:
            lanes = queued.get(id(item))
            lane = lanes.popleft() if lanes else None
            if not lanes:
                queued.pop(id(item), None)
            if not context.LIVE.get() and ((current := here()) is None or current.label == _ADOPTED):
                context.enter(lane)
        return item


def _guard_databases(run: Run) -> None:
    """A connection from before the first block is a native one, which cannot be taped. It can be stopped."""
    import sqlite3

    def authorize(*_: object) -> int:
        try:
            if (lane := here()) is not None:
                lane.run.uncaptured(
                    "a sqlite connection from before the block", f"connect inside the block, or {_WRAP}"
                )
        except Divergence:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    taped = sqlite3.Connection
    native = [
        each for each in live_objects() if issubclass(type(each), taped.__bases__) and not isinstance(each, taped)
    ]

    def set_all(authorizer: Any) -> None:
        for connection in native:
            with suppress(sqlite3.Error):  # it is closed, or another thread's
                connection.set_authorizer(authorizer)

    set_all(authorize)
    run.at_finish(lambda: set_all(None))
