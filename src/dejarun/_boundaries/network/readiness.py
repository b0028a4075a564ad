"""Waiting for taped sockets with `select`, `poll`, `epoll` or `selectors`.

A descriptor does not show what has been read ahead, and in a replay it is not connected. The tape says which were
ready. Where it does not, as in a fork, a connection is readable when it has something to give.
The private names were checked against CPython 3.11 to 3.14.
"""

from __future__ import annotations

import select
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.ambient.clock import real_monotonic
from dejarun._boundaries.network import replaying
from dejarun._boundaries.network.blocking import connection_of
from dejarun._engine import context
from dejarun._patching.patch import patch_unless_passing_through, replace, wrap

_SLICE = 0.01  # seconds between looks, where descriptors cannot be waited for
OF_A_LOOP = "_dejarun_of_a_loop"  # an attribute of an event loop's selector
_IN, _OUT = select.POLLIN, select.POLLOUT
Ready = list[list[int]]  # each file that is ready: its index, and its events


def _ready(wanted: list[tuple[Any, int]], timeout: float | None, real: Callable[[float | None], Ready]) -> Ready:
    """`wanted` has each file with the events that it is watched for, as `poll` has them."""
    taped = {at: found for at, (file, _) in enumerate(wanted) if (found := connection_of(file)) is not None}
    lane = context.here()

    def look(seconds: float | None) -> Ready:
        unreal = {at for at, connection in taped.items() if not connection.is_real}
        known = {at: wanted[at][1] & (_IN * each.has_input() | _OUT * (at in unreal)) for at, each in taped.items()}
        for at, events in real(0 if unreal or any(known.values()) else seconds):
            if at not in unreal:
                known[at] = known.get(at, 0) | events
        return [[at, events] for at, events in sorted(known.items()) if events]

    def live() -> Ready:
        deadline = None if timeout is None else real_monotonic() + timeout
        with context.passthrough():
            while not (found := look(None if deadline is None else max(deadline - real_monotonic(), 0))):
                if deadline is not None and real_monotonic() >= deadline:
                    break
                if lane is None:
                    time.sleep(_SLICE)
                    continue
                with replaying.waiting(lane.run, any(each.link is not None for each in taped.values())):
                    time.sleep(_SLICE)
        return found

    # A replay may do other chores than its recording, such as a pool's test of an idle connection.
    in_chores = lane is None or (len(taped) == len(wanted) and all(each.is_idle(lane) for each in taped.values()))
    if lane is None or in_chores:
        return live()
    return [each for each in lane.run.turn(lane, "sockets ready", live, lambda ready: ready) if each[0] < len(wanted)]


def install(module: ModuleType) -> None:
    if module is select:
        _patch_select()
        if hasattr(select, "epoll"):
            _patch_epoll()
        return patch_unless_passing_through(select, "poll")(lambda real: _Poll(real()))
    for name in ("SelectSelector", "_PollLikeSelector", "EpollSelector", "KqueueSelector"):
        if hasattr(module, name):
            _patch_selector(module, getattr(module, name))


def _is_nested() -> bool:
    """Whether a selector or a link is asking, which have their own account of what is taped."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(("selectors", "dejarun."))


def _patch_select() -> None:
    real: Any = select.select

    def taped_select(readers: Any, writers: Any, errors: Any, timeout: float | None = None, /) -> Any:
        groups, kinds = [list(readers), list(writers), list(errors)], (_IN, _OUT, select.POLLPRI)
        wanted = [(file, kind) for group, kind in zip(groups, kinds, strict=True) for file in group]
        if not any(connection_of(file) for file, _ in wanted) or _is_nested():
            return real(*groups, timeout)

        def look(seconds: float | None) -> Ready:
            found = zip(real(*groups, seconds), kinds, strict=True)
            return [[wanted.index((file, kind)), kind] for group, kind in found for file in group]

        ready = _ready(wanted, timeout, look)
        return tuple([wanted[at][0] for at, events in ready if events == kind] for kind in kinds)

    replace(select, "select", taped_select)


class _Poll:
    def __init__(self, real: Any) -> None:
        self._real = real
        self._events: dict[int, int] = {}

    def register(self, file: Any, events: int = _IN | select.POLLPRI | _OUT, /) -> None:
        self._real.register(file, events)
        self._events[_number(file)] = events

    def modify(self, file: Any, events: int, /) -> None:
        self._real.modify(file, events)
        self._events[_number(file)] = events

    def unregister(self, file: Any, /) -> None:
        self._real.unregister(file)
        del self._events[_number(file)]

    def poll(self, timeout: float | None = None, /) -> Any:
        if not any(map(connection_of, list(self._events))) or _is_nested():
            return self._real.poll(timeout)
        return self._taped_poll(timeout, per_second=1000)

    def _taped_poll(self, timeout: float | None, per_second: int) -> list[tuple[int, int]]:
        wanted = list(self._events.items())
        places = {number: at for at, (number, _) in enumerate(wanted)}

        def look(seconds: float | None) -> Ready:
            found = self._real.poll(None if seconds is None else seconds * per_second)
            return [[places[number], events] for number, events in found if number in places]

        seconds = None if timeout is None or timeout < 0 else timeout / per_second
        return [(wanted[at][0], events) for at, events in _ready(wanted, seconds, look)]


class _Epoll(_Poll):
    """Its events have the numbers of `poll`'s."""

    def register(self, fd: Any, eventmask: int = _IN | select.POLLPRI | _OUT) -> None:
        super().register(fd, eventmask)

    def modify(self, fd: Any, eventmask: int) -> None:
        super().modify(fd, eventmask)

    def unregister(self, fd: Any) -> None:
        self._events.pop(_number(fd), None)
        self._real.unregister(fd)

    def poll(self, timeout: float | None = None, maxevents: int = -1) -> Any:
        if not any(map(connection_of, list(self._events))):
            return self._real.poll(timeout, maxevents)
        return self._taped_poll(timeout, per_second=1)[: maxevents if maxevents > 0 else None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> _Epoll:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()


def _number(file: Any) -> int:
    return file if isinstance(file, int) else file.fileno()


def _patch_epoll() -> None:
    real = select.epoll

    def epoll(*args: Any, **kwargs: Any) -> Any:
        made = real(*args, **kwargs)
        return made if context.PASSTHROUGH.get() or _is_nested() else _Epoll(made)

    vars(epoll).update(fromfd=real.fromfd)
    replace(select, "epoll", epoll)


def _patch_selector(selectors: ModuleType, cls: Any) -> None:
    real = cls.select
    as_poll = {selectors.EVENT_READ: _IN, selectors.EVENT_WRITE: _OUT, 3: _IN | _OUT}
    as_selector = {events: own for own, events in as_poll.items()}

    @wrap(cls, "select")
    def _(self: Any, timeout: float | None = None) -> Any:
        # An event loop watches a taped socket only for its link.
        keys = [] if hasattr(self, OF_A_LOOP) else list((self.get_map() or {}).values())
        if not any(connection_of(key.fd) for key in keys):
            return real(self, timeout)

        def look(seconds: float | None) -> Ready:
            return [[keys.index(key), as_poll[events]] for key, events in real(self, seconds) if events and key in keys]

        ready = _ready([(key.fd, as_poll[key.events]) for key in keys], timeout and max(timeout, 0), look)
        return [(keys[at], as_selector[events]) for at, events in ready]
