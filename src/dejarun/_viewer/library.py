"""What the served page may ask for. It names tapes by keys, and never by a path."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple

from dejarun import _settings
from dejarun._analysis import Step, Tape, labels
from dejarun._analysis.summary import with_usd
from dejarun._errors import DejarunError, TapeError
from dejarun._providers.parts import Json
from dejarun._store import index, listing
from dejarun._store.archive import Archive
from dejarun._store.filters import Filter
from dejarun._tape import header, store
from dejarun._viewer.comparison import comparison
from dejarun._viewer.details import Details
from dejarun._viewer.outline import outline
from dejarun._viewer.packing import pack
from dejarun._viewer.source import Source
from dejarun._viewer.suites import read_suites
from dejarun._viewer.summary import summary

Query = dict[str, str]
_OPEN_TAPES, _PAGE = 4, 200
_FILE_KEY = re.compile(r"file-[0-9a-f]{12}")
_LABEL = re.compile(r'([^=]+)=(?:"([^"]*)"|(.*?))(?=\s+[^\s=]+=|\s*$)')


class _Open(NamedTuple):
    stamp: tuple[int, int]
    tape: Tape
    details: Details


class Library:
    """For one thread at a time. Each of `questions` raises `DejarunError` for what it cannot answer."""

    def __init__(self, project: str) -> None:
        self._project, self._archive = project, Archive(project)
        self._named: dict[str, str] = {}  # the tapes that the command line, a suite or a fork named
        self._open: dict[str, _Open] = {}
        self.questions: dict[str, Callable[[Query], Any]] = {
            "runs": self._runs,
            "suites": lambda query: read_suites(self._archive, self.admit),
            "outline": self._outline,
            "summary": lambda query: summary(self._asked(query).tape),
            "step": lambda query: self._asked(query).details.of(self._step(query)),
            "raw": lambda query: self._asked(query).details.raw(self._step(query)),
            "pack": lambda query: pack(*self._asked(query)[1:], raw=False),
            "comparison": self._comparison,
        }

    def admit(self, path: str) -> str:
        """Let the page open this file. Returns its key, which for a tape of the store is its id."""
        path = os.path.abspath(path)
        folder, name = os.path.split(path)
        own_folders = [self._archive.folder, *([self._archive.bucket.cache] if self._archive.bucket else [])]
        if any(folder == os.path.abspath(each.path) for each in own_folders) and name.endswith(store.SUFFIX):
            return name.removesuffix(store.SUFFIX)
        key = f"file-{sha256(os.fsencode(path)).hexdigest()[:12]}"
        self._named[key] = path
        return key

    def tape(self, key: str) -> Tape:
        return self._asked({"run": key}).tape

    def _asked(self, query: Query, field: str = "run") -> _Open:
        key = query.get(field, "")
        if _FILE_KEY.fullmatch(key) and key not in self._named:
            self._admit_all()
            if key not in self._named:
                raise TapeError("This link is to a file outside the store. Open it with: dejarun view FILE [OTHER]")
        if (path := self._named.get(key)) is None:
            if os.sep in key:
                raise TapeError(f"{key!r} is no run id. To open a file: dejarun view FILE")
            run_id, place = self._archive.find(key)
            path = place.file(run_id + store.SUFFIX)
        stamp = (0, 0)
        with suppress(OSError):  # the reader says what is wrong
            stamp = (status := os.stat(path)).st_mtime_ns, status.st_size
        if (found := self._open.pop(path, None)) is None or found.stamp != stamp:
            tape = Tape(path)
            found = _Open(stamp, tape, Details(tape, Source(tape, self._project, edited=True)))
        self._open = dict([*self._open.items()][1 - _OPEN_TAPES :]) | {path: found}
        return found

    def _step(self, query: Query) -> Step:
        steps, n = self._asked(query).tape.steps, _number(query, "n")
        if not 1 <= n <= len(steps):
            raise DejarunError(f"This run has no step {n}.")
        return steps[n - 1]

    def _outline(self, query: Query) -> Json:
        tape, key = self._asked(query).tape, query["run"]
        name = labels.path(tape.path) if key in self._named else key
        return outline(tape, name) | {"parent_key": self._parent(tape.path, tape.parent)}

    def _parent(self, fork: str, parent: object) -> str | None:
        """The key of a fork's parent: in the store, among the tapes that were named, or beside the fork."""
        if parent is None:
            return None
        if str(parent) in self._archive.tapes():
            return str(parent)
        folder = os.path.dirname(fork)
        beside = [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(store.SUFFIX)]
        for path in filter(os.path.isfile, [*self._named.values(), *beside[:1000]]):
            with suppress(TapeError):
                if header.read_header(path).get("id") == parent:
                    return self.admit(path)
        return None

    def _comparison(self, query: Query) -> Json:
        a, b = self._asked(query, "a").tape, self._asked(query, "b").tape
        return comparison(a, b, query.get("level", "decision"), _settings.load(self._project).volatile)

    def _runs(self, query: Query) -> Json:
        hours = _number(query, "hours")
        since = (datetime.now(UTC) - timedelta(hours=hours)).strftime("%Y-%m-%dT%H:%M:%S") if hours else None
        labels = _label_pairs(query.get("label", ""))
        wanted = index.Query(labels, "failed" in query, query.get("model"), query.get("tool"), since)
        unreadable: dict[str, TapeError] = {}
        rows = Filter(wanted, query.get("text")).runs(self._archive, unreadable.__setitem__)
        newest = rows[::-1][: _number(query, "most") or _PAGE]
        return {
            "store": self._archive.name,
            "total": len(rows),
            "rows": [with_usd(row) | {"outcome": listing.outcome(row), "marks": listing.marks(row)} for row in newest],
            "unreadable": [str(unreadable[run_id]) for run_id in sorted(unreadable)],
            **{field: sorted({each for row in rows for each in row[field]})[:_PAGE] for field in ("models", "tools")},
        }

    def _admit_all(self) -> None:
        """Admit every file that a page could link to, since a link may come from another server."""
        read_suites(self._archive, self.admit)
        for path in list(self._named.values()):
            with suppress(TapeError, OSError):
                self._parent(path, header.read_header(path).get("parent"))


def _label_pairs(text: str) -> tuple[tuple[str, str], ...]:
    """Reads `customer=Acme Corp tier=gold`. A value runs up to the next `name=`, unless it is in double quotes."""
    if not re.fullmatch(r"\s*|\s*[^=\s].*?=.*", text):
        raise DejarunError("Write a label as name=value, such as customer=Acme Corp.")
    return tuple((name.strip(), quoted or bare) for name, quoted, bare in _LABEL.findall(text))


def _number(query: Query, field: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text := query.get(field, "0")):
        raise DejarunError(f"{field} must be a whole number, not {text!r}.")
    return int(text)
