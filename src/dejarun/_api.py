"""The names that `dejarun` exports. What they need is imported when they are first used."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeVar

from dejarun import _settings
from dejarun._engine import context
from dejarun._system import require_posix

if TYPE_CHECKING:
    from collections.abc import Mapping

    from dejarun._analysis import Tape
    from dejarun._analysis.diff import Diff
    from dejarun._session.blocks import RecordBlock, ReplayBlock

F = TypeVar("F")


def boundary(function: F) -> F:
    """Record what a function returns, raises or yields, and never run it in a replay.

    It is for code that reaches the world in a way that dejarun does not capture. Calls are matched by name and
    arguments; a method's `self` counts by its class alone. Outside a run the function is simply called.
    """
    from dejarun._boundaries.functions import marked

    wrapped: F = marked.wrap(function)
    return wrapped


def tool(function: F | None = None, /, *, name: str | None = None) -> Any:
    """Make each call of a function a tool step. It is for a tool that was not found by the name that the model knows.

    Write `@tool`, or `@tool(name="that name")`. Outside a run the function is simply called.
    """
    from dejarun._boundaries.functions.tools import declared

    if function is None:
        return lambda function: declared.wrap(function, name=name)
    return declared.wrap(function, name=name)


def diff(a: Tape | str | os.PathLike[str], b: Tape | str | os.PathLike[str], level: str = "decision") -> Diff:
    """Compare two tapes at the level `exact`, `decision` or `outcome`. `str()` of the result is a report."""
    with context.passthrough():
        from dejarun import _settings
        from dejarun._analysis import Tape
        from dejarun._analysis.diff import compare

        first, second = (each if isinstance(each, Tape) else Tape(os.fspath(each)) for each in (a, b))
        return compare(first, second, level, _settings.load(_settings.find_project()).volatile)


def note(name: str, /, **values: object) -> None:
    """Put a step on the tape for people to read. A replay does not mind notes being added, changed or removed."""
    if (lane := context.here()) is not None:
        from dejarun._boundaries.functions import marked

        marked.note(lane, name, values)


def label(**labels: object) -> None:
    """Label the tape that is being recorded. Values are stored as text."""
    if (lane := context.here()) is not None:
        for key, value in labels.items():
            lane.run.declare("label", key, str(value))


def flag(why: str) -> None:
    """Count this run as failed, so that `--keep failures` keeps its tape. Outside a run it does nothing."""
    if (lane := context.here()) is not None and lane.n >= 0:
        lane.run.declare("flag", str(why), True)


def run_id() -> str | None:
    """The id of the tape that this run is being recorded to, or in a replay was. None outside a run."""
    lane = context.here()
    if lane is None or lane.n < 0:
        return None
    return str(lane.run.fact("run", "id", lambda: lane.run.id))


def install(*, each: str, keep: str = "all", sample: float = 0.0, labels: Mapping[str, object] | None = None) -> None:
    """Record one tape for each request, as `dejarun record --each` does. Call it before the service's other imports.

    It does nothing under `dejarun record`, in a replay, or if `DEJARUN_OFF` is set.

    Raises:
        DejarunError: There is no such target, an argument is wrong, or the store cannot be written.
    """

    if not _settings.is_switched_off():
        require_posix("dejarun.install()")
        from dejarun._service import starting

        starting.install(each, keep, sample, {key: str(value) for key, value in (labels or {}).items()})


def open(path: str | os.PathLike[str]) -> Tape:
    """Read a tape. This runs none of its code.

    Raises:
        TapeError: It is missing, foreign, too new or damaged.
    """
    with context.passthrough():
        from dejarun._analysis import Tape

        return Tape(os.fspath(path))


def record(path: str | os.PathLike[str]) -> RecordBlock:
    """Record a `with` block, and the threads and tasks that it starts. Others go on untouched.

    A tape that is already at `path` is replaced, with a word on standard error. Within another run the block is
    simply part of that run.

    Raises:
        DejarunError: On entry, if `path` cannot be written or holds something that is not a tape.
    """
    require_posix("dejarun.record()")
    with context.passthrough():
        from dejarun._session.blocks import RecordBlock

    return RecordBlock(os.fspath(path))


def replay(
    path: str | os.PathLike[str], *, output: str | os.PathLike[str] | None = None, **changes: Any
) -> ReplayBlock:
    """Run a `with` block against a tape. Its value's `report` says how that went, and `tape` is a fork's own tape.

    The CHANGES are keywords: `set={3: value, "tool:NAME": value}`, `live` and `allow` (a WHAT or several), `from_`,
    `model`, `param={...}`, `env={...}`, `default={"tool:NAME": value}`, `loose` and `reorder`. A fork is written to
    `output`, or else to the store. `break_` opens the debugger before that step, or with "error" at the failure.

    Raises:
        DejarunError: On entry, if the tape cannot be read or a change cannot be made.
        Divergence: Where the block leaves the tape, and again at its end, even if it was swallowed.
    """
    require_posix("dejarun.replay()")
    with context.passthrough():
        from dejarun._session.blocks import ReplayBlock

    changes = {f"{name}_" if name in ("from", "break") else name: value for name, value in changes.items()}
    return ReplayBlock(os.fspath(path), changes, None if output is None else os.fspath(output))
