"""Connecting, and taking a connection from a pool. Neither is a step.

A pool does all its work on the live side: waiting, pinging, resetting, growing. The tape says only when a connection
came, or what error did. A replay leaves the pool empty and hands out hollow connections, so it never has to wait.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dejarun import ext
from dejarun._boundaries.db.postgres import columns
from dejarun._boundaries.db.postgres.operations import IDLE, Answer, Live, Session, answer, result_of
from dejarun.ext import PLAIN, TYPED, Call, Codec, Lane, NotOnTape, here, passthrough
from dejarun.ext._internal import PASSTHROUGH, PassingThrough, announce_connection, record_as_set_up

_SERVERS = "postgres"  # a table of facts, for a replay that connects where the recording had no need to
_A_SERVER: Answer = {
    "version": 170000,
    "pid": 0,
    "parameters": {"server_version": "17.0", "client_encoding": "UTF8", "standard_conforming_strings": "on"},
}
# Not `application_name` or `session_authorization`, in which one request's user would reach the next one's tape.
PARAMETERS = (
    "server_version", "server_encoding", "client_encoding", "DateStyle", "IntervalStyle", "TimeZone",
    "integer_datetimes", "standard_conforming_strings", "is_superuser", "default_transaction_read_only",
    "in_hot_standby", "crdb_version",
)  # fmt: skip
_REAL: Answer = {"real": True}
# While a pool makes a connection: `_REAL`, or else what the tape knows of it.
_pooled: ContextVar[Answer | None] = ContextVar("dejarun.postgres.pooled", default=None)
# On a pool's live side, and in the tasks that it starts: the run that asked.
asker: ContextVar[weakref.ref[Any] | None] = ContextVar("dejarun.postgres.asker", default=None)
Locate = Callable[[Any], tuple[Session, Any]]
Kept = Callable[[Any], tuple[Any, tuple[str, ...]] | None]


def check_connecting(arguments: object) -> None:
    """Check that libpq may connect, and that its arguments hold no placeholder for a password."""
    announce_connection("PostgreSQL")
    ext.require_password(arguments)


def _dump_connection(locate: Locate, made: Any) -> Answer:
    session, connection = locate(made)
    if not isinstance(session, Session):  # a native connection from before the patch
        return {}
    if session.hollow:
        return {"server": session.server, "connection": session.state, "given": session.given}
    session.before(connection)
    session.server = session.describe_server(connection)
    return {"server": session.server, "connection": session.observe(connection), "given": session.given}


def _load_connection(locate: Locate, made: Any, taped: Answer) -> None:
    session, connection = locate(made)
    session.server = taped.get("server", session.server)
    session.apply_taped_state(connection, taped.get("connection", {"transaction": IDLE}))


def _remembered(lane: Lane, driver: str, database: str) -> Answer:
    server = lane.run.facts(_SERVERS).get(f"{driver} {database}") or _A_SERVER | {"database": database}
    return {"server": server}


async def connect(
    driver: str,
    database: Callable[[], str],
    settings: Callable[[], object],
    real: Callable[[], Any],
    hollow: Callable[[Answer], Any],
    locate: Locate,
    is_async: bool,
) -> Any:
    """Do the work of a driver's `connect`.

    Args:
        database: The name that the program gave. The rest of a DSN is not matched.
        settings: Those that the program asks of the server, such as `search_path`. In edited code, others are drift.
        hollow: Makes a connection, given `server`, with nothing under it.
    """

    def given() -> int:
        with passthrough():
            return zlib.crc32(repr(settings() or None).encode())

    async def live() -> Any:
        try:
            made = await result_of(real())
            locate(made)[0].given = given()
            return made
        except BaseException as error:
            hidden["first"] = vars(error).get("pgconn")  # it holds the password
            raise

    def load(taped: Answer) -> Any:
        with passthrough():
            made = hollow(taped["server"])
            _load_connection(locate, made, taped)
        session = locate(made)[0]
        session.reopen, session.given = real, given()
        if lane is not None and taped.get("given") not in (None, session.given) and lane.run.is_edited():
            name = database() or "the database"
            lane.run.drift("miss", name, f"{name} is opened with other settings, so it might answer otherwise")
        return made

    hidden: dict[str, object] = {"first": None}
    lane, pooled = here(), _pooled.get()
    if lane is None or pooled is _REAL:
        made = await PassingThrough(live)
    elif pooled is not None:
        return load(pooled or _remembered(lane, driver, database()))
    else:
        call = Call("db", "connect", {"op": "connect", "database": database()}, numbered=False, optional=True)
        try:
            crossing = lane.begin(call)
        except NotOnTape:
            return load(_remembered(lane, driver, database()))
        made = await answer(
            crossing, "result", live, Codec(lambda it: _dump_connection(locate, it), load, hidden), is_async
        )
    if not (session := locate(made)[0]).hollow and (lane is not None or not PASSTHROUGH.get()):
        key = f"{driver} {database()}"
        with ext.setting_up(once=f"{_SERVERS} {key}"):
            if (keeper := here()) is not None:
                keeper.run.declare(_SERVERS, key, session.server)
    return made


@contextmanager
def _holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


def name_of(hook: Any) -> str:
    hook = getattr(hook, "func", hook)
    line = getattr(getattr(hook, "__code__", None), "co_firstlineno", 0)
    return f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', type(hook).__qualname__)}:{line}"


async def open_pool_connection(key: str, real: Live, asked_by: weakref.ref[Any] | None = None) -> Any:
    """Let a pool make a connection and run its hooks. The first time for each `key`, that is recorded as set-up."""
    if _pooled.get() is not None:
        return await real()
    asked_by = asked_by or asker.get()
    with _holding(_pooled, _REAL):
        return await record_as_set_up(f"{_SERVERS} {key}", real, asked_by() if asked_by else None)


async def pool_housekeeping(lane: Lane, op: str, real: Live, is_async: bool) -> bool:
    """Tape work of a pool that is no step, and may wait or fail. Says whether it was done for real."""

    async def live() -> None:
        with _holding(asker, weakref.ref(lane.run)):
            await real()

    try:
        crossing = lane.begin(Call("db", op, {"op": op}, numbered=False, optional=True))
    except NotOnTape:
        return False
    await answer(crossing, "result", live, PLAIN, is_async)
    return crossing.origin == "live"


async def acquire(
    lane: Lane,
    real: Live,
    make: Live,
    spare: list[Any],
    locate: Locate,
    is_async: bool,
    kept_attributes: Kept | None = None,
) -> Any:
    """Take a connection from a pool. On the tape's side it is a `spare` one, or else `make` makes it.

    Args:
        kept_attributes: Finds the attributes that outlast a loan, and their object, if they are not the session's.
    """
    hidden: dict[str, object] = {"first": None}

    def holder_and_names(made: Any) -> tuple[Any, tuple[str, ...]]:
        session, connection = locate(made)
        return (kept_attributes and kept_attributes(made)) or (connection, session.kept_attributes)

    def dump(made: Any) -> Answer:
        holder, names = holder_and_names(made)
        return _dump_connection(locate, made) | {
            "habits": {name: columns.dump(getattr(holder, name)) for name in names}
        }

    async def live() -> Any:
        try:
            with _holding(asker, weakref.ref(lane.run)):
                return await real()
        except BaseException as error:
            hidden["first"] = vars(error).get("pgconn")
            raise

    try:
        crossing = lane.begin(Call("db", "take from the pool", {"op": "acquire"}, numbered=False, optional=True))
    except NotOnTape:
        taped = {}
    else:
        codec: Codec[Any] = Codec(dump, dict, hidden)
        taped = await answer(crossing, "result", live, codec, is_async)
        if crossing.origin == "live":
            return taped  # the connection itself
    try:
        made = spare.pop()
    except IndexError:
        with _holding(_pooled, taped), ext.setting_up():
            made = await make()
    with passthrough():
        _load_connection(locate, made, taped)
        holder, names = holder_and_names(made)
        for name in set(names).intersection(taped.get("habits", ())):
            setattr(holder, name, columns.load(taped["habits"][name]))
    return made


async def release(real: Live, is_async: bool) -> None:
    """Give a connection back. `real` is run either way, and does not wait if the connection is hollow."""
    lane = here()
    if lane is None or not is_async or ext.in_finalizer() or not await pool_housekeeping(lane, "release", real, True):
        await PassingThrough(real)


def is_spare(session: Session, connection: Any) -> bool:
    """Whether a connection that the tape handed out may be handed out again."""
    return session.hollow and session.reopen is not None and session.status(connection) == IDLE


def tape_reading(cls: Any, name: str) -> None:
    """Tape a count of a pool's connections, which is another in a replay."""
    ext.patch_method(cls, name)(lambda lane, real, self: lane.value(f"pool.{name}", lambda: real(self), TYPED))
