"""How the code of a replay stands to the code that made its tape, for the messages that speak of that."""

import os
from functools import cached_property

from dejarun._engine import source_digests
from dejarun._engine.paths import Paths
from dejarun._tape import revision
from dejarun._tape.reader import Recording

_LARGEST = 4 << 20  # a larger file is compared only if the replay reads it


class Provenance:
    """Use it in `passthrough`. Each `edits` is what the replay has noticed so far.

    Attributes:
        is_as_recorded: The replay runs a copy of the recorded code.
        other_software: How Python and the packages differ from the recording's.
    """

    def __init__(self, recording: Recording, paths: Paths) -> None:
        self._recording, self._paths = recording, paths
        self._sources = recording.facts.get("source", {})
        self.is_as_recorded = False
        self.other_software: list[str] = []

    @cached_property
    def _changed_files(self) -> list[str]:
        """The prompts and other files of the project that have changed or are gone, whether or not they were read."""

        def has_changed(path: str) -> bool:
            if not os.path.isfile(file := self._paths.of_source(path)):
                return not self.is_as_recorded  # there, the tape gives what the copy lacks
            content = source_digests.read(file) if os.path.getsize(file) <= _LARGEST else None
            return content is not None and source_digests.digest(content) != self._sources[path]

        own = (path for path in self._sources if not (path.endswith(".py") or os.path.isabs(path)))
        return [path for path in own if not source_digests.is_data(self._recording.facts, path) and has_changed(path)]

    def all_edits(self, edits: list[str]) -> list[str]:
        return list(dict.fromkeys([*edits, *self._changed_files]))

    def has_other_code(self, edits: list[str]) -> bool:
        return any(edit in self._sources or edit.endswith(".py") for edit in edits)

    def is_unchanged(self, edits: list[str]) -> bool:
        """Whether the code is known to be the recording's. A tape that names none of its files cannot tell."""
        return any(path.endswith(".py") for path in self._sources) and not self.all_edits(edits)

    @property
    def commit(self) -> str | None:
        return revision.describe(self._recording.header, self._recording.facts)

    def could_go_back(self, edits: list[str]) -> bool:
        """Whether `--at-recorded` is worth offering."""
        is_known = bool(self.commit or self._recording.facts.get(revision.UNCOMMITTED))
        if self.is_as_recorded or self._recording.header.get("block"):
            return False
        return is_known if self.has_other_code(edits) else bool(self.other_software)
