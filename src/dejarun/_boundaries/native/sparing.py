"""Keeps the watcher's filter from slowing or harming what is not native code: imports, `os` and child processes."""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _thread
import os
import posix
import re
import sys
import types
import warnings
from _queue import SimpleQueue
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any

from dejarun._boundaries.files.patching import underlying
from dejarun._boundaries.native.interrupted import repeated, watchers
from dejarun._engine import context, culprits
from dejarun._native.kernel import UNWATCHED
from dejarun._patching.import_hook import when_imported
from dejarun._patching.patch import replace

_INTERRUPTIBLE = (
    "listdir", "scandir", "access", "readlink", "mkdir", "rmdir", "remove", "unlink", "rename", "replace", "chmod",
    "utime", "link", "symlink", "truncate",
)  # fmt: skip
_FORK_WARNING = ("ignore", re.compile(r"This process .* is multi-threaded, use of fork"), DeprecationWarning, None, 0)
_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
_unfiltered: tuple[int, int] | None = None  # the thread's id, and the generation of the process that has it


def spare_python(on_fork: Callable[[], object]) -> None:
    """Spare Python's own calls. `on_fork` is called when Python makes a child that inherits the filter."""
    _spare_imports()
    _spare_os()
    watchers.append(os.getpid())
    os.register_at_fork(before=on_fork)
    if _unfiltered is not None:
        os.register_at_fork(before=_excuse_our_thread)
        for name in ("posix_spawn", "posix_spawnp", "system"):
            _move(name, os)
        when_imported("_posixsubprocess", partial(_move, "fork_exec"))
        when_imported("subprocess", partial(_move, "_fork_exec"))
        when_imported("ptyprocess.ptyprocess", _move_terminals)


def _spare_imports() -> None:
    """Let imports, which make many calls, pass the filter. Checked against CPython 3.11 to 3.14."""
    machinery: Any = sys.modules["_frozen_importlib_external"]
    get_data, stat, open_file = machinery.FileLoader.get_data, posix.stat, posix.open

    def path_stat(path: str) -> os.stat_result:
        return stat(path, dir_fd=UNWATCHED if path[:1] == "/" else None)

    def read(self: Any, path: Any) -> bytes:
        if type(path) is not str or not path.endswith(".pyc") or path[0] != "/":
            return get_data(self, path)  # type: ignore[no-any-return]
        with _io.FileIO(open_file(path, os.O_RDONLY, dir_fd=UNWATCHED)) as file:
            return file.readall()

    machinery._path_stat, machinery.FileLoader.get_data = path_stat, read


def _spare_os() -> None:
    real = posix.stat

    def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if dir_fd is None and type(path) is not int and str(path)[:1] == "/":
            return real(path, dir_fd=UNWATCHED, follow_symlinks=follow_symlinks)
        return repeated(real, path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)  # type: ignore[no-any-return]

    underlying["os.stat"] = stat
    for key in underlying.keys() & {f"os.{name}" for name in ("lstat", *_INTERRUPTIBLE)}:
        underlying[key] = partial(repeated, underlying[key])


def start_unfiltered_thread() -> None:
    """Start the thread that starts children. They would inherit the filter, under which `sudo` cannot work."""
    global _unfiltered

    def serve() -> None:
        context.thread.outside = True
        context.PASSTHROUGH.set(True)
        while True:
            _jobs.get()()

    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _unfiltered = _thread.start_new_thread(serve, ()), context.generation
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _excuse_our_thread() -> None:
    """Silence Python's warning of a fork beside other threads, if the only other is ours, which just waits."""
    filters: Any = warnings.filters
    with context.passthrough(), suppress(OSError):
        if _FORK_WARNING in filters:
            filters.remove(_FORK_WARNING)
        if _unfiltered and _unfiltered[1] == context.generation and len(posix.listdir("/proc/self/task")) == 2:
            filters.insert(0, _FORK_WARNING)


def _move(name: str, module: ModuleType) -> None:
    replace(module, name, _moved(getattr(module, name), takes_long=name == "system"))


def _move_terminals(module: ModuleType) -> None:
    """Move the whole of pexpect's `spawn`, since it forks, and a fork has the filter of its thread."""
    if isinstance(spawn := vars(getattr(module, "PtyProcess", object)).get("spawn"), classmethod):
        module.PtyProcess.spawn = classmethod(wraps(spawn.__func__)(_moved(spawn.__func__)))


def _moved(function: Callable[..., Any], takes_long: bool = False) -> Callable[..., Any]:
    """The same function, run on the thread that has no filter, for the caller's lane."""

    def moved(*args: Any, **kwargs: Any) -> Any:
        lane = context.here()
        if lane is not None and takes_long:  # its boundary uses `subprocess`
            return function(*args, **kwargs)
        caller: FrameType | None = sys._getframe()

        def within_the_run() -> Any:
            previous, token = context.enter(lane), culprits.ON_BEHALF_OF.set(caller)
            try:
                with context.passthrough(lane is None):
                    return function(*args, **kwargs)
            finally:
                culprits.ON_BEHALF_OF.reset(token)
                context.enter(previous)

        try:
            return unfiltered(partial(function, *args, **kwargs) if lane is None else within_the_run, takes_long)
        finally:
            caller = None  # a frame that refers to itself would keep the objects of all its callers alive

    return moved


@types.coroutine
def begun_unfiltered(coroutine: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Await what starts a child before it first suspends. Its loop stands still while that step is taken elsewhere."""
    steps = coroutine.__await__()
    resume = partial(unfiltered, partial(copy_context().run, steps.send, None))
    while True:
        try:
            waits_for = resume()
        except StopIteration as stop:
            return stop.value
        try:
            resume = partial(steps.send, (yield waits_for))
        except BaseException as error:
            resume = partial(steps.throw, error)


def unfiltered(action: Callable[[], Any], takes_long: bool = False) -> Any:
    """Call `action`, which starts a child, on a thread that has no filter but is otherwise like this one."""
    if _unfiltered is None or _unfiltered[0] == _thread.get_ident() or _unfiltered[1] != context.generation:
        return action()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
    cores, priority = posix.sched_getaffinity(0), posix.getpriority(os.PRIO_PROCESS, 0)
    outcome: list[Any] = []
    (done := _thread.allocate_lock()).acquire()

    def job() -> None:
        context.thread.outside = True
        with suppress(OSError):
            posix.sched_setaffinity(0, cores)
            posix.setpriority(os.PRIO_PROCESS, 0, priority)
        blocked = _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        try:
            outcome[:] = context.call_through(action), None
        except BaseException as error:
            outcome[:] = None, error
        _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
        done.release()

    # A child may ask to die with the thread that started it, so that is the lasting one where it can be.
    _jobs.put(partial(_thread.start_new_thread, job, ()) if takes_long else job)
    interruption = None
    while not outcome:  # the caller must not close the child's descriptors before it has them
        try:
            done.acquire()
        except BaseException as error:
            interruption = error
    try:
        if (failure := interruption or outcome[1]) is not None:
            raise failure
        return outcome[0]
    finally:  # an error leads back to this frame
        failure = interruption = None
        outcome.clear()
