"""The player's side of a crossing: answers come from the tape, each at its place in the order."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from dejarun._engine import context, cookies
from dejarun._engine.loops import Callback
from dejarun._engine.seam import PLAIN, Codec, Crossing, Listener, NotOnTape
from dejarun._engine.sending import SentCheck
from dejarun._tape import values
from dejarun._tape.records import Answer, Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._engine.player import Player
    from dejarun._engine.run import Lane
    from dejarun._engine.script import Entry
    from dejarun._engine.taped_loop import Parked, TapedLoop

T = TypeVar("T")


def _is_cancellation(answer: Answer) -> bool:
    return answer.error is not None and answer.error["type"].endswith("CancelledError")


class TapedCrossing(Crossing):
    def __init__(self, run: Player, lane: Lane, entry: Entry) -> None:
        self._run, self._lane, self._entry = run, lane, entry
        self._queues: dict[str, deque[tuple[Answer, int | None]]] = {}
        for item in entry.answers:
            self._queues.setdefault(item[0].op, deque()).append(item)
        self._sent = SentCheck(run, entry)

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
        if found is not None and (found[0].position is None or self._run.finished):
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
