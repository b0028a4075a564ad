"""Stepping out of a run, for as long as a debugger works."""

import posix
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, NoReturn

from dejarun._engine import context
from dejarun._engine.pauses import BESIDE, Pauses
from dejarun._engine.replay.player import Player
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap


def current_run() -> Run | None:
    lane = context.enclosing_lane() or context.process_lane()
    return BESIDE.get() or (None if lane is None or lane.run.finished else lane.run)


@contextmanager
def beside(run: Run) -> Iterator[None]:
    """Nothing within is taped, or answered from the tape. Beside a replay, nothing may touch the world."""
    token = BESIDE.set(run if isinstance(run, Player) else None)
    try:
        with context.passthrough():
            yield
    finally:
        BESIDE.reset(token)


@contextmanager
def paused(run: Run) -> Iterator[None]:
    """As `beside`, and no time passes for the run."""
    pauses = run.state(Pauses)
    with beside(run):
        pauses.begin()
        _hold_event_loops(pauses)
        _tell_launcher(run, "paused")
        try:
            yield
        finally:
            seconds = pauses.end()
            if isinstance(run, Player):
                run.ambient.skip_time(-seconds)
            if not pauses.held:
                _tell_launcher(run, "resumed")


def pause_in(cls: Any, name: str) -> None:
    """Hold the run still during each call of a debugger's method."""
    real = getattr(cls, name)

    @wrap(cls, name)
    def _(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if (run := current_run()) is None else paused(run):
            return real(*args, **kwargs)


def _tell_launcher(run: Run, event: str) -> None:
    """It sets a deadline only after a divergence."""
    if (tell := run.state(Pauses).tell) is not None and isinstance(run, Player) and run.findings.divergence is not None:
        tell(event)


def _hold_event_loops(pauses: Pauses) -> None:
    """Real timers exist in a recording, around live calls and in edited code. asyncio's go by this clock."""
    clock = getattr(sys.modules.get("asyncio.base_events"), "time", None)
    if isinstance(clock, SimpleNamespace) and getattr(clock, "pauses", None) is not pauses:
        offset = clock.monotonic() - pauses.clock()
        clock.monotonic, clock.pauses = lambda: pauses.clock() + offset, pauses


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def leave(player: Player, event: str = "quit", **fields: object) -> NoReturn:
    """End a replay where it stands. Under the launcher none of the program runs again, not even its clean-up."""
    pauses = player.state(Pauses)
    pauses.quit = player.findings.divergence is None
    if pauses.tell is None:
        raise SystemExit(1)
    flush()
    pauses.tell(event, report=player.report(), **fields)
    posix._exit(1)
