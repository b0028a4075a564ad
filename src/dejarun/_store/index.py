"""A SQLite cache of a store's summaries, and of the tapes that have none. It is brought up to date on each use."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from sqlite3 import SQLITE_BUSY, SQLITE_FULL, SQLITE_IOERR, SQLITE_LOCKED, SQLITE_READONLY
from typing import Any, NamedTuple

from dejarun._errors import DejarunError, TapeError, say
from dejarun._store import summary_files
from dejarun._store.archive import Archive, tape_ids
from dejarun._store.backends import Folder, Place
from dejarun._system import NO_FOLLOW
from dejarun._tape import store, summaries
from dejarun._tape.header import holds_no_run
from dejarun._tape.store import is_being_written

Row = dict[str, Any]
OnUnreadable = Callable[[str, TapeError], None]  # is given a run's id, and what is wrong with its tape
_FOLDER, _FILE = "index", "runs-3.sqlite"
_CANNOT_WRITE = (SQLITE_BUSY, SQLITE_LOCKED, SQLITE_READONLY, SQLITE_IOERR, SQLITE_FULL)
_SCHEMA = """
pragma secure_delete = on;
create table if not exists sources (name text primary key, stamp text not null, done integer not null);
create table if not exists runs (
    id text not null, source text not null, started text not null, failed integer not null, terms text not null,
    row text not null
);
create index if not exists by_source on runs (source, id);
"""
_OF_A_TAPE = "tape:"
_BLANK: Row = {
    "id": "", "path": None, "started": "", "labels": {}, "failed": True, "name": "", "seconds": 0.0, "steps": 0,
    "exit_code": None, "status": None, "exception": None, "flags": [], "problem": None, "running": False,
    "pinned": False, "replaces": None, "parent": None, "imported": None, "models": [], "tools": [],
    "tokens": {"input": 0, "output": 0}, "billed": [],
}  # fmt: skip


class Query(NamedTuple):
    """`model` is the start of a name, and `since` a time as tapes write it."""

    labels: tuple[tuple[str, str], ...] = ()
    failed: bool = False
    model: str | None = None
    tool: str | None = None
    since: str | None = None


def _term(*words: object) -> str:
    return "\n" + json.dumps(list(map(str, words)))


def remove(archive: Archive) -> None:
    for name in archive.folder.names(_FOLDER):
        archive.folder.delete(f"{_FOLDER}/{name}")


def say_not_listed(run_id: str, error: TapeError) -> None:
    say(f"not listed: {error}")


def runs(
    archive: Archive, query: Query, tapes: dict[str, Place], unreadable: OnUnreadable = say_not_listed
) -> list[Row]:
    """Oldest first. `tapes` is `archive.tapes()`."""
    path = ":memory:"
    with suppress(OSError):  # a store that we may only read
        if os.path.isdir(archive.folder.path):
            file = archive.folder.file(f"{_FOLDER}/{_FILE}")
            if not os.path.lexists(file):
                remove(archive)  # any index of another layout
            os.makedirs(os.path.dirname(file), 0o700, exist_ok=True)
            os.close(os.open(file, os.O_CREAT | os.O_WRONLY | NO_FOLLOW, 0o600))
            path = file
    try:
        return _ask(path, archive, query, tapes, unreadable)
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_WRITE:  # the low byte is the main code
            return _ask(":memory:", archive, query, tapes, unreadable)
        problem: Exception = error
    except (sqlite3.DatabaseError, ValueError) as error:
        problem = error
    say(f"the index is damaged ({problem}), so it is made anew from the tapes and summaries")
    remove(archive)
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    return _ask(path, archive, query, tapes, unreadable)


def successors(archive: Archive) -> dict[str, str]:
    """For each run that an update has replaced, the id of the tape that took its place."""
    rows = runs(archive, Query(), archive.tapes())
    return {str(row["replaces"]): row["id"] for row in rows if row["replaces"] and row["path"]}


def matches(row: Row, query: Query) -> bool:
    """Whether a query would find a run that is not in the store."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        database.executemany("insert into runs values (?, ?, ?, ?, ?, ?)", _columns("", [row]))
        return bool(_select(database, query))


def _select(database: sqlite3.Connection, query: Query) -> dict[str, Row]:
    terms = [_term("label", *pair) for pair in query.labels]
    terms += [_term("tool", query.tool)] * (query.tool is not None)
    terms += [_term("model", query.model)[:-2]] * (query.model is not None)
    where = ["started >= ?", *["failed"] * query.failed, *["instr(terms, ?)"] * len(terms)]
    found = database.execute(f"select row from runs where {' and '.join(where)}", [query.since or "", *terms])
    return {row["id"]: row for row in json.loads(f"[{','.join(text for (text,) in found)}]")}


def _ask(path: str, archive: Archive, query: Query, tapes: dict[str, Place], unreadable: OnUnreadable) -> list[Row]:
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
        database.executescript(_SCHEMA)
        database.execute("begin immediate")
        unsettled = _Refresh(database, archive, tapes, unreadable).run()
        database.execute("commit")
        rows = _select(database, query)
    erased, pins = archive.erased(), archive.pins()
    for run_id, row in rows.items():
        place = tapes.get(run_id)
        row |= {"path": place and place.address(run_id + store.SUFFIX), "pinned": run_id in pins}
        if run_id in unsettled:
            row |= {"running": True, "failed": False, "problem": None}
    wanted = (row for row in rows.values() if row["id"] not in erased and (row["failed"] or not query.failed))
    return sorted(wanted, key=lambda row: (row["started"], row["id"]))


class _Refresh:
    def __init__(
        self, database: sqlite3.Connection, archive: Archive, tapes: dict[str, Place], unreadable: OnUnreadable
    ) -> None:
        self._database, self._archive, self._tapes, self._unreadable = database, archive, tapes, unreadable
        self._known = {name: (stamp, done) for name, stamp, done in database.execute("select * from sources")}

    def run(self) -> set[str]:
        """Returns the ids of the tapes that are still being written."""
        for place in self._archive.places:
            for name in summary_files.names(place):
                with suppress(FileNotFoundError):
                    self._read_summaries(place, name)
        for gone in [name for name in self._known if not name.startswith(_OF_A_TAPE)]:
            self._forget(gone)
        select = f"select id from runs where source < '{_OF_A_TAPE}' or source >= '{_OF_A_TAPE[:-1]};'"
        bare = self._tapes.keys() - {run_id for (run_id,) in self._database.execute(select)}
        running = {run_id for run_id in bare if self._read_tape(run_id)}
        for gone in list(self._known):
            self._forget(gone)
        if self._archive.bucket is not None:  # another machine may have erased what we once fetched
            cache = self._archive.bucket.cache
            for run_id in tape_ids(cache) - self._tapes.keys():
                cache.delete(run_id + store.SUFFIX)
        return running

    def _forget(self, source: str) -> None:
        self._known.pop(source, None)
        self._database.execute("delete from runs where source = ?", [source])
        self._database.execute("delete from sources where name = ?", [source])

    def _add(self, source: str, stamp: str, done: int, rows: Iterable[Row]) -> None:
        self._database.executemany("insert into runs values (?, ?, ?, ?, ?, ?)", _columns(source, rows))
        self._database.execute("insert or replace into sources values (?, ?, ?)", [source, stamp, done])

    def _read_summaries(self, place: Place, name: str) -> None:
        """A file only ever grows, and an object never changes."""
        source = f"{'folder' if isinstance(place, Folder) else 'bucket'}:{name}"
        stamp, done = self._known.get(source, ("", 0))
        if isinstance(place, Folder):
            status = os.stat(place.file(name))
            if (now := str(status.st_ino)) != stamp or status.st_size < done:
                self._forget(source)
                done = 0
            if status.st_size > done:
                with open(place.file(name), "rb") as file:
                    file.seek(done)
                    while lines := [line for line in file.readlines(1 << 24) if line.endswith(b"\n")]:
                        done += sum(map(len, lines))
                        self._add(source, now, done, summaries.rows(lines))
        elif source not in self._known:
            self._add(source, "", 0, summaries.rows(place.read(name).splitlines()))
        self._known.pop(source, None)

    def _read_tape(self, run_id: str) -> bool:
        """Returns whether it is still being written."""
        place, source, name = self._tapes[run_id], _OF_A_TAPE + run_id, run_id + store.SUFFIX
        try:
            status = os.stat(place.file(name)) if isinstance(place, Folder) else None
            stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}" if status else "uploaded"
            if self._known.pop(source, None) == (stamp, 1):
                return False
            from dejarun._analysis import Tape
            from dejarun._analysis.summary import row_of

            self._forget(source)
            is_running = is_being_written(path := place.file(name))
            if holds_no_run(path):
                return False
            self._add(source, stamp, not is_running, [row_of(Tape(path)) | {"id": run_id}])
        except FileNotFoundError:  # its request has just ended well
            self._forget(source)
            return False
        except TapeError as error:
            if os.path.exists(path):
                self._unreadable(run_id, error)
            return False
        return is_running


def _columns(source: str, rows: Iterable[Row]) -> Iterator[tuple[object, ...]]:
    for given in rows:
        fits = (key for key, blank in _BLANK.items() if key in given and (blank is None or _is_like(given[key], blank)))
        row = _BLANK | {key: given[key] for key in fits}
        terms = [_term("label", *pair) for pair in row["labels"].items()]
        terms += [_term(kind, name) for kind in ("model", "tool") for name in row[f"{kind}s"]]
        try:
            run_id, started = (row[key].encode().decode() for key in ("id", "started"))
        except UnicodeError:
            raise DejarunError(f"the store holds a name that is not UTF-8: {row['id']!a}. Rename it.") from None
        yield run_id, source, started, row["failed"], "".join(terms), json.dumps(row)


def _is_like(value: object, blank: object) -> bool:
    return type(value) is type(blank) or (type(blank) is float and type(value) is int)
