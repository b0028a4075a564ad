"""Files: code is live, state is taped. `docs/capture.md` has the rules.

Each patched function describes its call, and hands it to the run's backend: `real.py` in a recording, and `shadow.py`
in a replay. The private names here were checked against CPython 3.11 to 3.14.
"""

import builtins
import io
import sys
from typing import Any

from dejarun._boundaries.files import changes, descriptors, imports, opening, queries
from dejarun._boundaries.files.patching import patch_file_function, underlying
from dejarun._patching.patch import patch_method, replacements_of


def install(module: Any) -> None:
    if module.__name__ == "os":
        _install_os(module)
    elif module.__name__ == "fcntl":
        for name in ("flock", "lockf"):
            patch_file_function(module, name, descriptors.lock)
    elif module.__name__ == "shutil":
        _install_shutil(module)
    else:  # the search of `tempfile` writes a probe file, once in a process, in whichever thread comes first
        patch_file_function(module, "_get_default_tempdir", _find_temporary_folder)


def _install_os(os: Any) -> None:
    handlers = {**queries.HANDLERS, **changes.HANDLERS, **descriptors.HANDLERS, "open": opening.os_open}
    for name in filter(vars(os).__contains__, handlers):
        patch_file_function(os, name, handlers[name])
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if underlying[f"os.{name}"] in supported:
                supported.add(getattr(os, name))
    patch_file_function(io, "open", opening.io_open)
    builtins.open = io.open
    _rebind_in_classes()
    imports.install()


def _rebind_in_classes() -> None:
    """Reach the classes of the standard library that took a function for themselves before it was patched."""
    if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):
        for name in ("lstat", "scandir"):
            for found in replacements_of([getattr(globber, name, None)]):
                setattr(globber, name, found)
    closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None)
    for name in ("close", "cleanup"):
        if (method := getattr(closer, name, None)) and method.__defaults__:
            method.__defaults__ = tuple((replacements_of([value]) or [value])[0] for value in method.__defaults__)


def _install_shutil(shutil: Any) -> None:
    def copy_in_python(*_: object) -> None:
        raise shutil._GiveupOnFastCopy  # a copy inside the kernel would pass us unseen

    for name in ("_fastcopy_sendfile", "_fastcopy_fcopyfile", "_fastcopy_copy_file_range"):
        if hasattr(shutil, name):
            patch_method(shutil, name)(copy_in_python)


def _find_temporary_folder(lane: Any, files: Any, real: Any, *args: Any) -> Any:
    return files.temporary_folder(lambda: real(*args))
