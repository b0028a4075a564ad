"""Takes in what the watcher tells, and finds the tool call that each native act belongs to.

The watcher cannot interrupt the program. Its events are read as each step begins, around tool calls, and at the end.
"""

from __future__ import annotations

import _thread
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.native import sparing
from dejarun._engine import context
from dejarun._native.places import Places
from dejarun._native.watcher import AWAITED, FORKED, LIVE_TOOLS, TOLD, TOOLS_BEGUN, Watcher

if TYPE_CHECKING:
    from dejarun._boundaries.native import Watch
    from dejarun._engine.seam import Scope

Event = dict[str, Any]


class WatcherLink(ABC):
    watcher: Watcher

    def __init__(self, watch: Watch, folder: str) -> None:
        self.watch, self.run, self.folder = watch, watch.run, folder
        self.places = Places(self.run.paths.project, watch.scratch)
        self._read_to = 0
        self._lock = _thread.RLock()

    def start(self) -> None:
        """Start the watcher. Raises `OSError` where the system forbids that."""
        run, numbers = self.run, self.watcher.shared
        starts_children = not run.replaying or run.goes_live
        self.watcher.start(sparing.start_unfiltered_thread if starts_children else object)
        sparing.spare_python(lambda: numbers.__setitem__(FORKED, 1))
        run.before_calls.append(lambda lane, call: self.read_events() if numbers[TOLD] != self._read_to else None)

    def read_events(self) -> None:
        if context.forked(self.run):
            return
        with context.passthrough(), self._lock:
            start, self._read_to = self._read_to, self.watcher.shared[TOLD]
            if start == self._read_to:
                return
            try:
                for event in self.watcher.events(start, self._read_to):
                    self.take(event)
            except Exception as error:
                self.run.abandon_tape(error)

    @abstractmethod
    def take(self, event: Event) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def tools_changed(self, ended: Scope | None = None) -> None:
        """A tool's body has begun or ended."""
        with self._lock:
            numbers = self.watcher.shared
            numbers[TOOLS_BEGUN] += 1
            numbers[LIVE_TOOLS] = sum(call.scope.live for call in list(self.watch.tools.values()))

    def tell_awaited(self, count: int) -> None:
        self.watcher.shared[AWAITED] = count

    def tools_of(self, event: Event) -> list[Scope]:
        """The tool calls that may have done this. Native workers do not say whom they work for, so it may be many."""
        calls = list(self.watch.tools.values())
        outer = {id(call.outer) for call in calls}
        innermost = [call for call in calls if id(call.scope) not in outer]
        if any(frame.file.endswith("/tools/calling.py") for frame in event["frames"]):
            on_its_thread = [call for call in innermost if call.thread == event["thread"]]
            innermost = on_its_thread or [call for call in calls if call.thread == event["thread"]][-1:] or innermost
        return [call.scope for call in innermost]
