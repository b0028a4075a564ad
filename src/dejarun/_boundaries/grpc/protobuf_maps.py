"""Gives the keys of protobuf's native maps in sorted order. Their own order differs from process to process."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dejarun._engine.context import here

_MAPS = ("ScalarMapContainer", "MessageMapContainer")


def install(module: ModuleType) -> None:
    for cls in object.__subclasses__():  # the module has no names for them
        if cls.__name__ in _MAPS and cls.__module__ == module.__name__:
            _patch(cls)


def _patch(cls: Any) -> None:
    real = cls.__iter__

    def keys(self: Any) -> Iterator[Any]:
        found: Iterator[Any] = real(self)
        return found if (lane := here()) is None or lane.run.rules < 2 else iter(sorted(found))

    cls.__iter__ = keys
