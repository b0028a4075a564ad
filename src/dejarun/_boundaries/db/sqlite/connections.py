"""Stands in for sqlite3's connections. Statements and rows are taped by their cursors.

A replay's connections are real ones to an empty database in memory, which no statement reaches.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from sqlite3 import Connection as _Connection
from sqlite3 import Cursor as _Cursor
from sqlite3 import Error, ProgrammingError
from sqlite3 import connect as _connect
from types import FrameType, ModuleType
from typing import Any

from dejarun import ext
from dejarun._boundaries.db.sqlite import values
from dejarun._boundaries.db.sqlite.cursors import NO_RESULT, Cursor
from dejarun.ext import PLAIN, Call, Data, Database, Lane, NotOnTape, here, passthrough

_EXISTED = "db.existed"  # a fact table: whether each database was there when the run first connected to it
_NO_CHANGES: dict[str, Data] = {"in_transaction": False, "total_changes": 0}  # of a connection
_is_of_the_connection = re.compile(
    r"\s*PRAGMA\s+(foreign_keys|recursive_triggers|busy_timeout|query_only|case_sensitive_like)\s*[=(]", re.IGNORECASE
).match
_SCHEMA = "SELECT CAST(sql AS BLOB) FROM sqlite_master WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
_LONGEST_SCHEMA = 32 << 10  # of a longer one, a tape holds only what leads from one table to another
_leads_on = re.compile(r"\b(VIEW|TRIGGER|ON\s+(DELETE|UPDATE))\b", re.IGNORECASE).search
_is_transaction_control = re.compile(r"\s*(BEGIN|SAVEPOINT|RELEASE|COMMIT|END|ROLLBACK)\b", re.IGNORECASE).match


class _Sqlite(Database):
    def edited_answers(self, request: Data, value: Any, recorded: Data) -> list[tuple[str, Data]]:
        return [(op, NO_RESULT | _NO_CHANGES | head) for op, head in super().edited_answers(request, value, recorded)]

    def fills_a_cache(self, request: Data) -> bool:
        return _is_in_diskcache("set", "add") and self.writes(request)


_KIND = _Sqlite()


def install(module: ModuleType) -> None:
    for names in (vars(module), vars(module.dbapi2)):
        names.update(connect=connect, Connection=Connection, Cursor=Cursor)


def connect(database: Any, *args: Any, **options: Any) -> Any:
    if len(args) > 4:
        args = (*args[:4], ext.with_subclass(args[4], Connection), *args[5:])
    else:
        options["factory"] = ext.with_subclass(options.get("factory", Connection), Connection)
    return _connect(database, *args, **options)


def _really_opened(_: object) -> list[Connection]:
    """A fork keeps these to its end. The collector would close them under any code, and that would look native."""
    return []


def _is_in_diskcache(*methods: str) -> bool:
    frame: FrameType | None = sys._getframe(1) if "diskcache" in sys.modules else None
    while frame is not None and not ext.is_users_code(frame):
        if frame.f_globals.get("__name__") == "diskcache.core" and frame.f_code.co_name in methods:
            return True
        frame = frame.f_back
    return False


def _on_real(method: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Data]:
    """The live side of a method that takes whole databases, which must not be the empty ones of a replay."""
    lane = here()

    def live() -> Data:
        for each in args:
            if isinstance(each, Connection):
                each._dejarun_for_real(lane)
        return method(*args, **options)

    return live


def _registering(method: Callable[..., Any]) -> Callable[..., None]:
    """Stand in for a method that gives SQLite a function of the program's, which only a real statement calls."""

    @wraps(method)
    def register(self: Connection, *args: Any, **options: Any) -> None:
        method(self, *args, **options)
        if "_dejarun_open" in vars(self):
            vars(self).setdefault("_dejarun_registered", []).append(lambda: method(self, *args, **options))
        given = [*args, *options.values()]
        if (lane := here()) is not None and (function := next(filter(callable, given), None)) is not None:
            name = next((each for each in given if isinstance(each, str)), method.__name__)
            ext.check_hook(lane, name, function, in_sql=True)

    return register


def _committing(name: str, at: object) -> property:
    """Stand in for a setting of the connection. When it is set to `at`, SQLite commits what is open."""
    native = vars(_Connection)[name]

    def set_to(self: Connection, value: object) -> None:
        is_left_to_the_program = getattr(self, "autocommit", None) is True  # then no setting commits
        if value is at and self._dejarun_state["in_transaction"] and not is_left_to_the_program:
            with suppress(NotOnTape):
                self._dejarun_cross("commit", lambda: native.__set__(self, value), True, by_setting=name)
        native.__set__(self, value)

    return property(native.__get__, set_to)


class Connection(_Connection):
    __module__ = "sqlite3"
    # These hide the native attributes, so that the native cursor gives plain rows.
    row_factory: Any = None
    _dejarun_text: Any = str
    _dejarun_converts = False
    create_function = _registering(_Connection.create_function)
    create_aggregate = _registering(_Connection.create_aggregate)
    create_window_function = _registering(_Connection.create_window_function)
    create_collation = _registering(_Connection.create_collation)
    set_authorizer = _registering(_Connection.set_authorizer)
    isolation_level: Any = _committing("isolation_level", None)
    if hasattr(_Connection, "autocommit"):  # since Python 3.12
        autocommit: Any = _committing("autocommit", True)
    in_transaction = property(lambda self: self._dejarun_read("in_transaction"))
    total_changes = property(lambda self: self._dejarun_read("total_changes"))

    def __init__(self, database: Any, *args: Any, **options: Any) -> None:
        uri = args[6] if len(args) > 6 else options.get("uri", False)
        self._dejarun_database = values.locate(os.fsdecode(database), uri)
        self._dejarun_converts = bool(args[1] if len(args) > 1 else options.get("detect_types"))
        self._dejarun_state = dict(_NO_CHANGES)
        # What the tape answered and a real connection would need to hear: its settings, and the open transaction.
        self._dejarun_settings: list[str] = []
        self._dejarun_begun: list[str] = []

        def live(database: Any = database) -> None:
            _Connection.__init__(self, database, *args, **options)

        if (lane := here()) is None:
            return live()
        self._dejarun_check_file(lane, lane.run.is_live(lane, "db"))
        with suppress(NotOnTape):
            crossing = lane.begin(self._dejarun_call(lane, "connect", {"op": "connect"}, housekeeping=True))
            crossing.answer("result", live, last=True)
            if crossing.origin == "live":
                if lane.run.replaying:
                    lane.run.state(_really_opened).append(self)
                return None
        with passthrough():
            live(":memory:")
        self._dejarun_open = live, lane

    def _dejarun_check_file(self, lane: Lane, is_live: bool) -> None:
        """Refuse to use for real a database that has gone. SQLite would make an empty one in its place."""
        run, path = lane.run, self._dejarun_database[1]
        if not path.startswith("/") or run.finished:
            return
        name = run.paths.portable(path)
        if not run.replaying:
            run.fact(_EXISTED, name, lambda: os.path.exists(path))
        elif is_live and (run.facts(_EXISTED).get(name) or "_dejarun_open" in vars(self)):
            with passthrough():
                is_missing = not os.path.exists(path)
            if is_missing:
                run.refuse(
                    f"The database {name} is missing, so this statement cannot be live.\n"
                    "Put the file back, or answer the statement with --set."
                )

    def _dejarun_for_real(self, lane: Lane | None) -> None:
        """Get ready for a fork's live statement. The connection may only ever have been opened on the tape."""
        if "_dejarun_open" in vars(self):
            self._dejarun_check_file(lane or self._dejarun_open[1], is_live=True)
            really_open, first_lane = vars(self).pop("_dejarun_open")
            (lane or first_lane).run.state(_really_opened).append(self)
            ours = dict(vars(self))  # opening again clears them
            really_open()
            vars(self).update(ours)
            for register in vars(self).pop("_dejarun_registered", ()):
                register()
        unheard = self._dejarun_settings + self._dejarun_begun
        self._dejarun_settings, self._dejarun_begun = [], []
        for sql in unheard:
            _Cursor(self).execute(sql)

    def _dejarun_note_taped(self, sql: str, is_pragma: bool, head: Data) -> None:
        """Keep what a later live statement depends on. Nothing here changes the database's file."""
        if is_pragma:
            self._dejarun_settings += [sql] * bool(_is_of_the_connection(sql))
        elif not head["in_transaction"]:
            self._dejarun_begun = []
        elif _is_transaction_control(sql):
            self._dejarun_begun.append(sql)

    def _dejarun_is_unsettled(self, lane: Lane) -> bool:
        """Whether a fork has left the real connection in a transaction."""
        with suppress(ProgrammingError):
            return lane.run.goes_live and bool(self._dejarun_native()["in_transaction"])
        return False

    def _dejarun_note_schema(self, lane: Lane) -> None:
        """Tape how the database is made, once a run changes a row. A fork tells by it what else that may change."""
        if (name := self._dejarun_name(lane)) not in lane.run.facts(Database.SCHEMA):
            made: list[str] = []
            with suppress(Error):
                made = [sql.decode(errors="replace") for (sql,) in _Cursor.fetchall(_Cursor(self).execute(_SCHEMA))]
            is_short = sum(map(len, made)) <= _LONGEST_SCHEMA
            lane.run.fact(Database.SCHEMA, name, lambda: [sql for sql in made if is_short or _leads_on(sql)])

    def _dejarun_name(self, lane: Lane) -> str:
        prefix, path, query = self._dejarun_database
        return prefix + (lane.run.paths.portable(path) if path.startswith("/") else path) + query

    def _dejarun_call(self, lane: Lane, title: str, request: dict[str, Data], housekeeping: bool) -> Call:
        # As it opens, diskcache runs hundreds of statements, which would bury the program's own steps.
        numbered = not housekeeping and not _is_in_diskcache("__init__", "_con")
        ends = request["op"] in ("commit", "rollback") or bool(_is_transaction_control(request.get("sql", "")))
        settles = ends and self._dejarun_is_unsettled(lane)
        request = {"database": self._dejarun_name(lane), **request}
        if ("extra" in request or request["op"] == "commit") and not self._dejarun_state["in_transaction"]:
            # By this a reader tells that an open transaction is another connection's.
            request["extra"] = request.get("extra", {}) | {"idle": True}
        return _KIND.call(title, request, numbered=numbered, optional=housekeeping, must_be_live=settles)

    def _dejarun_cross(self, op: str, live: Callable[[], Data], housekeeping: bool = False, **request: Data) -> Data:
        if (lane := here()) is None:
            return live()
        call = self._dejarun_call(lane, op, {"op": op, **request}, housekeeping or ext.in_finalizer())
        return lane.cross(call, live, PLAIN)

    def _dejarun_read(self, name: str) -> Any:
        with suppress(NotOnTape):
            self._dejarun_state[name] = self._dejarun_cross(name, lambda: self._dejarun_native()[name], True)
        return self._dejarun_state[name]

    def _dejarun_native(self) -> dict[str, Data]:
        return {name: getattr(_Connection, name).__get__(self) for name in self._dejarun_state}

    @property
    def text_factory(self) -> Any:
        return self._dejarun_text

    @text_factory.setter
    def text_factory(self, factory: Any) -> None:
        self._dejarun_text = factory
        vars(_Connection)["text_factory"].__set__(self, str if factory is str else values.defer_text)

    def cursor(self, factory: Any = None) -> Any:
        cursor = super().cursor(ext.with_subclass(factory or Cursor, Cursor))
        if self.row_factory is not None:
            cursor.row_factory = self.row_factory
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return Connection.cursor(self).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Any:
        return Connection.cursor(self).executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return Connection.cursor(self).executescript(script)

    def commit(self) -> None:
        with suppress(NotOnTape):
            self._dejarun_cross("commit", super().commit)
        self._dejarun_begun = []
        self._dejarun_state["in_transaction"] = False

    def rollback(self) -> None:
        # Pools roll back each connection that they get back, whenever that is.
        with suppress(NotOnTape):
            self._dejarun_cross("rollback", super().rollback, not self._dejarun_state["in_transaction"])
        self._dejarun_begun = []
        self._dejarun_state["in_transaction"] = False

    def close(self) -> None:
        super().close()  # SQLite looks at its files then. Called from here, that is not taken for other native code

    def __exit__(self, kind: Any, *_: object) -> Any:
        if kind is not None:
            Connection.rollback(self)
            return False
        try:
            Connection.commit(self)
        except Exception:
            Connection.rollback(self)
            raise
        return False

    def backup(self, target: Any, **options: Any) -> None:
        to = getattr(target, "_dejarun_database", ("", "", ""))[1].rpartition("/")[2]
        self._dejarun_cross("backup", _on_real(_Connection.backup, self, target, **options), to=to)

    def serialize(self, *, name: str = "main") -> Any:
        return self._dejarun_cross("serialize", _on_real(_Connection.serialize, self, name=name), name=name)

    def deserialize(self, data: Any, /, *, name: str = "main") -> None:
        live = _on_real(_Connection.deserialize, self, data, name=name)
        self._dejarun_cross("deserialize", live, name=name, data=bytes(data))

    def blobopen(self, *args: Any, **options: Any) -> Any:
        if lane := here():
            lane.run.uncaptured("sqlite3's blobopen")
        return super().blobopen(*args, **options)
