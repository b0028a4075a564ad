"""Gives a command the hook, and collects what the hook says.

`protocol.py` has what they say. A named pipe works through wrappers that close descriptors, and on a full disk.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from dejarun._engine.paths import HOOK, libraries
from dejarun._errors import DejarunError
from dejarun._launch.supervise import Child
from dejarun._session.scratch import make_scratch, remove_scratch

if TYPE_CHECKING:
    from dejarun._launch.protocol import Heard, Plan

_GRACE = 3.0  # seconds that a program may go on after its first divergence


class Outcome(NamedTuple):
    code: int  # negative after a signal
    signals: set[int]  # what the launcher was sent
    heard: Heard
    others: list[str]  # the command lines of further Pythons
    secrets: Sequence[dict[str, list[str]]] = ()  # what the tape's sweeper handed over
    spare: str = ""  # where a sealed run drafts its tape


class Running(Protocol):
    signals: set[int]
    deadline: float | None

    def adopt(self, pid: int) -> None: ...

    def wait(self, pipe: int, on_readable: Callable[[], object]) -> int: ...


def caller_environment() -> dict[str, str]:
    """The environment as we were given it: in the C locale, Python has since set LC_CTYPE."""
    env = dict(os.environ)
    if env.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
            del env["LC_CTYPE"]
            if given:
                env["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return env


@contextmanager
def launch(
    command: list[str],
    plan: Plan,
    env: dict[str, str],
    hidden: dict[str, str],
    cwd: str | None = None,
    prepare: Callable[[str], object] | None = None,
    start: Callable[..., AbstractContextManager[Running]] | None = None,
    meanwhile: Callable[[], object] = object,
) -> Iterator[Outcome]:
    """Run `command` to its end. Signals cannot interrupt the block, where the caller finishes the job.

    Args:
        hidden: Variables for the interpreter's start-up, which the program does not see.
        prepare: Runs in the child before the command, and is given the scratch folder.
        start: Makes the child, in place of one that shares our terminal.
        meanwhile: Runs while the child starts.
    """
    scratch = make_scratch()
    try:
        plan, env = hooked(plan, env, hidden, scratch)
        in_child = None if prepare is None else lambda: prepare(scratch)
        start = start or partial(Child, abandon=lambda: remove_scratch(scratch))
        with listening(plan) as listen, start(command, env, cwd, in_child) as child:
            meanwhile()
            yield listen(child)
    finally:
        remove_scratch(scratch)


def hooked(plan: Plan, env: dict[str, str], hidden: dict[str, str], scratch: str) -> tuple[Plan, dict[str, str]]:
    """The whole plan, and the environment that carries it."""
    pipe, token = os.path.join(scratch, "pipe"), os.path.join(scratch, "token")
    os.mkfifo(pipe)
    os.close(os.open(token, os.O_CREAT | os.O_WRONLY))
    hidden = hidden | {"PYTHONPATH": os.pathsep.join(filter(None, [HOOK, env.get("PYTHONPATH")]))}
    changes = {name: [value, env.get(name)] for name, value in hidden.items()}
    plan = plan | {"hook": HOOK, "pipe": pipe, "token": token, "scratch": scratch, "changes": changes}
    plan["spare"] = os.path.join(scratch, "spare")
    plan["launcher_prefix"], plan["launcher_path"] = sys.prefix, os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return plan, env | hidden | {"_DEJARUN_PLAN": json.dumps(plan | {"libraries": libraries()})}


@contextmanager
def listening(plan: Plan) -> Iterator[Callable[[Running], Outcome]]:
    """Open the hook's pipe. Gives a function that hears a child out."""
    with open(os.open(plan["pipe"], os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as messages:

        def listen(child: Running) -> Outcome:
            listener = _Listener(child, messages.readall)
            code = child.wait(messages.fileno(), listener.hear)
            listener.hear()
            return Outcome(code, child.signals, listener.heard, listener.others, listener.secrets, plan["spare"])

        yield listen


def require_start(outcome: Outcome, command: list[str], verb: str) -> None:
    """Raise `DejarunError` unless the hook reported in and the program began."""
    if trouble := outcome.heard.get("trouble"):
        raise DejarunError(trouble["message"])
    if "started" not in outcome.heard:
        raise DejarunError(
            f"nothing was {verb}: {command[0]} ended without starting a Python that loads dejarun's hook.\n"
            "  The command must run CPython, without -I, -E or -S, and must not clear or replace PYTHONPATH."
        )


class _Listener:
    def __init__(self, child: Running, read: Callable[[], bytes | None]) -> None:
        self.heard: Heard = {}
        self.others: list[str] = []
        self.secrets: list[dict[str, list[str]]] = []
        self._child, self._read, self._partial = child, read, b""

    def hear(self) -> None:
        *lines, self._partial = (self._partial + (self._read() or b"")).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # torn by a kill
                self._take(json.loads(line))

    def _take(self, message: Any) -> None:
        event = message["event"]
        if event == "another":
            self.others.append(message["argv"])
        elif event == "secrets":
            self.secrets.append(message)
        elif event in ("paused", "resumed"):  # in a debugger, after a divergence
            self._child.deadline = None if event == "paused" else time.monotonic() + _GRACE
        elif cast(dict[str, Any], self.heard).setdefault(event, message) is not message:
            return
        elif event == "started":
            self._child.adopt(message["pid"])
        elif event == "diverged" and not message["debugging"]:
            self._child.deadline = time.monotonic() + _GRACE
