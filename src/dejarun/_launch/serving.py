"""The launcher's side of `record --each`, and of the replay of one request."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from dejarun import _settings
from dejarun._engine.paths import PACKAGE, is_within
from dejarun._errors import DejarunError, say
from dejarun._launch import commands, record, start
from dejarun._tape import store
from dejarun._tape.header import Header

if TYPE_CHECKING:
    from dejarun._launch.protocol import Plan

_MAIN = os.path.join(PACKAGE, "_launch", "child", "request_main.py")


def run_unrecorded(command: list[str]) -> NoReturn:
    say("DEJARUN_OFF is set, so nothing is recorded")
    try:
        os.execvpe(command[0], command, start.caller_environment())
    except OSError as error:
        raise DejarunError(f"cannot start {command[0]}: {error.strerror}") from None


def serve(command: list[str], each: str, keep: str, sample: float, labels: dict[str, str]) -> int:
    """Run a service. Returns its exit code, which is negative after a signal."""
    from dejarun._service import starting

    commands.check(command)
    options = starting.options(each, keep, sample, labels, command, _settings.find_project())
    env = start.caller_environment()
    plan: Plan = {"mode": "serve", "options": options}
    say(f"recording each request of {each} to {store.url() or os.path.relpath(options['store'])}")
    uploader = starting.start_uploader(options["project"]) if store.url() else None
    seed = {"PYTHONHASHSEED": record.hash_seed(env)}
    try:
        with _signing_orphans(options), start.launch(command, plan, env, seed) as outcome:
            if -outcome.code not in outcome.signals:
                start.require_start(outcome, command, "recorded")
    finally:
        if uploader is not None:
            os.close(uploader[1])
            with suppress(ChildProcessError):
                os.waitpid(uploader[0], 0)
    return outcome.code


def _signing_orphans(options: dict[str, Any]) -> AbstractContextManager[None]:
    if not _settings.load(options["project"]).sign_key:
        return nullcontext()
    from dejarun._launch import orphans

    launch = options["header"]["launch"] = store.new_id()
    return orphans.signing_orphans(options["store"], options["project"], launch)


def replay_command(header: Header, project: str, given: list[str]) -> tuple[list[str], str]:
    """The command and folder that replay a request. `given` may name the interpreter."""
    root = os.path.realpath(project)
    if given and not (os.path.basename(given[-1]).startswith("python") or given[-1] == _MAIN):
        raise DejarunError("a request is replayed without its server. After --, name only a Python to run it with.")
    cwd = os.path.realpath(os.path.join(root, str(header.get("cwd"))))
    cwd = cwd if is_within(cwd, root) and os.path.isdir(cwd) else root
    return given if given[-1:] == [_MAIN] else [*(given or [sys.executable]), "-P", _MAIN], cwd
