"""The program's side of the fence that keeps native code from acting in a replayed block or test."""

from __future__ import annotations

import _socket
import _thread
import atexit
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dejarun._engine import context, culprits
from dejarun._engine.culprits import Frame
from dejarun._errors import USE_A_BOUNDARY
from dejarun._seal import bystanders, kernel

if TYPE_CHECKING:
    from dejarun._native.fence import Fence

_lock = _thread.RLock()
_fence: Fence | None = None
_has_tried = _is_early = False
_generation = context.generation
_periods: list[FencedPeriod] = []


def raise_before_threads(project: str, new_folder: Callable[[], str], remove: Callable[[str], object]) -> None:
    """Raise the fence before the project is imported, so that each thread which it starts inherits the filter.

    It cannot wait for the first thread: that may start under a lock which a fork handler needs, as a pool's does.
    """
    global _is_early
    _is_early = True
    raise_fence(project, new_folder, remove)


def raise_fence(project: str, new_folder: Callable[[], str], remove: Callable[[str], object]) -> bool:
    """Start the watcher, once in a process. Returns whether there is one."""
    global _fence, _has_tried, _generation
    with _lock, context.passthrough():
        if not _has_tried and kernel.can_ask_a_watcher() and context.process_lane() is None:
            _has_tried, _generation = True, context.generation
            with suppress(OSError, ValueError):  # the system forbids it, or the process has a watcher already
                folder = new_folder()
                atexit.register(lambda: _generation == context.generation and remove(folder))
                _fence = _raised(project, folder)
                tell("imports", [])
        _has_tried = True
    return _fence is not None and _generation == context.generation


def _raised(project: str, folder: str) -> Fence:
    from dejarun._boundaries.native import sparing
    from dejarun._native.fence import Fence
    from dejarun._native.places import Places

    # Only one thread, or all of them, can be given a filter. In the first case children are spared it.
    on_all_threads = not _is_early and len(os.listdir("/proc/self/task")) > 1
    fence = Fence(folder, Places(project, folder))
    fence.raise_(on_all_threads, _captured_streams(), object if on_all_threads else sparing.start_unfiltered_thread)
    sparing.spare_python(object)
    return fence


def _captured_streams() -> list[int]:
    """The standard streams, and the nameless files in which pytest collects them."""
    descriptors = bystanders.open_descriptors().items()
    return [0, 1, 2, *(fd for fd, status in descriptors if stat.S_ISREG(status.st_mode) and not status.st_nlink)]


def tell_what_is_spared() -> None:
    """Tell the watcher which folders may be written."""
    tell("throwaway", sorted(bystanders.throwaway))


def tell(name: str, paths: list[str]) -> None:
    if _fence is not None and _generation == context.generation:
        with _lock, context.passthrough():
            _fence.publish(name, paths)


def _connections() -> list[str]:
    """The sockets that lead to an address, as `/proc` names them. From outside, a Unix one looks like a pair's end."""
    found = []
    for fd, status in bystanders.open_descriptors().items():
        if stat.S_ISSOCK(status.st_mode):
            with suppress(OSError), bystanders.borrowed_socket(fd) as sock:
                if sock.family != _socket.AF_NETLINK and sock.getpeername():
                    found.append(f"socket:[{status.st_ino}]")
    return found


class FencedPeriod:
    """A time in which the fence is up. It may be broken off, and go on."""

    def __init__(self) -> None:
        self._thread = _thread.get_native_id()
        self._read_to = 0
        self._events: list[dict[str, Any]] = []
        self.in_caches: list[str] = []  # what was refused there, which a library can usually do without

    def set(self, on: bool) -> None:
        if _fence is None or _generation != context.generation or on == (self in _periods):
            return
        from dejarun._native.watcher import FENCED, TOLD

        with _lock, context.passthrough():
            if on:
                tell_what_is_spared()
                tell("connections", _connections())
                self._read_to = _fence.shared[TOLD]
                _periods.append(self)
            else:
                self._read_events(_fence)
                _periods.remove(self)
            _fence.shared[FENCED] = len(_periods)

    def _read_events(self, fence: Fence) -> None:
        from dejarun._native.watcher import TOLD

        start, self._read_to = self._read_to, fence.shared[TOLD]
        others = {period._thread for period in _periods} - {self._thread}
        for event in fence.events(start, self._read_to) if start != self._read_to else ():
            if event["thread"] not in others:
                self.in_caches.append(event["what"]) if event["event"] == "cache" else self._events.append(event)

    def refused(self) -> tuple[str, list[Frame]] | None:
        """The first thing that native code was refused, and the frames that asked for it."""
        if _fence is not None and self in _periods:
            with _lock, context.passthrough():
                self._read_events(_fence)
        for event in self._events[:1]:
            what = event["what"] if event["event"] == "fenced" else f"a call that could not be judged ({event['what']})"
            return what, event["frames"]
        return None

    def explain(self, run: Any) -> list[str]:
        """The lines of the divergence, if anything was refused."""
        if (found := self.refused()) is None:
            return []
        what, frames = found
        where = f" ({site})" if (site := culprits.site(run, frames)) else ""
        return [
            f"Refused: {what.replace(run.paths.project + '/', '')}, made by native code{where}",
            "The tape of a block or a test cannot answer this, and a replay may not do it.",
            f"Cure: {culprits.cure(run, USE_A_BOUNDARY, frames)[0]}, and record again",
        ]
