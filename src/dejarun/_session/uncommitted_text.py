"""Puts on a tape the code that its commit lacks, for `replay --at-recorded`."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from dejarun._engine import source_digests
from dejarun._session.uncommitted import SETTINGS, Listing, is_code, mark
from dejarun._tape.revision import UNCOMMITTED

if TYPE_CHECKING:
    from dejarun._engine.record.recorder import Recorder

_LARGEST = 1 << 20  # of a larger file a tape has only the digest
# How only code gives a name to a text: `key: str = "..."`, `key: Key = Key("...")` and `getenv("KEY", "...")`.
_NAMED_TEXT = (
    r"""(?:\b(?P<annotated>\w+): *[\w.\[\]| ]+= *(?:\w+\((?:default=)?)?|get(?:env)?\(["'](?P<variable>\w+)["'], *)"""
    r"""["'](?P<text>[^"'\s]+)["']"""
)


class Uncommitted:
    """The listed files, as they are when a run begins. Use it in `passthrough`."""

    def __init__(self, project: str, listed: Listing) -> None:
        self._changed, self._with_text = set(listed["changed"]), listed["with_text"]
        self._waiting: dict[str, tuple[str, bytes] | None] = {}  # each file's digest and content
        for path in (*listed["changed"], *listed["untracked"]):
            if not os.path.lexists(file := os.path.join(project, path)):
                self._waiting[path] = None
            elif os.path.isfile(file) and (is_code(path) or os.path.getsize(file) <= _LARGEST):
                content = source_digests.read(file) or b""
                self._waiting[path] = source_digests.digest(content), content

    def put_on(self, recorder: Recorder) -> list[str]:
        """Add the edited code, and any other listed file that the run has used so far. Returns the new marks.

        The later this is called, the more secrets are known. Safe to repeat.
        """
        named = {each[0] for listed in list(recorder.facts(source_digests.UNRUN).values()) for each in listed}
        used, marks = set(recorder.facts("source").values()), []
        for path, found in list(self._waiting.items()):
            is_edited_code = path == SETTINGS or (path in self._changed and is_code(path) and path[:3] != "../")
            if found is None and is_code(path):
                recorder.declare(UNCOMMITTED, path, None)
            elif found is not None and (is_edited_code or found[0] in used or path in named):
                digest, content, text = *found, None
                if self._with_text and len(content) <= _LARGEST and b"\0" not in content:
                    text = _redacted(recorder, content.decode(errors="surrogateescape"))
                    marks += [mark(path, each) for each in {content, text.encode(errors="surrogateescape")}]
                recorder.declare(UNCOMMITTED, path, [digest, text])
            else:
                continue
            del self._waiting[path]
        return marks


def _redacted(recorder: Recorder, source: str) -> str:
    """Use a copy of the redactor: a replay would not learn what the source teaches, and would then redact less."""
    redactor = recorder.redactor.copy()
    for found in re.finditer(_NAMED_TEXT, source):
        redactor.learn(found["annotated"] or found["variable"], found["text"])
    return str(redactor.data(source))
