"""pdb, with commands that move along the tape."""

import bdb
import json
import pdb
import sys
from contextlib import nullcontext, redirect_stdout
from types import FrameType
from typing import Any

from dejarun._debugger import console, stack, suspend_run, targets
from dejarun._debugger.stops import Stops
from dejarun._engine.pauses import Pauses
from dejarun._engine.replay.messages import printable
from dejarun._engine.run import Run
from dejarun._errors import DejarunError

_KEPT = ("lastcmd", "aliases")
_SHOWN = {"model": ("requested_model", "params", "messages", "text", "tool_calls"), "tool": ("arguments", "result")}


class Debugger(pdb.Pdb):
    """One is made for each stop. Breakpoints are the process's, and so are shared."""

    def __init__(self, run: Run, stops: Stops | None) -> None:
        super().__init__(nosigint=True)  # its handler would count as one of the program's
        self._run, self._is_post_mortem = run, False
        self._stops = stops
        self._choose_streams()
        if self._stops is not None:
            vars(self).update(self._stops.carried.get("settings", {}))
            for place, ignore, enabled in self._stops.carried.pop("breakpoints", ()):
                if self.set_break(*place) is None:
                    vars(bdb.Breakpoint.bpbynumber[-1]).update(ignore=ignore, enabled=enabled)

    def _choose_streams(self) -> None:
        self.use_rawinput = console.is_terminal()
        own: Any = console.Console()
        self.stdin, self.stdout = (sys.stdin, sys.stdout) if self.use_rawinput else (own, own)

    def follow(self, frame: FrameType) -> None:
        """Trace from `frame` on."""
        with suspend_run.beside(self._run):
            self.set_trace(frame)

    def stop_now(self, frame: FrameType) -> None:
        self.follow(frame)
        vars(self)["enterframe"] = frame  # else Python 3.14 goes on tracing instructions, and stops at the next one
        self.set_step()
        self.interaction(frame, None)

    def post_mortem(self, error: BaseException) -> None:
        self._is_post_mortem = True
        sys.settrace(None)
        self.reset()
        self.interaction(None, error.__traceback__)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        entries, index = super().get_stack(f, t)
        shown = [entry for entry in entries if not stack.is_ours(entry[0])] or entries
        if f is None:
            return shown, max((n for n, entry in enumerate(shown) if stack.is_users(entry[0])), default=0)
        return shown, shown.index(entries[index]) if entries[index] in shown else len(shown) - 1

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        stops = self._stops
        with suspend_run.paused(self._run), nullcontext() if stops is None else stops.prompt:
            suspend_run.flush()
            self._choose_streams()
            if stops is None:
                return super().interaction(frame, traceback)
            stops.at_next = False
            super().interaction(frame, traceback)
            stops.at, stops.carried["settings"] = None, {name: getattr(self, name) for name in _KEPT}
            if self.quitting and not self._is_post_mortem:
                suspend_run.leave(stops.player)
            return None

    def onecmd(self, line: str) -> bool:
        with redirect_stdout(self.stdout):
            return super().onecmd(line)

    def default(self, line: str) -> None:
        super().default(line)
        if sys.version_info < (3, 13):  # Python copies assignments back only to the frame that is being traced
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.curframe), ctypes.c_int(0))

    def do_nextstep(self, arg: str) -> bool:
        """nextstep
        Continue until the next step of the tape begins.
        """
        if (stops := self._for_command(arg, takes_number=False)) is None:
            return False
        stops.at_next = True
        return bool(self.do_continue(""))

    def do_goto(self, arg: str) -> bool:
        """goto N
        Go to the start of step N. For an earlier step, the replay starts again.
        """
        if (stops := self._for_command(arg, takes_number=True)) is None:
            return False
        if not arg:
            self.error(f"Give a step from 1 to {len(stops.player.index.tape.steps)}.")
            return False
        try:
            n = int(targets.resolve(stops.player.index.tape, arg, "goto"))
        except DejarunError as error:
            self.error(str(error))
            return False
        if stops.has_begun(n):
            return self._restart(stops, n)
        stops.target = n
        return bool(self.do_continue(""))

    def do_back(self, arg: str) -> bool:
        """back
        Go to the start of the step before this point. The replay starts again, and keeps your breakpoints.
        """
        if (stops := self._for_command(arg, takes_number=False)) is None:
            return False
        if (step := stops.previous) is None or step.n is None:
            self.error("No step comes before this point.")
            return False
        return self._restart(stops, step.n)

    def do_tape(self, arg: str) -> bool:
        """tape [N]
        Show the request and the recorded answer of the current step, or of step N.
        """
        if (stops := self._for_command(arg, takes_number=True)) is None:
            return False
        tape = stops.player.index.tape
        n = int(arg) if arg else getattr(stops.current, "n", 1)
        if not 1 <= n <= len(tape.steps):
            self.error(f"The tape's steps are 1 to {len(tape.steps)}." if tape.steps else "The tape has no steps.")
            return False
        step = tape.steps[n - 1]
        self.message(targets.title(tape, step))
        for name in (*_SHOWN.get(step.kind, ("request", "sent", "response")), "error"):
            if (value := getattr(step, name)) or name in ("result", "response"):
                text = json.dumps(value, ensure_ascii=False)
                text = text if len(text) <= 100 else json.dumps(value, indent=2, ensure_ascii=False)
                self.message(printable(f"{name}: {text}"))
        return False

    def _for_command(self, arg: str, takes_number: bool) -> Stops | None:
        """None if the line has been dealt with: `back = 1` is a statement, and a recording has no tape to move on."""
        if arg and not (takes_number and arg.isdecimal()):
            self.default(self.lastcmd)
        elif self._stops is None:
            self.error("This works in a replay, and this is a recording.")
        else:
            return self._stops
        return None

    def _restart(self, stops: Stops, n: int) -> bool:
        if stops.player.goes_live:
            self.error("Going back would repeat live calls. Let the fork end, and debug the tape that it writes.")
        elif self._run.state(Pauses).tell is None:
            self.error(f"Only `dejarun replay` can start again. Run this block again with break_={n}.")
        else:
            kept = [
                ([each.file, each.line, each.temporary, each.cond, each.funcname], each.ignore, each.enabled)
                for each in bdb.Breakpoint.bpbynumber
                if each is not None
            ]
            settings = {name: getattr(self, name) for name in _KEPT}
            carried = {"breakpoints": kept, "settings": settings, "on_error": stops.on_error}
            suspend_run.leave(stops.player, "restart", step=n, carried=carried)
        return False
