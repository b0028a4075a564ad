"""Which process and machine this is, and what the machine says of its load, its disks, its user and its terminal."""

import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._engine import callers, context
from dejarun._patching.patch import replace
from dejarun._seal.tripwires.processes import real_id
from dejarun.ext import PLAIN, Call, Codec, Lane, NotOnTape, here, patch_method

# Module -> function -> the type of its result: a name in that module, or None for plain data.
_QUESTIONS: dict[str, dict[str, str | None]] = {
    "os": {
        **dict.fromkeys(("getuid", "geteuid", "getgid", "getegid", "getlogin", "sysconf")),
        "getloadavg": "tuple",
        "sched_getaffinity": "set",
        "times": "times_result",
        "statvfs": "statvfs_result",
        "get_terminal_size": "terminal_size",
    },
    "pwd": {"getpwuid": "struct_passwd", "getpwnam": "struct_passwd"},
    "resource": {"getrusage": "struct_rusage"},
    "socket": {"getfqdn": None},
}
# These pass the id to the kernel, or use it to notice a fork.
_NEED_THE_REAL_ID = ("multiprocessing", "asyncio", "concurrent", "tempfile", "psutil", "coverage", "debugpy", "pydevd")


def install(module: ModuleType) -> None:
    if module.__name__ == "logging":
        patch_method(module.LogRecord, "__init__")(_make_log_record)
        return
    if module is os:
        _patch_process_id()
        _patch_fact(os, "getppid")
        _patch_fact(os, "cpu_count")
        _patch_fact(os, "uname", Codec(list, os.uname_result))
    elif module.__name__ == "socket":
        _patch_fact(module, "gethostname")
    for name, kind in _QUESTIONS[module.__name__].items():
        if hasattr(module, name):
            _patch(module, name, kind and ({"tuple": tuple, "set": set}.get(kind) or getattr(module, kind)))


def _codec(kind: Any) -> Codec[Any]:
    def dump(result: Any) -> Any:
        if kind in (tuple, set):
            return [list(result)]
        return [list(result), result.__reduce__()[1][1]]  # some fields have a name and no position

    return Codec(dump, lambda parts: kind(*parts)) if kind else PLAIN


def _patch(module: ModuleType, name: str, kind: Any) -> None:
    real, codec = getattr(module, name), _codec(kind)

    def ask(*args: Any, **kwargs: Any) -> Any:
        lane = here()
        if lane is not None and not context.collecting() and callers.owner(sys._getframe(1)) != callers.OURS:
            about = [each if type(each) in (int, str) else str(each) for each in (*args, *kwargs.values())]
            with suppress(NotOnTape):
                call = Call("machine", name, {"op": name, "about": about}, numbered=False, optional=True)
                return lane.cross(call, lambda: real(*args, **kwargs), codec)
        return real(*args, **kwargs)

    replace(module, name, ask)


def _make_log_record(lane: Lane, real: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
    """Give a log line the recorded id of its thread. That is an address, and the program keeps the real one."""
    real(self, *args, **kwargs)
    self.thread = lane.value("thread", lambda: self.thread)


def _patch_fact(module: ModuleType, name: str, codec: Codec[Any] = PLAIN) -> None:
    """Have a function answer once for the whole run."""

    @patch_method(module, name)
    def _(lane: Lane, real: Any) -> Any:
        return codec.load(lane.run.fact("machine", name, lambda: codec.dump(real())))


def _patch_process_id() -> None:
    real, real_kill = os.getpid, os.kill

    def getpid() -> int:
        if (lane := here()) is None:
            return real()
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "multiprocessing.process" and caller.f_code.co_name == "ident":
            caller = caller.f_back or caller  # `current_process().pid` only passes the question on
        owner, name = callers.owner(caller), caller.f_globals.get("__name__", "")
        if owner == callers.OURS or (owner != callers.USER and name.startswith(_NEED_THE_REAL_ID)):
            return real()
        return lane.run.fact("machine", "getpid", real)  # type: ignore[no-any-return]

    replace(os, "getpid", getpid)
    replace(os, "kill", lambda pid, signal, /: real_kill(real_id(pid), signal))
