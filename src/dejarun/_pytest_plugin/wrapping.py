"""Wraps a test or a fixture so that pytest and its plugins still see what kind of function it is."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from types import MethodType
from typing import Any


def wrap(function: Any, inside: Callable[[], AbstractContextManager[object]]) -> Callable[..., Any]:
    """A function of the same kind, which runs within `inside`. A coroutine enters that in whichever task awaits it."""
    if isinstance(function, MethodType):
        return MethodType(wrap(function.__func__, inside), function.__self__)

    def plain(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with inside():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with inside():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
        __tracebackhide__ = True
        values = function(*args, **kwargs)
        while True:
            with inside():
                value = next(values, values)
            if value is values:
                return
            yield value

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        __tracebackhide__ = True
        values = function(*args, **kwargs)
        while True:
            with inside():
                value = await anext(values, values)
            if value is values:
                return
            yield value

    kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    return wraps(function)(next((wrapper for fits, wrapper in kinds if fits(function)), plain))
