"""Which of a function's arguments are the model's, and which are a framework's or the program's."""

import inspect
import json
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dejarun._providers.offered_tools import UNLISTED

_INJECTED = ("Context", "ContextWrapper", "Runtime", "Manager", "ManagerForToolRun")  # how such classes' names end
_MANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def signature_of(function: Any) -> inspect.Signature | None:
    """The signature, if there is one. Deferred annotations are not evaluated: they may name what does not exist."""
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.STRING)
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def accepts(function: Any, fields: Collection[str]) -> bool:
    """Whether a function could be the tool whose schema has these fields."""
    if (signature := signature_of(function)) is None:
        return False
    parameters = [each for name, each in signature.parameters.items() if name not in ("self", "cls")]
    if any(each.kind in _MANY for each in parameters) or {each.name for each in parameters} >= set(fields):
        return True
    if len(parameters) == len(fields) and any(each.name in fields for each in parameters):
        return True  # it names some of them otherwise
    return 1 <= len(parameters) <= 2  # it may take them all in one, beside a context


def chosen(
    signature: inspect.Signature | None, fields: Collection[str] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """The arguments by name, or None if the call does not fit. `fields` is None where no schema is known."""
    if signature is None:
        return {**kwargs, **({"args": args} if args else {})}
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return None
    given: dict[str, Any] = {}
    for name, value in bound.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            given |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            given |= {f"{name}{index}": item for index, item in enumerate(value)}
        elif name not in ("self", "cls"):
            given[name] = value
    named = {name: value for name, value in given.items() if name in (fields or ())}
    rest = {name: value for name, value in given.items() if not type(value).__name__.endswith(_INJECTED)}
    if fields is None:
        return rest
    if fields is UNLISTED:
        return {name: value for name, value in rest.items() if _is_json(value)}
    if named or not fields or not signature.parameters.keys().isdisjoint(fields):
        if signature.parameters.keys() >= set(fields) or any(p.kind in _MANY for p in signature.parameters.values()):
            return named
        # A field has no parameter of its name, so the program may pass it under another.
        return {name: value for name, value in given.items() if name in named or _is_json(value)}
    for value in rest.values():
        if (unpacked := _unpacked(value)) is not None and unpacked.keys() <= set(fields):
            return unpacked
    return {name: value for name, value in rest.items() if name not in ("config", "run_manager", "callbacks")}


def _is_json(value: Any, depth: int = 8) -> bool:
    if type(value) in (list, dict):
        items = value.values() if type(value) is dict else value
        return depth > 0 and all(_is_json(item, depth - 1) for item in items)
    return value is None or type(value) in (str, int, float, bool)


def _unpacked(value: Any) -> dict[str, Any] | None:
    """All the arguments, given as one: a dict, its JSON, a dataclass or a model."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    value = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return dict(value) if isinstance(value, dict) else None
