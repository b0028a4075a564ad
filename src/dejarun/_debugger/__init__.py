"""Debuggers: `breakpoint()`, `--break`, pdb and its kin, and debugpy. The rest loads only when one is used."""

import sys
from types import ModuleType
from typing import Any

from dejarun._engine import context


def install(module: ModuleType) -> None:
    if module is sys:
        take_breakpoints()
    elif module.__name__ == "pydevd":
        from dejarun._debugger import editors

        editors.patch(module)
    else:
        from dejarun._debugger import tracers

        (tracers.patch_bdb if module.__name__ == "bdb" else tracers.patch_pdb)(module)


def take_breakpoints() -> None:
    """Within a run, have `breakpoint()` open its debugger beside the run."""
    real = sys.breakpointhook

    def breakpointhook(*args: Any, **kwargs: Any) -> Any:
        if (lane := context.here()) is None:
            with context.passthrough():
                from dejarun._debugger.stack import call_from

            return call_from(sys._getframe(1), real, *args, **kwargs)
        with context.passthrough():
            from dejarun._debugger import start

        return start.at_breakpoint(lane.run, sys._getframe(1), args, kwargs)

    breakpointhook.__wrapped__ = real  # type: ignore[attr-defined]
    sys.breakpointhook = breakpointhook
