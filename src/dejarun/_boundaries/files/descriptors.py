"""The functions of `os` and `fcntl` that take a descriptor."""

from contextlib import suppress
from typing import Any

from dejarun._boundaries.files import older
from dejarun._boundaries.files.state import Files
from dejarun._engine import context
from dejarun._engine.seam import Lane, NotOnTape


def _read(lane: Lane, files: Files, real: Any, fd: int, *args: Any) -> Any:
    handle = files.handle(fd)
    return real(fd, *args) if handle is None else handle.read(lambda: real(fd, *args))


def _write(lane: Lane, files: Files, real: Any, fd: int, data: Any, *offset: int) -> Any:
    if (handle := files.handle(fd)) is None:
        return older.change(lane, files, fd, "write", data, lambda: real(fd, data, *offset))
    return handle.write(data, lambda: real(fd, data, *offset), "write", *offset)


def _writev(lane: Lane, files: Files, real: Any, fd: int, buffers: Any) -> Any:
    return _write(lane, files, lambda *_: real(fd, buffers), fd, b"".join(buffers))


def _ftruncate(lane: Lane, files: Files, real: Any, fd: int, size: int) -> None:
    handle = files.handle(fd)
    if handle is None:
        older.change(lane, files, fd, "truncate", size, lambda: real(fd, size))
    else:
        handle.write(size, lambda: context.call_through(lambda: real(fd, size)), "truncate")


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
    with suppress(NotOnTape):
        lane.cross(files.call("lock", handle.place, operation=operation), lambda: real(file, operation, *args))


HANDLERS: dict[str, Any] = {
    "read": _read,
    "pread": _read,
    "write": _write,
    "pwrite": _write,
    "writev": _writev,
    "ftruncate": _ftruncate,
    "close": _close,
}
