"""The player's side of a crossing: answers come from the tape, each at its place in the order."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dejarun._engine import context, pauses
from dejarun._engine.order.loops import Callback
from dejarun._engine.pauses import BESIDE
from dejarun._engine.replay.sent_data import SentCheck
from dejarun._engine.replay.tape_index import unpacked
from dejarun._engine.seam import PLAIN, Codec, Crossing, Listener, NotOnTape, StandsIn
from dejarun._errors import Divergence
from dejarun._kinds.http import cookies
from dejarun._patterns import lazy
from dejarun._redaction import http
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import GENERATED, NATIVE_TOOLS, STAND_IN, Answer, Position
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.order.taped_loop import Parked, TapedLoop
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.tape_index import Entry
    from dejarun._engine.run import Lane

T = TypeVar("T")
_CHECKSUM_HEADER = lazy(r"(?i)etag|x-goog-hash|(.*-)?(digest|md5|sha(1|256|512)|crc(32c?|64nvme))")


def _has_checksum(entry: Entry) -> bool:
    for answer, _ in entry.packed:
        if answer.op.endswith("head") and isinstance(answer.value, dict) and answer.value.get("status", 0) >= 200:
            return any(_CHECKSUM_HEADER.fullmatch(name) for name, _ in answer.value.get("headers") or ())
    return False


def _is_cancellation(answer: Answer) -> bool:
    return answer.error is not None and answer.error["type"].endswith("CancelledError")


def _outcome(run: Player, op: str, value: Data, error: dict[str, Data] | None) -> Any:
    if error is not None:  # a cancellation's message names a scope by its address
        message = "" if error["type"].endswith("CancelledError") else error["message"]
        return {"error": run.matcher.comparable(f"{error['type']}: {message}")}
    if isinstance(value, dict) and list(value) == ["unstorable"]:
        return value
    return {op: run.matcher.comparable(values.plain(value))}


class TapedCrossing(Crossing):
    """`copy` is the same crossing on the tape that the replay writes, if it writes one."""

    def __init__(
        self, run: Player, lane: Lane, entry: Entry, copy: LiveCrossing | None, stands_in: str | None = None
    ) -> None:
        self._run, self._lane, self._entry, self._copy, self._stands_in = run, lane, entry, copy, stands_in
        self.id = entry.begin.id if copy is None else copy.id
        self.origin = "tape"
        if entry.begin.kind == "http" and entry.over and _has_checksum(entry):
            with context.passthrough():
                from dejarun._kinds.http import checksums

                checksums.fit_to_body(run, entry)
        self._queues: dict[str, deque[tuple[Any, int | None]]] = defaultdict(deque)
        for item in entry.packed:
            self._queues[item[0].op].append(item)
        self._row: deque[bytes] = deque()  # pieces of the body whose events have all been taken
        self._sent = SentCheck(run, entry)
        self._push: Callable[[Answer, int | None], object] = lambda answer, event: None  # set by `listen`

    def keep_reply(self) -> Callable[[], bytes]:
        """A function that gives the body of this HTTP call's reply."""
        answers = [answer for answer, _ in self._entry.answers]
        heads = [answer.value for answer in answers if http.is_op(answer.op, "head") and answer.value]
        body = b"".join(answer.value for answer in answers if isinstance(answer.value, bytes))
        return lambda: http.decode_body(heads[-1]["headers"] if heads else [], body)

    def body(self) -> Lane | None:
        run = self._run
        reached = run.stands_in(self._entry) if self._stands_in is None else self._stands_in
        if reached is None:
            if (folder := run.recording.facts.get(NATIVE_TOOLS, {}).get(str(self._entry.begin.id))) is not None:
                run.declare(NATIVE_TOOLS, str(self.id), folder)
            return run.body_lane(self._entry, self._lane, self.id)
        run.declare(STAND_IN, str(self.id), reached)
        if reached:
            run.drift(
                "miss", "", f"{self._entry} was not run, since it reaches {reached}: its recorded result stands in"
            )
        run.index.skip_inside(self._entry)
        return None

    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        # An error is always the result, and may come in the place of an item.
        queue = self._queues.get(op) or self._queues.get("item" if op == "result" else "result")
        if not queue:  # unless it is over, it was still running when the recording ended
            if self._entry.over:
                self._run.differs("result", self._entry, ["The tool gives more than it did."])
            return self._keep(Answer(0, op, value, error, 0, None, last), None)
        answer, event = queue.popleft()
        with context.passthrough():
            then = _outcome(self._run, answer.op, answer.value, answer.error)
            now = _outcome(self._run, op, self._run.redactor.data(value), self._run.redactor.data(error))
        differs = then != now and not any("unstorable" in side for side in (then, now))
        stands_in = differs and answer.op == op and self._is_up_to_native_code()
        if stands_in:
            self._run.drift(
                "miss", "", f"native code gave {self._entry} another result, so its recorded result stands in"
            )
            value, error = answer.value, answer.error
        elif differs:
            from dejarun._engine.replay import messages

            details = ["The tool gave another result.", *messages.describe_differences(then, now)]
            self._run.differs("result", self._entry, details)
        self._wait(event)
        self._keep(Answer(0, op, value, error, 0, None, last), None)
        if last and event is not None:
            self._run.step_finished(self._entry, event)
        if stands_in:
            raise StandsIn(value, error)

    def _is_up_to_native_code(self) -> bool:
        """A store makes ids, times and orders of its own. An edit's effect must not hide behind them."""
        if self._run.is_edited():
            return False
        with context.passthrough():
            from dejarun._engine.replay.likely_causes import NativeCalls

            opened_files = str(self._entry.begin.id) in self._run.recording.facts.get(NATIVE_TOOLS, {})
            return opened_files or self._run.state(NativeCalls).has_a_store_open()

    def _keep(self, answer: Answer, at: Position) -> None:
        if self._copy is not None:
            self._copy.write(answer.op, answer.value, answer.error, answer.last, at)

    def _next(self, op: str, optional: bool) -> tuple[Answer, int | None] | None:
        """None where the recording was still waiting when it ended."""
        pauses.refuse("to take an answer from the tape")
        self._sent.settle()
        if self._row and op == Pieces.op:
            return Answer(self.id, op, self._row.popleft(), None, 0), None
        if queue := self._queues.get(op):
            if type(queue[0][0]) is Pieces:
                queue.extendleft(reversed(list(unpacked([queue.popleft()]))))
            return queue.popleft()
        if optional:
            raise NotOnTape(op)
        if self._entry.over:
            self._diverge(f"The program asks for more ({op}) than it took when it was recorded.")
        return None

    def has_answer(self, op: str) -> bool:
        return bool(self._queues.get(op) or (self._row and op == Pieces.op))

    def _take_row(self) -> bool:
        """Take the events of a row of pieces all at once, if that comes next and nothing else could go on meanwhile."""
        run, queue = self._run, self._queues["body"]
        if not queue or type(queue[0][0]) is not Pieces or self._copy is not None:
            return False
        self._sent.settle()
        pieces, event = queue[0]
        is_alone = not (run.threaded or run.order.signals or run.index.loop_events)
        if not is_alone or event is None or not run.order.go_on(event, len(pieces)):
            return False
        self._row.extend(queue.popleft()[0].values())
        return True

    def _diverge(self, *details: str) -> NoReturn:
        raise self._run.diverged(list(details), self._entry)

    def _unanswered(self) -> NoReturn:
        if self._run.finished and self._run.afterwards is not None:
            self._run.afterwards.run.refuse(str(self._entry))
        self._diverge("This was sent, and no answer was seen before the recording ended.")

    def _result(self, answer: Answer, event: int | None, codec: Codec[T], at: Position = None) -> T:
        self._keep(answer, at)
        if answer.last and event is not None:
            self._run.step_finished(self._entry, event)
        try:
            with context.passthrough():
                if answer.error is None:
                    return codec.load(self._given(answer))
                error = values.load_error(answer.error, codec.refs)
        except values.Unloadable as problem:
            self._diverge(f"The recorded answer cannot be rebuilt: {problem}")
        raise error

    def _given(self, answer: Answer) -> Data:
        value = cookies.restored(self._run, answer.op, answer.value)
        if stand_ins := self._run.recording.facts.get(GENERATED):
            with context.passthrough():
                from dejarun._tape import generated

                return generated.restored(value, stand_ins)
        return value

    def _wait(self, event: int | None) -> None:
        if event is not None and not self._run.order.go_on(event):
            self._run.order.wait(event, (context.here() or self._lane).n)

    def answer(
        self,
        op: str,
        live: Callable[[], T],
        codec: Codec[T] = PLAIN,
        *,
        last: bool | Callable[[T], bool] = False,
        optional: bool = False,
    ) -> T:
        if op == "body" and codec.load is PLAIN.load and BESIDE.get() is None and (self._row or self._take_row()):
            return self._row.popleft()  # type: ignore[return-value]
        if (found := self._next(op, optional)) is None:
            self._run.wait_for_ever()
            self._unanswered()
        self._wait(found[1])
        return self._result(*found, codec)

    async def answer_async(
        self,
        op: str,
        live: Callable[[], Awaitable[T]],
        codec: Codec[T] = PLAIN,
        *,
        last: bool | Callable[[T], bool] = False,
        optional: bool = False,
    ) -> T:
        found = self._next(op, optional)
        # A tool's body had suspended on its own account, and others must be let run in its stead.
        at_once = found is not None and found[0].position is None and self._entry.begin.kind != "tool"
        if found is not None and (at_once or found[1] is None or self._run.finished):
            self._wait(found[1])
            return self._result(*found, codec)
        import asyncio

        loop = self._run.taped_loop(asyncio.get_running_loop())
        parked = loop.park()
        if found is None or _is_cancellation(found[0]):
            await self._until_cancelled(loop, parked, found[1] if found else None)
            if parked.cancel_arguments is not None:
                if found is not None:
                    self._keep(found[0], loop.delivered_at)
                raise asyncio.CancelledError(*parked.cancel_arguments)
            if found is None:
                self._unanswered()
            self._diverge("This was cancelled in the recording, so the tape has no answer. Now nothing cancels it.")
        answer, event = found
        assert event is not None
        loop.expect(event, parked.resume)
        await parked
        # In unchanged code the live side had shielded itself from this request.
        if parked.cancel_arguments == () and self._run.is_edited():
            with suppress(Divergence):
                self._run.differs("order", self._entry, ["This is cancelled now, and was not in the recording."])
            cancelled = asyncio.CancelledError()
            self._keep(answer._replace(value=None, error=values.dump_error(cancelled), last=True), loop.delivered_at)
            raise cancelled
        return self._result(answer, event, codec, loop.delivered_at)

    @staticmethod
    async def _until_cancelled(loop: TapedLoop, parked: Parked, event: int | None) -> None:
        def on_cancel() -> None:
            loop.stuck.discard(parked)
            if event is None:
                loop.loop.call_soon(parked.resume)
            else:
                loop.expect(event, parked.resume)

        parked.on_cancel = on_cancel
        loop.stuck.add(parked)
        try:
            await parked
        finally:
            loop.stuck.discard(parked)

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        pauses.refuse("to send more to a step")
        if self._copy is not None:
            self._copy.send(op, value)
        self._sent.add(op, value)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        with context.passthrough(False):
            callback = Callback.of(self._lane, deliver, (), None)
        order = self._run.taped_loop(loop)

        def push(answer: Answer, event: int | None) -> None:
            if not self._is_delivered(answer, event):
                return
            name = answer.op.removeprefix(f"{op}.")
            self._keep(answer._replace(op=f"{op}.{name}"), order.delivered_at)
            if answer.last and event is not None:
                self._run.step_finished(self._entry, event)
            callback._replace(args=(name, self._given(answer))).run()

        self._push = lambda answer, event: order.expect(event or 0, partial(push, answer, event), self)
        for answer, event in self._entry.answers:
            if answer.op.startswith(f"{op}.") or self._run.imported:  # those have no places on a loop
                self._push(answer, event)
        return lambda event, value, last: None

    def _is_delivered(self, answer: Answer, event: int | None) -> bool:
        """Asked when the time of an answer to `listen` has come."""
        return True

    def only_live(self, action: Callable[[], object]) -> None:
        """A replay has no live side."""

    def close(self) -> None:
        """Answers that were left are passed over, should anything wait for them."""
        if self._copy is not None:
            self._copy.close()


class TapedSetUp(TapedCrossing):
    """Answers at once. A stream that start-up left open falls silent where its episode ended."""

    def body(self) -> Lane | None:
        return None if self._run.stands_in(self._entry) is not None else self._lane.child("step")

    async def answer_async(
        self,
        op: str,
        live: Callable[[], Awaitable[T]],
        codec: Codec[T] = PLAIN,
        *,
        last: bool | Callable[[T], bool] = False,
        optional: bool = False,
    ) -> T:
        found = self._next(op, optional)
        if found is None or _is_cancellation(found[0]):
            import asyncio

            return await asyncio.get_running_loop().create_future()  # type: ignore[no-any-return]
        return self._result(*found, codec)

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        """It is not compared, since the same set-up may be answered many times."""
        if self._copy is not None:
            self._copy.send(op, value)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        with context.passthrough(False):
            callback = Callback.of(self._lane, deliver, (), None)

        def push(answer: Answer) -> None:
            self._keep(answer, None)
            callback._replace(args=(answer.op.removeprefix(f"{op}."), answer.value)).run()

        with context.passthrough():
            for answer, _ in self._entry.answers:
                if answer.op.startswith(f"{op}."):
                    loop.call_soon(push, answer)
        return lambda event, value, last: None
