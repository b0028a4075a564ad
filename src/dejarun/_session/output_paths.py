"""Checks the paths that a tape or a report is to be written to, before anything runs."""

import os

from dejarun._errors import DejarunError
from dejarun._tape.store import is_being_written


def check_writable(path: str, what: str) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or path.endswith(os.sep):
        raise DejarunError(f"cannot write {what} to {path}: it is a folder")
    if not os.path.exists(path) and not os.path.isdir(folder):
        raise DejarunError(f"cannot write {what} to {path}: there is no folder {folder}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise DejarunError(f"cannot write {what} to {path}: permission denied")


def is_tape(path: str) -> bool:
    """Whether a file begins as a tape does, damaged or not."""
    if not os.path.isfile(path):
        return False
    from dejarun._tape.framing import MAGIC

    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def check_report(path: str, flag: str) -> None:
    check_writable(path, "the report")
    if is_tape(path):
        raise DejarunError(f"{path} is a tape, and the report would destroy it. Give {flag} another file.")


def check_output(path: str) -> bool:
    """Refuse a place where a tape cannot or must not go. Returns whether a tape is there already."""
    check_writable(path, "the tape")
    if is_tape(path):
        return not is_being_written(path)  # that one is not going to be replaced
    if os.path.isfile(path) and os.path.getsize(path):
        raise DejarunError(f"{path} exists and is not a tape. Remove it, or choose another name.")
    return False
