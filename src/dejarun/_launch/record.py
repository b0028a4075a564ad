"""The launcher's side of a recording."""

from __future__ import annotations

import os
import signal
import time
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from dejarun import _settings
from dejarun._errors import DejarunError, say
from dejarun._launch import commands, start, vouching
from dejarun._launch.supervise import shell_code
from dejarun._session import process_info, signatures, uncommitted
from dejarun._session.output_paths import check_output
from dejarun._session.summaries import recording_summary
from dejarun._tape import store
from dejarun._tape.header import Header, holds_no_run, is_request, read_header

if TYPE_CHECKING:
    from dejarun._launch.protocol import Plan

_HASH_SEED = "1"  # one seed for all commands lets their replays share a warm parent


def hash_seed(env: dict[str, str]) -> str:
    seed = env.get("PYTHONHASHSEED") or _HASH_SEED
    return str(int.from_bytes(os.urandom(4))) if seed == "random" else seed


def record(command: list[str], output: str | None, labels: dict[str, str]) -> int:
    """Record a command. Returns its exit code, which is negative after a signal."""
    project = _settings.find_project()
    settings = _settings.load(project)
    commands.check(command)
    signatures.signing_key(project, settings)
    run_id = store.new_id()
    tape = (
        os.path.realpath(output) if output else os.path.join(store.folder_for_recording(project), run_id + store.SUFFIX)
    )
    name = output or os.path.relpath(tape)
    # An earlier tape waits under another name until the new one is sure to be worth having.
    earlier = f"{tape}.{run_id}.old" if output and check_output(output) else None

    env = start.caller_environment()
    seed = hash_seed(env)
    header: Header = {"id": run_id, "command": command, "labels": labels, **process_info.revision(project)}
    plan: Plan = {"mode": "record", "tape": tape, "name": name, "earlier": earlier, "project": project}
    plan["header"] = header
    plan["uncommitted"] = uncommitted.listing(project, header)

    with start.launch(command, plan, env, {"PYTHONHASHSEED": seed}, meanwhile=_load_writer) as outcome:
        try:
            start.require_start(outcome, command, "recorded")
        except DejarunError:
            _take_back(tape, earlier, made="started" in outcome.heard)
            if -outcome.code in outcome.signals:
                return outcome.code
            raise
        closed = outcome.heard.get("recorded")
        problem = closed["problem"] if closed else None
        others = [_another(argv) for argv in outcome.others]
        if closed and not problem:
            try:
                append_end(tape, settings, env, shell_code(outcome.code), others, closed["end"])
            except (OSError, DejarunError) as error:
                problem = str(error)
        if earlier and not os.path.exists(tape):
            _take_back(tape, earlier, made=False)
            say(f"{name} is still the earlier tape")
            earlier, tape = None, ""
        if earlier and problem:
            say(f"the earlier tape is kept as {earlier}")
        elif earlier:
            with suppress(OSError):
                os.unlink(earlier)
        if closed:
            say(recording_summary(name, closed["steps"], problem, closed["uncaptured"] + others))
        else:
            mend_after_a_kill(tape, settings, env, outcome)
            cause = f" by {ending}" if (ending := _note_signal(tape, settings, outcome)) else ""
            say(f"the program was cut off{cause}, so {name} is incomplete. It holds every step until then.")
        remember_command(tape, project, outcome)
        signatures.sign(tape, project, settings)
    return outcome.code


def mend_after_a_kill(tape: str, settings: _settings.Settings, env: dict[str, str], outcome: start.Outcome) -> None:
    """Finish a rewrite of the tape that was under way, and take off it the secrets that were waiting for one."""
    from dejarun._session import lifecycle
    from dejarun._tape import late_secrets, writer

    try:
        writer.restore(tape, outcome.spare)
        if os.path.isfile(tape) and not holds_no_run(tape):
            late_secrets.after_a_kill(tape, lifecycle.new_redactor(settings, env), outcome.secrets)
    except (OSError, DejarunError) as error:
        say(f"{tape} may hold a secret that was written before it was known as one: {error}")


def remember_command(tape: str, project: str, outcome: start.Outcome) -> None:
    """Have the store vouch for the command of a tape that was just written, and for the code on it."""
    if os.path.isfile(tape):
        if closed := outcome.heard.get("recorded") or outcome.heard.get("replayed"):
            uncommitted.remember(project, closed["marks"])
        with suppress(DejarunError):  # the tape was lost
            header = read_header(tape)
            if not is_request(header):
                vouching.remember(header, project, vouching.Interpreter(**outcome.heard["started"]["interpreter"]))


def _load_writer() -> None:
    """The tape's end needs it, and it takes a while to import."""
    for name in ("dejarun._redaction.redactor", "dejarun._tape.writer"):
        import_module(name)


def _note_signal(tape: str, settings: _settings.Settings, outcome: start.Outcome) -> str | None:
    """The name of the signal that ended the program, if one did. It is put on the tape."""
    from dejarun._redaction.redactor import Redactor
    from dejarun._tape.records import Fact
    from dejarun._tape.writer import Writer

    number = shell_code(outcome.code) - 128  # a wrapper tells of its child's signal as a shell does
    name = next((each.name for each in signal.Signals if each == number), None)
    if name is not None:
        with suppress(OSError, DejarunError), closing(Writer.resume(tape, Redactor(settings))) as writer:
            writer.append(Fact("outcome", "signal", name))
    return name


def _take_back(tape: str, earlier: str | None, made: bool) -> None:
    with suppress(OSError):
        if earlier:
            os.replace(earlier, tape)
        elif made and os.path.isfile(tape):
            os.unlink(tape)


def _another(argv: str) -> dict[str, str | None]:
    return {
        "site": None,
        "what": f"a second Python process of the command: {argv}",
        "cure": "record each Python by itself, or start them all from one Python program",
    }


def append_end(
    tape: str,
    settings: _settings.Settings,
    env: dict[str, str],
    code: int,
    others: list[dict[str, str | None]],
    end: tuple[int, str] | None = None,
) -> None:
    from dejarun._redaction.redactor import Redactor
    from dejarun._tape.records import End, Fact
    from dejarun._tape.writer import Writer

    redactor = Redactor(settings)
    if others:
        redactor.learn_environment(env)
    with closing(Writer.resume(tape, redactor, end)) as writer:
        for n, other in enumerate(others, 2):
            writer.append(Fact("uncaptured", f"python {n}", other))
        writer.append(End(code, time.time_ns() // 1000))
