"""What the adapter of almost any driver needs: care for passwords, and a check on hooks that a replay does not run."""

import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

from dejarun._engine import callers, context
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._engine.startup import setting_up
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._seal import audit


def learn_password(lane: Lane, password: str | bytes | None) -> None:
    """Keep a password off the tape, wherever it turns up: in a request, a reply or an error."""
    if password:
        with context.passthrough():
            text = password.decode(errors="backslashreplace") if isinstance(password, bytes) else password
            lane.run.redactor.learn("password", text)


def require_password(password: object, server: str = "") -> None:
    """Stop a fork that is about to log in with a placeholder, which is all that a tape holds of a password.

    Args:
        password: The password, or anything whose `repr` shows it, such as a URL or a dictionary of options.
        server: For the message.
    """
    lane = context.enclosing_lane() or context.process_lane()
    if lane is None or lane.run.finished or not lane.run.goes_live:
        return
    with context.passthrough():
        if not has_placeholder(repr(password)):
            return
    lane.run.refuse(
        f"This call to {server} is live, and the tape holds only a placeholder for the password.\n"
        "Set the variable that holds it."
        if server
        else "A live call needs the database's password, and the tape holds only its placeholder. "
        "Export the variable that holds it, and try again."
    )


def check_hook(lane: Lane, name: str, *functions: Any, is_run: bool | None = None, in_sql: bool = False) -> None:
    """Report an edit to functions that the program hands to a driver, which calls them only on the live side.

    Args:
        name: Says which hook this is, in the same words in every run.
        is_run: Whether they really run here. By default they do in a recording, and under `--live db`.
        in_sql: It is one function that statements call by `name`, so a new one shows in their text.
    """
    if is_run is None:
        is_run = not lane.run.replaying or lane.run.is_live(lane, "db")
    with context.passthrough():
        from dejarun._engine import unrun_code  # it imports `ast`

        if in_sql:
            unrun_code.check(lane.run, f"the SQL function {name}", functions[0], is_run)
        else:
            unrun_code.check_handed_over(lane.run, name, list(functions), is_run)


def is_users_code(code: Any) -> bool:
    """Whether a frame, function or class belongs to the program, and not to a library or an adapter."""
    if isinstance(code, FrameType):
        return callers.owner(code) == callers.USER
    file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None)
    return isinstance(file, str) and callers.owner_of(file) == callers.USER


def announce_statement(sql: object, file: str = "") -> None:
    """Tell the seal that a native driver is about to run a statement outside every run. It may refuse a change.

    Args:
        file: The database's path, if it is a file.
    """
    audit.executing(sql, file)


def announce_connection(server: str) -> None:
    """Tell the seal that native code is about to connect, which no audit event shows."""
    with context.passthrough():
        audit.connecting(server)


def is_defined_in_project(function: Any) -> bool:
    """Whether `check_hook` can find a function's source among the project's files."""
    with context.passthrough():
        from dejarun._engine import unrun_code

        return unrun_code.definition_of(function) is not None


async def record_as_set_up(once: str, work: Callable[[], Awaitable[Any]], run: Run | None) -> Any:
    """Do what a pool does for a new, real connection, and record it as set-up the first time.

    Args:
        run: The one that it is for, if not the run of this thread or task.
    """
    lane = context.enclosing_lane()
    run = run or (None if lane is None else lane.run)
    # The hooks of a real connection are not answered from a tape. A fork records them on its own.
    if run is not None and run.replaying and (run := getattr(run.set_up(), "journal", None)) is None:
        return await context.PassingThrough(work)
    previous = context.enter(lane if run is None else run.root)
    try:
        with setting_up(once):
            return await context.PassingThrough(work, context.PASSTHROUGH.get())
    finally:
        context.enter(previous)
