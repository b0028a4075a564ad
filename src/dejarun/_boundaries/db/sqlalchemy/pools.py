"""SQLAlchemy's pools, where they hold PostgreSQL connections, and its cache of asyncpg's prepared statements.

Its private names were checked against SQLAlchemy 1.4.46 and 2.1.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from sqlalchemy import util
from sqlalchemy.engine import Engine
from sqlalchemy.pool import QueuePool, base

from dejarun._boundaries.db.postgres import connecting
from dejarun._boundaries.db.postgres.operations import Live, Session, result_of
from dejarun._boundaries.db.postgres.psycopg2.preexisting import EARLIER
from dejarun.ext import Lane, Twin, passthrough, patch_method, patch_twin
from dejarun.ext._internal import run_sync

_DRIVERS = ("psycopg", "psycopg2", "asyncpg")


def _is_ours(pool: Any) -> bool:
    return getattr(pool._dialect, "driver", None) in _DRIVERS


def _is_async(pool: Any) -> bool:
    return bool(pool._dialect.is_async and getattr(util.concurrency, "in_greenlet", _in_greenlet)())


def _in_greenlet() -> bool:
    """For a SQLAlchemy that has no such function."""
    return type(sys.modules["greenlet"].getcurrent()).__name__ == "_AsyncIoGreenlet"


def _as_live(is_async: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Live:
    """SQLAlchemy's sync code as a coroutine, so that all that it waits for is within one crossing."""

    async def live() -> Any:
        return await util.greenlet_spawn(function, *args, **kwargs) if is_async else function(*args, **kwargs)

    return live


def _finish(is_async: bool, steps: Any) -> Any:
    return util.await_only(steps) if is_async else run_sync(steps)


def _locate(fairy: Any) -> tuple[Session, Any]:
    connection, driver = fairy.driver_connection, fairy._pool._dialect.driver
    if driver == "asyncpg":
        from dejarun._boundaries.db.postgres.asyncpg import connections

        return connections.locate(connection)
    if driver == "psycopg":
        from dejarun._boundaries.db.postgres.psycopg import connections as psycopg_connections

        return psycopg_connections.locate(connection)
    return getattr(connection, "_dejarun_session", EARLIER), connection


def _kept_attributes(fairy: Any) -> tuple[Any, tuple[str, ...]] | None:
    """The attributes that outlast a loan, for asyncpg: there it is SQLAlchemy's adapter that words `BEGIN`."""
    if fairy._pool._dialect.driver != "asyncpg":
        return None
    return fairy.dbapi_connection, ("isolation_level", "_isolation_setting", "readonly", "deferrable")


class _Lender:
    """Stands for the pool, for a connection that the tape handed out. The pool does not count it."""

    def __init__(self, pool: Any, record: Any) -> None:
        self.pool, self._record = pool, record

    def _do_get(self) -> Any:
        return self._record

    def _do_return_conn(self, record: Any) -> None:
        """It was detached."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)


def _take_back(pool: Any, record: Any, fairy: Any) -> None:
    if fairy is not None:
        if (finalizer := getattr(fairy, "_finalizer", None)) is not None:
            finalizer.detach()
        fairy.dbapi_connection = fairy._connection_record = None
    if record.fairy_ref is None or (connection := record.dbapi_connection) is None:
        return
    record.fairy_ref = None
    unchanged = not record.finalize_callback and getattr(connection, "_transaction", None) is None
    if unchanged and connecting.is_spare(record._dejarun_session, record.driver_connection):
        pool._dejarun_spare.append(record)
    elif hasattr(record.driver_connection, "terminate"):
        record.driver_connection.terminate()
    else:
        run_sync(result_of(record.driver_connection.close()))


def _join_transaction(adapter: Any, connection: Any) -> None:
    """Join a transaction that a `checkout` hook, or the ping of SQLAlchemy 1.4, began. A replay does not run those."""
    if connection.is_in_transaction() and adapter._transaction is None:
        transaction = connection.transaction(isolation=adapter.isolation_level)
        transaction._state = type(transaction._state).STARTED
        adapter._transaction = connection._top_xact = transaction
        with suppress(AttributeError):  # before SQLAlchemy 2.1
            adapter._started = True


def _patch_checkout(base: Any) -> None:
    def lend(pool: Any) -> Any:
        try:
            record = pool._dejarun_spare.pop()
        except IndexError:
            record = base._ConnectionRecord(pool)
        record.starttime = float("inf")  # it is never too old
        fairy = base._ConnectionRecord.checkout(lender := _Lender(pool, record))
        fairy._pool, fairy._counter = lender, 1  # SQLAlchemy 1.4 leaves both to the caller
        record._dejarun_session = _locate(fairy)[0]
        return fairy

    @patch_method(base.Pool, "connect")
    def _(lane: Lane, connect: Any, self: Any) -> Any:
        if not _is_ours(self):
            return connect(self)
        vars(self).setdefault("_dejarun_spare", [])
        is_async = _is_async(self)
        real, make = _as_live(is_async, connect, self), _as_live(is_async, lend, self)
        fairy = _finish(is_async, connecting.acquire(lane, real, make, [], _locate, is_async, _kept_attributes))
        if self._dialect.driver == "asyncpg" and type(fairy._pool) is _Lender:
            _join_transaction(fairy.dbapi_connection, fairy.driver_connection)
        return fairy


def _patch_checkin(base: Any) -> None:
    @patch_method(base, "_finalize_fairy", always=True)
    def _(lane: Lane | None, finalize: Any, connection: Any, record: Any, pool: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(pool) or (lane is None and type(pool) is not _Lender):
            return finalize(connection, record, pool, *args, **kwargs)  # type: ignore[no-any-return]
        fairy = kwargs.get("fairy")
        is_async = fairy is not None and _is_async(pool)
        if type(pool) is _Lender and record is not None:
            if fairy is None and record.fairy_ref is not None and record.fairy_ref() is not None:
                return None  # an earlier loan was collected
            put = _as_live(False, _take_back, pool.pool, record, fairy)
        else:
            put = _as_live(is_async, finalize, connection, record, pool, *args, **kwargs)
        _finish(is_async, connecting.release(put, is_async))


def _patch_new_connections(record: Any) -> None:
    @patch_method(record, "_ConnectionRecord__connect", always=True)
    def _(lane: Lane | None, connect: Any, self: Any) -> None:
        if not _is_ours(pool := self._ConnectionRecord__pool):
            return connect(self)  # type: ignore[no-any-return]
        dialect, is_async = pool._dialect, _is_async(pool)
        hooks = [
            connecting.name_of(hook) for hook in (pool._creator, *pool.dispatch.first_connect, *pool.dispatch.connect)
        ]
        # Only an engine's first connection initializes its dialect, and a replay's first has to.
        key = f"{connecting.name_of(type(dialect))} {hooks} {getattr(pool, '_dejarun_url', None)}"
        _finish(is_async, connecting.open_pool_connection(key, _as_live(is_async, connect, self)))


def _patch_engine(engine: Any) -> None:
    @patch_method(engine, "__init__", always=True)
    def _(lane: Lane | None, initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self.pool._dejarun_url = hash(str(self.url))

    @patch_method(engine, "dispose", always=True)
    def _(lane: Lane | None, dispose: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if lane is None or not _is_ours(self.pool):
            dispose(self, *args, **kwargs)
        else:
            is_async = _is_async(self.pool)
            real = _as_live(is_async, dispose, self, *args, **kwargs)
            if not _finish(is_async, connecting.pool_housekeeping(lane, "close the pool", real, is_async)):
                for record in vars(self.pool).pop("_dejarun_spare", ()):
                    with passthrough():
                        record.close()
                self.pool._dejarun_spare = []
                with passthrough():
                    dispose(self, close=False)  # for the new pool, and the `engine_disposed` event
        self.pool._dejarun_url = hash(str(self.url))


def _patch_statement_cache(adapter: Any) -> None:
    """Make each look in the cache a crossing, since whether a statement is in it depends on the connection."""

    @patch_twin(adapter, "_prepare", always=True)
    async def _(lane: Lane | None, real: Twin, self: Any, operation: str, *args: Any) -> Any:
        from asyncpg import Record
        from asyncpg.prepared_stmt import PreparedStatement

        from dejarun._boundaries.db.postgres.asyncpg import statements

        def load(answer: Any) -> Any:
            state = statements.Prepared(operation, Record, answer)
            return PreparedStatement(connection, operation, state), state._get_attributes()

        connection = getattr(self._connection, "_con", self._connection)
        dump = lambda result: statements.dump_prepared(result[0]._state)  # noqa: E731
        return await statements.prepare(lane, connection, operation, lambda: real(self, operation, *args), dump, load)


def install(module: ModuleType) -> None:
    """Patch when the dialect is imported, so that other databases' pools are left as they are until then."""
    _patch_checkout(base)
    _patch_checkin(base)
    _patch_new_connections(base._ConnectionRecord)
    _patch_engine(Engine)
    _patch_statement_cache(module.asyncpg.AsyncAdapt_asyncpg_connection)
    for name in ("checkedin", "checkedout", "overflow"):
        connecting.tape_reading(QueuePool, name)
