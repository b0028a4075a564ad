"""The functions of `os` that start a child, or take its id or one of its pipes."""

import _signal  # type: ignore[import-not-found]
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.subprocess.child import Child, Children, pipe_at
from dejarun._engine import context
from dejarun._errors import USE_A_BOUNDARY, BoundaryCure, or_a_boundary
from dejarun._seal.tripwires.processes import real_id
from dejarun.ext import TYPED, Lane, patch_method

_NO_SHELL = 127 << 8  # what C's `system` returns if the shell cannot be started


def install(module: ModuleType) -> None:
    if module is not os:
        patch_method(module, "fork_exec")(_fork_exec)  # of `_posixsubprocess`, checked against CPython 3.11 to 3.14
        return
    patch_method(os, "system")(_system)
    patch_method(os, "read")(_read)
    patch_method(os, "write")(_write)
    patch_method(os, "getpriority")(_getpriority)
    patch_method(os, "waitpid")(_waitpid)
    for names, patch in (
        (("kill", "killpg"), _signal_process),
        (("getpgid", "getsid", "sched_getscheduler"), _ask),
        (("wait", "wait3", "wait4", "waitid"), _wait_for_any),
    ):
        for name in filter(vars(os).__contains__, names):
            patch_method(os, name)(partial(patch, name))


def _child(lane: Lane, pid: int) -> Child | None:
    return lane.run.state(Children).by_pid.get(abs(pid))


def _system(lane: Lane, real: Any, command: Any) -> int:
    import subprocess

    try:
        process = subprocess.Popen(os.fspath(command), shell=True, close_fds=False, restore_signals=False)
    except OSError:  # such as a command that is too long
        return _NO_SHELL
    with ExitStack() as restore:
        # As in C, the keyboard's signals are for the child alone. Only the main thread may say so.
        with context.passthrough(), suppress(ValueError):
            for number in (_signal.SIGINT, _signal.SIGQUIT):
                if (previous := _signal.getsignal(number)) is not None:
                    _signal.signal(number, _signal.SIG_IGN)
                    restore.callback(_signal.signal, number, previous)
        code = process.wait()
    return -code if code < 0 else code << 8


def _fork_exec(lane: Lane, real: Any, *args: Any) -> Any:
    """Report a use of it. It raises no audit event, and some libraries call it themselves, as joblib's backend does."""
    cure = BoundaryCure(f'{USE_A_BOUNDARY}; with joblib, `backend="threading"` is captured')
    lane.run.uncaptured("a process started by a library's own means", cure)
    return real(*args)


def _read(lane: Lane, real: Any, fd: int, size: int, /) -> Any:
    return real(fd, size) if (pipe := pipe_at(fd)) is None else pipe.read(size)


def _write(lane: Lane, real: Any, fd: int, data: Any, /) -> Any:
    return real(fd, data) if (pipe := pipe_at(fd)) is None else pipe.write(bytes(memoryview(data)))


def _signal_process(name: str, lane: Lane, real: Any, pid: int, number: int, /) -> Any:
    child = _child(lane, pid)
    return real(pid, number) if child is None else child.signal(number, lambda: real(pid, number))


def _ask(name: str, lane: Lane, real: Callable[[int], Any], pid: int) -> Any:
    return real(real_id(pid)) if (child := _child(lane, pid)) is None else child.ask(name, lambda: real(pid))


def _getpriority(lane: Lane, real: Any, which: int, who: int) -> Any:
    return real(which, who) if which == os.PRIO_USER else _ask("getpriority", lane, partial(real, which), who)


def _waitpid(lane: Lane, real: Any, pid: int, options: int, /) -> Any:
    if (child := _child(lane, pid)) is None:
        return real(pid, options) if pid > 0 else _wait_for_any("waitpid", lane, real, pid, options)
    result = child.ask("waitpid", lambda: real(pid, options), TYPED, last=_has_ended)
    if _has_ended(result):
        child.ended(os.waitstatus_to_exitcode(result[1]))
    return result


def _has_ended(result: tuple[int, int]) -> bool:
    return result[0] != 0 and (os.WIFEXITED(result[1]) or os.WIFSIGNALED(result[1]))


def _wait_for_any(name: str, lane: Lane, real: Any, *args: Any, **kwargs: Any) -> Any:
    if any(child.status is None for child in list(lane.run.state(Children).by_pid.values())):
        cure = or_a_boundary("wait with the child's own methods")
        lane.run.uncaptured(f"a wait for a child by `os.{name}`", cure)
    return real(*args, **kwargs)
