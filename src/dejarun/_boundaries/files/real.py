"""The backend that acts on the real files, and tapes what it finds: for a recording, and a fork's live calls."""

import itertools
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries.files import contents
from dejarun._boundaries.files.handles import Handle
from dejarun._boundaries.files.on_behalf import Caller, is_program
from dejarun._boundaries.files.place import CHANGES, NAMELESS, Place, signature
from dejarun._boundaries.files.state import CHANGED, LEFT, STATE, Ask, Files, Merge
from dejarun._engine import context, source_digests
from dejarun._engine.run import Run
from dejarun._system import link_to
from dejarun._tape.records import SET_UP
from dejarun.ext import PLAIN, Call, Crossing, Data, Lane

# These may pass for regular files, but a read of our own would block, drain them, or see other content.
_NEVER_THE_SAME = ("/proc/", "/sys/", "/dev/stdin", "/dev/fd/")
_FIRST_OF_SET_UP = 1 << 30  # set-up shares a tape with a request, whose numbers start at 0


class RealFiles(Files):
    """In a fork it works beside the run's `shadow`, and either may be handed a descriptor that the other opened."""

    is_real = True

    def __init__(self, run: Run, shadow: Files | None = None) -> None:
        super().__init__(run)
        self.numbers = itertools.count(_FIRST_OF_SET_UP if run.root.n == SET_UP else 0)  # of handles and contents
        if shadow is not None:
            self.handles, self.numbers = shadow.handles, itertools.count(run.started)  # beyond the parent tape's
        self._listed: dict[str, str] = {}
        self._seen: dict[str, tuple[str, tuple[int, ...] | None]] = {}

    def open(
        self, lane: Lane, place: Place, call: Call, flags: int, from_disk: bool, really: Callable[..., int]
    ) -> int:
        existed, fd = self._keep_before(lane, place), -1

        def describe() -> Data:
            nonlocal fd
            fd = really()
            status = os.fstat(fd)
            folder = stat.S_ISDIR(status.st_mode)
            stream = not folder and (place.absolute.startswith(_NEVER_THE_SAME) or not stat.S_ISREG(status.st_mode))
            return {
                "number": next(self.numbers),
                "size": status.st_size,
                "block": status.st_blksize,
                "folder": folder,
                "stream": stream,
                "seekable": not stream or _can_seek(fd),
                "terminal": stream and os.isatty(fd),
            }

        crossing = lane.begin(call)
        head = crossing.answer("result", describe, last=True)
        handle = _RealHandle(self, place, fd, flags, crossing, head)
        if contents.is_taped(head, flags):
            if from_disk:
                contents.note_source(self, place, fd)
            contents.record(lane, self, crossing, place, fd, head["number"], step=call.numbered)
        else:
            handle.stale = bool(head["size"] and not head["stream"])
        if flags & CHANGES and flags & NAMELESS != NAMELESS:
            self.wrote(place, existed)
        return fd

    def query(self, lane: Lane, place: Place, op: str, ask: Ask, merge: Merge) -> Data:
        self.reads_from_disk(place)  # it puts on the tape whether the path is state
        if op == "list" and place.in_project:
            self._listed[place.portable] = place.absolute
        return lane.cross(self.call(op, place), lambda: ask(None), PLAIN)

    def change(self, lane: Lane, places: list[Place], call: Call, replaces: bool, really: Callable[[], Any]) -> None:
        existed = [(place, self._keep_before(lane, place)) for place in places if replaces]
        lane.cross(call, really, PLAIN)
        for place, was_there in existed[call.request["op"] == "link" :]:  # a link leaves its source alone
            self.wrote(place, was_there)

    def change_folder(self, lane: Lane, place: Place, path: Any, chdir: Callable[[Any], None]) -> None:
        def enter(_: None) -> Data:
            chdir(path)
            return self.run.paths.portable(os.getcwd())

        self.query(lane, place, "chdir", enter, lambda recorded, _: recorded)

    def on_disk(self, place: Place) -> str:
        return place.absolute

    def temporary_folder(self, search: Callable[[], str]) -> Data:
        return self.run.fact("file", "tempdir", search)

    def _keep_before(self, lane: Lane, place: Place) -> bool:
        """Tape an installed file before its first change, since its reads were not. Says whether the path exists."""
        if not place.installed or self.is_written(place.portable):
            return True
        with context.passthrough():
            if not os.path.isfile(place.absolute) or not os.access(place.absolute, os.R_OK):
                return os.path.lexists(place.absolute)
            file = open(place.absolute, "rb")  # noqa: SIM115
        with file:
            crossing = lane.begin(self.call("before", place, title="read"))
            version = crossing.answer("result", lambda: next(self.numbers), last=True)
            contents.record(lane, self, crossing, place, file.fileno(), version)
        return True

    def _is_changed_by_others(self, portable: str, absolute: str) -> bool:
        """Whether something that we cannot see, such as a child process, has changed a path during the run."""
        now: tuple[int, ...] | None = None
        with suppress(OSError):
            status = os.stat(absolute)
            now = () if stat.S_ISDIR(status.st_mode) else signature(status)
            if now and (not stat.S_ISREG(status.st_mode) or self.run.started < status.st_ctime_ns <= time.time_ns()):
                return True
        if portable not in self._seen and now and self._leads_outside(absolute):
            return True
        return self._seen.setdefault(portable, (absolute, now))[1] != now

    def _leads_outside(self, absolute: str) -> bool:
        """Whether a path is a link to something that is no code of the project or its repository."""
        real = os.path.realpath(absolute)
        portable = self.run.paths.portable(real)
        return portable.startswith("/") and not self._is_beside(Place(real, portable, False, Caller.USER))

    def _wind_up(self) -> None:
        if context.process_lane() is not None and source_digests.is_installed_program(self.run):
            self.run.declare(STATE, ".", True)
        for portable, (absolute, _) in list(self._seen.items()):
            if self._is_changed_by_others(portable, absolute):
                self._declare_state(portable)
        for portable, absolute in list(self._listed.items()):
            with suppress(OSError):
                self.run.declare(LEFT, portable, os.listdir(absolute))


def _can_seek(fd: int) -> bool:
    try:
        os.lseek(fd, 0, os.SEEK_CUR)
    except OSError:
        return False
    return True


class _RealHandle(Handle):
    files: RealFiles
    _audit: Crossing | None = None

    def _catch_up(self, lane: Lane, key: str) -> None:
        self._notice_others()
        if self.stale and stat.S_ISREG(self.identity.st_mode):
            self.stale = False
            self.files.run.declare(CHANGED, key, version := next(self.files.numbers))
            contents.record(lane, self.files, self._begin(lane, "reread", key), self.place, self.fd, version)

    def _keep_uncompared(self, lane: Lane, op: str, value: Data) -> None:
        self._audit = self._audit or self._begin(lane, "written", str(self.number))
        self._audit.send(op, value)

    def _release(self, lane: Lane, still_open: bool) -> None:
        """Keep, for people, what native code or a child wrote through the descriptor of a new file."""
        is_new = self.flags & (os.O_TRUNC | os.O_EXCL)
        if not (still_open and is_new and is_program(self.place.caller)) or context.collecting():
            return
        self._notice_others()
        if not self.stale:
            return
        with context.passthrough():
            try:
                fd = os.open(link_to(self.fd), os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                return
        try:
            audit = self._begin(lane, "written", str(self.number))
            for piece in contents.pieces(fd):
                audit.send("write", piece)
        finally:
            with context.passthrough():
                os.close(fd)
