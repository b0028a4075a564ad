"""The player's side of a crossing: answers come from the tape, each at its place in the order."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dejarun._engine import context, cookies
from dejarun._engine.loops import Callback
from dejarun._engine.seam import PLAIN, Codec, Crossing, Listener, NotOnTape
from dejarun._engine.sending import SentCheck
from dejarun._tape import values
from dejarun._tape.records import STAND_IN, Answer, Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.player import Player
    from dejarun._engine.run import Lane
    from dejarun._engine.script import Entry
    from dejarun._engine.taped_loop import Parked, TapedLoop

T = TypeVar("T")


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
    def __init__(self, run: Player, lane: Lane, entry: Entry) -> None:
        self._run, self._lane, self._entry = run, lane, entry
        self.id = entry.begin.id
        self._queues: dict[str, deque[tuple[Answer, int | None]]] = {}
        for item in entry.answers:
            self._queues.setdefault(item[0].op, deque()).append(item)
        self._sent = SentCheck(run, entry)

    def body(self) -> Lane | None:
        run = self._run
        if (reached := run.facts(STAND_IN).get(str(self.id))) is None:
            return run.body_lane(self._entry)
        run.drift(f"{self._entry} was not run, since it reaches {reached}: its recorded result stands in")
        run.script.skip_inside(self._entry)
        return None

    def observe(self, op: str, value: Data, error: dict[str, Data] | None, *, last: bool) -> None:
        # An error is always the result, and may come in the place of an item.
        queue = self._queues.get(op) or self._queues.get("item" if op == "result" else "result")
        if not queue:
            if self._entry.over:
                self._diverge("The tool gives more than it did.")
            return  # it was still running when the recording ended
        answer, event = queue.popleft()
        with context.live():
            then = _outcome(self._run, answer.op, answer.value, answer.error)
            now = _outcome(self._run, op, self._run.redactor.data(value), self._run.redactor.data(error))
        if then != now and not any("unstorable" in side for side in (then, now)):
            from dejarun._engine import explain

            self._diverge("The tool gave another result.", *explain.describe_differences(then, now))
        self._wait(event)
        if last and event is not None:
            self._run.step_finished(self._entry, event)

    def _next(self, op: str, optional: bool) -> tuple[Answer, int | None] | None:
        """None where the recording was still waiting when it ended."""
        self._sent.settle()
        if queue := self._queues.get(op):
            return queue.popleft()
        if optional:
            raise NotOnTape(op)
        if self._entry.over:
            self._diverge(f"The program asks for more ({op}) than it took when it was recorded.")
        return None

    def _diverge(self, *details: str) -> NoReturn:
        raise self._run.diverged(list(details), self._entry)

    def _unanswered(self) -> NoReturn:
        self._diverge("This was sent, and no answer was seen before the recording ended.")

    def _result(self, answer: Answer, event: int | None, codec: Codec[T]) -> T:
        if answer.last and event is not None:
            self._run.step_finished(self._entry, event)
        try:
            with context.live():
                if answer.error is None:
                    return codec.load(cookies.restored(self._run, answer.op, answer.value))
                error = values.load_error(answer.error, codec.refs)
        except values.Unloadable as problem:
            self._diverge(f"The recorded answer cannot be rebuilt: {problem}")
        raise error

    def _wait(self, event: int | None) -> None:
        if event is not None:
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
            self._run.diverged(["This is cancelled now, and was not in the recording."], self._entry)
            raise asyncio.CancelledError
        return self._result(answer, event, codec)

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
        self._sent.add(op, value)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        with context.live(False):
            callback = Callback.of(self._lane, deliver, (), None)
        order = self._run.taped_loop(loop)
        if self._run.imported:  # its answers have no places on a loop
            for answer, _ in self._entry.answers:
                order.expect(0, callback._replace(args=(answer.op, answer.value)).run)
        for name in [name for name in self._queues if name.startswith(f"{op}.")]:
            for answer, event in self._queues.pop(name):
                if event is not None:
                    value = cookies.restored(self._run, name, answer.value)
                    order.expect(event, callback._replace(args=(name[len(op) + 1 :], value)).run)
        return lambda event, value, last: None

    def only_live(self, action: Callable[[], object]) -> None:
        """A replay has no live side."""

    def close(self) -> None:
        """Answers that were left are passed over, should anything wait for them."""
