"""Notices edits to the project's code that ran in a child, and so is not run again by a replay."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from dejarun._boundaries.files.state import STATE, Files
from dejarun._engine import sources
from dejarun._engine.paths import is_library
from dejarun._engine.run import Run

_TABLE = "process.source"
_SCRIPTS = (".sh", ".bash", ".zsh", ".js", ".mjs", ".rb", ".pl", ".R")
_INTERPRETERS = ("sh", "bash", "zsh", "dash", "node", "ruby", "perl", "Rscript")
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+\(?\s*([\w., \t]+)", re.MULTILINE)


class _Checked(set[str]):
    def __init__(self, run: Run) -> None:
        super().__init__()


def check_command(run: Run, argv: list[str], folder: str) -> None:
    """Check the script or module that a command runs, if it seems to run one."""
    for before, word in zip(["", *argv], argv, strict=False):
        runs_it = not before or before.startswith("-") or os.path.basename(before).startswith(("python", "run"))
        if before == "-m" and re.fullmatch(r"[\w.]+", word):
            for path in _module_files(folder, f"{word}.__main__"):
                check_file(run, path, folder)
        elif (word.endswith(".py") and runs_it) or _is_script(before, word):
            check_file(run, os.path.normpath(os.path.join(folder, word)))


def _is_script(before: str, word: str) -> bool:
    """In another language: `./deploy.sh`, `bash deploy.sh`."""
    return word.endswith(_SCRIPTS) and os.path.basename(before) in ("", *_INTERPRETERS)


def check_file(run: Run, path: str, root: str | None = None) -> None:
    """Check a file, and the project's modules that it imports from `root`, which is by default its own folder."""
    portable, checked = run.paths.portable(path), run.state(_Checked)
    if portable in checked or portable.startswith("/") or is_library(path):
        return
    checked.add(portable)
    path = os.path.join(run.paths.project, portable)
    if run.state(Files).is_written(portable) or (content := sources.read(path)) is None:
        return
    digest = sources.digest(content)
    run.declare(_TABLE, portable, digest)
    # A file that the run went on to change is its data, not its code.
    if run.facts(_TABLE).get(portable, digest) != digest and not sources.is_state(run.facts(STATE), portable):
        run.drift(f"{portable} has changed, but it ran in a child process, whose recorded answers stand in for it")
    root = root or os.path.dirname(path)
    for package, names in _IMPORT.findall(content) if path.endswith(".py") else ():
        module = package.decode().lstrip(".")
        folder = os.path.dirname(path) if package.startswith(b".") else root
        for name in names.decode().split(","):
            for imported in _module_files(folder, ".".join([module, *name.split()[:1]])):
                check_file(run, imported, root)


def _module_files(folder: str, module: str) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        folder = os.path.join(folder, part)
        yield from (f"{folder}.py", os.path.join(folder, "__init__.py"))
