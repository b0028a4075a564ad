"""Signals that the program handles, each as a place in the order. A replay sends them to itself there."""

from contextlib import suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap
from dejarun.ext import TYPED, Call, Lane, NotOnTape, here, patch_method


class _Handler:
    def __init__(self, run: Run, handler: Any) -> None:
        self.run, self.handler = run, handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if self.run.finished or context.forked(self.run):
            return self.handler(number, frame)
        with context.passthrough(False):  # it may have interrupted the live side of a boundary
            self.run.turn(self.run.root, "signal", lambda: number, lambda recorded: recorded)
            return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Handler else handler


def install(module: ModuleType) -> None:
    set_handler, get_handler = module.signal, module.getsignal

    @wrap(module, "signal")
    def _(signalnum: int, handler: Any) -> Any:
        lane = here()
        # The live side of a subprocess is what causes SIGCHLD, and a terminal's size is not the program's doing.
        if lane is not None and callable(handler) and signalnum not in (module.SIGCHLD, module.SIGWINCH):
            handler = handler if handler is module.default_int_handler else _Handler(lane.run, handler)
        return _unwrapped(set_handler(signalnum, handler))

    @wrap(module, "getsignal")
    def _(signalnum: int) -> Any:
        return _unwrapped(get_handler(signalnum))

    for name in ("alarm", "setitimer"):
        patch_method(module, name)(partial(_set_alarm, name))


def _set_alarm(name: str, lane: Lane, real: Any, *args: Any) -> Any:
    """Tape the setting of an alarm. A replay sets none that the tape knows: the tape says whether it rang."""
    call = Call("call", f"signal.{name}", {name: [float(n) for n in args]}, numbered=False, optional=True)
    with suppress(NotOnTape):
        return lane.cross(call, lambda: real(*args), TYPED)
    return real(*args)
