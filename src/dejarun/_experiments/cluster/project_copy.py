"""The copy of a project that a cluster's workers get: its code, and nothing that is state or holds a key."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import NamedTuple

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._boundaries.files.rules import Rules, is_env_file, is_left_by_runs
from dejarun._engine.paths import is_library, is_within
from dejarun._errors import DejarunError
from dejarun._experiments.suite.jobs import Job
from dejarun._launch import commands
from dejarun._redaction.redactor import Redactor

OVERRIDES = tuple(f"DEJARUN_{field.upper()}" for field in _settings.Settings._fields if field != "sign_key")
PYTHON = "\0python"  # in a command, the worker's own interpreter
_MOST_BYTES = 256 << 20
_SHORTEST_KEY = 12
_KEY_FILE = re.compile(
    r"[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|htpasswd)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?|.*\.(key|p12|pfx|jks)"
)
_KEY_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker"}
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:, -]{20}")
_NO_CODE = ("node_modules", ".git", ".hg", ".mypy_cache", ".ruff_cache")


class File(NamedTuple):
    content: bytes
    mode: int
    modified_ns: int


class Copy(NamedTuple):
    """Relative paths start at `top`, which is the repository's folder on the sender's machine.

    Attributes:
        entries: A file, the target of a link, or None for a folder.
        python_path: The project's folders that the sender imports from, as after an editable install.
    """

    top: str
    cwd: str
    entries: dict[str, File | str | None]
    python_path: list[str]
    overrides: dict[str, str]

    def unpack(self, top: str) -> None:
        for name, entry in self.entries.items():
            path = os.path.join(top, name)
            os.makedirs(path if entry is None else os.path.dirname(path), exist_ok=True)
            if isinstance(entry, str):
                os.symlink(entry, path)
            elif entry is not None:
                with open(path, "wb") as file:
                    file.write(entry.content)
                os.chmod(path, entry.mode)
                os.utime(path, ns=(entry.modified_ns, entry.modified_ns))


class Project:
    """Attributes: `copy`; `withheld`, why each file that would count as code is not in it."""

    def __init__(self) -> None:
        self._folder = _settings.find_project()
        settings = _settings.load(self._folder)
        self._rules = Rules(self._folder, settings.state)
        self._top = self._rules.top
        self._entries: dict[str, File | str | None] = {self._name(os.getcwd()): None}
        self.withheld: dict[str, str] = {}
        self._add_what_git_knows()
        paths = list(self._walk())
        self._keys = _Keys(settings, [path for path in paths if is_env_file(os.path.basename(path))])
        paths = [path for path in paths if not self._rules.is_state(self._portable(path))]
        self._check_size(paths)
        for path in paths:
            if why := self._add_code(path):
                self.withheld[self._portable(path)] = why
        if "pyproject.toml" in self.withheld:
            raise DejarunError(self._not_sent("pyproject.toml"))
        if os.path.isfile(path := os.path.join(self._folder, "pyproject.toml")):
            self._add(path)
        overrides = {name: os.environ[name] for name in OVERRIDES if name in os.environ}
        self.copy = Copy(self._top, self._name(os.getcwd()), self._entries, self._python_path(), overrides)

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._top)

    def _portable(self, path: str) -> str:
        return os.path.relpath(path, self._folder)

    def _add(self, path: str) -> File:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            added = self._entries[self._name(path)] = File(file.read(), status.st_mode & 0o777, status.st_mtime_ns)
        return added

    def _add_what_git_knows(self) -> None:
        """Names only, by which a worker tells code from state as this machine does."""
        parts = self._name(self._folder).split(os.sep)
        ignores = [os.path.join(*parts[:n], ".gitignore") for n in range(len(parts) + 1)]
        for name in (".git/index", ".git/info/exclude", *ignores):
            if os.path.isfile(path := os.path.join(self._top, name)):
                self._add(path)
        self._entries[".git"] = None

    def _walk(self) -> Iterator[str]:
        for folder, inner, files in os.walk(self._folder):
            self._entries[self._name(folder)] = None
            links = [name for name in inner if os.path.islink(os.path.join(folder, name))]
            inner[:] = [name for name in inner if self._may_hold_code(os.path.join(folder, name))]
            yield from (os.path.join(folder, name) for name in sorted(files + links))

    def _may_hold_code(self, folder: str) -> bool:
        name = os.path.basename(folder)
        if name in _NO_CODE or is_left_by_runs(name) or is_library(folder):
            return False
        if any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta")):
            return False
        index = self._entries.get(".git/index")
        has_tracked = isinstance(index, File) and os.fsencode(self._name(folder) + "/") in index.content
        return has_tracked or not self._rules.is_state(self._portable(folder))

    def _check_size(self, paths: list[str]) -> None:
        sizes = {path: os.lstat(path).st_size for path in paths}
        if (total := sum(sizes.values())) > _MOST_BYTES:
            largest = ", ".join(map(self._portable, sorted(sizes, key=lambda path: -sizes[path])[:3]))
            raise DejarunError(
                f"the project's files take {total >> 20} MiB, and at most {_MOST_BYTES >> 20} go to a cluster. The "
                f"largest are {largest}. Have git ignore data, or name it under `state` in [tool.dejarun]."
            )

    def _add_code(self, path: str) -> str | None:
        """Returns why not, if not."""
        *folders, name = self._portable(path).split(os.sep)
        if _KEY_FILE.fullmatch(name) or _KEY_FOLDERS.intersection(folders):
            return "is named like a file of keys"
        if os.path.islink(path):
            if not is_within(target := os.path.realpath(path), self._folder):
                return "is a link that leaves the project"
            self._entries[self._name(path)] = os.path.relpath(target, os.path.dirname(path))
        elif os.path.isfile(path) and name != ".git":
            try:
                content = self._add(path).content
            except OSError as error:
                return f"cannot be read: {error.strerror}"
            if self._keys.are_in(content):
                del self._entries[self._name(path)]
                return "holds a key"
        return None

    def _python_path(self) -> list[str]:
        found = [os.path.realpath(entry) for entry in sys.path[0 if sys.flags.safe_path else 1 :]]
        # Some editable installs add a finder in place of a path.
        homes = [home for home in (self._folder, os.path.join(self._folder, "src")) if os.path.isdir(home)]
        for name in sorted({name.removesuffix(".py") for home in homes for name in os.listdir(home)}):
            for finder in sys.meta_path if name.isidentifier() and name not in sys.modules else ():
                if finder is not PathFinder and (spec := finder.find_spec(name, None)) and spec.has_location:
                    home = os.path.dirname(os.path.realpath(spec.origin or ""))
                    found.append(home if spec.submodule_search_locations is None else os.path.dirname(home))
        own = (self._name(path) for path in dict.fromkeys(found) if is_within(path, self._folder))
        return [name for name in own if name in self._entries]

    def _not_sent(self, portable: str) -> str:
        why = self.withheld.get(portable, "is ignored by git, or is state")
        if portable.startswith(os.pardir + os.sep):
            why = "is outside the project"
        return f"{portable} is not sent to the cluster, as it {why}. Change that, or test without --cluster."

    def _lacks(self, portable: str) -> bool:
        path = os.path.join(self._folder, portable)
        names = {self._name(path), self._name(os.path.realpath(path))}
        return os.path.isfile(path) and not any(isinstance(self._entries.get(name), File) for name in names)

    def check(self, job: Job, tape: Tape) -> None:
        """Raises `DejarunError` if the job needs a file that a worker lacks, where the verdict could be another."""
        needed = [
            path
            for path in tape.facts.get("source", {})
            if not os.path.isabs(path) and not path.startswith(os.pardir + os.sep)
            if path.endswith(".py") or not self._rules.is_state(path)
        ]
        named = [word for word in job.command if word.endswith(".py") and is_within(os.path.abspath(word), self._top)]
        named += [job.check.rpartition(":")[0]] if job.check else []
        for path in (*needed, *(self._portable(os.path.realpath(word)) for word in named)):
            if self._lacks(path):
                raise DejarunError(self._not_sent(path))


def portable(job: Job) -> Job:
    """The job without this machine's interpreter, and with its check named from the working directory."""
    if job.command and commands.direct(job.command) is not None:
        found = os.path.abspath(shutil.which(job.command[0]) or job.command[0])
        if os.path.dirname(found) == os.path.dirname(sys.executable):
            job = job._replace(command=[PYTHON, *job.command[1:]])
    if job.check and os.path.isabs(job.check):
        path, _, name = job.check.rpartition(":")
        job = job._replace(check=f"{os.path.relpath(os.path.realpath(path))}:{name}")
    return job


class _Keys:
    """The secrets of the environment and of `.env` files, and whatever has the form of a key."""

    def __init__(self, settings: _settings.Settings, env_files: list[str]) -> None:
        self._redactor = Redactor(settings)
        pairs = list(os.environ.items())
        for path in filter(os.path.isfile, env_files):
            if os.access(path, os.R_OK) and not path.endswith(("example", "sample", "template")):
                with open(path, encoding="utf-8", errors="replace") as file:
                    pairs += re.findall(r"""(\w+) *= *["']?([^\s"']+)""", file.read())
        secret = (value for name, value in pairs if self._redactor.named(name, value) != value)
        self._values = {os.fsencode(value) for value in secret if len(value) >= _SHORTEST_KEY}

    def are_in(self, content: bytes) -> bool:
        if _PRIVATE_KEY.search(content) or any(value in content for value in self._values):
            return True
        # Words out of their context, or code such as `password = "test"` would count.
        words = b"\n".join(re.findall(rb"[\w-]{20,}", content))
        return bool(self._redactor.data(words) != words)
