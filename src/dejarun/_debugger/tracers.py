"""Makes every debugger that is built on `bdb` (pdb, ipdb, pudb, pytest's) work beside a run, and not in it."""

import sys
from contextlib import nullcontext
from types import FrameType, ModuleType
from typing import Any

from dejarun._debugger import stack, suspend_run
from dejarun._engine import context
from dejarun._engine.replay.player import Player
from dejarun._patching.patch import wrap


def patch_bdb(bdb: ModuleType) -> None:
    cls = bdb.Bdb
    dispatch, stop_here, break_here = cls.trace_dispatch, cls.stop_here, cls.break_here

    @wrap(cls, "trace_dispatch")
    def _(self: Any, frame: FrameType, event: str, arg: object) -> Any:
        if (run := suspend_run.current_run()) is None:
            return dispatch(self, frame, event, arg)
        if stack.is_ours(frame):
            return None
        try:
            with suspend_run.beside(run):
                may_stop = frame is self.returnframe or self.stop_here(frame) or self.break_anywhere(frame)
                with suspend_run.paused(run) if may_stop or event == "exception" else nullcontext():
                    return dispatch(self, frame, event, arg)
        except bdb.BdbQuit:
            if isinstance(run, Player):
                suspend_run.leave(run)
            raise

    @wrap(cls, "stop_here")
    def _(self: Any, frame: FrameType) -> bool:
        if not stop_here(self, frame):
            return False
        if context.process_lane() is None and suspend_run.current_run() is None:
            return not stack.is_ours(frame)
        return frame is self.stopframe or not stack.works_for_us(frame)

    @wrap(cls, "break_here")
    def _(self: Any, frame: FrameType) -> bool:
        return not stack.is_ours(frame) and break_here(self, frame)


def patch_pdb(pdb: ModuleType) -> None:
    suspend_run.pause_in(pdb.Pdb, "interaction")  # a post-mortem gets here with no trace event
    set_trace = pdb.set_trace
    if set_trace.__module__ != "pdb":  # pytest's, which must first lift its capture
        return

    @wrap(pdb, "set_trace")
    def _(**options: Any) -> None:
        if (lane := context.here()) is None:
            return stack.call_from(sys._getframe(1), set_trace, **options)  # type: ignore[no-any-return]
        with context.passthrough():
            from dejarun._debugger import start

        return start.at_set_trace(lane.run, sys._getframe(1), options.get("header"))

    setattr(pdb.set_trace, stack.MARK, True)
