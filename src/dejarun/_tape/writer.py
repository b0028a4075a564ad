"""Appends records to a tape, redacted, so that a crash at any moment leaves a tape that opens."""

from __future__ import annotations

import errno
import os
from _thread import RLock
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock
from io import BufferedReader, FileIO
from os import close, fchmod, fstat, ftruncate, getpid, pread, unlink, write
from os import open as open_fd
from stat import S_ISREG
from time import sleep
from typing import Any

from dejarun._redaction.redactor import Redactor
from dejarun._tape import framing, store, wire
from dejarun._tape.encoding import Encoder, beginning, build_frame
from dejarun._tape.header import Header
from dejarun._tape.pieces import Gathered
from dejarun._tape.records import Answer, Record
from dejarun._zstd.package import zstandard

_BUFFER = 64 << 10
_WINDOW = 1 << framing.WINDOW_LOG
_TRIES = 200
_FLAGS = os.O_APPEND | os.O_CLOEXEC
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(5, window_log=framing.WINDOW_LOG)
_BRISK = zstandard.ZstdCompressionParameters.from_level(3, window_log=21)  # after a flood of bytes
_FLOOD = 512 << 10  # bytes in a row that came in full buffers
_LIGHT = zstandard.ZstdCompressionParameters.from_level(1, window_log=17, hash_log=12)  # for hundreds of open tapes


class Writer:
    """The one writer of a tape. In a forked child it does nothing, as the tape is the parent's."""

    def __init__(self, path: str, fd: int, size: int, link: bytes, redactor: Redactor) -> None:
        self.path = path
        self.file = os.path.abspath(path)  # the program may change its folder
        self.spare: str | None = None  # for a process that may make no file beside the tape: where it may make one
        self._fd = fd
        self._file = fstat(fd)
        self._pid = getpid()
        self.size = size  # of the file, in bytes
        self._link = link
        self._encoder = Encoder(redactor)
        self._compressor: Any = None
        self._compression = _COMPRESSION
        self._flags = framing.NEW_WRITER
        self._lock = RLock()
        self._queue: deque[Record | Gathered] = deque()
        self._deferred = 0  # about how many bytes
        self._in_vain = 0  # how many of the latest bytes could not be compressed
        self._flood, self._buffer = 0, _BUFFER
        self._busy = self._flush_due = self._closing = self._torn = False

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], header: Header, redactor: Redactor, start: list[bytes] | None = None
    ) -> Writer:
        """Start a tape that only its owner can read, in place of any file at `path`.

        Args:
            start: Its first records, from `late_secrets.compress`. One of many tapes is written with little memory.

        Raises:
            OSError: It cannot be written, and no file is left; or another writer has it, and it is untouched.
        """
        versions = {"format": framing.FORMAT, "min_reader": framing.FORMAT}
        payload = wire.packer().pack(versions | redactor.data(header))
        if len(payload) > framing.MAX_PAYLOAD:
            raise OSError(errno.EFBIG, "The tape's header is larger than 4 MiB")
        content, link = beginning(payload, start or [])
        fd = open_fd(path, _FLAGS | os.O_WRONLY | os.O_CREAT, 0o600)
        is_ours = False
        try:
            if S_ISREG(fstat(fd).st_mode):
                _lock(fd)
                is_ours = True
                if fstat(
                    fd
                ).st_size:  # ext4 writes a file that was truncated to the disk as it is closed, which is slow
                    ftruncate(fd, 0)
                fchmod(fd, 0o600)
            _write_all(fd, content)
        except BaseException:
            if is_ours:
                with suppress(OSError):
                    unlink(path)
            close(fd)
            raise
        writer = cls(os.fspath(path), fd, len(content), link, redactor)
        writer._compression = _COMPRESSION if start is None else _LIGHT
        return writer

    @property
    def end(self) -> tuple[int, str]:
        """The size, and the chain's last link."""
        return self.size, self._link.hex()

    @classmethod
    def resume(cls, path: str | os.PathLike[str], redactor: Redactor, end: tuple[int, str] | None = None) -> Writer:
        """Append to a tape whose writer has stopped. A torn tail is dropped.

        Args:
            end: That writer's `end`. If the file still ends there, it is not read again.

        Raises:
            OSError: It cannot be opened.
            TapeError: It is no tape, or is damaged.
        """
        path = os.fspath(path)
        fd = open_fd(path, _FLAGS | os.O_RDWR)
        try:
            if end is not None and fstat(fd).st_size == (size := end[0]):
                link = bytes.fromhex(end[1])
                if pread(fd, framing.DIGEST, size - framing.DIGEST) == link[: framing.DIGEST]:
                    return cls(path, fd, size, link, redactor)
            with BufferedReader(FileIO(fd, closefd=False)) as file:
                last = framing.last_two(path, file.read)[-1]
            ftruncate(fd, last.end)
        except BaseException:
            close(fd)
            raise
        return cls(path, fd, last.end, last.link, redactor)

    def append(self, record: Record | Gathered, flush: bool = True) -> None:
        """Add a record. With `flush`, it and all before it are with the operating system on return.

        Only while the items of a generator or a WebSocket may be spelling a secret do records wait, for its end.

        A call from a signal handler or finalizer that interrupted another is completed by the interrupted one.

        Raises:
            OSError: The tape cannot be written, or is closed.
        """
        if getpid() != self._pid:
            return
        with self._lock:
            if self._fd < 0:
                raise OSError(errno.EBADF, "The tape is closed", self.path)
            self._queue.append(record)
            self._flush_due |= flush
            self._work()

    def defer(self, piece: Answer) -> bool:
        """Leave a piece of a body for the next `append` to add first. False if too much is waiting already."""
        self._deferred += len(piece.value) + 16
        if self._deferred >= self._buffer:
            return False
        self._queue.append(piece)
        return True

    def hold(self, gathered: Gathered) -> None:
        """Keep the next place for items that are still being gathered. The next `append` adds them first."""
        self._queue.append(gathered)

    def flush(self) -> None:
        """Write what is buffered. The end of a stream that may be the start of a secret still waits."""
        if getpid() == self._pid:
            with self._lock:
                self._flush_due = True
                self._work()

    def close(self) -> None:
        """Write all that is left. Safe to repeat."""
        if getpid() == self._pid:
            with self._lock:
                self._closing = True
                self._work()

    @contextmanager
    def paused(self, final: bool) -> Iterator[Encoder | None]:
        """Write what is buffered, and nothing more until the block ends. Gives None if the tape cannot be read now.

        Args:
            final: No stream will be continued.
        """
        with self._lock:
            if self._busy or self._fd < 0 or getpid() != self._pid or not S_ISREG(self._file.st_mode):
                yield None
                return
            try:
                self._busy = True
                self._encoder.add_all(self._queue)
                self._encoder.end_streams() if final else self._encoder.settle()
                self._write_pending()
                yield self._encoder if self._is_at(self.file) else None
            finally:
                self._busy = False
            self._work()

    def _is_at(self, path: str) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.stat(path), self._file) and self._owns_fd()
        return False

    def replace(self, header: Header, encoder: Encoder, in_place: bool) -> None:
        """While `paused`, start the tape again with what another encoder holds, and carry on with that one.

        A draft takes its place when it is whole. Where none can be made, the file itself is written again, and until
        that is done the `spare` holds it all, for `restore`.
        """
        content, link = beginning(wire.packer().pack(header), payloads_of(encoder, self._compression))
        if self.spare:
            with FileIO(self.spare + store.DRAFT, "w") as draft:
                _write_all(draft.fileno(), content)
            os.replace(self.spare + store.DRAFT, self.spare)
        if in_place or not self._replace_file(content):
            ftruncate(self._fd, 0)
            _write_all(self._fd, content)
        if self.spare:
            unlink(self.spare)
        encoder.pending.clear()
        self._encoder, self._compressor, self.size, self._link, self._flags = encoder, None, len(content), link, 0

    def _replace_file(self, content: bytes) -> bool:
        path = os.path.realpath(self.file)
        draft = os.path.join(os.path.dirname(path), f".{store.new_id()}{store.DRAFT}")
        try:
            fd = open_fd(draft, _FLAGS | os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            return False
        try:
            _lock(fd)
            _write_all(fd, content)
            os.replace(draft, path)
            os.dup2(fd, self._fd, inheritable=False)  # the program's own files keep the numbers they would have had
            self._file = fstat(fd)
        except OSError:
            return False
        finally:
            close(fd)
            with suppress(OSError):
                unlink(draft)
        return True

    def abandon(self) -> None:
        """Close a tape that is about to be removed."""
        with self._lock:
            self._encoder.pending.clear()
            self.close()

    def _work(self) -> None:
        while not self._busy and self._fd >= 0 and (self._queue or self._flush_due or self._closing):
            try:
                self._busy = True
                self._deferred = 0
                self._encoder.add_all(self._queue)
                if self._closing:
                    self._finish()
                elif self._flush_due or self._encoder.size >= self._buffer:
                    self._flush_due = False
                    self._encoder.settle()
                    if self._encoder.size >= _BUFFER or not self._encoder.is_amid_a_secret:
                        self._write_pending()
            finally:
                self._busy = False

    def _finish(self) -> None:
        try:
            self._encoder.end_streams()
            self._write_pending()
        finally:
            fd, ours, self._fd = self._fd, self._owns_fd(), -1
            if ours:
                with suppress(OSError):
                    flock(fd, LOCK_UN)  # a forked child may hold the descriptor too
                close(fd)

    def _owns_fd(self) -> bool:
        # A program that closes all descriptors may since have opened a file of its own under our number.
        try:
            now = fstat(self._fd)
        except OSError:
            return False
        return now.st_ino == self._file.st_ino and now.st_dev == self._file.st_dev

    def _write_pending(self) -> None:
        pending = self._encoder.pending
        if pending and not self._owns_fd():
            raise OSError(errno.EBADF, "The program closed the tape's file descriptor", self.path)
        while pending:
            if self._torn:
                # A full disk or Ctrl-C stopped the last write, and the compressor is ahead of the file.
                self._compressor = None
                ftruncate(self._fd, self.size)
            self._torn = True
            if self._compressor is None:
                self._flags |= framing.NEW_STREAM
                compression = _LIGHT if self._in_vain >= _WINDOW else self._compression
                self._compressor = zstandard.ZstdCompressor(compression_params=compression).compressobj()
            payload = self._compressor.compress(pending[: framing.MAX_CONTENT])
            payload += self._compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            self._weigh_effort(min(len(pending), framing.MAX_CONTENT), len(payload))
            frame, link = build_frame(self._link, self._flags, payload)
            size = self.size + len(frame)
            _write_all(self._fd, frame)
            # No call from here on, so that no signal handler can run between these changes.
            del pending[: framing.MAX_CONTENT]
            self.size, self._link, self._flags, self._torn = size, link, 0, False

    def _weigh_effort(self, size: int, compressed: int) -> None:
        """Compress lightly once a whole window of bytes has not shrunk, as in a download, and until some do.

        A flood of clock or random reads is judged sooner, since those never repeat. Any other flood, such as a long
        table, is written in larger frames, and brings the effort down to zstd's default.
        """
        numbers, self._encoder.numbers = self._encoder.numbers, 0
        in_vain = 16 * size if numbers > 0.95 * size else size if compressed > 0.95 * size else 0
        before, self._in_vain = self._in_vain, in_vain and self._in_vain + in_vain
        if (before >= _WINDOW) != (self._in_vain >= _WINDOW):
            self._compressor = None
        self._flood = self._flood + size if size >= _BUFFER else 0
        self._buffer = 4 * _BUFFER if self._flood >= _FLOOD else _BUFFER
        if self._flood >= _FLOOD and self._compression is _COMPRESSION:
            self._compression, self._compressor = _BRISK, None


def restore(path: str, spare: str) -> None:
    """Finish a `replace` that a kill interrupted, if there was one."""
    with suppress(FileNotFoundError), FileIO(spare) as whole, FileIO(path, "w") as tape:
        _write_all(tape.fileno(), whole.readall())


def _lock(fd: int) -> None:
    """Take the writer's lock. A reader may hold it for a moment, and a file system may have no locks."""
    try:
        flock(fd, LOCK_SH | LOCK_NB)
        for _ in range(_TRIES):
            with suppress(BlockingIOError):
                return flock(fd, LOCK_EX | LOCK_NB)
            sleep(0.001)
    except BlockingIOError:
        pass
    except OSError:
        return None
    raise OSError(errno.EBUSY, "another recording is writing it")


def payloads_of(encoder: Encoder, compression: Any = _COMPRESSION) -> list[bytes]:
    """Compresses all that an encoder holds, as the payloads of a new stream of frames."""
    stream = zstandard.ZstdCompressor(compression_params=compression).compressobj()
    pieces = (
        encoder.pending[at : at + framing.MAX_CONTENT] for at in range(0, len(encoder.pending), framing.MAX_CONTENT)
    )
    return [stream.compress(piece) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for piece in pieces]


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[write(fd, data) :]
