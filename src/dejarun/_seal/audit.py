"""The audit hook, which sees what escaped the boundaries.

A recording reports it, and a replay diverges before it happens. Boundaries do their own real work on the live
side, where the hook is silent, except that a sealed process reaches no network and starts nothing even there.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from dejarun._engine import callers, context, pauses
from dejarun._engine.paths import is_within
from dejarun._engine.run import Run
from dejarun._seal import bystanders

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx")

_sealed: Run | None = None  # the replay that takes up this whole process
_scratch: str | None = None
_refused_at_teardown: set[str] = set()
# Where Landlock is in force these are left to it, so that removing a file that a replay never made fails as usual.
_OF_LANDLOCK = {"open", "sqlite3.connect", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}


@cache
def install() -> None:
    """Add the hook, which cannot be removed. Safe to repeat."""
    sys.addaudithook(_hook())


def watch(event: str, handler: Callable[..., None]) -> None:
    """Pass another audit event to `handler`. A second hook would slow every event."""
    _HANDLERS[event] = handler


def seal_process(run: Run, scratch: str, may_write: bool) -> dict[str, str]:
    """Shut the world out of this process for good, but for the folder `scratch`. Returns the report's `seal`."""
    from dejarun._seal import kernel

    global _sealed, _scratch
    _sealed, _scratch = run, scratch
    install()
    fences = kernel.enforce(None if may_write else scratch, offline=not run.goes_live, in_program=True)
    if not run.goes_live:
        _refused_at_teardown.update(_EFFECTS - (_OF_LANDLOCK if fences["files"] == "kernel" else set()))
    return fences


def _hook() -> Callable[[str, tuple[Any, ...]], None]:
    """Make the hook. It uses no global name, since finalizers still run when the interpreter has cleared those."""
    handlers, is_leaving, refused, writes = _HANDLERS, sys.is_finalizing, _refused_at_teardown, _WRITES
    error, descriptor = PermissionError, int

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event not in handlers:  # as nearly all are, such as each look at a frame
            return
        if not is_leaving():
            handlers[event](*args)
        elif event in refused and (event != "open" or (args[2] & writes and args[0].__class__ is not descriptor)):
            raise error(f"dejarun refused {event}: the replay is over")

    return hook


def _stop(run: Run, what: str) -> None:
    if run.finished:  # a finalizer or a daemon thread, after the verdict
        raise PermissionError(f"dejarun refused {what}: the replay is over")
    run.uncaptured(what)


def _reach(what: Callable[[], str], is_harmless_beside: Callable[[], bool] = bool) -> None:
    """Judge an attempt to touch the network or another process.

    Args:
        is_harmless_beside: Whether a bystander may do it.
    """
    lane = context.here()
    if lane is None and bystanders.is_sealed() and not is_harmless_beside():
        raise bystanders.refuse(what())
    if pauses.BESIDE.get() is not None:
        pauses.refuse(what())
    if (run := lane.run if lane else _sealed) is not None and not (lane is None and run.goes_live):
        with context.passthrough():
            description = what()
        if lane is None and run.state(pauses.Pauses).held:  # a thread that an expression started
            raise PermissionError(f"dejarun refused {description}: it is no part of the replay")
        if lane is None and run.is_request:
            raise PermissionError(f"dejarun refused {description}: background work is no part of a request's replay")
        _stop(run, description)


def address_text(address: Any) -> str:
    if isinstance(address, tuple) and len(address) > 1:
        return f"{_text(address[0])}:{address[1]}"
    return _text(address).replace("\0", "@")


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def connecting(address: object) -> None:
    def is_harmless() -> bool:  # an import is judged by what it sends
        return bystanders.imports is not None or bystanders.is_own_listener(address)

    _reach(lambda: f"a socket connection to {address_text(address)}", is_harmless)


def executing(sql: object, file: str = "") -> None:
    """Judge a statement that a driver is about to run outside every run."""
    if bystanders.imports is not None and not bystanders.import_may("execute", sql):
        _change("change the database", file) if file else _reach(lambda: "a statement that changes a database")


def using(what: Callable[[], str | None], sends: bool = True, is_a_socket: bool = False) -> None:
    """Judge an attempt to use a connection that it has, or a driver that raises no audit event.

    `what` gives None for a use that reaches nothing. A bystander may go on receiving, and a library's own thread may
    go on using its driver, as a notebook's kernel does.
    """
    is_watched = context.here() is not None or pauses.BESIDE.get() is not None
    if is_watched or (sends and bystanders.is_sealed(libraries_too=is_a_socket)):
        with context.passthrough():
            description = what()
        if description is not None:
            _reach(lambda: description)


def connection_to(peer: object) -> str | None:
    return f"a socket connection to {address_text(peer)}" if peer else None


def _send(_socket: object, address: object) -> None:
    if address is not None:
        _reach(lambda: f"a datagram to {address_text(address)}")


def _bind(_socket: object, address: object) -> None:
    # Binding port 0 only finds a free port, or shows that IPv6 works, as urllib3 does when imported.
    if not (isinstance(address, tuple) and len(address) > 1 and address[1] == 0):
        serving(address)


def serving(address: object) -> None:
    _reach(lambda: f"a server socket on {address_text(address)}", lambda: True)


def looking_up(host: object, *_: object) -> None:
    name = _text(host or "")
    if name not in ("", "localhost") and not is_numeric(name):
        asking_dns(name)


def is_numeric(host: str) -> bool:
    return ":" in host or all(part.isdigit() for part in host.split("."))


def asking_dns(host: object) -> None:
    _reach(lambda: f"a DNS look-up of {address_text(host)}", lambda: True)


def _start(program: object, words: object = None, *_: object) -> None:
    _reach(lambda: f"a new process, {_text(program)}", lambda: bystanders.import_may("start", words))


def _kill(pid: int, number: int) -> None:
    with context.passthrough():
        own = pid == os.getpid()
    if not own:
        signalling(number)


def changing_process(pid: int, what: str) -> None:
    """Judge an attempt to set something of a process. 0 is itself, and so is the id of any of its threads."""
    with context.passthrough():
        own = pid in (0, os.getpid()) or os.path.exists(f"/proc/self/task/{pid}")
    if not own:
        _reach(lambda: f"a change of another process's {what}")


def signalling(number: int) -> None:
    _reach(lambda: f"signal {int(number)} to another process")


def _change(verb: str, path: Any, folder: int | None = None, follow: bool = True) -> None:
    """Judge an attempt to change a file. Only a replay minds: a recording's changes are meant to be real."""
    lane = context.here()
    if lane is None and bystanders.is_sealed(libraries_too=False):
        _change_beside(verb, path, folder, follow)
    run = lane.run if lane else _sealed if _sealed is not None and _sealed.finished else pauses.BESIDE.get()
    if run is None or not run.replaying or (lane is not None and run.is_live(lane, "file")):
        return
    with context.passthrough():
        real = _resolve(path, folder, follow)
        if _is_harmless(verb, real, run.shadow):
            return
    pauses.refuse(what := f"an attempt to {verb} {run.paths.portable(real)}")
    _stop(run, what)


def _change_beside(verb: str, path: Any, folder: int | None, follow: bool) -> None:
    """Refuse a bystander's change, but to a library's caches and the folders that are made for tests."""
    with context.passthrough():
        real = _resolve(path, folder, follow)
        is_a_cache = "/." in real and "cache" in real.lower() and callers.calling_library() is not None
        if is_a_cache or callers.importing() or bystanders.is_temporary(real) or _is_harmless(verb, real, ""):
            return
        if bystanders.import_may(verb, real):
            return
        if verb == "write to" and os.path.isdir(real):  # `tempfile` opens a folder to get a file in it
            return
    raise bystanders.refuse(f"an attempt to {verb} {real}")


def is_harmless_device(path: str) -> bool:
    return path in _DEVICES or path.startswith(("/dev/pts/", "/dev/ttys"))


def _resolve(path: Any, folder: int | None, follow: bool) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/dev/fd/{path}")
    name = os.fsdecode(path)
    if folder is not None and folder >= 0:
        name = os.path.join(f"/dev/fd/{folder}", name)
    if follow:
        return os.path.realpath(name)
    parent, last = os.path.split(name.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _is_harmless(verb: str, path: str, shadow: str) -> bool:
    if any(folder and is_within(path, os.path.realpath(folder)) for folder in (shadow, _scratch, sys.pycache_prefix)):
        return True
    parent, name = os.path.split(path)
    if os.path.basename(parent) == "__pycache__" and ".pyc" in name:
        return True
    if verb == "make the folder":
        return name == "__pycache__" or os.path.lexists(path)
    if verb in ("write to", "truncate"):
        streams = (os.path.realpath(f"/dev/fd/{n}") for n in (1, 2))
        return is_harmless_device(path) or name.startswith(("pipe:[", "socket:[")) or path in streams
    return False


def _open(path: object, _mode: object, flags: int) -> None:
    if flags & _WRITES and not isinstance(path, int):
        _change("write to", path)


def _rename(source: object, target: object, source_folder: int, target_folder: int) -> None:
    _change("rename", source, source_folder, follow=False)
    _change("replace", target, target_folder, follow=False)


def _link(source: object, target: object, source_folder: int, target_folder: int) -> None:
    _change("link to", source, source_folder)  # a write through the new name would change the old file
    _change("make the link", target, target_folder, follow=False)


def _sqlite(database: object) -> None:
    name = _text(database)
    if name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
        if {"mode=memory", "mode=ro"} & set(query.split("&")):
            return
    if name not in ("", ":memory:"):
        _change("open the database", name)


_HANDLERS: dict[str, Callable[..., None]] = {
    "socket.connect": lambda _, address: connecting(address),
    "socket.sendto": _send,
    "socket.sendmsg": _send,
    "socket.bind": _bind,
    "socket.getaddrinfo": looking_up,
    "socket.gethostbyname": looking_up,
    "socket.gethostbyaddr": asking_dns,
    "socket.getnameinfo": asking_dns,
    "syslog.syslog": lambda *_: _reach(lambda: "a message to the system log"),
    "subprocess.Popen": _start,
    "os.posix_spawn": _start,
    "os.exec": _start,
    "os.system": lambda command: _start(f"by `os.system`: {_text(command)}"),
    **dict.fromkeys(("os.fork", "os.forkpty"), lambda: _reach(lambda: "a fork of the process")),
    "os.kill": _kill,
    "os.killpg": lambda _, number: _reach(lambda: f"signal {int(number)} to a process group"),
    "open": _open,
    "os.rename": _rename,
    "os.link": _link,
    "os.symlink": lambda _, path, folder: _change("make the link", path, folder, follow=False),
    "os.remove": lambda path, folder: _change("remove", path, folder, follow=False),
    "os.rmdir": lambda path, folder: _change("remove", path, folder, follow=False),
    "os.mkdir": lambda path, _, folder: _change("make the folder", path, folder, follow=False),
    "os.chmod": lambda path, _, folder: _change("change the mode of", path, folder),
    "os.chflags": lambda path, _: _change("change the flags of", path),
    "os.chown": lambda path, _user, _group, folder: _change("change the owner of", path, folder),
    "os.utime": lambda path, _times, _ns, folder: _change("change the times of", path, folder),
    "os.truncate": lambda path, _: _change("truncate", path),
    "os.setxattr": lambda path, *_: _change("change the attributes of", path),
    "os.removexattr": lambda path, *_: _change("change the attributes of", path),
    "sqlite3.connect": _sqlite,
}
_EFFECTS = frozenset(_HANDLERS)
