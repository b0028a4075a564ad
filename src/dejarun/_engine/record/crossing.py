"""The recorder's side of a crossing and of an event loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from time import time_ns
from typing import TYPE_CHECKING, TypeVar

from dejarun._engine import context
from dejarun._engine.order.loops import Callback, LoopOrder
from dejarun._engine.seam import BODY, PLAIN, Awaited, Codec, Crossing, Lane, Last, Listener
from dejarun._kinds import KINDS
from dejarun._kinds.kind import ADAPTER
from dejarun._tape.pieces import Gathered, Pieces
from dejarun._tape.records import Answer, Begin, Position, Sent, Turn
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Handle, TimerHandle

    from dejarun._engine.record.recorder import Recorder

S = TypeVar("S")
T = TypeVar("T")
_MOST_GATHERED = 2048


class LiveLoop(LoopOrder):
    def __init__(self, run: Recorder, lane: Lane, loop: AbstractEventLoop) -> None:
        super().__init__(lane, loop)
        self._run = run

    def _event(self, lane: Lane, key: str, value: Data, callback: Callback) -> None:
        self._run.write(Turn(lane.n, key, value, self.position()))
        callback.run()

    def timer(self, callback: Callback, delay: float, start: Callable[..., TimerHandle]) -> TimerHandle:
        key, ordinal = self._name_timer(callback.lane)
        self._run.keep_value(callback.lane.n, key, None)  # tells a timer that never fired from a new one
        return start(self._event, callback.lane, key, ordinal, callback, context=self._direct)

    def post(self, callback: Callback) -> Handle:
        lane = callback.lane.child("post")
        self._run.write(Turn(callback.lane.n, "posting"))
        callback = callback._replace(lane=lane)
        return self.loop.call_soon_threadsafe(self._event, lane, "post", None, callback, context=self._direct)


class LiveCrossing(Crossing):
    origin = "live"

    def __init__(self, run: Recorder, lane: Lane, begun: Begin) -> None:
        self._run, self._lane, self.begun = run, lane, begun
        self.id, self._numbered, self._kind = begun.id, begun.numbered, KINDS[begun.kind]
        self._around = run.around_adapters if ADAPTER in begun.request else nullcontext
        self._over = False
        self._first_piece = 0

    def body(self) -> Lane | None:
        return self._lane.child(f"{BODY}{self.id}")

    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        self.write(op, value, error, last, None)

    def answer(
        self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        try:
            with self._around():
                result = context.call_through(live)
        except BaseException as error:
            self._failed(op, error, codec, last is not False, None)
            raise
        self._answered(op, result, codec, last, None)
        return result

    async def answer_async(
        self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        side = context.PassingThrough(live)
        try:
            with self._around():
                result = await side
        except GeneratorExit:
            raise
        except BaseException as error:
            self._failed(op, error, codec, last is not False, self._position(side.suspended_on))
            raise
        self._answered(op, result, codec, last, self._position(side.suspended_on))
        return result

    def _position(self, loop: AbstractEventLoop | None) -> Position:
        if loop is None or self._run.finished:
            return None
        return self._run.owner.loop_order(loop).position()

    def _answered(self, op: str, result: T, codec: Codec[T], last: Last[T], at: Position) -> None:
        token = context.PASSTHROUGH.set(True)
        try:
            value = codec.dump(result)
            is_last = last if isinstance(last, bool) else last(result)
        except Exception as error:
            return self._run.abandon_tape(error)
        finally:
            context.PASSTHROUGH.reset(token)
        self.write(op, value, None, is_last, at)

    def _failed(self, op: str, error: BaseException, codec: Codec[T], last: bool, at: Position) -> None:
        with context.passthrough():
            self.write(op, None, values.dump_error(error, codec.refs), last, at)

    def write(self, op: str, value: Data, error: dict[str, Data] | None, last: bool, at: Position) -> None:
        run, is_piece, now = self._run, type(value) is bytes and not last, time_ns() // 1000
        if is_piece and op == Pieces.op:
            self._first_piece = self._first_piece or now
            now -= (now - self._first_piece) % 1000  # microseconds would be a tenth of a streamed run's tape
            return run.write_piece(tuple.__new__(Answer, (self.id, op, value, error, now, at, last)))
        self._over |= last
        self._kind.note_answer(run, op, value)
        # The head and the pieces of a stream share writes; the step's end puts them all on disk.
        can_wait = is_piece or (op == self._kind.opening_op and not last and error is None)
        run.write(Answer(self.id, op, value, error, now, at, last), self._numbered and not can_wait)

    def gather(
        self, op: str, live: Callable[[S], T | None], join: Callable[[list[T]], Data]
    ) -> Callable[[S], T | None] | None:
        gathered = Gathered(self.id, op, join, self._run.now)
        items, write, passing = gathered.items, self._run.write_gathered, context.PASSTHROUGH

        def take(source: S) -> T | None:
            token = passing.set(True)
            try:
                item = live(source)
            finally:
                passing.reset(token)
            if item is not None:
                items.append(item)
                if not 1 < (count := len(items)) < _MOST_GATHERED:
                    write(gathered, count > 1)
            return item

        return take

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        self._run.write(Sent(self.id, op, value, self._run.now()), flush=self._numbered and live is not None)
        if live is not None:
            self.only_live(live)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        with context.passthrough(False):
            callback = Callback.of(self._lane, deliver, (), None)

        def push(event: str, value: Data, last: bool) -> None:
            self.write(f"{op}.{event}", value, None, last, self._position(loop))
            callback._replace(args=(event, value), variables=callback.variables.copy()).run()

        return push

    def only_live(self, action: Callable[[], object]) -> None:
        with context.passthrough():
            action()

    def close(self) -> None:
        if not self._over:
            self.write("closed", None, None, True, None)


class LiveSetUp(LiveCrossing):
    """It has no place on a loop, and ends with its episode: a stream that start-up left open is not followed."""

    def _position(self, loop: AbstractEventLoop | None) -> Position:
        return None

    def body(self) -> Lane | None:
        return self._lane.child("step")

    def gather(self, op: str, live: Callable[[S], T | None], join: Callable[[list[T]], Data]) -> None:
        return None

    def write(self, op: str, value: Data, error: dict[str, Data] | None, last: bool, at: Position) -> None:
        if not self._lane.run.finished:
            super().write(op, value, error, last, at)

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        if not self._lane.run.finished:
            super().send(op, value, live)
        elif live is not None:
            self.only_live(live)
