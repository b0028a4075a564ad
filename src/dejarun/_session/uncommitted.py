"""Lists the files that a tape's commit lacks, and remembers the texts of those that were put on a tape.

A tape is only data, so such a text is run unasked only if the store has a *mark* of it, left when it was recorded here.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypedDict

from dejarun._engine.paths import is_library
from dejarun._errors import DejarunError
from dejarun._session import process_info
from dejarun._tape import store
from dejarun._tape.header import Header

SETTINGS = "pyproject.toml"
_MARKS = "sources"  # a folder of the store
_LONGEST_LISTING = 24_000  # characters of paths, since they travel in one variable of the environment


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


def mark(path: str, content: bytes) -> str:
    from hashlib import sha256

    return sha256(ascii(path).encode() + content).hexdigest()


def remember(project: str, marks: Iterable[str]) -> None:
    """Have the store vouch for texts that were just put on a tape."""
    with suppress(OSError, DejarunError):  # a replay then says how to vouch for them
        for each in marks:
            os.makedirs(folder := os.path.join(store.store_folder(project), _MARKS), mode=0o700, exist_ok=True)
            os.close(os.open(os.path.join(folder, each), os.O_CREAT | os.O_WRONLY, 0o600))


def is_remembered(project: str, path: str, content: bytes) -> bool:
    return os.path.isfile(os.path.join(store.location(project), _MARKS, mark(path, content)))
