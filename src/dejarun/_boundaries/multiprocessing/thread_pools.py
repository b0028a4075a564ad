"""`multiprocessing.pool.ThreadPool`.

Its three housekeeping threads learn that the pool is ending from data that no lock guards. Each look at that data is
given a place in the order, so that they stop after the same step in a replay.
The private names were checked against CPython 3.11 to 3.14.
"""

import threading
from types import ModuleType
from typing import Any

from dejarun._boundaries.concurrency.locks import in_order
from dejarun._engine.context import here


class _Housekeeper(threading.Thread):
    @property
    def _state(self) -> str:
        return in_order("pool state", lambda: str(vars(self)["_state"]), lambda was: was)

    @_state.setter
    def _state(self, state: str) -> None:
        vars(self)["_state"] = state


class _Unfinished:
    """Whether the pool still awaits a result."""

    def __init__(self, cache: dict[int, Any]) -> None:
        self._cache = cache

    def __bool__(self) -> bool:
        return in_order("pool busy", lambda: bool(self._cache), lambda was: was)


def install(module: ModuleType) -> None:
    cls = module.Pool  # a ThreadPool takes them from here, whatever it overrides

    def housekeeping(work: Any) -> Any:
        def run(*args: Any) -> None:
            if here() is not None and type(thread := threading.current_thread()) is threading.Thread:
                thread.__class__ = _Housekeeper
            work(*args)

        return staticmethod(run)

    workers = cls._handle_workers
    cls._handle_workers = housekeeping(lambda cache, *rest: workers(_Unfinished(cache), *rest))
    cls._handle_tasks = housekeeping(cls._handle_tasks)
    cls._handle_results = housekeeping(cls._handle_results)
