"""`open` and `os.open`."""

from __future__ import annotations

import errno
import io
import operator
import os
import stat
import weakref
from contextlib import suppress
from typing import Any

from dejarun._boundaries.ambient import stdin, stdout
from dejarun._boundaries.files import answers, contents, older
from dejarun._boundaries.files.handles import FileIO, Handle
from dejarun._boundaries.files.on_behalf import Caller, is_program, was_given
from dejarun._boundaries.files.shapes import Shape, total
from dejarun._boundaries.files.state import Files, Place
from dejarun._boundaries.subprocess import descriptors
from dejarun._engine import context
from dejarun._engine.run import Lane
from dejarun._engine.seam import Call, Crossing, NotOnTape
from dejarun._kinds import FILE
from dejarun._kinds.kind import MEANT
from dejarun._values import Data

_TMPFILE = getattr(os, "O_TMPFILE", -1)
_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FLAGS = {"append": os.O_APPEND, "create": os.O_CREAT, "exclusive": os.O_EXCL, "truncate": os.O_TRUNC}
_OWN_OUTPUT = {"/dev/stdout", "/dev/stderr", *(f"{d}/{n}" for d in ("/dev/fd", "/proc/self/fd") for n in (1, 2))}
# These may pass for regular files, but a read of our own would block, drain them, or see other content.
_NEVER_THE_SAME = ("/proc/", "/sys/", "/dev/stdin", "/dev/fd/")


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
    place = None if isinstance(path, int) else files.locate(path, dir_fd, writing=bool(flags & _CHANGES))
    if place is None:
        return real(path, flags, mode, dir_fd=dir_fd)  # type: ignore[no-any-return]
    return _open(lane, files, place, real, path, operator.index(flags), mode, dir_fd)


def _call(place: Place, flags: int, numbered: bool) -> Call:
    access = ("read", "write", "update", "update")[flags & os.O_ACCMODE]
    request: dict[str, Data] = {"op": access, "path": place.portable}
    if words := [word for word, bit in {**_FLAGS, "nameless": _TMPFILE}.items() if flags & bit == bit]:
        request["flags"] = words
    if place.given:
        request["extra"] = {MEANT: True}
    verb = "append to" if flags & os.O_APPEND else access
    return Call("file", f"{verb} {place.portable}", request, numbered, optional=True)


def _open(
    lane: Lane, files: Files, place: Place, real: Any, path: Any, flags: int, mode: int, dir_fd: int | None = None
) -> int:
    def really() -> int:
        with context.passthrough():
            return real(path, flags, mode, dir_fd=dir_fd)  # type: ignore[no-any-return]

    if place.absolute == os.devnull or place.absolute in _OWN_OUTPUT:
        return really()
    if not flags & _CHANGES and place.installed:
        if files.is_new(place.portable):
            raise answers.failure(path)
        if files.installed_written.get(place.portable) and (copy := _installed_before(lane, files, place)):
            path, dir_fd = copy, None
        return really()
    if flags & _CHANGES and place.caller is Caller.HOUSEKEEPING and not files.run.imported:
        place = place._replace(given=was_given(place.absolute))
    existed = keep_before(lane, files, place)
    live = not flags & _CHANGES and files.reads_from_disk(place)
    folder = flags & os.O_DIRECTORY or dir_fd is not None  # a walk through folders is no step
    call = _call(place, flags, is_program(place.caller) and not live and bool(flags & _CHANGES or not folder))
    if files.shadow is None:
        fd = _record(lane, files, place, call, really, flags, live)
    else:
        try:
            fd = _replay(lane, files, place, call, path, flags, live)
        except OSError as error:
            raise answers.named(error, path) from None
    if flags & os.O_ACCMODE and (place.given or is_program(place.caller)):
        handle = files.handles[fd]
        if handle.crossing and not handle.stream:
            handle.shape = Shape(handle, mode, is_whole=bool(flags & (os.O_RDWR | os.O_TRUNC)) or not handle.size)
    if flags & _CHANGES and flags & _TMPFILE != _TMPFILE:
        files.latest.pop(place.portable, None)
        files.wrote(place, existed)
    return fd


def _has_content(head: Data, flags: int) -> bool:
    """A log that is opened to append is taped only if it is read."""
    readable = flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_APPEND | getattr(os, "O_PATH", 0))
    return bool(readable and not head["stream"] and not head["folder"])


def _can_seek(fd: int) -> bool:
    try:
        os.lseek(fd, 0, os.SEEK_CUR)
    except OSError:
        return False
    return True


def _record(lane: Lane, files: Files, place: Place, call: Call, really: Any, flags: int, live: bool) -> int:
    fd = -1

    def describe() -> Data:
        nonlocal fd
        fd = really()
        status = os.fstat(fd)
        folder = stat.S_ISDIR(status.st_mode)
        stream = not folder and (place.absolute.startswith(_NEVER_THE_SAME) or not stat.S_ISREG(status.st_mode))
        return {
            "number": next(files.numbers),
            "size": status.st_size,
            "block": status.st_blksize,
            "folder": folder,
            "stream": stream,
            "seekable": not stream or _can_seek(fd),
            "terminal": stream and os.isatty(fd),
        }

    crossing = lane.begin(call)
    head = crossing.answer("result", describe, last=True)
    handle = Handle(files, place, fd, flags, crossing, head)
    if _has_content(head, flags):
        if live:
            contents.note_source(files, place, fd)
        contents.record(lane, files, crossing, place, fd, head["number"], step=call.numbered)
    else:
        handle.stale = bool(head["size"] and not head["stream"])
    return fd


def _replay(lane: Lane, files: Files, place: Place, call: Call, path: Any, flags: int, live: bool) -> int:
    shadow = files.shadow
    assert shadow is not None
    with context.passthrough():
        live = live and os.path.exists(place.absolute)
    try:
        crossing = lane.begin(call)
    except NotOnTape:
        if live:
            return _open_live(files, place, flags, None)
        if (fd := _improvise(files, place, path, flags)) is not None:
            return fd
        crossing = lane.begin(call._replace(optional=False))
    try:
        head: Data = crossing.answer("result", lambda: None, last=True)
    except FileNotFoundError:
        if live:
            return _open_live(files, place, flags, None)
        if not flags & _CHANGES:
            with context.passthrough():
                shadow.keep(place.portable, None)
        raise
    with context.passthrough():
        if head["folder"]:
            fd = os.open(shadow.folder(place.portable, place.absolute), os.O_RDONLY)
            return Handle(files, place, fd, flags, crossing, head).fd
        copy = shadow.new_file()
    whole = _has_content(head, flags)
    if whole:
        _fill(lane, files, crossing, place, copy, head["number"])
    with context.passthrough():
        if live and os.path.isfile(place.absolute):
            os.unlink(copy)
        else:
            live = False
            if flags & os.O_APPEND and shadow.continues(place.portable, copy, head["size"]):
                whole = True
            elif not whole:
                os.truncate(copy, 0 if head["stream"] else head["size"])  # a hole, for `tell` and `seek`
            handle = Handle(files, place, _open_copy(copy, flags), flags, crossing, head)
            handle.copy = copy
            os.link(copy, copy + ".open")  # the copy may be replaced while this handle still needs filling
            if flags & _TMPFILE != _TMPFILE and (whole or not (head["size"] or head["stream"])):
                shadow.keep(place.portable, copy)
            else:
                shadow.forget(place.portable)
                os.unlink(copy)
    if whole and not live and files.run.rules < 2 and not flags & _CHANGES and is_program(place.caller):
        _compare_beside(files, place, copy)
    return _open_live(files, place, flags, crossing) if live else handle.fd


def _compare_beside(files: Files, place: Place, copy: str) -> None:
    """A tape of the first rules holds as state what is code now: a tracked file beside the project."""
    run: Any = files.run
    if files.is_tracked_beside(place) and total(run, place.absolute) not in (None, total(run, copy)):
        requests = (entry.begin.request for entry in run.index.entries.values() if entry.begin.kind == "file")
        changes = (each for each in requests if each.get("op") in ("write", "update", "rename", "remove", "truncate"))
        if not any(place.portable in (each.get("path"), each.get("to")) for each in changes):
            run.drift(
                "unused",
                files.source_name(place),
                f"{files.source_name(place)} has changed, but this older tape gives it as it was recorded",
                untried=True,
            )


def _fill(lane: Lane, files: Files, crossing: Crossing, place: Place, copy: str, version: int) -> None:
    with context.passthrough():
        fd = os.open(copy, os.O_WRONLY)
    try:
        contents.replay(lane, files, crossing, place, fd, version)
    finally:
        with context.passthrough():
            os.close(fd)


def _open_copy(copy: str, flags: int) -> int:
    return os.open(copy, flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC))


def _open_live(files: Files, place: Place, flags: int, crossing: Crossing | None) -> int:
    with context.passthrough():
        fd = os.open(place.absolute, flags)
        regular = stat.S_ISREG(os.fstat(fd).st_mode)
    if regular:
        contents.note_source(files, place, fd)
    return Handle(files, place, fd, flags, crossing, {}).fd


def _improvise(files: Files, place: Place, path: Any, flags: int) -> int | None:
    """A harmless answer to an open that the tape lacks, or None if it must be a divergence."""
    shadow, portable, program = files.shadow, place.portable, is_program(place.caller)
    assert shadow is not None
    if program and files.run.is_edited() and FILE.log_path(_call(place, flags, True).request):
        files.run.drift("miss", portable, f"other lines were logged to {portable}")
    elif program and (flags & _CHANGES or portable not in shadow.copies):
        return None
    elif program:
        files.run.drift("miss", portable, f"{portable} was read more often than when it was recorded")
    elif place.given and files.run.is_edited():
        files.run.drift("miss", portable, f"a write to {portable} is new, and was not made")
    elif place.caller is Caller.LOG and flags & _CHANGES and (not files.run.is_request or files.run.is_edited()):
        files.run.drift(
            "miss", portable, f"the log file {portable} is new, and was not written"
        )  # else an earlier request opened it
    with context.passthrough():
        copy = shadow.copies.get(portable)
        if copy and flags & os.O_CREAT and flags & os.O_EXCL:
            raise answers.failure(path, errno.EEXIST)
        if flags & _TMPFILE == _TMPFILE:
            copy = shadow.new_file()
        elif copy is None:
            if portable in shadow.copies and not flags & os.O_CREAT:
                raise answers.failure(path)
            if not flags & _CHANGES:
                return Handle(files, place, os.open(place.absolute, flags), flags, None, {}).fd
            copy = shadow.new_file()
            shadow.keep(portable, copy)
        return Handle(files, place, _open_copy(copy, flags), flags, None, {}).fd


def _before_call(place: Place) -> Call:
    request = {"op": "before", "path": place.portable}
    return Call("file", f"read {place.portable}", request, numbered=False, optional=True)


def keep_before(lane: Lane, files: Files, place: Place) -> bool:
    """Whether a path exists. An installed file is taped before its first change, since its reads were not."""
    if not place.installed or files.shadow is not None or files.is_written(place.portable):
        return True
    with context.passthrough():
        if not os.path.isfile(place.absolute) or not os.access(place.absolute, os.R_OK):
            return os.path.lexists(place.absolute)
        file = open(place.absolute, "rb")  # noqa: SIM115
    with file:
        crossing = lane.begin(_before_call(place))
        version = crossing.answer("result", lambda: next(files.numbers), last=True)
        contents.record(lane, files, crossing, place, file.fileno(), version)
    return True


def _installed_before(lane: Lane, files: Files, place: Place) -> str | None:
    assert files.shadow is not None
    if place.portable not in files.before:
        with suppress(NotOnTape):
            crossing = lane.begin(_before_call(place))
            with context.passthrough():
                copy = files.shadow.new_file()
            _fill(lane, files, crossing, place, copy, crossing.answer("result", lambda: 0, last=True))
            files.before[place.portable] = copy
    return files.before.get(place.portable)
