"""The one seam between boundaries and the engine.

A boundary asks `here()` for the current lane. With none, it calls the real thing. Otherwise it describes the call,
and hands over a way to make it live; the engine alone decides between tape, live and refusal:

    lane = here()
    if lane is None:
        return search(query)
    return lane.cross(Call("call", "search", {"query": query}), lambda: search(query))

While `live` runs, `here()` is None in its thread or task, and in all that they start.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from dejarun._engine import callers, context
from dejarun._errors import DejarunError
from dejarun._kinds.kind import Call as Call
from dejarun._kinds.kind import Kind
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.run import Run

S = TypeVar("S")
T = TypeVar("T")
Awaited = Callable[[], Awaitable[T]]  # the live side of an async call
Last = bool | Callable[[T], bool]  # whether an answer ends its step, or a test of the result that says so
# Why a replay diverged or drifted. docs/reference.md says what each word means.
Reason = Literal["miss", "unused", "order", "result", "ending", "stdout", "incomplete", "budget", "stall", "refused"]


class NotOnTape(Exception):
    """An optional call, or an optional answer, is not on the tape. The boundary chooses a harmless way on."""


class GoLive(Exception):
    """A fork allows a file call that the tape lacks. The boundary starts it again, on the real files."""


class StandsIn(Exception):
    """A tool's body has run, and the program is to get the recorded outcome in place of what it gave."""

    def __init__(self, value: Data, error: dict[str, Data] | None) -> None:
        self.value, self.error = value, error


class Codec(NamedTuple, Generic[T]):
    """How a result becomes `Data` and back.

    Attributes:
        dump: Runs only for a live result, which the program receives untouched. If it fails, the tape is lost
            and the program is not.
        load: Runs only for a result from the tape.
        refs: Live objects that an exception may hold (a request, a connection), by names that are stable from
            run to run. They are stored by name, and a replayed exception holds the objects of the replay.
    """

    dump: Callable[[T], Data]
    load: Callable[[Data], T]
    refs: dict[str, object] | None = None


def _same(value: Any) -> Any:
    return value


PLAIN: Codec[Any] = Codec(_same, _same)  # for a result that is `Data` already
TYPED: Codec[Any] = Codec(values.dump, values.load)  # for Python objects


class Crossing(ABC):
    """One call in progress. It may be used from any thread or task, and may have many answers.

    Answers are queued by `op`, a word of the boundary's choosing. Each is a place in the run's one order.
    Any exception from `live`, cancellation and Ctrl-C included, is an answer, and ends the crossing if `last`
    is anything but False.
    """

    id: int
    origin: Literal["live", "tape", "edited"]  # where its answers come from: the world, the tape, or a flag
    # For a live HTTP call of a fork: the request to send in place of the program's, if it was rewritten.
    outgoing: dict[str, Data] | None = None

    @abstractmethod
    def body(self) -> Lane | None:
        """For a crossing whose work is the program's own code: the lane to run that in, and then `observe` it.

        None if the code must not run. Its outcome is then to be had from `answer`.
        """

    @abstractmethod
    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        """Note what the body gave. It is a place in the order, and a replay diverges if it differs.

        Raises `StandsIn` instead if the difference is native code's doing.
        """

    @abstractmethod
    def answer(
        self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        """The next answer for `op`.

        Args:
            last: Whether this answer ends the step, or a test of the result that says so. Answers may still
                follow it.
            optional: Raise `NotOnTape` instead of diverging when the tape has no more answers for `op`.
        """

    @abstractmethod
    async def answer_async(
        self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        """As `answer`, for an awaitable. A replay suspends, resumes and is cancelled where the recording was."""

    @abstractmethod
    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        """Note more input to the call, such as a write to a child's stdin, and run `live` to deliver it.

        A replay compares it with the tape, and diverges if it differs. `bytes` are compared as one stream,
        however they are cut. It is no place in the order, and an exception from `live` is not recorded.
        """

    @abstractmethod
    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        """For answers that the world pushes at an event loop, such as a protocol's `data_received`.

        The live side calls the result, on the loop's thread, as `push(event, value, last)`. Either way the program
        gets `deliver(event, value)` on the loop, at its place in the order. On the tape each is an answer
        whose op is `"{op}.{event}"`.
        """

    def gather(
        self, op: str, live: Callable[[S], T | None], join: Callable[[list[T]], Data]
    ) -> Callable[[S], T | None] | None:
        """A cheaper way than `answer` to take very many small items, such as rows. None if there is no such way.

        The function that it gives calls `live`, and the items that come in a row become one answer for `op`,
        `join(items)`. It tapes neither None nor an exception: give those to `answer`.
        """
        return None

    def has_answer(self, op: str) -> bool:
        """Whether the tape holds another answer for `op`. A live crossing has none until it is asked."""
        return False

    def allow_a_poll(self, op: str, value: Data) -> None:  # noqa: B027
        """Let a fork be told `value` for `op` if its tape has no more such answers. A poll more is no difference."""

    def end_input(self) -> None:  # noqa: B027
        """The program has closed its end of a child's input."""

    def only_live(self, action: Callable[[], object]) -> None:  # noqa: B027
        """Do something to the live side, if there is one, and record nothing: closing a socket, say."""

    @abstractmethod
    def close(self) -> None:
        """The program has let go. If no answer was `last`, the step is partial. Safe to repeat, and in `__del__`."""


Listener = Callable[[str, Data, bool], None]
BODY = "step "  # how the label of a tool call's lane begins. The id of the call follows.
# Each may take a call off the tape, by giving a crossing of its own for it.
diversions: list[Callable[[Lane, Call], Crossing | None]] = []


class Scope:
    """A tool call, as the lanes that work for it see it."""

    def __init__(self, id: int, name: str, live: bool) -> None:
        self.id, self.name, self.live = id, name, live
        self.over = False  # a task that it started may live on
        self.asked_a_model = False


class Lane:
    """A logical thread of work: a thread, a task, a pool job. `context.here()` gives the current one."""

    __slots__ = ("_children", "_hashes", "label", "n", "numbers", "run", "scope")

    def __init__(self, run: Run, n: int, label: str, scope: Scope | None = None) -> None:
        self.run = run
        self.scope = scope
        self.n = n
        self.label = label
        # By source and caller: the reads that a recorder has yet to write, or that a player has at hand.
        self.numbers: dict[str, dict[str, Any]] = defaultdict(dict)
        self._children: dict[str, itertools.count[int]] = {}
        self._hashes = itertools.count()

    def new_hash(self) -> int:
        """A hash for a new object, the same in every replay, so that sets of such objects keep their order."""
        return hash((self.n, next(self._hashes)))

    def child(self, label: str) -> Lane:
        """A new lane, known by its parent, its label and how many such came before it."""
        if context.collecting():
            label = "finalizer"
        ordinal = next(self._children.setdefault(label, itertools.count()))
        return Lane(self.run, self.run.number_lane(self, label, ordinal), label, self.scope)

    @property
    def inside(self) -> int | None:
        """The id of the tool step that this lane is working for."""
        return None if self.scope is None or self.scope.over else self.scope.id

    def begin(self, call: Call) -> Crossing:
        """Start a crossing. When this returns, the intent is on disk."""
        if call.adapter is not None and type(call.adapter).__module__.partition(".")[0] != "dejarun":
            call = self._checked(call.adapter, call)
        for divert in diversions:
            if (crossing := divert(self, call)) is not None:
                return crossing
        if self.run.threaded and call.numbered and context.current_task() is None:
            callers.on_return_to_user(self._returned)
        for notice in self.run.before_calls:
            notice(self, call)
        crossing = self.run.begin(self, call)
        for notice_begun in self.run.after_beginning:
            notice_begun(self, call, crossing)
        return crossing

    def _checked(self, kind: Kind, call: Call) -> Call:
        """The call of an adapter from outside, as a tape holds it. A fault in that adapter costs the tape."""
        try:
            with context.passthrough():
                return kind.marked(call)
        except Exception as error:
            fault = f"the adapter's kind {type(kind).__qualname__} failed on {call.name!r}, with {error!r}"
            self.run.abandon_tape(DejarunError(f"{fault}. Mend the adapter: see docs/adapters.md"))
            return Call(call.kind, call.name, {})

    def _returned(self) -> None:
        """Take a place in the order as an SDK returns.

        Threads may overtake each other while an SDK parses a reply, and then append it to a list with no lock.
        """
        if context.here() is self and not context.collecting():
            self.run.turn(self, "return", lambda: None, lambda _: None)

    def cross(self, call: Call, live: Callable[[], T], codec: Codec[T] = TYPED) -> T:
        """A crossing with one answer."""
        return self.begin(call).answer("result", live, codec, last=True)

    async def cross_async(self, call: Call, live: Callable[[], Awaitable[T]], codec: Codec[T] = TYPED) -> T:
        return await self.begin(call).answer_async("result", live, codec, last=True)

    def value(self, source: str, live: Callable[[], T], codec: Codec[T] = PLAIN, *, clock: bool = False) -> T:
        """A harmless read that changes from run to run, keyed by lane, `source` and the code that asks.

        It is no step, and no place in the order. Where the tape has none, a clock (a number) runs on from its
        last value, and any other source is read live.
        """
        if context.thread.collecting:
            return live()
        return self.run.value(self, source, live, codec, clock)
