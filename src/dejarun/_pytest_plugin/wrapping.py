"""Wraps a test or a fixture so that pytest and its plugins still see what kind of function it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from dejarun._patching.function_kinds import Interception, Outcome, Stretch, intercept

__tracebackhide__ = True


class _Within(Interception):
    """A fixture that is dropped before its teardown is closed outside, since its test may be long over."""

    def __init__(self, inside: Callable[[], AbstractContextManager[object]]) -> None:
        self._inside = inside

    def take(self, stretch: Stretch) -> Outcome:
        with nullcontext() if stretch.is_closing else self._inside():
            return stretch.run()

    async def take_async(self, stretch: Stretch) -> Outcome:
        with nullcontext() if stretch.is_closing else self._inside():
            return await stretch.run_async()


def wrap(function: Any, inside: Callable[[], AbstractContextManager[object]]) -> Callable[..., Any]:
    """A function of the same kind, which runs within `inside`. A coroutine enters that in whichever task awaits it."""
    if isinstance(function, MethodType):
        return MethodType(wrap(function.__func__, inside), function.__self__)
    return intercept(function, lambda *_: _Within(inside))
