"""Stands in for sqlite3's cursors, and tapes each statement and its rows.

The program's converters, text factory and row factory run in both modes, on the values that SQLite gave.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from sqlite3 import Connection as _Connection
from sqlite3 import Cursor as _Cursor
from sqlite3 import Row
from typing import Any

from dejarun import ext
from dejarun._boundaries.db.sqlite import values
from dejarun.ext import Crossing, Data, NotOnTape, here

NO_RESULT: dict[str, Data] = {"columns": None, "rowcount": -1, "lastrowid": None}
_MANY_ROWS = 64
_ROWS_IN_A_PAGE = 2048  # the most that one answer holds, so that only the program ever has a whole table


def _pragmas(_: object) -> dict[tuple[str, str], Data]:
    return {}


def _commits_at_once(connection: _Connection) -> bool:
    chosen = getattr(connection, "autocommit", None)  # Python 3.12 has it, as a bool or as -1
    return chosen if isinstance(chosen, bool) else connection.isolation_level is None


class Cursor(_Cursor):
    __module__ = "sqlite3"
    row_factory: Any = None
    _dejarun_head: Data = NO_RESULT
    _dejarun_crossing: Crossing | None = None
    _dejarun_more = False  # the statement may have rows that are not in `_dejarun_rows`
    _dejarun_rows: deque[Data] = deque()  # noqa: RUF012
    _dejarun_singles = 0  # how many rows of the statement were asked for one by one
    _dejarun_gather: Callable[[Any], Any] | None = None
    rowcount = property(lambda self: self._dejarun_head["rowcount"])
    lastrowid = property(lambda self: self._dejarun_head["lastrowid"])

    @property
    def description(self) -> Any:
        columns = self._dejarun_head["columns"]
        return None if columns is None else tuple((name, None, None, None, None, None, None) for name in columns)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        adapted, described = values.adapt(parameters)
        return self._dejarun_run("execute", sql, described, lambda: _Cursor.execute(self, sql, adapted))

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Any:
        adapted, described = [], []
        rows = iter(parameters)
        try:  # a generator is the program's own code, so it runs here and not on the live side
            for row in rows:
                one, description = values.adapt(row)
                adapted.append(one)
                described.append(description)
        except Exception:
            self._dejarun_run("executemany", sql, described, lambda: _Cursor.executemany(self, sql, adapted))
            raise
        return self._dejarun_run("executemany", sql, described, lambda: _Cursor.executemany(self, sql, adapted))

    def executescript(self, script: str, /) -> Any:
        return self._dejarun_run("executescript", script, [], lambda: _Cursor.executescript(self, script))

    def _dejarun_run(self, op: str, sql: str, parameters: Data, execute: Callable[[], object]) -> Cursor:
        connection: Any = self.connection
        ours = hasattr(connection, "_dejarun_call")  # not so if it was opened before dejarun was there
        lane = here() if ours and isinstance(sql, str) else None
        if lane is None and ours and connection._dejarun_database[1].startswith("/"):
            ext.announce_statement(sql, connection._dejarun_database[1])
        pragma = lane is not None and op == "execute" and sql.lstrip()[:6].upper() == "PRAGMA"

        def live() -> Data:
            if lane is not None:
                connection._dejarun_for_real(lane)
            if ours and connection._dejarun_converts:
                values.defer_converters()
            execute()
            description = vars(_Cursor)["description"].__get__(self)
            head = {name: vars(_Cursor)[name].__get__(self) for name in ("rowcount", "lastrowid")}
            head["columns"] = description and [column[0] for column in description]
            if pragma:
                head["rows"] = values.fetch(lambda: _Cursor.fetchall(self))
            if lane is not None and head["rowcount"] > 0:
                connection._dejarun_note_schema(lane)
            return head | (connection._dejarun_native() if ours else {})

        self._dejarun_head = {**self._dejarun_head, "columns": None, "rowcount": -1}
        self._dejarun_rows, self._dejarun_more, self._dejarun_crossing = deque(), False, None
        self._dejarun_singles, self._dejarun_gather = 0, None
        if lane is None:
            head = live()
        else:
            request = {"op": op, "sql": sql, "parameters": parameters}
            if not pragma and sql.lstrip()[:6].upper() != "SELECT":
                request["extra"] = {"setting": {"autocommit": _commits_at_once(connection)}}
            call = connection._dejarun_call(lane, " ".join(sql.split())[:80], request, pragma)
            key, pragmas = (call.request["database"], sql), lane.run.state(_pragmas)
            try:
                crossing: Crossing | None = lane.begin(call)
            except NotOnTape:
                crossing = None if key in pragmas or "=" in sql else lane.begin(call._replace(optional=False))
            self._dejarun_crossing = crossing
            if crossing is not None:
                head = crossing.answer("result", live, last=True)
            elif key in pragmas:  # a pool sets up each connection alike, and how many it opens is a matter of timing
                head = pragmas[key]
            else:
                lane.run.drift("miss", sql, f"a new setting was not applied: {sql}")
                head = {**self._dejarun_head, "rows": []}
            if pragma:
                pragmas[key] = head
            if lane.run.goes_live and (crossing is None or crossing.origin != "live"):
                connection._dejarun_note_taped(sql, pragma, head)
        if ours and not pragma:
            connection._dejarun_state = {name: head[name] for name in connection._dejarun_state}
        self._dejarun_head = head
        self._dejarun_rows = deque(head.get("rows", ()))
        self._dejarun_more = head["columns"] is not None and "rows" not in head
        return self

    def _dejarun_fetch(self, count: int | None, error: BaseException | None = None) -> list[Any]:
        """Up to `count` rows. No more are taken from SQLite than were asked for, so its locks last as long as ever.

        Args:
            error: What SQLite has just raised in place of the next row.
        """
        rows, built = self._dejarun_rows, list[Any]()

        def live() -> Data:
            if error is not None:
                raise error
            wanted = _ROWS_IN_A_PAGE if count is None else min(count - len(built), _ROWS_IN_A_PAGE)
            got = values.fetch(lambda: _Cursor.fetchmany(self, wanted))
            return {"rows": got, "done": len(got) < wanted, "rowcount": vars(_Cursor)["rowcount"].__get__(self)}

        if not self._dejarun_more:
            super().fetchone()  # raises if the cursor is closed, or in the wrong thread
        while True:
            while rows and len(built) != count:
                size = len(rows) if count is None else min(count - len(built), len(rows))
                size = 1 if self._dejarun_runs_own_code else size  # if that raises, the rows after it are still to come
                built += values.build(self, [rows.popleft() for _ in range(size)], self._dejarun_head["columns"])
            if len(built) == count or not self._dejarun_more:
                return built
            crossing = self._dejarun_crossing
            answer = live() if crossing is None or here() is None else crossing.answer("rows", live)
            rows.extend(answer["rows"])
            self._dejarun_more = not answer["done"]
            if answer["rowcount"] != self.rowcount:
                self._dejarun_head = {**self._dejarun_head, "rowcount": answer["rowcount"]}

    @property
    def _dejarun_runs_own_code(self) -> bool:
        """Whether the program's own functions take part in making a row."""
        connection: Any = self.connection
        is_plain = connection._dejarun_text is str and not connection._dejarun_converts
        return not is_plain or self.row_factory not in (None, Row)

    def __next__(self) -> Any:
        """Deep in a long result, a recording tapes rows many at a time, and a replay has them waiting."""
        connection: Any = self.connection
        if (gather := self._dejarun_gather) is not None and here() is not None:
            try:
                row = gather(self)
            except BaseException as error:
                self._dejarun_fetch(1, error)  # tapes it
                raise
            if row is not None:
                if self.row_factory is None and connection._dejarun_text is str and not connection._dejarun_converts:
                    return row
                return values.build(self, [row], self._dejarun_head["columns"])[0]
            self._dejarun_gather = None
        elif self._dejarun_rows and self._dejarun_more:
            row = self._dejarun_rows.popleft()
            is_plain = self.row_factory is None and dict not in map(type, row)
            return tuple(row) if is_plain else values.build(self, [row], self._dejarun_head["columns"])[0]
        self._dejarun_singles += 1
        if self._dejarun_singles == _MANY_ROWS and (crossing := self._dejarun_crossing) and self.rowcount < 0:
            fetch = _fetch_unconverted if connection._dejarun_converts else _Cursor.fetchone
            self._dejarun_gather = crossing.gather("rows", fetch, _page_of)
        if rows := self._dejarun_fetch(1):
            return rows[0]
        raise StopIteration

    def fetchone(self) -> Any:
        try:
            return Cursor.__next__(self)
        except StopIteration:
            return None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        count = self.arraysize if size is None else size
        return self._dejarun_fetch(count if count > 0 else None)

    def fetchall(self) -> list[Any]:
        return self._dejarun_fetch(None)


def _fetch_unconverted(cursor: _Cursor) -> Data:
    return next(iter(values.fetch(lambda: _Cursor.fetchmany(cursor, 1))), None)


def _page_of(rows: list[Data]) -> Data:
    return {"rows": rows, "done": False, "rowcount": -1}
