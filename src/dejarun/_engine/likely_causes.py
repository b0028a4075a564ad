"""Guesses which function made an unchanged program diverge: one that uses native code, whose work no tape holds.

Such code may give its results in a random order, or read a clock of its own. By the time that shows, the function has
returned. So this looks for the program's functions that use a native package, and prefers those near the present call.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from dejarun._engine import culprits, frames, native_modules

if TYPE_CHECKING:
    from dejarun._engine.account import Account
    from dejarun._engine.run import Run

_MOST = 3


class NativeCalls:
    """What a replay's watcher has seen of native code. A run's state."""

    def __init__(self, run: Run) -> None:
        self.functions: dict[str, None] = {}  # that used a file, the latest last
        self.collect: Any = list  # hears the watcher out, and gives the lines that tell what it has refused


def explain(run: Account, details: list[str]) -> list[str]:
    """Further lines for a divergence, of which `details` are told already."""
    calls = run.state(NativeCalls)
    if refused := calls.collect():
        return ["", *refused]
    has_a_cause = run.is_edited() or run.changes.is_fork or any(line.startswith("Refused") for line in details)
    if has_a_cause or run.imported or not run.recording.complete:
        return []
    with suppress(Exception):  # a guess must not hide the divergence
        if likely := _likely(list(reversed(calls.functions)))[:_MOST]:
            return [
                "",
                f"The likely cause is {likely[0]}. It uses native code, whose order, clock and chance are on no tape.",
                *([f"Other functions that use native code: {', '.join(likely[1:])}"] if likely[1:] else []),
                "To record its result, put this under [tool.dejarun] in pyproject.toml, and record again:",
                f"  {culprits.line([*run.settings.boundaries, likely[0]])}",
            ]
    return []


def _likely(seen: list[str]) -> list[str]:
    native, program = native_modules.unpredictable_packages(), culprits.program_package()
    if not native:
        return seen
    running: list[CodeType] = []
    frame = sys._getframe().f_back
    while frame is not None:
        running += [frame.f_code] if frames.owner(frame) in (frames.USER, frames.LIBRARY) else []
        frame = frame.f_back
    called = {name for code in running for name in code.co_names}
    ranked = []
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or not isinstance(file := vars(module).get("__file__"), str):
            continue
        if frames.owner_of(os.path.abspath(file)) != frames.USER and module.__name__.partition(".")[0] != program:
            continue
        for function in _functions(module):
            if function.__code__ not in running and (uses := _uses(function, native - {program or ""})):
                name = f"{culprits.module_name(file)}:{function.__qualname__}"
                is_near = function.__name__ in called or name in seen
                ranked.append((not is_near, not culprits.gives_data(function.__qualname__), -uses, name))
    return list(dict.fromkeys([*(name for *_, name in sorted(ranked)), *seen]))


def _functions(module: ModuleType) -> Iterator[Any]:
    for value in list(vars(module).values()):
        for member in list(vars(value).values()) if isinstance(value, type) else [value]:
            function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            while type(function) is FunctionType and "__wrapped__" in vars(function):
                function = function.__wrapped__  # type: ignore[attr-defined]
            is_its_own = type(function) is FunctionType and function.__globals__ is vars(module)
            if is_its_own and "<" not in function.__qualname__:
                yield function


def _uses(function: FunctionType, native: set[str]) -> int:
    """How many of the names in a function's code are of a native package, or are methods of a class of one."""

    def is_native(value: object) -> bool:
        of_its_own = isinstance(value, type | FunctionType) or type(value) is type(len)
        module = value.__name__ if isinstance(value, ModuleType) else (value if of_its_own else type(value)).__module__
        return isinstance(module, str) and module.partition(".")[0] in native

    names, known = set(function.__code__.co_names), function.__globals__
    direct = sum(is_native(known[name]) if name in known else name in native for name in names)
    classes = [value for value in known.values() if isinstance(value, type) and is_native(value)]
    methods = {name for cls in classes for name in vars(cls) if not name.startswith("_")} - _COMMON_METHODS
    return direct + len(names & methods)


_COMMON_METHODS = {*dir(dict), *dir(list), *dir(str), *dir(set), "open", "close", "read", "write", "exists"}
