"""The backend of a replay: it answers from the tape, opens copies in the shadow folder, and changes nothing else.

A project file that the run only reads is code, and is read from the disk.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._boundaries.files import answers, contents, shapes
from dejarun._boundaries.files.handles import LOGGED, Handle
from dejarun._boundaries.files.on_behalf import Caller, is_program
from dejarun._boundaries.files.place import CHANGES, NAMELESS, Place, signature
from dejarun._boundaries.files.shadow_folder import ShadowFolder
from dejarun._boundaries.files.state import CHANGED, LEFT, Ask, Files, Merge
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._kinds import FILE
from dejarun.ext import PLAIN, Call, Crossing, Data, Lane, NotOnTape


class ShadowFiles(Files):
    is_real = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.folder = ShadowFolder(run.shadow)
        self.stands_for, run.copy_of = self.folder.stands_for, self.folder.copies.get
        run.is_removed = lambda path: self.folder.copies.get(path, "") is None
        self.recorded.update({table: run.facts(table) for table in (LEFT, CHANGED, LOGGED, shapes.TABLE)})
        self._latest: dict[str, dict[str, Data]] = {}  # a path's last answer to each kind of question
        self._before: dict[str, str] = {}  # copies of installed files as they were before the run

    # Opening

    def open(
        self, lane: Lane, place: Place, call: Call, flags: int, from_disk: bool, really: Callable[..., int]
    ) -> int:
        if place.installed and not flags & CHANGES:
            if self.is_new(place.portable):
                raise answers.failure(place.absolute)
            return really(self._installed_before(lane, place))
        with context.passthrough():
            from_disk = from_disk and os.path.exists(place.absolute)
        fd = self._open_taped(lane, place, call, flags, from_disk)
        if flags & CHANGES and flags & NAMELESS != NAMELESS:
            self._latest.pop(place.portable, None)
            self.wrote(place)
        return fd

    def _installed_before(self, lane: Lane, place: Place) -> str | None:
        """A copy of an installed file, if the recording went on to change it."""
        if self._installed_written.get(place.portable) and place.portable not in self._before:
            with suppress(NotOnTape):
                crossing = lane.begin(self.call("before", place, title="read"))
                copy = context.call_through(self.folder.new_file)
                contents.replay(lane, self, crossing, place, copy, crossing.answer("result", lambda: 0, last=True))
                self._before[place.portable] = copy
        return self._before.get(place.portable)

    def _open_taped(self, lane: Lane, place: Place, call: Call, flags: int, from_disk: bool) -> int:
        try:
            crossing = lane.begin(call)
        except NotOnTape:
            if from_disk:
                return self._open_source(place, flags, None)
            if self._tolerates(place, call, flags):
                return context.call_through(lambda: self._open_untaped(place, flags))
            crossing = lane.begin(call._replace(optional=False))
        try:
            head: Data = crossing.answer("result", lambda: None, last=True)
        except FileNotFoundError:
            if from_disk:
                return self._open_source(place, flags, None)
            if not flags & CHANGES:
                with context.passthrough():
                    self.folder.keep(place.portable, None)
            raise
        with context.passthrough():
            if head["folder"]:
                fd = os.open(self.folder.stand_in(place.portable, place.absolute), os.O_RDONLY)
                return _ShadowHandle(self, place, fd, flags, crossing, head).fd
            copy = self.folder.new_file()
        if has_content := contents.is_taped(head, flags):
            contents.replay(lane, self, crossing, place, copy, head["number"])
        with context.passthrough():
            if from_disk := from_disk and os.path.isfile(place.absolute):
                os.unlink(copy)
            else:
                fd = self._open_filled(place, copy, flags, crossing, head)
        if from_disk:
            return self._open_source(place, flags, crossing)
        if has_content and self.run.rules < 2 and not flags & CHANGES and is_program(place.caller):
            self._compare_beside(place, copy)
        return fd

    def _open_filled(self, place: Place, copy: str, flags: int, crossing: Crossing, head: Data) -> int:
        """Open a copy that has what the tape holds. It stands for its path from now on, if that is the whole file."""
        is_whole = contents.is_taped(head, flags)
        if flags & os.O_APPEND and self.folder.continues(place.portable, copy, head["size"]):
            is_whole = True
        elif not is_whole:
            os.truncate(copy, 0 if head["stream"] else head["size"])  # a hole, for `tell` and `seek`
        handle = _ShadowHandle(self, place, _open_copy(copy, flags), flags, crossing, head)
        handle.copy = copy + ".open"
        os.link(copy, handle.copy)  # the copy may be replaced while this handle still needs filling
        if flags & NAMELESS != NAMELESS and (is_whole or not (head["size"] or head["stream"])):
            self.folder.keep(place.portable, copy)
        else:
            self.folder.forget(place.portable)
            os.unlink(copy)
        return handle.fd

    def _open_source(self, place: Place, flags: int, crossing: Crossing | None) -> int:
        with context.passthrough():
            fd = os.open(place.absolute, flags)
            is_regular = stat.S_ISREG(os.fstat(fd).st_mode)
        if is_regular:
            contents.note_source(self, place, fd)
        return _ShadowHandle(self, place, fd, flags, crossing, {}).fd

    def _tolerates(self, place: Place, call: Call, flags: int) -> bool:
        """Whether an open that the tape lacks is harmless. It is reported as drift, if it may be of interest."""
        run, portable, program = self.run, place.portable, is_program(place.caller)
        if program and run.is_edited() and FILE.log_path(call.request):
            run.drift("miss", portable, f"other lines were logged to {portable}")
        elif program and (flags & CHANGES or portable not in self.folder.copies):
            return False
        elif program:
            run.drift("miss", portable, f"{portable} was read more often than when it was recorded")
        elif place.given and run.is_edited():
            run.drift("miss", portable, f"a write to {portable} is new, and was not made")
        elif place.caller is Caller.LOG and flags & CHANGES and (not run.is_request or run.is_edited()):
            # In a service, an earlier request may have opened it.
            run.drift("miss", portable, f"the log file {portable} is new, and was not written")
        return True

    def _open_untaped(self, place: Place, flags: int) -> int:
        copy = self.on_disk(place)
        if copy and flags & os.O_CREAT and flags & os.O_EXCL:
            raise answers.failure(place.absolute, errno.EEXIST)
        if flags & NAMELESS == NAMELESS:
            copy = self.folder.new_file()
        elif copy is None:
            if place.portable in self.folder.copies and not flags & os.O_CREAT:
                raise answers.failure(place.absolute)
            if not flags & CHANGES:
                return _ShadowHandle(self, place, os.open(place.absolute, flags), flags, None, {}).fd
            self.folder.keep(place.portable, copy := self.folder.new_file())
        return _ShadowHandle(self, place, _open_copy(copy, flags), flags, None, {}).fd

    def _compare_beside(self, place: Place, copy: str) -> None:
        """Report an edit to a tracked file beside the project, which a tape of the first rules holds as state."""
        run: Any = self.run
        if self.is_tracked_beside(place) and shapes.total(run, place.absolute) not in (None, shapes.total(run, copy)):
            requests = (entry.begin.request for entry in run.index.entries.values() if entry.begin.kind == "file")
            changing = ("write", "update", "rename", "remove", "truncate")
            changes = (each for each in requests if each.get("op") in changing)
            if not any(place.portable in (each.get("path"), each.get("to")) for each in changes):
                name = self.source_name(place)
                summary = f"{name} has changed, but this older tape gives it as it was recorded"
                run.drift("unused", name, summary, untried=True)

    # Questions

    def query(self, lane: Lane, place: Place, op: str, ask: Ask, merge: Merge) -> Data:
        from_disk = self.reads_from_disk(place)
        with context.passthrough():
            if place.installed:
                if self.is_new(place.portable):
                    raise answers.failure(place.absolute)
                return ask(None)
            present = from_disk and os.path.lexists(place.absolute)
        try:
            recorded = self._taped_answer(lane, place, op, ask, from_disk)
        except FileNotFoundError:
            if not present:
                raise
            with context.passthrough():
                return ask(place.absolute)
        if present:
            with context.passthrough(), suppress(OSError):
                return merge(recorded, ask(place.absolute))
        return recorded

    def _taped_answer(self, lane: Lane, place: Place, op: str, ask: Ask, from_disk: bool) -> Data:
        """The tape's next answer. Failing that its last one, or else what the shadow or the disk says."""
        latest = self._latest.setdefault(place.portable, {})
        try:
            latest[op] = lane.cross(self.call(op, place), lambda: None, PLAIN)
        except OSError as error:
            latest[op] = OSError(error.errno, error.strerror, error.filename)
            raise
        except NotOnTape:
            if op not in latest:
                copy = self.folder.copies.get(place.portable, place.absolute)
                if copy is None:
                    raise answers.failure(place.absolute) from None
                if place.caller is Caller.USER and not from_disk and (copy == place.absolute or op == "list"):
                    return lane.cross(self.call(op, place, optional=False), lambda: None, PLAIN)
                with context.passthrough():
                    return ask(copy)
        if isinstance(answer := latest[op], OSError):
            raise OSError(answer.errno, answer.strerror, answer.filename)
        return answer

    def on_disk(self, place: Place) -> str | None:
        return self.folder.copies.get(place.portable)

    def temporary_folder(self, search: Callable[[], str]) -> Data:
        return self.run.fact("file", "tempdir", search) if "tempdir" in self.run.facts("file") else "/tmp"

    # Changes

    def change(self, lane: Lane, places: list[Place], call: Call, replaces: bool, really: Callable[[], Any]) -> None:
        op, first, last = call.request["op"], places[0], places[-1]
        is_made_again = op == "mkdir" and bool(self.on_disk(first))  # once more than was recorded, it must fail
        try:
            lane.cross(call._replace(optional=call.optional or is_made_again), really, PLAIN)
        except NotOnTape:
            if last.caller is Caller.LOG:
                self.run.drift("miss", call.name, f"a logging handler made a new change: {call.name}")
            elif last.given and self.run.is_edited():
                self.run.drift("miss", call.name, f"a change is new, and was not made: {call.name}")
            if is_made_again:
                raise answers.failure(first.absolute, errno.EEXIST) from None
        for place in places:
            self._latest.pop(place.portable, None)
        if not replaces:
            return
        for place in places[op == "link" :]:  # a link leaves its source alone
            self.wrote(place)
        with context.passthrough():  # keep the shadow true, for the calls that the tape lacks
            if op == "rename":
                self.folder.move(first.portable, last.portable)
            elif op == "mkdir":
                self.folder.stand_in(first.portable, first.absolute)
            elif op in ("remove", "rmdir"):
                self.folder.keep(first.portable, None)
            else:
                self.folder.forget(last.portable)

    def change_folder(self, lane: Lane, place: Place, path: Any, chdir: Callable[[Any], None]) -> None:
        def look(other: Any) -> Data:
            os.stat(os.path.join(other or path, "."))
            return place.portable

        reached = self.query(lane, place, "chdir", look, lambda recorded, _: recorded)
        absolute = os.path.normpath(os.path.join(self.run.paths.project, reached))
        with context.passthrough():
            # Imports read the real folder, so a project's own is entered for real.
            ours = (place.installed or not reached.startswith("/")) and os.path.isdir(absolute)
            chdir(absolute if ours else self.folder.stand_in(reached, absolute))

    def _wind_up(self) -> None:
        with suppress(OSError):
            if os.getcwd() in self.stands_for:
                os.chdir(self.run.paths.project)


def _open_copy(copy: str, flags: int) -> int:
    return os.open(copy, flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC))


class _ShadowHandle(Handle):
    files: ShadowFiles
    copy: str | None = None  # a name of its file in the shadow folder

    def _catch_up(self, lane: Lane, key: str) -> None:
        if self.copy and (version := self.files.recorded[CHANGED].get(key)) is not None:
            contents.replay(lane, self.files, self._begin(lane, "reread", key), self.place, self.copy, version)
            self._expected = signature(context.call_through(lambda: os.fstat(self.fd)))

    def _release(self, lane: Lane, still_open: bool) -> None:
        if self.copy:
            with context.passthrough(), suppress(OSError):
                os.unlink(self.copy)
