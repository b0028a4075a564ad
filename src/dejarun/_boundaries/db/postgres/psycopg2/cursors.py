"""psycopg2's cursor. It is native, so a subclass takes its place, under those of `psycopg2.extras` and the program."""

import io
import re
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import Any

from psycopg2 import _psycopg as native

from dejarun._boundaries.db.postgres import columns, operations
from dejarun._boundaries.db.postgres.operations import Answer, Operation, housekeeping, perform, statement, tape_method
from dejarun._boundaries.db.postgres.psycopg2.preexisting import EARLIER, is_earlier
from dejarun.ext import Data, here
from dejarun.ext._internal import run_sync

Native: Any = native.cursor
_COLUMN = ("type_code", "display_size", "internal_size", "precision", "scale", "null_ok", "table_oid", "table_column")
_reads_a_file = re.compile(r"\bFROM\s+STDIN\b", re.IGNORECASE).search


def taped_or_native(cls: Any, name: str, taped: Callable[[Any], Answer | None]) -> property:
    """An attribute that is the tape's while `taped` gives any."""
    member = vars(cls)[name]
    return property(lambda self: member.__get__(self) if (known := taped(self)) is None else known[name])


class cursor(Native):  # type: ignore[misc]
    __module__ = "psycopg2.extensions"
    _dejarun_head: Answer | None = None  # the attributes of a result from the tape
    _dejarun_rows: list[Any] = []  # noqa: RUF012
    _dejarun_query = ""  # of a named cursor, whose name is often made from an address
    _dejarun_closed = False  # on the tape
    _dejarun_page: deque[Any] | None = None
    _dejarun_named: Answer | None = None  # of a named cursor that is not native yet

    def __init__(self, conn: Any, name: Any = None) -> None:
        if name is not None and getattr(getattr(conn, "_dejarun_session", None), "hollow", False):
            self._dejarun_named, name = {"name": name, "withhold": False, "scrollable": None}, None
        Native.__init__(self, conn, name)

    def _dejarun_for_real(self) -> None:
        """libpq quotes a cursor's name as it is made."""
        if (named := self.__dict__.pop("_dejarun_named", None)) is not None:
            name = named.pop("name")
            named |= {each: getattr(self, each) for each in ("row_factory", "arraysize", "itersize")}
            Native.__init__(self, self.connection, name)
            for each, value in named.items():
                setattr(self, each, value)

    def _dejarun_set(self, value: Any, name: str) -> None:
        if self._dejarun_named is None:
            vars(Native)[name].__set__(self, value)
        else:
            self._dejarun_named[name] = value

    def _dejarun_take(self, count: int | None) -> list[Any]:
        head: Any = self._dejarun_head
        if self.closed or self.connection.closed:
            raise native.InterfaceError("cursor already closed")
        if head["description"] is None or head["many"]:
            raise native.ProgrammingError("no results to fetch")
        start = head["rownumber"]
        rows = self._dejarun_rows[start : None if count is None or count < 0 else start + count]
        head["rownumber"] += len(rows)
        return [self._dejarun_build(columns.fetched(row)) for row in rows]

    def _dejarun_build(self, values: tuple[Any, ...]) -> Any:
        if self.row_factory is None:
            return values
        row = self.row_factory(self)
        for index, value in enumerate(values):
            row[index] = value
        return row

    def _dejarun_fetch(self, count: int | None) -> list[Any]:
        """A named cursor's next rows, from the server."""
        if self.closed:
            raise native.InterfaceError("cursor already closed")
        self._dejarun_for_real()
        self._dejarun_head = None
        with _plain_rows(self):
            return list(Native.fetchall(self) if count is None or count < 0 else Native.fetchmany(self, count))

    def _dejarun_read(self, count: int | None) -> list[Any]:
        if self.name is None:
            return self._dejarun_take(count)
        return [self._dejarun_build(row) for row in self._dejarun_fetch(count)]

    def _dejarun_is_native(self) -> bool:
        return self._dejarun_head is None and (self.name is None or here() is None)

    def fetchone(self) -> Any:
        return Native.fetchone(self) if self._dejarun_is_native() else next(iter(self._dejarun_read(1)), None)

    def fetchmany(self, size: int | None = None) -> Any:
        size = self.arraysize if size is None else size
        return Native.fetchmany(self, size) if self._dejarun_is_native() else self._dejarun_read(size)

    def fetchall(self) -> Any:
        return Native.fetchall(self) if self._dejarun_is_native() else self._dejarun_read(None)

    def __next__(self) -> Any:
        if not self._dejarun_page and self._dejarun_is_native():
            return Native.__next__(self)
        if not self._dejarun_page:
            self._dejarun_page = deque(self._dejarun_read(1 if self.name is None else self.itersize))
        if not self._dejarun_page:
            raise StopIteration
        return self._dejarun_page.popleft()

    def scroll(self, value: int, mode: str = "relative") -> None:
        if self.name is not None or (head := self._dejarun_head) is None:
            return Native.scroll(self, value, mode)  # type: ignore[no-any-return]
        if mode not in ("relative", "absolute"):
            raise native.ProgrammingError("scroll mode must be 'relative' or 'absolute'")
        if not 0 <= (to := value + head["rownumber"] * (mode == "relative")) < len(self._dejarun_rows):
            raise native.ProgrammingError("scroll destination out of bounds")
        head["rownumber"] = to

    def cast(self, oid: int, s: Any) -> Any:
        if self.connection.string_types is not None:
            return Native.cast(self, oid, s)
        # A connection from the tape has no table of its own, and the native method would crash on that.
        return ((self.string_types or {}).get(oid) or native.string_types.get(oid, native.UNICODE))(s, self)

    @property
    def closed(self) -> bool:
        return bool(self._dejarun_closed or vars(Native)["closed"].__get__(self) or self.connection.closed)

    def close(self) -> None:
        if not self.closed:
            Native.close(self)


@contextmanager
def _plain_rows(self: Any) -> Any:
    factory, self.row_factory = self.row_factory, None
    try:
        yield
    finally:
        self.row_factory = factory


def _dump_head(self: Any) -> Answer:
    described = self.description
    return {
        "columns": described and [column.name for column in described],
        "rowcount": self.rowcount,
        "status": self.statusmessage,
        "types": [[getattr(column, name) for name in _COLUMN] for column in described or ()],
        "query": self.query,
        "lastrowid": self.lastrowid,
    }


def _dump(self: Any, _: object) -> Answer:
    """The rows are read, and the cursor is wound back for the program."""
    head, rows = _dump_head(self), []
    if self.name is None and head["columns"] is not None and self.rowcount > 0:

        def one(index: int) -> Any:
            Native.scroll(self, index, "absolute")
            return Native.fetchone(self)

        try:
            with _plain_rows(self):
                rows = columns.read_rows(partial(Native.fetchall, self), one, self.rowcount)
        finally:
            Native.scroll(self, 0, "absolute")
    return head | {"rows": rows}


def _load(self: Any, answer: Answer, many: bool = False) -> None:
    names, types = answer.get("columns"), answer.get("types", ())
    description = tuple(
        native.Column(name=name, **dict(zip(_COLUMN, rest, strict=True)))  # type: ignore[call-arg,unused-ignore]
        for name, rest in zip(names or (), types, strict=True)
    )
    self._dejarun_rows = rows = columns.load_rows(answer.get("rows", ()))
    self._dejarun_head = {
        "description": None if names is None else description,
        "rowcount": len(rows) or answer.get("rowcount", -1),
        "statusmessage": answer.get("status"),
        "query": answer.get("query"),
        "lastrowid": answer.get("lastrowid"),
        "rownumber": 0,
        "many": many,
    }


def locate(self: Any) -> tuple[operations.Session, Any]:
    session = getattr(self.connection, "_dejarun_session", EARLIER)
    session.cursor = weakref.ref(self)
    return session, self.connection


def _if_ours(describe: Callable[..., Operation | None], self: Any, /, *args: Any, **kwargs: Any) -> Operation | None:
    return None if is_earlier(locate(self)[0]) else describe(self, *args, **kwargs)


def _on_cursor(self: Any, op: str, query: Any, parameters: Data, **parts: Any) -> Operation | None:
    if self.closed:
        return None
    usual: Any = {"dump": partial(_dump, self), "load": partial(_load, self), "failed": partial(_load, self, {})}
    return statement(op, query, parameters, **usual | parts)


def _execute(self: Any, query: Any, vars: Any = None) -> Operation | None:
    if self.name is not None:
        self._dejarun_query, self._dejarun_page = columns.text(query), None
        return _on_cursor(self, "declare", query, columns.parameter(vars))
    again = lambda connection: Native(connection).execute(query, vars)  # noqa: E731
    return _on_cursor(self, "execute", query, columns.parameter(vars), again=again)


def _executemany(self: Any, query: Any, vars_list: Any) -> Operation | None:
    batch = columns.Batch(vars_list)
    parts: Any = {"dump": lambda _: _dump_head(self), "load": partial(_load, self, many=True)}
    return _on_cursor(self, "executemany", query, batch.described, arguments=((query, batch), {}), **parts)


def _callproc(self: Any, procname: str, parameters: Any = None) -> Operation | None:
    def load(answer: Answer) -> Any:
        _load(self, answer)
        return None if isinstance(parameters, dict) else parameters

    return _on_cursor(self, "callproc", procname, columns.parameter(parameters), load=load)


def _mogrify(self: Any, query: Any, vars: Any = None) -> Operation | None:
    return operations.rendering("mogrify", query, vars)


def _fetch(self: Any, count: int | None) -> Operation | None:
    def load(answer: Answer) -> Any:
        _load(self, answer)
        self._dejarun_head["rownumber"] = len(self._dejarun_rows)
        return self._dejarun_rows

    dump = lambda rows: _dump_head(self) | {"rows": columns.dump_rows(rows), "query": None}  # noqa: E731
    return _on_cursor(self, "fetch", self._dejarun_query or self.name, [count], dump=dump, load=load)


def _scroll(self: Any, value: int, mode: str = "relative") -> Operation | None:
    return None if self.name is None else statement("scroll", self._dejarun_query or self.name, [value, mode])


def _close(self: Any) -> Operation | None:
    if self.name is None or self.closed:
        return None
    return housekeeping("close a cursor", load=lambda _: setattr(self, "_dejarun_closed", True))


def _forgetting(name: str) -> Callable[..., Any]:
    method = getattr(Native, name)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.closed:
            raise native.InterfaceError("cursor already closed")
        self._dejarun_for_real()
        self._dejarun_head = self._dejarun_page = None
        return method(self, *args, **kwargs)

    call.__name__, call.__doc__ = name, method.__doc__
    return call


# COPY. The program's file is read before the crossing and written after it, so both are part of the run.


def _read_all(file: Any) -> Any:
    pieces = []
    while piece := file.read(8192):
        pieces.append(piece)
    return pieces[0][:0].join(pieces) if pieces else b""


def _copying(name: str) -> Callable[..., Any]:
    real = _forgetting(name)
    order = ("sql", "file") if name == "copy_expert" else ("file", "table")

    def copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        session, connection = locate(self)
        given = dict(zip(order, args, strict=False)) | {key: kwargs[key] for key in order if key in kwargs}
        if (lane := here()) is None or len(given) < len(order) or self.closed or is_earlier(session):
            if session.hollow:
                run_sync(session.make_real(connection))
            return real(self, *args, **kwargs)
        file, options = given["file"], {key: value for key, value in kwargs.items() if key not in order}
        sql = columns.text(given["sql"]) if name == "copy_expert" else ""
        is_in = name == "copy_from" or bool(_reads_a_file(sql))
        sent = _read_all(file) if is_in else None
        is_text = isinstance(sent, str) if is_in else isinstance(file, io.TextIOBase)
        held: Any = io.StringIO(sent, newline="") if is_text else io.BytesIO(sent or b"")

        async def live() -> Any:
            real(self, *[held if key == "file" else given[key] for key in order], *args[2:], **options)
            return None if is_in else held.getvalue()

        def load(answer: Answer) -> Any:
            _load(self, answer)
            return answer["data"]

        operation = statement(
            "copy",
            sql or f"COPY {given['table']} {'FROM STDIN' if is_in else 'TO STDOUT'}",
            {"data": sent, "options": columns.parameter([args[2:], options])},
            dump=lambda data: _dump_head(self) | {"data": data},
            load=load,
        )
        data = run_sync(perform(lane, session, connection, operation, live, False))
        for line in io.StringIO(data or "", newline="\n") if is_text else io.BytesIO(data or b""):
            file.write(line)
        return None

    copy.__name__, copy.__doc__ = name, real.__doc__
    return copy


def patch() -> None:
    for name in ("name", "withhold", "scrollable"):
        named = taped_or_native(Native, name, lambda self: self._dejarun_named)
        setattr(cursor, name, named.setter(partial(cursor._dejarun_set, name=name)))
    for name in ("description", "rowcount", "statusmessage", "query", "lastrowid", "rownumber"):
        setattr(cursor, name, taped_or_native(Native, name, lambda self: self._dejarun_head))
    statements: dict[str, Any] = {"execute": _execute, "executemany": _executemany, "callproc": _callproc}
    others: dict[str, Any] = {"mogrify": _mogrify, "_dejarun_fetch": _fetch, "scroll": _scroll, "close": _close}
    for name in statements:
        setattr(cursor, name, _forgetting(name))
    for name, describe in (statements | others).items():
        tape_method(cursor, name, locate, partial(_if_ours, describe))
    for name in ("copy_from", "copy_to", "copy_expert"):
        setattr(cursor, name, _copying(name))
