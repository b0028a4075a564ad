"""The threads and tasks that a replayed block leaves running. They go on, and may not reach the world."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from dejarun._engine import context
from dejarun._engine.startup import Background
from dejarun._seal.bystanders import Refused

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player


class _Leftovers(Background):
    def refuse(self, message: str) -> NoReturn:
        raise Refused(f"dejarun refused {message}: a replay started this thread or task, and has ended")


def fence_at_finish(player: Player, are_shared: bool = False) -> None:
    """When the block ends, let go of what waits for the tape, and refuse whatever that goes on to do.

    Args:
        are_shared: They are there to serve later blocks, and are sealed as any older thread is.
    """

    def fence() -> None:
        context.enter(None)  # the block's own thread is no leftover
        player.afterwards = None if are_shared else _Leftovers(player).root
        player.order.ends_with_the_run = True
        for order in list(player.stalls.loops):  # a loop may serve others later, and its tasks have lanes of their own
            with suppress(RuntimeError):  # it is closed
                order.loop.call_soon_threadsafe(leave)

    def leave() -> None:
        if context.thread.lane is not None and context.thread.lane.run is player:
            context.thread.lane = None

    player.at_finish(fence)


def was_refused(error: BaseException | None) -> bool:
    """Whether a refusal led to this error. A client may have raised one of its own in its place."""
    while error is not None and not isinstance(error, Refused):
        error = error.__context__
    return error is not None
