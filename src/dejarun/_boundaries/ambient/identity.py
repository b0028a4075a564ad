"""Which process and machine this is. Each is read once for the run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._engine import callers
from dejarun._engine.context import here
from dejarun._engine.seam import Lane
from dejarun._patching.patch import patch_method, replace
from dejarun._seal.tripwires.processes import real_id

# These pass the id to the kernel, or use it to notice a fork.
_NEED_THE_REAL_ID = ("multiprocessing", "asyncio", "concurrent", "tempfile", "psutil", "coverage", "debugpy", "pydevd")


def install(module: ModuleType) -> None:
    if module is os:
        _patch_process_id()
        _patch_fact(os, "getppid")
        _patch_fact(os, "cpu_count")
        _patch_fact(os, "uname", list, os.uname_result)
    else:
        _patch_fact(module, "gethostname")


def _patch_fact(
    module: ModuleType, name: str, dump: Callable[[Any], Any] | None = None, load: Callable[[Any], Any] | None = None
) -> None:
    @patch_method(module, name)
    def _(lane: Lane, real: Any) -> Any:
        value = lane.run.fact("machine", name, lambda: dump(real()) if dump else real())
        return load(value) if load else value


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

    def kill(pid: int, signal: int, /) -> None:
        real_kill(real_id(pid), signal)

    replace(os, "getpid", getpid)
    replace(os, "kill", kill)
