"""Tapes what a program asks of `readline`'s history, whose file is read and written by native code.

A replay leaves that file alone. Of the earlier lines in it, the tape holds only those that the program looks at.
"""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from dejarun.ext import PLAIN, Call, Lane, NotOnTape, patch_method

_READS = ("read_history_file", "get_current_history_length", "get_history_item")
_WRITES = ("write_history_file", "append_history_file")


def install(module: ModuleType) -> None:
    for name in (*_READS, *_WRITES):
        if hasattr(module, name):  # libedit may lack `append_history_file`
            patch_method(module, name)(partial(_cross, name))


def _cross(name: str, lane: Lane, real: Any, /, *args: Any) -> Any:
    request = {"op": name, "about": [each for each in args if isinstance(each, int)]}
    try:
        return lane.cross(Call("machine", name, request, numbered=False, optional=True), lambda: real(*args), PLAIN)
    except NotOnTape:
        return real(*args) if name in _READS else None
