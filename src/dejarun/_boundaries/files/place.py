"""A path that the program named, and what an `open` of it asks for."""

import os
from typing import NamedTuple

from dejarun._boundaries.files.on_behalf import Caller

CHANGES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # the flags of an `open` that may change its file
NAMELESS = getattr(os, "O_TMPFILE", -1)


class Place(NamedTuple):
    """A path that the program named.

    Attributes:
        absolute: Where it is on this machine. A replay may read that, and never writes it.
        portable: How the tape names it.
        installed: Part of the interpreter, a package or the system, which is on the tape only once it is written.
        given: It passes for a library's housekeeping, but the program gave the library this very path to write.
    """

    absolute: str
    portable: str
    installed: bool
    caller: Caller
    given: bool = False

    @property
    def in_project(self) -> bool:
        return not self.installed and not self.portable.startswith("/")


def signature(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file does."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
