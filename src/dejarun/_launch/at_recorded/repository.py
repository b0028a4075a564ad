"""Reads a git repository. Nothing in it is written, and none of its hooks is run."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress

from dejarun._errors import DejarunError
from dejarun._session import process_info

_MOST_VERSIONS = 300  # of one file
_LEAVING_IT_ALONE = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.sparseCheckout=false",
)


class Repository:
    """Paths are from `top`, its outermost folder."""

    def __init__(self, top: str) -> None:
        self.top = top

    @classmethod
    def around(cls, project: str) -> "Repository | None":
        top = process_info.repository(project)
        return cls(top) if top is not None and shutil.which("git") else None

    def _run(self, *words: str, given: bytes = b"", index: str | None = None) -> subprocess.CompletedProcess[bytes]:
        env = os.environ | {"GIT_LFS_SKIP_SMUDGE": "1"} | ({"GIT_INDEX_FILE": index} if index else {})
        settings = (word for each in _LEAVING_IT_ALONE for word in ("-c", each))
        command = ["git", "--no-optional-locks", *settings, *words]
        return subprocess.run(command, cwd=self.top, env=env, input=given, capture_output=True)

    def commit(self, name: str) -> str | None:
        """The whole hash of a commit that is here."""
        return self._run("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").stdout.decode().strip() or None

    def is_shallow(self) -> bool:
        return self._run("rev-parse", "--is-shallow-repository").stdout.strip() == b"true"

    def copy(self, commit: str, folder: str) -> None:
        """Write a commit's files to a folder, with those of the submodules that are checked out.

        The index that this takes stays in the folder's `.git`, where a replay looks for the files that git tracks.
        """
        os.makedirs(os.path.join(folder, ".git"), exist_ok=True)
        index = os.path.join(folder, ".git", "index")
        for words in (["read-tree", commit], ["checkout-index", "--all", "--force", f"--prefix={folder}/"]):
            if (done := self._run(*words, index=index)).returncode:
                why = done.stderr.decode(errors="replace").strip().partition("\n")[0]
                raise DejarunError(f"git cannot copy commit {commit[:7]} to {folder}: {why}. Try: git fetch")
        for line in self._run("ls-files", "--stage", "-z", index=index).stdout.split(b"\0"):
            if line.startswith(b"160000 "):
                inner, path = line.split()[1].decode(), os.fsdecode(line.partition(b"\t")[2])
                if os.path.exists(os.path.join(self.top, path, ".git")):
                    with suppress(DejarunError):  # a file that the run used is then named as missing
                        Repository(os.path.join(self.top, path)).copy(inner, os.path.join(folder, path))

    def versions(self, path: str) -> Iterator[bytes]:
        """The contents that a file has had, on any branch, the newest first."""
        options = ("--all", "--reflog", "--full-history", "-m", "--raw", "--no-abbrev", "--no-renames", "--format=")
        log = self._run("--literal-pathspecs", "log", *options, f"-n{_MOST_VERSIONS}", "--", path).stdout
        blobs = dict.fromkeys(line.split()[3] for line in log.splitlines() if line.startswith(b":"))
        listed = self._run("cat-file", "--batch", given=b"\n".join(blobs)).stdout
        at = 0
        while (end := listed.find(b"\n", at)) >= 0:
            words, at = listed[at:end].split(), end + 1
            if words[-1].isdigit():  # else it is missing
                yield listed[at : at + int(words[-1])]
                at += int(words[-1]) + 1

    def ignores(self, path: str) -> bool:
        return self._run("check-ignore", "--quiet", "--", path).returncode == 0

    def built_modules(self) -> list[str]:
        """The extension modules that were built beside the source."""
        listed = self._run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory").stdout
        return [os.fsdecode(name) for name in listed.split(b"\0") if name.endswith(b".so")]
