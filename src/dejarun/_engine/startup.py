"""Set-up: what only a cold process does, such as importing, starting up and connecting.

Each *episode* of it is a short run of its own, so that the tasks and threads that it leaves behind belong to no run.
Its crossings and values go to lane -1 of another run's tape, unnumbered and unordered, and a replay may use them at
any time, or never. In a service that run is the process's, and every request's tape gets a copy of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, TypeVar

from dejarun._engine import context
from dejarun._engine.order.loops import Callback, LoopOrder
from dejarun._engine.run import Run, forwarded
from dejarun._engine.seam import Call, Codec, Crossing, Lane, NotOnTape, Reason
from dejarun._errors import USE_A_BOUNDARY
from dejarun._tape.records import SET_UP

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Handle, TimerHandle

T = TypeVar("T")
of_service: Run | None = None  # takes the set-up that happens outside any run


@contextmanager
def setting_up(once: str | None = None) -> Iterator[None]:
    """Within this block, all is set-up. It may span awaits, and may be used on the live side of a boundary.

    Args:
        once: Only the first block with this key is recorded. Later ones run live, and a replay answers all alike.
    """
    lane = context.enclosing_lane()
    keeper = of_service if lane is None or lane.run.finished else lane.run.set_up()
    if keeper is None or keeper.finished or context.forked(keeper):
        yield
    elif once in keeper.set_up_done and not keeper.replaying:
        previous = context.enter(None)
        try:
            with context.passthrough():
                yield
        finally:
            context.enter(previous)
    else:
        with Episode(keeper).entered():
            yield
        if once is not None:
            keeper.set_up_done.add(once)


class Episode(Run):
    begin = begin_set_up = forwarded("_keeper.begin_set_up")
    value = forwarded("_keeper.value")
    fact = forwarded("_keeper.fact")
    facts = forwarded("_keeper.facts")
    declare = forwarded("_keeper.declare")
    source = forwarded("_keeper.source")
    edited = forwarded("_keeper.edited")
    is_edited = forwarded("_keeper.is_edited")
    uncaptured = forwarded("_keeper.uncaptured")
    drift = forwarded("_keeper.drift")
    refuse = forwarded("_keeper.refuse")
    abandon_tape = forwarded("_keeper.abandon_tape")

    def __init__(self, keeper: Run) -> None:
        super().__init__(keeper.paths, keeper.settings, keeper.redactor)
        self._keeper = keeper
        self.root.n, self.id, self.rules = SET_UP, keeper.id, keeper.rules
        self.started, self.shadow, self.goes_live = keeper.started, keeper.shadow, keeper.goes_live
        self.replaying, self.before_calls = keeper.replaying, keeper.before_calls

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._keeper.episodes.add(self)
        if self.replaying and self._keeper.is_request:
            self.afterwards = self._keeper.state(Background).root
        previous = context.enter(self.root)
        try:
            with context.passthrough(False):
                yield
        finally:
            self.finish()
            context.enter(previous)

    def finish(self) -> None:
        super().finish()
        self._keeper.episodes.discard(self)

    def set_up(self) -> Run:
        return self._keeper

    def state(self, factory: Callable[[Run], T]) -> T:
        """All episodes share theirs, apart from the keeper's: a request's is new when it is recorded."""
        return Run.state(self._keeper.state(Episode), factory)

    def number_lane(self, parent: Lane, label: str, ordinal: int) -> int:
        return SET_UP

    def turn(self, lane: Lane, key: str, live: Callable[[], T], forced: Callable[[T], T]) -> T:
        return live()

    def new_loop_order(self, lane: Lane, loop: AbstractEventLoop) -> LoopOrder:
        return _Unordered(lane, loop)

    def output(self, data: bytes) -> None:
        """What set-up prints is not compared."""


class Background(Episode):
    """What start-up left running, in the replay of a request. It may serve that request, and reach nothing itself."""

    def state(self, factory: Callable[[Run], T]) -> T:
        return Run.state(self, factory)

    def begin(self, lane: Lane, call: Call) -> Crossing:
        if call.optional:
            raise NotOnTape(call.name)
        self.refuse(call.name)

    def value(self, lane: Lane, source: str, live: Callable[[], T], codec: Codec[T], clock: bool) -> T:
        with context.passthrough():
            return live()

    def uncaptured(self, what: str, cure: str = USE_A_BOUNDARY) -> None:
        self.refuse(what)

    def drift(self, reason: Reason, subject: str, summary: str, *, untried: bool = False) -> None:
        pass

    def refuse(self, message: str) -> NoReturn:
        raise PermissionError(f"dejarun refused {message}: background work is no part of a request's replay")


class _Unordered(LoopOrder):
    def timer(self, callback: Callback, delay: float, start: Callable[..., TimerHandle]) -> TimerHandle:
        return start(callback.run, context=self._direct)

    def post(self, callback: Callback) -> Handle:
        return self.loop.call_soon_threadsafe(callback.run, context=self._direct)
