"""The launcher's side of the debugger: what to ask of the program, and starting it again to go back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from dejarun._errors import DejarunError
from dejarun._launch.start import Outcome

if TYPE_CHECKING:
    from dejarun._launch.protocol import Plan


def plan(tape: str, where: int | str | None, port: int | None, expressions: Sequence[str] = ()) -> Plan:
    """The debugger's part of the hook's plan. Raises `DejarunError` for what cannot be done."""
    if port is not None and not 0 <= port < 1 << 16:
        raise DejarunError(f"--debugpy {port}: give a port from 1 to 65535, or 0 for any that is free.")
    for expression in expressions:
        if where is None or port is not None:
            raise DejarunError("--eval needs --break N or --break error, to say where. It does not go with --debugpy.")
        try:
            compile(expression.strip(), "--eval", "eval")
        except (SyntaxError, ValueError) as error:
            raise DejarunError(f"--eval {expression!r} is no Python expression: {error.args[0]}.") from None
    if where is not None:
        from dejarun._analysis import Tape
        from dejarun._debugger import targets

        if port is None and os.environ.get("PYTHONBREAKPOINT", "").startswith("debugpy."):
            raise DejarunError("PYTHONBREAKPOINT names debugpy, which must connect first. Add --debugpy PORT.")
        where = targets.resolve(Tape(tape), where)
    return {"break_at": where, "debugpy": port, "carried": None, "expressions": list(expressions)}


@contextmanager
def last_run(launch: Callable[[Plan], AbstractContextManager[Outcome]], first: Plan) -> Iterator[Outcome]:
    """Launch with the plan `first`, and again each time that the debugger goes back."""
    following = first
    while True:
        with launch(following) as outcome:
            if (restart := outcome.heard.get("restart")) is None:
                yield outcome
                return
        following = first | {"break_at": restart["step"], "carried": restart["carried"]}
