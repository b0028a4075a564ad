"""Which tests have tapes, where those are kept, and what is to be done with them.

It must load under pytest 6 too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import pytest

FOLDER = "tapes"  # beside a test file; it holds a folder with that file's name
REQUEST = "dejarun_request"  # the fixture
REPLAY, RECORD, MISSING, UPDATE, UPDATE_ALL = MODES = ("replay", "record", "missing", "update", "update-all")
_NOT_SEARCHED = ("node_modules", "site-packages", "__pycache__", "build", "dist")
_LONGEST = 80


def source_of(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""


def python_files(top: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(top):
        yield from (Path(parent, name) for name in files if name.endswith(".py"))
        is_searched = "pyvenv.cfg" not in files and "conda-meta" not in folders
        folders[:] = [name for name in folders if is_searched and name[0] != "." and name not in _NOT_SEARCHED]


def project_of(item: pytest.Item) -> str:
    """The folder of the `pyproject.toml` nearest to a test, else the one in which pytest was started."""
    marked = (folder for folder in item.path.parents if (folder / "pyproject.toml").is_file())
    return os.path.realpath(next(marked, item.config.invocation_params.dir))


def is_taped(item: pytest.Item) -> bool:
    asked = item.get_closest_marker("dejarun") or {"dejarun_tape", REQUEST} & {*getattr(item, "fixturenames", ())}
    return bool(asked) and not item.nodeid.partition("::")[0].endswith(".tape")


def named_tape(item: pytest.Item) -> Path | None:
    """The tape that a test's nearest marker names, if one does."""
    given = (named for mark in item.iter_markers("dejarun") for named in (mark.kwargs.get("tape"), *mark.args[:1]))
    return next((item.path.parent / named for named in given if named and isinstance(named, str | os.PathLike)), None)


def is_recorded(item: pytest.Item) -> bool:
    """Whether a marked test is to run live, as things stand. A tape that its marker names is never recorded again."""
    mode, named = item.config.getoption("dejarun"), named_tape(item)
    if mode not in (RECORD, MISSING) or REQUEST in getattr(item, "fixturenames", ()):
        return False
    return (mode == RECORD and not named) or not (named or tape_of(item, project_of(item))).exists()


def is_updating(config: pytest.Config) -> bool:
    return config.getoption("dejarun") in (UPDATE, UPDATE_ALL)


def update_changes(config: pytest.Config) -> dict[str, Any]:
    """The CHANGES that the command line gives to an update."""
    return {name: value for name in ("allow", "loose") if (value := config.getoption(f"dejarun_{name}"))}


def typed_id(item: pytest.Item) -> str:
    """What names a test on a command line, in the folder where pytest was started."""
    _, separator, name = item.nodeid.partition("::")
    return os.path.relpath(item.path, item.config.invocation_params.dir) + separator + name


def file_name(test: str) -> str:
    """Safe on any file system. Only a name that had to be altered has a hyphen, and a digest of the original."""
    if re.fullmatch(r"test[a-z0-9_]*", test) and len(test) <= _LONGEST:
        return f"{test}.tape"
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test)[:_LONGEST].strip("-") or "test"
    return f"{readable}-{sha256(test.encode(errors='backslashreplace')).hexdigest()[:12]}.tape"


def tape_of(item: pytest.Item, project: str) -> Path:
    """The path of a test's tape. A node id would change with the root folder, and with xdist's groups."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test = "::".join([*classes, item.name]).replace(f"{project}/", "<project>/")
    return item.path.parent / FOLDER / item.path.stem / file_name(test)
