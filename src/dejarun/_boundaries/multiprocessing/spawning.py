"""`multiprocessing.Process`, with any start method.

The private names were checked against CPython 3.11 to 3.14.
"""

import os
import signal
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dejarun._boundaries.multiprocessing import jobs
from dejarun._boundaries.subprocess.child import Child
from dejarun._engine import context
from dejarun._patching.patch import pin_hash, wrap
from dejarun.ext import Lane, here, patch_method

_OF_EVERY_PROCESS = (
    "_identity", "_config", "_parent_pid", "_parent_name", "_popen", "_closed", "_target", "_args", "_kwargs", "_name",
    "_dejarun_hash",
)  # fmt: skip


class _Handle:
    """Stands for the object through which `multiprocessing` waits for a process and signals it."""

    _real: Any = None

    def __init__(self, lane: Lane, process: Any, launch: Callable[[Any], Any]) -> None:
        run, sharing = lane.run, lane.run.state(jobs.Sharing)
        sharing.note(child=True)
        call = jobs.job_call(run, process._target or type(process), process._args, process._kwargs)
        if own := {name: value for name, value in vars(process).items() if name not in _OF_EVERY_PROCESS}:
            call.request["self"] = jobs.describe(run, own)
        jobs.flush_streams()
        self._child = child = Child(lane, call)

        def start() -> int:
            setattr(process, jobs.STREAMS, jobs.Streams(child.relay))
            try:
                self._real = launch(process)
            finally:
                delattr(process, jobs.STREAMS)
            return self._real.pid  # type: ignore[no-any-return]

        child.start(start)
        self.pid = child.pid
        # No descriptor has this number, so that nothing but `connection.wait` can wait for a replayed process.
        self.sentinel = self._real.sentinel if child.is_real else (1 << 30) + child.pid
        sharing.sentinels.add(self.sentinel)

    @property
    def returncode(self) -> int | None:
        return self._child.status

    def _status(self, live: Callable[[], Any], forever: bool) -> int | None:
        child = self._child
        if child.lane() is not None:
            return child.wait(live, forever)
        if not child.run.finished and not forever and not context.forked(child.run):
            return child.status  # the live side tidies up, and must not learn what a replay would not
        return live() if child.is_real else -signal.SIGKILL if child.status is None else child.status

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self._status(lambda: self._real.poll(flag), forever=False)

    def wait(self, timeout: float | None = None) -> int | None:
        return self._status(lambda: self._real.wait(timeout), forever=timeout is None)

    def _signal(self, number: int, live: Callable[[], object]) -> None:
        if self._child.lane() is not None:
            self._child.signal(number, live)
        elif self._child.is_real:
            live()

    def terminate(self) -> None:
        self._signal(signal.SIGTERM, lambda: self._real.terminate())

    def kill(self) -> None:
        self._signal(signal.SIGKILL, lambda: self._real.kill())

    def close(self) -> None:
        self._child.run.state(jobs.Sharing).sentinels.discard(self.sentinel)
        self._child.crossing.only_live(lambda: self._real.close())


def install(module: ModuleType) -> None:
    if module.__name__ == "multiprocessing.util":
        _patch_finalizers(module.Finalize)
    else:
        _patch_process(module.BaseProcess)


def _patch_process(cls: Any) -> None:
    pin_hash(cls)
    bootstrap = cls._bootstrap

    @patch_method(cls, "__init__")
    def _(lane: Lane, initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self._name.endswith(f"-{self._identity[-1]}"):
            self._name = lane.value("process name", lambda: self._name)  # the workers of pools use up numbers too

    @patch_method(cls, "start")
    def _(lane: Lane, start: Any, self: Any) -> None:
        launch = self._Popen

        def make_handle(process: Any) -> _Handle:
            del process._Popen  # the process may be pickled
            return _Handle(lane, process, launch)

        self._Popen = make_handle
        try:
            start(self)
        finally:
            vars(self).pop("_Popen", None)

    @wrap(cls, "_bootstrap")
    def _(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(streams := getattr(self, jobs.STREAMS, None), jobs.Streams):
            streams.apply()
        return bootstrap(self, *args, **kwargs)


def _patch_finalizers(cls: Any) -> None:
    """Have what the live side made cleaned up in `passthrough` too, whenever and wherever that happens."""
    initialize, call = cls.__init__, cls.__call__

    @wrap(cls, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        self._dejarun_live = here() is None
        initialize(self, *args, **kwargs)

    @wrap(cls, "__call__")
    def _(self: Any, *args: Any, **kwargs: Any) -> Any:
        with context.passthrough(getattr(self, "_dejarun_live", False) or context.PASSTHROUGH.get()):
            return call(self, *args, **kwargs)
