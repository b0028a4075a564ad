"""The environment that has a tape's Python and packages. Its user makes it, with a command that is printed."""

import os
import re
import shutil
from glob import escape, glob

from dejarun._engine import source_digests
from dejarun._engine.replay.messages import pasteable
from dejarun._session import process_info
from dejarun._tape.reader import Recording

_NAME, _VERSION = r"[a-z0-9][a-z0-9-]*", r"[0-9][\w.!+]*"  # nothing else from a tape may reach an installer


class Environment:
    """All tapes with the same versions share one, in the user's cache. `own` has the distributions that are code."""

    def __init__(self, recording: Recording, own: list[str]) -> None:
        python = re.match(r"3\.\d\d\b", str(recording.header.get("python")))
        self._version = python[0] if python else "3"
        self._packages = {
            name: version
            for name, version in sorted(recording.facts.get("package", {}).items())
            if name not in own and re.fullmatch(_NAME, name) and re.fullmatch(_VERSION, str(version), re.ASCII)
        }
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = source_digests.digest(repr([self._version, self._packages]).encode())[:12]
        self._folder = os.path.join(cache, "dejarun", "environments", name)
        self.python = os.path.join(self._folder, "bin", "python")

    def interpreter(self) -> str | None:
        """Its Python, once it has been made to the end."""
        installed = process_info.installed(glob(os.path.join(escape(self._folder), "lib/python*/site-packages")))
        is_whole = all(name in installed and installed[name][0] == version for name, version in self._packages.items())
        return self.python if is_whole and os.path.isfile(self.python) else None

    def command(self) -> str:
        """The shell's command that makes it."""
        folder, python = pasteable(self._folder), pasteable(self.python)
        pins = " ".join(pasteable(f"{name}=={version}") for name, version in self._packages.items())
        if shutil.which("uv"):
            steps = [f"uv venv --allow-existing --python {self._version} {folder}", f"uv pip install --python {python}"]
        else:
            steps = [f"python{self._version} -m venv {folder}", f"{python} -m pip install"]
        return f"{steps[0]} && {steps[1]} {pins}" if pins else steps[0]
