"""Works out what a query gives after absorbed writes, by making them in a database in memory.

That database lacks the rows that were there before the run, and may be of another make than the real one. So it is
believed only where it also gives the recorded answer after the recorded writes.
"""

from __future__ import annotations

import re
from _sqlite3 import SQLITE_ATTACH, SQLITE_DENY, SQLITE_OK, SQLITE_PRAGMA, Connection, Error, OperationalError
from contextlib import closing, suppress
from typing import Any, NamedTuple

from dejarun._fork.bookkeeping import older_row, upserts
from dejarun._fork.bookkeeping.ledger import Done
from dejarun._kinds.kind import Answers, Request, first_result
from dejarun._kinds.stores import sql
from dejarun._kinds.stores.access import overlap
from dejarun._values import Data

Rows = list[list[Data]]
_MOST_INSTRUCTIONS, _AT_A_TIME = 50_000_000, 10_000  # of one statement, and between two looks at its progress
_MOST_GUESSES = 64  # of tables and columns, for one statement
# Columns whose values grow with each new row.
_GROWS = re.compile(r"(\w*_)?(id|rowid|seq|idx|position|at|ts|time|timestamp|date|created|updated)")
_NOT_ROW_BY_ROW = re.compile(r"\b(count|sum|total|avg|min|max|\w*_agg|\w*group\w*|distinct|join|over|union)\b|\(select")
_COUNTS = re.compile(r"select count\([\w.*?]+\)(?: as \w+)? from \w+(?: where (?!.*\b(select|group|limit)\b).*)?;?")
_CHANGES_ROWS = re.compile(r"\b(insert|(?<!on )update|(?<!on )delete|replace|merge|truncate|drop)\b")
_MISSING = re.compile(r"no such table: (\w+)|(?:table (\w+) has no column named|no such column:) (?:\w+\.)?(\w+)")
_CAST = re.compile(r"(?i)::\w+( with(out)? time zone)?")


class CannotTell(Exception):
    """The tape does not hold enough to work out the answer."""


class _Result(NamedTuple):
    columns: list[str]
    rows: Rows
    upserted: dict[str, upserts.Table]


def answers(schema: list[str], then: list[Done], read: Done, now: list[Done], request: Request, alone: bool) -> Answers:
    """The answers to `request` after the calls `now`, given those to `read` after the calls `then`.

    Args:
        alone: The answer must consist of this run's own rows.
    """
    head = first_result(read.answers)
    pages = [value for op, value in read.answers if op == "rows"]
    if head.get("rows") is None and not pages:
        raise CannotTell
    recorded = [*(head.get("rows") or ()), *(row for page in pages for row in page["rows"])]
    is_whole = not pages or pages[-1].get("done", False)
    was_empty = request == read.request and _found_nothing(then, read, schema)
    then, now = (_that_matter(calls, read, schema) for calls in (then, now))
    upserting = _upserts([*then, *now])

    def with_rows(rows: Rows, columns: list[str]) -> Answers:
        if not pages:
            return [("result", head | {"columns": columns, "rows": rows, "rowcount": len(rows)})]
        return [("result", head | {"columns": columns}), ("rows", pages[-1] | {"rows": rows})]

    is_one_row = len(recorded) == 1 and isinstance(recorded[0], list) and not alone
    is_plain = not any(re.search(r"(?i)\bas ?\(", each) for each in schema)  # no column is made of others
    if is_one_row and is_plain and (row := older_row.row(recorded[0], head["columns"], request, then, now)):
        return with_rows([row], head["columns"])
    try:
        before, after = _query(schema, then, read.request, upserting), _query(schema, now, request, upserting)
    except (Error, OverflowError, UnicodeError, TypeError):
        raise CannotTell from None
    if not is_whole:
        before, after = (result._replace(rows=result.rows[: len(recorded)]) for result in (before, after))
    writes, query = [sql.parse(each.request["sql"]) for each in (*then, *now)], sql.parse(request["sql"]).text
    for table, each in upserting.items():
        _check_upserts(table, each, before, after, query, was_empty)
    if is_one_row and _COUNTS.fullmatch(query) and type(recorded[0][0]) is int and _only_add_to(query, writes):
        return with_rows([[recorded[0][0] - before.rows[0][0] + after.rows[0][0]]], head["columns"])
    at = _place_among_older_rows(len(recorded) - len(before.rows), before, after, query, writes, is_whole, alone)
    own = slice(at, at + len(before.rows))
    recorded[own] = _filled_in(recorded[own], before, after, query, writes)
    columns = head["columns"] if request["sql"] == read.request["sql"] and head["columns"] else after.columns
    return with_rows(recorded, columns)


def _that_matter(calls: list[Done], read: Done, schema: list[str]) -> list[Done]:
    """The writes that may change what is read. Tables and columns are made as they are needed."""
    found: list[Done] = []
    is_pending, but_views = False, [each for each in schema if " view " not in sql.parse(each).text[:30]]
    for each in calls:
        if each.access.effect == "steer":
            if is_pending and each.access.shape.startswith(("rollback", "abort")):
                raise CannotTell  # the tape does not say whose connection that was
            is_pending &= not each.access.shape.startswith(("commit", "end"))
        elif not each.failed and overlap(sql.reach(each.access.writes, schema), read.access.reads):
            triggered = sql.reach(each.access.writes, but_views) - each.access.writes
            if "sql" not in each.request or overlap(sql.reach(triggered, schema), read.access.reads):
                raise CannotTell  # a trigger may meet any rows
            if _CHANGES_ROWS.search(each.access.shape) and not each.access.shape.startswith("create trigger"):
                found.append(each)
                is_pending = True
    return found


def _upserts(writes: list[Done]) -> dict[str, list[upserts.Upsert]]:
    """By table."""
    found: dict[str, list[upserts.Upsert]] = {}
    for statement in (sql.parse(each.request["sql"]) for each in writes):
        if upsert := upserts.of(statement):
            found.setdefault(min(statement.targets, default=""), []).append(upsert)
    return found


def _found_nothing(calls: list[Done], read: Done, schema: list[str]) -> bool:
    """Whether the same query gave no row before any of these calls wrote to its tables."""
    for each in calls:
        if each.request == read.request and not each.failed:
            parts = [part for _, part in each.answers if isinstance(part, dict) and part.get("rows") is not None]
            return bool(parts) and not any(part["rows"] for part in parts)
        if _that_matter([each], read, schema):
            break
    return False


def _check_upserts(
    table: str, made: list[upserts.Upsert], before: _Result, after: _Result, query: str, was_empty: bool
) -> None:
    """Raise `CannotTell` if the answer might be another, had an upsert met a row from before the run."""
    if table not in re.findall(r"\w+", query):
        query = f"select from {' '.join(after.upserted[table].columns)}"  # a view may go by any column
    doubtful = upserts.doubtful_columns(made, before.upserted[table], after.upserted[table], query, was_empty)
    if doubtful is None or not doubtful <= set(map(str.lower, after.columns)):
        raise CannotTell
    for n in (n for n, name in enumerate(after.columns) if name.lower() in doubtful):
        is_the_servers = _GROWS.fullmatch(name := after.columns[n].lower()) and not any(u.gives(name) for u in made)
        if not is_the_servers and [row[n] for row in before.rows] != [row[n] for row in after.rows]:
            raise CannotTell


def _query(schema: list[str], writes: list[Done], request: Request, made: dict[str, list[upserts.Upsert]]) -> _Result:
    with closing(Connection(":memory:", isolation_level=None)) as connection:
        scratch = _Scratch(connection, schema)
        for each in writes:
            cursor, head = scratch.run(each.request), first_result(each.answers)
            changed, recorded = cursor.rowcount, head.get("rowcount", -1)
            if changed == 1 and head.get("lastrowid"):
                scratch.renumber(each.request, cursor.lastrowid, head["lastrowid"])
            if min(changed, recorded) >= 0 and changed != recorded and not _only_adds(sql.parse(each.request["sql"])):
                raise CannotTell  # it met rows that were there before the run
        cursor = scratch.run(request)
        rows = [[scratch.value_of(cell) for cell in row] for row in cursor.fetchall()]
        tables = {table: scratch.table(table, each) for table, each in made.items()}
        return _Result([column[0] for column in cursor.description], rows, tables)


def _authorize(action: int, *_: object) -> int:
    return SQLITE_DENY if action in (SQLITE_ATTACH, SQLITE_PRAGMA) else SQLITE_OK


class _Scratch:
    """A database that can reach no file, and that makes up the tables and columns which it was not told of."""

    def __init__(self, connection: Connection, schema: list[str]) -> None:
        self._connection = connection
        self._objects: dict[str, Data] = {}  # parameters that SQLite has no type for, by the text that stands for each
        self._guessed: set[str] = set()
        connection.execute("pragma temp_store = memory")
        connection.set_authorizer(_authorize)
        for statement in schema:
            if not re.search(r"(?i)serial\b", statement):  # SQLite would take that, and number nothing
                with suppress(Error):
                    self._execute(statement, "execute", ())

    def value_of(self, cell: Data) -> Data:
        return self._objects.get(cell, cell) if isinstance(cell, str) else cell

    def run(self, request: Request) -> Any:
        statement, op, given = sql.parse(request["sql"]), request["op"], request.get("parameters") or []
        parameters = [self._bound(row) for row in given] if op == "executemany" else self._bound(given)
        text = sql.lexemes().sub(_in_sqlite, request["sql"])
        text = _CAST.sub("", text) if "::" in statement.text else text
        for _ in range(_MOST_GUESSES):
            try:
                cursor = self._execute(text, op, parameters)
            except OperationalError as error:
                self._guess(str(error), statement)
            else:
                if self._guessed & statement.targets and re.search(r"^insert or|^replace|conflict do", statement.text):
                    raise CannotTell  # its keys are not known
                return cursor
        raise CannotTell

    def table(self, name: str, made: list[upserts.Upsert]) -> upserts.Table:
        """A table's columns, and the keys by which these upserts may meet a row."""
        self._connection.set_authorizer(None)  # for the pragmas; every statement of the tape's has been run
        run = self._connection.execute
        columns = run("select lower(name), pk from pragma_table_info(?)", [name]).fetchall()
        indexed = 'select lower(c.name) from pragma_index_list(?) i, pragma_index_info(i.name) c where i."unique"'
        unique = {column for column, is_key in columns if is_key} | {row[0] for row in run(indexed, [name])}
        keys = sorted({key for each in made for key in each.keys or filter(each.gives, unique)})
        found = run(f"select {', '.join(f'[{key}]' for key in keys)} from [{name}]") if keys and columns else []
        return upserts.Table([column for column, _ in columns], keys, set(found))

    def renumber(self, insert: Request, ours: int, told: int) -> None:
        """Give a new row the id that the program was told, which counts the older rows too."""
        statement = sql.parse(insert["sql"])
        if ours and ours != told and _only_adds(statement) and ours not in sql.values_in(insert):
            self._connection.execute(f"update {min(statement.targets)} set rowid = ? where rowid = ?", (told, ours))

    def _execute(self, text: str, op: str, parameters: Any) -> Any:
        budget = iter(range(_MOST_INSTRUCTIONS // _AT_A_TIME))
        self._connection.set_progress_handler(lambda: next(budget, None) is None, _AT_A_TIME)
        if op == "executescript":
            return self._connection.executescript(text)
        return (self._connection.executemany if op == "executemany" else self._connection.execute)(text, parameters)

    def _guess(self, error: str, statement: sql.Statement) -> None:
        tables, run = statement.targets or statement.sources, self._connection.execute
        keys, missing = re.search(r"on conflict ?\(([\w, ]+)\)", statement.text), _MISSING.fullmatch(error)
        if len(tables) != 1:
            raise CannotTell
        if "ON CONFLICT clause" in error and keys and tables <= self._guessed:
            run(f"create unique index {min(tables)}_key on {min(tables)} ({keys[1]})")
        elif missing and missing[1]:
            self._guessed.add(missing[1].lower())
            run(f"create table {missing[1]} (dejarun_order integer primary key)")
        elif missing and missing[2]:
            run(f'alter table {missing[2]} add column "{missing[3]}"')
        elif missing and _GROWS.fullmatch(name := missing[3].lower()) and not _filters_by(statement.text, name):
            run(f'alter table {min(tables)} add column "{name}" as (dejarun_order)')  # the server fills it in
        else:
            raise CannotTell

    def _bound(self, parameters: Data) -> Any:
        if isinstance(parameters, dict):
            return {name: self._cell(value) for name, value in parameters.items()}
        return [self._cell(value) for value in parameters]

    def _cell(self, value: Data) -> Data:
        if value is None or type(value) in (int, float, str, bytes):
            return value
        is_json = isinstance(value, dict) and len(value) == 1 and next(iter(value)) in ("Json", "Jsonb")
        self._objects[stand_in := f"\x01{value!r}"] = next(iter(value.values())) if is_json else value
        return stand_in


def _filters_by(query: str, column: str) -> bool:
    return column in re.findall(r"\w+", query.partition(" where ")[2].partition(" order by ")[0])


def _in_sqlite(found: re.Match[str]) -> str:
    mark = found["mark"] or ""
    if mark.startswith("%"):
        return f":{mark[2:-2]}" if mark[1] == "(" else "?"
    return "?" + mark[1:] if mark.startswith("$") else found[0]


def _only_adds(write: sql.Statement) -> bool:
    return write.text.startswith("insert into") and not write.sources and " on conflict" not in write.text


def _only_add_to(query: str, writes: list[sql.Statement]) -> bool:
    return all(_only_adds(write) and write.targets <= sql.parse(query).sources for write in writes)


def _place_among_older_rows(
    older: int, before: _Result, after: _Result, query: str, writes: list[sql.Statement], is_whole: bool, alone: bool
) -> int:
    """Where the run's own rows stand in an answer that has `older` rows from before the run."""
    was, now = len(before.rows), len(after.rows)
    is_cut = not is_whole or bool(re.search(r"\b(limit|fetch first)\b", query))
    ranks = re.findall(r"\b(?:min|max)\((?:\w+\.)?(\w+)", query)
    ranks += re.findall(r"\border by (?:\w+\.)?(\w+)", query) if is_cut or older else []
    if older < 0 or not all(map(_GROWS.fullmatch, ranks)):
        raise CannotTell  # an older row may rank higher now
    if older and (alone or _NOT_ROW_BY_ROW.search(query) or not _only_add_to(query, writes)):
        raise CannotTell
    if is_cut and (now < was or (older and now > was)):
        raise CannotTell  # older rows would come into the answer, or leave it
    return 0 if re.search(r"\border by [\w.]+ desc\b", query) else older


def _filled_in(recorded: Rows, before: _Result, after: _Result, query: str, writes: list[sql.Statement]) -> Rows:
    """This run's rows. A server numbers and dates rows itself, so those cells come from the recorded ones."""
    if any(not isinstance(row, list) or len(row) != len(before.columns) for row in recorded):
        raise CannotTell
    pairs = zip(before.rows, recorded, strict=True)
    filled = {n for ours, theirs in pairs for n, cell in enumerate(ours) if cell != theirs[n]}
    for name in (before.columns[n].lower() for n in filled):
        is_given = any(not write.columns or name in write.columns for write in writes)
        if is_given or not _GROWS.fullmatch(name) or len(after.rows) > len(recorded) or _NOT_ROW_BY_ROW.search(query):
            raise CannotTell
    rows = enumerate(after.rows)
    return [[recorded[place][n] if n in filled else cell for n, cell in enumerate(row)] for place, row in rows]
