"""A request that is a call of a function: plain, async, or a generator of either kind."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dejarun._engine import context
from dejarun._engine.record.crossing import LiveCrossing
from dejarun._patching.function_kinds import Interception, Outcome, Stretch, intercept_result
from dejarun._service.request import Handling, Host
from dejarun.ext import Call, Data, NotOnTape, values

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
        if (handling := self._host.open(lambda: self._describe(args, kwargs))) is None:
            return function(*args, **kwargs)
        response = _Response(handling, self._shared)
        with response.ending_on_error(), handling:
            result = function(*args, **kwargs)
        if (pending := intercept_result(result, response)) is not None:
            return pending
        return response.give([True, result], is_a_stream=False)[1]


class _Response(Interception):
    """Runs each stretch of a function in its request's run, and sends what comes of it to the tape."""

    def __init__(self, handling: Handling, shared: dict[str, object]) -> None:
        self._handling, self._shared = handling, shared

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._handling.end(error)
            raise

    def give(self, outcome: Outcome, is_a_stream: bool) -> Outcome:
        """Note a result or an item. What a generator returns is no part of its response."""
        is_over, value = outcome
        if not (is_over and is_a_stream):
            with context.passthrough():
                try:
                    stored = values.dump(value, self._shared)
                except values.Unstorable:
                    stored = {"unstorable": type(value).__qualname__}
            with self.ending_on_error():
                self._handling.respond(stored)
        if is_over:
            self._handling.end(None)
        return outcome

    def take(self, stretch: Stretch) -> Outcome:
        with self.ending_on_error(), self._handling:
            if self._handling.is_wanted(not stretch.is_closing):
                outcome = stretch.run()
            else:
                outcome = [True, stretch.generator.close()]
        return self.give(outcome, is_a_stream=True)

    async def take_async(self, stretch: Stretch) -> Outcome:
        is_a_stream = stretch.generator is not None
        with self.ending_on_error(), self._handling:
            if not is_a_stream or await _is_wanted(self._handling, not stretch.is_closing):
                outcome = await self._handling.cancellable(stretch.run_async())
            else:
                outcome = [True, await stretch.generator.aclose()]
        return self.give(outcome, is_a_stream)


async def _is_wanted(handling: Handling, wanted: bool) -> bool:
    """Whether the caller asks for more. It took its time outside the run, so this is an event on the loop."""
    if isinstance(crossing := handling.crossing, LiveCrossing):
        crossing.write("more", wanted, None, False, handling.run.loop_order(asyncio.get_running_loop()).position())
        return wanted
    with suppress(NotOnTape):
        return bool(await crossing.answer_async("more", lambda: asyncio.sleep(0, wanted), optional=True))
    return wanted
