"""Seals the code that is in no run, and may still be working for a replayed block or test.

An older thread or task can be handed work in ways that nothing sees. So while a block replays, such bystanders reach
no other process and change no file. Their own process's listeners, and its main thread, are left alone. Work that
a replay is seen to hand over stays sealed after the replay has ended.
"""

from __future__ import annotations

import _socket
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

from dejarun._engine import callers, context
from dejarun._engine.paths import is_within
from dejarun._engine.run import Run

replays: list[Run] = []  # whose code is running now
throwaway: set[str] = set()  # folders that exist only for this process's tests
temporary: set[str] = set()  # names that `tempfile` made up for a sealed import
imports: Imports | None = None  # while pytest collects tests
HANDED_OVER: ContextVar[bool] = ContextVar("dejarun.handed_over", default=False)  # the caller does a replay's work
lingering = False  # the latest test was replayed, and may have handed work on
_UNTAPED: ContextVar[tuple[str, list[Refused]] | None] = ContextVar("dejarun.untaped", default=None)
_OWNS_BLOCKS = "_dejarun_owns_blocks"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::", "")


class Refused(PermissionError):
    """Work beside a replay, or work that outlived it, tried to reach the world."""


class Imports(Protocol):
    """Judges what modules do as they are imported."""

    def is_sealed(self) -> bool: ...
    def allows(self, verb: str, subject: Any) -> bool: ...
    def refuse(self, what: str) -> str: ...


def import_may(verb: str, subject: Any) -> bool:
    return imports is not None and imports.allows(verb, subject)


def is_replayed() -> bool:
    """Whether the caller is part of a replay that its process outlives."""
    if (lane := context.here()) is not None:
        return bool(replays) and lane.run.replaying
    return bool(imports or _UNTAPED.get()) and is_sealed()


def run_sealed(work: Callable[..., object], *args: Any) -> None:
    """Do what a replay has handed over."""
    token = HANDED_OVER.set(True)
    try:
        with context.passthrough(False):
            work(*args)
    finally:
        HANDED_OVER.reset(token)


def excuse_caller() -> None:
    """Mark this thread or task as one that runs blocks of its own, and so is nobody's worker."""
    setattr(context.current_task() or context.thread, _OWNS_BLOCKS, True)


@contextmanager
def untaped(why: str, refusals: list[Refused]) -> Iterator[None]:
    """Seal the caller itself. `why` ends the message of each refusal, which is added to `refusals`."""
    previous = _UNTAPED.get()
    _UNTAPED.set((why, refusals))
    try:
        yield
    finally:
        _UNTAPED.set(previous)


def is_sealed(libraries_too: bool = True) -> bool:
    """Whether the caller is a bystander. Without `libraries_too`, only one that runs the project's code counts."""
    is_a_time = replays or lingering or imports or _UNTAPED.get() or HANDED_OVER.get()
    if not is_a_time or context.PASSTHROUGH.get() or context.here() is not None:
        return False
    if imports is not None or HANDED_OVER.get():
        return imports is None or HANDED_OVER.get() or imports.is_sealed()
    task, threading = context.current_task(), sys.modules.get("threading")
    if _UNTAPED.get() and (threading is None or threading.current_thread() is threading.main_thread()):
        return True
    if not (replays or lingering) or threading is None or hasattr(task or context.thread, _OWNS_BLOCKS):
        return False
    thread = threading.current_thread()
    if hasattr(thread, "is_pydev_daemon_thread") or (thread is threading.main_thread() and not (task and replays)):
        return False
    return bool(libraries_too and replays) or callers.user_frame() is not None


def refuse(what: str) -> Refused:
    """The error for a bystander. The replays that are running report it as drift."""
    if imports is not None:
        return Refused(imports.refuse(what))
    if (sealed := _UNTAPED.get()) is not None:
        why, refusals = sealed
        error = Refused(f"dejarun refused {what}: {why}")
        if not (callers.importing() or _is_probing_the_system()):
            refusals.append(error)
        return error
    for run in list(replays):
        run.drift("refused", what, f"a thread or task from before the replay was refused {what}")
    return Refused(
        f"dejarun refused {what}: this thread or task is older than a replay that it may be working for. Start it "
        "inside the block or test, or hand it its work through a `queue.Queue`, and record again"
    )


def _is_probing_the_system() -> bool:
    """Whether the standard library is running a command such as `uname` or `ldconfig`. It copes without them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in ("platform", "ctypes.util", "uuid"):
        frame = frame.f_back
    return frame is not None


def is_throwaway(path: str) -> bool:
    return any(is_within(path, folder) for folder in throwaway)


def is_temporary(path: str) -> bool:
    return any(is_within(path, folder) for folder in (*throwaway, *temporary))


def open_descriptors() -> dict[int, os.stat_result]:
    """The status of each descriptor of this process."""
    found = {}
    with context.passthrough():
        for fd in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # the listing's own has been closed
                found[fd] = os.fstat(fd)
    return found


def is_own_listener(address: object) -> bool:
    """Whether this process itself listens at a loopback address, as a test's stand-in server does."""
    if not isinstance(address, tuple) or address[0] not in _LOOPBACK:
        return False
    with context.passthrough():
        for fd, status in open_descriptors().items():
            with suppress(OSError):
                if stat.S_ISSOCK(status.st_mode) and _port_listened_at(fd) == address[1]:
                    return True
    return False


def _port_listened_at(fd: int) -> int | None:
    with borrowed_socket(fd) as sock:
        address = sock.getsockname()
        is_listening = isinstance(address, tuple) and sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ACCEPTCONN)
        return address[1] if is_listening else None


@contextmanager
def borrowed_socket(fd: int) -> Iterator[_socket.socket]:
    """An object through which to ask about a socket that belongs to other code."""
    sock = _socket.socket.__new__(_socket.socket)
    # Told that it does not block, the object leaves the descriptor's own mode as it is.
    _socket.socket.__init__(sock, -1, _socket.SOCK_STREAM | getattr(_socket, "SOCK_NONBLOCK", 0), -1, fd)
    try:
        yield sock
    finally:
        sock.detach()
