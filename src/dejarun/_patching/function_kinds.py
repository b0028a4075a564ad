"""Wraps a function of any of the four kinds (plain, async, generator, async generator) in one of the same kind.

A call is taken in stretches: the whole of a function's body, or a generator's from one resumption to its next `yield`.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial, wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple

__tracebackhide__ = True  # pytest leaves these frames out of its reports
Outcome = list[Any]  # of a stretch: whether the body is over, and what it returned or yielded


class Stretch(NamedTuple):
    """A part of a call that has not run yet.

    Attributes:
        resume: Runs it, or gives an awaitable that does.
        generator: The generator that it belongs to, if the function is of such a kind.
        sent: What the generator is resumed with, unless `thrown` is given.
    """

    resume: Callable[[], Any]
    generator: Any = None
    sent: Any = None
    thrown: BaseException | None = None

    @property
    def is_closing(self) -> bool:
        return isinstance(self.thrown, GeneratorExit)

    def run(self) -> Outcome:
        try:
            return [self.generator is None, self.resume()]
        except StopIteration as stop:
            if self.generator is None:
                raise
            return [True, stop.value]

    async def run_async(self) -> Outcome:
        try:
            return [self.generator is None, await self.resume()]
        except StopAsyncIteration:
            if self.generator is None:
                raise
            return [True, None]


class Interception:
    """Takes the stretches of one call. This base class only runs them."""

    def take(self, stretch: Stretch) -> Outcome:
        return stretch.run()

    async def take_async(self, stretch: Stretch) -> Outcome:
        return await stretch.run_async()

    def finish_generator(self) -> None:
        """Called when a generator has ended, in whatever way."""


Begin = Callable[[tuple[Any, ...], dict[str, Any]], Interception | None]


def intercept(function: Any, begin: Begin) -> Callable[..., Any]:
    """Make a function of the same kind. `begin` gets each call's arguments, and gives None to leave the call alone."""
    if inspect.isasyncgenfunction(function):
        make = _async_generator
    elif inspect.isgeneratorfunction(function):
        make = _generator
    else:
        make = _coroutine if inspect.iscoroutinefunction(function) else _plain
    return wraps(function)(make(function, begin))


def intercept_result(result: Any, interception: Interception) -> Any:
    """Wrap a coroutine or a generator that a call has returned. None for any other result."""
    makers = {CoroutineType: _coroutine, GeneratorType: _generator, AsyncGeneratorType: _async_generator}
    make = makers.get(type(result))
    return make and make(lambda: result, lambda *_: interception)()


def _plain(function: Any, begin: Begin) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (call := begin(args, kwargs)) is None:
            return function(*args, **kwargs)
        return call.take(Stretch(partial(function, *args, **kwargs)))[1]

    return wrapper


def _coroutine(function: Any, begin: Begin) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (call := begin(args, kwargs)) is None:
            return await function(*args, **kwargs)
        return (await call.take_async(Stretch(partial(function, *args, **kwargs))))[1]

    return wrapper


def _generator(function: Any, begin: Begin) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)  # runs none of the body
        if (call := begin(args, kwargs)) is None:
            return (yield from inner)
        stretch = Stretch(inner.__next__, inner)
        try:
            while not (outcome := call.take(stretch))[0]:
                try:
                    sent = yield outcome[1]
                    stretch = Stretch(partial(inner.send, sent), inner, sent)
                except BaseException as error:
                    stretch = Stretch(partial(inner.throw, error), inner, thrown=error)
            return outcome[1]
        finally:
            call.finish_generator()

    return wrapper


def _async_generator(function: Any, begin: Begin) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        call, stretch = begin(args, kwargs) or Interception(), Stretch(inner.__anext__, inner)
        try:
            while not (outcome := await call.take_async(stretch))[0]:
                try:
                    sent = yield outcome[1]
                    stretch = Stretch(partial(inner.asend, sent), inner, sent)
                except BaseException as error:
                    stretch = Stretch(partial(inner.athrow, error), inner, thrown=error)
        finally:
            call.finish_generator()

    return wrapper
