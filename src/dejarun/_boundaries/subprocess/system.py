"""The functions of `os` that start a child, or take its id or one of its pipes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from dejarun._boundaries.ambient.identity import real_id
from dejarun._boundaries.subprocess.child import Child, Children, pipe_at
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.seam import TYPED
from dejarun._errors import USE_A_BOUNDARY
from dejarun._patching.patch import replace

_NO_SHELL = 127 << 8  # what C's `system` returns if the shell cannot be started


def install(module: ModuleType) -> None:
    if module is not os:
        return _patch_fork_exec(module)
    _patch_system()
    _patch_descriptors()
    for name in ("kill", "killpg"):
        _patch_signal(name)
    for name in ("getpgid", "getsid", "sched_getscheduler"):
        if hasattr(os, name):
            _patch_question(name)
    _patch_priority_question()
    _patch_waitpid()
    for name in ("wait", "wait3", "wait4", "waitid"):
        if hasattr(os, name):
            _patch_other_wait(name)


def _child(pid: int) -> Child | None:
    lane = here()
    return None if lane is None else lane.run.state(Children).by_pid.get(abs(pid))


def _patch_system() -> None:
    real = os.system

    def system(command: Any) -> int:
        if here() is None:
            return real(command)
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

    replace(os, "system", system)


def _patch_fork_exec(module: ModuleType) -> None:
    """It raises no audit event, and some libraries call it themselves: joblib's default backend, for one."""
    real = module.fork_exec

    def fork_exec(*args: Any) -> Any:
        if (lane := here()) is not None:
            cure = f'{USE_A_BOUNDARY}; with joblib, `backend="threading"` is captured'
            lane.run.uncaptured("a process started by a library's own means", cure)
        return real(*args)

    replace(module, "fork_exec", fork_exec)


def _patch_descriptors() -> None:
    real_read, real_write = os.read, os.write

    def read(fd: int, size: int, /) -> bytes:
        return real_read(fd, size) if (pipe := pipe_at(fd)) is None else pipe.read(size)

    def write(fd: int, data: Any, /) -> int:
        return real_write(fd, data) if (pipe := pipe_at(fd)) is None else pipe.write(bytes(memoryview(data)))

    replace(os, "read", read)
    replace(os, "write", write)


def _patch_signal(name: str) -> None:
    real = getattr(os, name)

    def send(pid: int, number: int, /) -> None:
        if (child := _child(pid)) is None:
            real(pid, number)
        else:
            child.signal(number, lambda: real(pid, number))

    replace(os, name, send)


def _ask(name: str, pid: int, real: Callable[[int], Any]) -> Any:
    return real(real_id(pid)) if (child := _child(pid)) is None else child.ask(name, lambda: real(pid))


def _patch_question(name: str) -> None:
    real = getattr(os, name)

    def ask(pid: int) -> Any:
        return _ask(name, pid, real)

    replace(os, name, ask)


def _patch_priority_question() -> None:
    real = os.getpriority

    def getpriority(which: int, who: int) -> Any:
        return real(which, who) if which == os.PRIO_USER else _ask("getpriority", who, lambda pid: real(which, pid))

    replace(os, "getpriority", getpriority)


def _patch_waitpid() -> None:
    real = os.waitpid

    def waitpid(pid: int, options: int, /) -> Any:
        if (child := _child(pid)) is None:
            if pid <= 0:
                _report_wait("waitpid")
            return real(pid, options)
        result = child.ask("waitpid", lambda: real(pid, options), TYPED, last=_has_ended)
        if _has_ended(result):
            child.ended(os.waitstatus_to_exitcode(result[1]))
        return result

    replace(os, "waitpid", waitpid)


def _has_ended(result: tuple[int, int]) -> bool:
    return result[0] != 0 and (os.WIFEXITED(result[1]) or os.WIFSIGNALED(result[1]))


def _patch_other_wait(name: str) -> None:
    real: Callable[..., Any] = getattr(os, name)

    def wait(*args: Any, **kwargs: Any) -> Any:
        _report_wait(name)
        return real(*args, **kwargs)

    replace(os, name, wait)


def _report_wait(name: str) -> None:
    if (lane := here()) is not None and any(c.status is None for c in list(lane.run.state(Children).by_pid.values())):
        lane.run.uncaptured(
            f"a wait for a child by `os.{name}`", f"wait with the child's own methods, or {USE_A_BOUNDARY}"
        )
