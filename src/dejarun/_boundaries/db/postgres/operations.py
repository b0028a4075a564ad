"""How a method of any driver becomes a crossing.

The drivers have sync and async twins. What they share is written once, as a coroutine: see `patch_twin`.
"""

import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from dejarun import ext
from dejarun._boundaries.db.postgres import columns
from dejarun.ext import Call, Codec, Crossing, Data, Lane, NotOnTape, Twin, here, passthrough
from dejarun.ext._internal import SET_UP, run_sync

Answer = dict[str, Data]
Live = Callable[[], Coroutine[Any, Any, Any]]

IDLE, ACTIVE, IN_TRANSACTION, FAILED, CLOSED = range(5)  # libpq's transaction statuses
NO_ROWS: Answer = {"columns": None, "rows": [], "rowcount": -1, "status": "SET"}
_ATTACHED = "_dejarun_connection"  # on an exception, while the engine stores or rebuilds it
# asyncpg's and Django's names for savepoints, made from a counter that outlives the run
_GENERATED = re.compile(r'__asyncpg_savepoint_[0-9a-f]+__|"s\d+_x\d+"')
_ends_transaction = re.compile(r"\s*(COMMIT|END|ROLLBACK|ABORT)\b(?!\s+(TO|PREPARED))", re.IGNORECASE).match
_is_setting = re.compile(r"\s*(SET|RESET)\s+(?!LOCAL|TRANSACTION|CONSTRAINTS)[^;]*;?\s*\Z", re.IGNORECASE).match


async def result_of(result: Any) -> Any:
    """The result of a call to a blocking or an async method."""
    return await result if inspect.iscoroutine(result) else result


async def answer(crossing: Crossing, op: str, live: Live, codec: Codec[Any], is_async: bool, last: bool = True) -> Any:
    """As `Twin.answer`, with replayed errors of psycopg2's own classes."""
    try:
        if is_async:
            return await crossing.answer_async(op, live, codec, last=last)
        return crossing.answer(op, lambda: run_sync(live()), codec, last=last)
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
        lane.run.uncaptured(what)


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

    kept_attributes: tuple[str, ...] = ()  # attributes that stay with a pooled connection from one borrower to the next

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
    def describe_server(self, connection: Any) -> Answer:
        """Read `server` from the real connection."""

    @abstractmethod
    async def restore(self, connection: Any) -> None:
        """Put the real connection back under a hollow one. If it has none, make one with `reopen`."""

    @abstractmethod
    def roll_back_real(self, connection: Any) -> None:
        """Roll back the real connection under a hollow one, before anything more is sent on it."""

    def observe(self, connection: Any) -> Answer:
        """Read `state` from the real connection."""
        return {"transaction": self.transaction(connection)}

    def transaction_options(self, connection: Any) -> Answer | None:
        """How the driver begins a transaction, if it does so unasked. Only what is not the default."""
        return None

    def apply_taped_state(self, connection: Any, state: Answer) -> None:
        """Make the connection hollow, in the state that the tape gives."""
        self.hollow, self.state = True, self.state | state

    def before(self, connection: Any) -> None:  # noqa: B027
        """A live call is about to be made for a run."""

    def dump_error(self, error: Any, hidden: dict[str, object]) -> Data:
        """What the engine cannot read of an error. What it must not read is put in `hidden`."""
        return None

    def load_error(self, error: Any, data: Data) -> None:  # noqa: B027
        """Put back on a replayed error what `dump_error` took from it."""

    async def begin(self, connection: Any) -> None:  # noqa: B027
        """Start the transaction that the program believes it is in, unless the driver will."""

    def status(self, connection: Any) -> int:
        return int(self.state["transaction"]) if self.hollow else self.transaction(connection)

    def has_live_statements(self, connection: Any) -> bool:
        """Whether the real connection is in a transaction."""
        return self.unsettled if self.hollow else self.transaction(connection) in (IN_TRANSACTION, FAILED)

    async def make_real(self, connection: Any) -> None:
        """Get a hollow connection ready to be used for real: in a fork, or after a replayed block."""
        status = self.state["transaction"]
        if status == CLOSED:
            return
        with passthrough():
            await self.restore(connection)
            self.hollow, self.unsettled, self.reopen = False, False, None
            settings, self.settings = self.settings, []
            for setting in settings:
                await result_of(setting(connection))
            if settings and self.transaction(connection) != IDLE:
                await self.keep_settings(connection)
            if status != IDLE and self.transaction(connection) == IDLE:
                await self.begin(connection)

    async def keep_settings(self, connection: Any) -> None:  # noqa: B027
        """Commit the transaction that the driver began for `settings`."""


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
    dump: Callable[[Any], Answer] = lambda _: {}
    load: Callable[[Answer], Any] = lambda _: None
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


def rendering(op: str, query: Any, parameters: Any, **parts: Any) -> Operation:
    """Describe quoting, which is no step. libpq does it by the settings of the server."""
    usual: Any = {"dump": lambda text: {"text": text}, "load": lambda answer: answer["text"]}
    return statement(op, query, columns.parameter(parameters), step=False, **usual | parts)


def housekeeping(op: str, after: int | None = None, **parts: Any) -> Operation:
    """Describe a call that is no step, such as closing, and the status in which it leaves a connection."""
    blank = {} if after is None else {"connection": {"transaction": after}}
    return Operation({"op": op}, step=False, blank=blank, needs_server=False, **parts)


def _call(lane: Lane, session: Session, connection: Any, operation: Operation) -> Call:
    request = operation.request
    title = " ".join(request["sql"][:400].split())[:80] if "sql" in request else request["op"]
    if "sql" in request and request["op"] not in ("execute", "executemany", "copy"):
        title = f"{request['op']}: {title}"
    step = operation.step and not ext.in_finalizer()
    optional = (operation.blank is not None and not step) or (bool(operation.setting) and lane.n == SET_UP)
    if step and "sql" in request and (manner := session.transaction_options(connection)) is not None:
        request = request | {"extra": {"setting": manner}}
    ends = request["op"] in ("commit", "rollback") or bool(_ends_transaction(request.get("sql", "")))
    settles = ends and lane.run.goes_live and session.has_live_statements(connection)
    return Call("db", title, {"database": session.server["database"], **request}, step, optional, settles)


async def perform(
    lane: Lane, session: Session, connection: Any, operation: Operation, real: Live, is_async: bool
) -> Any:
    """Make an operation a crossing."""
    hidden: dict[str, object] = {"first": None, "second": None}

    async def live() -> Any:
        try:
            if session.hollow and not operation.needs_server and session.reopen is not None:
                return load(operation.blank or {})
            if session.hollow:
                await session.make_real(connection)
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
            answered["server"] = session.server = session.describe_server(connection)
        return answered

    def load(answered: Answer) -> Any:
        if lane.run.goes_live and not session.hollow:
            session.unsettled = session.transaction(connection) in (IN_TRANSACTION, FAILED)
        session.apply_taped_state(connection, answered.get("connection", {}))
        if session.unsettled and session.state["transaction"] == IDLE:
            session.unsettled = False
            session.roll_back_real(connection)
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
            with passthrough():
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
        if attached is not None and crossing.origin != "live":
            with passthrough():
                session.apply_taped_state(connection, attached[0])
                session.load_error(error, attached[1])
                if operation.failed is not None:
                    operation.failed()
        raise


def described(lane: Lane, describe: Callable[..., Operation | None], *args: Any, **kwargs: Any) -> Operation | None:
    """Call `describe`. Arguments that do not fit are left for the driver to refuse. A fault of ours costs the tape."""
    try:
        return describe(*args, **kwargs)
    except Exception as error:
        try:
            inspect.signature(describe).bind(*args, **kwargs)
        except TypeError:
            return None
        lane.run.abandon_tape(error)
        return None


def tape_method(
    cls: Any, name: str, locate: Callable[[Any], tuple[Session, Any]], describe: Callable[..., Operation | None]
) -> None:
    """Make a method a crossing.

    Args:
        locate: Finds the session and the connection, from the method's `self`.
        describe: Takes the method's arguments. It gives None for a call that does not reach the server by itself.
    """

    @ext.patch_twin(cls, name, always=True)
    async def _(lane: Lane | None, real: Twin, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        session, connection = locate(self)
        operation = None

        def call() -> Any:
            given, options = (operation and operation.arguments) or (args, kwargs)
            return real(self, *given, **options)

        if lane is not None:
            if (operation := described(lane, describe, self, *args, **kwargs)) is not None:
                return await perform(lane, session, connection, operation, call, real.is_async)
        elif not session.hollow:
            if name.startswith("execute") and args and not real.is_async:
                ext.announce_statement(args[0])
        elif (operation := describe(self, *args, **kwargs)) is not None:
            if not operation.needs_server and session.reopen is not None:
                session.apply_taped_state(connection, (operation.blank or {}).get("connection", {}))
                return operation.load(operation.blank or {})
            await session.make_real(connection)
        return await call()


def tape_transactions(cls: Any, locate: Callable[[Any], tuple[Session, Any]]) -> None:
    """Tape the methods of a DB-API connection that end transactions."""

    def ending(op: str, connection: Any) -> Operation:
        """With no transaction, a commit or a rollback does nothing, and is no step."""
        status = locate(connection)[0].status(connection)
        blank = None if status == CLOSED else {"connection": {"transaction": IDLE}}
        return Operation({"op": op}, step=status != IDLE, blank=blank, needs_server=False)

    def two_phase(op: str, connection: Any, xid: Any = None) -> Operation:
        return Operation({"op": op, "xid": xid and str(xid)})

    for op in ("commit", "rollback", "tpc_begin", "tpc_prepare", "tpc_commit", "tpc_rollback"):
        tape_method(cls, op, locate, partial(two_phase if op.startswith("tpc_") else ending, op))


def reported(cls: Any, name: str, what: str) -> None:
    """Report a method as one that is not captured."""

    @ext.patch_twin(cls, name)
    async def _(lane: Lane, real: Twin, /, *args: Any, **kwargs: Any) -> Any:
        uncaptured(what)
        with passthrough():
            result = real.function(*args, **kwargs)
        return await result if real.is_async else result
