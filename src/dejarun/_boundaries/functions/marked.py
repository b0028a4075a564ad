"""The program's own functions as boundaries, and its notes."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries import native
from dejarun._boundaries.functions.receivers import Receiver
from dejarun._boundaries.functions.tools.arguments import signature_of
from dejarun._engine import context, pauses, unrun_code
from dejarun._engine.run import Run
from dejarun._errors import OuterBoundaryCure
from dejarun._kinds.kind import RECEIVER
from dejarun._patching.function_kinds import Interception, Outcome, Stretch, intercept
from dejarun.ext import Call, Codec, Crossing, Data, Lane, NotOnTape, values

MARK = "__dejarun_boundary__"
_CURE = OuterBoundaryCure(
    "use plain data, dataclasses or pydantic models there, or move the boundary to a function that does"
)


def note(lane: Lane, name: str, fields: dict[str, object]) -> None:
    with context.passthrough():
        stored = {key: _readable(value) for key, value in fields.items()}
    with suppress(NotOnTape):
        call = Call("note", name, {"name": name, "values": stored}, optional=True)
        lane.begin(call).answer("result", lambda: None, last=True, optional=True)


def _readable(value: object) -> Data:
    try:
        return values.dump(value)
    except values.Unstorable:
        return _class_name(value)


def _class_name(value: object) -> str:
    return f"<{(value if isinstance(value, type) else type(value)).__qualname__}>"


def _module_name(function: Any) -> str:
    """The last part of the module's name, which is the same whether it is imported or run."""
    name = getattr(function, "__module__", None) or ""
    if name in ("__main__", "__mp_main__"):
        file = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
        return os.path.splitext(os.path.basename(file or getattr(sys.modules[name], "__file__", "")))[0]
    return name.rpartition(".")[2]


class _Function:
    """What is the same for every call of one function."""

    def __init__(self, function: Any, wanted: Callable[[Run], bool] | None) -> None:
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__).replace("<locals>.", "")
        self.module = _module_name(function)
        self.body = function
        self._wanted = wanted
        self.signature = signature_of(function)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Invocation | None:
        lane = context.here()
        pauses.refuse("a call of a boundary")
        if lane is None or (self._wanted is not None and not self._wanted(lane.run)):
            return None
        return _Invocation(self, lane, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Arguments by name, so that `f(1)` matches `f(x=1)`."""
        if self.signature is not None:
            with suppress(TypeError):
                return dict(self.signature.bind(*args, **kwargs).arguments)
        return {"args": args, "kwargs": kwargs}


class _Invocation(Interception):
    """One call. Each answer is `{"value": ...}`, with `"changed"` if the body changed its arguments."""

    def __init__(self, function: _Function, lane: Lane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._name, self._run = function.name, lane.run
        self._arguments = function.bind(args, kwargs)
        given = list(self._arguments.values())
        self._unstorable: dict[str, str] = {}
        self._receiver: Receiver | None = None
        request: dict[str, Data] = {"function": f"{function.module}:{function.name}"}
        with context.passthrough():
            if (first := next(iter(self._arguments), None)) in ("self", "cls"):
                if not isinstance(self._arguments[first], type):
                    self._receiver = Receiver(self._arguments[first])
                    request["extra"] = {RECEIVER: self._receiver.checksums(lane.run)}
                self._arguments[first] = _class_name(self._arguments[first])
            self._stored = request["arguments"] = self._dump_arguments()
        self.crossing: Crossing = lane.begin(Call("call", function.name, request))
        with context.passthrough():
            is_run = self.crossing.origin == "live"
            unrun_code.check(lane.run, f"the boundary {request['function']}", function.body, is_run, given)
        self.codec: Codec[Any] = Codec(self._dump, self._load)

    def _dump_arguments(self) -> dict[str, Data]:
        stored = {}
        for name, value in self._arguments.items():
            try:
                stored[name] = values.dump(value)
            except values.Unstorable as error:
                stored[name], self._unstorable[name] = _class_name(value), str(error)
        return stored

    def _dump(self, result: Any) -> Data:
        # Only a recording gets here, so `uncaptured` warns and does not raise.
        with context.passthrough():
            now = self._dump_arguments()
            if self._receiver is not None:
                self._receiver.body_has_run()
            for name, why in self._unstorable.items():
                self._run.uncaptured(f"argument {name} of {self._name} is matched by its class alone: {why}", _CURE)
            changed = {name: value for name, value in now.items() if _differ(value, self._stored[name])}
            self._stored = now
            if type(result) is str and len(result.split()) == 1:  # as of `get_password` or `fetch_api_key`
                self._run.redactor.learn(self._name.rpartition(".")[2], result)
            try:
                return {"value": values.dump(result)} | ({"changed": changed} if changed else {})
            except values.Unstorable as error:
                self._run.uncaptured(f"the result of {self._name}: {error}", _CURE)
                return {"unstorable": str(error)}

    def _load(self, answer: Data) -> Any:
        if "unstorable" in answer:
            self._run.refuse(f"the result of {self._name} could not be stored: {answer['unstorable']}. Cure: {_CURE}")
        try:
            for name, value in answer.get("changed", {}).items():
                if not _update(self._arguments.get(name), values.load(value)):
                    self._run.refuse(f"{self._name} changed its argument {name} in a way that cannot be repeated")
            return values.load(answer["value"])
        except values.Unloadable as error:
            self._run.refuse(f"the recorded result of {self._name} cannot be rebuilt: {error}")

    def take(self, stretch: Stretch) -> Outcome:
        if stretch.generator is None:
            return [True, self.crossing.answer("result", stretch.resume, self.codec, last=True)]
        if stretch.is_closing:
            self.crossing.only_live(stretch.generator.close)
            return [True, None]
        self._note_resumption(stretch)
        return self.crossing.answer("item", stretch.run, self.codec, last=_is_over)

    async def take_async(self, stretch: Stretch) -> Outcome:
        async def live() -> Any:
            with native.awaiting_a_boundary():
                return await stretch.resume()

        if stretch.generator is None:
            return [True, await self.crossing.answer_async("result", live, self.codec, last=True)]
        if stretch.is_closing:
            with suppress(NotOnTape):
                await self.crossing.answer_async("close", stretch.generator.aclose, optional=True)
            return [True, None]
        self._note_resumption(stretch)
        return await self.crossing.answer_async("item", stretch.run_async, self.codec, last=_is_over)

    def finish_generator(self) -> None:
        self.crossing.close()

    def _note_resumption(self, stretch: Stretch) -> None:
        """Note what a generator is resumed with, unless that is nothing."""
        if stretch.thrown is not None:
            self.crossing.send("throw", type(stretch.thrown).__qualname__)
        elif stretch.sent is not None:
            with context.passthrough():
                stored = [_readable(stretch.sent)]
            self.crossing.send("send", stored)


def _is_over(outcome: Outcome) -> bool:
    return bool(outcome[0])


def _differ(a: Data, b: Data) -> bool:
    return bool(a != b) and repr(a) != repr(b)  # NaN differs from itself


def _update(target: Any, source: Any) -> bool:
    """Make `target` equal `source` in place, keeping the containers that the program may also hold elsewhere."""
    if type(target) is not type(source):
        return False
    if isinstance(target, tuple):
        pairs = zip(target, source, strict=True)
        return len(target) == len(source) and all(_same(a, b) or _update(a, b) for a, b in pairs)
    if isinstance(target, list):
        kept = [a if _same(a, b) or _update(a, b) else b for a, b in zip(target, source, strict=False)]
        target[:] = kept + source[len(kept) :]
    elif isinstance(target, dict):
        merged = {
            key: target[key] if key in target and (_same(target[key], new) or _update(target[key], new)) else new
            for key, new in source.items()
        }
        target.clear()
        target.update(merged)
    elif isinstance(target, set):
        target.clear()
        target.update(source)
    elif isinstance(target, bytearray):
        target[:] = source
    elif hasattr(target, "__dict__") and not callable(target) and "_value_" not in vars(target):  # nor an enum
        return _update(vars(target), vars(source))
    else:
        return False
    return True


def _same(a: Any, b: Any) -> bool:
    with suppress(values.Unstorable):
        return not _differ(values.dump(a), values.dump(b))
    return False


def wrap(function: Any, wanted: Callable[[Run], bool] | None = None) -> Any:
    """A function of the same kind that is a boundary in every run, or in those that `wanted` accepts."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, wanted))
    if isinstance(function, property):
        return function.getter(wrap(function.fget, wanted))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a boundary must be a function or a method, not {function!r}")
    wrapper = intercept(function, _Function(function, wanted).begin)
    for name in ("cache_info", "cache_clear"):
        if hasattr(function, name):
            setattr(wrapper, name, getattr(function, name))
    setattr(wrapper, MARK, True)
    return wrapper
