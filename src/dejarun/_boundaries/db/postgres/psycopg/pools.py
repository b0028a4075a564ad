"""psycopg_pool. Its workers belong to no run, and a replay starts none. Checked against 3.2 and 3.3."""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.db.postgres import connecting
from dejarun._boundaries.db.postgres.operations import result_of
from dejarun._boundaries.db.postgres.psycopg.connections import locate
from dejarun.ext import Lane, Twin, passthrough, patch_method, patch_twin


def _for_real(pool: Any) -> None:
    """Really open a pool that was only opened on the tape."""
    if (start := vars(pool).pop("_dejarun_start", None)) is not None and not pool._closed:
        pool._closed, pool._opened = True, False
        start(pool)


def _note_asker(pool: Any) -> None:
    """Have its workers record the hooks of a new connection for the run that asked last."""
    if (asker := connecting.asker.get()) is not None:
        pool._dejarun_asker = asker


async def _open(lane: Lane | None, real: Twin, pool: Any) -> None:
    async def live() -> None:
        _note_asker(pool)
        await real(pool)

    if lane is None or not pool._closed:
        return await real(pool)  # type: ignore[no-any-return]
    pool._check_open()
    if not await connecting.pool_housekeeping(lane, "open the pool", live, False):
        pool._closed, pool._opened, pool._dejarun_start = False, True, real.function


async def _housekeeping(name: str, lane: Lane | None, real: Twin, pool: Any, *args: Any, **kwargs: Any) -> None:
    async def live() -> None:
        if name == "close" and "_dejarun_start" in vars(pool):
            pool._closed = True
        _note_asker(pool)
        _for_real(pool)
        await real(pool, *args, **kwargs)

    if lane is None:
        await live()
    elif not await connecting.pool_housekeeping(lane, f"{name} the pool", live, real.is_async) and name == "close":
        pool._closed |= "_dejarun_start" in vars(pool)


async def _connect(lane: Lane | None, real: Twin, pool: Any, *args: Any, **kwargs: Any) -> Any:
    address = hash(pool.conninfo) if isinstance(pool.conninfo, str) else 0
    key = f"psycopg_pool {connecting.name_of(pool._configure)} {connecting.name_of(pool.conninfo)} {address}"
    asker: weakref.ref[Any] | None = vars(pool).get("_dejarun_asker")
    return await connecting.open_pool_connection(key, lambda: real(pool, *args, **kwargs), asker)


async def _getconn(lane: Lane | None, real: Twin, pool: Any, *args: Any, **kwargs: Any) -> Any:
    async def live() -> Any:
        _note_asker(pool)
        _for_real(pool)
        return await real(pool, *args, **kwargs)

    async def make() -> Any:
        connection = await result_of(pool._connect())
        connection._dejarun_lent = True
        return connection

    if lane is None:
        return await live()
    spare = vars(pool).setdefault("_dejarun_spare", [])
    connection = await connecting.acquire(lane, live, make, spare, locate, real.is_async)
    connection._pool = pool
    return connection


async def _putconn(lane: Lane | None, real: Twin, pool: Any, conn: Any) -> None:
    async def put() -> None:
        if not getattr(conn, "_dejarun_lent", False):
            return await real(pool, conn)  # type: ignore[no-any-return]
        pool._check_pool_putconn(conn)
        conn._pool = None
        keeps_none = any(cls.__name__.endswith("NullConnectionPool") for cls in type(pool).__mro__)
        if connecting.is_spare(*locate(conn)) and not keeps_none:
            pool._dejarun_spare.append(conn)
        else:
            await result_of(conn.close())

    await connecting.release(put, real.is_async)


def install(module: ModuleType) -> None:
    for cls in (module.ConnectionPool, module.AsyncConnectionPool):
        patch_twin(cls, "_open", always=True)(_open)
        patch_twin(cls, "_connect", always=True)(_connect)
        patch_twin(cls, "getconn", always=True)(_getconn)
        patch_twin(cls, "putconn", always=True)(_putconn)
        for name in ("wait", "close", "check", "resize", "drain"):
            if hasattr(cls, name):
                patch_twin(cls, name, always=True)(partial(_housekeeping, name))
        for name in ("get_stats", "pop_stats"):
            connecting.tape_reading(cls, name)
    for cls in (module.NullConnectionPool, module.AsyncNullConnectionPool):
        patch_twin(cls, "wait", always=True)(partial(_housekeeping, "wait"))

    @patch_method(module.ConnectionPool, "__del__", always=True)
    def _(lane: Lane | None, real: Any, self: Any, passthrough: Any = passthrough) -> None:  # it may run at exit
        if "_dejarun_start" not in vars(self):
            with passthrough():
                real(self)
