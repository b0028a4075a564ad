"""Finds the moment at which a target exists and its start-up is over: in an import, or partway through a script."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

from dejarun._boundaries.functions.from_settings import is_main
from dejarun._engine import context, startup
from dejarun._patching.import_hook import when_imported
from dejarun._service import target_source
from dejarun._service.target import Target


def watch(target: Target, attach: Callable[[ModuleType], None]) -> None:
    """Call `attach` with each module that `target` is in. A script may be imported under its own name as well."""
    running = _running_frame(target)
    if target.module != "__main__" and (running is None or running.f_globals["__name__"] == "__main__"):
        when_imported(target.module, attach)
    if running is not None:
        _Script(target, attach).follow(running)
    elif is_main(target.module) and not hasattr(sys.modules["__main__"], "__file__"):
        _Script(target, attach).await_start()
    elif is_main(target.module):
        attach(sys.modules["__main__"])


def _running_frame(target: Target) -> FrameType | None:
    """That of the target's module, if it is the one that has called `dejarun.install`."""
    names = (target.module, "__main__") if is_main(target.module) else (target.module,)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in names):
        frame = frame.f_back
    return frame


class _Script:
    """No import ends between a script's start-up and its serving, so its top level is followed line by line."""

    def __init__(self, target: Target, attach: Callable[[ModuleType], None]) -> None:
        self._target, self._attach = target, attach
        self._outer: Any = sys.gettrace()
        self._inner: Any = None
        self._start_up = ExitStack()
        self._is_followed = False

    def await_start(self) -> None:
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        local = self._outer and self._outer(frame, event, arg)
        if self._is_followed or frame.f_globals.get("__name__") != "__main__" or frame.f_code.co_name != "<module>":
            return local
        frame.f_trace = local
        self.follow(frame)
        return frame.f_trace

    def follow(self, frame: FrameType) -> None:
        self._is_followed = True
        with context.passthrough():
            tree = target_source.parse(frame.f_code.co_filename)
        rest = tree.body[len(target_source.start_up(tree, self._target.name)) :]
        self._end = rest[0].lineno if rest else sys.maxsize
        if frame.f_lineno >= self._end:
            return self._attach(sys.modules[frame.f_globals["__name__"]])
        self._inner, frame.f_trace = frame.f_trace, self._on_line
        sys.settrace(self._on_call)
        self._start_up.enter_context(startup.setting_up())

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        self._inner = self._inner and self._inner(frame, event, arg)
        is_serving = event == "line" and frame.f_lineno >= self._end
        if not is_serving and event != "return":
            return self._on_line
        self._start_up.close()
        frame.f_trace = self._inner
        sys.settrace(self._outer if self._inner else None)
        if is_serving or self._target.name.partition(".")[0] in frame.f_globals:  # else the script has failed
            self._attach(sys.modules[frame.f_globals["__name__"]])
        return self._inner
