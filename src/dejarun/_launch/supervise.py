"""Runs one child so that it cannot tell that a launcher stands above it.

The child shares our process group, and so the terminal. A signal sent to the group reaches it without our help,
and one sent to us alone must be passed on. Nothing in a signal says which it was, so a witness, a third member
of the group that nobody would signal by itself, is asked whether it got the signal too. The witness also ends
the child if we are killed.
"""

import gc
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from dejarun._errors import DejarunError

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_OUR_OWN = ("KILL", "STOP", "CHLD", "SEGV", "BUS", "FPE", "ILL", "TRAP", "SYS", "PIPE", "XFSZ")
_RELAYED = {int(n) for n in signal.valid_signals()} - {getattr(signal, f"SIG{name}") for name in _OUR_OWN}
_SPREAD = 0.02  # seconds for a signal to reach the witness, from a sender that goes through the group one by one


class Child:
    """A running command. Use it as a context manager: signals are relayed, or held, until the block ends.

    Args:
        prepare: Runs in the child, before the command.
        abandon: Runs in the witness if the launcher is killed.
    """

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        cwd: str | None,
        prepare: Callable[[], object] | None,
        abandon: Callable[[], object],
    ) -> None:
        self.signals: set[int] = set()  # all that we were sent
        self.deadline: float | None = None  # when to kill it, on the monotonic clock
        self._pids: list[int] = []
        self._suspending = False
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED | {signal.SIGCHLD})
        self._handlers = {int(signal.SIGCHLD): signal.signal(signal.SIGCHLD, _wake)}
        self._witness = _Witness(abandon)
        try:
            self.pid = _spawn(command, env, cwd, prepare, self._mask, self._witness)
        except BaseException:
            self.__exit__()
            raise
        self._pids.append(self.pid)
        self._handlers |= {number: signal.signal(number, _wake) for number in _RELAYED}

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._witness.dismiss()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def adopt(self, pid: int) -> None:
        """Whenever the child is killed, kill this descendant too."""
        self._pids.append(pid)
        self._witness.guard(pid)

    def wait(self, pipe: int, on_readable: Callable[[], object]) -> int:
        """Relay signals until the child ends. Returns its exit code, or minus the signal that killed it."""
        arrivals, writing = os.pipe()
        os.set_blocking(writing, False)
        previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _RELAYED | {signal.SIGCHLD})
        try:
            while True:
                left = None if self.deadline is None else max(0.0, self.deadline - time.monotonic())
                ready = select.select([arrivals, pipe], [], [], left)[0]
                if pipe in ready:
                    on_readable()
                if left == 0:
                    self.deadline = None
                    kill_all(self._pids)
                if arrivals in ready:
                    for number in os.read(arrivals, 256):
                        if number in _RELAYED:
                            self._relay(number)
                pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
                if pid and not os.WIFSTOPPED(status):
                    return os.waitstatus_to_exitcode(status)
                if pid and (self._suspending or os.WSTOPSIG(status) in _STOPS):
                    self._stop(os.WSTOPSIG(status))
        finally:
            signal.set_wakeup_fd(previous)
            os.close(arrivals)
            os.close(writing)

    def _relay(self, number: int) -> None:
        self.signals.add(number)
        if number in _STOPS or number == signal.SIGCONT:
            self._suspending = number in _STOPS
        with suppress(OSError):
            if not self._witness.saw(number) or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)

    def _stop(self, number: int) -> None:
        """Stop as the child has, so that the shell takes the terminal back."""
        if number == signal.SIGSTOP:
            os.kill(os.getpid(), number)
            return
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, _wake)


def _wake(*_: object) -> None:
    """Does nothing: the signal's number arrives on the wake-up pipe."""


def kill_all(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class _Witness:
    def __init__(self, abandon: Callable[[], object]) -> None:
        questions, self._ask = os.pipe()
        self._hear, answers = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for descriptor in (self._ask, self._hear, *{0, 1, 2} - {questions, answers}):
                    with suppress(OSError):
                        os.close(descriptor)
                self._serve(questions, answers)
                abandon()
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    @staticmethod
    def _serve(questions: int, answers: int) -> None:
        """Returns once the launcher has died. Signals stay blocked here, so they wait to be asked about."""
        with suppress(OSError), open("/proc/self/comm", "w") as name:
            name.write("signal-witness")  # or `pkill dejarun` would look like a signal to the group
        pids = []
        with suppress(OSError):
            while question := os.read(questions, 8):
                number = int.from_bytes(question, signed=True)
                if number > 0:
                    pids.append(number)
                    continue
                if -number not in signal.sigpending():
                    time.sleep(_SPREAD)
                if seen := -number in signal.sigpending():
                    signal.sigwait([-number])
                os.write(answers, bytes([seen]))
        kill_all(pids)

    def guard(self, pid: int) -> None:
        with suppress(OSError):
            os.write(self._ask, pid.to_bytes(8, signed=True))

    def saw(self, number: int) -> bool:
        try:
            os.write(self._ask, (-number).to_bytes(8, signed=True))
            return os.read(self._hear, 1) == b"\1"
        except OSError:
            return False

    def dismiss(self) -> None:
        kill_all([self._pid])
        os.waitpid(self._pid, 0)
        os.close(self._ask)
        os.close(self._hear)


def _spawn(
    command: list[str],
    env: dict[str, str],
    cwd: str | None,
    prepare: Callable[[], object] | None,
    mask: set[int] | set[int | signal.Signals],
    witness: _Witness,
) -> int:
    failures, failure = os.pipe()  # closed by a successful exec
    pid = os.fork()
    if pid == 0:
        try:
            witness.guard(os.getpid())
            if cwd is not None:
                os.chdir(cwd)
            if prepare is not None:
                prepare()
            # Undo what Python did to this process when it started.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(command[0], command, env)
        except BaseException as error:
            os.write(failure, (getattr(error, "strerror", None) or repr(error)).encode(errors="replace"))
        finally:
            os._exit(127)
    os.close(failure)
    with open(failures, "rb") as pipe:
        why = pipe.read().decode(errors="replace")
    if why:
        os.waitpid(pid, 0)
        raise DejarunError(f"cannot start {command[0]}: {why}")
    return pid


def shell_code(code: int) -> int:
    """An exit code as a shell shows it, and as a tape stores it: 128 + N after signal N."""
    return code if code >= 0 else 128 - code


def exit_like(code: int) -> int:
    """Die of signal `-code` if `code` is negative. Otherwise return it."""
    gc.freeze()  # the interpreter is about to end, and would walk all that it holds
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the program's
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    return shell_code(code)
