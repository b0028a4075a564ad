"""`open` and `os.open`."""

import io
import operator
import os
import weakref
from typing import Any

from dejarun._boundaries.ambient import stdin, stdout
from dejarun._boundaries.files import answers, older
from dejarun._boundaries.files.handles import FileIO, Handle
from dejarun._boundaries.files.on_behalf import Caller, is_program, was_given
from dejarun._boundaries.files.place import CHANGES, NAMELESS, Place
from dejarun._boundaries.files.shapes import Shape
from dejarun._boundaries.files.state import Files
from dejarun._boundaries.subprocess import descriptors
from dejarun._engine import context
from dejarun._kinds.kind import MEANT
from dejarun.ext import Call, Data, Lane

_FLAGS = {
    "append": os.O_APPEND,
    "create": os.O_CREAT,
    "exclusive": os.O_EXCL,
    "truncate": os.O_TRUNC,
    "nameless": NAMELESS,
}
_OWN_OUTPUT = {"/dev/stdout", "/dev/stderr", *(f"{d}/{n}" for d in ("/dev/fd", "/proc/self/fd") for n in (1, 2))}


class _Flags(Exception):
    """Carries the flags that the real `open` chose, once it has accepted its arguments."""


def _report_flags(_: object, flags: int) -> int:
    raise _Flags(flags)


def io_open(
    lane: Lane,
    files: Files,
    real: Any,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    arguments = file, mode, buffering, encoding, errors, newline, closefd
    if isinstance(file, int):
        if files.handle(file) is None:
            stream = real(*arguments, opener)
            if file in (0, 1):
                (stdout if file else stdin).tap(stream)
            elif (inherited := lane.run.set_up().state(older.Older)).find(file):
                inherited.watch(stream)
            else:
                descriptors.opened(lane, file, stream)
            return stream
        with context.passthrough():
            real(*arguments[:-1], False).close()  # only to check the arguments
            raw = FileIO(file, mode.replace("t", ""), closefd)
    else:
        place = files.locate(file, writing=not isinstance(mode, str) or bool(mode.strip("rbt")))
        if place is None and opener is None:
            return real(*arguments)
        try:
            with context.passthrough():
                return real(*arguments, _report_flags)
        except _Flags as chosen:
            flags = chosen.args[0]
        name = os.fspath(file)
        fd = opener(name, flags) if place is None or opener else _open(lane, files, place, os.open, name, flags, 0o666)
        with context.passthrough():
            if files.handle(fd) is None:
                return real(*arguments, lambda *_: fd)
            raw = FileIO(name, mode.replace("t", ""), opener=lambda *_: fd)
    handle = raw._handle = files.handles[raw.fileno()]
    try:
        outer = _buffered(raw, handle, mode, buffering, encoding, errors, newline)
    except BaseException:
        raw.close()
        raise
    handle.outer = weakref.ref(outer)
    return outer


def _buffered(
    raw: FileIO, handle: Handle, mode: str, size: int, encoding: str | None, errors: str | None, newline: str | None
) -> Any:
    """The layers that the real `open` puts on a raw file."""
    by_line = size == 1 or (size < 0 and handle.terminal)
    if size == 0:
        if "b" not in mode:
            raise ValueError("can't have unbuffered text I/O")
        return raw
    if size < 0 or size == 1:
        size = handle.block_size if handle.block_size > 1 else io.DEFAULT_BUFFER_SIZE
    kind: Any = io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
    buffer = kind(raw, size)
    if "b" in mode:
        return buffer
    text = io.TextIOWrapper(buffer, encoding, errors, newline, by_line)
    text.mode = mode  # type: ignore[misc]
    return text


def os_open(
    lane: Lane, files: Files, real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> int:
    place = None if isinstance(path, int) else files.locate(path, dir_fd, writing=bool(flags & CHANGES))
    if place is None:
        return real(path, flags, mode, dir_fd=dir_fd)  # type: ignore[no-any-return]
    return _open(lane, files, place, real, path, operator.index(flags), mode, dir_fd)


def _call(files: Files, place: Place, flags: int, numbered: bool) -> Call:
    access = ("read", "write", "update", "update")[flags & os.O_ACCMODE]
    words = [word for word, bit in _FLAGS.items() if flags & bit == bit]
    details: dict[str, Data] = {"flags": words} if words else {}
    if place.given:
        details["extra"] = {MEANT: True}
    call = files.call(access, place, title="append to" if flags & os.O_APPEND else access, **details)
    return call._replace(numbered=numbered)


def _open(
    lane: Lane, files: Files, place: Place, real: Any, path: Any, flags: int, mode: int, dir_fd: int | None = None
) -> int:
    def really(other: str | None = None) -> int:
        with context.passthrough():
            return real(other or path, flags, mode, dir_fd=None if other else dir_fd)  # type: ignore[no-any-return]

    if place.absolute == os.devnull or place.absolute in _OWN_OUTPUT:
        return really()
    if flags & CHANGES and place.caller is Caller.HOUSEKEEPING and not files.run.imported:
        place = place._replace(given=was_given(place.absolute))
    if flags & CHANGES and files.run.goes_live:
        files.run.modes_of_new_files[place.portable] = mode
    from_disk = not flags & CHANGES and files.reads_from_disk(place)
    folder = flags & os.O_DIRECTORY or dir_fd is not None  # a walk through folders is no step
    numbered = is_program(place.caller) and not from_disk and bool(flags & CHANGES or not folder)
    with answers.naming_paths(path):
        fd = files.open(lane, place, _call(files, place, flags, numbered), flags, from_disk, really)
    if flags & os.O_ACCMODE and (place.given or is_program(place.caller)):
        handle = files.handles[fd]
        if handle.crossing and not handle.stream:
            handle.shape = Shape(handle, mode, is_whole=bool(flags & (os.O_RDWR | os.O_TRUNC)) or not handle.size)
    return fd
