"""Notices edits to the project's code that ran in a child, and so is not run again by a replay.

A child cannot be watched, so its code is taken to be the script that its command runs, and all that this names in turn.
"""

import ast
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from shutil import which

from dejarun._boundaries.files.patching import files_of
from dejarun._boundaries.files.state import STATE
from dejarun._engine import context, source_digests
from dejarun._engine.paths import is_library
from dejarun._engine.run import Run

_TABLE = "process.source"  # path -> digest, or None for a file that changed during the run
_SCRIPTS = (".py", ".sh", ".bash", ".zsh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".pm", ".R", ".mk")
_RECIPES = {"make": "Makefile", "just": "justfile"} | dict.fromkeys(("npm", "pnpm", "yarn"), "package.json")
_TESTS = ("conftest.py", "test_*.py", "test*/**/*.py")
_SHELLS = r"(ba|z|da)?sh"
_RUNNERS = rf"{_SHELLS}|(i?python|pypy)[\d.]*|pytest|uvx?|node|npx|tsx|bun|deno|ruby|perl|Rscript|run"
_PREFIXES = ("env", "timeout", "nohup", "sudo", "exec", "source", ".", "if", "then", "else", "do")
_VARIABLE = r"\$\w+|%s"  # the other forms end in a bracket, which is no part of a word
_MODULE = r"(?:(?<!\S)-m|\bimport|\bfrom(?= \S+ import ))\s+([\w.]+)"


class _Checked(set[str]):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        if not run.replaying:
            run.at_finish(self._forget_changed)

    def _forget_changed(self) -> None:
        """Drop the digest of each file that the run changed, even through a child: it is data and not its code."""
        for path in self._run.facts(_TABLE).keys() & self:
            with context.passthrough(), suppress(OSError):
                if os.stat(os.path.join(self._run.paths.project, path)).st_mtime_ns > self._run.started:
                    self._run.declare(_TABLE, path, None)


def check_command(run: Run, argv: list[str], folder: str) -> None:
    """Check the scripts and modules that a command seems to run."""
    is_first, runner = True, ""
    with context.passthrough():
        for before, word in zip(["", *argv], argv, strict=False):
            name, path = os.path.basename(word), os.path.normpath(os.path.join(folder, word))
            if name in ("pytest", "unittest") and (is_first or runner) and not any(".py" in each for each in argv):
                for test in (each for pattern in _TESTS for each in glob(pattern, root_dir=folder, recursive=True)):
                    check_file(run, os.path.join(folder, test), folder)
            elif is_first and (tool := which(path if "/" in word else word)) and is_library(tool) and _is_script(tool):
                _follow(run, source_digests.read(tool) or b"", tool, folder)  # it may be the project's entry point
            if before == "cd":
                folder = path
            elif re.fullmatch(_SHELLS, runner) and re.fullmatch(r"-\w*c", before):
                check_command(run, _words(word), folder)
            elif runner.startswith("python") and before == "-c":
                _follow(run, word.encode(errors="replace"), os.path.join(folder, "-c.py"), folder)
            elif name in _RECIPES and (is_first or runner):
                check_file(run, os.path.join(folder, _RECIPES[name]), folder)
            elif (re.fullmatch(_RUNNERS, name) or (is_first and word in _PREFIXES)) and not _is_script(path):
                runner = name
            elif before == "-m" and re.fullmatch(r"[\w.]+", word):
                runner = ""
                for each in _module_files(folder, f"{word}.__main__"):
                    check_file(run, each, folder)
            elif (is_first or runner) and _is_script(path):
                runner = ""
                check_file(run, path, folder)
            if is_over := not word.strip("&|;(){\n"):
                runner = ""
            is_first = is_over or (is_first and "=" in word)


def _words(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True, punctuation_chars="&|;()\n")
    words.whitespace, words.whitespace_split, words.commenters = " \t", True, ""
    with suppress(ValueError):  # only the shell can parse it
        return list(words)
    return line.split()


def _is_script(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return path.endswith(_SCRIPTS) or file.read(2) == b"#!"
    return False


def check_file(run: Run, path: str, cwd: str | None = None) -> None:
    """Check a script that runs in the folder `cwd`, and the project's code that it imports or calls."""
    portable, checked = run.paths.portable(path := os.path.normpath(path)), run.state(_Checked)
    if portable in checked or portable.startswith("/") or is_library(path):
        return
    checked.add(portable)
    path = os.path.join(run.paths.project, portable)
    if files_of(run).is_written(portable) or (content := source_digests.read(path)) is None:
        return
    digest = source_digests.digest(content)
    run.declare(_TABLE, portable, digest)
    has_changed = run.facts(_TABLE).get(portable) not in (None, digest) or _has_moved_and_changed(run, portable, digest)
    if has_changed and not source_digests.is_state(run.facts(STATE), portable) and not run.is_live(run.root, "process"):
        summary = f"{portable} has changed, but it ran in a child process, whose recorded answers stand in for it"
        run.drift("unused", portable, summary, untried=True)
    with context.passthrough():
        _follow(run, content, path, cwd or os.path.dirname(path))


def _has_moved_and_changed(run: Run, portable: str, digest: str) -> bool:
    """Whether a file may stand in the place of a recorded one that is gone, and has other content."""
    recorded = run.facts(_TABLE)
    if portable in recorded or digest in recorded.values():
        return False
    with context.passthrough():
        return any(was and not os.path.exists(run.paths.of_source(path)) for path, was in recorded.items())


def _follow(run: Run, content: bytes, path: str, cwd: str) -> None:
    """Check each script and module that a script names, in any folder where it may look for them."""
    own, suffix = os.path.dirname(path), os.path.splitext(path)[1]
    if suffix == ".py" or re.match(rb"#!.*python", content):
        text, endings = " ".join(_names_in_python(content)), [""]
    else:
        text = re.sub(r"(?m)(^|\s)(#|// ).*", "", content.decode(errors="replace"))
        endings = ["", *([suffix, ".pm", "/index.js"] if suffix not in ("", ".sh", ".json") else [])]
    words = {word.lstrip("/") for word in re.findall(r"[\w./-]+", text)}
    importable = (each for each in sys.path if isinstance(each, str) and not is_library(each))
    folders = {own, cwd, *map(os.path.abspath, importable)}
    folders |= set(filter(os.path.isdir, (os.path.normpath(f"{at}/{word}") for at in (own, cwd) for word in words)))
    files = {each for at in folders for word in words for end in endings if _is_script(each := f"{at}/{word}{end}")}
    if not is_library(path):
        files.update(_completions(run, text, (own, cwd)))
    for module in set(re.findall(_MODULE, text)):
        level = len(module) - len(module.lstrip("."))
        for at in [own + "/.." * (level - 1)] if level else folders:
            files.update(_module_files(at, f"{module}.__main__" if f"-m {module}" in text else module))
    for file in sorted(files):
        check_file(run, file, cwd)


def _completions(run: Run, text: str, folders: tuple[str, ...]) -> Iterator[str]:
    """The scripts that a name may stand for, if a part of it is computed: `steps/$job`, `plugins.{name}`, `*.sh`.

    The program's own modules are left out. A replay runs those, so an edit to them has its chance to act.
    """
    words = set(re.findall(r"[\w./-]+", re.sub(_VARIABLE, " ", text)))
    patterns = {f"*{word}" for word in words if word in _SCRIPTS}
    patterns |= {f"{word.strip('/')}/*" for word in words if word.endswith("/") and word.strip("./")}
    patterns |= {f"{word.replace('.', '/')}*.py" for word in words if re.fullmatch(r"(\w+\.)+", word)}
    for file in (f"{at}/{name}" for at in folders for pattern in patterns for name in glob(pattern, root_dir=at)):
        if _is_script(file) and run.paths.portable(os.path.normpath(file)) not in run.facts("source"):
            yield file


def _names_in_python(content: bytes) -> Iterator[str]:
    """Its imports, each as `import a.b`, and its strings, which may be commands and paths."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = "." * getattr(node, "level", 0) + "".join(f"{m}." for m in [getattr(node, "module", "")] if m)
                yield from (f"import {package}{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring calls nothing
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Call) and re.search("(import_module|__import__)$", ast.unparse(node.func)):
                yield from (f"import {each.value!s}" for each in node.args[:1] if isinstance(each, ast.Constant))


def _module_files(folder: str, module: str) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        folder = os.path.join(folder, part)
        yield from (f"{folder}.py", os.path.join(folder, "__init__.py"))
