"""The runs of a store: its tapes, and the summaries that a service's requests left."""

import json
import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from dejarun._analysis.summary import row_of
from dejarun._analysis.tape import Tape
from dejarun._errors import DejarunError, TapeError
from dejarun._tape import store, summaries
from dejarun._tape.writer import is_being_written

Row = dict[str, Any]
_BLANK: Row = {
    "id": "", "path": None, "started": "", "labels": {}, "failed": True, "name": "", "seconds": 0.0, "steps": None,
    "exit_code": None, "status": None, "exception": None, "flags": [], "problem": None, "running": False,
    "models": [], "tools": [], "tokens": {"input": 0, "output": 0},
}  # fmt: skip


class Query(NamedTuple):
    labels: dict[str, str]
    failed: bool
    model: str | None
    tool: str | None
    since: datetime | None
    text: str | None

    def matches(self, row: Row) -> bool:
        return (
            all(row["labels"].get(key) == value for key, value in self.labels.items())
            and (row["failed"] or not self.failed)
            and (self.model is None or any(name.startswith(self.model) for name in row["models"]))
            and (self.tool is None or self.tool in row["tools"])
            and (self.since is None or row["started"] >= self.since.strftime("%Y-%m-%dT%H:%M:%S.%f"))
            and (self.text is None or any(self.text.casefold() in text.casefold() for text in _texts(row)))
        )


def runs(folder: str, query: Query) -> list[Row]:
    """Oldest first. A tape is read only if it has no summary, or to search its steps."""
    try:
        names = (
            {name for name in os.listdir(folder) if name.endswith(store.SUFFIX)} if os.path.exists(folder) else set()
        )
        found = [row for row in _rows(folder, names) if query.matches(row)]
    except OSError as error:
        raise DejarunError(f"cannot read the store at {error.filename}: {error.strerror}.") from None
    return sorted(found, key=lambda row: (row["started"], row["id"]))


def _rows(folder: str, names: set[str]) -> Iterator[Row]:
    for row in summaries.read(folder):
        path = os.path.join(folder, name) if (name := row["id"] + store.SUFFIX) in names else None
        names.discard(name)
        yield _filled(row, path)
    for name in names:
        path = os.path.join(folder, name)
        is_running = is_being_written(path)
        try:
            row = row_of(Tape(path))
        except TapeError as error:
            if not os.path.exists(path):  # its request has just ended well
                continue
            row = {"problem": str(error)}
        row |= {"running": True, "failed": False, "problem": None} if is_running else {}
        yield _filled(row | {"id": name.removesuffix(store.SUFFIX)}, path)


def _filled(row: Row, path: str | None) -> Row:
    fits = (key for key, blank in _BLANK.items() if key in row and (blank is None or type(row[key]) is type(blank)))
    return _BLANK | {key: row[key] for key in fits} | {"path": path}


def _texts(row: Row) -> Iterator[str]:
    yield from _strings([row[key] for key in ("id", "name", "labels", "exception", "flags", "models", "tools")])
    if row["path"] is not None and row["steps"] is not None:
        try:
            tape = Tape(row["path"])
        except TapeError:
            return
        yield from _strings([tape.outcome.exception, tape.stdout.decode(errors="replace")])
        for step in tape.steps:
            yield from _strings(step.to_json())


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _strings(each)
    elif data is not None:
        yield data if isinstance(data, str) else json.dumps(data)
