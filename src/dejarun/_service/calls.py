"""A request that is a call of a function: plain, async, or a generator of either kind."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from typing import Any

from dejarun._engine import context
from dejarun._engine.record.crossing import LiveCrossing
from dejarun._engine.seam import Call, NotOnTape
from dejarun._service.request import Handling, Host
from dejarun._values import Data, values

_DATA = (dict, list, tuple, set, frozenset, str, bytes, int, float, bool, type(None))


def shared_objects(names: dict[str, Any]) -> dict[str, object]:
    """A module's clients and workers. An argument that is one of them is stored by its name."""
    return {name: each for name, each in list(names.items()) if name[:2] != "__" and _is_shared(each)}


def _is_shared(value: object) -> bool:
    kind = type(value)
    return kind not in _DATA and not issubclass(kind, type) and not inspect.ismodule(value)


class Function:
    """Describes the calls of one function. `shared` has the objects that its module held when start-up ended."""

    def __init__(self, host: Host, name: str, shared: dict[str, object], more: Callable[[], dict[str, Data]]) -> None:
        self._host, self._name, self._shared, self._more = host, name, shared, more

    def open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handling | None:
        return self._host.open(lambda: self._describe(args, kwargs))

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        lost: list[str] = []

        def stored(place: str, value: object) -> Data:
            try:
                return values.dump(value, self._shared)
            except values.Unstorable as why:
                lost.append(f"argument {place} of {self._name}: {why}")
                return None

        request = {
            "args": [stored(str(n), value) for n, value in enumerate(args, 1)],
            "kwargs": {name: stored(name, value) for name, value in kwargs.items()},
            **self._more(),
        }
        return Call("input", self._name, request | ({"unstorable": lost} if lost else {}))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `function`. What it leaves to be awaited or iterated is part of the request."""
        if (handling := self.open(args, kwargs)) is None:
            return function(*args, **kwargs)
        try:
            with handling:
                result = function(*args, **kwargs)
        except BaseException as error:
            handling.end(error)
            raise
        if inspect.iscoroutine(result):
            return self._awaited(handling, result)
        if inspect.isgenerator(result):
            return self._iterated(handling, result)
        if inspect.isasyncgen(result):
            return self._streamed(handling, result)
        self._respond(handling, result)
        handling.end(None)
        return result

    def _respond(self, handling: Handling, result: object) -> None:
        with context.passthrough():
            try:
                stored = values.dump(result, self._shared)
            except values.Unstorable:
                stored = {"unstorable": type(result).__qualname__}
        handling.respond(stored)

    async def _awaited(self, handling: Handling, coroutine: Any) -> Any:
        try:
            with handling:
                result = await handling.cancellable(coroutine)
        except BaseException as error:
            handling.end(error)
            raise
        self._respond(handling, result)
        handling.end(None)
        return result

    def _iterated(self, handling: Handling, items: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        resume: Callable[[Any], Any] = items.send
        given: Any = None
        try:
            while True:
                with handling:
                    if not handling.is_wanted(not isinstance(given, GeneratorExit)):
                        return items.close()
                    item = resume(given)
                self._respond(handling, item)
                try:
                    resume, given = items.send, (yield item)
                except BaseException as error:
                    resume, given = items.throw, error
        except StopIteration as stop:
            return stop.value
        except BaseException as error:
            handling.end(error)
            raise
        finally:
            handling.end(None)

    async def _streamed(self, handling: Handling, items: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        resume: Callable[[Any], Any] = items.asend
        given: Any = None
        try:
            while True:
                with handling:
                    if not await _is_wanted(handling, not isinstance(given, GeneratorExit)):
                        await items.aclose()
                        return
                    item = await handling.cancellable(resume(given))
                self._respond(handling, item)
                try:
                    resume, given = items.asend, (yield item)
                except BaseException as error:
                    resume, given = items.athrow, error
        except StopAsyncIteration:
            return
        except BaseException as error:
            handling.end(error)
            raise
        finally:
            handling.end(None)


async def _is_wanted(handling: Handling, wanted: bool) -> bool:
    """The caller took its time outside the run, so its return is an event on the loop."""
    if isinstance(crossing := handling.crossing, LiveCrossing):
        crossing.write("more", wanted, None, False, handling.run.loop_order(asyncio.get_running_loop()).position())
        return wanted
    with suppress(NotOnTape):
        return bool(await crossing.answer_async("more", lambda: asyncio.sleep(0, wanted), optional=True))
    return wanted
