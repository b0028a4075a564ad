"""Waiting until a child's pipe is ready, with `select` or `selectors`. The tape says which were.

The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.subprocess.child import pipe_at
from dejarun._engine import context
from dejarun._errors import or_a_boundary
from dejarun._patching.patch import wrap
from dejarun.ext import Lane, here, patch_method


def install(module: ModuleType) -> None:
    if module.__name__ == "select":
        patch_method(module, "select")(_select)
        patch_method(module, "poll")(lambda _, real: _Poll(real()))
        return
    _patch_register(module._BaseSelectorImpl)
    for name in ("SelectSelector", "_PollLikeSelector", "EpollSelector", "KqueueSelector"):
        if hasattr(module, name):
            _patch_selector(getattr(module, name))


def taped(live: Callable[[], Any]) -> Any:
    """Which descriptors are ready, as plain data in which each goes by its index, since its number may differ."""

    def wait() -> Any:
        with context.passthrough():
            return live()

    lane = here()
    return live() if lane is None else lane.run.turn(lane, "pipes ready", wait, lambda ready: ready)


def _select(lane: Lane, real: Any, readers: Any, writers: Any, errors: Any, timeout: float | None = None, /) -> Any:
    groups = [list(readers), list(writers), list(errors)]
    if not any(pipe_at(file) for group in groups for file in group):
        return real(*groups, timeout)

    def live() -> list[list[int]]:
        return [list(map(group.index, ready)) for group, ready in zip(groups, real(*groups, timeout), strict=True)]

    return tuple([group[i] for i in ready if i < len(group)] for group, ready in zip(groups, taped(live), strict=True))


class _Poll:
    def __init__(self, real: Any) -> None:
        self._real = real
        self._fds: dict[int, None] = {}
        self.modify = real.modify

    def register(self, file: Any, /, *events: int) -> None:
        self._real.register(file, *events)
        self._fds[file if isinstance(file, int) else file.fileno()] = None

    def unregister(self, file: Any, /) -> None:
        self._real.unregister(file)
        del self._fds[file if isinstance(file, int) else file.fileno()]

    def poll(self, timeout: float | None = None, /) -> Any:
        if not any(map(pipe_at, fds := list(self._fds))):
            return self._real.poll(timeout)
        ready = taped(lambda: [[fds.index(fd), events] for fd, events in self._real.poll(timeout)])
        return [(fds[index], events) for index, events in ready if index < len(fds)]


def _patch_register(cls: Any) -> None:
    real = cls.register

    @wrap(cls, "register")
    def _(self: Any, fileobj: Any, *args: Any, **kwargs: Any) -> Any:
        if (pipe := pipe_at(fileobj)) is not None:
            if sys._getframe(2).f_globals.get("__name__", "").startswith("asyncio."):
                what = "a pipe of `subprocess.Popen` on an event loop"
                pipe.child.run.uncaptured(what, or_a_boundary("use `asyncio.create_subprocess_exec`"))
            else:
                self._dejarun_has_pipes = True
        return real(self, fileobj, *args, **kwargs)


def _patch_selector(cls: Any) -> None:
    real = cls.select

    @wrap(cls, "select")
    def _(self: Any, timeout: float | None = None) -> Any:
        if not hasattr(self, "_dejarun_has_pipes"):
            return real(self, timeout)
        keys = list(self.get_map().values())
        ready = taped(lambda: [[keys.index(key), events] for key, events in real(self, timeout) if key in keys])
        return [(keys[index], events) for index, events in ready if index < len(keys)]
