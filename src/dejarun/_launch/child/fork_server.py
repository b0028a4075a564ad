"""The warm parent itself. It runs in the hook, before the program, and each forked child goes on to run that.

Only libraries are imported here, never the project's code. A child's result counts only if it reproduces its tape.
"""

import gc
import json
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from dejarun._engine import context
from dejarun._engine.paths import PACKAGE, is_library, is_within
from dejarun._engine.run import Run
from dejarun._launch.protocol import Plan
from dejarun._redaction.redactor import neutral
from dejarun._seal import kernel
from dejarun._session import lifecycle, process_info
from dejarun._tape.header import is_request
from dejarun._values import Data

_exit = os._exit


def loaded() -> dict[str, str]:
    """The file of each module that is loaded."""
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return {name: file for name, file in files if isinstance(file, str) and name != "__main__"}


def _may_preload(file: str) -> bool:
    return is_library(file) or is_within(file, PACKAGE)


class Preloaded(NamedTuple):
    env: dict[str, Data]  # what the libraries read as they were imported
    modules: list[Any]  # (name, module) for each library, and last the list itself: a cycle that is never collected

    def fits(self, run: Run) -> bool:
        """Whether the libraries would have read the same, had this run imported them."""
        from dejarun._boundaries.ambient import environment

        taped = run.facts("env")
        same = all(neutral(str(taped.get(name, value))) == neutral(str(value)) for name, value in self.env.items())
        return same and environment.written(run).isdisjoint(self.env)

    def spare_from_teardown(self) -> None:
        """Taking the libraries apart at exit would cost a child more than its replay did."""
        for name, _ in self.modules[:-1]:
            sys.modules.pop(name, None)


def serve(plan: Plan) -> tuple[Plan, Preloaded]:
    """Returns in each child, with its plan. The parent ends when the launcher closes the line."""
    line = plan["fork_server"]
    with open(line, "rb") as requests:
        preloaded = _preload(plan["scratch"], **json.loads(requests.readline()))
        gc.collect()
        gc.freeze()
        os.write(line, b"0\n")
        for request in requests:
            if (pid := os.fork()) == 0:
                order = json.loads(request)
                sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = sys.argv[1:] = order["arguments"]
                return order["plan"] | {"hash_seed": plan["hash_seed"]}, preloaded
            os.write(line, b"%d\n" % pid)
            os.write(line, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    _exit(0)


def _preload(scratch: str, tape: str, project: str, modules: dict[str, str]) -> Preloaded:
    """Import as a replay would, so that a library sees the recorded environment and can touch nothing."""
    before = loaded()
    shadow = os.path.join(scratch, "shadow")
    os.mkdir(shadow)
    player, recording = lifecycle.start_replay(tape, project, shadow, {})
    process_info.restore_timezone(recording.header)
    lifecycle.prepare(player)
    if is_request(recording.header):  # then what a library reads as it is imported is set-up, and no step
        from dejarun._service import shared

        player.is_request = True
        shared.install()
    kernel.enforce(scratch)
    context.enter(player.root)
    # Ours go last: a boundary that imports its own library could not patch it while it is only half imported.
    for name, file in sorted(modules.items(), key=lambda item: is_within(item[1], PACKAGE)):
        if name not in sys.modules and _may_preload(file):
            with suppress(Exception), context.passthrough(is_within(file, PACKAGE)):
                import_module(name)
    player.finished = True
    context.enter(None)
    env = {name: value for (table, name), value in player.facts_read.items() if table == "env"}
    strays = [
        file
        for name, file in loaded().items()
        if name not in before and not (_may_preload(file) and modules.get(name, file) == file)
    ]
    if strays or player.findings.divergence is not None or threading.active_count() > 1:
        _exit(1)
    kept: list[Any] = [item for item in sys.modules.items() if item[0] not in ("sys", "builtins", "__main__")]
    kept.append(kept)
    return Preloaded(env, kept)
