"""Two things that anyio does on asyncio in an order of its own."""

from __future__ import annotations

import asyncio
from contextvars import copy_context
from types import ModuleType
from typing import Any

from dejarun._boundaries._patching import wrap
from dejarun._engine.context import LIVE


class _OrderedSet(dict[object, None]):
    def add(self, member: object) -> None:
        self[member] = None

    def discard(self, member: object) -> None:
        self.pop(member, None)

    def remove(self, member: object) -> None:
        del self[member]


def install(module: ModuleType) -> None:
    initialize = module.CancelScope.__init__

    @wrap(module.CancelScope, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._child_scopes = _OrderedSet()  # they were cancelled in the order of their addresses

    backend = module.AsyncIOBackend
    real = backend.run_sync_in_worker_thread.__func__

    async def run_sync_in_worker_thread(cls: Any, func: Any, args: tuple[Any, ...], *more: Any, **options: Any) -> Any:
        # TLS set-up would leave behind an idle worker that the program then uses, and that a replay would not have.
        if LIVE.get() and type(getattr(func, "__self__", None)).__name__ == "SSLContext":
            return await asyncio.get_running_loop().run_in_executor(None, copy_context().run, func, *args)
        return await real(cls, func, args, *more, **options)

    backend.run_sync_in_worker_thread = classmethod(run_sync_in_worker_thread)
