"""Finds the key under which a tape knows a read or a wait whose code has moved. `callers.py` makes the keys."""

from collections.abc import Iterable
from itertools import islice

from dejarun._engine import callers, source_digests
from dejarun._engine.moves.homes import Homes
from dejarun._engine.moves.spellings import respelled

_MOST_SPELLINGS = 5000  # of one line


class Keys:
    """A key is `WHAT via module function lines`. Call its methods in `passthrough`."""

    def __init__(self, homes: Homes, recorded: Iterable[str]) -> None:
        self._homes = homes
        self._recorded: dict[str, dict[tuple[str, ...], None]] = {}  # by all that comes before the module
        for start, *rest in (key.rsplit(" ", 3) for key in recorded):
            if len(rest) == 3:
                self._recorded.setdefault(start, {})[tuple(rest)] = None
        self._heirs: dict[tuple[str, ...], str] = {}  # a recorded module and function -> the module that has it now
        self._spellings: dict[str, set[str]] = {}

    def recorded(self, key: str) -> str:
        """The tape's key for the very same lines of code, wherever they were. Without one, `key` itself."""
        start, module, function, lines = key.rsplit(" ", 3)
        known, chain = self._recorded.get(start, {}), callers.lines_by_digests.get((module, lines))
        if chain is None or (module, function, lines) in known:
            return key

        def rank(other: tuple[str, ...]) -> tuple[bool, ...]:
            is_taken = self._heirs.get(other[:2], module) != module
            is_renamed = other[0].rpartition(".")[2] != module.rpartition(".")[2]
            return other[:2] != (module, function), other[2].count(",") != lines.count(","), is_renamed, is_taken

        if not (alike := [other for other in known if self._is_the_same(module, function, chain, *other)]):
            return key
        self._heirs.setdefault((best := min(alike, key=rank))[:2], module)
        return " ".join((start, *best))

    def _is_the_same(self, module: str, function: str, chain: list[tuple[str, str]], *other: str) -> bool:
        old_module, old_function, old_lines = other
        is_in_place, digests = (old_module, old_function) == (module, function), old_lines.split(",")
        if old_lines == "-":  # it was installed, and was taken for a library
            return is_in_place
        # The top level of a script may have become the body of a function.
        is_wrapped = old_module == "__main__" and (old_function == "<module>" or function.endswith(f".{old_function}"))
        if not (is_in_place or ((old_function == function or is_wrapped) and self.has_left(*other))):
            return False
        # A script that is now a module has further callers, and the reverse.
        if len(digests) != len(chain) and is_in_place and all(self._is_recorded(file) for file, _ in chain):
            return False
        pairs = zip(digests, chain, strict=False)
        return all(was == callers.line_digest(text) or was in self._digests_of(text) for was, (_, text) in pairs)

    def _is_recorded(self, file: str) -> bool:
        return self._homes.paths.portable(file) in self._homes.recorded

    def has_left(self, module: str, function: str, lines: str) -> bool:
        """Whether a recorded caller is no longer in its module."""
        if (path := self._homes.file_of_module(module)) is None:
            return True
        texts = callers.source_lines(self._homes.paths.of_source(path))
        has_the_line = lines.partition(",")[0] in map(callers.line_digest, texts)
        return not (has_the_line and (function.startswith("<") or self._homes.defines(path, function)))

    def _digests_of(self, text: str) -> set[str]:
        if text not in self._spellings:
            homes = self._homes
            loaded = list(map(homes.paths.portable, source_digests.files())) if homes.changed else []

            def earlier_files(name: str) -> list[str]:
                if not any(not homes.is_unchanged(path) and homes.defines(path, name) for path in loaded):
                    return []
                return [path for path in homes.changed if not homes.defines(path, name)]

            spellings = islice(respelled(text, loaded, earlier_files), _MOST_SPELLINGS)
            self._spellings[text] = set(map(callers.line_digest, spellings))
        return self._spellings[text]
