"""What differs between Linux, macOS and Windows, and between versions of Python. See docs/capture.md."""

import os
import sys

from dejarun._errors import DejarunError

NEWEST_PYTHON = (3, 14)  # that the patches of the interpreter were checked against
NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)  # for `os.open`; Windows has none


def is_python_known() -> bool:
    return sys.version_info[:2] <= NEWEST_PYTHON


def require_posix(what: str) -> None:
    """Raise `DejarunError` on Windows, where tapes can only be read."""
    if sys.platform == "win32":
        raise DejarunError(f"{what} needs Linux or macOS. On Windows, run it in WSL: `wsl --install`.")


def link_to(fd: int) -> str:
    """A path that leads to a descriptor's file, and by which that file can be opened anew."""
    import fcntl

    if not hasattr(fcntl, "F_GETPATH"):
        return f"/proc/self/fd/{fd}"
    try:
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    except OSError:  # a pipe or a socket
        return f"/dev/fd/{fd}"
