"""The launcher's side of `record --each`, and of the replay of one request."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn

from dejarun import _settings
from dejarun._engine.paths import PACKAGE, is_library, is_within
from dejarun._errors import DejarunError, say
from dejarun._launch import commands, record, start
from dejarun._launch.protocol import Plan
from dejarun._tape import store
from dejarun._tape.header import Header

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
    plan = Plan(mode="serve", options=options)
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
    """The command and folder that replay a request. `given` may name the interpreter, and vouches for the tape.

    Raises:
        DejarunError: The target is not the project's own code.
    """
    from dejarun._service import target_source
    from dejarun._service.target import Target

    each, root = header["each"], os.path.realpath(project)
    words = [each.get(key) for key in ("path", "argv")] if isinstance(each, dict) else [None]
    is_whole = all(isinstance(some, list) and all(isinstance(word, str) for word in some) for some in words)
    if not is_whole or not all(isinstance(each.get(key), str) for key in ("target", "file")) or "script" not in each:
        raise DejarunError("the tape does not say which function handled its request, so it cannot be replayed.")
    if given and not (os.path.basename(given[-1]).startswith("python") or given[-1] == _MAIN):
        raise DejarunError("a request is replayed without its server. After --, name only a Python to run it with.")
    cwd = os.path.realpath(os.path.join(root, str(header.get("cwd"))))
    cwd = cwd if is_within(cwd, root) and os.path.isdir(cwd) else root
    target = Target.parse(each["target"])
    folders = [os.path.join(root, folder) for folder in each["path"]]
    file = os.path.join(root, each["file"]) if each["script"] else target_source.find_module(target.module, folders)
    file = file and os.path.realpath(file)
    if not given and not (file and file.endswith(".py") and is_within(file, root) and not is_library(file)):
        raise DejarunError(
            f"this request was not replayed: {target.module} is not Python code of the project {project}.\n"
            "  Replay from the project's folder, or if you trust the tape, name a Python: dejarun replay TAPE -- python"
        )
    return given if given[-1:] == [_MAIN] else [*(given or [sys.executable]), "-P", _MAIN], cwd
