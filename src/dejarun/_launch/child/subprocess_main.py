"""The hook's work in a Python child of a recorded program: record its model and tool calls, and nothing else.

Its files, clocks and threads are left alone, since the child is never replayed.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from dejarun import _settings
from dejarun._boundaries.registry import REGISTRY
from dejarun._engine import context
from dejarun._engine.paths import Paths
from dejarun._engine.record.recorder import Recorder
from dejarun._kinds.http.kind import is_model
from dejarun._patching import import_hook
from dejarun._patching.patch import wrap
from dejarun._session import lifecycle
from dejarun._tape.pieces import Gathered
from dejarun._tape.records import Answer, Begin, Record, Sent
from dejarun._tape.writer import Writer

_BOUNDARIES = (
    "_boundaries.http.",
    "_boundaries.functions.tools.",
    "_boundaries.grpc.blocking",
    "_boundaries.grpc.awaited",
)


class _CallRecorder(Recorder):
    """Keeps model and tool calls. Its tape is made when the first one begins."""

    def __init__(self, plan: dict[str, Any]) -> None:
        settings = _settings.load(plan["project"])
        super().__init__(None, Paths(plan["project"]), settings, lifecycle.new_redactor(settings))
        self._path: str | None = os.path.join(plan["folder"], f"{os.getpid()}.tape")
        self._kept: set[int] = set()

    def write(self, record: Record | Gathered, flush: bool = False) -> None:
        if isinstance(record, Begin) and (record.kind == "tool" or is_model(record.kind, record.request)):
            self._kept.add(record.id)
            self._open()
        if isinstance(record, Begin | Answer | Sent) and record.id in self._kept:
            super().write(record, flush)

    def write_piece(self, piece: Answer) -> None:
        if piece.id in self._kept:
            super().write_piece(piece)

    def number(self, lane: object, source: str, native: Callable[[], Any], clock: bool) -> Any:
        return native()

    def keep_value(self, lane: int | None, key: str, value: Any) -> None:
        """No replay will ask for it."""

    def _open(self) -> None:
        with context.passthrough(), self.lock, suppress(OSError):  # the parent has ended, and taken the folder
            path, self._path = self._path, None
            if path is not None:
                self._writer = Writer.create(path, {}, self.redactor)


def start(plan: dict[str, Any]) -> None:
    """Begin to record. The hook calls this just before the first library that matters is imported."""
    recorder = _CallRecorder(plan)
    import_hook.watch([line for line in REGISTRY if line[1].startswith(_BOUNDARIES)])
    import_hook.when_imported("asyncio", _keep_tasks_apart)
    import_hook.when_imported("subprocess", partial(_pass_the_hook_on, plan))
    context.enter_process(recorder.root)


def _keep_tasks_apart(asyncio: ModuleType) -> None:
    """A tool call is noted on its task, so that another task's calls are not taken to be inside it."""
    context.current_task = lambda: (loop := asyncio._get_running_loop()) and asyncio.current_task(loop)


def _pass_the_hook_on(plan: dict[str, Any], subprocess: ModuleType) -> None:
    from dejarun._boundaries.subprocess import python_children

    execute = subprocess.Popen._execute_child
    parameters = execute.__code__.co_varnames[1 : execute.__code__.co_argcount]

    @wrap(subprocess.Popen, "_execute_child")  # checked against CPython 3.11 to 3.14
    def _(self: Any, *args: Any) -> None:
        given = dict(zip(parameters, args, strict=True))
        with suppress(OSError, ValueError, TypeError):
            is_rereadable = isinstance(given["args"], str | bytes | os.PathLike | list | tuple)
            if is_rereadable and python_children.starts_python(given["args"], given["shell"]):
                given["env"] = python_children.hooked(given["env"], plan)
        execute(self, **given)
