"""Runs a replay that nobody watches: no terminal, no output, and a time limit. Any thread may do this."""

import select
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from dejarun._errors import DejarunError
from dejarun._launch.supervise import kill_all

_LOOK_EVERY = 0.01  # seconds


class TimedOut(DejarunError):
    """The program was killed, because it had not ended in time."""


class Unattended(ABC):
    """What `start.launch` needs of a child. It is killed when the block ends."""

    def __init__(self, timeout: float | None) -> None:
        self.signals: set[int] = set()
        self.deadline: float | None = None
        self._timeout = timeout
        self._pids: list[int] = []

    def __enter__(self) -> "Unattended":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pids:
            kill_all(self._pids)
            while self._poll(None) is None:
                pass

    def adopt(self, pid: int) -> None:
        self._pids.append(pid)

    def wait(self, pipe: int, on_readable: Callable[[], object]) -> int:
        """Returns the exit code, or minus the signal that killed it. Raises `TimedOut`."""
        started = time.monotonic()
        while (code := self._poll(pipe)) is None:
            on_readable()
            now = time.monotonic()
            if self.deadline is not None and now > self.deadline:
                kill_all(self._pids)
            elif self._timeout is not None and now > started + self._timeout and self.deadline is None:
                raise TimedOut(f"timed out: the replay had not ended after {self._timeout:g} s")
        self._pids.clear()
        return code

    @abstractmethod
    def _poll(self, pipe: int | None) -> int | None:
        """The exit code, if it has ended. Waits briefly, or until `pipe` can be read."""


class Fresh(Unattended):
    """A new process."""

    def __init__(
        self,
        timeout: float | None,
        command: list[str],
        env: dict[str, str],
        cwd: str | None,
        prepare: Callable[[], object] | None,
    ) -> None:
        super().__init__(timeout)
        self._process = spawn(command, env, cwd, prepare)
        self.adopt(self._process.pid)

    def _poll(self, pipe: int | None) -> int | None:
        select.select([] if pipe is None else [pipe], [], [], _LOOK_EVERY)
        return self._process.poll()


def spawn(
    command: list[str],
    env: dict[str, str],
    cwd: str | None,
    prepare: Callable[[], object] | None = None,
    keep: tuple[int, ...] = (),
) -> "subprocess.Popen[bytes]":
    null = subprocess.DEVNULL
    try:
        return subprocess.Popen(
            command, env=env, cwd=cwd, stdin=null, stdout=null, stderr=null, preexec_fn=prepare, pass_fds=keep
        )
    except OSError as error:
        raise DejarunError(f"cannot start {command[0]}: {error.strerror or error}") from error
