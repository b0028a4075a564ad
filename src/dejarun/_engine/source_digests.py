"""The user's source files, so that a replay knows whether they were edited."""

import os
import sys
import zlib
from _io import open as _open
from collections.abc import Iterator
from typing import Any

from dejarun._engine import callers, context
from dejarun._engine.run import Run
from dejarun._redaction.redactor import neutral

# A fact table: the project's paths that come from the tape. True if all that is below one does too, "." included.
STATE = "file.state"
RAN = "source.ran"  # a fact table: those of them that were also run from the disk, as code
UNRUN = "source.unrun"  # a fact table: by a function's title, [path, name, digest] for each definition that it reaches
_SCRIPT = sys.argv[0] if sys.argv else ""
executed: set[str] = set()  # the user's files that ran, also those that a runner loaded without importing them
preloaded: set[str] = set()  # a warm parent's modules, which are not the user's. A look at one would copy its pages.


def is_state(table: dict[str, bool], portable: str) -> bool:
    """Whether the table `STATE` covers a path of the project."""
    if portable in table or table.get("."):
        return True
    while portable := portable.rpartition("/")[0]:
        if table.get(portable):
            return True
    return False


def is_data(facts: dict[str, dict[str, Any]], portable: str) -> bool:
    """Whether a file comes from the tape alone, so that what the disk holds now is no edit."""
    is_taped = not portable.startswith("/") and is_state(facts.get(STATE, {}), portable)
    return is_taped and portable not in facts.get(RAN, ())


def is_installed_program(run: Run) -> bool:
    """Whether the process is an installed program that ran none of the project's code, but for what it wrote there."""
    main = getattr(sys.modules.get("__main__"), "__file__", _SCRIPT)  # a script loses that name as it ends
    if callers.owner_of(main) == callers.USER:
        return False
    ran = (run.paths.portable(file) for file in files())
    return all(path.startswith("/") or is_state(run.facts(STATE), path) for path in ran)


def digest(content: bytes) -> str:
    from hashlib import sha256

    return sha256(content).hexdigest()


def checksum(run: Run, data: bytes, start: int = 0) -> int:
    """A checksum that is the same wherever the project is, and for text with a secret as with its placeholder."""
    if b"\0" not in data:
        data = neutral(run.redactor.data(data).decode("latin-1")).encode("latin-1")
    for root in sorted({run.paths.project, run.paths.recorded_project}, key=len, reverse=True):
        data = data.replace(os.fsencode(root), b"")
    return zlib.crc32(data, start)


def read(path: str) -> bytes | None:
    try:
        with context.passthrough(), _open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def loaded() -> Iterator[tuple[str, bytes]]:
    """The path and content of each of the user's modules that has been imported."""
    for file in _imported():
        if (content := read(file)) is not None:
            yield file, content


def files() -> set[str]:
    """The user's files that have been imported or run."""
    return {*executed, *_imported()}


def _imported() -> Iterator[str]:
    names = [name for name in list(sys.modules) if name not in preloaded] if preloaded else None
    for module in list(sys.modules.values()) if names is None else map(sys.modules.get, names):
        try:  # not `getattr`, which would wake a lazy module
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if type(file) is str and file.endswith(".py") and callers.owner_of(file) == callers.USER:
            yield file
