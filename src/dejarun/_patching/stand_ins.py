"""Patches for the interpreter's own functions, beside `patch_method`."""

from __future__ import annotations

from collections.abc import Callable, Sized
from functools import update_wrapper
from types import BuiltinFunctionType, ModuleType
from typing import Any

from dejarun._engine import context, pauses
from dejarun._patching.patch import _COROUTINE, Builtin, replace, set_on_type


def _put(owner: Any, name: str, function: Callable[..., Any]) -> None:
    update_wrapper(function, real := getattr(owner, name))
    if isinstance(owner, ModuleType) and isinstance(real, BuiltinFunctionType | Builtin):
        replace(owner, name, function)
    else:
        set_on_type(owner, name, function)


def patch_builtin(module: ModuleType, name: str) -> Callable[[Callable[..., Any]], None]:
    """As `patch_method`, for a function that is written in C."""
    real, here = getattr(module, name), context.here

    def install(in_a_run: Callable[..., Any]) -> None:
        def function(*args: Any, **options: Any) -> Any:
            return real(*args, **options) if (lane := here()) is None else in_a_run(lane, real, *args, **options)

        _put(module, name, function)

    return install


def patch_unless_passing_through(owner: Any, name: str, *tables: Sized) -> Callable[[Callable[..., Any]], None]:
    """As `patch_method`, for a patch that also sees code which is in no run. It takes the real function, and no lane.

    A call in `passthrough` goes straight to the real function, unless a debugger's expression makes it.

    Args:
        tables: While any of these has an entry, the patch sees such a call too.
    """
    real, passing, beside = getattr(owner, name), context.PASSTHROUGH.get, pauses.BESIDE.get  # held for use at exit

    def install(patch: Callable[..., Any]) -> None:
        def blocking(*args: Any, **options: Any) -> Any:
            if passing() and beside() is None and not any(tables):
                return real(*args, **options)
            return patch(real, *args, **options)

        async def awaited(*args: Any, **options: Any) -> Any:
            return await blocking(*args, **options)

        is_async = getattr(getattr(real, "__code__", None), "co_flags", 0) & _COROUTINE
        _put(owner, name, awaited if is_async else blocking)

    return install
