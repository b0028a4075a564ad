"""`--eval`: prints the values of expressions where the debugger would have opened, and goes on."""

import os
from types import FrameType
from typing import Any

from dejarun._debugger import stack, suspend_run
from dejarun._debugger.stops import Opener
from dejarun._engine import callers
from dejarun._engine.replay.messages import printable
from dejarun._engine.replay.player import Player
from dejarun._engine.replay.report import Evaluated


def opener(player: Player, expressions: list[str]) -> Opener:
    def evaluate_in(_: object, frame: FrameType, outer: list[FrameType] | None = None) -> None:
        with suspend_run.paused(player):
            names = _names([frame, *(callers.outward(frame.f_back) if outer is None else outer)])
            for expression in expressions:
                player.findings.evaluated.append(found := player.redactor.data(_evaluate(expression, names)))
                line = f"{expression} = {found['value']}" if "error" not in found else f"{expression}: {found['error']}"
                suspend_run.flush()
                os.write(1, f"{printable(line)}\n".encode(errors="backslashreplace"))

    def after_a_crash(run: object, error: BaseException) -> None:
        frames, traceback = [], error.__traceback__
        while traceback is not None:
            frames += [traceback.tb_frame] * stack.is_users(traceback.tb_frame)
            traceback = traceback.tb_next
        if frames:
            evaluate_in(run, frames[-1], frames[-2::-1] if frames[1:] else [])

    return Opener(lambda: "expressions", evaluate_in, evaluate_in, after_a_crash)


def _names(frames: list[FrameType]) -> dict[str, Any]:
    """What the first frame sees. With nobody there to go `up`, its callers' variables fill in the other names."""
    names: dict[str, Any] = {}
    for frame in reversed([frames[0], *filter(stack.is_users, frames[1:])]):
        names |= {**frame.f_globals, **frame.f_locals}
    return names


def _evaluate(expression: str, names: dict[str, Any]) -> Evaluated:
    try:
        return {"expression": expression, "value": repr(eval(expression.strip(), names))}
    except (Exception, SystemExit) as error:
        return {"expression": expression, "value": None, "error": f"{type(error).__name__}: {error}"}
