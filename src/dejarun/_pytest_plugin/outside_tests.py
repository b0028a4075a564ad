"""What happens outside every tape, and must not make one depend on the machine or on the tests before it."""

import os
import re
import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from dejarun._boundaries import registry
from dejarun._boundaries.native import blocks
from dejarun._engine import callers, context
from dejarun._errors import TapeError
from dejarun._patching.patch import wrap
from dejarun._session.scratch import make_scratch, remove_scratch
from dejarun._tape.header import read_header
from dejarun._tape.reader import read

STAND_IN = "REDACTED"
is_key = re.compile(r"[A-Z][A-Z0-9_]*_API_KEY").fullmatch
_CACHE = type(cache(len))


class _Keys:
    """The keys that were set when the tapes were made. An SDK client that is made at import wants one."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self.requests: list[Path] = []  # tapes that tests name
        self.offered = False

    @cached_property
    def names(self) -> set[str]:
        names: set[str] = set()
        with context.passthrough():
            for path in (path for folder in self.folders for path in folder.glob("*.tape")):
                with suppress(TapeError, TypeError):  # its own test will say so
                    names.update(filter(is_key, read_header(str(path)).get("pytest_variables", ())))
            for path in self.requests:
                with suppress(TapeError):
                    names.update(
                        name for name, value in read(path).facts.get("env", {}).items() if value and is_key(name)
                    )
        return names


keys = _Keys()


def prepare(folders: list[Path], requests: list[Path], project: str) -> None:
    """Patch before the project is imported, so that its modules see the same whichever test comes first."""
    registry.install(project)
    if folders or requests:
        keys.folders, keys.requests, keys.offered = folders, requests, True
        vars(keys).pop("names", None)
        _offer_keys()
        blocks.raise_before_threads(project, make_scratch, remove_scratch)


@cache
def _offer_keys() -> None:
    """The environment itself is left alone, for child processes, `.env` files, and tests that skip without a key."""
    cls: Any = type(os.environ)
    get = cls.__getitem__

    @wrap(cls, "__getitem__")
    def _(self: Any, name: Any) -> Any:
        try:
            return get(self, name)
        except KeyError:
            is_wanted = keys.offered and self is os.environ and is_key(name) and context.here() is None
            if is_wanted and name in keys.names and not _is_probe(sys._getframe(1)):
                return STAND_IN
            raise


def _is_probe(reader: FrameType) -> bool:
    """Whether a test file, or a loader of `.env` files, asks whether there is a key."""
    frame, asked = reader, set()
    while frame.f_back is not None and callers.owner(frame) == callers.STANDARD:
        asked.add(frame.f_code.co_name)
        frame = frame.f_back
    is_test = "@pytest_ar" in frame.f_globals or "pytest" in frame.f_globals
    return "setdefault" in asked or bool(asked and (is_test or frame.f_globals.get("__name__") == "dotenv.main"))


def clear_caches() -> None:
    """Empty the project's own `functools` caches: what an earlier test left in one would be missing from this tape."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if type(file := names.get("__file__")) is str and callers.owner_of(file) == callers.USER:
            own = [each for each in names.values() if issubclass(type(each), type)]
            members = [member for cls in own if cls.__module__ == module.__name__ for member in vars(cls).values()]
            for each in (*names.values(), *members):
                each = each.__func__ if type(each) in (staticmethod, classmethod) else each
                if type(each) is _CACHE and each.__module__ == module.__name__:
                    each.cache_clear()
