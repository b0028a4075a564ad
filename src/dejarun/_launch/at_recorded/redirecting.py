"""Leads a command and its imports away from the checkout, to the copy of the recorded code."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import FileFinder, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._engine.paths import is_library, is_within, lineage
from dejarun._launch.protocol import RecordedCode


def in_the_copy(code: RecordedCode, path: str) -> str:
    """Where an absolute path of the checkout is in the copy. Any other stays, and so does one of an environment."""
    if not os.path.isabs(path) or is_library(path):
        return path
    with context.passthrough():
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        markers = (f"{folder}/pyvenv.cfg" for folder in lineage(real) if is_within(folder, code["top"]))
        if not is_within(real, code["top"]) or is_within(real, code["copy"]) or any(map(os.path.isfile, markers)):
            return path
    return os.path.normpath(os.path.join(code["copy"], os.path.relpath(real, code["top"])))


def command(code: RecordedCode, words: list[str], cwd: str) -> list[str]:
    """A command that would run in the checkout's folder `cwd`, for that folder of the copy."""

    def moved(word: str) -> str:
        option = found[0] if (found := re.match(r"[\w-]+=(?=/)", word)) else ""
        path = word.removeprefix(option)
        whole = os.path.normpath(os.path.join(cwd, path))
        if os.path.isabs(path):
            return option + in_the_copy(code, path)
        return whole if "/" in path and os.path.isfile(whole) and in_the_copy(code, whole) == whole else word

    return list(map(moved, words))


def imports(code: RecordedCode) -> None:
    """Have this process import from the copy what an editable install, or `sys.path`, would take from the checkout."""
    hooks = list(sys.path_hooks)

    def finder_for(entry: str) -> Any:
        if (folder := in_the_copy(code, entry)) == entry:
            raise ImportError
        for hook in hooks:
            with suppress(ImportError):
                return hook(folder)
        return FileFinder(folder)  # it finds nothing

    sys.path[:] = [in_the_copy(code, entry) for entry in sys.path]
    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(code))


class _Finder:
    """Corrects the finders after it, since an editable install may bring one of its own."""

    def __init__(self, code: RecordedCode) -> None:
        self._code = code

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        folder = self._code["packages"].get(name)
        own = None if folder is None else PathFinder.find_spec(name, [folder])
        if own is not None and name.lower().replace("_", "-") in self._code["distributions"]:
            return own  # and not an installed copy of the project
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.origin is None or (file := in_the_copy(self._code, spec.origin)) == spec.origin:
            return spec or own
        with context.passthrough():
            if os.path.isfile(file):
                return spec_from_file_location(name, file)
        if own is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return own
