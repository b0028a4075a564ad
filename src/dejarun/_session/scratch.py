"""The private folder in which a run keeps its temporary files."""

import os
from contextlib import suppress

from dejarun._errors import DejarunError


def make_scratch() -> str:
    """A new private folder. `tempfile` is slow to import, and would remember what it found for the program."""
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")):
        folder = os.path.join(os.path.realpath(parent), f"dejarun-{os.urandom(8).hex()}")
        with suppress(OSError):
            os.mkdir(folder, 0o700)
            return folder
    raise DejarunError("cannot make a temporary folder. Set TMPDIR to one that can be written.")


def remove_scratch(folder: str) -> None:
    """Remove a folder, whatever modes the program gave to what is in it. Links are not followed."""
    with suppress(OSError):
        os.chmod(folder, 0o700)
        with os.scandir(folder) as entries:
            for entry in list(entries):
                if entry.is_dir(follow_symlinks=False):
                    remove_scratch(entry.path)
                else:
                    os.unlink(entry.path)
        os.rmdir(folder)
