"""`--model PROVIDER:NAME`: a fork's live model calls go to another provider than the program asked."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun._engine import context
from dejarun._engine.replay import messages
from dejarun._engine.seam import PLAIN, Awaited, Call, Codec, Lane, Listener
from dejarun._errors import DejarunError
from dejarun._fork.live_calls import ForkedCrossing, Relay
from dejarun._kinds.kind import Request
from dejarun._providers import translation
from dejarun._providers.translation import Target, Translated, Untranslatable
from dejarun._values import Data

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dejarun._fork.policy import Fork

T = TypeVar("T")


def refusal(target: Target, error: Untranslatable, request: str) -> str:
    """Why `request`, which is named in words, is not sent, and what to do."""
    if error.param:
        cure = f"To go on without it, add --param {messages.pasteable(f'{error.param}=null')}"
    else:
        cure = "Change the agent, answer that step with --set, or choose a model of the recording's provider."
    return f"{request} holds {error.what}, which cannot be carried to {target}. {cure}"


class OtherProvider:
    """Translates a fork's model requests for its target."""

    def __init__(self, fork: Fork, target: Target) -> None:
        self._fork, self.target = fork, target
        self._memory = translation.Memory()

    def takes_over(self, url: str) -> bool:
        """Whether a model request to this URL has to be translated."""
        try:
            return not self.target.serves(url, self._fork.live_calls.env)
        except DejarunError as error:
            raise self._fork.findings.give_up(str(error)) from None

    def relay(self, request: Request) -> Relay:
        """How to make the call. Raises a divergence, before anything is sent, if it cannot be made."""
        fork, target = self._fork, self.target
        try:
            asking = translation.translate(request, target, fork.live_calls.env, fork.changes.params, self._memory)
        except Untranslatable as error:
            raise fork.findings.give_up(refusal(target, error, "a live model request")) from None
        except DejarunError as error:
            raise fork.findings.give_up(str(error)) from None
        for loss in asking.losses:
            self.note_loss(loss)
        return partial(_RelayedCrossing, asking)

    def note_loss(self, loss: str) -> None:
        self._fork.findings.losses[f"for {self.target}, {loss}"] = None


class _RelayedCrossing(ForkedCrossing):
    """A live call that dejarun makes itself. The program's client is given the reply as it is given a tape's.

    So every client is served alike, and neither the program's key nor its headers can reach the other provider.
    """

    def __init__(self, asking: Translated, fork: Fork, lane: Lane, call: Call) -> None:
        super().__init__(fork, lane, call, None)
        self._asking = asking
        self._pieces: deque[bytes] = deque()
        self._trouble: str | None = None

    def _fetch(self) -> dict[str, Data]:
        """Ask, keep the reply's pieces, and return its head. It may run in any thread."""
        asking = self._asking
        try:
            answer = asking.answer(*translation.send(asking, self._fork.live_calls.env))
        except Exception as error:
            is_ours = not isinstance(error, translation.Unreachable)
            self._trouble = (
                f"the reply of {asking.target} could not be translated: {error!r}" if is_ours else str(error)
            )
            answer = asking.answer(502, [], self._trouble.encode())
        self._pieces.extend(answer.pieces)
        reason = next((each.phrase for each in HTTPStatus if each == answer.status), "Error")
        return {"status": answer.status, "reason": reason, "version": "HTTP/1.1", "headers": answer.headers}

    def _fetch_aside(self, loop: AbstractEventLoop, then: Callable[[dict[str, Data]], object]) -> None:
        """Fetch in a thread that does not keep the program from ending, and call `then` on the loop."""

        def work() -> None:
            head = self._fetch()
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(then, head)

        with context.passthrough():
            threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()

    def _checked(self, head: dict[str, Data]) -> dict[str, Data]:
        if self._trouble is not None:
            self._fork.findings.give_up(self._trouble)  # `_waiting` raises it, or else the next call does
        return head

    def _next(self, op: str) -> Data:
        if op == "head":
            return self._checked(self._fetch())
        return self._pieces.popleft() if op == "body" and self._pieces else None

    def answer(self, op: str, live: Callable[[], T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        return super().answer(op, lambda: codec.load(self._next(op)), codec, **options)

    async def answer_async(self, op: str, live: Awaited[T], codec: Codec[T] = PLAIN, **options: Any) -> T:
        async def relayed() -> T:
            import asyncio

            if op != "head" or (loop := asyncio._get_running_loop()) is None:
                return codec.load(self._next(op))
            arrival = loop.create_future()
            self._fetch_aside(loop, lambda head: None if arrival.done() else arrival.set_result(head))
            return codec.load(self._checked(await arrival))

        return await super().answer_async(op, relayed, codec, **options)

    def listen(self, op: str, loop: AbstractEventLoop, deliver: Callable[[str, Data], None]) -> Listener:
        push = super().listen(op, loop, deliver)

        def arrive(head: dict[str, Data]) -> None:
            for event, value in [("head", self._checked(head)), *(("body", each) for each in (*self._pieces, None))]:
                if not self._over:
                    push(event, value, value is None)

        self._fetch_aside(loop, arrive)
        return push

    def only_live(self, action: Callable[[], object]) -> None:
        """The program's client has no connection for this call."""
