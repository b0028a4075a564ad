"""Patches a blocking method and its async twin with one body.

The body is a coroutine. For the blocking twin nothing that it awaits suspends, so `run_sync` takes it to its end.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from dejarun._engine import context
from dejarun._engine.seam import PLAIN, TYPED, Call, Codec, Crossing, Lane
from dejarun._patching.patch import put_in_place, real_function

T = TypeVar("T")
Body = Callable[..., Coroutine[Any, Any, Any]]


def run_sync(steps: Coroutine[Any, Any, T] | Generator[Any, Any, T]) -> T:
    """The result of a coroutine or generator that does not suspend."""
    try:
        steps.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    steps.close()
    raise RuntimeError("the patch of a blocking method awaited something that suspends: this is a bug in its adapter")


class Twin:
    """A library's real method, blocking or async. Either way, calling it and its two methods gives an awaitable."""

    def __init__(self, function: Callable[..., Any], is_async: bool) -> None:
        self.function, self.is_async = function, is_async

    async def __call__(self, /, *args: Any, **options: Any) -> Any:
        result = self.function(*args, **options)
        return await result if self.is_async else result

    async def answer(
        self, crossing: Crossing, op: str, live: Callable[[], Any], codec: Codec[Any] = PLAIN, **how: Any
    ) -> Any:
        """`Crossing.answer` or `Crossing.answer_async`, whichever fits. `live` gives a coroutine."""
        if self.is_async:
            return await crossing.answer_async(op, live, codec, **how)
        return crossing.answer(op, lambda: run_sync(live()), codec, **how)

    def cross(self, lane: Lane, call: Call, live: Callable[[], Any], codec: Codec[Any] = TYPED) -> Awaitable[Any]:
        """`Lane.cross` or `Lane.cross_async`, whichever fits. `live` gives a coroutine."""
        return self.answer(lane.begin(call), "result", live, codec, last=True)


def patch_twin(owner: Any, name: str, *, always: bool = False) -> Callable[[Body], Body]:
    """As `patch_method`, with one `async` body for a method that may be blocking or async. `real` is a `Twin`:

    @patch_twin(Client, "get")
    @patch_twin(AsyncClient, "get")
    async def _(lane, real, self, key):
        return await real.cross(lane, KIND.call(f"GET {key}", {"key": key}), lambda: real(self, key))
    """
    from inspect import iscoroutinefunction  # slow to import

    function, here = real_function(owner, name), context.here  # held here, for finalizers that run at exit
    real = Twin(function, iscoroutinefunction(function))

    def install(body: Body) -> Body:
        def blocking(*args: Any, **options: Any) -> Any:
            if (lane := here()) is None and not always:
                return function(*args, **options)
            return run_sync(body(lane, real, *args, **options))

        async def awaited(*args: Any, **options: Any) -> Any:
            if (lane := here()) is None and not always:
                return await function(*args, **options)
            return await body(lane, real, *args, **options)

        put_in_place(owner, name, awaited if real.is_async else blocking)
        return body

    return install
