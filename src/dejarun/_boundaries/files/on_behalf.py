"""On whose behalf a file is touched, which decides how strictly a replay holds it to the tape."""

import os
import sys
from enum import Enum
from functools import lru_cache
from types import FrameType

from dejarun._engine import callers, context
from dejarun._engine.paths import PACKAGE, STDLIB, is_library


class Caller(Enum):
    USER = "the project's own code"
    LIBRARY = "a library, on a path that the program probably chose"
    HOUSEKEEPING = "a library's own settings, caches, locks and clean-up"
    LOG = "a logging handler"
    INTERPRETER = "Python, reading code"


_READS_CODE = {
    "linecache", "inspect", "traceback", "importlib.metadata", "importlib_metadata", "sysconfig", "site", "zipimport",
    "pdb", "bdb", "_pytest.assertion.rewrite",
}  # fmt: skip
_READS_SYSTEM = {"platform", "mimetypes", "netrc", "uuid", "ssl", "ctypes.util", "gettext", "zoneinfo._tzpath"}
_LOGS = {"logging", "logging.handlers", "loguru._file_sink"}
_CLEAN_UP = {"cleanup", "_cleanup", "_rmtree", "close", "__del__"}
_SYSTEM = ("/etc/", "/proc/", "/sys/", "/dev/")
_VARARGS, _VARKEYWORDS = 4, 8  # of a code object's flags


@lru_cache(maxsize=4096)
def _owner(filename: str) -> Caller | None:
    """None for code that only passes a call on."""
    if filename.startswith(("<frozen", PACKAGE + "/")):
        return None
    if filename.startswith(STDLIB + "/") and "-packages/" not in filename:
        return None
    return Caller.LIBRARY if is_library(filename) else Caller.USER


def _looks_private(path: str) -> bool:
    lower = path.lower()
    hidden_outside = path.startswith("/") and "/." in path
    return hidden_outside or path.startswith(_SYSTEM) or "cache" in lower or lower.endswith(".lock")


def find(portable: str) -> Caller:
    """Who is asking for this path now."""
    found: Caller | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        owner = _owner(code.co_filename)
        if owner is Caller.USER:
            found = found or owner
            break
        if found is None:
            if module in _READS_CODE:
                return Caller.INTERPRETER
            if module in _LOGS:
                return Caller.LOG
            if module in _READS_SYSTEM or (module == "tempfile" and code.co_name in _CLEAN_UP):
                return Caller.HOUSEKEEPING
            found = owner
        if code.co_name == "<module>" and module != "__main__" and (owner or module in sys.stdlib_module_names):
            return Caller.HOUSEKEEPING  # a library is being imported
        frame = frame.f_back
    if context.collecting() or (found is Caller.LIBRARY and _looks_private(portable)):
        return Caller.HOUSEKEEPING
    if (lane := context.here()) is not None and lane.run.imported:
        return Caller.HOUSEKEEPING  # no file is on such a tape: reads are live, and writes go to the shadow
    return found or Caller.LIBRARY


def is_program(caller: Caller) -> bool:
    return caller is Caller.USER or caller is Caller.LIBRARY


def was_given(absolute: str) -> bool:
    """Whether the project's own code passed this path to the library that is now at work."""
    if absolute.endswith(".lock"):
        return False
    frame: FrameType = sys._getframe(1)
    called: FrameType | None = None
    while (owner := _owner(frame.f_code.co_filename)) is not Caller.USER:
        if frame.f_back is None:
            return False
        called, frame = frame if owner else called, frame.f_back
    if called is None:  # or it is the project's own finalizer that is at work
        return any(
            f.f_code.co_name == "__del__" and _owner(f.f_code.co_filename) is owner for f in callers.outward(frame)
        )
    code, names = called.f_code, called.f_locals
    packed = bool(code.co_flags & _VARARGS) + bool(code.co_flags & _VARKEYWORDS)
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + packed]:
        value = names.get(name)
        for each in value.values() if type(value) is dict else value if type(value) is tuple else [value]:
            is_path = type(each) is str or type(each).__module__.startswith("pathlib")
            if is_path and absolute.endswith("/" + os.path.basename(str(each))):
                return True
    return False
