"""psycopg 3's results on the tape, and stand-ins for what libpq would hold. Row factories run on those as ever."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from psycopg import adapt, errors, pq

from dejarun._boundaries.db.postgres import columns
from dejarun._boundaries.db.postgres.operations import Answer

_FIELDS = list(pq.DiagnosticField)


def dump_diagnostic(diagnostic: Any) -> Answer:
    return {field.name: text for field in _FIELDS if (text := diagnostic._error_message(field)) is not None}


def load_diagnostic(data: Answer) -> dict[int, bytes | None]:
    return {pq.DiagnosticField[name]: text.encode() for name, text in data.items()}


def dump_result(cursor: Any, result: Any) -> Answer:
    fields, rows, encoding = range(result.nfields), [], cursor._encoding
    if count := result.ntuples:
        reader = adapt.Transformer(cursor)
        reader.set_pgresult(result)
        rows = columns.read_rows(lambda: reader.load_rows(0, count, tuple), lambda n: reader.load_row(n, tuple), count)
    return {
        "columns": [(result.fname(n) or b"").decode(encoding) for n in fields] or None,
        "rows": rows,
        "status": (result.command_status or b"").decode(),
        "types": [[result.ftype(n), result.fmod(n), result.fsize(n)] for n in fields],
        "libpq": [int(result.status), result.command_tuples, result.binary_tuples],
    }


def dump_cursor(cursor: Any) -> Answer:
    """The first result is at the top, where a fork may set its rows."""
    first, *more = [dump_result(cursor, result) for result in cursor._results] or [{}]
    answer = first | {"rowcount": cursor._rowcount}
    if more:
        answer["more"] = more
    if cursor._execmany_returning is not None:
        answer["many"] = [cursor._execmany_returning, cursor.statusmessage]
    return answer


def load_cursor(cursor: Any, answer: Answer) -> Any:
    cursor._reset()
    cursor._last_query, cursor._tx = None, Reader()
    if "columns" in answer:
        cursor._results = [Result(each, cursor._encoding) for each in (answer, *answer.get("more", ()))]
        cursor._select_current_result(0)
    if not answer.get("rows"):
        cursor._rowcount = answer["rowcount"]
    if "many" in answer:
        cursor._execmany_returning, status = answer["many"]
        if hasattr(cursor, "_statusmessage"):
            cursor._statusmessage = status and status.encode()
    return cursor


def load_page(cursor: Any, answer: Answer) -> Result:
    """The next rows of a server-side cursor, or of a stream."""
    cursor.pgresult = result = Result(answer, cursor._encoding)
    cursor._tx = Reader()
    cursor._tx.set_pgresult(result)
    cursor._make_row = cursor._make_row_maker()
    return result


class Result:
    """Stands for a `PGresult`."""

    error_message = b""

    def __init__(self, answer: Answer, encoding: str) -> None:
        self._names = [name.encode(encoding) for name in answer["columns"] or ()]
        self._types = answer.get("types", ())
        self.rows = columns.load_rows(answer["rows"])
        self.ntuples, self.nfields = len(self.rows), len(self._names)
        self.command_status = answer.get("status", "").encode()
        self.status, self.command_tuples, self.binary_tuples = answer.get("libpq", (pq.ExecStatus.COMMAND_OK, None, 0))

    def fname(self, column: int) -> bytes:
        return self._names[column]  # type: ignore[no-any-return]

    def ftype(self, column: int) -> int:
        return int(self._types[column][0])

    def fmod(self, column: int) -> int:
        return int(self._types[column][1])

    def fsize(self, column: int) -> int:
        return int(self._types[column][2])

    def fformat(self, column: int) -> int:
        return int(self.binary_tuples)

    def __getattr__(self, name: str) -> Any:
        raise errors.NotSupportedError(f"a replay has rows, and not libpq's result, so it has no PGresult.{name}")


class Reader:
    """Stands for a `Transformer`, whose work was done when the tape was recorded."""

    def __init__(self) -> None:
        self._rows: list[Any] = []

    def set_pgresult(self, result: Result | None, **_: object) -> None:
        self._rows = [] if result is None else result.rows

    def load_rows(self, start: int, end: int, make_row: Callable[[Any], Any]) -> list[Any]:
        return [make_row(columns.fetched(row)) for row in self._rows[start:end]]

    def load_row(self, index: int, make_row: Callable[[Any], Any]) -> Any:
        return make_row(columns.fetched(self._rows[index])) if index < len(self._rows) else None

    def set_dumper_types(self, *_: object) -> None:
        """A COPY is compared by its rows, and not by what they would be sent as."""

    set_loader_types = set_dumper_types
