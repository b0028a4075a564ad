"""Gives the keys of protobuf's native maps in sorted order. Their own order differs from process to process."""

from types import ModuleType
from typing import Any

from dejarun.ext import Lane, patch_method

_MAPS = ("ScalarMapContainer", "MessageMapContainer")


def install(module: ModuleType) -> None:
    for cls in object.__subclasses__():  # the module has no names for them
        if cls.__name__ in _MAPS and cls.__module__ == module.__name__:
            patch_method(cls, "__iter__")(_keys)


def _keys(lane: Lane, real: Any, self: Any) -> Any:
    return real(self) if lane.run.rules < 2 else iter(sorted(real(self)))
