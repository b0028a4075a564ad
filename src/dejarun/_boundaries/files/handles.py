"""Open files: what is written to them, and what others write to them while they are open."""

import io
import os
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from dejarun._boundaries.files.on_behalf import Caller, is_program
from dejarun._boundaries.files.place import Place, signature
from dejarun._boundaries.files.shapes import Shape
from dejarun._boundaries.files.state import Files
from dejarun._engine import context
from dejarun._patching.patch import read_into
from dejarun.ext import Crossing, Data, Lane

T = TypeVar("T")
LOGGED = "file.log"  # a fact table: the number of a log's handle -> a checksum of its lines
left_open: dict[tuple[int, int], str] = {}  # by device and inode: the files that earlier runs opened, and their paths
_fstat = os.fstat


class Handle(ABC):
    """A descriptor that the run opened.

    Attributes:
        crossing: Its `open`, or None if the tape has no such call.
        number: The same in a replay as in the recording.
        stream: A pipe or device: each read is an answer, where a regular file's content is taped at once.
        stale: The file holds something that the tape does not, yet.
    """

    def __init__(self, files: Files, place: Place, fd: int, flags: int, crossing: Crossing | None, head: Data) -> None:
        self.files, self.place, self.fd, self.flags, self.crossing = files, place, fd, flags, crossing
        self.identity = _fstat(fd)
        self.number: int = head.get("number", -1)
        self.stream: bool = head.get("stream", False)
        self.seekable: bool = head.get("seekable", True)
        self.terminal: bool = head.get("terminal", False)
        self.block_size: int = head.get("block", self.identity.st_blksize)
        self.size: int = head.get("size", 0)  # when it was opened
        self.stale = False
        self.shape: Shape | None = None
        self.outer: weakref.ref[Any] | None = None  # the object that buffers for it
        self._expected = signature(self.identity)
        self._reads = self._checksum = 0
        self._closed = self._finishing = False
        if old := files.handles.get(fd):
            old.close()
        files.handles[fd] = self

    def _lane(self) -> Lane | None:
        """The current lane. None in `passthrough`, in a forked child and once the run is over."""
        lane = self.files.run.root if self._finishing else context.here()
        return lane if lane and lane.run is self.files.run and self.crossing and not self._closed else None

    def _notice_others(self) -> None:
        with suppress(OSError):
            now = signature(_fstat(self.fd))
            if now[:3] != self._expected[:3] and not self.stream:
                self.stale, self._expected = True, now
                if self.shape:
                    self.shape.has_unseen_writes = True

    def read(self, live: Callable[[], T]) -> T:
        lane = self._lane()
        if lane is not None and self.stream and self.crossing:
            return self.crossing.answer("read", live)
        self.refresh()
        return live()

    def refresh(self) -> None:
        """Tape the content again before a read, if a child or another handle has changed the file."""
        lane = self._lane()
        if lane is not None and not self.stream and self.flags & os.O_ACCMODE != os.O_WRONLY:
            self._reads += 1
            self._catch_up(lane, f"{self.number}.{self._reads}")

    @abstractmethod
    def _catch_up(self, lane: Lane, key: str) -> None:
        """Tape, or take from the tape, what others have written. `key` names this read."""

    @abstractmethod
    def _release(self, lane: Lane, still_open: bool) -> None:
        """The backend's part of `close`."""

    def _keep_uncompared(self, lane: Lane, op: str, value: Data) -> None:  # noqa: B027
        """Put a library's write on the tape, for people. A replay does not ask for it."""

    def _begin(self, lane: Lane, op: str, key: str) -> Crossing:
        crossing = lane.begin(self.files.call(op, self.place, optional=False, handle=key))
        crossing.answer("result", lambda: None, last=True)
        return crossing

    def write(self, data: Any, live: Callable[[], T], op: str = "write", offset: int | None = None) -> T:
        lane = self._lane()
        self._notice_others()
        result = live()
        self._expected = signature(_fstat(self.fd))
        if lane is None:
            self.stale = True
        elif op != "write":
            self._send(lane, op, data)
            if self.shape:
                self.shape.truncated(self._expected[1])
        elif isinstance(result, int) and result:
            self._send(lane, op, bytes(data)[:result])
            if self.shape:
                self.shape.wrote(result, offset)
        return result

    def _send(self, lane: Lane, op: str, value: Data) -> None:
        assert self.crossing is not None
        if is_program(self.place.caller):
            self.crossing.send(op, value, lambda: None)  # with a live side, it is flushed to the tape
            return
        self._keep_uncompared(lane, op, value)
        if self.shape and op == "write":
            self.shape.add_uncompared(value)
        if self.place.caller is Caller.LOG and op == "write":
            # A sum, since threads may log in another order.
            paths = self.files.run.paths
            for root in sorted({paths.project, paths.recorded_project}, key=len, reverse=True):
                value = value.replace(os.fsencode(root), b"")
            self._checksum += sum(map(zlib.crc32, value.splitlines()))

    def finish(self) -> None:
        """Flush and close a file that is open as the run ends: what waits in its buffer was written by the run."""
        self._finishing = True
        if self.flags & os.O_ACCMODE:  # in a replay it is a nameless copy, so later runs need to be told its path
            left_open[self.identity.st_dev, self.identity.st_ino] = self.place.portable
        if self.outer and (outer := self.outer()) and self.flags & os.O_ACCMODE and not self.stream:
            with suppress(OSError, ValueError, RuntimeError):
                outer.flush()
        self.close()

    def close(self, *, still_open: bool = False) -> None:
        files, lane = self.files, self._lane()
        if files.handles.get(self.fd) is self:
            del files.handles[self.fd]
        if lane is not None:
            self._release(lane, still_open)
            if self.shape and not context.collecting():
                if still_open:
                    self._notice_others()
                self.shape.close(self, still_open)
            if self.place.caller is Caller.LOG and self.flags & os.O_ACCMODE:
                files.run.declare(LOGGED, str(self.number), self._checksum)
                is_other = files.recorded[LOGGED].get(str(self.number), self._checksum) != self._checksum
                if is_other and not files.run.is_fork:  # a fork is a new run, and logs what happens in it
                    files.run.drift("miss", self.place.portable, f"other lines were logged to {self.place.portable}")
        self._closed = True


class FileIO(io.FileIO):
    """The raw file under the program's real buffered and text objects."""

    __module__ = "_io"
    _handle: Handle | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        read = super().read
        return read(size) if self._handle is None else self._handle.read(lambda: read(size))

    def readall(self) -> bytes:
        return super().readall() if self._handle is None else self._handle.read(super().readall)

    def readinto(self, buffer: Any, /) -> Any:
        if self._handle is not None and self._handle.stream:
            return read_into(self.read, buffer)
        if self._handle is not None:
            self._handle.refresh()
        return super().readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if self._handle is not None and whence == os.SEEK_END and not self._handle.flags & os.O_APPEND:
            self._handle.refresh()
        return super().seek(offset, whence)

    def seekable(self) -> bool:
        return super().seekable() and (self._handle is None or self._handle.seekable)

    def isatty(self) -> bool:
        return super().isatty() or (self._handle is not None and self._handle.terminal)

    def write(self, data: Any, /) -> int:
        write = super().write
        return write(data) if self._handle is None else self._handle.write(data, lambda: write(data))

    def truncate(self, size: int | None = None, /) -> int:
        truncate = super().truncate
        return truncate(size) if self._handle is None else self._handle.write(size, lambda: truncate(size), "truncate")

    def close(self) -> None:
        handle, self._handle = self._handle, None
        try:
            if handle is not None and self.closefd:
                handle.close(still_open=True)
        finally:
            super().close()
