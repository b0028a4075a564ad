"""Files: code is live, state is taped. `docs/files-and-databases.md` has the rules.

A recording gives the program real files. A replay answers from the tape, opens copies in the shadow folder, and
changes nothing else.
"""

import builtins
import io
from types import ModuleType
from typing import Any

from dejarun._boundaries.files import changes, handles, imports, opening, queries
from dejarun._boundaries.files.patching import Patch, rebind
from dejarun._boundaries.files.state import Files
from dejarun._engine.run import Lane


def install(module: ModuleType) -> None:
    _INSTALLERS[module.__name__](module)


def _install_os(os: Any) -> None:
    handlers = {**queries.HANDLERS, **changes.HANDLERS, **handles.HANDLERS, "open": opening.os_open}
    patches = {n: Patch(getattr(os, n), handler, "os") for n, handler in handlers.items() if hasattr(os, n)}
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([patch for patch in patches.values() if patch.__wrapped__ in supported])
    for name, patch in patches.items():
        setattr(os, name, patch)
    patched_open = builtins.open = io.open = Patch(io.open, opening.io_open, "io")
    rebind([*patches.values(), patched_open])
    imports.install()


def _install_fcntl(fcntl: Any) -> None:
    for name in ("flock", "lockf"):
        setattr(fcntl, name, Patch(getattr(fcntl, name), handles.lock, "fcntl"))


def _install_shutil(shutil: Any) -> None:
    def copy_in_python(*_: object) -> None:
        raise shutil._GiveupOnFastCopy  # a copy inside the kernel would pass us unseen

    for name in ("_fastcopy_sendfile", "_fastcopy_fcopyfile", "_fastcopy_copy_file_range"):
        if hasattr(shutil, name):
            setattr(shutil, name, Patch(getattr(shutil, name), copy_in_python, "shutil"))


def _install_tempfile(tempfile: Any) -> None:
    def default_folder(lane: Lane, files: Files, real: Any, *args: Any) -> Any:
        # The search writes a probe file, and happens once in a process, in whichever thread comes first.
        if files.shadow is not None and "tempdir" not in lane.run.facts("file"):
            return "/tmp"
        return lane.run.fact("file", "tempdir", lambda: real(*args))

    tempfile._get_default_tempdir = Patch(tempfile._get_default_tempdir, default_folder, "tempfile")


_INSTALLERS = {"os": _install_os, "fcntl": _install_fcntl, "shutil": _install_shutil, "tempfile": _install_tempfile}
