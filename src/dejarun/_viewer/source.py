"""The lines around a step's site. A tape holds only a digest of each source file, so they come from the disk."""

import os
from contextlib import suppress

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._engine import source_digests
from dejarun._providers.parts import Json
from dejarun._session import lifecycle

_AROUND, _WIDEST, _LARGEST = 4, 400, 4 << 20


class Source:
    """A tape cannot make this show just any file: only one whose digest it has, or else the project's own Python.

    Args:
        edited: Also show a file of the project that has changed since the recording.
    """

    def __init__(self, tape: Tape, project: str, edited: bool) -> None:
        self._digests = tape._recording.facts.get("source", {})
        self._project, self._then, self._edited = os.path.realpath(project), str(tape.header.get("project")), edited
        self._redactor = lifecycle.new_redactor(_settings.load(project))
        self._files: dict[str, tuple[list[str], bool] | None] = {}

    def around(self, site: str | None) -> Json | None:
        name, _, number = (site or "").rpartition(":")
        if name not in self._digests or not number.isdecimal() or len(number) > 9:
            return None
        if name not in self._files:
            self._files[name] = self._find(name)
        if (found := self._files[name]) is None:
            return None
        line = int(number)
        first = max(line - _AROUND, 1)
        lines = [text[:_WIDEST] for text in found[0][first - 1 : line + _AROUND]]
        return {"first": first, "line": line, "lines": lines, "changed": found[1]}

    def _find(self, name: str) -> tuple[list[str], bool] | None:
        here = _read(path := os.path.join(self._project, name))
        installed_from = os.path.join(self._project, "src", name)
        for content in (here, _read(os.path.join(self._then, name)), _read(installed_from)):
            if content is not None and source_digests.digest(content) == self._digests[name]:
                return self._lines(content), False
        if self._edited and here is not None:
            path = os.path.realpath(path)
            if path.endswith(".py") and path.startswith(self._project + os.sep):
                return self._lines(here), True
        return None

    def _lines(self, content: bytes) -> list[str]:
        text: str = self._redactor.data(content.decode(errors="replace"))
        return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _read(path: str) -> bytes | None:
    with suppress(OSError):
        if os.path.isfile(path) and 0 < os.path.getsize(path) <= _LARGEST:
            return source_digests.read(path)
    return None
