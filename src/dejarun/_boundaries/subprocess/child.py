"""One child process, as the program knows it."""

import os
import posix
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries.subprocess.output import Output, Relay, write_all
from dejarun._engine.run import Run
from dejarun.ext import PLAIN, Call, Codec, Lane, NotOnTape, here


class Child:
    """A step that lasts as long as the process.

    Attributes:
        is_real: False in a replay, where `pid` may be that of any process on the machine.
        status: The return code, once the program has been told it.
    """

    def __init__(self, lane: Lane, call: Call) -> None:
        self.run = lane.run
        self.crossing = lane.begin(call)
        self.pid = 0
        self.is_real = self.crossing.origin == "live"
        self.status: int | None = None
        self.kept: list[str] = []  # the kinds of the descriptors of the program's own making that lead to it
        self.relay = Relay(lane.run.state(Output))
        self._starter = lane
        self._told: set[int] = set()

    def start(self, live: Callable[[], int]) -> None:
        """Start the child. `live` starts the real process and returns its id."""

        def start() -> int:
            try:
                return live()
            finally:
                self.relay.close()

        self.started(self.crossing.answer("start", start, last=lambda _: False))

    def started(self, pid: int) -> None:
        self.pid = pid
        self.run.state(Children).by_pid[pid] = self
        self.relay.start(str(pid))

    def lane(self) -> Lane | None:
        """The current lane, if it is of this child's run."""
        lane = here()
        return lane if lane is not None and lane.run is self.run else None

    def ask(self, op: str, live: Callable[[], Any], codec: Codec[Any] = PLAIN, **how: Any) -> Any:
        """An answer to the current lane alone, since one thread may wait while another polls."""
        return self.crossing.answer(self._of_this_lane(op), live, codec, **how)

    def _of_this_lane(self, op: str) -> str:
        lane = self.lane() or self._starter
        return op if lane is self._starter else f"{op} in lane {lane.n}"

    def wait(self, live: Callable[[], int | None], forever: bool) -> int | None:
        """Wait or poll. `live` returns the return code, or None if the child still runs."""
        asker = (self.lane() or self._starter).n
        if not forever and self.status is None:
            self.crossing.allow_a_poll(self._of_this_lane("exit"), None)
        while asker not in self._told:
            try:
                status = self.ask("exit", live, last=lambda code: code is not None, optional=self.status is not None)
            except NotOnTape:
                break
            if status is not None:
                self._told.add(asker)
                self.ended(status)
            elif not forever:
                return None
        return self.status

    def ended(self, status: int) -> None:
        self.status = status
        self.relay.catch_up()

    def signal(self, number: int, live: Callable[[], object]) -> None:
        self.crossing.send("signal", int(number), lambda: None)
        self.ask("signalled", lambda: live() and None)


class Pipe:
    """The program's end of a pipe to a child. It is a real descriptor in a replay too, with nothing behind it."""

    def __init__(self, child: Child, name: str, fd: int) -> None:
        self.child, self.name, self.fd = child, name, fd
        self.identity = posix.fstat(fd)
        self._ahead = b""  # redaction may have made a piece longer than the read that asks for it
        self._ended = False

    def read(self, size: int) -> bytes:
        if self.child.lane() is None:
            return posix.read(self.fd, size)
        while size and not self._ahead and not self._ended:
            piece = self.child.crossing.answer(self.name, lambda: posix.read(self.fd, size) or None)
            self._ahead, self._ended = piece or b"", piece is None
        piece, self._ahead = self._ahead[:size], self._ahead[size:]
        return piece

    def write(self, data: bytes) -> int:
        child = self.child
        if child.lane() is None:
            return posix.write(self.fd, data) if child.is_real else len(data)
        if not os.get_blocking(self.fd):
            written: int = child.crossing.answer("written", lambda: posix.write(self.fd, data))
            child.crossing.send(self.name, data[:written])
            return min(written, len(data))
        child.crossing.send(self.name, data, lambda: None)
        with suppress(NotOnTape):  # the same bytes, in more pieces
            child.ask("written", lambda: write_all(self.fd, memoryview(data)), optional=True)
        return len(data)


class Pair:
    """The two ends of a pipe or a pseudo-terminal that the program made.

    Attributes:
        child: The forked child that may have kept one of them.
        recorded: Their numbers in the recording.
    """

    def __init__(self, kind: str, ends: tuple[int, int], recorded: tuple[int, ...]) -> None:
        self.kind, self.ends, self.recorded = kind, ends, recorded
        self.child: Child | None = None
        self._identities = [posix.fstat(end) for end in ends]

    def is_open(self, end: int) -> bool:
        """Whether the program still has this end, and has not closed it or put its number to another use."""
        try:
            return os.path.samestat(posix.fstat(end), self._identities[self.ends.index(end)])
        except OSError:
            return False

    def other(self, end: int) -> int:
        return self.ends[1 - self.ends.index(end)]


class Children:
    """The children of one run."""

    def __init__(self, run: Run) -> None:
        self.by_pid: dict[int, Child] = {}
        self.pipes: dict[int, Pipe] = {}
        self.pairs: dict[int, Pair] = {}  # by the number of either end

    def keep(self, child: Child, kind: str, fd: int) -> None:
        """Note that a descriptor now leads to `child`. Its name counts the child's others of its kind."""
        child.kept.append(kind)
        count = child.kept.count(kind)
        self.pipes[fd] = Pipe(child, kind if count == 1 else f"{kind} {count}", fd)
        self.pairs.pop(fd, None)


def number_of(file: Any) -> int | None:
    """A descriptor, or that of an object. None for what the real call will refuse."""
    try:
        return file if isinstance(file, int) else file.fileno()
    except (OSError, ValueError, AttributeError):
        return None


def pipe_at(file: Any) -> Pipe | None:
    """The pipe to a child of the current run that a descriptor, or an object with one, stands for."""
    if (lane := here()) is None or not (children := lane.run.state(Children)).by_pid:
        return None
    try:
        fd = file if isinstance(file, int) else file.fileno()
        pair = children.pairs.get(fd)
        # After a fork both processes have both ends. The program shows which is the child's by closing it.
        if pair is not None and pair.child is not None and pair.is_open(fd) and not pair.is_open(pair.other(fd)):
            children.keep(pair.child, pair.kind, fd)
        pipe = children.pipes.get(fd)
        return pipe if pipe is not None and os.path.samestat(posix.fstat(pipe.fd), pipe.identity) else None
    except (OSError, ValueError, AttributeError):  # the real call will say what is wrong
        return None
