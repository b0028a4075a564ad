"""The player's side of a crossing: answers come from the tape, each at its place in the order."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from dejarun._engine import context, pauses
from dejarun._engine.order.loops import Callback
from dejarun._engine.replay.findings import Observed
from dejarun._engine.replay.matching import Entry, unpacked
from dejarun._engine.replay.sent_data import SentCheck
from dejarun._engine.seam import PLAIN, Awaited, Codec, Crossing, Lane, Last, Listener, NotOnTape, Reason, StandsIn
from dejarun._errors import Divergence
from dejarun._kinds import KINDS
from dejarun._kinds.comparing import differences, gained_fields, unfolded
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import GENERATED, NATIVE_TOOLS, STAND_IN, Answer, Position
from dejarun._values import Data, values

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.order.taped_loop import Parked, TapedLoop
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.player import Player

T = TypeVar("T")
BY_CHOICE = ""  # why a tool's body is skipped, if the cause is a fork's change


def _is_cancellation(answer: Answer) -> bool:
    return answer.error is not None and answer.error["type"].endswith("CancelledError")


def _outcome(run: Player, op: str, value: Data, error: dict[str, Data] | None) -> Any:
    if error is not None:  # a cancellation's message names a scope by its address
        message = "" if error["type"].endswith("CancelledError") else error["message"]
        return {"error": run.comparer.comparable(f"{error['type']}: {message}")}
    if isinstance(value, dict) and list(value) == ["unstorable"]:
        return value
    return {op: run.comparer.comparable(values.plain(value))}


class TapedCrossing(Crossing):
    """`copy` is the same crossing on the tape that the replay writes, if it writes one."""

    def __init__(self, run: Player, lane: Lane, entry: Entry, copy: LiveCrossing | None, is_set: bool = False) -> None:
        self._run, self._lane, self.entry, self._copy = run, lane, entry, copy
        self.id = entry.begin.id if copy is None else copy.id
        self.origin = "edited" if is_set else "tape"
        self._kind = KINDS[entry.begin.kind]
        if copy is not None and not is_set:
            run.note_copy(entry, copy.id)
        if entry.over:
            with context.passthrough():
                answers = self._kind.refitted([answer for answer, _ in entry.packed], run.recording)
            entry.packed = [(answer, event) for answer, (_, event) in zip(answers, entry.packed, strict=True)]
        self._answers: dict[str, deque[tuple[Any, int | None]]] = defaultdict(deque)  # by op
        for item in entry.packed:
            self._answers[item[0].op].append(item)
        self._sent = SentCheck(run, entry)
        self._push: Callable[[Answer, int | None], object] = lambda answer, event: None  # set by `listen`

    def body(self) -> Lane | None:
        run = self._run
        reached = BY_CHOICE if self.origin == "edited" else run.policy.why_body_is_skipped(self.entry)
        if reached is None:
            if (folder := run.recording.facts.get(NATIVE_TOOLS, {}).get(str(self.entry.begin.id))) is not None:
                run.declare(NATIVE_TOOLS, str(self.id), folder)
            return run.lanes.for_body(self.entry, self._lane, self.id)
        run.declare(STAND_IN, str(self.id), reached)
        if reached:
            summary = f"{self.entry} was not run, since it reaches {reached}: its recorded result stands in"
            run.drift("result", str(self.entry), summary)
        run.index.skip_inside(self.entry)
        return None

    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        # An error is always the result, and may come in the place of an item.
        queue = self._answers.get(op) or self._answers.get("item" if op == "result" else "result")
        if not queue:  # unless it is over, it was still running when the recording ended
            if self.entry.over:
                self._run.findings.differs("result", self.entry, "The tool gives more than it did.")
            return self._keep(Answer(0, op, value, error, 0, None, last), None)
        answer, event = self._pop(queue)
        with context.passthrough():
            then = _outcome(self._run, answer.op, answer.value, answer.error)
            now = _outcome(self._run, op, self._run.redactor.data(value), self._run.redactor.data(error))
        differs = then != now and not any("unstorable" in side for side in (then, now))
        stands_in = differs and answer.op == op and self._is_up_to_native_code()
        if stands_in:
            summary = f"native code gave {self.entry} another result, so its recorded result stands in"
            self._run.drift("result", str(self.entry), summary)
            value, error = answer.value, answer.error
        elif differs:
            self._report_other_result(then, now)
        self._wait(event)
        self._keep(Answer(0, op, value, error, 0, None, last), None)
        if last and event is not None:
            self._run.findings.step_finished(self.entry, event)
        if stands_in:
            raise StandsIn(value, error)

    def _report_other_result(self, then: Any, now: Any) -> None:
        found = [*differences(unfolded(then), unfolded(now))]
        if fields := gained_fields(found):
            summary = f"The tool's result has gained a field, and is otherwise the same: {', '.join(fields)}."
            self._run.findings.differs("gained", self.entry, summary, found)
        else:
            self._run.findings.differs("result", self.entry, "The tool gave another result.", [*differences(then, now)])

    def _is_up_to_native_code(self) -> bool:
        """Whether a native store may have made the ids, times or order that differ. In edited code it never counts."""
        if self._run.is_edited():
            return False
        with context.passthrough():
            from dejarun._engine.replay.likely_causes import NativeCalls

            opened_files = str(self.entry.begin.id) in self._run.recording.facts.get(NATIVE_TOOLS, {})
            return opened_files or self._run.state(NativeCalls).has_a_store_open()

    def _keep(self, answer: Answer, at: Position) -> None:
        if self._copy is not None:
            self._copy.write(answer.op, answer.value, answer.error, answer.last, at)

    def _next(self, op: str, optional: bool) -> tuple[Answer, int | None] | None:
        """The next answer and its event, or None where the recording was still waiting when it ended."""
        pauses.refuse("to take an answer from the tape")
        self._sent.settle()
        if answers := self._answers.get(op):
            return self._pop(answers)
        if optional:
            raise NotOnTape(op)
        if self.entry.over:
            self._diverge("miss", f"The program asks for more ({op}) than it took when it was recorded.")
        return None

    def accept_any_input(self) -> None:
        """Do not compare what the program sends with the tape."""
        self._sent.waive()

    def allow_a_poll(self, op: str, value: Data) -> None:
        if self._run.is_fork and not self._answers[op]:
            self._answers[op].append((Answer(self.entry.begin.id, op, value, None, 0, None, False), None))

    def has_answer(self, op: str) -> bool:
        return bool(self._answers.get(op))

    def _pop(self, queue: deque[tuple[Any, int | None]]) -> tuple[Answer, int | None]:
        """The next answer and its event. A row of a stream's pieces stays packed until its turn comes.

        A row's events are taken at once, if they come next and nothing else could go on between them.
        """
        if type(queue[0][0]) is Pieces:
            run, (row, event) = self._run, queue.popleft()
            is_alone = not (run.threaded or run.order.signals or run.index.loop_events)
            is_taken = is_alone and event is not None and run.order.go_on(event, len(row))
            queue.extendleft(reversed(list(unpacked([(row, None if is_taken else event)]))))
        return queue.popleft()

    def _diverge(self, reason: Reason, summary: str) -> NoReturn:
        raise self._run.findings.diverge(Observed(reason, summary, entry=self.entry))

    def _unanswered(self) -> NoReturn:
        if self._run.finished and self._run.afterwards is not None:
            self._run.afterwards.run.refuse(str(self.entry))
        self._diverge("incomplete", "This was sent, and no answer was seen before the recording ended.")

    def _result(self, answer: Answer, event: int | None, codec: Codec[T], at: Position = None) -> T:
        self._keep(answer, at)
        if answer.last and event is not None:
            self._run.findings.step_finished(self.entry, event)
        try:
            with context.passthrough():
                if answer.error is None:
                    return codec.load(self._given(answer))
                error = values.load_error(answer.error, codec.refs)
        except values.Unloadable as problem:
            self._diverge("refused", f"The recorded answer cannot be rebuilt: {problem}")
        raise error

    def _given(self, answer: Answer) -> Data:
        value = self._kind.restored_answer(self._run, answer.op, answer.value)
        if stand_ins := self._run.recording.facts.get(GENERATED):
            with context.passthrough():
                from dejarun._tape import generated

                return generated.restored(value, stand_ins)
        return value

    def _wait(self, event: int | None) -> None:
        if event is not None and not self._run.order.go_on(event):
            self._run.order.wait(event, (context.here() or self._lane).n)

    def answer(
        self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        if (found := self._next(op, optional)) is None:
            self._run.stalls.wait_for_ever()
            self._unanswered()
        self._wait(found[1])
        return self._result(*found, codec)

    async def answer_async(
        self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
    ) -> T:
        found = self._next(op, optional)
        # A tool's body had suspended on its own account, and others must be let run in its stead.
        at_once = found is not None and found[0].position is None and not self._kind.has_body
        if found is not None and (at_once or found[1] is None or self._run.finished):
            self._wait(found[1])
            return self._result(*found, codec)
        import asyncio

        loop = cast("TapedLoop", self._run.loop_order(asyncio.get_running_loop()))
        parked = loop.park()
        if found is None or _is_cancellation(found[0]):
            await self._until_cancelled(loop, parked, found[1] if found else None)
            if parked.cancel_arguments is not None:
                if found is not None:
                    self._keep(found[0], loop.delivered_at)
                raise asyncio.CancelledError(*parked.cancel_arguments)
            if found is None:
                self._unanswered()
            self._diverge(
                "order", "This was cancelled in the recording, so the tape has no answer. Now nothing cancels it."
            )
        answer, event = found
        assert event is not None
        loop.expect(event, parked.resume)
        await parked
        # In unchanged code the live side had shielded itself from this request.
        if parked.cancel_arguments == () and self._run.is_edited():
            with suppress(Divergence):
                self._run.findings.differs("order", self.entry, "This is cancelled now, and was not in the recording.")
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
        order = cast("TapedLoop", self._run.loop_order(loop))

        def push(answer: Answer, event: int | None) -> None:
            if not self._is_delivered(answer, event):
                return
            name = answer.op.removeprefix(f"{op}.")
            self._keep(answer._replace(op=f"{op}.{name}"), order.delivered_at)
            if answer.last and event is not None:
                self._run.findings.step_finished(self.entry, event)
            callback._replace(args=(name, self._given(answer))).run()

        self._push = lambda answer, event: order.expect(event or 0, partial(push, answer, event), self)
        for answer, event in self.entry.answers:
            if answer.op.startswith(f"{op}.") or self._run.imported:  # those have no places on a loop
                self._push(answer, event)
        return lambda event, value, last: None

    def _is_delivered(self, answer: Answer, event: int | None) -> bool:
        """Asked when the time of an answer to `listen` has come."""
        return True

    def close(self) -> None:
        """Answers that were left are passed over, should anything wait for them."""
        if self._copy is not None:
            self._copy.close()


class TapedSetUp(TapedCrossing):
    """Answers at once. A stream that start-up left open falls silent where its episode ended."""

    def body(self) -> Lane | None:
        return None if self._run.policy.why_body_is_skipped(self.entry) is not None else self._lane.child("step")

    async def answer_async(
        self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, *, last: Last[T] = False, optional: bool = False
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
            for answer, _ in self.entry.answers:
                if answer.op.startswith(f"{op}."):
                    loop.call_soon(push, answer)
        return lambda event, value, last: None
