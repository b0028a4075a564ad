"""What a replay does when every thread waits. It is the `Program` that the order asks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from dejarun._engine.order.order import NEVER
from dejarun._engine.replay.findings import Observed
from dejarun._engine.run import forwarded

if TYPE_CHECKING:
    from dejarun._engine.order.taped_loop import TapedLoop
    from dejarun._engine.replay.player import Player

T = TypeVar("T")
_DEBUGGERS = ("bdb", "pydevd")  # a pause in one is no stall
_MOST_TIMERS_FIRED = 200  # early, in a row: a new timer that repeats must not hold off the end of a stall
_STALLS_BEFORE_HELP = 50  # unchanged code on a whole tape is left this long to wait for something real


class Stalls:
    """Attributes: `loops`, the replay's event loops, whose timers it may fire early."""

    threaded = forwarded("_player.threaded")
    finished = forwarded("_player.finished")
    is_edited = forwarded("_player.is_edited")

    def __init__(self, player: Player) -> None:
        self._player = player
        self.loops: weakref.WeakSet[TapedLoop] = weakref.WeakSet()
        self._stalled = (0, 0)  # the head of the order, and how many stalls there have been there
        self._given_up = 0
        self._sleepers: set[object] = set()

    def is_paused(self) -> bool:
        return self._player.pauses.held > 0

    @property
    def _waits_for_real(self) -> bool:
        return self._player.goes_live and self._player.policy.departed

    def sleep(self, live: Callable[[], T]) -> T:
        """Sleep for real, which is no deadlock however long it takes."""
        self._sleepers.add(token := object())
        try:
            return live()
        finally:
            self._sleepers.discard(token)

    def wait_for_ever(self, until_finished: bool = False) -> None:
        """Wait as the recording did when it ended. Returns only if the replay cannot end without this thread."""
        given_up = self._given_up
        self._player.order.wait(NEVER, None, lambda: self._given_up != given_up or (until_finished and self.finished))

    def on_stall(self, nothing_left: bool) -> bool:
        player, loops, (head, count) = self._player, list(self.loops), self._stalled
        if self._waits_for_real and (player.policy.in_flight or any(loop.has_timers for loop in loops)):
            return False
        count = count + 1 if head == player.order.head else 1
        self._stalled, may_fire = (player.order.head, count), count <= _MOST_TIMERS_FIRED
        if may_fire and any(loop.fire_next_timer(unfired=False) for loop in loops):
            return True
        if not nothing_left or (player.recording.complete and not self.is_edited() and count < _STALLS_BEFORE_HELP):
            return False
        if any([loop.release_stuck() for loop in loops]):  # noqa: C419
            return True
        self._given_up += 1
        player.order.wake_all()
        if not player.recording.complete and next(player.index.unused_steps(), None) is None:
            entry = next((each for each in reversed(player.index.steps) if each.used and not each.over), None)
            unanswered = entry is not None and all(answer.op == "sent" for answer, _ in entry.packed)
            summary = "This was sent, and no answer was seen." if unanswered else "The program waits for more."
            player.findings.diverge(Observed("incomplete", summary, "the end", entry))
        return may_fire and any(loop.fire_next_timer(unfired=True) for loop in loops)

    def on_deadlock(self) -> None:
        if not (self._sleepers or self.finished or self._waits_for_real) and sys.modules.keys().isdisjoint(_DEBUGGERS):
            summary = "The program has stalled: every thread waits, and nothing on the tape can wake one."
            entry = next(self._player.index.unused_steps(), None)
            self._player.findings.diverge(Observed("stall", summary, "the program", entry))
