"""What stands in for the kernel where it cannot stop native code: the tape, and the calls that `ctypes` names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dejarun._engine import context, seal
from dejarun._errors import DejarunError
from dejarun._tape.records import NATIVE, NATIVE_FILES, NATIVE_WRITTEN

if TYPE_CHECKING:
    from dejarun._engine.player import Player

WRAP = "put `@dejarun.boundary` on the function that does this"
_BY_NATIVE_CODE = ", made by native code"
# Functions of the C library that reach the world by themselves.
_ACTS = frozenset({
    "connect", "sendto", "system", "popen", "execv", "execve", "execvp", "posix_spawn", "posix_spawnp", "creat",
    "unlink", "remove", "rename", "mkdir", "rmdir", "truncate",
})  # fmt: skip


def refuse_native_io(player: Player, fences: dict[str, str]) -> None:
    """Raise `DejarunError` if the tape shows native code doing what these fences would let it do again."""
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
            f"really happening again. Replay it on Linux 5.19 or later, or {WRAP} and record again."
        )


def notice_c_calls() -> None:
    """With no watcher, looking up such a function is the last that can be seen of its call."""

    def looked_up(_library: object, name: object) -> None:
        if name in _ACTS and (lane := context.here()) is not None:
            lane.run.uncaptured(f"a call of the C function `{name}`{_BY_NATIVE_CODE}", WRAP)

    seal.watch("ctypes.dlsym", looked_up)
