"""Which of the project's files a run's unmarked tests need. It is read from the source, before anything is imported."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from dejarun._pytest_plugin.names import FOLDER, python_files, source_of

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+[.\w]+[ \t]+)?import[ \t]+(?:\([^)]*\)|.*)", re.MULTILINE)
_MARKER = re.compile(r"[\w.]*mark\.dejarun\b").match


def _tests(node: ast.Module | ast.ClassDef, tapes: set[str], is_marked: bool) -> Iterator[tuple[set[str], bool]]:
    """Each test's names, and whether it is marked. A tape shows a marker that has another name, or is a hook's."""
    is_marked |= any(re.match(r"pytestmark\b.*mark\.dejarun\b", ast.unparse(each)) for each in node.body)
    for each in node.body:
        if isinstance(each, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            decorators = [*map(ast.unparse, each.decorator_list)]
            is_asked = is_marked or any(map(_MARKER, decorators))
            if isinstance(each, ast.ClassDef):
                yield from (({each.name, *names}, marked) for names, marked in _tests(each, tapes, is_asked))
            elif each.name.startswith("test") and not any("fixture" in text.partition("(")[0] for text in decorators):
                has_a_tape = each.name in tapes and "marks=" not in "".join(decorators)
                yield {each.name}, is_asked or has_a_tape or "dejarun_tape" in (arg.arg for arg in each.args.args)


def sort(config: pytest.Config, files: list[Path]) -> tuple[set[str], set[Path]]:
    """Of these test files, those with marked tests that are going to run, and those with unmarked ones."""
    options, marked, unmarked = config.known_args_namespace, set(), set()
    terms = [] if " or " in options.markexpr else options.markexpr.split(" and ")
    given = [word.partition("[")[0].split("::") for word in options.file_or_dir]
    for file in files:
        tapes = {word for tape in (file.parent / FOLDER / file.stem).glob("*.tape") for word in tape.stem.split("-")}
        chosen = [set(names) for path, *names in given if config.invocation_params.dir / path == file] or [set()]
        kinds = set()
        if tapes or b"dejarun" in source_of(file):
            with suppress(SyntaxError, ValueError):
                tests = _tests(ast.parse(source_of(file)), tapes, False)
                kinds = {is_marked for names, is_marked in tests if any(each <= names for each in chosen)}
        if True in kinds and "not dejarun" not in terms:
            marked.add(os.path.realpath(file))
        if kinds != {True} and "dejarun" not in terms:
            unmarked.add(file)
    return marked, unmarked


def imported_by(files: set[Path], root: Path) -> set[str]:
    """These, their `conftest.py` files and packages, and each module whose name is in an import of one, and so on."""
    by_name: dict[bytes, list[Path]] = {}
    for file in python_files(root) if files else ():
        by_name.setdefault(os.fsencode(file.parent.name if file.stem == "__init__" else file.stem), []).append(file)
    folders = {folder for file in files for folder in file.parents}
    found = [*files, *(folder / name for folder in folders for name in ("conftest.py", "__init__.py"))]
    for file in found:
        for word in re.findall(rb"\w+", b" ".join(_IMPORT.findall(source_of(file)))):
            found += by_name.pop(word, ())
    return {*map(os.path.realpath, found)}
