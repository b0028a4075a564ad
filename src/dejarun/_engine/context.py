"""Which lane is running now.

A lane is kept on its task or thread, not in a context variable: frameworks run jobs in copies of their parent's
context, and several tasks may share one. Only the mark that says "pass through to the real thing" is a
context variable, so that all that the live side of a boundary starts inherits it.
"""

from __future__ import annotations

import _thread
import gc
import os
import sys
from collections.abc import Awaitable, Callable, Generator
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.run import Run
    from dejarun._engine.seam import Lane

T = TypeVar("T")
PASSTHROUGH: ContextVar[bool] = ContextVar("dejarun.passthrough", default=False)
IN_LIVE_TOOL: ContextVar[bool] = ContextVar("dejarun.in_live_tool", default=False)  # for the watcher to read
AWAY = "_dejarun_away"  # set on a task while it waits for the live side of a boundary
LANE = "_dejarun_lane"  # the attribute of a task that holds its lane


class _Thread(_thread._local):
    lane: Lane | None = None
    outside = False  # started by the live side of a boundary
    starting: Lane | None = None  # of the task that is being made
    collecting = False


thread = _Thread()
_process_lane: Lane | None = None
generation = 0  # how many forks lie between the first process and this one


def _no_task() -> Any:
    return None


current_task: Callable[[], Any] = _no_task  # replaced when asyncio is imported


def here() -> Lane | None:
    """The current lane, or None outside a run and on the live side of a boundary."""
    if PASSTHROUGH.get():
        return None
    task = current_task()
    lane: Lane | None = thread.lane if task is None else getattr(task, LANE, None) or thread.lane
    if lane is None:
        if _process_lane is None or thread.outside or _process_lane.run.finished:
            return None
        lane = thread.lane = _process_lane.child("thread started by native code")
    return lane.run.afterwards if lane.run.finished else lane


def enclosing_lane() -> Lane | None:
    """The lane of this thread or task, even in `passthrough`."""
    lane: Lane | None = getattr(current_task(), LANE, None) or thread.lane
    return lane


class passthrough:
    """Within this block boundaries pass through to the real thing, in this thread or task alone."""

    __slots__ = ("_on", "_token")
    _token: Token[bool]

    def __init__(self, on: bool = True) -> None:
        """`passthrough(False)` returns to the run, for the program's own code that the live side calls back."""
        self._on = on

    def __enter__(self) -> None:
        self._token = PASSTHROUGH.set(self._on)

    def __exit__(self, *_: object) -> None:
        try:  # noqa: SIM105
            PASSTHROUGH.reset(self._token)
        except ValueError:  # an abandoned coroutine is being finalized in another context
            pass


def call_through(function: Callable[[], T]) -> T:
    """As `with passthrough()` around one call, in a third of the time."""
    token = PASSTHROUGH.set(True)
    try:
        return function()
    finally:
        PASSTHROUGH.reset(token)


def enter(lane: Lane | None) -> Lane | None:
    """Make `lane` that of the current task, or else thread. Returns the one to `enter` again afterwards."""
    if (task := current_task()) is not None:
        previous: Lane | None = getattr(task, LANE, None)
        setattr(task, LANE, lane)
    else:
        previous, thread.lane = thread.lane, lane
    if (is_live := lane is not None and lane.scope is not None and lane.scope.live) != IN_LIVE_TOOL.get():
        IN_LIVE_TOOL.set(is_live)
    _watch_collector()
    return previous


def enter_process(lane: Lane) -> None:
    """Make the whole process one run, threads of unknown origin included."""
    global _process_lane
    _process_lane = lane
    enter(lane)


def process_lane() -> Lane | None:
    return _process_lane


def collecting() -> bool:
    """Whether the cycle collector is running finalizers here. When it does so differs from run to run."""
    return thread.collecting


def _on_collection(phase: str, _: object) -> None:
    thread.collecting = phase == "start"


def _watch_collector() -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
        if sys.version_info < (3, 12):
            from dejarun._engine.context_variables import guard

            gc.callbacks.append(guard)
        os.register_at_fork(after_in_child=_leave_in_child)


def forked(run: Run) -> bool:
    """Whether this process is a forked child of the one that `run` belongs to."""
    return run.generation != generation


def _leave_in_child() -> None:
    """A forked child is outside the run: it must not write to its parent's tape."""
    global _process_lane, generation
    _process_lane = None
    generation += 1
    enter(None)
    thread.lane = None


class PassingThrough(Generic[T]):
    """Makes an awaitable and awaits it in `passthrough`. `suspended_on` is its loop, if it ever suspended.

    The mark is set around each resumption, not across suspensions, since other tasks may share this context.
    """

    def __init__(self, start: Callable[[], Awaitable[T]], on: bool = True) -> None:
        """With `on` false it returns to the run at each resumption, as `passthrough(False)` does once."""
        self._start, self._on = start, on
        self.suspended_on: AbstractEventLoop | None = None

    def __await__(self) -> Generator[Any, Any, T]:
        with passthrough(self._on):
            steps = self._start().__await__()
        task = current_task() if self._on else None
        resume: Callable[[Any], Any] = steps.send
        sent: Any = None
        while True:
            try:
                with passthrough(self._on):
                    waits_for = resume(sent)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if task is not None:
                self.suspended_on = task.get_loop()
                setattr(task, AWAY, True)
            try:
                resume, sent = steps.send, (yield waits_for)
            except GeneratorExit:
                with passthrough(self._on):
                    steps.close()
                raise
            except BaseException as error:
                resume, sent = steps.throw, error
            finally:
                if task is not None:
                    setattr(task, AWAY, False)
