"""The launcher's side of a replay."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun import _settings
from dejarun._engine.changes import Changes
from dejarun._errors import DIVERGED, DejarunError, say
from dejarun._launch import commands, record, restarts, serving, start, vouching
from dejarun._launch.supervise import shell_code
from dejarun._session import process_info, signatures, uncommitted
from dejarun._session.output_paths import check_output
from dejarun._tape import store
from dejarun._tape.header import Header, is_request, read_header, require_replayable

if TYPE_CHECKING:
    from dejarun._engine.replay.report import Finding, Report
    from dejarun._launch.protocol import Plan, RecordedCode


class Replayed(NamedTuple):
    code: int  # what to exit with; negative for a signal
    report: Report
    text: str  # the same for people
    tape: str | None = None  # what the replay was written to, if it was
    other_software: tuple[str, ...] = ()  # how Python and the packages differ from the recording's


def replay_as_recorded(
    tape: str, command: list[str], changes: dict[str, Any], output: str | None, **debugger: Any
) -> Replayed:
    """As `replay`, on the code that made the tape, and in its environment if that has been made."""
    from dejarun._engine.replay.messages import printable
    from dejarun._launch.at_recorded import environments, rebuilding
    from dejarun._tape.reader import read

    recording = read(tape)
    require_replayable(recording.header)
    if not is_request(recording.header) and (recording.header.get("block") or not command):
        commands.require_command(recording.header)
    with rebuilding.rebuilt(recording, _settings.find_project(), is_trusted=bool(command)) as code:
        environment = environments.Environment(recording, code["distributions"])
        del recording
        python = None if command else environment.interpreter()
        replayed = replay(tape, command, changes, output, code=code, python=python, **debugger)
    if not replayed.other_software or python:
        return replayed
    then = f"name {environment.python} after --" if command else "replay again"
    advice = f"Make the recorded environment with this command, and {then}"
    said = printable(f"{'; '.join(replayed.other_software)}.\n{advice}:\n  {environment.command()}")
    return replayed._replace(text=f"{replayed.text}\n\nThe environment is not the recording's: {said}")


def replay(
    tape: str,
    command: list[str],
    changes: dict[str, Any],
    output: str | None,
    *,
    break_: int | str | None = None,
    debugpy: int | None = None,
    expressions: Sequence[str] = (),
    launch: Callable[..., AbstractContextManager[start.Outcome]] = start.launch,
    code: RecordedCode | None = None,
    python: str | None = None,
    typed: Sequence[str] = (),
) -> Replayed:
    """Replay a tape with `command`, or with the recorded one if that is empty.

    Args:
        changes: The keywords of `validate.resolve`. A fork is written to `output`, or else to the store.
        break_: The step at which the debugger opens, or "error".
        expressions: What to print there, in place of opening it.
        debugpy: The port on which to wait for an editor.
        code: A copy of the recorded code, to run in place of the project's.
        python: The interpreter for a command that is not given, in place of the usual one.
        typed: The flags that `changes` came from.
    """
    project = _settings.find_project()
    settings = _settings.load(project)
    require_replayable(header := read_header(tape))
    if variables := _set_by_command(tape, command):
        changes = changes | {"env": variables | changes.get("env", {})}
    wanted = _resolved(tape, changes)._replace(typed=list(typed)) if changes else Changes()
    source = project if code is None else code["project"]
    plan: Plan = {"mode": "replay", "tape": os.path.abspath(tape), "project": source, "wanted": wanted._asdict()}
    plan["trusted"] = bool(command)
    cwd = prepare = None
    python_path: tuple[str, ...] = ()
    may_be_a_wrapper = bool(command) and not is_request(header)
    if code is not None:
        from dejarun._launch.at_recorded import redirecting

        plan["recorded_code"] = code
        command = redirecting.command(code, command, os.getcwd())
        os.makedirs(cwd := redirecting.in_the_copy(code, os.getcwd()), exist_ok=True)
    if is_request(header):
        from dejarun._launch import entries

        plan["each"] = entries.locate(tape, header, source, wanted.entry, plan["trusted"])
        command, cwd = serving.replay_command(header, source, command)
    elif not command:
        command, cwd, python_path, may_be_a_wrapper = vouching.start_of(header, project, settings, code)
        if code is not None:
            command = redirecting.command(code, command, os.path.join(project, header["cwd"]))
    if python is not None and not may_be_a_wrapper:
        command = [python, *command[1:]]
    if may_be_a_wrapper and not commands.check(command):
        commands.check_wrapper(command)
        prepare = _fence_for(command, wanted)
    env, hidden = process_info.start_up_environment(header, start.caller_environment())
    for name, value in wanted.env.items():  # for what reads them outside Python, and for live children
        env.pop(name, None)
        env |= {} if value is None else {name: value}
    if python_path:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*python_path, env.get("PYTHONPATH")]))
    plan |= restarts.plan(tape, break_, debugpy, expressions)
    fork = None
    if output or wanted.is_fork:
        run_id = store.new_id()
        fork = plan["fork"] = _place_for_fork(tape, output) if output else store.path_for(project, run_id)
        plan["header"] = {"id": run_id, "command": command, **_revision(header, project, code)}
        if "each" in plan:
            plan["header"]["each"] = plan["each"]
        if code is None:  # a suite's tapes are many, and are committed with their code
            plan["uncommitted"] = uncommitted.listing(project, plan["header"], with_text=launch is start.launch)
    with restarts.last_run(lambda plan: launch(command, plan, env, hidden, cwd, prepare), plan) as outcome:
        start.require_start(outcome, command, "replayed")
        replayed = judge(outcome, wanted.is_fork, tape)
        replayed = replayed._replace(other_software=tuple(outcome.heard["started"]["other_software"]))
        if fork is None:
            return replayed
        if (closed := outcome.heard.get("replayed")) is None:
            record.mend_after_a_kill(fork, settings, env, outcome)
        elif lost := closed["lost"]:
            return replayed._replace(text=f"{replayed.text}\nIts tape was lost: {lost}")
        if replayed.report["verdict"] not in ("diverged", "stopped"):
            record.append_end(fork, settings, env, shell_code(outcome.code), [])
        if launch is start.launch:  # else it is a trial of a suite
            record.remember_command(fork, project, outcome)
            signatures.sign(fork, project, settings)
        return replayed._replace(tape=fork, report=replayed.report | {"tape": fork})


def _revision(parent: Header, project: str, code: RecordedCode | None) -> Header:
    """Where the code of a replay comes from."""
    if code is None:
        return process_info.revision(project)
    return {"commit": parent.get("commit"), "dirty": parent.get("dirty")}


def _resolved(tape: str, changes: dict[str, Any]) -> Changes:
    from dejarun._analysis import Tape
    from dejarun._fork import validate

    return validate.resolve(Tape(tape), **changes)


def _set_by_command(tape: str, command: list[str]) -> dict[str, str | None]:
    """The taped variables that `env NAME=VALUE ...` changes. Keys and addresses are the caller's in any case."""
    if not command or os.path.basename(command[0]) != "env":
        return {}
    from dejarun._fork import credentials, variables
    from dejarun._tape.reader import read

    given, taped = variables.given_to_env(command), read(tape).facts.get("env", {})
    own = credentials.from_caller(taped, {name: value or "" for name, value in given.items()})
    return {name: value for name, value in given.items() if taped.get(name, value) != value and name not in own}


def _place_for_fork(parent: str, output: str) -> str:
    if check_output(output):
        if os.path.samefile(parent, output):
            raise DejarunError(f"{output} is the tape that is being replayed. Give -o another file.")
        say(f"replacing the tape {output}")
    return os.path.realpath(output)


def _fence_for(wrapper: list[str], wanted: Changes) -> Callable[[str], None] | None:
    """What seals a wrapper. Raises `DejarunError` if nothing can, and no flag lets it do its work again."""
    from dejarun._seal import kernel

    named = set(wanted.named)
    if not named and kernel.can_enforce():
        return _fence_wrapper
    if commands.only_launches(wrapper) or not named.isdisjoint(("process", "all")):
        return None
    why = "a fork that goes live cannot seal it" if named else "the kernel here has no fence to seal it"
    raise DejarunError(
        f"{wrapper[0]} was not run, since {why}, and it would repeat whatever it does besides starting Python.\n"
        "  Name the interpreter instead: dejarun replay TAPE -- python agent.py"
    )


def _fence_wrapper(scratch: str) -> None:
    """A wrapper has no hook, so only the kernel can stop it from repeating its side effects."""
    from dejarun._boundaries.files import older
    from dejarun._seal import kernel

    for fd in older.inherited():
        older.disconnect(fd, scratch)
    kernel.enforce(scratch)


def judge(outcome: start.Outcome, is_fork: bool, tape: str = "TAPE") -> Replayed:
    started, closed = outcome.heard["started"], outcome.heard.get("replayed")
    if "quit" in outcome.heard and "diverged" not in outcome.heard:
        report = outcome.heard["quit"]["report"] | {"verdict": "stopped", "seal": started["seal"]}
        return Replayed(1, report, "the debugger was quit, so the rest of the tape was not replayed")
    last = closed or outcome.heard.get("diverged")
    report, text = (last or started)["report"] | {"seal": started["seal"]}, last["text"] if last else ""
    if report["verdict"] != "diverged" and (finding := _ending_differs(outcome, is_fork)):
        from dejarun._engine.replay import messages

        report |= {"verdict": "diverged", "divergence": finding}
        text = messages.of_late_divergence(finding, is_fork, is_fenced="hook" not in started["seal"].values())
        lines = [text, *messages.recorded_at(started["commit"])]
        text = "\n".join(lines + [messages.as_recorded(tape)] * bool(closed and closed["could_go_back"]))
    interrupted = -outcome.code in outcome.signals
    return Replayed(DIVERGED if report["verdict"] == "diverged" and not interrupted else outcome.code, report, text)


def _ending_differs(outcome: start.Outcome, is_fork: bool) -> Finding | None:
    """The divergence that only the launcher can see, if there is one."""
    recorded, code = outcome.heard["started"]["exit_code"], shell_code(outcome.code)
    if not outcome.others and "replayed" in outcome.heard and (code == recorded or recorded is None or is_fork):
        return None
    from dejarun._engine.replay.report import plain_finding

    if outcome.others:
        summary = f"the command started a second Python, which is not on the tape and was not run: {outcome.others[0]}"
        return plain_finding("ending", "a second Python", summary)
    if "replayed" not in outcome.heard:
        how = f"was killed ({signal.strsignal(-outcome.code)})" if outcome.code < 0 else f"exited with {code}"
        name = outcome.heard["started"]["signal"]
        cause = f". The tape is incomplete: its recording was cut short by {name}" if name else ""
        summary = f"the program {how} before the replay was over{cause}"
        return plain_finding("incomplete" if name else "ending", "the end", summary)
    finding = plain_finding(
        "ending", "the exit code", f"the program exited with {code}, and the recording with {recorded}"
    )
    finding["differences"].append({"path": "exit code", "recorded": recorded, "now": code})
    return finding
