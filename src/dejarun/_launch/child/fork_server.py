"""The warm parent itself. It runs in the hook, before the program, and each forked child goes on to run that.

Only libraries are imported here, never the project's code. `warm.py` says when a child's result counts.
"""

import gc
import json
import os
import re
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from dejarun._boundaries.ambient import environment
from dejarun._engine import context, source_digests
from dejarun._engine.paths import PACKAGE, is_library, is_within
from dejarun._engine.replay.ambient_values import AmbientValues
from dejarun._engine.replay.player import Player
from dejarun._engine.seam import Call, Lane
from dejarun._kinds import KINDS
from dejarun._launch.child import fenced_thread
from dejarun._launch.child.own_imports import Hidden, Witness
from dejarun._launch.child.preloaded import Asked, Preloaded, content_of, set_variables
from dejarun._launch.child.watched_arguments import WatchedArguments
from dejarun._launch.protocol import Learned, Plan
from dejarun._seal import kernel
from dejarun._session import lifecycle, process_info
from dejarun._tape.header import is_request

_exit = os._exit


def loaded() -> dict[str, str]:
    """The file of each module that is loaded."""
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return {name: file for name, file in files if isinstance(file, str) and name != "__main__"}


def learned(witness: Witness) -> Learned:
    """At the end of a run in a new process. The cache of `re` has the latest patterns, with their flags as given."""
    patterns = [
        (source.decode("latin-1") if kind is bytes else source, kind is bytes, int(flags))
        for kind, source, flags in list(getattr(re, "_cache", ()))
        if kind in (str, bytes)
    ]
    modules = {name: file for name, file in loaded().items() if not witness.is_late(name)}
    asked_for = sorted(name for name in witness.asked_for if name in modules and _may_preload(modules[name]))
    return Learned(modules=modules, asked_for=asked_for, patterns=patterns)


def _may_preload(file: str) -> bool:
    return is_library(file) or is_within(file, PACKAGE)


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


def _preload(scratch: str, tape: str, project: str, learned: Learned, wanted: dict[str, Any]) -> Preloaded:
    """Import as a replay would, so that a library sees the recorded environment and can touch nothing."""
    before, variables, modules = loaded(), dict(os.environ), learned["modules"]
    shadow = os.path.join(scratch, "shadow")
    os.mkdir(shadow)
    player, recording = lifecycle.start_replay(tape, project, shadow, wanted)
    process_info.restore_timezone(recording.header)
    lifecycle.prepare(player)
    if is_request(recording.header):  # then what a library reads as it is imported is set-up, and no step
        from dejarun._service import shared

        player.is_request = True
        shared.install()
    asked: list[Asked] = []
    arguments = WatchedArguments()
    if player.is_fork:
        # With fresh values, the parent's proof fails if what a library draws as it is imported matters to a run.
        player.ambient = AmbientValues((), player.moves)
        player.before_calls.append(partial(_note_call, player, asked))
        has_imported = fenced_thread.run(lambda: _import(player, modules, arguments), scratch)
    else:
        kernel.enforce(scratch)
        has_imported = _import(player, modules, arguments)
    strays = [
        file
        for name, file in loaded().items()
        if name not in before and not (_may_preload(file) and modules.get(name, file) == file)
    ]
    if strays or not has_imported or threading.active_count() > 1:
        _exit(1)
    _fill_caches(learned)
    read = {name: value for (table, name), value in player.facts_read.items() if table == "env"}
    changed = {name: os.environ.get(name) for name in environment.written(player)}
    set_variables({name: variables.get(name) for name in changed})  # a child must see what the caller has set
    kept: list[Any] = [item for item in sys.modules.items() if item[0] not in ("sys", "builtins", "__main__")]
    kept.append(kept)
    hidden = Hidden(name for name in learned["asked_for"] if name not in before)
    return Preloaded(read, changed, asked, arguments, hidden, kept)


def _fill_caches(learned: Learned) -> None:
    """Do once what would take each child longer than its steps do."""
    for source, is_for_bytes, flags in learned["patterns"]:
        re.compile(source.encode("latin-1") if is_for_bytes else source, flags)
    own = source_digests.files()
    source_digests.preloaded.update(name for name, file in loaded().items() if file not in own)
    process_info.imported_packages()


def _import(player: Player, modules: dict[str, str], arguments: WatchedArguments) -> bool:
    """Returns whether the tape allowed all that the libraries did."""
    context.enter(player.root)
    # Ours go last: a boundary that imports its own library could not patch it while it is only half imported.
    for name, file in sorted(modules.items(), key=lambda item: is_within(item[1], PACKAGE)):
        if name not in sys.modules and _may_preload(file):
            with suppress(Exception), arguments.in_place(), context.passthrough(is_within(file, PACKAGE)):
                import_module(name)
    player.finished = True
    context.enter(None)
    return player.findings.divergence is None


def _note_call(player: Player, asked: list[Asked], _: Lane, call: Call) -> None:
    """Keep what a library asks as it is imported. If a fork would make that call live, no parent can stand in."""
    with context.passthrough():
        kind, alike = call.adapter or KINDS[call.kind], player.matcher.alike(call)
        if kind.is_named(player.changes.live if alike else player.changes.named, call):
            _exit(1)
        asked += [Asked(call, content_of(alike[0]))] if alike else []
