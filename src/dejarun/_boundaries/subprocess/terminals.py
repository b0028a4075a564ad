"""Terminals: a child that is forked onto a new one, as pexpect's are, and the settings of the program's own."""

import os
import posix
import sys
from contextlib import suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from dejarun._boundaries.subprocess import command, descriptors
from dejarun._boundaries.subprocess.child import Children
from dejarun._engine import callers, context
from dejarun._patching.patch import replace
from dejarun.ext import TYPED, Call, Lane, NotOnTape, here, patch_method


def install(module: ModuleType) -> None:
    if module is os:
        _patch_fork()
        patch_method(os, "isatty")(_isatty)
    else:
        for name in ("tcgetattr", "tcsetattr", "tcgetwinsize", "tcdrain", "tcflush"):
            patch_method(module, name)(partial(_setting, name))


def _patch_fork() -> None:
    real = os.forkpty

    def forkpty() -> tuple[int, int]:
        if (lane := here()) is None or lane.run.rules < 2:
            return real()
        caller = sys._getframe(1)
        while caller.f_code.co_name == "fork" and caller.f_back is not None:  # `pty.fork`
            caller = caller.f_back
        words, options = _command_of(caller)
        child, ours = command.begin(lane, words, False, options, ()), -1
        if callers.owner(caller) == callers.USER:
            with context.passthrough():
                from dejarun._boundaries.subprocess import own_code
            own_code.check_file(lane.run, caller.f_code.co_filename)

        def start() -> int:
            nonlocal ours
            pid, ours = real()
            return pid

        child.start(start)
        if context.forked(lane.run):
            return 0, ours
        if not child.is_real:
            with context.passthrough():
                ours, theirs = os.openpty()
                posix.close(theirs)
        descriptors.share_all(child)
        lane.run.state(Children).keep(child, "terminal", ours)
        return child.pid, ours

    replace(os, "forkpty", forkpty)


def _command_of(caller: FrameType) -> tuple[list[Any], dict[str, Any]]:
    """What a fork is for, from the arguments of the function that makes it: its words, and its `cwd` and `env`.

    What the child goes on to run cannot be used, since a replay has no child.
    """
    code = caller.f_code
    given = {name: caller.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    options = {"cwd": given.pop("cwd", None), "env": given.pop("env", None)}
    items = (item for value in given.values() for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, str | bytes | os.PathLike)] or [code.co_name], options


def _isatty(lane: Lane, real: Any, fd: int, /) -> Any:
    return real(fd) if fd != 0 else bool(lane.run.fact("machine", "descriptor 0 is a terminal", lambda: real(0)))


def _setting(name: str, lane: Lane, real: Any, file: Any, /, *args: Any) -> Any:
    """A function of `termios`. A replay may have no terminal for its input, and leaves alone one that it has."""
    if (which := descriptors.name_of(file)) is not None:
        with suppress(NotOnTape):
            call = Call("machine", name, {"op": name, "about": [which]}, numbered=False, optional=True)
            return lane.cross(call, lambda: real(file, *args), TYPED)
    return real(file, *args)
