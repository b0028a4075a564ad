"""Puts on a tape the code that its commit lacks, for `replay --at-recorded`.

A tape is only data, so that text is run unasked only if the store has a *mark* of it, left when it was recorded here.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict

from dejarun._engine import source_digests
from dejarun._engine.paths import is_library
from dejarun._errors import DejarunError
from dejarun._session import process_info
from dejarun._tape import store
from dejarun._tape.header import Header
from dejarun._tape.revision import UNCOMMITTED

if TYPE_CHECKING:
    from dejarun._engine.record.recorder import Recorder

SETTINGS = "pyproject.toml"
_MARKS = "sources"  # a folder of the store
_LONGEST_LISTING = 24_000  # characters of paths, since they travel in one variable of the environment
_LARGEST = 1 << 20  # of a larger file a tape has only the digest
# How only code gives a name to a text: `key: str = "..."`, `key: Key = Key("...")` and `getenv("KEY", "...")`.
_NAMED_TEXT = (
    r"""(?:\b(?P<annotated>\w+): *[\w.\[\]| ]+= *(?:\w+\((?:default=)?)?|get(?:env)?\(["'](?P<variable>\w+)["'], *)"""
    r"""["'](?P<text>[^"'\s]+)["']"""
)


class Listing(TypedDict):
    """The files that differ from the commit, by their paths from the project's folder.

    Attributes:
        with_text: If not, a tape gets their digests alone.
    """

    changed: list[str]
    untracked: list[str]
    with_text: bool


def listing(project: str, revision: Header, with_text: bool = True) -> Listing | None:
    """Ask git. None if there is nothing to tell. What git ignores is left out, since it may hold keys."""
    if (top := process_info.repository(project)) is None:
        return None
    status = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=no"]
    others = ["ls-files", "-z", "--others", "--exclude-standard", "--", "*.py", f"*{SETTINGS}"]
    is_clean = revision.get("commit") and not revision.get("dirty")
    changed = [] if is_clean else [line[3:] for line in process_info.git(top, *status).split(b"\0")]
    room = _LONGEST_LISTING

    def paths(names: list[bytes]) -> list[str]:
        nonlocal room
        files = (os.path.join(top, os.fsdecode(name)) for name in names if name)
        found = [os.path.relpath(file, project) for file in files if not (is_library(file) or file.endswith(".tape"))]
        found.sort(key=lambda path: (path.startswith("../"), not is_code(path)))
        return [path for path in found if (room := room - len(ascii(path)) - 2) > 0]

    found = paths(changed), paths(process_info.git(top, *others).split(b"\0"))
    return Listing(changed=found[0], untracked=found[1], with_text=with_text) if any(found) else None


def is_code(path: str) -> bool:
    return path.endswith(".py") or path == SETTINGS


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


def mark(path: str, content: bytes) -> str:
    return source_digests.digest(ascii(path).encode() + content)


def remember(project: str, marks: Iterable[str]) -> None:
    """Have the store vouch for texts that were just put on a tape."""
    with suppress(OSError, DejarunError):  # a replay then says how to vouch for them
        for each in marks:
            os.makedirs(folder := os.path.join(store.store_folder(project), _MARKS), mode=0o700, exist_ok=True)
            os.close(os.open(os.path.join(folder, each), os.O_CREAT | os.O_WRONLY, 0o600))


def is_remembered(project: str, path: str, content: bytes) -> bool:
    return os.path.isfile(os.path.join(store.location(project), _MARKS, mark(path, content)))
