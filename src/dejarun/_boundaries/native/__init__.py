"""Native code: its files are copied and replayed, and all else that it reaches is noticed. See `docs/capture.md`.

This is the program's side of the watcher in `_native`. The watcher starts only once native code could act, so a
program in plain Python pays nothing. A filter binds one thread and those that it starts, so it also starts before the
program's second thread does.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dejarun._boundaries.native import unfenced
from dejarun._engine import callers, context, native_modules
from dejarun._seal import audit, kernel
from dejarun._tape.records import NATIVE

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._boundaries.native.watcher_link import WatcherLink
    from dejarun._engine.run import Run
    from dejarun._engine.seam import Scope

T = TypeVar("T")
_NEW_THREAD = ("_thread.start_new_thread", "_thread.start_joinable_thread")
watch: Watch | None = None  # if a run takes up this whole process


class ToolCall(NamedTuple):
    scope: Scope
    outer: Scope | None
    thread: int


@contextmanager
def awaiting_a_boundary() -> Iterator[None]:
    """Let native workers do the I/O of an adapter or an awaited boundary, though no Python thread waits for them."""
    if watch is None:
        yield
        return
    watch.count_awaited(1)
    try:
        yield
    finally:
        watch.count_awaited(-1)


def unwatched(action: Callable[[], object]) -> None:
    """Call `action`, which starts another program, so that the program does not inherit the watcher's filter."""
    sparing = sys.modules.get(f"{__name__}.sparing")
    action() if sparing is None else sparing.unfiltered(action)


def unwatched_on(loop: AbstractEventLoop, starting: Awaitable[T]) -> Awaitable[T]:
    """As `unwatched`, for a loop that forks in native code. One that is being debugged allows no other thread."""
    sparing = sys.modules.get(f"{__name__}.sparing")
    return starting if sparing is None or loop.get_debug() else sparing.begun_unfiltered(starting)


class Watch:
    """Watches a run that takes up the whole process. Make it before the seal is raised, and `begin` it afterwards."""

    def __init__(self, run: Run, scratch: str) -> None:
        self.run, self.scratch = run, scratch
        self.tools: dict[int, ToolCall] = {}  # whose bodies are running
        self.awaited_boundaries = 0
        self._counting = _thread.RLock()
        self._prepared: WatcherLink | None = None
        self._link: WatcherLink | None = None  # once the watcher has started
        self._undo: list[Callable[[], object]] = []
        self._is_due = True
        self._why_not: str | None = None
        if not kernel.can_ask_a_watcher():
            self._why_not = "that takes Linux 5.9 or later, on x86_64 or aarch64, and a Python that dejarun knows"
        elif run.replaying and run.facts(NATIVE).get("files"):
            self._prepared = self._make()  # the seal would forbid setting the times of the copies

    def begin(self) -> None:
        global watch
        run = self.run
        if not run.replaying and not run.settings.max_native_mb:
            return
        run.at_finish(self._finish)
        if self._why_not is not None:
            return unfenced.notice_c_calls()
        watch = self
        (getattr(run, "journal", None) or run).around_adapters = awaiting_a_boundary
        if not run.replaying:
            run.declare(NATIVE, "watched", True)
        # A live fork has no other fence, and Python's own extension modules can write too.
        if run.goes_live or any(native_modules.may_do_io(name) for name in native_modules.loaded()):
            return self._start()
        self._on("import", lambda name, file, *_: native_modules.is_one(name, file) and native_modules.may_do_io(name))
        self._on("ctypes.dlsym", lambda library, _: context.here() is not None and type(library).__name__ != "PyDLL")
        self._on("open", lambda *_: callers.owner(sys._getframe(3)) >= callers.LIBRARY)  # as by `io.FileIO`
        for event in _NEW_THREAD:
            self._on(event, lambda *_: True)
        if sys.version_info < (3, 12):
            self._start_before_a_thread()

    def _start_before_a_thread(self) -> None:
        """CPython 3.11 raises no audit event for a new thread. `threading` keeps the function under a private name."""
        real = _thread.start_new_thread

        def start_new_thread(*args: Any) -> int:
            if self._is_due:
                self._start()
            return real(*args)

        def put(function: Callable[..., int]) -> None:
            _thread.start_new_thread = function
            if "threading" in sys.modules:
                vars(sys.modules["threading"])["_start_new_thread"] = function

        put(start_new_thread)
        self._undo.append(lambda: put(real))

    def _on(self, event: str, is_time: Callable[..., bool]) -> None:
        handlers = audit._HANDLERS
        previous = handlers.get(event)

        def handle(*args: Any) -> None:
            try:
                is_due = self._is_due and is_time(*args)
            except ValueError:  # the interpreter is opening the main script
                is_due = False
            if is_due:
                self._start()
            if previous is not None:
                previous(*args)

        handlers[event] = handle
        self._undo.append(lambda: handlers.pop(event) if previous is None else audit.watch(event, previous))

    def _make(self) -> WatcherLink:
        with context.passthrough():
            os.mkdir(folder := os.path.join(self.scratch, "native"))
            if not self.run.replaying:
                from dejarun._boundaries.native.recording import Recording

                return Recording(self, folder)
            from dejarun._boundaries.native.replaying import Replay

            return Replay(self, folder)

    def _start(self) -> None:
        self._is_due = False
        for undo in self._undo:
            undo()
        if self.run.finished or context.forked(self.run):
            return
        with context.passthrough():
            try:
                if len(os.listdir("/proc/self/task")) > 1:
                    raise OSError("the process had threads before the run began")
                (link := self._prepared or self._make()).start()
                self._link = link
                link.tools_changed()
                self.count_awaited(0)
            except Exception as error:
                self._why_not = getattr(error, "strerror", None) or str(error) or repr(error)
        if self._why_not is not None and not self.run.replaying:
            self.run.declare(NATIVE, "watched", False)

    @property
    def is_watching(self) -> bool:
        return self._link is not None

    def read_events(self) -> None:
        if self._link is not None:
            self._link.read_events()

    def count_awaited(self, change: int) -> None:
        with self._counting:
            self.awaited_boundaries += change
            if self._link is not None:
                self._link.tell_awaited(self.awaited_boundaries)

    def tool_begins(self, scope: Scope, outer: Scope | None) -> None:
        self.read_events()
        self.tools[scope.id] = ToolCall(scope, outer, _thread.get_native_id())
        if self._link is not None:
            self._link.tools_changed()

    def tool_ends(self, scope: Scope) -> None:
        try:
            self.read_events()
        finally:
            if self.tools.pop(scope.id, None) is not None and self._link is not None:
                self._link.tools_changed(ended=scope)

    def _finish(self) -> None:
        """Where there was no watcher, say that native code may have done what nothing saw."""
        run, why = self.run, self._why_not
        if self._link is not None:
            return self._link.finish()
        if why is None:
            return
        with context.passthrough():
            modules = filter(native_modules.may_do_io, native_modules.loaded())
            packages = ", ".join(sorted({name.partition(".")[0] for name in modules}))
        if not run.replaying and packages:
            what = f"whatever the native code of {packages} reads or reaches. It could not be watched: {why}"
            cure = "if it does such things, make a boundary of each function that uses it"
            run.declare("uncaptured", what, {"site": None, "what": what, "cure": cure})
        elif run.replaying and (run.facts(NATIVE).get("files") or (packages and "pydevd" not in sys.modules)):
            summary = f"native code may have read the disk, and not the tape. It could not be watched: {why}"
            run.drift("incomplete", "native code", summary)
