"""Which of a project's paths are state by their name alone."""

import os
from fnmatch import fnmatchcase
from typing import Any

from dejarun._engine.paths import lineage
from dejarun._engine.source_digests import read

_LEFT_BY_RUNS = ("__pycache__", ".dejarun", ".pytest_cache")


def is_left_by_runs(name: str) -> bool:
    return name in _LEFT_BY_RUNS or name.endswith(".tape")


def is_env_file(name: str) -> bool:
    return name.startswith((".env.", ".env-", ".env_")) or name.endswith((".env", ".envrc", ".flaskenv"))


class Rules:
    """The `state` globs, `.env` files and what git ignores. It reads files, so ask it in `passthrough`."""

    def __init__(self, project: str, globs: tuple[str, ...]) -> None:
        self._project = project
        cleaned = [glob.removeprefix("./").rstrip("/") for glob in globs]
        self._globs = {*cleaned, *(glob.replace("**/", "") for glob in cleaned)}
        self._specs: dict[str, Any] = {}
        self._index: bytes | None = None
        self.top = self._repository()  # the folder at which the ignore rules start

    def is_state(self, portable: str) -> bool:
        parts = portable.split("/")
        if is_env_file(parts[-1]) or parts[0] == ".git" or any(map(is_left_by_runs, parts)):
            return True
        if any(fnmatchcase(path, glob) for glob in self._globs for path in lineage(portable)):
            return True
        path = os.path.relpath(os.path.join(self._project, portable), self.top)
        return portable != "." and self._ignored(path) and not self._tracked(path)

    def is_tracked_beside(self, relative: str) -> bool:
        """Whether a path that leads out of the project is a file that git tracks, or a folder of such files."""
        absolute = os.path.normpath(os.path.join(self._project, relative))
        path = os.path.relpath(absolute, self.top)
        if path.startswith("..") or f"{self._project}/".startswith(f"{absolute}/") or is_env_file(path.split("/")[-1]):
            return False
        if any(fnmatchcase(step, glob) for glob in self._globs for step in lineage(relative)):
            return False
        return self._tracked(path) or (os.path.isdir(absolute) and os.fsencode(f"{path}/") in (self._index or b""))

    def _repository(self) -> str:
        """The top of the repository that the project is part of, else the project."""
        self.top = self._project
        while not os.path.lexists(os.path.join(self.top, ".git")):
            if self.top == os.path.dirname(self.top):
                return self._project
            self.top = os.path.dirname(self.top)
        if self.top != self._project and self._ignored(os.path.relpath(self._project, self.top)):
            self._specs.clear()
            return self._project
        return self.top

    def _ignored(self, path: str) -> bool:
        folders = [""]
        for step in reversed(lineage(path)):
            slash = "/" if step != path or os.path.isdir(os.path.join(self.top, step)) else ""
            for folder in reversed(folders):  # the nearest rule wins
                spec = self._spec(folder)
                verdict = None if spec is None else spec.check_file(step[len(folder) :] + slash).include
                if verdict:
                    return True
                if verdict is False:
                    break
            folders.append(step + "/")
        return False

    def _spec(self, folder: str) -> Any:
        if folder not in self._specs:
            names = [folder + ".gitignore"] if folder else [".git/info/exclude", ".gitignore"]
            text = os.fsdecode(b"\n".join(read(os.path.join(self.top, name)) or b"" for name in names))
            lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
            self._specs[folder] = _compile(lines) if lines else None
        return self._specs[folder]

    def _tracked(self, path: str) -> bool:
        """Whether git tracks a file, so that ignore rules do not apply. Its index holds each path, ended by a zero."""
        if self._index is None:
            self._index = read(os.path.join(self.top, ".git", "index")) or b""
        name = os.fsencode(path)
        return bytes([len(name) & 0xFF]) + name + b"\0" in self._index


def _compile(lines: list[str]) -> Any:
    from pathspec import GitIgnoreSpec

    def valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False
        return True

    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError:  # git passes over a pattern that it cannot read
        return GitIgnoreSpec.from_lines(filter(valid, lines))
