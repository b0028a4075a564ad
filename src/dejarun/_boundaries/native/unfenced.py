"""What stands in for the kernel where it cannot stop native code: the tape, and the functions that libraries name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from dejarun._engine import callers, context, native_modules
from dejarun._errors import USE_A_BOUNDARY, DejarunError
from dejarun._seal import audit
from dejarun._tape.records import NATIVE, NATIVE_FILES, NATIVE_WRITTEN
from dejarun.ext import Lane, patch_method

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player

_BY_NATIVE_CODE = ", made by native code"
# Functions of the C library that reach the world by themselves.
_ACTS = frozenset({
    "connect", "sendto", "system", "popen", "execv", "execve", "execvp", "posix_spawn", "posix_spawnp", "creat",
    "unlink", "remove", "rename", "mkdir", "rmdir", "truncate", "open", "open64", "openat", "fopen",
})  # fmt: skip
_C_LIBRARY = ("libc.", "libm.", "libpthread.", "libSystem.")  # how the names of its files begin
_unwatched: list[Player] = []  # the replays that are under way, of tapes that cannot show what native code did


def refuse_native_io(player: Player, fences: dict[str, str]) -> None:
    """Raise `DejarunError` if the tape shows native code doing what these fences would let it do again.

    If the recording was not watched, native code that is able to do such things may not be loaded.
    """
    if "all" in player.changes.live:
        return
    shown = []
    if fences["network"] != "kernel":
        outside_tools = (each for each in player.facts("uncaptured").values() if "tool" not in each)
        shown += [each["what"] for each in outside_tools if each["what"].endswith(_BY_NATIVE_CODE)]
    if fences["files"] != "kernel" and player.facts(NATIVE).get("files"):
        opened = (each["path"] for each in player.facts(NATIVE_FILES).values() if "content" in each)
        shown += [f"a write to {path}{_BY_NATIVE_CODE}" for path in player.facts(NATIVE_WRITTEN)]
        shown += [f"a use of {path}{_BY_NATIVE_CODE}" for path in opened]
    if shown:
        raise DejarunError(
            f"the tape was not replayed. It shows {shown[0]}, and here the kernel has no fence to keep that from "
            f"really happening again. Replay it on Linux 5.19 or later, or {USE_A_BOUNDARY} and record again."
        )
    if "hook" in fences.values() and not player.facts(NATIVE).get("watched"):
        for name in native_modules.loaded():
            if problem := _objection(player, name, sys.modules[name].__file__):
                raise problem
        _judge_later_loads()
        _unwatched.append(player)
        player.at_finish(partial(_unwatched.remove, player))


def _objection(player: Player, name: str, file: Any) -> DejarunError | None:
    package = name.partition(".")[0]
    if native_modules.is_known(name) or package in player.settings.harmless_native:
        return None
    with context.passthrough():
        from dejarun._native.symbols import why_it_may_act

        if (why := why_it_may_act(file)) is None:
            return None
    return DejarunError(
        f"the replay was stopped. The native code of {package} may connect, start programs or write files ({why}). "
        "Its recording was not watched, and here the kernel has no fence to keep that from really happening again. "
        "Replay it on Linux 5.19 or later. Or, if the program does none of that with it outside boundaries, put "
        f'harmless_native = ["{package}"] under [tool.dejarun] in pyproject.toml.'
    )


@cache
def _judge_later_loads() -> None:
    from dejarun._patching.import_hook import when_imported
    from dejarun._seal.tripwires.traffic import announce

    def judge(previous: Callable[..., None] | None, is_an_import: bool, name: Any, file: Any = None, *_: Any) -> None:
        if previous is not None:
            previous(name, file, *_)
        loader: Any = native_modules.is_one(name, file) and name if is_an_import else _loader_of(name)
        for player in list(_unwatched) if loader and not context.PASSTHROUGH.get() else ():
            if problem := _objection(player, loader, file or name):
                raise player.findings.give_up(str(problem))

    audit.watch("import", partial(judge, audit._HANDLERS.get("import"), True))
    audit.watch("ctypes.dlopen", partial(judge, None, False))
    notice_c_calls()

    when_imported("cffi.api", lambda module: _patch_dlopen(module.FFI))
    for name in ("_dbm", "_gdbm"):
        when_imported(name, lambda module: announce(module, "open", lambda path: f"the dbm file {path}"))


def _patch_dlopen(ffi_class: type) -> None:
    @patch_method(ffi_class, "dlopen")
    def _(lane: Lane, real: Callable[..., Any], ffi: Any, name: Any, *flags: Any) -> Any:
        # cffi shows no look-ups of functions, so even the C library counts as able to act.
        for player in list(_unwatched):
            if problem := _objection(player, callers.calling_library() or "cffi", name or ""):
                raise player.findings.give_up(str(problem))
        return real(ffi, name, *flags)


def _loader_of(path: object) -> str | None:
    """The package that loads a library with `ctypes`. None for the C library, whose functions are judged by name."""
    frame, name = sys._getframe(3), str(path).rpartition("/")[2]
    while frame.f_globals.get("__name__") == "ctypes" and frame.f_back is not None:
        frame = frame.f_back
    if not path or callers.owner(frame) < callers.LIBRARY or name.startswith(_C_LIBRARY):
        return None
    return name if callers.owner(frame) == callers.USER else str(frame.f_globals.get("__name__"))


def notice_c_calls() -> None:
    """Report each look-up of a C function that acts. With no watcher, it is the last that can be seen of its call."""

    def looked_up(_library: object, name: object) -> None:
        if name in _ACTS and (lane := context.here()) is not None:
            lane.run.uncaptured(f"a call of the C function `{name}`{_BY_NATIVE_CODE}")

    audit.watch("ctypes.dlsym", looked_up)
