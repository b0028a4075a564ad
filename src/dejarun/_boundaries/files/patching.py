"""Stand-ins for the interpreter's file functions."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries.files.state import Files, LiveFiles
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.seam import GoLive
from dejarun._patching.patch import note_replacement


class Patch:
    """Calls `handler(lane, files, real, ...)` in a run, and `real` outside one. Like a builtin, it does not bind."""

    def __init__(self, real: Callable[..., Any], handler: Callable[..., Any], module: str) -> None:
        self.__wrapped__ = real
        self.call = real  # `_boundaries/native` may put a wrapper here
        self.__name__ = self.__qualname__ = real.__name__
        self.__doc__ = real.__doc__
        self.__module__ = module
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        lane = here()
        if lane is None:
            return self.call(*args, **kwargs)
        run, thread = lane.run, context.thread
        if not (run.goes_live and (thread.files_are_live or run.is_live(lane, "file"))):
            with suppress(GoLive):
                return self._handler(lane, run.state(Files), self.call, *args, **kwargs)
        previous, thread.files_are_live = thread.files_are_live, True
        try:
            return self._handler(lane, run.state(LiveFiles), self.call, *args, **kwargs)
        finally:
            thread.files_are_live = previous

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
