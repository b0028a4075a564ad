"""What a run knows about paths: where each is, and whether a replay takes it from the disk or from the tape."""

from __future__ import annotations

import itertools
import os
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._boundaries.files import on_behalf
from dejarun._boundaries.files.on_behalf import Caller
from dejarun._boundaries.files.rules import Rules
from dejarun._boundaries.files.shadow import Shadow
from dejarun._engine import context, source_digests
from dejarun._engine.paths import PACKAGE, STDLIB
from dejarun._tape.records import SET_UP
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._boundaries.files.handles import Handle
    from dejarun._engine.run import Run

# Fact tables, by portable path.
STATE = source_digests.STATE
INSTALLED = "file.installed"  # installed paths that the run wrote -> whether they existed before
LEFT = "file.left"  # project folders that the run listed -> the names that it left in them
_COMPARED = (LEFT, "file.changed", "file.log", "file.shape")

_SYSTEM = (
    "/usr/lib", "/usr/lib64", "/usr/share", "/usr/include", "/usr/local/lib", "/usr/local/share", "/lib", "/lib64",
    "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/System/Library",
)  # fmt: skip
_getcwd, _fstat = os.getcwd, os.fstat


class Place(NamedTuple):
    """A path that the program named.

    Attributes:
        absolute: Where it is on this machine. A replay may read that, and never writes it.
        portable: How the tape names it.
        installed: Part of the interpreter, a package or the system, which is on the tape only once it is written.
        given: It passes for a library's housekeeping, but the program gave the library this very path to write.
    """

    absolute: str
    portable: str
    installed: bool
    caller: Caller
    given: bool = False

    @property
    def in_project(self) -> bool:
        return not self.installed and not self.portable.startswith("/")


def signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _rules(run: Run) -> Rules:
    return Rules(run.paths.project, run.settings.state)


def _installed_folders(project: str) -> tuple[str, ...]:
    folders = [STDLIB, PACKAGE, *_SYSTEM, *(path for path in sys.path if str(path).endswith("-packages"))]
    if sys.prefix != sys.base_prefix:
        folders += [os.path.join(sys.prefix, "bin"), os.path.join(sys.prefix, "lib")]
    return tuple(f"{folder}/" for folder in folders if not f"{project}/".startswith(f"{folder}/"))


def _upwards(path: str) -> list[str]:
    """A portable path, then the folders above it."""
    paths = [path]
    while path := path.rpartition("/")[0]:
        paths.append(path)
    return paths


class Files:
    """The file boundary's state for one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.shadow = None if not run.replaying else Shadow(run.shadow)
        self.handles: dict[int, Handle] = {}
        self.numbers = itertools.count(1 << 30 if run.root.n == SET_UP else 0)
        self.latest: dict[str, dict[str, Data]] = {}  # in a replay: a path's last answer to each kind of question
        self.pieces: dict[Any, Any] = {}  # see `contents`
        self.before: dict[str, str] = {}  # in a replay: copies of installed files as they were before the run
        self.listed: dict[str, str] = {}
        self.turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # see `changes._compare`
        self._started = run.started
        self._installed = _installed_folders(run.paths.project)
        self._by_rule: dict[str, bool] = {}
        self._beside: dict[str, bool] = {}
        self._seen: dict[str, tuple[str, tuple[int, ...] | None]] = {}
        self._written: set[str] = set()
        self._state = dict(run.facts(STATE))
        self.installed_written = dict(run.facts(INSTALLED))
        self.recorded = {} if self.shadow is None else {table: run.facts(table) for table in _COMPARED}
        run.at_finish(self._finish)

    def cwd(self) -> str:
        folder = _getcwd()
        return folder if self.shadow is None else self.shadow.stands_for.get(folder, folder)

    def handle(self, fd: object) -> Handle | None:
        """The open file behind a descriptor, if this run opened it."""
        found = self.handles.get(fd) if isinstance(fd, int) else None
        if found is not None:
            with suppress(OSError):
                if os.path.samestat(_fstat(found.fd), found.identity):
                    return found
            found.close()  # it was closed where we could not see, and the number may be another file's now
        return None

    def locate(self, path: Any, dir_fd: int | None = None, *, writing: bool = False) -> Place | None:
        """Where a path or descriptor leads, or None if the call is none of the tape's business."""
        if isinstance(path, int):
            handle = self.handle(path)
            return None if handle is None else handle.place._replace(caller=on_behalf.find(handle.place.portable))
        try:
            text = os.fsdecode(path)
            if not text or "\0" in text:
                return None
            if not text.startswith("/"):
                text = os.path.join(self._folder(dir_fd), text)
        except (TypeError, OSError):  # the real call will say what is wrong
            return None
        absolute = "/" + os.path.normpath(text).lstrip("/")
        installed = (absolute + "/").startswith(self._installed)
        if installed and not writing and not self.installed_written and dir_fd is None:
            return None
        portable = self.run.paths.portable(absolute)
        if not portable.startswith("/"):
            absolute = os.path.normpath(os.path.join(self.run.paths.project, portable))
        if installed and not writing and dir_fd is None:
            if self.is_written(portable):
                installed = False
            elif self.shadow is None:
                return None
        elif installed and not writing:
            installed = False
        caller = on_behalf.find(portable)
        if caller is Caller.INTERPRETER and not writing and dir_fd is None and portable not in self._written:
            return None
        if caller is Caller.INTERPRETER or (caller is Caller.LIBRARY and (absolute + "/").startswith(self._installed)):
            caller = Caller.HOUSEKEEPING
        return Place(absolute, portable, installed, caller)

    def _folder(self, dir_fd: int | None) -> str:
        if dir_fd is None:
            return self.cwd()
        if handle := self.handle(dir_fd):
            return handle.place.absolute
        with context.passthrough():
            folder = os.readlink(f"/proc/self/fd/{dir_fd}")
        return folder if self.shadow is None else self.shadow.stands_for.get(folder, folder)

    def is_written(self, portable: str) -> bool:
        """Whether this run has so far written a path, or made a folder above it."""
        return not self._written.isdisjoint(_upwards(portable))

    @property
    def has_written_anything(self) -> bool:
        return bool(self._written)

    def has_written(self, path: str) -> bool:
        """Whether this run has so far written this very path, as the program spells it."""
        if not self._written:
            return False
        try:
            absolute = os.path.normpath(path if path.startswith("/") else os.path.join(self.cwd(), path))
        except OSError:
            return False
        return self.run.paths.portable(absolute) in self._written

    def is_new(self, portable: str) -> bool:
        """Whether the recording went on to create an installed path that this replay has not yet."""
        made = any(self.installed_written.get(path) is False for path in _upwards(portable))
        return made and not self.is_written(portable)

    def wrote(self, place: Place, existed: bool = True) -> None:
        """From now on a path, and all below it, is state."""
        portable = place.portable
        if portable in self._written:
            return
        if place.installed and not self.is_written(portable) and portable not in self.installed_written:
            self.installed_written[portable] = existed
            self.run.declare(INSTALLED, portable, existed)
        self._written.add(portable)
        if place.in_project or self._is_beside(place):
            self._declare_state(self.source_name(place), below=True)

    def source_name(self, place: Place) -> str:
        """A path from the project's folder, which holds wherever the repository is checked out."""
        return place.portable if place.in_project else os.path.relpath(place.absolute, self.run.paths.project)

    def _is_beside(self, place: Place) -> bool:
        """Whether a path is code of the same repository, outside the project's folder."""
        return self.run.rules >= 2 and self.is_tracked_beside(place)

    def is_tracked_beside(self, place: Place) -> bool:
        if place.installed or place.in_project:
            return False
        if (found := self._beside.get(place.absolute)) is None:
            name = self.source_name(place)
            with context.passthrough():
                found = name in self.run.facts("source") or self.run.set_up().state(_rules).is_tracked_beside(name)
            self._beside[place.absolute] = found
        return found

    def reads_from_disk(self, place: Place) -> bool:
        """Whether, for all that is known so far, this is a project file that the run only reads."""
        if not (place.in_project or self._is_beside(place)):
            return False
        if source_digests.is_state(self._state, portable := self.source_name(place)):
            return False
        with context.passthrough():
            if portable not in self._by_rule:
                self._by_rule[portable] = place.in_project and self._is_state_by_rule(portable)
            if self._by_rule[portable] or (self.shadow is None and self._has_changed(portable, place.absolute)):
                self._declare_state(portable)
                return False
        return True

    def _is_state_by_rule(self, portable: str) -> bool:
        try:
            return self.run.set_up().state(_rules).is_state(portable)
        except Exception as error:
            self.run.abandon_tape(error)
            return True

    def _has_changed(self, portable: str, absolute: str) -> bool:
        """Whether something that we cannot see, such as a child process, has changed a path during the run."""
        now: tuple[int, ...] | None = None
        with suppress(OSError):
            status = os.stat(absolute)
            now = () if stat.S_ISDIR(status.st_mode) else signature(status)
            if now and (not stat.S_ISREG(status.st_mode) or self._started < status.st_ctime_ns <= time.time_ns()):
                return True
        if portable not in self._seen and now and self._leads_outside(absolute):
            return True
        return self._seen.setdefault(portable, (absolute, now))[1] != now

    def _leads_outside(self, absolute: str) -> bool:
        """Whether a path is a link to something that is no code of the project or its repository."""
        real = os.path.realpath(absolute)
        portable = self.run.paths.portable(real)
        return portable.startswith("/") and not self._is_beside(Place(real, portable, False, Caller.USER))

    def _declare_state(self, portable: str, below: bool = False) -> None:
        if portable != "." and self._state.get(portable) not in (True, below):
            self._state[portable] = below
            self.run.declare(STATE, portable, below)

    def _finish(self) -> None:
        for handle in list(self.handles.values()):
            handle.finish()
        with context.passthrough():
            if (
                self.shadow is None
                and context.process_lane() is not None
                and source_digests.is_installed_program(self.run)
            ):
                self.run.declare(STATE, ".", True)
            for portable, (absolute, _) in list(self._seen.items()):
                if self._has_changed(portable, absolute):
                    self._declare_state(portable)
            for portable in map(self.run.paths.portable, source_digests.files()):
                if source_digests.is_state(self._state, portable) and portable not in self._written:
                    self.run.declare(source_digests.RAN, portable, True)
            for portable, absolute in list(self.listed.items()):
                with suppress(OSError):
                    self.run.declare(LEFT, portable, os.listdir(absolute))
            with suppress(OSError):
                if self.shadow is not None and _getcwd() in self.shadow.stands_for:
                    os.chdir(self.run.paths.project)


class LiveFiles(Files):
    """The state for those file calls of a fork that are live. They are recorded as in any recording."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.shadow, self.recorded = None, {}
        self.handles = run.state(Files).handles
        self.numbers = itertools.count(run.started)  # beyond any that the parent tape has
