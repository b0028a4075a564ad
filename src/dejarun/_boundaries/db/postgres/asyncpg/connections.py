"""asyncpg's connections and pool. A hollow connection has a stand-in for its protocol.

Its private names were checked against asyncpg 0.27 and 0.32.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from dejarun._boundaries.db.postgres import connecting, operations
from dejarun._boundaries.db.postgres.operations import CLOSED, IDLE, Answer, Operation, housekeeping, tape_method
from dejarun.ext import Lane, Twin, passthrough, patch_method, patch_twin

Method = Callable[..., Any]
_NOT_SETTINGS = ("host", "port", "user", "pass", "ssl", "application_name")
_sessions: weakref.WeakKeyDictionary[Any, Asyncpg] = weakref.WeakKeyDictionary()


class _Settings:
    def __init__(self, session: Asyncpg) -> None:
        self._session = session

    def clear_type_cache(self) -> None:
        """It has none."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self._session.server["parameters"][name]
        except KeyError:
            raise AttributeError(name) from None


class Hollow:
    """Stands for the protocol."""

    queries_count = 0

    def __init__(self, session: Asyncpg, record_class: type) -> None:
        self._session, self._record_class = session, record_class

    def get_settings(self) -> _Settings:
        return _Settings(self._session)

    def get_server_pid(self) -> int:
        return int(self._session.server["pid"])

    def get_record_class(self) -> type:
        return self._record_class

    def is_in_transaction(self) -> bool:
        return self._session.state["transaction"] not in (IDLE, CLOSED)

    def is_connected(self) -> bool:
        return bool(self._session.state["transaction"] != CLOSED)

    def _is_cancelling(self) -> bool:
        return False

    def abort(self) -> None:
        self._session.state = {"transaction": CLOSED}
        if self._session.real is not None:
            self._session.real.abort()


class Asyncpg(operations.Session):
    def __init__(self) -> None:
        super().__init__()
        self.real: Any = None
        self._abandoned = False

    def transaction(self, connection: Any) -> int:
        if connection.is_closed():
            return CLOSED
        return operations.IN_TRANSACTION if connection._protocol.is_in_transaction() else IDLE

    def describe_server(self, connection: Any) -> Answer:
        if connection.is_closed():
            return self.server
        settings = connection.get_settings()
        told = {name: getattr(settings, name, None) for name in connecting.PARAMETERS}
        parameters = {name: value for name, value in told.items() if value is not None}
        return {"database": connection._params.database, "pid": connection.get_server_pid(), "parameters": parameters}

    def apply_taped_state(self, connection: Any, state: Answer) -> None:
        if not self.hollow and (real := connection._protocol) is not None:
            self.real, connection._protocol = real, Hollow(self, real.get_record_class())
        super().apply_taped_state(connection, state)
        if self.state["transaction"] == CLOSED:
            connection.terminate()

    async def restore(self, connection: Any) -> None:
        if self.real is None and self.reopen is not None:
            other = await self.reopen()
            self.real = other._protocol
            for name in ("_transport", "_addr", "_config", "_params"):
                setattr(connection, name, getattr(other, name))
            other._aborted, other._protocol = True, None
            self.real.set_connection(connection)
        connection._protocol, self.real = self.real, None
        if self._abandoned:
            self._abandoned = False
            await connection._protocol.query("ROLLBACK", None)

    def roll_back_real(self, connection: Any) -> None:
        self._abandoned = True

    async def begin(self, connection: Any) -> None:
        await connection._protocol.query("BEGIN", None)


def locate(connection: Any) -> tuple[Asyncpg, Any]:
    if (session := _sessions.get(connection)) is None:
        session = _sessions[connection] = Asyncpg()
        session.server = session.describe_server(connection)
    return session, connection


def _database(options: dict[str, Any]) -> str:
    with suppress(Exception):
        return str(options.get("database") or unquote(urlsplit(options.get("dsn") or "").path[1:]))
    return ""


def _server_settings(options: dict[str, Any]) -> list[tuple[str, str]]:
    """The query of a DSN holds them too, beside the client's own parameters."""
    given = [*parse_qsl((options.get("dsn") or "").partition("?")[2]), *(options.get("server_settings") or {}).items()]
    return sorted(pair for pair in given if not pair[0].startswith(_NOT_SETTINGS))


def _patch_connect(utils: Any) -> None:
    @patch_method(utils, "_connect", always=True)
    async def _(lane: Lane | None, real: Any, /, **options: Any) -> Any:
        def for_real() -> Any:
            connecting.check_connecting((options.get("dsn"), options.get("password")))
            return real(**options)

        def hollow(server: Answer) -> Any:
            session = Asyncpg()
            session.server, session.hollow = server, True
            config = utils._ClientConfiguration(*map(options.get, utils._ClientConfiguration._fields))
            given = utils._ConnectionParameters(*[None] * len(utils._ConnectionParameters._fields))
            given = given._replace(database=server["database"], user=options.get("user"))
            protocol = Hollow(session, options["record_class"])
            made = options["connection_class"](protocol, None, options["loop"], None, config, given)
            _sessions[made] = session
            return made

        database, settings = partial(_database, options), partial(_server_settings, options)
        return await connecting.connect("asyncpg", database, settings, for_real, hollow, locate, True)


def _close(connection: Any, **_: Any) -> Operation | None:
    return None if connection.is_closed() else housekeeping("close", CLOSED)


# The pool


class _Lender:
    """Stands for the holder of a connection that the tape handed out. The pool does not count it."""

    _timeout = None

    def __init__(self, pool: Any, connection: Any, proxy_class: Any) -> None:
        self._pool, self._con = pool, connection
        self._settings = len(locate(connection)[0].settings)
        self.proxy = proxy_class(self, connection)
        with suppress(AttributeError):  # older versions find the holder through the proxy
            connection._pool_holder = weakref.ref(self)

    def _release_on_close(self) -> None:
        self.proxy._detach()

    def take_back(self) -> None:
        """The connection is kept if it is as it was lent, so that the pool's `init` does not run for every loan."""
        if (connection := self.proxy._detach()) is None:
            return
        connection._on_release()
        session = locate(connection)[0]
        unchanged = connection._top_xact is None and len(session.settings) == self._settings
        if unchanged and connecting.is_spare(session, connection) and not self._pool._closed:
            _spare(self._pool).append(connection)
        else:
            connection._termination_listeners.clear()  # the recorded connection stayed open
            connection.terminate()


def _spare(pool: Any) -> list[Any]:
    """The hollow connections that are not lent. A pool has slots, so its queue holds them."""
    return [] if pool._queue is None else vars(pool._queue).setdefault("_dejarun_spare", [])


def _drop_spare(pool: Any) -> None:
    while spare := _spare(pool):
        spare.pop().terminate()


async def _initialize(lane: Lane | None, real: Twin, pool: Any) -> Any:
    if lane is None or pool._initialized or pool._initializing or pool._closed:
        return await real(pool)
    if not await connecting.pool_housekeeping(lane, "open the pool", lambda: real(pool), True):
        sizes = {name: getattr(pool, name) for name in ("_minsize", "_initsize") if hasattr(pool, name)}
        for name in sizes:
            setattr(pool, name, 0)
        with passthrough():
            await real(pool)
        for name, size in sizes.items():
            setattr(pool, name, size)
    return pool


async def _new_connection(lane: Lane | None, real: Twin, pool: Any) -> Any:
    where = hash(repr((pool._connect_args, pool._connect_kwargs.get("database"))))
    connect = getattr(pool, "_connect", None)  # from asyncpg 0.30
    key = f"asyncpg {connecting.name_of(connect)} {connecting.name_of(pool._init)} {where}"
    return await connecting.open_pool_connection(key, lambda: real(pool))


def _patch_pool(module: Any) -> None:
    async def acquire(lane: Lane | None, real: Twin, pool: Any, timeout: Any) -> Any:
        async def make() -> Any:
            connection = spare.pop() if (spare := _spare(pool)) else await pool._get_new_connection()
            return _Lender(pool, connection, module.PoolConnectionProxy).proxy

        if lane is None:
            return await real(pool, timeout)
        return await connecting.acquire(lane, lambda: real(pool, timeout), make, [], lambda it: locate(it._con), True)

    async def release(lane: Lane | None, real: Twin, pool: Any, connection: Any, **options: Any) -> None:
        async def put() -> None:
            if type(getattr(connection, "_holder", None)) is not _Lender:
                await real(pool, connection, **options)
            else:
                connection._holder.take_back()

        await connecting.release(put, True)

    async def close(lane: Lane | None, real: Twin, pool: Any) -> None:
        if lane is None:
            await real(pool)
        elif not await connecting.pool_housekeeping(lane, "close the pool", lambda: real(pool), True):
            pool.terminate()
        _drop_spare(pool)

    async def terminate(lane: Lane | None, real: Twin, this: Any) -> None:
        with passthrough():
            await real(this)
        if isinstance(this, module.Pool):
            _drop_spare(this)

    bodies: dict[str, Method] = {"_async__init__": _initialize, "_get_new_connection": _new_connection}
    bodies |= {"_acquire": acquire, "release": release, "close": close, "terminate": terminate}
    for name, body in bodies.items():
        patch_twin(module.Pool, name, always=True)(body)
    patch_twin(module.connection.Connection, "terminate", always=True)(terminate)
    for name in ("get_size", "get_idle_size"):
        connecting.tape_reading(module.Pool, name)


def patch(module: ModuleType) -> None:
    _patch_connect(module.connect_utils)
    tape_method(module.Connection, "close", locate, _close)
    operations.reported(module.Connection, "add_listener", "PostgreSQL's notifications")
    operations.reported(module.Connection, "add_log_listener", "a listener for PostgreSQL's log messages")
    _patch_pool(module.pool)
