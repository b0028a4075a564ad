"""Finds the code behind the tools that a model is offered, among the objects that are alive."""

import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from dejarun._boundaries.functions.tools.arguments import accepts
from dejarun._engine import callers
from dejarun._patching.patch import live_objects

_SPELLINGS = ("{}", "_{}", "tool_{}", "_tool_{}", "{}_tool", "handle_{}", "_handle_{}", "do_{}", "run_{}", "execute_{}")
_METHODS = ("_run", "_arun", "forward", "execute", "run", "arun", "call", "acall", "invoke", "handle", "__call__")
_OF_LIBRARY_TOOLS = _METHODS[:3]
_DEPTH = 4  # of closures and attributes between a tool object and its function


class Found(NamedTuple):
    name: str
    function: Any
    by_instance: bool  # a method that serves whichever tool its `self` is


def is_own(function: Any) -> bool:
    """Whether this is the user's function, or a decorator's wrapper of the same kind around one."""
    if type(function) is not FunctionType:
        return False
    inner = inspect.unwrap(function)
    file = getattr(inner, "__globals__", {}).get("__file__")
    if type(inner) is not FunctionType or not (
        callers.owner_of(file) == callers.USER if file else inner.__module__ == "__main__" or is_from_exec(inner)
    ):
        return False
    kinds = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    return bool(function.__code__.co_flags & kinds) or not inner.__code__.co_flags & kinds


def is_from_exec(function: FunctionType) -> bool:
    """Whether a function's source was run in a namespace of its own, and it is there still.

    Libraries make methods that way too, as `dataclasses` does, but they take them out of it or give them a module.
    """
    has_a_module = function.__module__ != "builtins" and function.__module__ in sys.modules
    return function.__globals__.get(function.__name__) is function and not has_a_module


def name_of(tool: Any) -> Any:
    """The name of a tool object, however its framework keeps it."""
    try:
        return getattr(tool, "name", None) or getattr(getattr(tool, "metadata", None), "name", None)
    except Exception:
        return None


def _is_tool_class(cls: type) -> bool:
    name = type.__getattribute__(cls, "__name__")
    if any(word in name for word in ("Tool", "Function", "Skill", "Action")):
        return not issubclass(cls, type)
    bases = type.__getattribute__(cls, "__mro__")[:-1]
    methods = (vars(base).get(method) for base in bases for method in vars(base).keys() & _METHODS)
    return any(base.__name__.endswith("Tool") for base in bases) or any(map(is_own, methods))


def _plain(value: Any) -> Any:
    while type(value) in (MethodType, partial, staticmethod, classmethod):
        value = value.func if type(value) is partial else value.__func__
    return value


def _held(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return gc.get_referents(*value.__closure__ or ())  # what its cells hold
    try:
        return list(object.__getattribute__(value, "__dict__").values()) if callable(value) else []
    except AttributeError:
        return []


def _inside(tool: Any, fields: Collection[str]) -> list[FunctionType]:
    """The user's functions that a tool object holds, at the least depth at which there are any."""
    level = [
        value
        for name, value in getattr(tool, "__dict__", {}).items()
        if any(word in name for word in ("func", "fn", "coroutine", "invoke", "handler", "call", "impl", "forward"))
        and not any(word in name for word in ("error", "callback", "approval"))
    ]
    for _ in range(_DEPTH):
        level = [_plain(value) for value in level if not isinstance(value, type)]
        if own := [value for value in level if is_own(value) and accepts(value, fields)]:
            return own
        level = [held for value in level for held in _held(value)]
    return []


def _of_object(name: str, tool: Any, fields: Collection[str]) -> Iterator[Found]:
    if inside := _inside(tool, fields):
        yield from (Found(name, function, False) for function in inside)
        return
    methods = {method: inspect.getattr_static(type(tool), method, None) for method in _METHODS}
    own = [method for method in methods.values() if is_own(method)]
    for method in own or [methods[method] for method in _OF_LIBRARY_TOOLS]:
        if type(method) is FunctionType:
            yield Found(name, method, True)


def find(tools: dict[str, Collection[str]]) -> list[Found]:
    """Find the functions of `tools`, which has each name with its schema's fields. A branch of an `if` is none."""
    spelled = {form.format(name.replace("-", "_")): name for form in reversed(_SPELLINGS) for name in tools}
    by_type: defaultdict[type, list[Any]] = defaultdict(list)
    for each in live_objects():
        by_type[type(each)].append(each)

    by_name: dict[str, list[FunctionType]] = {}
    for each in by_type.pop(FunctionType, ()):
        if each.__name__ in spelled and is_own(each):
            by_name.setdefault(each.__name__, []).append(each)
    names = tools.keys()
    tables = [each for each in by_type.pop(dict, ()) if not names.isdisjoint(each.keys())]
    in_tables = [(name, _plain(table.get(name))) for table in tables for name in names]
    candidates = (each for cls, instances in by_type.items() if _is_tool_class(cls) for each in instances)
    objects = [(name, each) for each in candidates if type(name := name_of(each)) is str and name in tools]

    found = [each for name, tool in objects for each in _of_object(name, tool, tools[name])]
    held = {id(each.function) for each in found}
    found += [Found(name, f, False) for name in tools for f in by_name.get(name, ()) if id(f) not in held]
    for guesses in (
        in_tables,
        [(name, function) for spelling, name in spelled.items() for function in by_name.get(spelling, ())],
    ):
        known = {each.name for each in found if each.by_instance or accepts(each.function, tools[each.name])}
        found += [Found(name, function, False) for name, function in guesses if name not in known and is_own(function)]
    found = [each for each in found if each.by_instance or accepts(each.function, tools[each.name])]
    # A function that serves several tools cannot say which of them was called.
    served: dict[FunctionType, set[str]] = {}
    for each in found:
        served.setdefault(each.function, set()).add(each.name)
    return [each for each in dict.fromkeys(found) if each.by_instance or len(served[each.function]) == 1]
