"""Which tests have tapes, and where those are kept. It must load under pytest 6 too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import pytest

FOLDER = "tapes"  # beside a test file; it holds a folder with that file's name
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
    asked = item.get_closest_marker("dejarun") or "dejarun_tape" in getattr(item, "fixturenames", ())
    return bool(asked) and not item.nodeid.partition("::")[0].endswith(".tape")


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
