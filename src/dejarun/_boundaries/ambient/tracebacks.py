"""The text of tracebacks that pass through a boundary.

Agents show `traceback.format_exc()` to their model. A recording's has the live side's frames; a replay has none.
"""

from collections.abc import Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any

from dejarun._engine.paths import PACKAGE
from dejarun.ext import Lane, patch_method


def _drop_our_frames(error: Any) -> bool:
    """Take dejarun's frames out of an error and those chained to it. Returns whether there were any."""
    waiting, found = [error], False
    while waiting:
        error = waiting.pop()
        kept = [frame for frame in error.stack if not frame.filename.startswith(PACKAGE)]
        # An intercepted function has two frames: the relay's, just above ours, and then its own.
        relays = [a for a, b in pairwise(error.stack) if b.filename.startswith(PACKAGE) and a.colno == a.end_colno == 0]
        kept = [frame for frame in kept if not any(frame is relay for relay in relays)]
        found |= len(kept) < len(error.stack)
        error.stack[:] = kept
        waiting += filter(None, (error.__cause__, error.__context__, *(error.exceptions or ())))
    return found


def install(module: ModuleType) -> None:
    @patch_method(module.TracebackException, "format")
    def _(lane: Lane, real: Any, self: Any, **options: Any) -> Iterator[str]:
        if not _drop_our_frames(self):
            return real(self, **options)  # type: ignore[no-any-return]
        lines, summary = list(real(self, **options)), "".join(self.format_exception_only())
        taped_summary, taped_lines = lane.value("traceback", lambda: [summary, lines])
        return iter(taped_lines if taped_summary == summary else lines)
