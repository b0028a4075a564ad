"""Keeps two commands from writing a tape to one path at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fcntl import LOCK_EX, LOCK_NB, flock
from zlib import adler32, crc32

from dejarun._errors import DejarunError
from dejarun._tape.store import is_being_written


@contextmanager
def claimed(output: str | None) -> Iterator[None]:
    """Hold a path from before its earlier tape is moved aside until its new one is signed.

    The tape's own lock is held only while the program runs. This one lies elsewhere, where the program does not see it.

    Raises:
        DejarunError: Another recording has the path.
    """
    if output is None or (os.path.exists(output) and not os.path.isfile(output)):
        yield
        return
    real = os.fsencode(os.path.realpath(output))
    path = f"/tmp/dejarun-{os.getuid()}-{crc32(real):08x}{adler32(real):08x}.lock"
    fd = None
    try:
        try:
            fd = _lock(path)
            if is_being_written(output):
                raise BlockingIOError
        except BlockingIOError:
            raise DejarunError(
                f"another recording is writing {output}. Wait for it, or give -o another file."
            ) from None
        yield
    finally:
        if fd is not None:
            with suppress(OSError):
                os.unlink(path)
            os.close(fd)


def _lock(path: str) -> int | None:
    """A descriptor that holds the lock, or None if the file cannot be made. Raises `BlockingIOError`."""
    while True:
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            return None
        try:
            flock(fd, LOCK_EX | LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                raise
            return None
        if os.fstat(fd).st_nlink:  # else its holder removed it just now
            return fd
        os.close(fd)
