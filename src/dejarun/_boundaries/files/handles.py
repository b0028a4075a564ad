"""Open files: what is written to them, and what others write to them while they are open."""

from __future__ import annotations

import io
import os
import stat
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from dejarun._boundaries.files import contents, older
from dejarun._boundaries.files.on_behalf import Caller, is_program
from dejarun._boundaries.files.shapes import Shape
from dejarun._boundaries.files.state import Files, Place, signature
from dejarun._engine import context
from dejarun._engine.run import Lane
from dejarun._engine.seam import Call, Crossing, NotOnTape
from dejarun._values import Data

T = TypeVar("T")
_fstat = os.fstat


class Handle:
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
        self.copy: str | None = None  # its file in the shadow
        self.outer: weakref.ref[Any] | None = None  # the object that buffers for it
        self._expected = signature(self.identity)
        self._reads = self._checksum = 0
        self._audit: Crossing | None = None
        self._closed = self._finishing = False
        if old := files.handles.get(fd):
            old.close()
        files.handles[fd] = self

    def _lane(self) -> Lane | None:
        """None on the live side of a boundary, in a forked child and once the run is over."""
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
        """Before a read: if a child or another handle has changed the file, its content is taped again."""
        lane, files = self._lane(), self.files
        if lane is None or self.stream or self.flags & os.O_ACCMODE == os.O_WRONLY:
            return
        self._reads += 1
        key = f"{self.number}.{self._reads}"
        if files.shadow is None:
            self._notice_others()
            if self.stale and stat.S_ISREG(self.identity.st_mode):
                self.stale = False
                version = next(files.numbers)
                files.run.declare("file.changed", key, version)
                contents.record(lane, files, self._begin(lane, "reread", key), self.place, self.fd, version)
        elif self.copy and key in files.recorded["file.changed"]:
            with context.passthrough():
                fd = os.open(self.copy + ".open", os.O_WRONLY)
            try:
                version = files.recorded["file.changed"][key]
                contents.replay(lane, files, self._begin(lane, "reread", key), self.place, fd, version)
                self._expected = signature(_fstat(self.fd))
            finally:
                with context.passthrough():
                    os.close(fd)

    def _begin(self, lane: Lane, op: str, key: str) -> Crossing:
        request = {"op": op, "path": self.place.portable, "handle": key}
        previous, context.thread.files_are_live = context.thread.files_are_live, self.files.shadow is None
        try:
            crossing = lane.begin(Call("file", f"{op} {self.place.portable}", request, numbered=False))
        finally:
            context.thread.files_are_live = previous
        crossing.answer("result", lambda: None, last=True)
        return crossing

    def write(self, data: Any, live: Callable[[], T], op: str = "write", offset: int | None = None) -> T:
        lane = self._lane()
        recording = self.files.shadow is None
        if recording or self.shape:
            self._notice_others()
        result = live()
        if recording or self.shape:
            self._expected = signature(_fstat(self.fd))
        if lane is None:
            self.stale = self.stale or recording
        elif op != "write":
            self._send(lane, op, data)
            if self.shape:
                self.shape.truncated(self._expected[1])
        elif isinstance(result, int) and result:
            piece = bytes(data)[:result]
            self._send(lane, op, piece)
            if self.shape:
                self.shape.wrote(result, offset)
        return result

    def _send(self, lane: Lane, op: str, value: Data) -> None:
        assert self.crossing is not None
        if is_program(self.place.caller):
            self.crossing.send(op, value, lambda: None)  # with a live side, it is flushed to the tape
            return
        # A replay does not ask for these, so they are not compared.
        if self.files.shadow is None:
            self._audit = self._audit or self._begin(lane, "written", str(self.number))
            self._audit.send(op, value)
        if self.shape and op == "write":
            self.shape.add_uncompared(value)
        if self.place.caller is Caller.LOG and op == "write":
            # A sum, since threads may log in another order.
            paths = self.files.run.paths
            for root in sorted({paths.project, paths.recorded_project}, key=len, reverse=True):
                value = value.replace(os.fsencode(root), b"")
            self._checksum += sum(map(zlib.crc32, value.splitlines()))

    def finish(self) -> None:
        """The run is ending with this file open: what waits in its buffer was written by the run."""
        self._finishing = True
        if self.flags & os.O_ACCMODE:
            older.left_open(self.identity, self.place.portable)
        if self.outer and (outer := self.outer()) and self.flags & os.O_ACCMODE and not self.stream:
            with suppress(OSError, ValueError, RuntimeError):
                outer.flush()
        self.close()

    def close(self, *, still_open: bool = False) -> None:
        files, lane = self.files, self._lane()
        if files.handles.get(self.fd) is self:
            del files.handles[self.fd]
        if lane is not None:
            if still_open and files.shadow is None and not context.collecting():
                self._tape_unseen_writes(lane)
            if self.shape and not context.collecting():
                if still_open:
                    self._notice_others()
                self.shape.close(self, still_open)
            if self.place.caller is Caller.LOG and self.flags & os.O_ACCMODE:
                files.run.declare("file.log", str(self.number), self._checksum)
                if files.recorded.get("file.log", {}).get(str(self.number), self._checksum) != self._checksum:
                    files.run.drift("miss", self.place.portable, f"other lines were logged to {self.place.portable}")
            if self.copy:
                with context.passthrough(), suppress(OSError):
                    os.unlink(self.copy + ".open")
        self._closed = True

    def _tape_unseen_writes(self, lane: Lane) -> None:
        """Keep, for people, what native code or a child wrote through the descriptor of a new file."""
        if not self.flags & (os.O_TRUNC | os.O_EXCL) or not is_program(self.place.caller):
            return
        self._notice_others()
        if not self.stale:
            return
        with context.passthrough():
            try:
                fd = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                return
        try:
            audit = self._begin(lane, "written", str(self.number))
            for piece in contents.pieces(fd):
                audit.send("write", piece)
        finally:
            with context.passthrough():
                os.close(fd)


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
            view = memoryview(buffer).cast("B")
            if (data := self.read(len(view))) is None:
                return None
            view[: len(data)] = data
            return len(data)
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


def _read(lane: Lane, files: Files, real: Any, fd: int, *args: Any) -> Any:
    handle = files.handle(fd)
    return real(fd, *args) if handle is None else handle.read(lambda: real(fd, *args))


def _write(lane: Lane, files: Files, real: Any, fd: int, data: Any) -> Any:
    handle = files.handle(fd)
    if handle is None:
        return older.change(lane, files, fd, "write", data, lambda: real(fd, data))
    return handle.write(data, lambda: real(fd, data))


def _pwrite(lane: Lane, files: Files, real: Any, fd: int, data: Any, offset: int) -> Any:
    handle = files.handle(fd)
    if handle is None:
        return older.change(lane, files, fd, "write", data, lambda: real(fd, data, offset))
    return handle.write(data, lambda: real(fd, data, offset), offset=offset)


def _writev(lane: Lane, files: Files, real: Any, fd: int, buffers: Any) -> Any:
    handle = files.handle(fd)
    if handle is None:
        return older.change(lane, files, fd, "write", b"".join(buffers), lambda: real(fd, buffers))
    return handle.write(b"".join(buffers), lambda: real(fd, buffers))


def _ftruncate(lane: Lane, files: Files, real: Any, fd: int, size: int) -> None:
    def live() -> None:
        with context.passthrough():
            real(fd, size)

    handle = files.handle(fd)
    if handle is None:
        older.change(lane, files, fd, "truncate", size, lambda: real(fd, size))
    else:
        handle.write(size, live, "truncate")


def _close(lane: Lane, files: Files, real: Any, fd: int) -> None:
    try:
        if handle := files.handle(fd):
            handle.close(still_open=True)
    finally:
        real(fd)


def lock(lane: Lane, files: Files, real: Any, file: Any, operation: int, *args: Any) -> None:
    """`flock` and `lockf`. Whether a lock was free, and when, is an answer."""
    handle = files.handle(file.fileno() if hasattr(file, "fileno") else file)
    if handle is None:
        real(file, operation, *args)
        return
    request = {"op": "lock", "path": handle.place.portable, "operation": operation}
    with suppress(NotOnTape):
        call = Call("file", f"lock {handle.place.portable}", request, numbered=False, optional=True)
        lane.cross(call, lambda: real(file, operation, *args))


HANDLERS: dict[str, Any] = {
    "read": _read,
    "pread": _read,
    "write": _write,
    "pwrite": _pwrite,
    "writev": _writev,
    "ftruncate": _ftruncate,
    "close": _close,
}
