"""Pipes and pseudo-terminals that the program makes itself and shares with a child.

Each pair is noted as it is made. Once one end is given to a child, the other is taped as that child's own pipes are.
A replay makes the same real pair, with nothing at its far end.
"""

import fcntl
import os
import posix
import stat
import weakref
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.subprocess.child import Child, Children, Pair, Pipe, number_of, pipe_at
from dejarun._engine.seam import Lane
from dejarun._errors import or_a_boundary
from dejarun._patching.patch import patch_method, read_into

_BLOCK = 1 << 16


def install(module: ModuleType) -> None:
    for name, kind in (("pipe", "pipe"), ("pipe2", "pipe"), ("openpty", "terminal")):
        if hasattr(os, name):
            patch_method(os, name)(partial(_make_pair, kind))


def _make_pair(kind: str, lane: Lane, real: Any, *args: int) -> Any:
    return real(*args) if lane.run.rules < 2 else note_pair(lane, kind, real(*args))


def note_pair(lane: Lane, kind: str, ends: tuple[int, int]) -> tuple[int, int]:
    """Remember the two ends of a new pair. Returns the numbers that they have from now on."""
    recorded = tuple(lane.value(kind, lambda: list(ends)))
    ends = ends if recorded == ends else _renumbered(ends, recorded)
    lane.run.state(Children).pairs |= dict.fromkeys(ends, Pair(kind, ends, recorded))
    return ends


def _renumbered(ends: tuple[int, int], wanted: tuple[int, ...]) -> tuple[int, int]:
    """The same pair under its recorded numbers, as far as those are free. A child is often told them."""
    duplicate = fcntl.F_DUPFD if os.get_inheritable(ends[0]) else fcntl.F_DUPFD_CLOEXEC
    for lowest in ([max(*ends, *wanted) + 1] * 2, wanted):  # first out of each other's way
        first, second = (fcntl.fcntl(end, duplicate, number) for end, number in zip(ends, lowest, strict=True))
        for end in ends:
            posix.close(end)
        ends = first, second
    return ends


def _numbers(files: Iterable[Any]) -> list[int]:
    """The descriptors among what was given for a child, but for the standard ones."""
    return [fd for fd in dict.fromkeys(map(number_of, files)) if fd is not None and fd > 2]


def _pair_at(children: Children, fd: int) -> Pair | None:
    pair = children.pairs.get(fd)
    return pair if pair is not None and pair.is_open(fd) else None


def check(lane: Lane, given: Iterable[Any]) -> None:
    """Report a way to a new child whose other end is not known, since what passes through it is not seen."""
    children = lane.run.state(Children)
    for fd in _numbers(given):
        try:
            mode = 0 if pipe_at(fd) or _pair_at(children, fd) else posix.fstat(fd).st_mode
        except OSError:
            continue
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or (mode and os.isatty(fd)):
            what = "a connection, or a copied descriptor, that the program gave to a child"
            lane.run.uncaptured(what, or_a_boundary("use `os.pipe` or `subprocess.PIPE`"))


def give(child: Child, given: Iterable[Any]) -> None:
    """Note that a child has started with these descriptors, so the ends that the program kept now lead to it."""
    children = child.run.state(Children)
    for fd in _numbers(given):
        if (pair := _pair_at(children, fd)) is not None and pair.is_open(other := pair.other(fd)):
            children.keep(child, pair.kind, other)


def share_all(child: Child) -> None:
    """Note that a forked child has every pair that no earlier child took."""
    for pair in list(child.run.state(Children).pairs.values()):
        if all(map(pair.is_open, pair.ends)):
            pair.child = child


def opened(lane: Lane, fd: int, file: Any) -> None:
    """Intercept a new file object, if its descriptor may lead to a child now or later."""
    if (pipe := pipe_at(fd)) is not None or _pair_at(lane.run.state(Children), fd) is not None:
        intercept(file, pipe)


def intercept(file: Any, known: Pipe | None) -> None:
    """Send a file object's reads and writes through its `Pipe`, once it has one.

    Nothing here refers back to the file, which must close as soon as it is dropped.
    """
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    fd, reference, kind = raw.fileno(), weakref.ref(raw), type(raw)

    def find() -> Pipe | None:
        nonlocal known
        if (still := reference()) is not None and still.closed:
            raise ValueError("I/O operation on closed file")
        known = known or pipe_at(fd)
        return known

    def read(size: int | None = -1, /) -> Any:
        if (pipe := find()) is None:
            return kind.read(reference(), size)
        pieces = []
        try:
            if size is not None and size >= 0:
                return pipe.read(size)
            while piece := pipe.read(_BLOCK):
                pieces.append(piece)
        except BlockingIOError:
            return b"".join(pieces) or None
        return b"".join(pieces)

    def write(data: Any, /) -> Any:
        if (pipe := find()) is None:
            return kind.write(reference(), data)
        try:
            return pipe.write(bytes(memoryview(data)))
        except BlockingIOError:
            return None

    if raw.writable():
        raw.write = write
    if raw.readable():
        raw.read, raw.readall, raw.readinto = read, read, partial(read_into, read)


def name_of(file: Any) -> str | None:
    """A name that is the same in every run, for standard input or a way to a child. None for any other descriptor."""
    if (pipe := pipe_at(file)) is not None:
        return f"the {pipe.name} of process {pipe.child.pid}"
    return "stdin" if number_of(file) == 0 else None
