"""The user's source files, so that a replay knows whether they were edited."""

from __future__ import annotations

import sys
from _io import open as _open
from collections.abc import Iterator

from dejarun._engine import context, frames


def digest(content: bytes) -> str:
    from hashlib import sha256

    return sha256(content).hexdigest()


def read(path: str) -> bytes | None:
    try:
        with context.live(), _open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def loaded() -> Iterator[tuple[str, bytes]]:
    """The path and content of each of the user's modules that has been imported."""
    for module in list(sys.modules.values()):
        try:  # not `getattr`, which would wake a lazy module
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        is_source = type(file) is str and file.endswith(".py") and frames.owner_of(file) == frames.USER
        if is_source and (content := read(file)) is not None:
            yield file, content
