"""Connecting, and taking a connection from a pool. Neither is a step.

A pool does all its work on the live side: waiting, pinging, resetting, growing. The tape says only when a connection
came, or what error did. A replay leaves the pool empty and hands out hollow connections, so it never has to wait.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dejarun._boundaries.db.postgres import columns
from dejarun._boundaries.db.postgres.operations import IDLE, Answer, Live, Session, answer, settled
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.run import Lane, Run
from dejarun._engine.seam import TYPED, Call, Codec, NotOnTape
from dejarun._engine.startup import setting_up
from dejarun._patching.patch import wrap
from dejarun._seal import audit

_SERVERS = "postgres"  # a table of facts, for a replay that connects where the recording had no need to
_A_SERVER: Answer = {
    "version": 170000,
    "pid": 0,
    "parameters": {"server_version": "17.0", "client_encoding": "UTF8", "standard_conforming_strings": "on"},
}
# Not `application_name` or `session_authorization`, in which one request's user would reach the next one's tape.
PARAMETERS = (
    "server_version",
    "server_encoding",
    "client_encoding",
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "integer_datetimes",
    "standard_conforming_strings",
    "is_superuser",
    "default_transaction_read_only",
    "in_hot_standby",
    "crdb_version",
)
_REAL: Answer = {"real": True}
# While a pool makes a connection: `_REAL`, or else what the tape knows of it.
_pooled: ContextVar[Answer | None] = ContextVar("dejarun.postgres.pooled", default=None)
# On a pool's live side, and in the tasks that it starts: the run that asked.
asker: ContextVar[weakref.ref[Run] | None] = ContextVar("dejarun.postgres.asker", default=None)
Locate = Callable[[Any], tuple[Session, Any]]
Habits = Callable[[Any], tuple[Any, tuple[str, ...]] | None]


def reach(arguments: object) -> None:
    """A real connection is about to be made. The audit hook cannot see libpq do so."""
    with context.passthrough():
        audit.connecting("PostgreSQL")
    if (lane := context.process_lane()) is not None and lane.run.goes_live and "REDACTED" in repr(arguments):
        lane.run.refuse(
            "A live call needs the database's password, and the tape holds only its placeholder. "
            "Export the variable that holds it, and try again."
        )


def _greeting(locate: Locate, made: Any) -> Answer:
    session, connection = locate(made)
    if not isinstance(session, Session):  # a native connection from before the patch
        return {}
    if session.hollow:
        return {"server": session.server, "connection": session.state, "given": session.given}
    session.before(connection)
    session.server = session.introduce(connection)
    return {"server": session.server, "connection": session.observe(connection), "given": session.given}


def _greet(locate: Locate, made: Any, greeting: Answer) -> None:
    session, connection = locate(made)
    session.server = greeting.get("server", session.server)
    session.assume(connection, greeting.get("connection", {"transaction": IDLE}))


def _remembered(run: Run, driver: str, database: str) -> Answer:
    server = run.facts(_SERVERS).get(f"{driver} {database}") or _A_SERVER | {"database": database}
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
    """A driver's `connect`.

    Args:
        database: The name that the program gave. The rest of a DSN is not matched.
        settings: Those that the program asks of the server, such as `search_path`. In edited code, others are drift.
        hollow: Makes a connection, given `server`, with nothing under it.
    """

    def given() -> int:
        with context.passthrough():
            return zlib.crc32(repr(settings() or None).encode())

    async def live() -> Any:
        try:
            made = await settled(real())
            locate(made)[0].given = given()
            return made
        except BaseException as error:
            hidden["first"] = vars(error).get("pgconn")  # it holds the password
            raise

    def load(greeting: Answer) -> Any:
        with context.passthrough():
            made = hollow(greeting["server"])
            _greet(locate, made, greeting)
        session = locate(made)[0]
        session.reopen, session.given = real, given()
        if lane is not None and greeting.get("given") not in (None, session.given) and lane.run.is_edited():
            lane.run.drift(
                "miss",
                database() or "the database",
                f"{database() or 'the database'} is opened with other settings, so it might answer otherwise",
            )
        return made

    hidden: dict[str, object] = {"first": None}
    lane, pooled = here(), _pooled.get()
    if lane is None or pooled is _REAL:
        made = await Marked(live, True)
    elif pooled is not None:
        return load(pooled or _remembered(lane.run, driver, database()))
    else:
        call = Call("db", "connect", {"op": "connect", "database": database()}, numbered=False, optional=True)
        try:
            crossing = lane.begin(call)
        except NotOnTape:
            return load(_remembered(lane.run, driver, database()))
        made = await answer(crossing, "result", live, Codec(lambda it: _greeting(locate, it), load, hidden), is_async)
    if not (session := locate(made)[0]).hollow and (lane is not None or not context.PASSTHROUGH.get()):
        key = f"{driver} {database()}"
        with setting_up(once=f"{_SERVERS} {key}"):
            if (keeper := here()) is not None:
                keeper.run.declare(_SERVERS, key, session.server)
    return made


class Marked:
    """Runs a coroutine on the live side, or off it. An outer live side sets that mark anew at each resumption."""

    def __init__(self, start: Callable[[], Awaitable[Any]], is_live: bool) -> None:
        self._start, self._is_live = start, is_live

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._start().__await__()
        resume: Callable[[Any], Any] = steps.send
        sent: Any = None
        while True:
            try:
                with context.passthrough(self._is_live):
                    waits_for = resume(sent)
            except StopIteration as stop:
                return stop.value
            try:
                resume, sent = steps.send, (yield waits_for)
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as error:
                resume, sent = steps.throw, error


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


async def grow(key: str, real: Live, asked_by: weakref.ref[Run] | None = None) -> Any:
    """A pool makes a connection and runs its hooks. The first time for each `key`, that is recorded as set-up."""
    if _pooled.get() is not None:
        return await real()
    asked_by = asked_by or asker.get()
    lane = context.enclosing_lane()
    run = (asked_by and asked_by()) or (None if lane is None else lane.run)
    if run is not None and run.replaying:  # the hooks of a real connection are not answered from a tape
        run = getattr(run.set_up(), "journal", None)
        if run is None:
            return await Marked(real, True)
    previous = context.enter(lane if run is None else run.root)
    try:
        with _holding(_pooled, _REAL), setting_up(once=f"{_SERVERS} {key}"):
            return await Marked(real, context.PASSTHROUGH.get())
    finally:
        context.enter(previous)


async def tend(lane: Lane, op: str, real: Live, is_async: bool) -> bool:
    """Housekeeping of a pool, which may wait or fail. Says whether it was done for real."""

    async def live() -> bool:
        with _holding(asker, weakref.ref(lane.run)):
            await real()
        return True

    try:
        crossing = lane.begin(Call("db", op, {"op": op}, numbered=False, optional=True))
    except NotOnTape:
        return False
    return bool(await answer(crossing, "result", live, Codec(lambda _: None, lambda _: False), is_async))


async def acquire(
    lane: Lane, real: Live, make: Live, spare: list[Any], locate: Locate, is_async: bool, habits: Habits | None = None
) -> Any:
    """Take a connection from a pool. On the tape's side it is a `spare` one, or else `make` makes it.

    Args:
        habits: Where earlier borrowers left their mark, if not in the session's `habits`.
    """
    hidden: dict[str, object] = {"first": None}

    def marks(made: Any) -> tuple[Any, tuple[str, ...]]:
        session, connection = locate(made)
        return (habits and habits(made)) or (connection, session.habits)

    def dump(made: Any) -> Answer:
        holder, names = marks(made)
        return _greeting(locate, made) | {"habits": {name: columns.dump(getattr(holder, name)) for name in names}}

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
        greeting = {}
    else:
        codec: Codec[Any] = Codec(dump, dict, hidden)
        if type(greeting := await answer(crossing, "result", live, codec, is_async)) is not dict:
            return greeting
    try:
        made = spare.pop()
    except IndexError:
        with _holding(_pooled, greeting), setting_up():
            made = await make()
    with context.passthrough():
        _greet(locate, made, greeting)
        holder, names = marks(made)
        for name in set(names).intersection(greeting.get("habits", ())):
            setattr(holder, name, columns.load(greeting["habits"][name]))
    return made


async def release(real: Live, is_async: bool) -> None:
    """Give a connection back. `real` is run either way, and does not wait if the connection is hollow."""
    lane = here()
    if lane is None or not is_async or context.collecting() or not await tend(lane, "release", real, True):
        await Marked(real, True)


def is_spare(session: Session, connection: Any) -> bool:
    """Whether a connection that the tape handed out may be handed out again."""
    return session.hollow and session.reopen is not None and session.status(connection) == IDLE


def tape_reading(cls: Any, name: str) -> None:
    """A count of a pool's connections, which is another in a replay."""
    real = getattr(cls, name)

    @wrap(cls, name)
    def _(self: Any) -> Any:
        lane = here()
        return real(self) if lane is None else lane.value(f"pool.{name}", lambda: real(self), TYPED)
