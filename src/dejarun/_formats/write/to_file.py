"""Writes an export to a file: whole or not at all, and in place of nothing but an earlier export."""

import os
from collections.abc import Iterable

from dejarun._errors import DejarunError
from dejarun._tape import store


def write(pieces: Iterable[str], path: str) -> bool:
    """Returns whether an earlier export was replaced. Like a tape, the file is for its owner alone.

    Raises:
        DejarunError: Another file is there, or this one cannot be written.
    """
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "w", encoding="utf-8") as stream:
                stream.writelines(pieces)
            return False
        replaced = os.path.isfile(path) and os.path.getsize(path) > 0
        if replaced and not _is_export(path):
            raise DejarunError(f"{path} exists and is not an export of dejarun's. Remove it, or choose another name.")
        with store.drafted(path) as draft:
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(fd, "w", encoding="utf-8", newline="") as file:
                file.writelines(pieces)
    except OSError as error:
        raise DejarunError(f"Cannot write {path}: {error.strerror}.") from None
    return replaced


def _is_export(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(4096)
    return (
        start.startswith((b'{"dejarun_export"', b'{"resourceSpans"', b"<!doctype html>")) and b"dejarun_export" in start
    )
