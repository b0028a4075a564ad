"""psycopg2's connection and pools. A hollow connection is a native one that was never initialized.

Its private names were checked against psycopg2 2.9.5 and 2.9.13.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import psycopg2
from psycopg2 import _psycopg as native

from dejarun._boundaries.db.postgres import columns, connecting, operations
from dejarun._boundaries.db.postgres.operations import CLOSED, IDLE, Answer, Operation, housekeeping, tape_method
from dejarun._boundaries.db.postgres.psycopg2 import cursors, preexisting
from dejarun._boundaries.db.postgres.psycopg2.cursors import cursor, taped_or_native
from dejarun.ext import Data, Lane, Twin, passthrough, patch_twin, with_subclass
from dejarun.ext._internal import note_replacement, run_sync

Native: Any = native.connection
_READY, _BEGUN = 1, 2
_SETTINGS = {"autocommit": False, "isolation_level": None, "readonly": None, "deferrable": None}
_DIAGNOSTIC = [name for name in vars(native.Diagnostics) if not name.startswith("_")]
_INFO = ("host", "port", "user", "options")
_FLAGS = ("ssl_in_use", "needs_password", "used_password")


class Psycopg2(operations.Session):
    """Attributes: `cursor`, the latest to be used, which an error refers to."""

    def __init__(self) -> None:
        super().__init__()
        self.state |= _SETTINGS | {"closed": 0, "status": _READY}
        self.cursor: Callable[[], Any] = lambda: None
        self._notices: list[str] = []

    def transaction(self, connection: Any) -> int:
        return CLOSED if _native(connection, "closed") else int(Native.get_transaction_status(connection))

    def describe_server(self, connection: Any) -> Answer:
        if _native(connection, "closed"):
            return self.server
        info = _native(connection, "info")
        told = {name: info.parameter_status(name) for name in connecting.PARAMETERS}
        return {
            "database": info.dbname,
            **{name: getattr(info, name) for name in _INFO},
            "flags": [name for name in _FLAGS if getattr(info, name)],
            "version": info.server_version,
            "pid": info.backend_pid,
            "encoding": _native(connection, "encoding"),
            "parameters": {name: value for name, value in told.items() if value is not None},
        }

    def before(self, connection: Any) -> None:
        self._notices = list(connection.notices) if type(connection.notices) is list else []

    def observe(self, connection: Any) -> Answer:
        state = super().observe(connection)
        state |= {name: _native(connection, name) for name in ("closed", "status", *_SETTINGS)}
        if type(connection.notices) is list and connection.notices:
            old = set(map(id, self._notices))
            state["notices"] = [notice for notice in connection.notices if id(notice) not in old]
        return state

    def transaction_options(self, connection: Any) -> Answer:
        present = self.state if self.hollow else {name: _native(connection, name) for name in _SETTINGS}
        return {name: present[name] for name in _SETTINGS if present[name]}

    def apply_taped_state(self, connection: Any, state: Answer) -> None:
        if not self.hollow:
            self.state = self.observe(connection)
        implied = {IDLE: {"status": _READY}, CLOSED: {"closed": 1}}.get(state.get("transaction", -1), {})
        super().apply_taped_state(connection, implied | state | {"notices": ()})
        for notice in state.get("notices", ()):
            connection.notices.append(notice)
        if type(connection.notices) is list:
            del connection.notices[:-50]
        if self.state["closed"] and self.reopen is None:
            Native.close(connection)

    async def restore(self, connection: Any) -> None:
        if self.reopen is not None:
            kept = connection.notices, connection.cursor_factory
            self.reopen()
            connection.notices, connection.cursor_factory = kept
            for name, usual in _SETTINGS.items():
                if self.state[name] != usual:
                    vars(Native)[name].__set__(connection, self.state[name])

    def roll_back_real(self, connection: Any) -> None:
        Native.rollback(connection)

    async def keep_settings(self, connection: Any) -> None:
        Native.commit(connection)

    def dump_error(self, error: Any, hidden: dict[str, object]) -> Data:
        if not isinstance(error, native.Error):
            return None
        hidden["first"] = error.cursor
        told = {name: text for name in _DIAGNOSTIC if (text := getattr(error.diag, name)) is not None}
        return {"pgerror": error.pgerror, "pgcode": error.pgcode, "diag": told}

    def load_error(self, error: Any, data: Data) -> None:
        if data is not None:
            error.__setstate__({"pgerror": data["pgerror"], "pgcode": data["pgcode"]})
            error._dejarun_diag = SimpleNamespace(**dict.fromkeys(_DIAGNOSTIC) | data["diag"])
            error._dejarun_cursor = self.cursor()


def _native(connection: Any, name: str) -> Any:
    return vars(Native)[name].__get__(connection)


def locate(self: Any) -> tuple[Psycopg2, Any]:
    return getattr(self, "_dejarun_session", preexisting.EARLIER), self


def _taped(self: Any) -> Answer | None:
    """The attributes of a hollow connection."""
    if not (session := self._dejarun_session).hollow:
        return None
    server, state = session.server, session.state
    given = {"dbname": server["database"], **{name: str(server[name]) for name in _INFO if server.get(name)}}
    info = SimpleNamespace(
        dbname=server["database"],
        **{name: server.get(name) for name in _INFO},
        **{name: name in server.get("flags", ()) for name in _FLAGS},
        error_message=None,
        dsn_parameters=given,
        status=int(bool(state["closed"])),
        transaction_status=state["transaction"],
        parameter_status=server["parameters"].get,
        server_version=server["version"],
        backend_pid=server["pid"],
        protocol_version=3,
    )
    dsn = " ".join(f"{name}={value}" for name, value in given.items())
    encoding = server.get("encoding", "UTF8")
    return {**state, **vars(info), "status": state["status"], "info": info, "dsn": dsn, "encoding": encoding}


class connection(Native):  # type: ignore[misc]
    __module__ = "psycopg2.extensions"
    notices: Any
    notifies: Any

    def __init__(self, dsn: str, *args: Any, **kwargs: Any) -> None:
        self._dejarun_session = session = Psycopg2()
        weak = weakref.ref(self)

        def for_real() -> Any:
            connecting.check_connecting(dsn)
            Native.__init__(made := weak(), dsn, *args, **kwargs)
            if not any((*args, *kwargs.values())):
                session.server = session.describe_server(made)
            return made

        def hollow(server: Answer) -> Any:
            session.hollow, self.notices, self.notifies = True, [], []
            return self

        if any((*args, *kwargs.values())) or native.get_wait_callback() is not None:
            operations.uncaptured("an asynchronous connection of psycopg2")
            for_real()
        else:
            database, settings = partial(_part, dsn, "dbname"), partial(_part, dsn, "options")
            run_sync(connecting.connect("psycopg2", database, settings, for_real, hollow, locate, False))

    def cursor(
        self, name: Any = None, cursor_factory: Any = None, withhold: bool = False, scrollable: Any = None
    ) -> Any:
        factory = with_subclass(cursor_factory or self.cursor_factory or cursor, cursor)
        if not self._dejarun_session.hollow:
            return Native.cursor(self, name, factory, withhold, scrollable)
        if self.closed:
            raise native.InterfaceError("connection already closed")
        made = factory(self, name)
        made.withhold, made.scrollable = withhold, scrollable
        return made

    def __enter__(self) -> Any:
        if self.closed:
            raise native.InterfaceError("connection already closed")
        return Native.__enter__(self)

    def xid(self, format_id: int, gtrid: str, bqual: str) -> Any:
        hollow = self._dejarun_session.hollow  # the native method asks libpq for the server's version
        return native.Xid(format_id, gtrid, bqual) if hollow else Native.xid(self, format_id, gtrid, bqual)

    def get_transaction_status(self) -> Any:
        return self.info.transaction_status if self._dejarun_session.hollow else Native.get_transaction_status(self)

    def get_parameter_status(self, parameter: str) -> Any:
        hollow = self._dejarun_session.hollow
        return self.info.parameter_status(parameter) if hollow else Native.get_parameter_status(self, parameter)

    def get_backend_pid(self) -> Any:
        return self.info.backend_pid if self._dejarun_session.hollow else Native.get_backend_pid(self)

    def get_dsn_parameters(self) -> Any:
        return self.info.dsn_parameters if self._dejarun_session.hollow else Native.get_dsn_parameters(self)

    def _dejarun_set(self, name: str, value: Any) -> None:
        vars(Native)[name].__set__(self, value)


def _part(dsn: str, name: str) -> str:
    with suppress(Exception):
        return str(native.parse_dsn(dsn).get(name, ""))
    return ""


def _setting(op: str, self: Any, *args: Any, **kwargs: Any) -> Operation:
    """The connection's state brings the new values."""
    known = {args[0]: args[1]} if op == "_dejarun_set" else {}
    request = {"op": "set" if known else op, "parameters": columns.parameter([args, kwargs])}
    if op == "set_session":
        given = dict(zip(("isolation_level", "readonly", "deferrable", "autocommit"), args, strict=False)) | kwargs
        known = {name: value for name, value in given.items() if name in _SETTINGS and isinstance(value, bool)}
    again = (lambda real: getattr(real, op)(*args, **kwargs)) if op == "set_client_encoding" else None
    return Operation(request, step=False, blank={"connection": known}, setting=again)


def _patch_connection() -> None:
    for name in ("closed", "status", "encoding", "server_version", "protocol_version", "info", "dsn"):
        setattr(connection, name, taped_or_native(Native, name, _taped))
    for name in _SETTINGS:
        setter = lambda self, value, name=name: self._dejarun_set(name, value)  # noqa: E731
        setattr(connection, name, taped_or_native(Native, name, _taped).setter(setter))
    for op in ("_dejarun_set", "set_session", "set_isolation_level", "set_client_encoding", "reset"):
        tape_method(connection, op, locate, partial(_setting, op))
    operations.tape_transactions(connection, locate)
    tape_method(connection, "close", locate, lambda self: None if self.closed else housekeeping("close", CLOSED))
    tape_method(connection, "cancel", locate, lambda self: housekeeping("cancel"))
    operations.reported(connection, "lobject", "a large object of psycopg2")
    operations.reported(connection, "tpc_recover", "psycopg2's tpc_recover")
    for name in ("poll", "fileno"):
        operations.reported(connection, name, "PostgreSQL's notifications")


def _patch_errors() -> None:
    """These are read from libpq's result, which a replayed error does not have."""
    for cls in (native.DatabaseError, native.InterfaceError):
        for name in ("diag", "cursor"):

            def read(error: Any, name: str = name) -> Any:
                return vars(error).get(f"_dejarun_{name}") or vars(native.Error)[name].__get__(error)

            setattr(cls, name, property(read))


async def _quote_value(lane: Lane, real: Twin, self: Any, context: Any) -> Any:
    """Tape `Literal.as_string`, since libpq quotes values by the settings of the server."""
    if not isinstance(owner := getattr(context, "connection", context), connection):
        return await real(self, context)

    def load(answer: Answer) -> Any:
        return answer["text"] if "text" in answer else real.function(self, context)

    operation = operations.rendering("quote", self, None, load=load, blank={})
    return await operations.perform(lane, *locate(owner), operation, lambda: real(self, context), False)


def install(module: ModuleType) -> None:
    if module.__name__ == "psycopg2.pool":
        return _patch_pools(module)
    if module.__name__ == "psycopg2.sql":
        patch_twin(module.Literal, "as_string")(_quote_value)
        return None
    cursors.patch()
    _patch_connection()
    _patch_errors()
    if not getattr(module.__spec__, "_initializing", False):
        preexisting.guard(Native, lambda factory: with_subclass(factory or cursor, cursor))
    connect, quote = module._connect, module.extensions.quote_ident

    def _connect(dsn: str, connection_factory: Any = None, **options: Any) -> Any:
        if isinstance(connection_factory, type) and issubclass(connection_factory, native.ReplicationConnection):
            operations.uncaptured("a replication connection of psycopg2")
            return connect(dsn, connection_factory=connection_factory, **options)
        return connect(dsn, connection_factory=with_subclass(connection_factory or connection, connection), **options)

    def quote_ident(ident: Any, scope: Any) -> Any:
        session = getattr(getattr(scope, "connection", scope), "_dejarun_session", None)
        return columns.quoted_name(columns.text(ident)) if session and session.hollow else quote(ident, scope)

    vars(module)["_connect"] = _connect
    vars(module.extensions).update(connection=connection, cursor=cursor, quote_ident=quote_ident)
    note_replacement(quote, quote_ident)


# Pools


async def _connect(lane: Lane | None, real: Twin, pool: Any, *args: Any) -> Any:
    factory = connecting.name_of(pool._kwargs.get("connection_factory"))
    return await connecting.open_pool_connection(f"psycopg2 {factory}", lambda: real(pool, *args))


async def _getconn(lane: Lane | None, real: Twin, pool: Any, key: Any = None) -> Any:
    async def make() -> Any:
        return psycopg2.connect(*pool._args, **pool._kwargs)

    if lane is None:
        return await real(pool, key)
    lent, spare = vars(pool).setdefault("_dejarun_lent", {}), vars(pool).setdefault("_dejarun_spare", [])
    held = [each for each, its_key in list(lent.items()) if key is not None and its_key == key]
    made = await connecting.acquire(lane, lambda: real(pool, key), make, held or spare, locate, False)
    if id(made) not in pool._rused:
        lent[made] = key
    return made


async def _putconn(lane: Lane | None, real: Twin, pool: Any, conn: Any = None, *args: Any, **kwargs: Any) -> None:
    with passthrough():
        if conn not in vars(pool).get("_dejarun_lent", ()):
            return await real(pool, conn, *args, **kwargs)  # type: ignore[no-any-return]
        del pool._dejarun_lent[conn]
        if connecting.is_spare(*locate(conn)) and not (any(args[1:]) or kwargs.get("close")):
            pool._dejarun_spare.append(conn)
        else:
            conn.close()


async def _closeall(lane: Lane | None, real: Twin, pool: Any) -> None:
    with passthrough():
        await real(pool)
        for each in (*vars(pool).get("_dejarun_lent", ()), *vars(pool).get("_dejarun_spare", ())):
            each.close()


def _patch_pools(module: ModuleType) -> None:
    base = module.AbstractConnectionPool

    @patch_twin(base, "__init__")
    async def _(lane: Lane, real: Twin, self: Any, minconn: Any, maxconn: Any, *args: Any, **kwargs: Any) -> None:
        live = partial(real, self, minconn, maxconn, *args, **kwargs)
        if not await connecting.pool_housekeeping(lane, "open the pool", live, False):
            await real(self, 0, maxconn, *args, **kwargs)
            self.minconn = int(minconn)

    patch_twin(base, "_connect", always=True)(_connect)
    for cls in (module.SimpleConnectionPool, module.ThreadedConnectionPool):
        patch_twin(cls, "getconn", always=True)(_getconn)
        patch_twin(cls, "putconn", always=True)(_putconn)
        patch_twin(cls, "closeall", always=True)(_closeall)
