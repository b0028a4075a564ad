"""The exception that ends a run, as a tape holds it: its type and message, its traceback, and what caused it."""

import os
from collections.abc import Iterator
from typing import Any

from dejarun._engine import callers
from dejarun._engine.paths import Paths
from dejarun._values.values import dump_error

_MOST_FRAMES, _MOST_CAUSES = 64, 8  # the innermost, and the nearest


def describe(exception: BaseException) -> dict[str, Any]:
    """No line of source is kept, and no variable. Call it in `passthrough`."""
    causes: list[dict[str, Any]] = []
    cause: BaseException | None = exception
    while cause is not None and len(causes) <= _MOST_CAUSES:
        dumped = dump_error(cause)
        causes.append({"type": dumped["type"], "message": dumped["message"]})
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return causes[0] | {"traceback": list(_frames(exception))[-_MOST_FRAMES:], "causes": causes[1:]}


def _frames(exception: BaseException) -> Iterator[dict[str, Any]]:
    traceback = exception.__traceback__
    while traceback is not None:
        frame, code = traceback.tb_frame, traceback.tb_frame.f_code
        # What stands in for an intercepted function has that function's name and file, and no columns.
        if (owner := callers.owner(frame)) != callers.OURS and any(end for *_, end in code.co_positions()):
            place = {"file": code.co_filename, "line": traceback.tb_lineno, "function": code.co_qualname}
            yield place | {"own": owner == callers.USER}
        traceback = traceback.tb_next


def with_portable_paths(exception: dict[str, Any], paths: Paths) -> dict[str, Any]:
    frames = [
        each | {"file": paths.portable(os.path.normpath(each["file"]))} for each in exception.get("traceback", ())
    ]
    return exception | {"traceback": frames}
