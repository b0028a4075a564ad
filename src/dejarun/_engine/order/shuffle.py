"""Another legal order than the recorded one, to expose a race.

Nothing is released until the whole process is waiting. Of the steps that could then go on, the one that ended first in
the recording is never chosen, so every seed gives another order wherever there is one.
"""

import _thread
from _random import Random  # the boundaries replace what `random` offers

from dejarun._engine.order.order import NEVER, Order, Program, Waiter

_REVERSED = 0.75  # how often the very last goes first: reversal swaps every pair
_SAMPLES_FOR_REST = 3


class Reordering(Order):
    def __init__(self, program: Program, seed: int) -> None:
        super().__init__(program)
        self.is_recorded = False
        self._seed = seed
        self._released: int | None = None
        self._ends: dict[int, int] = {}  # for each event of a step, that step's last

    def note_step(self, events: list[int]) -> None:
        """Rank these events by the last of them: a reply that begins first may well end last."""
        self._ends.update(dict.fromkeys(events, max(events, default=0)))

    def choose(self, events: list[int]) -> int:
        """The same for the same events, however often it is asked."""
        first, *others = sorted(events, key=lambda event: (self._ends.get(event, event), event))
        draw = Random(hash((self._seed, first, *others)))
        return first if not others else others[-1 if draw.random() < _REVERSED else int(draw.random() * len(others))]

    def take(self, waiter: Waiter) -> bool:
        me = _thread.get_ident()
        with self._lock:
            if waiter.event != NEVER and (self._released == me or not self._program.threaded):
                self._released = None
                self._waiters.pop(me, None)
                self._mark(waiter.event)
                return True
            self._waiters[me] = waiter
            self.watch()
            return False

    def _wake_next(self) -> None:
        """Only the watching thread releases anything."""

    def _intervene(self, at_rest: int, seconds: float) -> None:
        ready = {waiter.event: thread for thread, waiter in self._waiters.items() if waiter.event != NEVER}
        if not ready:
            super()._intervene(at_rest, seconds)
        elif at_rest >= _SAMPLES_FOR_REST or self._is_spinning(seconds):
            self._released = ready[self.choose(list(ready))]
            self._progress += 1
            self._waiters[self._released].wake()
