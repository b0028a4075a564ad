"""Fixes the order of what anyio does on asyncio. Its private names were checked against anyio 3.5 and 4.16."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextvars import copy_context
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from dejarun._boundaries.concurrency.threads import label_of, run_in
from dejarun._engine.context import PASSTHROUGH, here
from dejarun._engine.seam import Lane
from dejarun._patching.patch import patch_method, wrap

Start = Callable[[Any, tuple[Any, ...]], Awaitable[Any]]


class _OrderedSet(dict[Any, None]):
    def add(self, member: object) -> None:
        self[member] = None

    def discard(self, member: object) -> None:
        self.pop(member, None)

    def remove(self, member: object) -> None:
        del self[member]


class _Tasks(set[object]):
    """The tasks that a scope of the program's cancels, again and again until none is left.

    A live side takes its task out, into scopes of its own, where a replay leaves it in. So the order must not depend
    on that, and nor may the repeating: it goes on for as long as such a scope is open, shielded or not.
    """

    def __init__(self, children: _OrderedSet) -> None:
        self._children = children

    def __iter__(self) -> Iterator[object]:
        yield from sorted(super().__iter__(), key=hash)
        if any(type(child._tasks) is not _Tasks for child in self._children):
            yield SimpleNamespace(_must_cancel=True, done=lambda: False)  # counts as cancelled already


def install(module: ModuleType) -> None:
    @patch_method(module.CancelScope, "__init__")
    def _(lane: Lane, initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._child_scopes = _OrderedSet()  # they were cancelled in the order of their addresses
        self._tasks = _Tasks(self._child_scopes)

    around_jobs(module, _in_its_own_lane)


async def _in_its_own_lane(start: Start, func: Any, args: tuple[Any, ...]) -> Any:
    # TLS set-up would leave behind an idle worker that the program then uses, and that a replay would not have.
    if PASSTHROUGH.get() and type(getattr(func, "__self__", None)).__name__ == "SSLContext":
        return await asyncio.get_running_loop().run_in_executor(None, copy_context().run, func, *args)
    if (lane := here()) is not None:  # workers are shared, so the job has a lane of its own
        func = partial(run_in, lane.child(label_of(func)), func)
    return await start(func, args)


def around_jobs(module: ModuleType, around: Callable[[Start, Any, tuple[Any, ...]], Awaitable[Any]]) -> None:
    """Pass each job for a worker thread to `around(start, function, arguments)`."""
    if not hasattr(module, "AsyncIOBackend"):  # anyio 3
        function = module.run_sync_in_worker_thread

        @wrap(module, "run_sync_in_worker_thread")
        async def _(func: Any, *args: Any, **options: Any) -> Any:
            return await around(lambda job, given: function(job, *given, **options), func, args)

        return
    method = module.AsyncIOBackend.run_sync_in_worker_thread.__func__

    async def run_sync_in_worker_thread(cls: Any, func: Any, args: tuple[Any, ...], *more: Any, **options: Any) -> Any:
        return await around(lambda job, given: method(cls, job, given, *more, **options), func, args)

    module.AsyncIOBackend.run_sync_in_worker_thread = classmethod(run_sync_in_worker_thread)
