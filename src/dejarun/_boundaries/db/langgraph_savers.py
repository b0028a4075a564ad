"""Gives a fork the checkpoints that it has saved itself. Their writes were absorbed, so no store has them.

LangGraph's own saver in memory gets a copy of each. The fork's tape says which reads it answered, so that a replay of
that tape asks it too. It also lets a newer saver read the pending writes that an older one was recorded with.
Checked against langgraph-checkpoint 2.1 to 4.4.
"""

from collections import Counter
from collections.abc import Callable
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any

from dejarun.ext import Lane, passthrough, patch_method

_FROM_MEMORY = "langgraph.memory"  # a fact table: the reads of a checkpoint that made no call to its store


class _Copies:
    """One run's."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._savers: dict[int, Any] = {}
        self._reads: Counter[str] = Counter()

    def _memory(self, saver: Any) -> Any:
        from langgraph.checkpoint.memory import InMemorySaver

        return self._savers.setdefault(id(saver), InMemorySaver(serde=saver.serde))

    def put(self, saver: Any, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> None:
        # A store has the channels that did not change from earlier runs, and the copy needs them all.
        self._memory(saver).put(config, checkpoint, metadata, checkpoint["channel_versions"])

    def put_writes(self, saver: Any, *args: Any, **options: Any) -> None:
        self._memory(saver).put_writes(*args, **options)

    def get_tuple(self, saver: Any, config: Any) -> Any:
        """The checkpoint, or None if the store is to be asked."""
        thread = " ".join(str(config["configurable"].get(key, "")) for key in ("thread_id", "checkpoint_ns"))
        self._reads[thread] += 1
        read = f"{thread} {self._reads[thread]}"
        if not (self._run.has_absorbed() or read in self._run.facts(_FROM_MEMORY)):
            return None
        if (found := self._memory(saver).get_tuple(config)) is not None:
            self._run.declare(_FROM_MEMORY, read, True)
        return found


def install(module: ModuleType) -> None:
    for cls in list(vars(module).values()):
        if isinstance(cls, type) and cls.__module__ == module.__name__:
            for name in ("put", "put_writes", "get_tuple"):
                for method in vars(cls).keys() & {name, f"a{name}"}:
                    _patch(cls, method, name)
    # From langgraph-checkpoint-sqlite 3.1 and -postgres 3.3, a saver sorts by two more columns.
    if hasattr(module, "load_pending_writes"):
        patch_method(module, "load_pending_writes")(_load_sqlite_writes)
    if hasattr(module, "BasePostgresSaver") and hasattr(module, "writes_sort_key"):
        patch_method(module.BasePostgresSaver, "_load_writes")(_load_postgres_writes)


def _widened(rows: Any, spell: Callable[[str], object]) -> list[Any]:
    """Pending writes, with a task's path and an index that keep their order where a tape has neither."""
    return [(*row, spell(""), spell(f"{n:09}")) if len(row) == 4 else row for n, row in enumerate(rows or ())]


def _load_sqlite_writes(lane: Lane, real: Any, rows: Any, *args: Any) -> Any:
    return real(_widened(rows, str) if lane.run.replaying else rows, *args)


def _load_postgres_writes(lane: Lane, real: Any, saver: Any, rows: Any) -> Any:
    return real(saver, _widened(rows, str.encode) if lane.run.replaying else rows)


def _patch(cls: type, method: str, name: str) -> None:
    def ask_the_copy(lane: Lane, *args: Any, **options: Any) -> Any:
        if not (lane.run.absorbs or lane.run.facts(_FROM_MEMORY)):
            return None
        with passthrough():
            return getattr(lane.run.state(_Copies), name)(*args, **options)

    def blocking(lane: Lane, real: Any, /, *args: Any, **options: Any) -> Any:
        return ask_the_copy(lane, *args, **options) or real(*args, **options)

    async def awaited(lane: Lane, real: Any, /, *args: Any, **options: Any) -> Any:
        return ask_the_copy(lane, *args, **options) or await real(*args, **options)

    patch_method(cls, method)(awaited if iscoroutinefunction(vars(cls)[method]) else blocking)
