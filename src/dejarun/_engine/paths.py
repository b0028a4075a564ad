"""Where the project is, and how its paths are kept the same when it moves."""

import os
import re
import sys
from functools import cache

DEPENDENCIES = ("ahocorasick_rs", "msgpack", "pathspec", "zstandard")  # that the program's process may load
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
HOOK = os.path.join(PACKAGE, "_launch", "child", "hook")  # on `PYTHONPATH`, it loads dejarun into a new interpreter
STDLIB = os.path.dirname(os.path.abspath(os.__file__))
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def _installed_script() -> list[str]:
    """The main script, if an installer wrote it: into /usr/local/bin, say, or behind a link in ~/.local/bin."""
    script = sys.argv[0] if sys.argv else ""
    if not os.path.isabs(script) or script.endswith(".py"):
        return []
    folders = (os.path.dirname(sys.executable), "/usr/bin", "/usr/local/bin", os.path.expanduser("~/.local/bin"))
    return [script] if os.path.dirname(os.path.realpath(script)) in map(os.path.realpath, folders) else []


_INSTALLED_SCRIPT = _installed_script()
# The packages of a service that was installed, which are no libraries: each one's path, and that from site-packages.
own_packages: dict[str, str] = {}


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


@cache
def _interpreter_folders() -> tuple[str, ...]:
    venv = (os.path.join(sys.prefix, "bin"), os.path.join(sys.prefix, "lib")) if sys.prefix != sys.base_prefix else ()
    return (STDLIB, PACKAGE, *venv, *_INSTALLED_SCRIPT)


def is_library(path: str) -> bool:
    """Whether an absolute path belongs to the interpreter or to an installed package."""
    if any(is_within(path, package) for package in own_packages):
        return False
    return any(part in path + os.sep for part in _INSTALLED) or any(is_within(path, f) for f in _interpreter_folders())


@cache
def libraries() -> dict[str, str]:
    """The folders that dejarun and its dependencies are imported from, for the hook to lend to another interpreter."""
    from importlib.util import find_spec

    found = {"dejarun": os.path.dirname(PACKAGE)}
    for name in DEPENDENCIES:
        if (spec := find_spec(name)) and spec.origin:
            found[name] = os.path.dirname(os.path.dirname(spec.origin))
    return found


class Paths:
    """The project's folder and interpreter, now and when the tape was recorded. They are the same while recording."""

    def __init__(self, project: str, recorded_project: str | None = None, recorded_python: str | None = None) -> None:
        self.project = project
        self._folders: list[tuple[str, str]] = []
        self._aliases: dict[str, str] = {}
        self.of_code: dict[str, str] = {}  # the portable path of each source file that has made a call
        self.recorded_project = recorded_project or project
        pairs = {"python": (sys.executable, recorded_python), "project": (project, recorded_project)}
        moved = [(path, f"<{name}>") for name, pair in pairs.items() if pair[1] not in (None, pair[0]) for path in pair]
        self._moved = sorted(
            ((path, name) for path, name in moved if path and path != os.sep), key=lambda m: -len(m[0])
        )

    def treat_alike(self, now: str, then: str) -> None:
        """A server has moved, too."""
        if now and then and now != then:
            self._moved += [(now, f"<{len(self._moved)}>"), (then, f"<{len(self._moved)}>")]
            self._moved.sort(key=lambda pair: -len(pair[0]))

    def treat_as(self, now: str, then: str) -> None:
        """A folder outside the project has another name in each run. It may lie in another such folder."""
        self.of_code.clear()
        if now != then and os.path.isabs(then) and (now, then) not in self._folders:
            self._folders.append((now, then))
            self.treat_alike(now, then)
            self._folders.sort(key=lambda pair: -len(pair[0]))

    def add_aliases(self, aliases: dict[str, object]) -> None:
        """Learn the other names that folders have on a tape which was updated in another place."""
        for other, name in aliases.items():
            if isinstance(name, str) and all(os.path.isabs(each) and each.strip(os.sep) for each in (other, name)):
                self._aliases |= {self.project: self.project, name: name, other: name}

    def _without_aliases(self, text: str, start: str = "") -> str:
        names = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        return re.sub(rf"{start}({names})(?![\w-])", lambda found: self._aliases[found[1]], text)

    def portable(self, path: str) -> str:
        """An absolute path as a tape stores it: relative if it is in the project, where it is or where it was."""
        if self._aliases:
            path = self._without_aliases(path, "^")
        for package, name in own_packages.items():
            if path.endswith(".py") and is_within(path, package):
                return name + path[len(package) :]
        for now, then in self._folders:
            if is_within(path, now):
                path = then + path[len(now) :]
                break
        for root in sorted({self.project, self.recorded_project}, key=len, reverse=True):
            if is_within(path, root):
                path = path[len(root) :].lstrip(os.sep) or "."
                break
        if self.project != self.recorded_project and self.project.count(os.sep) > 1:
            for mark in ("-", "_", "%2F"):  # caches such as joblib's name a folder after the project's whole path
                now, then = self.project.replace(os.sep, mark), self.recorded_project.replace(os.sep, mark)
                if now in path and not (now in then and then in path):
                    path = path.replace(now, then)
        return path

    def of_source(self, portable: str) -> str:
        """Where a file of the tape's table `source` is now."""
        for now, then in (*own_packages.items(), *self._folders):
            if is_within(portable, then):
                return now + portable[len(then) :]
        return os.path.join(self.project, portable)

    def neutral(self, text: str) -> str:
        """Text in which the project and the interpreter read the same, where they are and where they were."""
        if self._aliases:
            text = self._without_aliases(text)
        for path, name in self._moved:
            text = text.replace(path, name)
        return text


def lineage(path: str) -> list[str]:
    """A path, and then each folder above it but the root."""
    paths = []
    while path:
        paths.append(path)
        path = path.rpartition("/")[0]
    return paths
