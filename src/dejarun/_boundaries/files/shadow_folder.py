"""The folder that holds a replay's files.

It is flat, and every name in it is a number of our own, so no path or link on a tape can lead out of it.
Call all of this in `passthrough`.
"""

import itertools
import os
from contextlib import suppress


class ShadowFolder:
    def __init__(self, folder: str) -> None:
        self._root = os.path.join(os.path.realpath(folder), f"files-{os.getpid()}-{id(self)}")
        os.makedirs(self._root, exist_ok=True)
        self._numbers = itertools.count()
        # Portable path -> its latest whole copy, or None once the replay has removed it.
        self.copies: dict[str, str | None] = {}
        self.stands_for: dict[str, str] = {}  # a folder of ours -> the absolute path that the program knows

    def new_file(self) -> str:
        path = os.path.join(self._root, str(next(self._numbers)))
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        return path

    def stand_in(self, portable: str, absolute: str) -> str:
        """A folder of ours, for the program to open or enter in place of this one."""
        path = self.copies.get(portable)
        if path is None or path not in self.stands_for:
            path = os.path.join(self._root, str(next(self._numbers)))
            os.mkdir(path)
            self.keep(portable, path)
        self.stands_for[path] = absolute
        return path

    def continues(self, portable: str, copy: str, size: int) -> bool:
        """Make `copy` another name of a path's latest copy, if there is one of this size."""
        old = self.copies.get(portable)
        if not old or old in self.stands_for or os.path.getsize(old) != size:
            return False
        os.unlink(copy)
        os.link(old, copy)
        return True

    def keep(self, portable: str, copy: str | None) -> None:
        """Make `copy` what the replay knows of a path. Files that are open keep their own content."""
        self.forget(portable)
        self.copies[portable] = copy

    def forget(self, portable: str) -> None:
        if (old := self.copies.pop(portable, None)) and old not in self.stands_for:
            with suppress(OSError):
                os.unlink(old)

    def move(self, source: str, target: str) -> None:
        if source == target:
            return
        self.forget(target)
        for path in [path for path in list(self.copies) if (path + "/").startswith(source + "/")]:
            self.keep(target + path[len(source) :], self.copies.pop(path, None))
        self.copies[source] = None
