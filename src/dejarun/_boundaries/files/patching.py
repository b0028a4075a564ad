"""Stand-ins for the interpreter's file functions, and the choice of the backend that they use."""

from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import ModuleType
from typing import Any

from dejarun._boundaries.files.real import RealFiles
from dejarun._boundaries.files.shadow import ShadowFiles
from dejarun._boundaries.files.state import Files
from dejarun._engine.context import here
from dejarun._engine.run import Run
from dejarun._engine.seam import GoLive, Lane
from dejarun._patching.patch import replace

# What each stand-in calls in the end, by a name such as "os.stat". It is the interpreter's function, which the native
# watcher's side and pytest's seal on imports may wrap.
underlying: dict[str, Callable[..., Any]] = {}


def files_of(run: Run) -> Files:
    return run.state(_backend)


def _backend(run: Run) -> Files:
    return ShadowFiles(run) if run.replaying else RealFiles(run)


def _live_backend(run: Run) -> Files:
    return RealFiles(run, shadow=files_of(run))


def with_files(lane: Lane, handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `handler(lane, files, ...)` with the run's backend, or with the real files where a fork says so."""
    run = lane.run
    if not (run.goes_live and run.is_live(lane, "file")):
        with suppress(GoLive):
            return handler(lane, run.state(_backend), *args, **kwargs)
    return handler(lane, run.state(_live_backend), *args, **kwargs)


def patch_file_function(module: ModuleType, name: str, handler: Callable[..., Any]) -> None:
    """Replace a function with one that calls `handler(lane, files, real, ...)` in a run, and `real` outside one."""
    key = f"{module.__name__}.{name}"

    def function(*args: Any, **kwargs: Any) -> Any:
        if (lane := here()) is None:
            return underlying[key](*args, **kwargs)
        return with_files(lane, handler, underlying[key], *args, **kwargs)

    underlying[key] = getattr(module, name)
    replace(module, name, update_wrapper(function, underlying[key]))
