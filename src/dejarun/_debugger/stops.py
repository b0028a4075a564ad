"""Where a replay is to stop, and where it stands."""

import _thread
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dejarun._analysis import Step
from dejarun._analysis.request_step import RequestStep
from dejarun._analysis.timeline.failures import first_failure
from dejarun._debugger import stack, suspend_run, targets
from dejarun._debugger.console import Curtain
from dejarun._engine import callers, context
from dejarun._engine.replay.matching import Entry
from dejarun._engine.replay.messages import printable
from dejarun._engine.replay.player import Player
from dejarun._engine.run import Run
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._errors import Divergence, say
from dejarun._kinds import KINDS

_ANSWERING = ("answer", "answer_async", "observe")


class Opener(NamedTuple):
    """The functions of `start.py` that open the debugger."""

    chosen: Callable[[], str]
    stop_in: Callable[[Run, FrameType], None]
    enter_body: Callable[[Run, FrameType], None]
    post_mortem: Callable[[Run, BaseException], None]


class Stops:
    """The stops of one replay. Get it with `start.stops_of`.

    Attributes:
        target: The number of the step to stop at.
        at_next: Stop at whichever step begins next.
        at: The step at whose start the debugger stands, until the program moves on.
        carried: What the debugger kept from the replay before this one.
        prompt: Held by the thread that has the debugger.
    """

    def __init__(self, player: Player, opener: Opener) -> None:
        self.player, self._opener = player, opener
        self.target: int | None = None
        self.at_next = self.on_error = False
        self.at: Step | None = None
        self.carried: dict[str, Any] = {}
        self.prompt = _thread.RLock()
        self.begun = [entry for entry in player.index.steps if entry.used]
        self._curtain: Curtain | None = None
        self._taped: dict[int, Entry] = {}  # by thread
        self._has_stopped = False
        self._on_divergence = player.findings.on_divergence
        player.policy.on_step = lambda entry: self._taped.__setitem__(_thread.get_ident(), entry)
        player.findings.on_divergence = self._diverged
        player.at_finish(self._finish)
        player.after_beginning.append(self._step_begun)  # a fork's edited and live steps pass only here

    def plan(self, where: int | str, carried: dict[str, Any] | None = None, opener: Opener | None = None) -> None:
        """Plan a stop at `where`, which `targets.resolve` gave.

        Args:
            carried: With it, the user has seen all that comes before the stop.
            opener: What to do there, in place of opening the debugger.
        """
        self._opener = opener or self._opener
        if self._opener.chosen() == "none":
            return say("PYTHONBREAKPOINT is 0, so --break does not stop")
        self.on_error = where == "error" or bool(carried and carried["on_error"])
        self.target = where if isinstance(where, int) else targets.failed_step(self.player.index.tape)
        if carried is not None:
            self.carried, self._curtain = carried, Curtain()
        return None

    @property
    def is_returning(self) -> bool:
        return self._curtain is not None

    @property
    def current(self) -> Step | None:
        """The step at whose start the debugger stands, or else the latest to begin."""
        return self.at or (self._step(self.begun[-1]) if self.begun else None)

    @property
    def previous(self) -> Step | None:
        earlier = [step for entry in self.begun if (step := self._step(entry)) is not self.at]
        return earlier[-1] if earlier else None

    def has_begun(self, n: int) -> bool:
        return any(self.player.index.number(entry) == n for entry in self.begun)

    def _step(self, entry: Entry | None) -> Step | None:
        n = self.player.index.number(entry)
        return None if n is None else self.player.index.tape.steps[n - 1]

    def _step_begun(self, lane: Lane, call: Call, crossing: Crossing) -> None:
        entry = self._taped.pop(_thread.get_ident(), None)
        if context.collecting() or (entry is None and (not call.numbered or callers.importing())):
            return
        with self.prompt:  # while one thread has the debugger, the others wait at their next step
            with context.passthrough():
                if (entry := entry or self._replaced_by(call)) is not None:
                    self.begun.append(entry)
                step = self._step(entry)
            if self.at_next or (step is not None and step.n == self.target):
                self._arrive(step, call, crossing)

    def _replaced_by(self, call: Call) -> Entry | None:
        """The recorded step in whose place a fork makes this call."""
        if not self.player.changes.is_fork:
            return None
        begun = set(self.begun)
        left = [each for each in self.player.index.steps if each not in begun and each.begin.kind == call.kind]
        alike = [each for each in left if KINDS[call.kind].has_same_target(each.begin, call)]
        return next((each for each in alike if each.used), alike[0] if alike else None)

    def _arrive(self, step: Step | None, call: Call, crossing: Crossing) -> None:
        self.at, self.at_next = step, False
        if step is not None and step.n == self.target:
            self.target = None
        title = targets.title(self.player.index.tape, step) if step else f"a new step: {call.kind} {call.name}"
        self._announce(f"stopped before {title}" + (" (live)" if crossing.origin == "live" else ""))
        if not KINDS[call.kind].has_body or (body := _tool_code()) is None:
            return self._stop()
        # A body that is not going to run leaves the caller's frame to stop in.
        return stack.on_call(
            lambda frame: (
                (frame.f_code is body) or (frame.f_code.co_name in _ANSWERING and callers.owner(frame) == callers.OURS)
            ),
            lambda frame: self._opener.enter_body(self.player, frame) if frame.f_code is body else self._stop(),
        )

    def _stop(self) -> None:
        with context.passthrough():
            frame = stack.responsible(self.player)
        if frame is None:
            say("none of the project's code is running, so there is no frame to stop in")
        else:
            self._opener.stop_in(self.player, frame)

    def _announce(self, text: str, prefix: bool = True) -> None:
        with context.passthrough():
            self._has_stopped = True
            self._lift()
            suspend_run.flush()
            say(printable(text), prefix)

    def _lift(self) -> None:
        curtain, self._curtain = self._curtain, None
        if curtain is not None:
            curtain.lift()

    def _diverged(self, divergence: Divergence) -> None:
        self._lift()
        if self._on_divergence is not None:
            self._on_divergence(divergence)
        if self.on_error and not self.player.finished:
            self.at = None
            self._announce(f"{divergence}\n", prefix=False)
            self._stop()

    def uncaught(self, error: BaseException) -> None:
        """The program is ending with this exception."""
        if not self.on_error or self.player.findings.divergence is not None or not isinstance(error, Exception):
            return
        with context.passthrough():
            failed = first_failure(tape := self.player.index.tape)
            is_earlier = failed and not isinstance(failed, RequestStep)
            hint = f"\n  Before it, {targets.title(tape, failed)} had failed." if failed and is_earlier else ""
            self.at = None
            self._announce(f"post-mortem of {type(error).__name__}: {error}{hint}")
        self._opener.post_mortem(self.player, error)

    def _finish(self) -> None:
        """Say so if a stop that was asked for never came."""
        with context.passthrough():
            self._lift()
            suspend_run.flush()
            if self.player.pauses.quit:
                return
            if self.target is not None:
                say(f"the replay never reached step {self.target}")
            elif self.at_next:
                say("there are no more steps")
            elif self.on_error and not self._has_stopped:
                say("no step failed and nothing was raised while the program ran, so the debugger did not open")


def _tool_code() -> CodeType | None:
    """The body of the tool whose step is beginning, if it is the user's own."""
    for frame in callers.outward(sys._getframe()):
        is_the_caller = frame.f_globals.get("__name__") == "dejarun._boundaries.functions.tools.calling"
        if is_the_caller and "function" in frame.f_locals:
            function: Any = inspect.unwrap(frame.f_locals["function"])
            code: CodeType | None = getattr(function, "__code__", None)
            return code if code is not None and callers.owner_of(code.co_filename) == callers.USER else None
    return None
