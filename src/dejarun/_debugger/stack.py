"""Which frames a debugger shows, and ways to open one in a frame that did not ask for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from dejarun._engine import callers, context

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player

MARK = "__dejarun_debugger__"  # on `pdb.set_trace`, where it is ours


def is_relay(code: CodeType) -> bool:
    """What stands in for an intercepted function has that function's name and file, and no columns."""
    return "__call__" in code.co_names and not any(end for *_, end in code.co_positions())


def is_ours(frame: FrameType) -> bool:
    return is_relay(frame.f_code) or callers.owner(frame) == callers.OURS


def is_users(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return callers.owner(frame) == callers.USER and not name.startswith("<string") and not is_ours(frame)


def works_for_us(frame: FrameType) -> bool:
    """Whether it is dejarun's, or a library's that dejarun called."""
    for each in callers.outward(frame):
        if is_ours(each):
            return True
        if callers.owner(each) == callers.USER:
            break
    return False


def innermost_users(traceback: TracebackType | None) -> FrameType | None:
    found = None
    while traceback is not None:
        found = traceback.tb_frame if is_users(traceback.tb_frame) else found
        traceback = traceback.tb_next
    return found


def responsible(player: Player) -> FrameType | None:
    """The user's frame on whose behalf this code runs. In a library's task or thread, it is the one that waits."""
    task = context.current_task()
    base = None if task is None else getattr(task.get_coro(), "cr_frame", None)
    for frame in callers.outward(sys._getframe()):
        if is_users(frame):
            return frame
        if frame is base:
            break
    if task is not None and (waiting := _awaiting(player, task)) is not None:
        return waiting
    main = sys._current_frames().get(sys.modules["threading"].main_thread().ident)
    return next(filter(is_users, [*callers.outward(sys._getframe()), *callers.outward(main)]), None)


def _awaiting(player: Player, task: Any) -> FrameType | None:
    parents = {n: parent for (parent, _, _), n in player.index.lanes.items()}
    tasks = sys.modules["asyncio"].all_tasks() - {task}
    by_lane = {lane.n: each for each in tasks if (lane := getattr(each, context.LANE, None))}
    n = getattr(getattr(task, context.LANE, None), "n", 0)
    found = None
    while n in parents and found is None:
        n = parents.pop(n)
        awaited = by_lane[n].get_coro() if n in by_lane else None
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            found = frame if is_users(frame) else found
            awaited = awaited.cr_await  # type: ignore[union-attr]
    return found


def call_from(frame: FrameType, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a hook that looks at its caller. It finds a frame with the place and the variables of `frame`."""
    code = compile("__breakpointhook__()", frame.f_code.co_filename, "eval")
    code = code.replace(co_name=frame.f_code.co_name, co_firstlineno=frame.f_lineno or 1)
    return eval(code, frame.f_globals, {**frame.f_locals, "__breakpointhook__": partial(hook, *args, **kwargs)})


def on_call(wanted: Callable[[FrameType], bool], action: Callable[[FrameType], object]) -> None:
    """Run `action` as the next wanted function starts in this thread. No tracer sees it, or is displaced by it."""
    previous = sys.getprofile()

    def profile(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and wanted(frame):
            sys.setprofile(previous if callable(previous) else None)
            action(frame)

    sys.setprofile(profile)


def untraced(action: Callable[[], object]) -> None:
    """Run `action` as a trace function would be run: a tracer that it starts begins once it is over."""
    done: list[FrameType] = []

    def trigger() -> None:
        pass

    def run(frame: FrameType) -> None:
        done.append(frame)
        action()

    previous = sys.getprofile()
    on_call(lambda frame: frame.f_code is trigger.__code__, run)
    trigger()
    if not done:  # this is within such a function already
        sys.setprofile(previous if callable(previous) else None)
        action()
