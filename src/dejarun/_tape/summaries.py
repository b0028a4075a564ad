"""The rows that runs leave in the store: JSON Lines, in a file for each day and process."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from dejarun._system import NO_FOLLOW
from dejarun._tape.locks import LOCK_NB, LOCK_SH, flock

FOLDER, SUFFIX = "summaries", ".jsonl"
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | NO_FOLLOW


def new_name(start: str) -> str:
    """Relative to the store."""
    return f"{FOLDER}/{start}-{os.urandom(8).hex()}{SUFFIX}"


class Appender:
    """It holds no file open, so that a store that was cleared or mended is simply written again. It never waits."""

    def __init__(self, store: str) -> None:
        self._store = store
        self._day = self._path = ""

    def append(self, row: dict[str, Any]) -> None:
        """Raises `OSError`."""
        line = json.dumps(row, separators=(",", ":"), default=str).encode() + b"\n"
        day = row["id"][:8]
        try:
            if day == self._day and self._write(line, _FLAGS & ~os.O_CREAT):
                return
            self._day, self._path = day, os.path.join(self._store, new_name(day))
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            while not self._write(line, _FLAGS):
                self._path = os.path.join(self._store, new_name(day))
        except OSError:
            self._day = ""  # its last line may be torn
            raise

    def _write(self, line: bytes, flags: int) -> bool:
        """False if the file is being rewritten or uploaded, or has been."""
        try:
            fd = os.open(path := self._path, flags, 0o600)
        except FileNotFoundError:
            if flags & os.O_CREAT:
                raise
            return False
        try:
            flock(fd, LOCK_SH | LOCK_NB)
            os.stat(path)
            while line:
                line = line[os.write(fd, line) :]
        except (BlockingIOError, FileNotFoundError):
            return False
        finally:
            os.close(fd)
        return True


def rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that a kill or a full disk has torn is passed over."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("id"), str) and "/" not in row["id"]:
                yield row
