"""Who is calling: the user's code, a library, or a library's import.

Frames are told apart by their globals. Reading `f_code` raises an audit event, which is dear in a hot path.
"""

from __future__ import annotations

import os
import sys
import zlib
from _io import open as _open  # the boundaries replace `io.open`
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from dejarun._engine import context
from dejarun._engine.paths import PACKAGE, STDLIB, Paths, is_library, is_within

OURS, STANDARD, LIBRARY, USER = range(4)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # these have frames of their own before Python 3.12
_owners: dict[str | None, int] = {}
_lines: dict[str, list[str]] = {}
_callers: dict[tuple[str, str, str, int], Caller] = {}


class Caller(NamedTuple):
    """The innermost code, outside the standard library, that led to a read or a wait."""

    key: str  # "via module function line"; `line` is a digest of its text, and is "-" in a library
    file: str | None  # for the user's own code
    importing: bool  # inside the import of a library, which is then named first in the key


def owner_of(file: str) -> int:
    if (found := _owners.get(file)) is None:
        if is_within(file, PACKAGE):
            found = OURS
        elif not is_library(file):
            found = USER
        else:
            found = STANDARD if is_within(file, STDLIB) and "-packages" not in file[len(STDLIB) :] else LIBRARY
        _owners[file] = found
    return found


def owner(frame: FrameType) -> int:
    file = frame.f_globals.get("__file__")
    if type(file) is str:
        return owner_of(file)
    return USER if frame.f_globals.get("__name__") == "__main__" else STANDARD


def _is_import(frame: FrameType) -> bool:
    spec = frame.f_globals.get("__spec__")
    return getattr(spec, "_initializing", False) is True and frame.f_code.co_name == "<module>"


def _imported_library(frame: FrameType | None) -> str | None:
    while frame is not None and (kind := owner(frame)) != USER:
        if kind != OURS and _is_import(frame):
            return str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return None


def importing() -> bool:
    """Whether a library's import is asking, rather than the user's code."""
    return _imported_library(sys._getframe(1)) is not None


def calling_library() -> str | None:
    """The library that the user's code called, on the way here."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame is not None and (kind := owner(frame)) != USER:
        found = frame.f_globals.get("__name__") if kind == LIBRARY else found
        frame = frame.f_back
    return found


def site(paths: Paths) -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner(frame) == USER and not (file := frame.f_code.co_filename).startswith("<"):
            return f"{paths.portable(os.path.normpath(file))}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class _OnRelease:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        """Should a tracer be started, it finds nothing to do here."""

    def __del__(self) -> None:
        self._action()


def on_return_to_user(action: Callable[[], object]) -> None:
    """Call `action` when the library function that the user's code called returns.

    Its frame is freed just then, and with it what `f_trace` holds. That slot is idle unless a tracer is at work.
    """
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and owner(frame.f_back) != USER:
        frame = frame.f_back
    if frame.f_back is not None and frame.f_trace is None and owner(frame) != OURS:
        frame.f_trace = _OnRelease(action)


def source_lines(file: str) -> list[str]:
    if (lines := _lines.get(file)) is None:
        try:
            with context.live(), _open(file, "rb") as source:
                lines = [line.strip().decode(errors="replace") for line in source.read().splitlines()]
        except OSError:
            lines = []
        _lines[file] = lines
    return lines


def line_digest(line: str) -> str:
    return f"{zlib.crc32(line.encode()):x}"


def caller() -> Caller:
    """Keyed by the text of a line, not its number, so that an edit elsewhere leaves it as it was."""
    frame: FrameType = sys._getframe(1)
    via = "-"
    while (kind := owner(frame)) < LIBRARY and frame.f_back is not None:
        if kind == STANDARD:
            if _is_import(frame):
                break
            if via == "-":
                via = frame.f_globals.get("__name__", "?")
        frame = frame.f_back
    module, code = frame.f_globals.get("__name__", "?"), frame.f_code
    if kind != USER:
        key = f"{via} {module} {_function(code.co_qualname)} -"
        library = _imported_library(frame)
        return Caller(f"{library}>{key}", None, True) if library else Caller(key, None, False)
    place = (via, code.co_filename, code.co_qualname, frame.f_lineno or 0)
    if (found := _callers.get(place)) is None:
        text = "".join(source_lines(code.co_filename)[place[3] - 1 : place[3]])
        key = f"{via} {module} {_function(code.co_qualname)} {line_digest(text)}"
        found = _callers[place] = Caller(key, code.co_filename, False)
    return found


def _function(qualified_name: str) -> str:
    while qualified_name.endswith(_COMPREHENSIONS):
        qualified_name = qualified_name.rpartition(".<locals>.")[0] or "<module>"
    return qualified_name
