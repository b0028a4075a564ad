"""One call of a tool: its body runs in a lane of its own and is compared, or the tape answers in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dejarun._boundaries import native
from dejarun._engine import context, source_digests
from dejarun._engine.seam import Scope, StandsIn
from dejarun._patching.function_kinds import Interception, Outcome, Stretch, intercept
from dejarun._tape.records import STAND_IN
from dejarun.ext import Call, Codec, Data, Divergence, Lane, NotOnTape, values

MARK = "__dejarun_tool__"
# From a call's lane and its arguments: the tool's name and the arguments that count, or None if it is no tool call.
Identify = Callable[[Lane, tuple[Any, ...], dict[str, Any]], tuple[str, dict[str, Any]] | None]


def _stored(value: object) -> Data:
    try:
        return values.dump(value)
    except values.Unstorable:
        return {"unstorable": type(value).__qualname__}


class _Call(Interception):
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
        """Check the code of a tool whose recorded result stands in, for edits."""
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

    def _recorded(self, outcome: StandsIn) -> Any:
        if outcome.error is not None:
            raise values.load_error(outcome.error) from None
        return self._load(outcome.value)

    def _load(self, data: Data) -> Any:
        if isinstance(data, dict) and list(data) == ["unstorable"]:
            self._run.refuse(f"The result of {self._name}, a {data['unstorable']}, could not be stored.")
        return values.load(data)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Enter the body's lane. An exception from it ends the step, and may give way to `StandsIn`."""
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

    def _gave(self, is_over: bool, value: Any) -> Outcome:
        with context.passthrough():
            stored = _stored(value)
        if is_over:
            self._end()
        try:
            self.crossing.observe("result" if is_over else "item", stored, None, last=is_over)
        except StandsIn as outcome:
            value = self._recorded(outcome)
        return [is_over, value]

    def take(self, stretch: Stretch) -> Outcome:
        if self.body is None:
            with suppress(NotOnTape):
                if _may_yield(stretch):
                    return [False, self.crossing.answer("item", _never, self.codec, optional=True)]
            return [True, self.crossing.answer("result", _never, self.codec, last=True)]
        try:
            with self._running():
                given = stretch.run()
        except StandsIn as outcome:
            return [True, self._recorded(outcome)]
        return self._gave(*given)

    async def take_async(self, stretch: Stretch) -> Outcome:
        if self.body is None:
            with suppress(NotOnTape):
                if _may_yield(stretch):
                    return [False, await self.crossing.answer_async("item", _never, self.codec, optional=True)]
            return [True, await self.crossing.answer_async("result", _never, self.codec, last=True)]
        try:
            with self._running():
                given = await stretch.run_async()
        except StandsIn as outcome:
            return [True, self._recorded(outcome)]
        return self._gave(*given)


def _may_yield(stretch: Stretch) -> bool:
    """Whether a tool with no body to run may give an item. What is thrown into it is raised: nothing catches it."""
    if stretch.thrown is not None:
        raise stretch.thrown
    return stretch.generator is not None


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
    wrapper = intercept(function, partial(_begin, function, identify))
    setattr(wrapper, MARK, True)
    return wrapper


def _never() -> Any:
    raise AssertionError("a tool that has no body to run is answered by the tape")
