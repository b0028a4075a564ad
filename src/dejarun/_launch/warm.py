"""The launcher's side of a warm parent: a Python that has imported a program's libraries, and forks for each tape.

Importing early could change what a program does. So a plain replay counts only if it reproduces its tape. A fork cannot
be checked in that way, nor be made again, so a parent serves forks only after it has reproduced a tape as its proof.
"""

import json
import os
import select
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from dejarun._engine.changes import Changes
from dejarun._errors import DejarunError
from dejarun._launch import commands, start
from dejarun._launch.protocol import Learned, Plan
from dejarun._launch.unattended import Unattended, spawn
from dejarun._session.scratch import make_scratch, remove_scratch

_PATIENCE = 120.0  # seconds for the libraries to be imported
_LOST = "the run was lost when its parent process ended. It was not made again, since it may have made live calls."


class Unfit(Exception):
    """This parent cannot replay that tape, and nothing was live. A new process must."""


def key(
    command: list[str], changes: Changes, env: dict[str, str], hidden: dict[str, str], cwd: str | None
) -> str | None:
    """Replays with equal keys differ only in what a forked child can change. None if this one needs a new process."""
    invocation = commands.direct(command)
    if invocation is None or invocation.how not in ("script", "-m") or not hasattr(os, "fork"):
        return None
    # With these live, a program acts without a call that could be checked first, and so may a library's import.
    if changes.reorder is not None or not {"all", "file"}.isdisjoint(changes.live):
        return None
    program = command[: len(command) - len(invocation.arguments)]
    return json.dumps([program, changes.is_fork, changes.goes_live, changes.env, env, hidden, cwd], sort_keys=True)


class Parent:
    """Starts on first use.

    Args:
        plan: That of a run in a new process. The libraries are imported within such a run of its tape.
        learned: What that run imported and compiled.
        proof: For a parent of forks, the plan and command of the replay that it has yet to reproduce.
    """

    def __init__(self, plan: Plan, learned: Learned, proof: tuple[Plan, list[str]] | None = None) -> None:
        self.proof = proof
        self.strikes = 0  # replays in a row that only a new process reproduced
        self._is_fenced = not Changes(**plan["wanted"]).is_fork
        self._first: dict[str, object] = {"tape": plan["tape"], "project": plan["project"], "learned": learned}
        self._first["wanted"] = {} if self._is_fenced else plan["wanted"]
        self._scratch: str | None = None
        self._unread = b""
        self.broken = False

    def _start(self, command: list[str], env: dict[str, str], hidden: dict[str, str], cwd: str | None) -> str:
        self._scratch = scratch = make_scratch()
        self._line, theirs = socket.socketpair()
        with theirs:
            plan = Plan(mode="replay", fork_server=theirs.fileno(), unattended=True)
            _, env = start.hooked(plan, env, hidden, scratch)
            self._process = spawn(command, env, cwd, keep=(theirs.fileno(),))
        self._say(self._first)
        if self.hear(None, _PATIENCE) is None:
            raise self._break()
        return scratch

    def _break(self) -> Unfit:
        self.broken = True
        self._process.kill()
        return Unfit()

    def _say(self, message: dict[str, object]) -> None:
        try:
            self._line.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            raise self._break() from None

    def hear(self, pipe: int | None, patience: float) -> int | None:
        """The parent's next number, or None if `pipe` can be read first, or patience runs out."""
        if b"\n" not in self._unread:
            line = self._line.fileno()
            if line not in select.select([line, *filter(None, [pipe])], [], [], patience)[0]:
                return None
            try:
                data = self._line.recv(64)
            except OSError:
                data = b""
            if not data:
                raise self._break()
            self._unread += data
        number, _, self._unread = self._unread.partition(b"\n")
        return int(number)

    @contextmanager
    def launch(
        self,
        timeout: float | None,
        command: list[str],
        plan: Plan,
        env: dict[str, str],
        hidden: dict[str, str],
        cwd: str | None,
    ) -> Iterator[start.Outcome]:
        """As `start.launch`. Raises `Unfit`."""
        if self.broken:
            raise Unfit
        scratch = os.path.join(self._scratch or self._start(command, env, hidden, cwd), os.urandom(8).hex())
        os.mkdir(scratch)
        try:
            output = written = plan.get("fork")
            if output and self._is_fenced:  # its children can write only within its folder
                written = os.path.join(scratch, "replay.tape")
            plan, _ = start.hooked(plan | {"fork": written}, env, hidden, scratch)
            invocation = commands.direct(command)
            assert invocation is not None
            with start.listening(plan) as listen:
                self._say({"plan": plan, "arguments": invocation.arguments})
                try:
                    with _Forked(timeout, self) as child:
                        outcome = listen(child)
                except Unfit:
                    if Changes(**plan["wanted"]).goes_live:
                        raise DejarunError(_LOST) from None
                    raise
            if "unfit" in outcome.heard and not outcome.heard["unfit"].get("has_acted"):
                raise Unfit
            if output and written and written != output and os.path.exists(written):
                shutil.move(written, output)
            yield outcome
        finally:
            remove_scratch(scratch)

    def close(self) -> None:
        if self._scratch is not None:
            self._process.kill()
            self._process.wait()
            self._line.close()
            remove_scratch(self._scratch)
            self._scratch, self.broken = None, True


class _Forked(Unattended):
    def __init__(self, timeout: float | None, parent: Parent) -> None:
        super().__init__(timeout)
        self._parent = parent
        while (pid := parent.hear(None, _PATIENCE)) is None:
            pass
        self.adopt(pid)

    def _poll(self, pipe: int | None) -> int | None:
        return self._parent.hear(pipe, 0.1)
