"""One request on a connection and its replies, and how the chores among them are found on a tape."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun._boundaries.network import replaying
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._engine.seam import PLAIN, Call, Codec, Crossing, Lane, Listener, NotOnTape
from dejarun._tape.records import SET_UP
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._providers.protocols.base import Request

T = TypeVar("T")
Greetings = dict[str, tuple[Call, list[tuple[str, Data]]]]  # by content: each call, and its answers
_MOST_GREETINGS, _MOST_ADDRESSES, _MOST_ANSWERS = 64, 256, 64
# A driver may greet a server on connections that no request uses, as MongoDB's monitors do.
_greetings_at: dict[str, Greetings] = {}


class Untaped(Crossing):
    """On no tape: for what is sent outside any run, or in `passthrough`. Unless `is_live`, nothing answers."""

    id = -1

    def __init__(self, is_live: bool = True) -> None:
        self.origin = "live" if is_live else "tape"

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        if self.origin != "live":
            raise NotOnTape(op)
        return context.call_through(live)

    async def answer_async(
        self, op: str, live: Callable[[], Awaitable[T]], codec: Codec[T] = PLAIN, **options: Any
    ) -> T:
        if self.origin != "live":
            raise NotOnTape(op)
        with context.passthrough():
            return await live()

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        return lambda event, value, last: deliver(event, value)

    def only_live(self, action: Callable[[], object]) -> None:
        if self.origin == "live":
            context.call_through(action)

    def body(self) -> None:
        """No code of the program's runs inside it."""

    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        """It has no body to observe."""

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        if live is not None:
            self.only_live(live)

    def close(self) -> None:
        """It holds nothing."""


class Exchange:
    """A request that has begun. `run` is None where it is on no tape."""

    def __init__(self, crossing: Crossing, request: Request, run: Run | None) -> None:
        self.crossing, self.request, self.run = crossing, request, run
        self.is_live = crossing.origin == "live"
        self.is_step = run is not None and request.role in ("step", "opening")
        self.holds_replies = request.asks_model is not None  # until the model has done, whatever else is sent
        self.was_answered = False
        self.push: Listener | None = None
        self.kept: list[tuple[str, Data]] | None = None  # the answers of a live greeting

    def keep(self, op: str, value: Data) -> None:
        if self.kept is not None and len(self.kept) < _MOST_ANSWERS:
            self.kept.append((op, value))


def begin_chore(lane: Lane, call: Call, is_needed: bool) -> Crossing:
    """One that the tape lacks diverges if it `is_needed`, and otherwise gets no answer."""
    # Set-up may have ended amid a chore, so its own entry is not always the whole one.
    if lane.n == SET_UP and (found := replaying.again(lane, call)) is not None:
        return found
    if lane.run.is_request:  # a request of a service
        replaying.set_aside_cut_off(lane, call)
    with suppress(NotOnTape):
        return lane.begin(call._replace(optional=True))
    return replaying.again(lane, call) or (lane.begin(call) if is_needed else Untaped(is_live=False))


def _on_tape(run: Run) -> set[str]:
    return set()


def note_greeting(greetings: Greetings, call: Call, run: Run | None) -> list[tuple[str, Data]]:
    """Add a live greeting to those of its connection. Returns the list for its answers."""
    key, answers = repr(call.request), []  # type: ignore[var-annotated]
    if len(greetings) < _MOST_GREETINGS:
        greetings.setdefault(key, (call, answers))
    if run is not None:
        run.state(_on_tape).add(key)
    return answers


def share_greetings(address: str, greetings: Greetings) -> None:
    if address not in _greetings_at and len(_greetings_at) >= _MOST_ADDRESSES:
        _greetings_at.pop(next(iter(_greetings_at)), None)
    if len(shared := _greetings_at.setdefault(address, {})) < _MOST_GREETINGS:
        shared.update({key: greeting for key, greeting in greetings.items() if greeting[1]})


def adopt(run: Run, address: str, greetings: Greetings) -> None:
    """Put on a recording how a connection that it borrows was opened. Its replay has to open one."""
    known = run.state(_on_tape)
    for key, (call, answers) in (_greetings_at.get(address, {}) | greetings).items():
        if key not in known:
            known.add(key)
            replaying.keep(run, call, list(answers))
