"""The launcher's side of a replay."""

import os
import signal
from typing import Any, NamedTuple

from dejarun import _settings, _surroundings
from dejarun._errors import DIVERGED
from dejarun._launch import commands, hooking
from dejarun._launch.process import shell_code
from dejarun._tape.reader import read_header


class Replayed(NamedTuple):
    code: int  # what to exit with; negative for a signal
    report: dict[str, Any]
    text: str  # the same for people


def replay(tape: str, command: list[str]) -> Replayed:
    """Replay a tape with `command`, or with the recorded one if that is empty."""
    project = _settings.find_project()
    _settings.load(project)
    header = read_header(tape)
    cwd = prepare = None
    if not command:
        command, cwd = commands.recorded(header, project)
    elif not commands.check(command):
        commands.check_wrapper(command)
        prepare = _fence_wrapper
    env, hidden = _surroundings.start_up_environment(header, hooking.caller_environment())
    plan = {"mode": "replay", "tape": os.path.abspath(tape), "project": project}
    with hooking.launch(command, plan, env, hidden, cwd, prepare) as outcome:
        hooking.require_start(outcome, command, "replayed")
        return _judge(outcome)


def _fence_wrapper(scratch: str) -> None:
    """A wrapper has no hook, so only the kernel can stop it from repeating its side effects."""
    from dejarun._engine import seal_kernel

    seal_kernel.enforce(scratch)


def _judge(outcome: hooking.Outcome) -> Replayed:
    started, closed = outcome.heard["started"], outcome.heard.get("closed")
    last = closed or outcome.heard.get("diverged") or started
    report, text = last["report"] | {"seal": started["seal"]}, last.get("text", "")
    if report["verdict"] != "diverged" and (why := _ending_differs(outcome)):
        report |= {"verdict": "diverged", "divergence": {"step": None, "site": None, "message": why}}
        text = f"Replay diverged at its end: {why}\n\nNothing was called live."
    interrupted = -outcome.code in outcome.signals
    return Replayed(DIVERGED if report["verdict"] == "diverged" and not interrupted else outcome.code, report, text)


def _ending_differs(outcome: hooking.Outcome) -> str | None:
    """What only the launcher can see."""
    recorded, code = outcome.heard["started"]["exit_code"], shell_code(outcome.code)
    if outcome.others:
        return f"the command started a second Python, which is not on the tape and was not run: {outcome.others[0]}"
    if "closed" not in outcome.heard:
        how = f"was killed ({signal.strsignal(-outcome.code)})" if outcome.code < 0 else f"exited with {code}"
        name = outcome.heard["started"]["signal"]
        cause = f". The tape is incomplete: its recording was cut short by {name}" if name else ""
        return f"the program {how} before the replay was over{cause}"
    if code != recorded:
        return f"the program exited with {code}, and the recording with {recorded}"
    return None
