"""What a debugger needs of the engine: to work beside a run without being part of it, and to hold it still."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dejarun._engine.run import Run

# The replay that a debugger is working beside, in this thread or task. It is set together with `context.PASSTHROUGH`.
BESIDE: ContextVar[Run | None] = ContextVar("dejarun.beside", default=None)


def refuse(what: str) -> None:
    """If the caller is an expression in a replay's debugger, fail it. The replay itself has not diverged."""
    if BESIDE.get() is not None:
        raise PermissionError(f"dejarun refused {what}: an expression in the debugger is no part of the replay")


class Pauses:
    """Get it with `run.state(Pauses)`.

    Attributes:
        held: How many threads are stopped in a debugger.
        quit: The user left the debugger before the replay had a verdict.
        tell: Sends an event to the launcher, if there is one.
    """

    def __init__(self, run: Run) -> None:
        self.held = 0
        self.quit = False
        self.tell: Callable[..., None] | None = None
        self._lock = _thread.RLock()
        self._since = self._lost = 0.0

    def begin(self) -> None:
        with self._lock:
            if not self.held:
                self._since = monotonic()
            self.held += 1

    def end(self) -> float:
        """Returns for how many seconds the run was held, or 0 if it still is."""
        with self._lock:
            seconds = monotonic() - self._since if self.held == 1 else 0.0
            self._lost += seconds
            self.held -= 1
        return seconds

    def clock(self) -> float:
        """A monotonic clock that stands still during a pause."""
        with self._lock:
            return (self._since if self.held else monotonic()) - self._lost
