"""Which file of the project defines a name now, given the one that did in the recording."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from functools import cached_property
from types import ModuleType

from dejarun._engine import callers, context, project_files, source_digests
from dejarun._engine.paths import Paths
from dejarun._values import Data

_MAIN = ("__main__", "__mp_main__")


class Homes:
    """Compares the project's Python files with a tape's table `source`. All paths are portable. Use `passthrough`."""

    def __init__(self, paths: Paths, sources: Mapping[str, Data]) -> None:
        self.paths = paths
        self.recorded = {path: digest for path, digest in sources.items() if path.endswith(".py")}
        self._digests: dict[str, str | None] = {}
        self._names: dict[str, set[str]] = {}
        self._mentions: dict[bytes, list[str]] = {}
        self._known: dict[tuple[str, str], str] = {}

    def _content(self, path: str) -> bytes | None:
        return source_digests.read(file) if os.path.isfile(file := self.paths.of_source(path)) else None

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            self._digests[path] = None if (content := self._content(path)) is None else source_digests.digest(content)
        return self._digests[path]

    def is_unchanged(self, path: str) -> bool:
        return path in self.recorded and self._digest(path) == self.recorded[path]

    @cached_property
    def changed(self) -> list[str]:
        """The recording's files that were edited or are gone."""
        return [path for path in self.recorded if not self.is_unchanged(path)]

    @cached_property
    def files(self) -> list[str]:
        """All that the project has now."""
        return list(project_files.python_files(self.paths.project))

    @cached_property
    def new_or_changed(self) -> list[str]:
        """The files that code may have moved to."""
        return [path for path in self.files if not self.is_unchanged(path)]

    def names_in(self, path: str) -> set[str]:
        """What a file defines at its top level. A name that it only imports is left out."""
        if path not in self._names:
            from dejarun._engine import definitions

            self._names[path] = definitions.own_names(self._content(path) or b"")
        return self._names[path]

    def defines(self, path: str, qualified_name: str) -> bool:
        return _outermost(qualified_name) in self.names_in(path)

    def mentioning(self, name: str) -> list[str]:
        """The files that have a name anywhere in their text, which is quicker to tell than what they define."""
        if (word := _outermost(name).encode(errors="replace")) not in self._mentions:
            self._mentions[word] = [path for path in self.files if word in (self._content(path) or b"")]
        return self._mentions[word]

    def home_of(self, name: str, was_in: str | None) -> str | None:
        """The file that a definition has moved to, unless several are equally likely. `was_in` is None for a script."""
        among = (path for path in self.mentioning(name) if was_in is None or not self.is_unchanged(path))
        loaded, old = set(map(self.paths.portable, source_digests.files())), was_in or ""
        ranked: dict[tuple[bool, ...], list[str]] = {}
        for path in (path for path in among if self.defines(path, name)):
            is_a_copy, is_a_test = self._digest(path) == self.recorded.get(old), project_files.is_a_test(path)
            rank = (is_a_copy, not is_a_test, path in loaded, _stem(path) == _stem(old), not self.is_unchanged(path))
            ranked.setdefault(rank, []).append(path)
        best = ranked[max(ranked)] if ranked else []
        return best[0] if len(best) == 1 else None

    def file_of_module(self, module: str) -> str | None:
        """The file of a module of the user's that is loaded."""
        loaded = sys.modules.get(module)
        file = vars(loaded).get("__file__") if type(loaded) is ModuleType else None
        is_own = type(file) is str and callers.owner_of(file) == callers.USER
        return self.paths.portable(os.path.abspath(str(file))) if is_own else None

    def file_of(self, module: str, name: str) -> str | None:
        """The file that now holds a class or function, which the tape or the program knows by that module's name."""
        if (module, name) not in self._known:
            if (found := self._search(module, name)) is None:
                return None
            self._known[module, name] = found
        return self._known[module, name]

    def _search(self, module: str, name: str) -> str | None:
        if (loaded := self.file_of_module(module)) is None and module in sys.modules and module not in _MAIN:
            return None  # a library's
        recorded = self._recorded_as(module)
        for path in filter(None, (loaded, *recorded)):
            if (module not in _MAIN and self.is_unchanged(path)) or self.defines(path, name):
                return path
        if module in _MAIN and self.recorded:
            return self.home_of(name, None)
        return next(filter(None, (self.home_of(name, path) for path in recorded)), loaded)

    def _recorded_as(self, module: str) -> list[str]:
        return [path for path in self.recorded if f".{project_files.dotted(path)}".endswith(f".{module}")]

    def function_name(self, name: str) -> str:
        """A boundary's `file:function`, with the file that holds it now."""
        stem, _, function = name.partition(":")
        recorded = self._recorded_as(stem)
        if any(self.is_unchanged(path) or self.defines(path, function) for path in recorded):
            return name
        home = next(filter(None, (self.home_of(function, path) for path in recorded)), None)
        return name if home is None else f"{_stem(home)}:{function}"

    def class_name(self, name: str) -> str:
        """A class's `module:name`, with the loaded module that holds it now."""
        module, _, inner = name.partition(":")
        with context.passthrough():
            if (home := self.file_of(module, inner)) in (None, self.file_of_module(module)):
                return name
            return next((f"{each}:{inner}" for each in list(sys.modules) if self.file_of_module(each) == home), name)


def _stem(path: str) -> str:
    return project_files.dotted(path).rpartition(".")[2]


def _outermost(qualified_name: str) -> str:
    return re.split(r"[.\[]", qualified_name)[0]
