"""psycopg_pool. Its workers belong to no run, and a replay starts none."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.db.postgres import connecting
from dejarun._boundaries.db.postgres.operations import replace_method, settled
from dejarun._boundaries.db.postgres.psycopg.connections import locate
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._patching.patch import wrap

Method = Callable[..., Any]


def _for_real(pool: Any) -> None:
    """A pool that was only opened on the tape is about to be used."""
    if (start := vars(pool).pop("_dejarun_start", None)) is not None and not pool._closed:
        pool._closed, pool._opened = True, False
        start(pool)


def _asks(pool: Any) -> None:
    """Its workers are to record the hooks of a new connection for the run that asked last."""
    if (asker := connecting.asker.get()) is not None:
        pool._dejarun_asker = asker


async def _open(real: Method, _: bool, pool: Any) -> None:
    async def live() -> None:
        _asks(pool)
        real(pool)

    if (lane := here()) is None or not pool._closed:
        return real(pool)  # type: ignore[no-any-return]
    pool._check_open()
    if not await connecting.tend(lane, "open the pool", live, False):
        pool._closed, pool._opened, pool._dejarun_start = False, True, real


async def _housekeeping(name: str, real: Method, is_async: bool, pool: Any, *args: Any, **kwargs: Any) -> None:
    async def live() -> None:
        if name == "close" and "_dejarun_start" in vars(pool):
            pool._closed = True
        _asks(pool)
        _for_real(pool)
        await settled(real(pool, *args, **kwargs))

    if (lane := here()) is None:
        await live()
    elif not await connecting.tend(lane, f"{name} the pool", live, is_async) and name == "close":
        pool._closed |= "_dejarun_start" in vars(pool)


async def _connect(real: Method, _: bool, pool: Any, *args: Any, **kwargs: Any) -> Any:
    key = f"psycopg_pool {connecting.name_of(pool._configure)} {connecting.name_of(pool.conninfo)} {_address(pool)}"
    asker: weakref.ref[Any] | None = vars(pool).get("_dejarun_asker")
    return await connecting.grow(key, lambda: settled(real(pool, *args, **kwargs)), asker)


def _address(pool: Any) -> int:
    return hash(pool.conninfo) if isinstance(pool.conninfo, str) else 0


async def _getconn(real: Method, is_async: bool, pool: Any, *args: Any, **kwargs: Any) -> Any:
    async def live() -> Any:
        _asks(pool)
        _for_real(pool)
        return await settled(real(pool, *args, **kwargs))

    async def make() -> Any:
        connection = await settled(pool._connect())
        connection._dejarun_lent = True
        return connection

    if (lane := here()) is None:
        return await live()
    spare = vars(pool).setdefault("_dejarun_spare", [])
    connection = await connecting.acquire(lane, live, make, spare, locate, is_async)
    connection._pool = pool
    return connection


async def _putconn(real: Method, is_async: bool, pool: Any, conn: Any) -> None:
    async def put() -> None:
        if not getattr(conn, "_dejarun_lent", False):
            return await settled(real(pool, conn))  # type: ignore[no-any-return]
        pool._check_pool_putconn(conn)
        conn._pool = None
        keeps_none = any(cls.__name__.endswith("NullConnectionPool") for cls in type(pool).__mro__)
        if connecting.is_spare(*locate(conn)) and not keeps_none:
            pool._dejarun_spare.append(conn)
        else:
            await settled(conn.close())

    await connecting.release(put, is_async)


def install(module: ModuleType) -> None:
    for cls in (module.ConnectionPool, module.AsyncConnectionPool):
        replace_method(cls, "_open", _open)
        replace_method(cls, "_connect", _connect)
        replace_method(cls, "getconn", _getconn)
        replace_method(cls, "putconn", _putconn)
        for name in ("wait", "close", "check", "resize", "drain"):
            if hasattr(cls, name):
                replace_method(cls, name, partial(_housekeeping, name))
        for name in ("get_stats", "pop_stats"):
            connecting.tape_reading(cls, name)
    for cls in (module.NullConnectionPool, module.AsyncNullConnectionPool):
        replace_method(cls, "wait", partial(_housekeeping, "wait"))
    finalize = module.ConnectionPool.__del__

    @wrap(module.ConnectionPool, "__del__")
    def _(self: Any, live: Any = context.passthrough) -> None:
        if "_dejarun_start" not in vars(self):
            with live():
                finalize(self)
