"""A request may leave tasks and threads behind. Its run stays open for them, for a while."""

import _thread
import time
from collections.abc import Callable

from dejarun._engine import context
from dejarun._engine.run import Run

LONGEST = 30.0  # seconds
_LOOK_EVERY = 0.05


def is_over(run: Run) -> bool:
    with context.passthrough():
        return all(has_ended() for has_ended in list(run.unfinished))


class OpenRuns:
    """Ends each run when its work is over. Its thread lives only while there is a run to wait for."""

    def __init__(self) -> None:
        self._waiting: dict[Run, tuple[float, Callable[[], None]]] = {}
        self._lock = _thread.allocate_lock()
        self._is_watching = False

    def then(self, run: Run, finish: Callable[[], None]) -> None:
        if is_over(run):
            return finish()
        with self._lock:
            self._waiting[run] = time.monotonic() + LONGEST, finish
            if not self._is_watching:
                _thread.start_new_thread(self._watch, ())
                self._is_watching = True

    def _watch(self) -> None:
        context.PASSTHROUGH.set(True)
        while True:
            time.sleep(_LOOK_EVERY)
            self.finish(time.monotonic())
            with self._lock:
                if not self._waiting:
                    self._is_watching = False
                    return

    def finish(self, now: float = float("inf")) -> None:
        for run, (deadline, finish) in list(self._waiting.items()):
            if ((has_ended := is_over(run)) or now > deadline) and self._waiting.pop(run, None) is not None:
                if not has_ended:
                    run.declare("outcome", "left running", True)
                finish()
