"""Where tapes are kept."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import gmtime, strftime, time_ns

from dejarun._errors import TapeError
from dejarun._tape.locks import LOCK_NB, LOCK_SH, flock

SUFFIX = ".tape"
DRAFT = ".part"  # ends the name of a file that is not yet whole
_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
_urandom = os.urandom


def url() -> str | None:
    """The store's, if it is on S3. Raises `TapeError` for any other kind of URL."""
    chosen = os.environ.get("DEJARUN_STORE", "")
    if "://" not in chosen and not chosen.lower().startswith("s3:"):
        return None
    import re

    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9._-]{1,254}(/(?!\.\.?(/|$))[\w.=+@,-]+)*/?", chosen, re.ASCII):
        shown = re.sub(r"(?<=//)[^/]*@", "", chosen)  # it may hold a password
        raise TapeError(f"DEJARUN_STORE is {shown}. Name a folder, or s3://BUCKET/PREFIX with AWS_ENDPOINT_URL.")
    return chosen.rstrip("/")


def location(project: str) -> str:
    """The folder that new tapes go to: the store, or the spool of one on S3."""
    own = os.path.join(project, ".dejarun")
    if (remote := url()) is not None:
        name = remote.removeprefix("s3://").replace("/", "%")
        return os.path.abspath(os.path.join(os.environ.get("DEJARUN_SPOOL") or own, f"s3%{name}"))
    return os.path.abspath(os.path.expanduser(os.environ.get("DEJARUN_STORE") or own))


def store_folder(project: str) -> str:
    """The store, made if need be."""
    return make(location(project))


def folder_for_recording(project: str) -> str:
    """The store, made if it can be. If not, the program still runs, and the loss of its tape is reported."""
    folder = location(project)
    with suppress(TapeError):
        make(folder)
    return folder


def make(folder: str) -> str:
    """Make a store: only its owner can enter it, and git ignores it.

    A folder that the user made and named in `DEJARUN_STORE` is left as it is.
    """
    try:
        ours = not os.path.isdir(folder) or not os.environ.get("DEJARUN_STORE") or url() is not None
        if not os.path.isdir(parent := os.path.dirname(folder)) and url() is not None:
            os.makedirs(parent, mode=0o700, exist_ok=True)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        ignore = os.path.join(folder, ".gitignore")
        if ours and not (os.path.exists(ignore) and os.path.getsize(ignore)):  # a full disk leaves it empty
            with open(ignore, "w", encoding="ascii") as file:
                file.write("*\n")
    except OSError as error:
        raise TapeError(
            f"Cannot keep tapes in {folder}: {error.strerror}. Set DEJARUN_STORE to a folder that you can write to."
        ) from None
    return folder


def new_id() -> str:
    """A run id such as `20260314-091502-k3f9a2xq`: the time in UTC to the millisecond, then chance."""
    seconds, nanoseconds = divmod(time_ns(), 10**9)
    digits = (*divmod(nanoseconds // 10**6, 32), *_urandom(6))
    return strftime("%Y%m%d-%H%M%S-", gmtime(seconds)) + "".join(_DIGITS[digit % 32] for digit in digits)


@contextmanager
def drafted(path: str) -> Iterator[str]:
    """Gives a new name to write a file under. It replaces `path` if the block ends well, and else is removed."""
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".{new_id()}{DRAFT}")
    try:
        yield draft
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def path_for(project: str, run_id: str) -> str:
    """Where a new run's tape goes. The store exists afterwards."""
    return os.path.join(store_folder(project), run_id + SUFFIX)


def is_being_written(path: str) -> bool:
    """Whether a run that is still under way has this tape open, as opposed to one that was killed."""
    try:
        with open(path, "rb") as file:
            flock(file, LOCK_SH | LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
