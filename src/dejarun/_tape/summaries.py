"""The rows that a service's requests leave in the store: JSON Lines, in a file for each day and process."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_FOLDER = "summaries"
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class Appender:
    """It holds no file open, so that a store that was cleared or mended is simply written again."""

    def __init__(self, store: str) -> None:
        self._folder = os.path.join(store, _FOLDER)
        self._name = os.urandom(4).hex()
        self._is_torn = False

    def append(self, row: dict[str, Any]) -> None:
        """Raises `OSError`."""
        path = os.path.join(self._folder, f"{row['id'][:8]}-{self._name}.jsonl")
        line = b"\n" * self._is_torn + json.dumps(row, separators=(",", ":"), default=str).encode() + b"\n"
        try:
            fd = os.open(path, _FLAGS, 0o600)
        except FileNotFoundError:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            fd = os.open(path, _FLAGS, 0o600)
        try:
            self._is_torn = True
            while line:
                line = line[os.write(fd, line) :]
            self._is_torn = False
        finally:
            os.close(fd)


def read(store: str) -> Iterator[dict[str, Any]]:
    """A line that a kill or a full disk has torn is passed over."""
    folder = os.path.join(store, _FOLDER)
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        with suppress(FileNotFoundError, IsADirectoryError), open(os.path.join(folder, name), "rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict) and isinstance(row.get("id"), str):
                        yield row
