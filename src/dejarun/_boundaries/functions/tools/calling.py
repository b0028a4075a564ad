"""One call of a tool, for each kind of function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from dejarun._boundaries import native
from dejarun._engine import context, source_digests
from dejarun._engine.run import Lane, Scope
from dejarun._engine.seam import Call, Codec, NotOnTape, StandsIn
from dejarun._errors import Divergence
from dejarun._tape.records import STAND_IN
from dejarun._values import Data, values

MARK = "__dejarun_tool__"
# From a call's lane and its arguments: the tool's name and the arguments that count, or None if it is no tool call.
Identify = Callable[[Lane, tuple[Any, ...], dict[str, Any]], tuple[str, dict[str, Any]] | None]


def _stored(value: object) -> Data:
    try:
        return values.dump(value)
    except values.Unstorable:
        return {"unstorable": type(value).__qualname__}


class _Call:
    def __init__(self, lane: Lane, function: Any, name: str, arguments: dict[str, Any], extra: dict[str, Data]) -> None:
        self._run, self._function, self._name = lane.run, function, name
        with context.passthrough():
            stored = {key: _stored(value) for key, value in arguments.items()}
        self.crossing = lane.begin(Call("tool", name, {"name": name, "arguments": stored, **extra}))
        self.body = self.crossing.body()
        self.codec: Codec[Any] = Codec(_stored, self._load)
        self._scope = Scope(self.crossing.id, name, lane.run.replaying and self.crossing.origin == "live")
        if self.body is not None:
            self.body.scope = self._scope
            if native.watch is not None:
                native.watch.tool_begins(self._scope, lane.scope)
        elif f"the tool {name}" in lane.run.facts(source_digests.UNRUN) and self.crossing.origin != "edited":
            self._check_code(is_run=False)

    def _check_code(self, is_run: bool) -> None:
        """For a tool whose recorded result stands in."""
        with context.passthrough():
            from dejarun._engine import unrun_code

            unrun_code.check(self._run, f"the tool {self._name}", self._function, is_run)

    def _end(self) -> None:
        try:
            if native.watch is not None:
                native.watch.tool_ends(self._scope)
            if not self._run.replaying and str(self._scope.id) in self._run.facts(STAND_IN):
                self._check_code(is_run=True)
        finally:
            self._scope.over = True

    def recorded(self, outcome: StandsIn) -> Any:
        if outcome.error is not None:
            raise values.load_error(outcome.error) from None
        return self._load(outcome.value)

    def _load(self, data: Data) -> Any:
        if isinstance(data, dict) and list(data) == ["unstorable"]:
            self._run.refuse(f"The result of {self._name}, a {data['unstorable']}, could not be stored.")
        return values.load(data)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The body runs within this. An exception from it ends the step, and may give way to `StandsIn`."""
        previous = context.enter(self.body)
        try:
            yield
        except (StopIteration, StopAsyncIteration, Divergence):
            raise
        except GeneratorExit:
            self._end()
            self.crossing.close()
            raise
        except BaseException as error:
            self._end()
            with context.passthrough():
                dumped = values.dump_error(error)
            self.crossing.observe("result", None, dumped, last=True)
            raise
        finally:
            context.enter(previous)

    def gave(self, op: str, value: Any) -> Any:
        with context.passthrough():
            stored = _stored(value)
        if op == "result":
            self._end()
        try:
            self.crossing.observe(op, stored, None, last=op == "result")
        except StandsIn as outcome:
            return self.recorded(outcome)
        return value


def _begin(function: Any, identify: Identify, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    if (lane := context.here()) is None:
        return None
    with context.passthrough():
        found = identify(lane, args, kwargs)
    if found is None:
        return None
    # One call may pass through a wrapper, a method and a function that all bear the tool's name.
    if (outer := lane.scope) is not None and outer.name == found[0] and not (outer.over or outer.asked_a_model):
        return None
    try:
        return _Call(lane, function, *found, getattr(identify, "request", {}))
    except NotOnTape:  # an imported tape holds no tool steps
        return None


def wrap(function: Any, identify: Identify) -> Any:
    """A function of the same kind, each call of which is a tool step."""
    if inspect.isasyncgenfunction(function):
        make: Any = _async_generator
    elif inspect.isgeneratorfunction(function):
        make = _generator
    else:
        make = _coroutine if inspect.iscoroutinefunction(function) else _plain
    wrapper = functools.wraps(function)(make(function, identify))
    setattr(wrapper, MARK, True)
    return wrapper


def _never() -> Any:
    raise AssertionError("a tool that has no body to run is answered by the tape")


def _plain(function: Any, identify: Identify) -> Any:
    def tool(*args: Any, **kwargs: Any) -> Any:
        if (call := _begin(function, identify, args, kwargs)) is None:
            return function(*args, **kwargs)
        if call.body is None:
            return call.crossing.answer("result", _never, call.codec, last=True)
        try:
            with call.running():
                result = function(*args, **kwargs)
        except StandsIn as outcome:
            return call.recorded(outcome)
        return call.gave("result", result)

    return tool


def _coroutine(function: Any, identify: Identify) -> Any:
    async def tool(*args: Any, **kwargs: Any) -> Any:
        if (call := _begin(function, identify, args, kwargs)) is None:
            return await function(*args, **kwargs)
        if call.body is None:
            return await call.crossing.answer_async("result", _never, call.codec, last=True)
        try:
            with call.running():
                result = await function(*args, **kwargs)
        except StandsIn as outcome:
            return call.recorded(outcome)
        return call.gave("result", result)

    return tool


def _generator(function: Any, identify: Identify) -> Any:
    def tool(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)  # runs none of the body
        if (call := _begin(function, identify, args, kwargs)) is None:
            return (yield from inner)
        if call.body is None:
            with suppress(NotOnTape):
                while True:
                    yield call.crossing.answer("item", _never, call.codec, optional=True)
            return call.crossing.answer("result", _never, call.codec, last=True)
        resume, sent = inner.send, None
        while True:
            try:
                with call.running():
                    item = resume(sent)
            except StopIteration as stop:
                return call.gave("result", stop.value)
            except StandsIn as outcome:
                return call.recorded(outcome)
            item = call.gave("item", item)
            try:
                resume, sent = inner.send, (yield item)
            except BaseException as error:
                resume, sent = inner.throw, error

    return tool


def _async_generator(function: Any, identify: Identify) -> Any:
    async def tool(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, call = function(*args, **kwargs), _begin(function, identify, args, kwargs)
        if call is not None and call.body is None:
            with suppress(NotOnTape):
                while True:
                    yield await call.crossing.answer_async("item", _never, call.codec, optional=True)
            await call.crossing.answer_async("result", _never, call.codec, last=True)
            return
        resume, sent = inner.asend, None
        while True:
            try:
                with nullcontext() if call is None else call.running():
                    item = await resume(sent)
            except StopAsyncIteration:
                if call is not None:
                    call.gave("result", None)
                return
            except StandsIn as outcome:
                if call is not None:
                    call.recorded(outcome)
                return
            if call is not None:
                item = call.gave("item", item)
            try:
                resume, sent = inner.asend, (yield item)
            except BaseException as error:
                resume, sent = inner.athrow, error

    return tool
