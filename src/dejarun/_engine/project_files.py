"""Finds the project's Python files, and the names under which they may be imported. Nothing is run."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse

from dejarun._engine.paths import is_library

_NO_CODE = ("__pycache__", "node_modules")
_BUILT = ("build", "dist")  # `pip install .` leaves a copy of the code there


def python_files(project: str) -> Iterator[str]:
    """Each one's path from the project's folder. Hidden folders, environments and built copies are left out."""

    def holds_code(folder: str) -> bool:
        name = os.path.basename(folder)
        if name in _BUILT and not os.path.exists(os.path.join(folder, "__init__.py")):
            return False
        is_an_environment = is_library(folder) or os.path.exists(os.path.join(folder, "pyvenv.cfg"))
        return not (name.startswith(".") or name in _NO_CODE or is_an_environment)

    for folder, inner, names in os.walk(project):
        inner[:] = sorted(name for name in inner if holds_code(os.path.join(folder, name)))
        yield from (os.path.relpath(f"{folder}/{name}", project) for name in sorted(names) if name.endswith(".py"))


def is_a_test(path: str) -> bool:
    return re.search(r"(^|/)(tests?/|test_[^/]*$|conftest\.py)", path) is not None


def dotted(path: str) -> str:
    """A file's whole path as a module's name: `src.shop` for src/shop/__init__.py."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".").lstrip(".")


def module_names(path: str) -> list[str]:
    """All that a file may be imported as, the shortest first."""
    parts = dotted(path).split(".")
    names = (parts[at:] for at in reversed(range(len(parts))))
    return [".".join(name) for name in names if all(map(str.isidentifier, name))]


def import_folder(project: str, path: str) -> str:
    """The folder of the project that holds a file's outermost package, or else the file."""
    folder = os.path.dirname(path)
    while folder.strip("/") and os.path.isfile(os.path.join(project, folder, "__init__.py")):
        folder = os.path.dirname(folder)
    return folder


def find_module(project: str, module: str, first: Iterable[str] = (), anywhere: bool = False) -> tuple[str, str] | None:
    """The folder of the project from which a module can be imported, and the module's file.

    It tries the folders in `first`, the project's own and `src`, and then with `anywhere` the others.
    """
    files = [module.replace(".", "/") + ending for ending in ("/__init__.py", ".py")]
    for folder in (*first, ".", "src"):
        for path in (os.path.normpath(os.path.join(folder, file)) for file in files):
            if os.path.isfile(whole := os.path.join(project, path)) and not is_library(whole):
                return folder, path
    for path in filterfalse(is_a_test, python_files(project)) if anywhere else ():
        for folder in (path.removesuffix(f"/{file}") for file in files if path.endswith(f"/{file}")):
            if not os.path.isfile(os.path.join(project, folder, "__init__.py")):  # else its name would be longer
                return folder, path
    return None
