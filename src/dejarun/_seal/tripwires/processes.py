"""Shows the seal the ways to act on a process by its id that raise no audit event."""

import os
import posix
from types import ModuleType
from typing import Any

from dejarun._engine.context import here
from dejarun._patching.patch import patch_method, replace, wrap
from dejarun._seal import audit

# Methods of `_psplatform.Process`, checked against psutil 7.2.
_OF_PSUTIL = {"nice_set": "priority", "ionice_set": "priority", "cpu_affinity_set": "processors"}


def real_id(pid: int) -> int:
    """The id to give the kernel. A replay knows itself by the recording's, which may be another process's by now."""
    lane = here()
    return posix.getpid() if lane is not None and pid == lane.run.facts("machine").get("getpid") else pid


def install(module: ModuleType) -> None:
    match module.__name__:
        case "os":
            patch_method(os, "setpriority", always=True)(_set_priority)
            _patch_setter(os, "sched_setaffinity", "processors")
            _patch_setter(os, "sched_setscheduler", "priority")
            _patch_setter(os, "sched_setparam", "priority")
        case "resource":
            _patch_setter(module, "prlimit", "limits", asks_with=1)
        case "signal" if hasattr(module, "pidfd_send_signal"):
            patch_method(module, "pidfd_send_signal", always=True)(_send_signal)
        case "psutil":
            for name, what in _OF_PSUTIL.items():
                _patch_psutil(getattr(getattr(module, "_psplatform", None), "Process", None), name, what)


def _set_priority(_: object, real: Any, which: int, who: int, priority: int) -> None:
    if which == os.PRIO_PROCESS:
        who = real_id(who)
    audit.changing_process(who if which == os.PRIO_PROCESS else -1, "priority")
    real(which, who, priority)


def _patch_setter(module: ModuleType, name: str, what: str, asks_with: int = 0) -> None:
    """With no more than `asks_with` arguments after the id, the function changes nothing."""
    if (real := getattr(module, name, None)) is None:
        return

    def setter(pid: int, /, *args: Any) -> Any:
        pid = real_id(pid)
        if any(arg is not None for arg in args[asks_with:]):
            audit.changing_process(pid, what)
        return real(pid, *args)

    replace(module, name, setter)


def _send_signal(_: object, real: Any, pidfd: int, signalnum: int, /, *args: Any) -> None:
    audit.signalling(signalnum)
    real(pidfd, signalnum, *args)


def _patch_psutil(cls: Any, name: str, what: str) -> None:
    if (real := getattr(cls, name, None)) is None:
        return

    @wrap(cls, name)
    def _(self: Any, *args: Any, **kwargs: Any) -> Any:
        audit.changing_process(pid := real_id(self.pid), what)
        return real(self if pid == self.pid else cls(pid), *args, **kwargs)
