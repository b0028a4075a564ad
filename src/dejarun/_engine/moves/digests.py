"""Tells code that a replay does not run and that has only moved, from such code that was edited as well."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, islice

from dejarun._engine import definitions, project_files
from dejarun._engine.moves.homes import Homes
from dejarun._engine.moves.spellings import imports_of, respelled

_MOST_SPELLINGS = 500  # of one definition


class MovedCode:
    """Compares what one function reached in the recording with what it reaches now. Use it in `passthrough`.

    Both are lists of `[path, name, digest]`. Imports of the project's own code are left out on both sides, since what
    they lead to is listed itself.
    """

    def __init__(self, homes: Homes, recorded: list[list[str]], now: list[list[str]]) -> None:
        self._homes, self._recorded, self._now = homes, recorded, now
        self._earlier_files = list(dict.fromkeys([*(path for path, _, _ in recorded), *homes.recorded]))
        self._spellings: dict[tuple[str, str], set[str]] = {}

    def has_moved(self) -> bool:
        """Whether a definition has left its file, or the function now reaches it in another."""
        places = {(path, name) for path, name, _ in self._recorded}
        names = {name for _, name in places}
        is_elsewhere = any(name in names and (path, name) not in places for path, name, _ in self._now)
        return is_elsewhere or not all(self._nodes(*place) for place in places)

    def edited(self) -> Iterator[str]:
        """The definitions that are new or other than they were, and then those that are gone."""
        told = set()
        for path, name, _ in self._now:
            digests = {digest for _, other, digest in self._recorded if other == name}
            if not (self._is_an_own_import(path, name) or any(self._had(path, name, each) for each in digests)):
                told.add(name)
                yield f"{name} in {path}"
        for path, name, digest in self._recorded:
            if name not in told and not any(self._had(each, name, digest) for each in self._files_with(path, name)):
                yield from [f"{name} in {path}"] * (digest not in self._own_imports(name))

    def _files_with(self, path: str, name: str) -> Iterator[str]:
        yield from (path, *(file for file, other, _ in self._now if other == name))
        yield from filterfalse(self._homes.is_unchanged, self._homes.mentioning(name.partition("<")[0]))

    def _nodes(self, path: str, name: str) -> list[ast.AST]:
        file = self._homes.paths.of_source(path)
        return definitions.in_file(file).get(name, []) if os.path.isfile(file) else []

    def _is_an_own_import(self, path: str, name: str) -> bool:
        file = self._homes.paths.of_source(path)
        return all(definitions.imports_own_code(file, node) for node in self._nodes(path, name))

    def _had(self, path: str, name: str, digest: str) -> bool:
        """Whether a definition is the one with that digest, but for the modules that it names."""
        if not (nodes := self._nodes(path, name)) or definitions.digest(nodes) == digest:
            return bool(nodes)
        if (path, name) not in self._spellings:
            texts = respelled("\n".join(map(ast.unparse, nodes)), self._present_files, self._files_that_had)
            is_bare = isinstance(nodes[0], ast.expr)
            self._spellings[path, name] = {_digest(text, is_bare) for text in islice(texts, _MOST_SPELLINGS)}
        return digest in self._spellings[path, name]

    @cached_property
    def _present_files(self) -> set[str]:
        return {*self._homes.new_or_changed, *self._homes.recorded}

    def _files_that_had(self, name: str) -> list[str]:
        return list(dict.fromkeys(path for path, other, _ in self._recorded if name in (other, "")))

    def _own_imports(self, bound: str) -> Iterator[str]:
        """The digest of each statement by which the recorded code may have imported its own code under a name."""
        bound = bound.rpartition(".")[2]
        for path in self._earlier_files:
            names = [name for file, name, _ in self._recorded if file == path and name.isidentifier()]
            for module in project_files.module_names(path):
                for name in (None, *names):
                    for text in imports_of(module, name):
                        is_plain = text.rpartition(" ")[2].partition(".")[0] == bound
                        yield _digest(text if is_plain else f"{text} as {bound}")


def _digest(text: str, is_bare: bool = False) -> str:
    """The digest of some statements, or with `is_bare`, of some expressions."""
    with suppress(SyntaxError, ValueError, RecursionError):
        return definitions.digest([getattr(each, "value", each) if is_bare else each for each in ast.parse(text).body])
    return ""
