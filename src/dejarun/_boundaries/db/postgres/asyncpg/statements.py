"""asyncpg's statements, prepared statements, cursors and COPY.

Each is cut above the connection's caches of statements and types, so it is one crossing, warm or cold.
Its private names were checked against asyncpg 0.27 and 0.32.
"""

import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from asyncpg import types

from dejarun._boundaries.db.postgres import columns, operations
from dejarun._boundaries.db.postgres.asyncpg import connections
from dejarun._boundaries.db.postgres.asyncpg.connections import Asyncpg, locate
from dejarun._boundaries.db.postgres.operations import Answer, Operation, housekeeping, perform, statement, tape_method
from dejarun.ext import Call, Lane, Twin, here, patch_twin

Method = Callable[..., Any]
_RECEIVED = "_dejarun_received"  # on the error of a COPY, while the engine stores or rebuilds it
_is_ending = re.compile(r"\s*(COMMIT|ROLLBACK);?\s*", re.IGNORECASE).fullmatch


def _dump_rows(rows: Any, status: Any = None) -> Answer:
    status = status.decode() if isinstance(status, bytes) else status
    last = (status or "").rpartition(" ")[2]
    return {
        "columns": list(rows[0].keys()) if rows else None,
        "rows": None if rows is None else columns.dump_rows(record.values() for record in rows),
        "rowcount": int(last) if last.isdigit() else -1 if rows is None else len(rows),
        "status": status,
    }


def _load_rows(answer: Answer, cls: type) -> Any:
    if answer["rows"] is None:
        return None
    rows = columns.load_rows(answer["rows"])
    return columns.records(answer["columns"] or ["?column?"] * len(rows[0] if rows else ()), rows, cls)


def _status(answer: Answer) -> Any:
    return answer["status"] and answer["status"].encode()


def _simple(connection: Any, query: Any, *args: Any, **_: Any) -> Operation | None:
    if args or connection.is_closed():
        return None
    parts: Any = {"dump": partial(_dump_rows, None), "load": lambda answer: answer["status"]}
    if isinstance(query, str) and (found := _is_ending(query)):
        blank = {"status": found[1].upper(), "connection": {"transaction": operations.IDLE}}
        parts |= {"needs_server": False, "blank": blank}
    return statement("execute", query, [], again=lambda real: real.execute(query), **parts)


def _execute(
    connection: Any, query: Any, args: Any, limit: int, timeout: Any, return_status: bool = False, **options: Any
) -> Operation:
    def load(answer: Answer) -> Any:
        rows = _load_rows(answer, options.get("record_class") or connection._protocol.get_record_class())
        return (rows, _status(answer), True) if return_status else rows

    dump = (lambda result: _dump_rows(*result[:2])) if return_status else _dump_rows
    return _limited(statement("execute", query, columns.parameter(args), dump=dump, load=load), limit, return_status)


def _limited(operation: Operation, limit: int, has_status: bool = True) -> Operation:
    """The same SQL has another answer for `fetch`, `fetchrow` and `execute`."""
    operation.request |= {"limit": limit, "status": has_status}
    return operation


def _many(connection: Any, query: Any, rows: Any, arguments: Method, returns: bool, cls: Any) -> Operation:
    batch = columns.Batch(rows)
    load = partial(_load_rows, cls=cls or connection._protocol.get_record_class())
    operation = statement("executemany", query, batch.described, dump=_dump_rows, load=load)
    operation.arguments = arguments(batch)
    return _limited(operation, 0, returns)


def _executemany(connection: Any, query: Any, args: Any, timeout: Any, **options: Any) -> Operation:
    arguments = lambda batch: ((query, batch, timeout), options)  # noqa: E731
    return _many(connection, query, args, arguments, options.get("return_rows", False), options.get("record_class"))


# Prepared statements


class Prepared:
    """Stands for the state of a statement that was prepared on the tape."""

    refs, closed = 1, False

    def __init__(self, query: str, record_class: type, answer: Answer) -> None:
        self.query, self.record_class, self.name, self._answer = query, record_class, answer["name"], answer

    def _get_parameters(self) -> Any:
        return tuple(types.Type(*each) for each in self._answer["parameters"])

    def _get_attributes(self) -> Any:
        return tuple(types.Attribute(name, types.Type(*rest)) for name, *rest in self._answer["attributes"])

    def attach(self) -> None:
        """Nothing is to be closed."""

    detach = mark_closed = attach


def dump_prepared(state: Any) -> Answer:
    return {
        "name": state.name,
        "parameters": [list(each) for each in state._get_parameters()],
        "attributes": [[each.name, *each.type] for each in state._get_attributes()],
    }


async def prepare(lane: Lane | None, connection: Any, query: str, real: Method, dump: Method, load: Method) -> Any:
    """Prepare a statement. That is no step, unless it fails: then that is all that is seen of the statement."""
    if lane is None:
        return await _outside(lambda _: real(), connection)
    session = locate(connection)[0]
    operation = statement("prepare", query, None, dump=dump, load=load, step=False)
    try:
        return await perform(lane, session, connection, operation, real, True)
    except Exception as error:

        def fail(error: Exception = error) -> None:
            raise error

        request = {"database": session.server["database"], **operation.request, "op": "failed to prepare"}
        return lane.cross(Call("db", " ".join(columns.text(query).split())[:80], request), fail)


async def _get_statement(lane: Lane | None, real: Twin, connection: Any, query: str, *args: Any, **options: Any) -> Any:
    def load(answer: Answer) -> Prepared:
        return Prepared(query, options.get("record_class") or connection._protocol.get_record_class(), answer)

    return await prepare(
        lane, connection, query, lambda: real(connection, query, *args, **options), dump_prepared, load
    )


def _owner(resource: Any) -> tuple[Asyncpg, Any]:
    return locate(resource._connection)


def _prepared_for_real(method: Method) -> Method:
    """Have a method really prepare a statement that was prepared on the tape, on the live side of a fork.

    The result is an async function, though asyncpg's guards are plain ones that return a coroutine.
    """

    async def call(resource: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(state := resource._state) is Prepared and not resource._connection.is_closed():
            resource._state = await resource._connection._get_statement(
                state.query, None, named=True, use_cache=False, record_class=state.record_class
            )
            resource._state.attach()
        return await method(resource, *args, **kwargs)

    return call


def _bind_execute(prepared: Any, args: Any, limit: int, timeout: Any) -> Operation:
    def load(answer: Answer) -> Any:
        prepared._last_status = _status(answer)
        return _load_rows(answer, prepared._state.record_class)

    query = prepared._query
    dump = lambda rows: _dump_rows(rows, prepared._last_status)  # noqa: E731
    again = None if args else lambda real: real.execute(query)
    return _limited(statement("execute", query, columns.parameter(args), dump=dump, load=load, again=again), limit)


def _prepared_many(returns: bool, prepared: Any, args: Any, **options: Any) -> Operation:
    arguments = lambda batch: ((batch,), options)  # noqa: E731
    return _many(prepared._connection, prepared._query, args, arguments, returns, prepared._state.record_class)


def _on_portal(op: str, cursor: Any, *args: Any, **options: Any) -> Operation:
    """A cursor's work. All but the last argument, a time-out, are counts."""

    def dump(result: Any) -> Answer:
        answer = {"moved": result} if op == "scroll" else _dump_rows(result if op == "fetch" else None)
        return answer | {"open": bool(cursor._portal_name), "exhausted": cursor._exhausted}

    def load(answer: Answer) -> Any:
        cursor._portal_name, cursor._exhausted = "portal" if answer["open"] else None, answer["exhausted"]
        return answer["moved"] if op == "scroll" else _load_rows(answer, cursor._state.record_class)

    counts = (args or (options.get("n"),)) if op == "scroll" else args[:-1]
    return statement(op, cursor._query, columns.parameter([cursor._args, counts]), dump=dump, load=load)


# COPY. What is sent is gathered first, and what is received is handed over afterwards, so both are part of the run.


async def _copy(connection: Any, sql: str, sent: Any, real: Method, received: list[bytes]) -> Any:
    def load(answer: Answer) -> Any:
        received[:] = [answer["data"]] if answer["data"] else []
        return answer["status"]

    def dump(status: str) -> Answer:
        received[:] = [b"".join(received)] if any(received) else []
        return _dump_rows(None, status) | {"data": b"".join(received)}

    lane = here()
    assert lane is not None
    return await perform(lane, *locate(connection), statement("copy", sql, sent, dump=dump, load=load), real, True)


async def _gather(source: AsyncIterable[Any], convert: Method) -> tuple[list[Any], Exception | None]:
    """All that a source yields, and the error that it ended with."""
    gathered = []
    try:
        async for each in source:
            gathered.append(convert(each))
    except Exception as error:
        return gathered, error
    return gathered, None


async def _failing(gathered: Iterable[Any], error: Exception) -> AsyncIterator[Any]:
    """The server has to hear that a source failed, since that aborts the transaction."""
    for each in gathered:
        yield each
    raise error


async def _outside(real: Method, connection: Any, *args: Any, **kwargs: Any) -> Any:
    if (session := locate(connection)[0]).hollow:
        await session.make_real(connection)
    return await real(connection, *args, **kwargs)


async def _copy_through(lane: Lane | None, real: Twin, connection: Any, *args: Any) -> Any:
    async def copy_in(sql: str, reader: Any, data: Any, *rest: Any) -> Any:
        pieces, error = ([bytes(data)], None) if reader is None else await _gather(reader, bytes)
        sent = b"".join(pieces)
        source = (None, sent) if error is None else (_failing([sent], error), None)
        return await _copy(connection, sql, sent, lambda: connection._protocol.copy_in(sql, *source, *rest), [])

    async def copy_out(sql: str, writer: Method, timeout: Any) -> Any:
        received: list[bytes] = []

        async def keep(piece: Any) -> None:
            received.append(bytes(piece))

        async def live() -> Any:
            try:
                return await connection._protocol.copy_out(sql, keep, timeout)
            except Exception as error:
                vars(error)[_RECEIVED] = b"".join(received)
                raise

        try:
            status = await _copy(connection, sql, None, live, received)
        except Exception as error:
            if before := vars(error).pop(_RECEIVED, None):
                await writer(before)
            raise
        for piece in received:
            await writer(piece)
        return status

    if lane is None:
        return await _outside(real, connection, *args)
    # asyncpg's own code takes this for the connection, so that it deals with paths, files and callables as ever.
    protocol = SimpleNamespace(copy_in=copy_in, copy_out=copy_out)
    return await real(SimpleNamespace(_loop=connection._loop, _protocol=protocol), *args)


async def _copy_records(
    lane: Lane | None, real: Twin, connection: Any, table_name: str, *, records: Any, **options: Any
) -> Any:
    if lane is None:
        return await _outside(real, connection, table_name, records=records, **options)
    rows, error = await _gather(records, columns.snapshot) if isinstance(records, AsyncIterable) else (records, None)
    batch = columns.Batch(rows)
    source = batch if error is None else _failing(batch, error)
    sent = {"rows": batch.described, **{key: columns.parameter(options[key]) for key in options if key != "timeout"}}
    live = lambda: real(connection, table_name, records=source, **options)  # noqa: E731
    return await _copy(connection, f"COPY {table_name} FROM STDIN", sent, live, [])


def _codec(name: str, connection: Any, *args: Any, **options: Any) -> Operation:
    """The tape has values as the codecs made them, so only a connection that goes live needs these."""
    again = lambda real: getattr(real, name)(*args, **options)  # noqa: E731
    request = {"op": name, "type": args[0] if args else options.get("typename")}
    return Operation(request, step=False, blank={}, setting=again)


def _reset(connection: Any, **_: Any) -> Operation:
    return housekeeping("reset", operations.IDLE, load=lambda _: setattr(connection, "_top_xact", None))


def install(module: ModuleType) -> None:
    connections.patch(module)
    connection, prepared, cursor = module.Connection, module.prepared_stmt.PreparedStatement, module.cursor
    tape_method(connection, "execute", locate, _simple)
    tape_method(connection, "_execute", locate, _execute)
    tape_method(connection, "_executemany", locate, _executemany)
    tape_method(connection, "reset", locate, _reset)
    for name in ("set_type_codec", "reset_type_codec", "set_builtin_type_codec"):
        tape_method(connection, name, locate, partial(_codec, name))
    patch_twin(connection, "_get_statement", always=True)(_get_statement)
    patch_twin(connection, "_copy_in", always=True)(_copy_through)
    patch_twin(connection, "_copy_out", always=True)(_copy_through)
    patch_twin(connection, "copy_records_to_table", always=True)(_copy_records)
    portal = {"_bind_exec": "fetch", "_bind": "declare", "_exec": "fetch", "_close_portal": "close"}
    cuts: list[tuple[Any, str, Method]] = [
        (prepared, "_PreparedStatement__bind_execute", _bind_execute),
        (prepared, "executemany", partial(_prepared_many, False)),
        (prepared, "fetchmany", partial(_prepared_many, True)),
        (cursor.Cursor, "forward", partial(_on_portal, "scroll")),
        *((cursor.BaseCursor, name, partial(_on_portal, op)) for name, op in portal.items()),
    ]
    for cls, name, describe in cuts:
        if (real := getattr(cls, name, None)) is not None:
            setattr(cls, name, _prepared_for_real(real))
            tape_method(cls, name, _owner, describe)
