"""Where a test's tape is kept."""

import re
from hashlib import sha256
from pathlib import Path

import pytest

from dejarun._pytest_plugin import FOLDER

_LONGEST = 80


def file_name(test: str) -> str:
    """Safe on any file system. Only a name that had to be altered has a hyphen, and a digest of the original."""
    if re.fullmatch(r"test[a-z0-9_]*", test) and len(test) <= _LONGEST:
        return f"{test}.tape"
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test)[:_LONGEST].strip("-") or "test"
    return f"{readable}-{sha256(test.encode(errors='backslashreplace')).hexdigest()[:12]}.tape"


def tape_of(item: pytest.Item, project: str) -> Path:
    """Not from the node id, which changes with the root folder and with xdist's groups."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test = "::".join([*classes, item.name]).replace(f"{project}/", "<project>/")
    return item.path.parent / FOLDER / item.path.stem / file_name(test)
