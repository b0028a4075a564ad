"""Names the function that did what could not be captured, and writes the `boundaries` line that cures it."""

import os
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from dejarun._engine import callers
from dejarun._engine.run import Run
from dejarun._engine.seam import Scope
from dejarun._errors import USE_A_BOUNDARY, BoundaryCure, OuterBoundaryCure
from dejarun._tape.records import STAND_IN
from dejarun._values import Data

ON_BEHALF_OF: ContextVar[FrameType | None] = ContextVar("dejarun.on_behalf_of", default=None)
_MOVE = "move that line into a function that returns plain data, and put `@dejarun.boundary` on it"
# These give a connection or the like, which no tape can hold. Their caller makes the better boundary.
_GIVES_NO_DATA = ("__init__", "__new__", "__post_init__", "__enter__", "__aenter__", "__exit__", "__aexit__", "__del__")
_OPENS = {"connect", "connection", "conn", "client", "session", "socket", "cursor", "pool", "engine", "channel"}


class Frame(NamedTuple):
    file: str
    function: str  # its qualified name
    line: int


def stack() -> list[Frame]:
    """This thread's frames, innermost first, and then those of a thread that it is working for."""
    found = [*_outward(sys._getframe().f_back), *_outward(ON_BEHALF_OF.get())]
    return with_maker(found, map(_outward, sys._current_frames().values()))


def _outward(frame: FrameType | None) -> list[Frame]:
    return [Frame(each.f_code.co_filename, each.f_code.co_qualname, each.f_lineno) for each in callers.outward(frame)]


def with_maker(among: list[Frame], threads: Iterable[list[Frame]]) -> list[Frame]:
    """Add the frames of the function that defined a worker's nested one, if it is still running on one of `threads`.

    A nested function cannot be named in a setting.
    """
    nested = (frame for frame in among if ".<locals>." in frame.function)
    makers = {
        (frame.file, frame.function.partition(".<locals>.")[0])
        for frame in nested
        if _owner(frame) in (callers.USER, callers.LIBRARY)
    } - {frame[:2] for frame in among}
    for other in threads if makers else ():
        if (at := next((n for n, frame in enumerate(other) if frame[:2] in makers), None)) is not None:
            return [*among, *other[at:]]
    return among


def file_of(module: object) -> str | None:
    """The path of a module's source. A script loses its `__file__` as it ends, so its loader is asked too."""
    names = vars(module) if type(module) is ModuleType else {}
    file = names.get("__file__")
    if file is None and names.get("__name__") == "__main__":
        file = getattr(names.get("__loader__"), "path", None)
    return file if isinstance(file, str) else None


def _owner(frame: Frame) -> int:
    return callers.STANDARD if frame.file.startswith("<") else callers.owner_of(os.path.abspath(frame.file))


def module_name(file: str) -> str | None:
    """The name by which `boundaries` knows the module of a file."""
    file = os.path.abspath(file)
    for name, module in list(sys.modules.items()):
        if (path := file_of(module)) is not None and os.path.abspath(path) == file:
            names = vars(module)
            if name != "__main__" or names.get("__spec__") is not None:
                return str(getattr(names.get("__spec__"), "name", name))
            stem, suffix = os.path.splitext(os.path.basename(file))
            return stem if suffix == ".py" and stem.isidentifier() else name
    return None


def package_of(frame: Frame) -> str:
    return frame.file.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py")


def program_package() -> str | None:
    """The installed package that the process was started to run, if it was."""
    names = vars(sys.modules["__main__"])
    if (file := file_of(sys.modules["__main__"])) is None or callers.owner_of(os.path.abspath(file)) == callers.USER:
        return None
    if (spec := names.get("__spec__")) is not None:
        return str(spec.name.partition(".")[0])
    # The script that an installer writes imports one function, and calls it.
    entry = (value for name, value in names.items() if not name.startswith("__") and callable(value))
    modules = (getattr(getattr(value, "callback", None) or value, "__module__", None) for value in entry)
    return next((module.partition(".")[0] for module in modules if isinstance(module, str)), None)


def gives_data(function: str) -> bool:
    name = function.rpartition(".")[2]
    return name not in _GIVES_NO_DATA and name.lower().rpartition("_")[2] not in _OPENS


def _suspects(among: list[Frame]) -> list[Frame]:
    """The frames of the program, as against those of the client that it used."""
    if own := [frame for frame in among if _owner(frame) == callers.USER]:
        return own
    installed = [frame for frame in among if _owner(frame) == callers.LIBRARY]
    program = program_package()
    return (
        [frame for frame in installed if package_of(frame) == program]
        or [frame for frame in installed if package_of(frame) != package_of(installed[0])]
        or installed[::-1]
    )


def is_of_the_program(frame: Frame) -> bool:
    return _owner(frame) == callers.USER or (
        _owner(frame) == callers.LIBRARY and package_of(frame) == program_package()
    )


def function(among: list[Frame]) -> str | None:
    """`"module:name"` of the innermost function that can be a boundary around what these frames are doing."""
    named = [frame for frame in _suspects(among) if "<" not in frame.function]  # no setting can name the others
    # A boundary around `main` would leave nothing to replay.
    better = [frame for frame in named if gives_data(frame.function) and frame.function != "main"]
    for frame in better or named:
        if (module := module_name(frame.file)) is not None:
            return f"{module}:{frame.function}"
    return None


def site(run: Run, among: list[Frame]) -> str | None:
    """`"path:line"` of the innermost frame of the program, which may be installed."""
    if (frame := next(iter(_suspects(among)), None)) is None:
        return None
    is_own = _owner(frame) == callers.USER
    path = run.paths.portable(os.path.abspath(frame.file)) if is_own else frame.file.rpartition("-packages/")[2]
    return f"{path}:{frame.line}"


def line(functions: Iterable[str]) -> str:
    """The setting that names these functions."""
    return "boundaries = [" + ", ".join(f'"{name}"' for name in dict.fromkeys(functions)) + "]"


def cure(run: Run, general: str, among: list[Frame]) -> tuple[str, str | None]:
    """A cure that speaks of boundaries in general, made exact. Also gives the function that it names."""
    if not isinstance(general, BoundaryCure):
        return general, None
    if isinstance(general, OuterBoundaryCure):  # if a setting named the function, try its caller
        named = run.settings.boundaries
        outer = [frame for frame in among if function([frame]) not in named]
        if function(among) not in named or (caller := function(outer)) is None or caller.endswith(":main"):
            return general, None
        return _naming([*named, caller]), caller
    if (name := function(among)) is None:
        return (_MOVE if general is USE_A_BOUNDARY and _suspects(among) else general), None
    return _naming([*run.settings.boundaries, name]), name


def _naming(functions: list[str]) -> str:
    return f"use `@dejarun.boundary`, or put this under [tool.dejarun] in pyproject.toml: {line(functions)}"


def report(run: Run, what: str, general: str, among: list[Frame], tools: list[Scope]) -> None:
    """Note on a recording's tape what these frames did uncaptured. `tools` are the calls that it may be part of."""
    place = site(run, among)
    for tool in tools:
        run.declare(STAND_IN, str(tool.id), what)
    if (known := run.facts("uncaptured").get(key := f"{place} {what}")) and (tools or "tool" not in known):
        return
    entry: dict[str, Data] = {"site": place, "what": what}
    if tools:
        stands_in = f"in a replay the recorded result of the tool {tools[0].name} stands in for it"
        entry |= {"cure": f"none is needed: {stands_in}", "tool": tools[0].name}
    else:
        entry["cure"], name = cure(run, general, among)
        if name is not None:
            entry |= {"function": name, "boundaries": [*run.settings.boundaries, name]}
    run.declare("uncaptured", key, entry)


def summary(uncaptured: list[dict[str, Any]]) -> list[str]:
    """The entries of `report`, with each cure told once. One `boundaries` line names all the functions."""
    together = _naming([name for each in uncaptured for name in each.get("boundaries", ())])
    by_cure: dict[str, dict[object, list[dict[str, Any]]]] = {}
    for n, each in enumerate(uncaptured):
        causes = by_cure.setdefault(together if "function" in each else each["cure"], {})
        causes.setdefault(each.get("function") or n, []).append(each)
    lines = []
    for text, causes in by_cure.items():
        for first, *more in causes.values():
            place = f"{first['site']}: " if first["site"] else ""
            inside = f", in {first['function']}" if "function" in first else ""
            lines.append(f"  {place}{first['what']}{inside}" + (f" (and {len(more)} more there)" if more else ""))
        lines.append(f"    Cure: {text}")
    return lines
