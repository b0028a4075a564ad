"""Waits for other requests: at a lock, a semaphore or whatever else they share.

Such a wait ends at a time that the request's own run cannot explain. So it is a crossing, with a place in the order.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator
from types import ModuleType, coroutine
from typing import Any

from dejarun._boundaries.concurrency.locks import in_order
from dejarun._engine import callers, context
from dejarun.ext import Call, Codec, Crossing, Lane, NotOnTape, patch_method

NOTHING: Codec[Any] = Codec(lambda _: None, lambda _: None)
_MAKER = "_dejarun_maker"
_MOST_IDLE_YIELDS = 2  # anyio has one checkpoint before it takes a free lock, and one after


def in_a_request() -> Lane | None:
    lane = context.here()
    return lane if lane is not None and lane.run.is_request else None


def note_maker(instance: Any) -> None:
    """Remember the request that is making an object, if any."""
    if (lane := in_a_request()) is not None:
        setattr(instance, _MAKER, lane.run.id)


def note_makers(cls: type) -> None:
    @patch_method(cls, "__init__")
    def _(_: Lane, real: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        note_maker(self)


def is_shared(lane: Lane, instance: Any) -> bool:
    """Whether an object was made by any but this lane's request."""
    return getattr(instance, _MAKER, None) != lane.run.id


def begin_wait(lane: Lane, what: str) -> Crossing | None:
    try:
        return lane.begin(Call("wait", what, {"for": what, "by": callers.caller().key}, numbered=False, optional=True))
    except NotOnTape:
        return None


async def wait(lane: Lane, what: str, real: Callable[[], Awaitable[Any]]) -> Any:
    """Wait for something shared. A replay waits for the recorded moment, and then takes it for real: it is free."""
    if (crossing := begin_wait(lane, what)) is None:
        return await real()
    result = await crossing.answer_async("result", real, NOTHING, last=True)
    return result if crossing.origin == "live" else await _without_pause(real().__await__())


@coroutine
def _without_pause(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await, but skip the yields that anyio makes without waiting. In the recording they were on the live side."""
    try:
        for _ in range(_MOST_IDLE_YIELDS + 1):
            if (waits_for := next(steps)) is not None:
                break
        while True:
            try:
                sent = yield waits_for
            except BaseException as error:
                waits_for = steps.throw(error)
            else:
                waits_for = steps.send(sent)
    except StopIteration as stop:
        return stop.value


def patch_locks() -> None:
    _patch_wait(asyncio.Semaphore, "acquire")
    _patch_wait(asyncio.Lock, "acquire")
    for name in ("acquire", "__enter__"):
        patch_method(threading.Semaphore, name)(_take_semaphore)


def patch_anyio_locks(module: ModuleType) -> None:
    """The module is `anyio._backends._asyncio`, checked against anyio 3.5 and 4.16."""
    for name, method in (("Semaphore", "acquire"), ("Lock", "acquire"), ("CapacityLimiter", "acquire_on_behalf_of")):
        if hasattr(module, name):
            _patch_wait(getattr(module, name), method)


def _patch_wait(cls: Any, name: str) -> None:
    @patch_method(cls, name)
    async def _(lane: Lane, real: Any, *args: Any) -> Any:
        return await (wait(lane, cls.__name__, lambda: real(*args)) if lane.run.is_request else real(*args))


def _take_semaphore(lane: Lane, real: Any, self: Any, blocking: bool = True, timeout: float | None = None) -> Any:
    def live(*args: Any) -> Any:
        with context.passthrough():
            return real(self, *args)

    if not lane.run.is_request:
        return real(self, blocking, timeout)
    return in_order("semaphore", lambda: live(blocking, timeout), lambda got: got and live(), alone_too=True)
