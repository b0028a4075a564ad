"""psycopg 3's connections, sync and async. Private names were checked against psycopg 3.1.18 and 3.3."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg._encodings import pg2pyenc
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from dejarun._boundaries.db.postgres import connecting, operations
from dejarun._boundaries.db.postgres.operations import CLOSED, Answer, Operation, housekeeping, result_of, tape_method
from dejarun._boundaries.db.postgres.psycopg import results
from dejarun.ext import Data, Lane, Twin, passthrough, patch_twin
from dejarun.ext._internal import note_replacement

_ADDRESS = ("host", "hostaddr", "port", "user", "options")


class Hollow:
    """Stands for a `PGconn`."""

    password = error_message = b""
    pipeline_status = protocol_version = full_protocol_version = 0
    ssl_in_use = used_gssapi = needs_password = used_password = False
    notice_handler = notify_handler = None

    def __init__(self, session: Psycopg) -> None:
        self._session = session

    @property
    def transaction_status(self) -> int:
        return int(self._session.state["transaction"])

    @property
    def status(self) -> int:
        return pq.ConnStatus.BAD if self.transaction_status == CLOSED else pq.ConnStatus.OK

    @property
    def _encoding(self) -> str:
        return pg2pyenc(self.parameter_status(b"client_encoding") or b"UTF8")

    @property
    def info(self) -> list[Any]:
        server = self._session.server
        given = {name: server[name] for name in _ADDRESS if server.get(name)}
        return pq.Conninfo.parse(make_conninfo(dbname=server["database"], **given).encode())

    def parameter_status(self, name: bytes) -> bytes | None:
        value: str | None = self._session.server["parameters"].get(name.decode())
        return None if value is None else value.encode()

    def enter_pipeline_mode(self) -> None:
        self.pipeline_status = 1

    def exit_pipeline_mode(self) -> None:
        self.pipeline_status = 0

    def finish(self) -> None:
        self._session.state = self._session.state | {"transaction": CLOSED}

    def __getattr__(self, name: str) -> Any:
        server = self._session.server
        if name in _ADDRESS or name == "db":
            return server.get("database" if name == "db" else name, "").encode()
        if name in ("server_version", "backend_pid"):
            return server[name.partition("_")[2]]
        if not name.startswith("__"):
            operations.uncaptured(f"psycopg's PGconn.{name}")
        raise AttributeError(f"a replayed connection has no libpq under it, and so no PGconn.{name}")


class Psycopg(operations.Session):
    """Attributes: `queued`, the cursors whose results a pipeline may yet bring, each with what was last seen of it."""

    kept_attributes = ("_autocommit", "_isolation_level", "_read_only", "_deferrable", "_begin_statement")

    def __init__(self) -> None:
        super().__init__()
        self.real: Any = None
        self.queued: dict[Any, object] = {}
        self.crossings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of COPYs and streams
        self.declared: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # server-side cursors
        self._notices: list[Data] | None = None

    def transaction(self, connection: Any) -> int:
        return int(connection.pgconn.transaction_status)

    def describe_server(self, connection: Any) -> Answer:
        pgconn = connection.pgconn
        if pgconn.status != pq.ConnStatus.OK:
            return self.server
        server: Answer = {"database": pgconn.db.decode(errors="replace")}
        for name in _ADDRESS:
            with suppress(errors.NotSupportedError):
                server[name] = getattr(pgconn, name).decode(errors="replace")
        told = {name: pgconn.parameter_status(name.encode()) for name in connecting.PARAMETERS}
        parameters = {name: value.decode(errors="replace") for name, value in told.items() if value is not None}
        return server | {"version": pgconn.server_version, "pid": pgconn.backend_pid, "parameters": parameters}

    def before(self, connection: Any) -> None:
        self._notices = [] if connection._notice_handlers else None

    def noticed(self, diagnostic: Any) -> None:
        if self._notices is not None:
            self._notices.append(results.dump_diagnostic(diagnostic))

    def observe(self, connection: Any) -> Answer:
        state = super().observe(connection)
        notices, self._notices = self._notices, None
        if notices:
            state["notices"] = notices
        if self.queued:
            state["results"] = arrived = []
            for index, (cursor, seen) in enumerate(list(self.queued.items())):
                if not cursor.closed and seen != (seen := (len(cursor._results), cursor._rowcount)):
                    self.queued[cursor] = seen
                    arrived.append([index, results.dump_cursor(cursor)])
            if not (connection._pipeline and connection._pipeline.result_queue):
                state["drained"], self.queued = True, {}
        return state

    def transaction_options(self, connection: Any) -> Answer:
        names = ("autocommit", "isolation_level", "read_only", "deferrable")
        return {name: int(value) for name in names if (value := getattr(connection, name))}

    def apply_taped_state(self, connection: Any, state: Answer) -> None:
        if not self.hollow:
            self.real, connection.pgconn = connection.pgconn, Hollow(self)
        super().apply_taped_state(connection, {"transaction": state["transaction"]} if state else {})
        cursors = list(self.queued)
        for index, answer in state.get("results", ()):
            results.load_cursor(cursors[index], answer)
        if state.get("drained"):
            self.queued = {}
        if self.real is not None and self.state["transaction"] == CLOSED:
            self.real.finish()
        for notice in state.get("notices", ()):
            for handler in connection._notice_handlers:
                with suppress(Exception):
                    handler(errors.Diagnostic(results.load_diagnostic(notice)))

    async def restore(self, connection: Any) -> None:
        hollow = connection.pgconn
        if self.real is None and self.reopen is not None:
            other = await result_of(self.reopen())
            self.real = other.pgconn
            del other.pgconn
            self.real.notice_handler, self.real.notify_handler = hollow.notice_handler, hollow.notify_handler
        connection.pgconn, self.real = self.real, None
        if hollow.pipeline_status and not connection.pgconn.pipeline_status:
            connection.pgconn.enter_pipeline_mode()

    def roll_back_real(self, connection: Any) -> None:
        if not self.real.pipeline_status:
            self.real.exec_(b"ROLLBACK")

    async def begin(self, connection: Any) -> None:
        await result_of(command(connection, connection._get_tx_start_command()))

    def dump_error(self, error: Any, hidden: dict[str, object]) -> Data:
        if not isinstance(error, errors.Error):
            return None
        hidden["first"], hidden["second"] = error._info, error._pgconn if hasattr(error, "_pgconn") else error.pgconn
        return results.dump_diagnostic(error.diag) if error._info else None

    def load_error(self, error: Any, data: Data) -> None:
        if data is not None:
            error._info, error._encoding = results.load_diagnostic(data), "utf-8"


def command(connection: Any, sql: Any) -> Any:
    return connection.wait(connection._exec_command(sql))


def locate(connection: Any) -> tuple[Psycopg, Any]:
    if (session := vars(connection).get("_dejarun_session")) is None:
        session = connection._dejarun_session = Psycopg()
        session.server = session.describe_server(connection)
        if (notify := connection.pgconn.notice_handler) is not None:

            def on_notice(result: Any) -> None:
                session.noticed(errors.Diagnostic(result))
                notify(result)

            connection.pgconn.notice_handler = on_notice
    return session, connection


def _part(conninfo: Any, options: dict[str, Any], name: str) -> str:
    with suppress(Exception), passthrough():
        return str(options.get(name) or conninfo_to_dict(conninfo).get(name, ""))
    return ""


def _hollow(cls: Any, server: Answer, options: dict[str, Any]) -> Any:
    session = Psycopg()
    session.server, session.hollow = server, True
    connection = cls(Hollow(session))
    connection._dejarun_session = session
    connection._autocommit = bool(options.get("autocommit"))
    connection.row_factory = options.get("row_factory") or connection.row_factory
    connection.cursor_factory = options.get("cursor_factory") or connection.cursor_factory
    if options.get("context"):
        connection._adapters = psycopg.adapt.AdaptersMap(options["context"].adapters)
    connection.prepare_threshold = options.get("prepare_threshold", 5)
    return connection


async def _connect(lane: Lane | None, real: Twin, cls: Any, conninfo: Any = "", **options: Any) -> Any:
    def for_real() -> Any:
        connecting.check_connecting((conninfo, options.get("password")))
        return real(cls, conninfo, **options)

    database, settings = partial(_part, conninfo, options, "dbname"), partial(_part, conninfo, options, "options")
    hollow = partial(_hollow, cls, options=options)
    return await connecting.connect("psycopg", database, settings, for_real, hollow, locate, real.is_async)


def _close(connection: Any) -> Operation | None:
    if connection.closed or getattr(getattr(connection, "_pool", None), "close_returns", False):
        return None
    return housekeeping("close", CLOSED, load=lambda _: setattr(connection, "_closed", True))


def patch(module: ModuleType) -> None:
    for cls in (module.Connection, module.AsyncConnection):
        patch_twin(cls, "connect", always=True)(_connect)
        operations.tape_transactions(cls, locate)
        tape_method(cls, "close", locate, _close)
        for name in ("cancel_safe", "_try_cancel"):
            if name in vars(cls):  # from psycopg 3.2
                tape_method(cls, name, locate, lambda connection, **_: housekeeping("cancel"))
    base = module.BaseConnection
    tape_method(base, "cancel", locate, lambda connection: housekeeping("cancel"))
    operations.reported(base, "add_notify_handler", "a handler for PostgreSQL's notifications")
    note_replacement(module.connect, connect := module.Connection.connect)
    vars(module)["connect"] = connect
