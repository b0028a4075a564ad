"""The debugger's own input and output, and hiding what the program prints a second time."""

import fcntl
import posix
import sys
from contextlib import suppress
from typing import Any

from dejarun._boundaries.subprocess.output import write_all
from dejarun._debugger.suspend_run import flush
from dejarun._engine import context

_HIGH_DESCRIPTOR = 200


def is_terminal() -> bool:
    """Whether `input` would edit lines on the terminal."""
    return sys.stdin is sys.__stdin__ and sys.stdout is sys.__stdout__ and posix.isatty(0) and posix.isatty(1)


class Console:
    """Reads the real standard input, and writes to standard error."""

    def __init__(self) -> None:
        self._stdout = sys.stdout

    def readline(self) -> str:
        """A byte at a time: the rest is for the program, or for the replay that follows `back`."""
        raw = getattr(getattr(sys.__stdin__, "buffer", None), "raw", None)
        line = b""
        with suppress(OSError):
            while not line.endswith(b"\n") and (byte := posix.read(0, 1) if raw is None or raw.closed else raw.read(1)):
                line += byte
        return line.decode(errors="replace")

    def write(self, text: str) -> int:
        if context.here() is not None:  # pdb makes this `sys.stdout` for a while, and other threads may print
            return self._stdout.write(text)
        write_all(2, text.encode(errors="backslashreplace"))
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


class Curtain:
    """Discards standard output and error until it is lifted."""

    def __init__(self) -> None:
        self._kept: dict[int, int] = {}
        self._terminals: list[Any] = []
        nowhere = posix.open("/dev/null", posix.O_WRONLY)
        for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
            if stream is None:
                continue
            if stream.isatty():  # the program must choose its colours as before
                self._terminals.append(raw := getattr(stream.buffer, "raw", stream.buffer))
                raw.isatty = lambda: True  # type: ignore[method-assign]
            self._kept[descriptor] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            posix.dup2(nowhere, descriptor)
        posix.close(nowhere)

    def lift(self) -> None:
        flush()
        while self._kept:
            descriptor, kept = self._kept.popitem()
            posix.dup2(kept, descriptor)
            posix.close(kept)
        while self._terminals:
            del self._terminals.pop().isatty
