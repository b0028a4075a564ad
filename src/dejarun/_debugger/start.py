"""Chooses the debugger, as `breakpoint()` would, and opens it in a given frame."""

import inspect
import os
import sys
from importlib import import_module
from types import FrameType
from typing import Any

from dejarun._debugger import editors, stack, suspend_run
from dejarun._debugger.stops import Opener, Stops
from dejarun._engine import callers, context
from dejarun._engine.replay.player import Player
from dejarun._engine.run import Run


def chosen() -> str:
    """One of "none", "editor", "pdb" and "hook"."""
    with context.passthrough():
        name = os.environ.get("PYTHONBREAKPOINT", "")
        if name == "0":
            return "none"
        if editors.attached() is not None and name in ("", "debugpy.breakpoint"):
            return "editor"
        if name not in ("", "pdb.set_trace") or not inspect.isbuiltin(inspect.unwrap(sys.breakpointhook)):
            return "hook"
        import pdb

        return "pdb" if hasattr(pdb.set_trace, stack.MARK) else "hook"


def stops_of(player: Player) -> Stops:
    """Where a replay is to stop. They are made on first use."""
    return player.state(_new_stops)


def _new_stops(player: Any) -> Stops:
    return Stops(player, Opener(chosen, stop_in, enter_body, post_mortem))


def _is_passing_by(run: Run) -> bool:
    return isinstance(run, Player) and stops_of(run).is_returning


def at_breakpoint(run: Run, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if chosen() == "pdb":
        at_set_trace(run, frame, kwargs.get("header"))
    elif not _is_passing_by(run):
        stop_in(run, frame, *args, **kwargs)


def at_set_trace(run: Run, frame: FrameType, header: str | None) -> None:
    """Stop where this version of pdb would."""
    if not _is_passing_by(run):
        with suspend_run.paused(run):
            debugger = _new_pdb(run)
            if header is not None:
                debugger.message(header)
        stack.untraced(lambda: debugger.follow(frame))


def _new_pdb(run: Run) -> Any:
    from dejarun._debugger.prompt import Debugger

    return Debugger(run, stops_of(run) if isinstance(run, Player) else None)


def stop_in(run: Run, frame: FrameType, /, *args: Any, **kwargs: Any) -> None:
    """Stop now, in `frame`. It may be anywhere up the stack, or suspended."""

    def stop() -> None:
        # The engine keeps a callback in the tracing slot of a library's frame, which `continue` would clear.
        slots = [(each, each.f_trace) for each in callers.outward(sys._getframe()) if not stack.is_users(each)]
        slots = [(each, slot) for each, slot in slots if type(slot).__module__.startswith("dejarun")]
        with suspend_run.paused(run):
            if (which := chosen()) == "pdb":
                _new_pdb(run).stop_now(frame)
            elif which == "editor":
                editors.suspend(frame)
            elif which == "hook":
                _call_hook(frame, args, kwargs)
        for each, slot in slots:
            each.f_trace = slot

    stack.untraced(stop)


def enter_body(run: Run, frame: FrameType) -> None:
    """Stop in a function that is just starting: with pdb, at its first line."""
    if chosen() != "pdb":
        return stop_in(run, frame)
    with suspend_run.paused(run):
        debugger = _new_pdb(run)
        debugger.follow(frame)
        debugger.set_next(frame)


def _call_hook(frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    before = sys.gettrace()
    stack.call_from(frame, inspect.unwrap(sys.breakpointhook), *args, **kwargs)
    tracer: Any = sys.gettrace()
    # A debugger that is built on bdb has only asked for the next line, which would come after the step's answer.
    if tracer is not before and hasattr(getattr(tracer, "__self__", None), "set_step"):
        tracer.__self__.set_step()
        tracer(frame, "line", None)


def post_mortem(run: Run, error: BaseException) -> None:
    if (frame := stack.innermost_users(error.__traceback__)) is None:
        return
    with suspend_run.paused(run):
        if (which := chosen()) == "pdb":
            stack.untraced(lambda: _new_pdb(run).post_mortem(error))
        elif which == "hook" and (examine := _post_mortem_of_hook()) is not None:
            stack.untraced(lambda: examine(error.__traceback__))
        else:
            stop_in(run, frame)


def _post_mortem_of_hook() -> Any:
    try:
        module = import_module((os.environ.get("PYTHONBREAKPOINT") or "pdb.set_trace").rpartition(".")[0])
    except (ImportError, ValueError):
        return None
    return getattr(module, "post_mortem", None)
