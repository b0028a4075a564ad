"""psycopg 3's cursors, transaction blocks, pipelines and COPY.

Statements are cut at the cursor. The rest is cut at `Connection.wait`, to which psycopg hands each piece of work as a
generator. One that we do not know is reported before it starts, so nothing reaches libpq unseen.
The generators' names and locals were checked against psycopg 3.1.18 and 3.3.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from psycopg import _preparing, sql
from psycopg.client_cursor import ClientCursorMixin

from dejarun._boundaries.db.postgres import columns, operations
from dejarun._boundaries.db.postgres.operations import Answer, Operation, housekeeping, perform, statement, tape_method
from dejarun._boundaries.db.postgres.psycopg import connections, results
from dejarun.ext import Lane, Twin, passthrough, patch_method, patch_twin
from dejarun.ext._internal import run_sync

Steps = Generator[Any, Any, Any]
# These only keep psycopg's own books, and send their SQL through `_exec_command`.
_BOOKKEEPING = ("BaseTransaction.", "BaseConnection._set_")


def _locate(cursor: Any) -> tuple[connections.Psycopg, Any]:
    return connections.locate(cursor._conn)


def _on_cursor(cursor: Any, op: str, query: Any, parameters: Any, result: Any, **parts: Any) -> Operation:
    def load(answer: Answer) -> Any:
        results.load_cursor(cursor, answer)
        return result

    if cursor._conn._pipeline:  # its results come with some later answer
        _locate(cursor)[0].queued[cursor] = None
        return statement(op, query, parameters, load=lambda _: result, **parts)
    dump = lambda _: results.dump_cursor(cursor)  # noqa: E731
    return statement(op, query, parameters, dump=dump, load=load, failed=cursor._reset, **parts)


def _execute(cursor: Any, query: Any, params: Any = None, **_: Any) -> Operation:
    again = None if params else partial(connections.command, sql=query)
    return _on_cursor(cursor, "execute", query, columns.parameter(params), cursor, again=again)


def _executemany(cursor: Any, query: Any, params_seq: Any, **options: Any) -> Operation:
    batch = columns.Batch(params_seq)
    return _on_cursor(cursor, "executemany", query, batch.described, None, arguments=((query, batch), options))


def _mogrify(cursor: Any, query: Any, params: Any = None) -> Operation:
    return operations.rendering("mogrify", query, params)


# Server-side cursors. Their names are often made from an address, so each is known by its query.


def _declare(self: Any, query: Any, params: Any, **_: Any) -> Operation:
    def load(answer: Answer) -> None:
        results.load_cursor(self, answer)
        self._described = True
        with suppress(AttributeError):  # from psycopg 3.3
            self._iter_rows = None

    _locate(self)[0].declared[self] = columns.text(query)
    return statement("declare", query, columns.parameter(params), dump=lambda _: results.dump_cursor(self), load=load)


def _query_of(cursor: Any) -> str:
    return _locate(cursor)[0].declared.get(cursor) or cursor._name


def _fetch(self: Any, num: int | None, **_: Any) -> Operation:
    def load(answer: Answer) -> Any:
        count = results.load_page(self, answer).ntuples
        return self._tx.load_rows(0, count, self._make_row)

    return statement(
        "fetch", _query_of(self), [num], dump=lambda _: results.dump_result(self, self.pgresult), load=load
    )


def _scroll(self: Any, value: int, mode: str, **_: Any) -> Operation:
    return statement("scroll", _query_of(self), [value, mode])


# Streams and COPY: one step, with an answer for each row.


def _start(op: str, cursor: Any, query: Any, params: Any) -> Operation:
    operation = _on_cursor(cursor, op, query, columns.parameter(params), None)
    operation.begun = partial(_locate(cursor)[0].crossings.__setitem__, cursor)
    return operation


def _within(cursor: Any, op: str, **parts: Any) -> Operation | None:
    if (crossing := _locate(cursor)[0].crossings.get(cursor)) is None:
        if cursor.pgresult is not None:  # else it is a `Copy` that only writes to a file
            operations.uncaptured("a COPY or a stream that began before the run")
        return None
    return Operation({"op": op}, within=crossing, **parts)


def _next_of_stream(self: Any, **_: Any) -> Operation | None:
    return _within(
        self,
        "rows",
        dump=lambda result: results.dump_result(self, result) if result else {},
        load=lambda answer: results.load_page(self, answer) if "rows" in answer else None,
    )


def _copying(copy: Any, op: str, sent: Any = None) -> Operation | None:
    cursor = copy.cursor

    def dump(value: Any) -> Answer:
        answer = {"value": columns.dump(value), "rowcount": cursor._rowcount}
        return answer | {"end": results.dump_result(cursor, cursor._results[0])} if op == "finish" else answer

    def load(answer: Answer) -> Any:
        cursor._rowcount = answer["rowcount"]
        if op == "finish":
            cursor._results = [results.Result(answer["end"], cursor._encoding)]
        return columns.load(answer["value"])

    if op != "read" and type(copy.writer).__name__.removeprefix("Async") == "FileWriter":
        return None
    return _within(cursor, op, sent=sent, dump=dump, load=load)


def _write(copy: Any, buffer: Any) -> Operation | None:
    return _copying(copy, "write", buffer.encode() if isinstance(buffer, str) else bytes(buffer))


def _pipeline(op: str, self: Any, **_: Any) -> Operation:
    """What a pipeline brings, results and errors, comes with the connection's state."""

    def entered(_: Answer) -> None:
        self.pgconn.enter_pipeline_mode()
        self.level += 1

    if op == "enter":
        return Operation({"op": "pipeline", "level": self.level}, step=self.level > 0, load=entered)
    return Operation({"op": op})


_GENERATORS: dict[str, Callable[..., Operation | None]] = {
    "ServerCursorMixin._declare_gen": _declare,
    "ServerCursorMixin._fetch_gen": _fetch,
    "ServerCursorMixin._scroll_gen": _scroll,
    "ServerCursorMixin._close_gen": lambda **_: housekeeping("close a cursor"),
    "BaseCursor._stream_send_gen": lambda self, query, params, **_: _start("stream", self, query, params),
    "BaseCursor._stream_fetchone_gen": _next_of_stream,
    "BaseCursor._start_copy_gen": lambda self, statement, params, **_: _start("copy", self, statement, params),
    "BasePipeline._enter_gen": partial(_pipeline, "enter"),
    "BasePipeline._exit_gen": partial(_pipeline, "end the pipeline"),
    "BasePipeline._sync_gen": partial(_pipeline, "sync the pipeline"),
    "BasePipeline._fetch_gen": partial(_pipeline, "fetch results"),
}


class _Command(NamedTuple):
    text: bytes


def _patch_commands(base: Any) -> Callable[..., Steps]:
    """Commands are sent, and prepared statements dropped, on the live side alone: by the generator returned here."""
    manager = _preparing.PrepareManager
    name = "maintain_gen" if hasattr(manager, "maintain_gen") else "get_maintenance_commands"
    send, maintain = base._exec_command, getattr(manager, name)
    patch_method(manager, name)(lambda *_: ())

    def asked_for(text: bytes) -> Steps:
        yield _Command(text)

    patch_method(base, "_exec_command")(lambda lane, real, self, command, *args, **kwargs: asked_for(command))

    def sent(connection: Any, text: bytes) -> Steps:
        yield from send(connection, text)
        if text.startswith(b"ROLLBACK"):  # as psycopg is about to, outside the crossing
            connection._prepared.clear()
            if name == "maintain_gen":
                yield from maintain(connection._prepared, connection)
            else:  # psycopg 3.1
                for command in maintain(connection._prepared):
                    yield from connection._exec_command(command)

    return sent


def _patch_wait(cls: Any, send: Callable[..., Steps]) -> None:
    async def cross(lane: Lane, real: Twin, connection: Any, operation: Operation, wait: Callable[[], Any]) -> Any:
        return await perform(lane, *connections.locate(connection), operation, wait, real.is_async)

    async def keep_books(lane: Lane, real: Twin, connection: Any, steps: Steps) -> Any:
        resume: Callable[[], Any] = steps.__next__
        while True:
            try:
                text = resume().text
            except StopIteration as stop:
                return stop.value
            operation = statement("execute", text, None)
            try:
                await cross(lane, real, connection, operation, lambda: real(connection, send(connection, text)))  # noqa: B023
                resume = steps.__next__
            except Exception as error:
                resume = partial(steps.throw, error)

    @patch_twin(cls, "wait", always=True)
    async def _(lane: Lane | None, real: Twin, connection: Any, gen: Any, *args: Any, **kwargs: Any) -> Any:
        if lane is None and type(connection.pgconn) is not connections.Hollow:
            return await real(connection, gen, *args, **kwargs)
        name = getattr(gen, "__qualname__", "")
        is_setter = name.startswith(_BOOKKEEPING[1])
        if lane is None:
            if is_setter:
                return run_sync(gen)
            await connections.locate(connection)[0].make_real(connection)
        elif name.startswith(_BOOKKEEPING) and not (is_setter and connection._pipeline):
            return await keep_books(lane, real, connection, gen)
        elif name not in _GENERATORS:
            operations.uncaptured("PostgreSQL's notifications" if "notifies" in name else f"psycopg's {name}")
        elif operation := operations.described(lane, _GENERATORS[name], **gen.gi_frame.f_locals):
            return await cross(lane, real, connection, operation, lambda: real(connection, gen, *args, **kwargs))
        with passthrough():
            return await real(connection, gen, *args, **kwargs)


def _quote_name(lane: Lane | None, real: Any, self: Any, context: Any = None) -> Any:
    connection = context and context.connection
    if connection and type(connection.pgconn) is connections.Hollow:
        return columns.text(self).encode(connection.pgconn._encoding)
    return real(self, context)


async def _quote_value(lane: Lane | None, real: Twin, self: Any, context: Any = None) -> Any:
    if not (connection := context and context.connection):
        return await real(self, context)
    session = connections.locate(connection)[0]
    if lane is None:
        return await real(self, None if session.hollow else context)
    return await perform(
        lane, session, connection, operations.rendering("quote", self, None), lambda: real(self, context), False
    )


def install(module: ModuleType) -> None:
    connections.patch(module)
    send = _patch_commands(module.BaseConnection)
    for cls in (module.Connection, module.AsyncConnection):
        _patch_wait(cls, send)
    for cls in (module.Cursor, module.AsyncCursor):
        tape_method(cls, "execute", _locate, _execute)
        tape_method(cls, "executemany", _locate, _executemany)
    tape_method(ClientCursorMixin, "mogrify", _locate, _mogrify)
    for cls in (module.Copy, module.AsyncCopy):
        locate = lambda copy: _locate(copy.cursor)  # noqa: E731
        tape_method(cls, "read", locate, lambda copy: _copying(copy, "read"))
        tape_method(cls, "read_row", locate, lambda copy: _copying(copy, "read"))
        tape_method(cls, "write", locate, _write)
        tape_method(cls, "write_row", locate, lambda copy, row: _copying(copy, "row", [columns.parameter(row)]))
        tape_method(cls, "finish", locate, lambda copy, exc: _copying(copy, "finish"))
    base_cursor = module.Cursor.__base__
    # These follow their connection's `PGconn`, which is exchanged when it becomes hollow or real.
    pgconn = property(lambda self: self._conn.pgconn, lambda self, _: None)
    base_cursor._pgconn = module.Transaction.__base__.pgconn = module.Pipeline.__base__.pgconn = pgconn
    patch_method(sql.Identifier, "as_bytes", always=True)(_quote_name)
    patch_twin(sql.Literal, "as_bytes", always=True)(_quote_value)
    with suppress(AttributeError):  # from psycopg 3.3
        changed = base_cursor._loaders_changed
        base_cursor._loaders_changed = staticmethod(
            lambda cursor, *args: type(getattr(cursor(), "_tx", None)) is results.Reader or changed(cursor, *args)
        )
