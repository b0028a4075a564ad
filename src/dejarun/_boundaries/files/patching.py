"""Stand-ins for the interpreter's file functions."""

import sys
from collections.abc import Callable
from typing import Any

from dejarun._boundaries._patching import note_replacement
from dejarun._boundaries.files.state import Files
from dejarun._engine.context import here


class Patch:
    """Calls `handler(lane, files, real, ...)` in a run, and `real` outside one. Like a builtin, it does not bind."""

    def __init__(self, real: Callable[..., Any], handler: Callable[..., Any], module: str) -> None:
        self.__wrapped__ = real
        self.__name__ = self.__qualname__ = real.__name__
        self.__doc__ = real.__doc__
        self.__module__ = module
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        lane = here()
        if lane is None:
            return self.__wrapped__(*args, **kwargs)
        return self._handler(lane, lane.run.state(Files), self.__wrapped__, *args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__name__


def rebind(patches: list[Patch]) -> None:
    """Reach the modules and classes that took a function for themselves before it was patched."""
    by_id = {id(patch.__wrapped__): patch for patch in patches}
    for patch in patches:
        note_replacement(patch.__wrapped__, patch)
    if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):
        for name in ("lstat", "scandir"):
            if found := by_id.get(id(getattr(globber, name, None))):
                setattr(globber, name, found)
    closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None)
    for name in ("close", "cleanup"):
        if (method := getattr(closer, name, None)) and method.__defaults__:
            method.__defaults__ = tuple(by_id.get(id(value), value) for value in method.__defaults__)
