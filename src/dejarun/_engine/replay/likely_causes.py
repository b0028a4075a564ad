"""Guesses which function made an unchanged program diverge: one that uses native code, whose work no tape holds.

Such code may give its results in a random order, or read a clock of its own. By the time that shows, the function has
returned. So this looks for the program's functions that use a native package, and prefers those near the present call.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from dejarun._engine import callers, culprits, native_modules
from dejarun._engine.culprits import Frame
from dejarun._tape.records import WITHHELD

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._engine.run import Run
    from dejarun._engine.seam import Reason

_MOST = 3
_CALLS_BACK = ("/asyncio/events.py", "/_engine/order/loops.py", "/asyncio/runners.py")
_COROUTINE = 0x80  # of a code object's flags


class NativeCalls:
    """What a replay's watcher has seen of native code. A run's state."""

    def __init__(self, run: Run) -> None:
        self.functions: dict[str, None] = {}  # that used a file, the latest last
        self.collect: Callable[[], list[str]] = list  # hears the watcher out, and tells what it has refused
        self.has_a_store_open: Callable[[], bool] = bool


def explain(run: Player, reason: Reason) -> list[str]:
    """Further lines for a divergence."""
    calls = run.state(NativeCalls)
    if refused := calls.collect():
        return ["", *refused]
    if withheld := run.facts(WITHHELD):
        return ["", *(f"A possible cause: {note}" for note in withheld)]
    has_a_cause = run.is_edited() or run.changes.is_fork or reason in ("refused", "stall")
    if has_a_cause or run.imported or not run.recording.complete:
        return []
    packages = {library.partition(".")[0] for library in dict(run.settings.adapters)}
    adapted = {*packages, *(f"_{package}" for package in packages)}  # their work is on the tape
    with suppress(Exception):  # a guess must not hide the divergence
        suspects = _likely(list(reversed(calls.functions)), adapted)
        if likely := [name for name in suspects if name not in run.settings.boundaries][:_MOST]:
            return [
                "",
                f"The likely cause is {likely[0]}. It uses native code, whose order, clock and chance are on no tape.",
                *([f"Other functions that use native code: {', '.join(likely[1:])}"] if likely[1:] else []),
                "To record its result, put this under [tool.dejarun] in pyproject.toml, and record again:",
                f"  {culprits.line([*run.settings.boundaries, likely[0]])}",
            ]
    return []


def _likely(seen: list[str], adapted: set[str]) -> list[str]:
    if not (native := native_modules.unpredictable_packages() - adapted):
        return seen
    frames = callers.outward(sys._getframe())
    running = [frame.f_code for frame in frames if callers.owner(frame) in (callers.USER, callers.LIBRARY)]
    called = {name for code in running for name in code.co_names}
    ranked = []
    for name, code, uses in _users(native):
        if code not in running:
            is_near = code.co_name in called or name in seen
            ranked.append((not is_near, not culprits.gives_data(code.co_qualname), -uses, name))
    return list(dict.fromkeys([*(name for *_, name in sorted(ranked)), *seen]))


def awaiting(run: Run, among: list[Frame]) -> list[Frame]:
    """The frames to blame for what native code did. A loop's callback or a native worker has none of the program's,
    so for those this guesses the coroutine that was waiting."""
    own = list(takewhile(lambda frame: not frame.file.endswith(_CALLS_BACK), among))
    if any(map(culprits.is_of_the_program, own)):
        return among
    native = native_modules.unpredictable_packages()
    ranked = [
        (
            not culprits.gives_data(code.co_qualname),
            -uses,
            Frame(code.co_filename, code.co_qualname, code.co_firstlineno),
        )
        for name, code, uses in _users(native & set(map(culprits.package_of, own)) or native)
        if code.co_flags & _COROUTINE and name not in run.settings.boundaries
    ]
    return [min(ranked)[-1]] if ranked else among


def _users(native: set[str]) -> Iterator[tuple[str, CodeType, int]]:
    """Each function of the program that uses one of these packages: its name, its code, and how often it does."""
    program = culprits.program_package()
    for module in list(sys.modules.values()):
        if (file := culprits.file_of(module)) is None:
            continue
        if callers.owner_of(os.path.abspath(file)) == callers.USER or module.__name__.partition(".")[0] == program:
            for function in _functions(module):
                if uses := _uses(function, native - {program or ""}):
                    yield f"{culprits.module_name(file)}:{function.__qualname__}", function.__code__, uses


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
