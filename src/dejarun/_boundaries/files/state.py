"""What a run knows about paths: where each is, and whether a replay takes it from the disk or from the tape.

`Files` is also the interface of the two backends, `real.py` and `shadow.py`.
"""

from __future__ import annotations

import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.files import on_behalf
from dejarun._boundaries.files.on_behalf import Caller
from dejarun._boundaries.files.place import Place
from dejarun._boundaries.files.rules import Rules
from dejarun._engine import callers, context, source_digests
from dejarun._engine.paths import PACKAGE, STDLIB, lineage
from dejarun._system import link_to
from dejarun.ext import Call, Data, Lane

if TYPE_CHECKING:
    from dejarun._boundaries.files.handles import Handle
    from dejarun._engine.run import Run

# Fact tables, by portable path.
STATE = source_digests.STATE
INSTALLED = "file.installed"  # installed paths that the run wrote -> whether they existed before
LEFT = "file.left"  # project folders that the run listed -> the names that it left in them
CHANGED = "file.changed"  # a read of an open file -> the number of the content that it found, if others had changed it

_SYSTEM = (
    "/usr/lib", "/usr/lib64", "/usr/share", "/usr/include", "/usr/local/lib", "/usr/local/share", "/lib", "/lib64",
    "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/System/Library",
)  # fmt: skip
_getcwd, _fstat = os.getcwd, os.fstat
Ask = Callable[[Any], Data]  # asks the disk about a path; None means the path as the program gave it
Merge = Callable[[Data, Data], Data]  # (recorded, now) -> the answer for a project path


def _rules(run: Run) -> Rules:
    return Rules(run.paths.project, run.settings.state)


def _installed_folders(project: str) -> tuple[str, ...]:
    folders = [STDLIB, PACKAGE, *_SYSTEM, *(path for path in sys.path if str(path).endswith("-packages"))]
    if sys.prefix != sys.base_prefix:
        folders += [os.path.join(sys.prefix, "bin"), os.path.join(sys.prefix, "lib")]
    return tuple(f"{folder}/" for folder in folders if not f"{project}/".startswith(f"{folder}/"))


class Files(ABC):
    """The file boundary's state for one run, and what it does with each kind of call."""

    is_real: bool  # its calls reach the disk, so a fork must make them live

    def __init__(self, run: Run) -> None:
        self.run = run
        self.handles: dict[int, Handle] = {}
        self.pieces: dict[Any, Any] = {}  # see `contents`
        self.turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # see `changes._compare`
        self.stands_for: dict[str, str] = {}  # a stand-in folder -> the absolute path that the program knows
        self.recorded: defaultdict[str, dict[str, Data]] = defaultdict(dict)  # the tape's fact tables, to compare with
        self._installed = _installed_folders(run.paths.project)
        self._by_rule: dict[str, bool] = {}
        self._beside: dict[str, bool] = {}
        self.written: set[str] = set()
        self._state = dict(run.facts(STATE))
        self._installed_written = dict(run.facts(INSTALLED))
        run.at_finish(self._finish)

    @abstractmethod
    def open(
        self, lane: Lane, place: Place, call: Call, flags: int, from_disk: bool, really: Callable[..., int]
    ) -> int:
        """Give a descriptor. `really` opens the program's path, or the one that it is given.

        Args:
            from_disk: What `reads_from_disk` said, for an `open` that changes nothing.
        """

    @abstractmethod
    def query(self, lane: Lane, place: Place, op: str, ask: Ask, merge: Merge) -> Data:
        """Answer a question about a path."""

    @abstractmethod
    def change(self, lane: Lane, places: list[Place], call: Call, replaces: bool, really: Callable[[], Any]) -> None:
        """Remove, rename or otherwise change paths. `replaces` says that they have other content afterwards."""

    @abstractmethod
    def change_folder(self, lane: Lane, place: Place, path: Any, chdir: Callable[[Any], None]) -> None:
        """Change the working folder."""

    @abstractmethod
    def on_disk(self, place: Place) -> str | None:
        """Where the run's own content of a file is."""

    @abstractmethod
    def temporary_folder(self, search: Callable[[], str]) -> Data:
        """The folder that `tempfile` is to use."""

    @abstractmethod
    def _wind_up(self) -> None:
        """The backend's own work at the end of the run, done in `passthrough`."""

    def _is_changed_by_others(self, portable: str, absolute: str) -> bool:
        return False

    def call(self, op: str, place: Place, *, title: str = "", optional: bool = True, **details: Data) -> Call:
        """Describe a call that is no step."""
        request = {"op": op, "path": place.portable, **details}
        return Call("file", f"{title or op} {place.portable}", request, False, optional, self.is_real)

    def cwd(self) -> str:
        return self.stands_for.get(folder := _getcwd(), folder)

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
        if installed and not writing and not self._installed_written and dir_fd is None:
            return None
        if not writing and dir_fd is None and absolute.endswith(".py") and callers.owner_of(absolute) == callers.OURS:
            return None  # an adapter's source, for a traceback that has other frames in a replay
        portable = self.run.paths.portable(absolute)
        if not portable.startswith("/"):
            absolute = os.path.normpath(os.path.join(self.run.paths.project, portable))
        if installed and not writing and dir_fd is None:
            if self.is_written(portable):
                installed = False
            elif self.is_real:  # only a replay must hide what the run has yet to install
                return None
        elif installed and not writing:
            installed = False
        caller = on_behalf.find(portable)
        if caller is Caller.INTERPRETER and not writing and dir_fd is None and portable not in self.written:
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
            folder = os.path.realpath(link_to(dir_fd))
        return self.stands_for.get(folder, folder)

    def is_written(self, portable: str) -> bool:
        """Whether this run has so far written a path, or made a folder above it."""
        return not self.written.isdisjoint(lineage(portable))

    def has_written(self, path: str) -> bool:
        """Whether this run has so far written this very path, as the program spells it."""
        if not self.written:
            return False
        try:
            absolute = os.path.normpath(path if path.startswith("/") else os.path.join(self.cwd(), path))
        except OSError:
            return False
        return self.run.paths.portable(absolute) in self.written

    def is_new(self, portable: str) -> bool:
        """Whether the recording went on to create an installed path that this replay has not yet."""
        made = any(self._installed_written.get(path) is False for path in lineage(portable))
        return made and not self.is_written(portable)

    def wrote(self, place: Place, existed: bool = True) -> None:
        """Count a path, and all below it, as state from now on."""
        portable = place.portable
        if portable in self.written:
            return
        if place.installed and not self.is_written(portable) and portable not in self._installed_written:
            self._installed_written[portable] = existed
            self.run.declare(INSTALLED, portable, existed)
        self.written.add(portable)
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
            if self._by_rule[portable] or self._is_changed_by_others(portable, place.absolute):
                self._declare_state(portable)
                return False
        return True

    def _is_state_by_rule(self, portable: str) -> bool:
        try:
            return self.run.set_up().state(_rules).is_state(portable)
        except Exception as error:
            self.run.abandon_tape(error)
            return True

    def _declare_state(self, portable: str, below: bool = False) -> None:
        if portable != "." and self._state.get(portable) not in (True, below):
            self._state[portable] = below
            self.run.declare(STATE, portable, below)

    def _finish(self) -> None:
        for handle in list(self.handles.values()):
            handle.finish()
        with context.passthrough():
            self._wind_up()
            for portable in map(self.run.paths.portable, source_digests.files()):
                if source_digests.is_state(self._state, portable) and portable not in self.written:
                    self.run.declare(source_digests.RAN, portable, True)
