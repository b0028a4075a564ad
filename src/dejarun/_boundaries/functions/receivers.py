"""Describes the object that a boundary method is called on, so that a replay can tell when it is another.

An object seldom can be stored, so it is known by checksums of its plain attributes. Those that a boundary's body
changes are left out, since a replay does not run the body.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import MemberDescriptorType
from typing import Any

from dejarun._engine import source_digests
from dejarun._engine.run import Run

_DEPTH, _MOST_ATTRIBUTES, _MOST_ITEMS, _LONGEST = 2, 64, 16, 2000
_changed_by_bodies: defaultdict[type, set[str]] = defaultdict(set)


class Receiver:
    """The object of one call, as it was when the call began. Call it in `passthrough`."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._before = self._plain()

    def _plain(self) -> dict[str, str]:
        return dict(islice(_plain_attributes(self._target, "self", _DEPTH), _MOST_ATTRIBUTES))

    def checksums(self, run: Run) -> dict[str, int]:
        """Give a checksum for the path of each attribute. None is made of a secret."""
        changed = _changed_by_bodies[type(self._target)]
        return {
            path: source_digests.checksum(run, text.encode(errors="backslashreplace"))
            for path, text in self._before.items()
            if path not in changed and not run.redactor.is_secret_name(path.rpartition(".")[2].lstrip("_"))
        }

    def body_has_run(self) -> None:
        now = self._plain()
        paths = now.keys() | self._before.keys()
        _changed_by_bodies[type(self._target)].update(path for path in paths if now.get(path) != self._before.get(path))


def _plain_attributes(target: object, path: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield each one's path and text, nearer ones first. No property is read, as that would run the program's code."""
    inner = []
    for name, value in _attributes(target):
        if (text := _spelled(value)) is not None:
            yield f"{path}.{name}", text
        elif depth > 1 and not callable(value) and not inspect.ismodule(value):
            inner.append((name, value))
    for name, value in inner:
        yield from _plain_attributes(value, f"{path}.{name}", depth - 1)


def _attributes(target: Any) -> list[tuple[str, object]]:
    if type(target) is dict:
        return [item for item in list(target.items()) if type(item[0]) is str] if len(target) <= _MOST_ITEMS else []
    try:
        found = list(object.__getattribute__(target, "__dict__").items())
    except AttributeError:
        found = []
    for cls in type(target).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found.append((name, slot.__get__(target)))
    return found


def _spelled(value: Any) -> str | None:
    kind = type(value)
    if kind is str:
        return str(value[:_LONGEST])
    if value is None or kind in (int, float, bool):
        return repr(value)
    if issubclass(kind, Enum):
        return str(value.name)
    if kind.__module__.startswith("pathlib") and issubclass(kind, os.PathLike):
        return os.fsdecode(value)
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS and all(type(item) in (str, int) for item in value):
        return repr(value)
    return None
