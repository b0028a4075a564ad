"""Who is calling: the user's code, a library, or a library's import.

Frames are told apart by their globals. Reading `f_code` raises an audit event, which is dear in a hot path.
"""

from __future__ import annotations

import os
import sys
import zlib
from _io import open as _open  # the boundaries replace `io.open`
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from dejarun._engine import context
from dejarun._engine.paths import PACKAGE, STDLIB, Paths, is_library, is_within

OURS, STANDARD, LIBRARY, USER = range(4)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # these have frames of their own before Python 3.12
_LINES_IN_A_KEY = 3
_TIMES_CHECKED = 1000  # after so many visits by one function, and by no other, a spot is taken for that function's
# It is empty unless some import is under way.
_module_locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", True)
_owners: dict[str | None, int] = {}
_our_places = [PACKAGE]  # and the files and folders of adapters
_lines: dict[str, list[str]] = {}
block_frames: list[FrameType | None] = []  # a recording and its replay may be called from different lines there
_roots: dict[str | None, CodeType] = {}  # by file
_chains: dict[tuple[str, str, str, int], _Chain] = {}  # by the way there, the function, its file and its line
_Spot = tuple[str, str | None, int, int]  # the way there, a module's file, a line, and the offset of an instruction
_visits: dict[_Spot, tuple[_Chain | None, int]] = {}  # None where two functions have shared a spot
_busy_spots: dict[_Spot, _Chain] = {}
lines_by_digests: dict[tuple[str, str], list[tuple[str, str]]] = {}  # a key's module and lines -> their files and texts


class Caller:
    """The innermost code, outside the standard library, that led to a read or a wait."""

    __slots__ = ("file", "importing", "key")

    def __init__(self, key: str, file: str | None, importing: bool) -> None:
        self.key = key  # "via module function lines": digests of the lines' text, innermost first, or "-" in a library
        self.file = file  # for the user's own code
        self.importing = importing  # inside the import of a library, which is then named first in the key


def add_root(function: Any) -> None:
    """This function starts a callback or a job. Beyond it is a server or a pool, which a replay may not have."""
    _roots[function.__globals__["__file__"]] = function.__code__


def count_as_ours(*places: str) -> None:
    """Take the files or folders of an adapter for dejarun's own, so that no step has its site there."""
    _our_places.extend(places)
    for file in [file for file in list(_owners) if file and any(is_within(file, place) for place in places)]:
        _owners[file] = OURS


def count_as_users(*places: str) -> None:
    """Forget who owned the files in these places, which are no longer libraries."""
    for file in [file for file in list(_owners) if file and any(is_within(file, place) for place in places)]:
        del _owners[file]


def owner_of(file: str) -> int:
    if (found := _owners.get(file)) is None:
        if any(is_within(file, place) for place in _our_places):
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
        return _owners[file] if file in _owners else owner_of(file)
    return USER if frame.f_globals.get("__name__") == "__main__" else STANDARD


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_import(frame: FrameType) -> bool:
    is_loading = getattr(frame.f_globals.get("__spec__"), "_initializing", False) is True
    return is_loading and frame.f_code.co_name == "<module>"


def _imported_library(frame: FrameType | None) -> str | None:
    while frame is not None and _module_locks and (kind := owner(frame)) != USER:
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


def user_frame() -> FrameType | None:
    """The innermost frame of the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (owner(frame) != USER or frame.f_code.co_filename.startswith("<")):
        frame = frame.f_back
    return frame


def site(paths: Paths) -> str | None:
    """`"path:line"` of the innermost frame of the user's own code."""
    if (frame := user_frame()) is None:
        return None
    if (file := frame.f_code.co_filename) not in paths.of_code:
        paths.of_code[file] = paths.portable(os.path.normpath(file))
    return f"{paths.of_code[file]}:{frame.f_lineno}"


def user_function() -> str | None:
    """`"module:name"` of the innermost function of the user's own code, if it can be named so."""
    if (frame := user_frame()) is None or "<" in frame.f_code.co_qualname:
        return None
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"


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
            with context.passthrough(), _open(file, "rb") as source:
                lines = [line.strip().decode(errors="replace") for line in source.read().splitlines()]
        except OSError:
            lines = []
        _lines[file] = lines
    return lines


def known_lines() -> list[str]:
    """The lines of every source file that has been seen in a caller's key."""
    return [line for lines in list(_lines.values()) for line in lines]


def line_digest(line: str) -> str:
    return f"{zlib.crc32(line.encode()):x}"


class _Chain(dict[tuple[str, int] | int, "_Chain"]):
    """Lines of the user's code that call one another, innermost first.

    It maps a further file and line to the longer chain. A line alone is one in the file where this chain starts.
    """

    __slots__ = ("_names", "_places", "caller", "has_room")

    def __init__(self, names: tuple[str, str, str, str], places: tuple[tuple[str, int], ...]) -> None:
        self._names, self._places, self.has_room = names, places, len(places) < _LINES_IN_A_KEY
        via, module, function, code_file = names
        texts = [(file, "".join(source_lines(file)[n - 1 : n]) if n else "") for file, n in places]
        lines = ",".join(line_digest(text) for _, text in texts)
        lines_by_digests[module, lines] = texts
        self.caller = Caller(f"{via} {module} {function} {lines}", code_file, False)

    def __missing__(self, further: tuple[str, int] | int) -> _Chain:
        place = further if isinstance(further, tuple) else (self._places[0][0], further)
        self[further] = self if place in self._places else _Chain(self._names, (*self._places, place))
        return self[further]


def caller(skipped: int = 0) -> Caller:
    """Keyed by the text of a line, not its number, so that an edit elsewhere leaves it as it was.

    Every clock read comes here, so it calls other functions only for a file or a line that is new.

    Args:
        skipped: How many frames above the asking one are known to be dejarun's, and no roots.
    """
    try:
        frame: FrameType = sys._getframe(1 + skipped)
    except ValueError:  # the interpreter itself called the outermost of those, as it does at exit
        frame = sys._getframe(skipped)
    via, file = "-", frame.f_globals.get("__file__")
    while (kind := _owners[file] if file in _owners else owner(frame)) < LIBRARY and (back := frame.f_back):
        if kind == OURS:
            if file in _roots and frame.f_code is _roots[file]:
                return Caller(f"{via} - - -", None, False)
        elif _is_import(frame):
            break
        elif via == "-":
            via = frame.f_globals.get("__name__", "?")
        frame, file = back, back.f_globals.get("__file__")
    if kind != USER:
        key = f"{via} {frame.f_globals.get('__name__', '?')} {_function(frame.f_code.co_qualname)} -"
        library = _imported_library(frame)
        return Caller(f"{library}>{key}", None, True) if library else Caller(key, None, False)
    if (chain := _busy_spots.get(spot := (via, file, frame.f_lineno, frame.f_lasti))) is None:
        chain = _visit(spot, frame)
    # The user's own helper may serve many lines, and each keeps its values to itself.
    names = frame.f_globals if file else None
    while chain.has_room and (back := frame.f_back) is not None:
        if block_frames and (frame in block_frames or back in block_frames):
            break
        if back.f_globals is names:
            chain = chain[back.f_lineno]
        elif owner(back) == USER:
            chain = chain[back.f_globals.get("__file__") or back.f_code.co_filename, back.f_lineno]
        else:
            break
        frame = back
    return chain.caller


def _visit(spot: _Spot, frame: FrameType) -> _Chain:
    """The chain that starts at a frame, found by its code. For a busy spot, `caller` is spared that in the end."""
    (via, file, line, _), code = spot, frame.f_code
    start = via, code.co_qualname, file or code.co_filename, line
    if (chain := _chains.get(start)) is None:
        names = via, frame.f_globals.get("__name__", "?"), _function(code.co_qualname), code.co_filename
        chain = _chains[start] = _Chain(names, (start[2:],))
    earlier, count = _visits.get(spot) or (chain, 0)
    _visits[spot] = (chain, count + 1) if earlier is chain else (None, 0)
    if count >= _TIMES_CHECKED and earlier is chain and file == code.co_filename:
        _busy_spots[spot] = chain
    return chain


def _function(qualified_name: str) -> str:
    while qualified_name.endswith(_COMPREHENSIONS):
        qualified_name = qualified_name.rpartition(".<locals>.")[0] or "<module>"
    return qualified_name
