"""How a method of any driver becomes a crossing.

The drivers have sync and async twins. What they share is written once, as a coroutine, which `now` runs to its end
for the sync twin.
"""

from __future__ import annotations

import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from dejarun._boundaries.db.postgres import columns
from dejarun._engine import context
from dejarun._engine.context import here
from dejarun._engine.run import Lane
from dejarun._engine.seam import Call, Codec, Crossing, NotOnTape
from dejarun._kinds.kind import SETTING
from dejarun._patching.patch import wrap
from dejarun._seal import audit
from dejarun._tape.records import SET_UP
from dejarun._values import Data

T = TypeVar("T")
Answer = dict[str, Data]
Live = Callable[[], Coroutine[Any, Any, Any]]

IDLE, ACTIVE, IN_TRANSACTION, FAILED, CLOSED = range(5)  # libpq's transaction statuses
WRAP = "mark the function that does this with @dejarun.boundary"
NO_ROWS: Answer = {"columns": None, "rows": [], "rowcount": -1, "status": "SET"}
_ATTACHED = "_dejarun_connection"  # on an exception, while the engine stores or rebuilds it
# asyncpg's and Django's names for savepoints, made from a counter that outlives the run
_GENERATED = re.compile(r'__asyncpg_savepoint_[0-9a-f]+__|"s\d+_x\d+"')
_ends_transaction = re.compile(r"\s*(COMMIT|END|ROLLBACK|ABORT)\b(?!\s+(TO|PREPARED))", re.IGNORECASE).match
_is_setting = re.compile(r"\s*(SET|RESET)\s+(?!LOCAL|TRANSACTION|CONSTRAINTS)[^;]*;?\s*\Z", re.IGNORECASE).match


def now(steps: Coroutine[Any, Any, T] | Generator[Any, Any, T]) -> T:
    """The result of a coroutine or generator that does not suspend."""
    try:
        steps.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    steps.close()
    raise RuntimeError("dejarun did not expect the database driver to wait here: this is a bug")


async def settled(result: Any) -> Any:
    """The result of either twin."""
    return await result if inspect.iscoroutine(result) else result


def replace_method(cls: Any, name: str, body: Callable[..., Coroutine[Any, Any, Any]]) -> None:
    """Replace a method of either twin by `body(real, is_async, self, ...)`."""
    real = getattr(cls, name)

    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await body(real, True, self, *args, **kwargs)

    def called(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return now(body(real, False, self, *args, **kwargs))

    wrap(cls, name)(awaited if inspect.iscoroutinefunction(real) else called)


async def answer(crossing: Crossing, op: str, live: Live, codec: Codec[Any], is_async: bool, last: bool = True) -> Any:
    try:
        if is_async:
            return await crossing.answer_async(op, live, codec, last=last)
        return crossing.answer(op, lambda: now(live()), codec, last=last)
    except Exception as error:
        # psycopg2's errors are native, so a tape rebuilds only a namesake. Its module has the real class.
        cls = type(error)
        real = getattr(sys.modules.get(cls.__module__), cls.__name__, cls) if "psycopg2" in cls.__module__ else cls
        if real is cls:
            raise
        genuine = real(*error.args)
        vars(genuine).update(item for item in vars(error).items() if item[0] == _ATTACHED)
    raise genuine


def uncaptured(what: str) -> None:
    if (lane := here()) is not None:
        lane.run.uncaptured(what, WRAP)


class Session(ABC):
    """What we know of one connection. It holds neither the connection nor a run.

    Attributes:
        server: What the server said of itself. `database` is matched in each call.
        hollow: The latest answer came from the tape, and `state` stands for the driver's own.
        unsettled: A fork left the real connection in a transaction, and went back to the tape.
        given: A checksum of the server's settings that the program gave on connecting.
        reopen: For a connection that was only opened on the tape: connects for real.
        settings: What the tape answered and a real connection would need to hear, such as `SET search_path`.
    """

    habits: tuple[str, ...] = ()  # attributes that stay with a pooled connection from one borrower to the next

    def __init__(self) -> None:
        self.server: Answer = {"database": ""}
        self.hollow = self.unsettled = False
        self.state: Answer = {"transaction": IDLE}
        self.given: int | None = None
        self.reopen: Callable[[], Any] | None = None
        self.settings: list[Callable[[Any], Any]] = []

    @abstractmethod
    def transaction(self, connection: Any) -> int:
        """The status of the real connection."""

    @abstractmethod
    def introduce(self, connection: Any) -> Answer:
        """`server`, from the real connection."""

    @abstractmethod
    async def restore(self, connection: Any) -> None:
        """Put the real connection back under a hollow one. If it has none, make one with `reopen`."""

    @abstractmethod
    def abandon(self, connection: Any) -> None:
        """Roll back the real connection under a hollow one, before anything more is sent on it."""

    def observe(self, connection: Any) -> Answer:
        """`state`, from the real connection."""
        return {"transaction": self.transaction(connection)}

    def manner(self, connection: Any) -> Answer | None:
        """How the driver begins a transaction, if it does so unasked. Only what is not the default."""
        return None

    def assume(self, connection: Any, state: Answer) -> None:
        """Be hollow, and as the tape says."""
        self.hollow, self.state = True, self.state | state

    def before(self, connection: Any) -> None:  # noqa: B027
        """A live call is about to be made for a run."""

    def dump_error(self, error: Any, hidden: dict[str, object]) -> Data:
        """What the engine cannot read of an error. What it must not read is put in `hidden`."""
        return None

    def load_error(self, error: Any, data: Data) -> None:  # noqa: B027
        """The reverse."""

    async def begin(self, connection: Any) -> None:  # noqa: B027
        """Start the transaction that the program believes it is in, unless the driver will."""

    def status(self, connection: Any) -> int:
        return int(self.state["transaction"]) if self.hollow else self.transaction(connection)

    def has_live_statements(self, connection: Any) -> bool:
        """Whether the real connection is in a transaction."""
        return self.unsettled if self.hollow else self.transaction(connection) in (IN_TRANSACTION, FAILED)

    async def wake(self, connection: Any) -> None:
        """A hollow connection is about to be used for real: in a fork, or after a replayed block."""
        status = self.state["transaction"]
        if status == CLOSED:
            return
        with context.passthrough():
            await self.restore(connection)
            self.hollow, self.unsettled, self.reopen = False, False, None
            settings, self.settings = self.settings, []
            for setting in settings:
                await settled(setting(connection))
            if settings and self.transaction(connection) != IDLE:
                await self.keep_settings(connection)
            if status != IDLE and self.transaction(connection) == IDLE:
                await self.begin(connection)

    async def keep_settings(self, connection: Any) -> None:  # noqa: B027
        """Commit the transaction that the driver began for `settings`."""


def _nothing(_: Any) -> Any:
    return {}


def _none(_: Answer) -> None:
    return None


@dataclass(slots=True)
class Operation:
    """One call of a driver's method.

    Attributes:
        request: Matched, along with the database's name.
        dump: From the live result to the answer.
        load: From a taped answer to the result.
        step: False for what is not worth a step.
        blank: The answer, where the tape need not have this call.
        needs_server: False if a connection that was never real has nothing to do but take the `blank`.
        failed: What is left to do when the tape's answer is an error.
        setting: If it changes the session: does so again, given a connection that goes live later.
        arguments: For the real method, in place of the program's.
        begun: Is given the crossing, for the operations that go on `within` it.
        sent: Input, for an operation `within` another.
    """

    request: Answer
    dump: Callable[[Any], Answer] = _nothing
    load: Callable[[Answer], Any] = _none
    step: bool = True
    blank: Answer | None = None
    needs_server: bool = True
    failed: Callable[[], object] | None = None
    setting: Callable[[Any], Any] | None = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    begun: Callable[[Crossing], object] | None = None
    within: Crossing | None = None
    sent: Data = None


def statement(
    op: str, query: Any, parameters: Data, again: Callable[[Any], Any] | None = None, **parts: Any
) -> Operation:
    sql = columns.text(query)
    if sql.startswith(("SAVEPOINT", "RELEASE", "ROLLBACK TO")):
        sql = _GENERATED.sub("<generated>", sql)
    request = {"op": op, "sql": sql, "parameters": parameters}
    return Operation(request, setting=again if again and _is_setting(sql) else None, **parts)


def ending(op: str, status: int, **parts: Any) -> Operation:
    """A commit or a rollback. With no transaction it does nothing, and is no step."""
    blank = None if status == CLOSED else {"connection": {"transaction": IDLE}}
    return Operation({"op": op}, step=status != IDLE, blank=blank, needs_server=False, **parts)


def chore(op: str, after: int | None = None, **parts: Any) -> Operation:
    """Housekeeping, such as closing, and the status in which it leaves a connection."""
    blank = {} if after is None else {"connection": {"transaction": after}}
    return Operation({"op": op}, step=False, blank=blank, needs_server=False, **parts)


def _call(lane: Lane, session: Session, connection: Any, operation: Operation) -> Call:
    request = operation.request
    title = " ".join(request["sql"][:400].split())[:80] if "sql" in request else request["op"]
    if "sql" in request and request["op"] not in ("execute", "executemany", "copy"):
        title = f"{request['op']}: {title}"
    step = operation.step and not context.collecting()
    optional = (operation.blank is not None and not step) or (bool(operation.setting) and lane.n == SET_UP)
    if step and "sql" in request and (manner := session.manner(connection)) is not None:
        request = request | {"extra": {SETTING: manner}}
    ends = request["op"] in ("commit", "rollback") or bool(_ends_transaction(request.get("sql", "")))
    settles = ends and lane.run.goes_live and session.has_live_statements(connection)
    return Call("db", title, {"database": session.server["database"], **request}, step, optional, settles)


async def perform(
    lane: Lane, session: Session, connection: Any, operation: Operation, real: Live, is_async: bool
) -> Any:
    """Make an operation a crossing."""
    was_live = False
    hidden: dict[str, object] = {"first": None, "second": None}

    async def live() -> Any:
        nonlocal was_live
        was_live = True
        try:
            if session.hollow and not operation.needs_server and session.reopen is not None:
                return load(operation.blank or {})
            if session.hollow:
                await session.wake(connection)
            session.before(connection)
            return await real()
        except Exception as error:
            try:
                vars(error)[_ATTACHED] = [state(), session.dump_error(error, hidden)]
            except Exception as ours:
                lane.run.abandon_tape(ours)
            raise

    def state() -> Answer:
        return session.state if session.hollow else session.observe(connection)

    def dump(result: Any) -> Data:
        answered = operation.dump(result) | {"connection": state()}
        if operation.setting and not session.hollow:
            answered["server"] = session.server = session.introduce(connection)
        return answered

    def load(answered: Answer) -> Any:
        if lane.run.goes_live and not session.hollow:
            session.unsettled = session.transaction(connection) in (IN_TRANSACTION, FAILED)
        session.assume(connection, answered.get("connection", {}))
        if session.unsettled and session.state["transaction"] == IDLE:
            session.unsettled = False
            session.abandon(connection)
            lane.run.drift(
                "refused",
                "a transaction",
                "a transaction with live statements ended on the tape, so the server has rolled it back",
            )
        session.server = answered.get("server", session.server)
        if operation.setting and session.reopen is not None:
            session.settings.append(operation.setting)
        return operation.load(answered)

    if (crossing := operation.within) is None:
        try:
            crossing = lane.begin(call := _call(lane, session, connection, operation))
        except NotOnTape:
            if operation.blank is None:
                lane.run.drift("miss", call.name, f"a new setting was not applied: {call.name}")
            with context.passthrough():
                return load(NO_ROWS if operation.blank is None else operation.blank)
        if operation.begun is not None:
            operation.begun(crossing)
    elif operation.sent is not None:
        crossing.send(operation.request["op"], operation.sent)
    op = "result" if operation.within is None else operation.request["op"]
    try:
        return await answer(crossing, op, live, Codec(dump, load, hidden), is_async, operation.within is None)
    except Exception as error:
        attached = vars(error).pop(_ATTACHED, None)
        if attached is not None and not was_live:
            with context.passthrough():
                session.assume(connection, attached[0])
                session.load_error(error, attached[1])
                if operation.failed is not None:
                    operation.failed()
        raise


def described(lane: Lane, describe: Callable[..., Operation | None], *args: Any, **kwargs: Any) -> Operation | None:
    """Arguments that do not fit are left for the driver to refuse. A fault of ours costs the tape."""
    try:
        return describe(*args, **kwargs)
    except Exception as error:
        try:
            inspect.signature(describe).bind(*args, **kwargs)
        except TypeError:
            return None
        lane.run.abandon_tape(error)
        return None


def cut(
    cls: Any, name: str, locate: Callable[[Any], tuple[Session, Any]], describe: Callable[..., Operation | None]
) -> None:
    """Make a method a crossing.

    Args:
        locate: Finds the session and the connection, from the method's `self`.
        describe: Takes the method's arguments. It gives None for a call that does not reach the server by itself.
    """
    real = getattr(cls, name)
    is_async = inspect.iscoroutinefunction(real)

    async def crossed(lane: Lane | None, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, connection = locate(self)

        async def call() -> Any:
            if operation is None or operation.arguments is None:
                result = real(self, *args, **kwargs)
            else:
                result = real(self, *operation.arguments[0], **operation.arguments[1])
            return await result if is_async else result

        if lane is None:
            operation = describe(self, *args, **kwargs)
            if operation is not None and not operation.needs_server and session.reopen is not None:
                session.assume(connection, (operation.blank or {}).get("connection", {}))
                return operation.load(operation.blank or {})
            if operation is not None:
                await session.wake(connection)
        elif (operation := described(lane, describe, self, *args, **kwargs)) is not None:
            return await perform(lane, session, connection, operation, call, is_async)
        return await call()

    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (lane := here()) is None and not locate(self)[0].hollow:
            return await real(self, *args, **kwargs)
        return await crossed(lane, self, args, kwargs)

    def called(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (lane := here()) is None and not locate(self)[0].hollow:
            if name.startswith("execute") and args:
                audit.executing(args[0])
            return real(self, *args, **kwargs)
        return now(crossed(lane, self, args, kwargs))

    wrap(cls, name)(awaited if is_async else called)


def reported(cls: Any, name: str, what: str) -> None:
    """Report a method as one that is not captured."""

    async def body(real: Callable[..., Any], is_async: bool, /, *args: Any, **kwargs: Any) -> Any:
        uncaptured(what)
        with context.passthrough():
            result: Awaitable[Any] = real(*args, **kwargs)
        return await result if is_async else result

    replace_method(cls, name, body)
