"""A recording's watcher. It notes each path as it was before native code first named it, and lets every call go on.

A file that is opened is copied. One that is only listed or asked about goes by its size. If Python or a child changes
a path that native code then names again, a new *era* begins: a replay lays out that era's files at the same call.
"""

import errno
import os
import stat
from collections import Counter
from contextlib import suppress
from typing import Any

from dejarun._engine.paths import lineage
from dejarun._native import kernel
from dejarun._native.kernel import Notice, Syscall
from dejarun._native.places import Places, resolve
from dejarun._native.watcher import FORKED, Caller, FileCall, Watcher

_LARGEST_OF_A_CACHE = 1 << 20  # a larger file there is a model or the like, which is installed more than it is state
_MOST_PATHS = 100_000
_Signature = tuple[int, ...] | None


def _signature(status: os.stat_result | None) -> _Signature:
    if status is None:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else (status.st_ino,)


def _status(path: str, follow: bool = False) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError:
        return None


class Copier(Watcher):
    replays = False

    def __init__(self, folder: str, places: Places, cap: int) -> None:
        """`cap` is the most bytes that all copies may hold together."""
        super().__init__(folder, places)
        self._room = cap
        self._era = 0
        self._known: dict[str, _Signature] = {}
        self._era_of: dict[str, int] = {}  # a path -> the latest era that replaced it, with all below it
        self._listed: dict[str, set[str]] = {}
        self._opened: dict[str, str | None] = {}  # -> why it has no copy, if it has none
        self._changed: set[str] = set()  # by native code
        self._replaced: set[str] = set()  # by Python
        self._touches: Counter[str] = Counter()
        self._notes: list[dict[str, Any]] = []
        self._copies = 0

    def on_child(self, notice: Notice, shape: Syscall) -> None:
        if shape.op != "execute":
            return
        with suppress(OSError):
            program = kernel.Memory(notice.thread).text(notice.args[0])
            status = os.stat(program)
            if status.st_mode & stat.S_ISUID and os.geteuid() != 0:
                self.tell(None, "unprivileged", program)
            elif not self.shared[FORKED] and (caller := self.native_caller(notice.thread)):
                self.tell(caller, "uncaptured", f"a new process, {program}")

    def on_other(self, notice: Notice, shape: Syscall) -> None:
        if shape.op == "execute" or (caller := self.native_caller(notice.thread)) is None:
            return
        if shape.op == "attributes":
            return self._on_attributes(notice, shape)
        if (what := self.address(notice, shape)) is None or self.serves_a_boundary(notice.thread):
            return
        is_tcp = self.is_tcp(notice)
        if caller.thread is not None or is_tcp:  # an event loop's look-ups are made by threads of its own
            fd = notice.args[0] & 0xFFFFFFFF
            status = _status(f"/proc/{notice.thread}/fd/{fd}", follow=True) if is_tcp else None
            self.tell(caller, "uncaptured", what, socket=status and (fd, status.st_ino))

    def _on_attributes(self, notice: Notice, shape: Syscall) -> None:
        """Note whether the path is there. A replay sets no mode or time, and needs to know no more."""
        with suppress(OSError):
            path = resolve(self.file_call(notice, shape).paths[0], True, self._target)
            if self.places.is_state(path) and not self._is_stale(path, status := _status(path)):
                self._note(path, status)
        self._tell_notes(None)

    def _tell_notes(self, caller: Caller | None) -> None:
        if self._notes:
            notes, self._notes = self._notes, []
            self.tell(caller if any("copy" in note for note in notes) else None, "notes", "", notes=notes)

    def on_file(self, notice: Notice, shape: Syscall, call: FileCall) -> None:
        if not any(self.places.is_state(os.path.normpath(path)) for path in call.paths):
            return
        if (caller := self.native_caller(notice.thread)) is None:
            if self._changed and (call.op in ("remove", "rename") or call.flags & os.O_TRUNC):
                named = (resolve(path, call.follows, self._target) for path in call.paths)
                self._replaced.update(path for path in named if path in self._known)
            return
        try:
            paths = [resolve(path, call.follows, self._note_link) for path in call.paths]
        except OSError:
            return
        if all(map(self.places.is_state, paths)) and not (call.op != "open" and self.places.is_on_the_way(paths[0])):
            self._use(caller, call, paths)
        self._tell_notes(caller)

    def _use(self, caller: Caller, call: FileCall, paths: list[str]) -> None:
        if len(self._known) > _MOST_PATHS:
            return self.tell(caller, "uncaptured", f"a use of more than {_MOST_PATHS} files")
        existed = []
        for path in paths:
            self._touches[path] += 1
            status = _status(path)
            existed.append(status is not None)
            self._catch_up(path, status)
            self._note(path, status)
            if status is None:
                self._note(parent := os.path.dirname(path), _status(parent))
            elif call.op in ("rename", "link"):
                self._keep_tree(caller, call, path, paths[-1])
            elif stat.S_ISDIR(status.st_mode):
                if call.op in ("open", "remove") and not call.flags & (os.O_PATH | os.O_ACCMODE):
                    self._list(path)
            elif call.op in ("open", "truncate") and not call.flags & (os.O_TRUNC | os.O_PATH):
                self._keep(caller, call, path, status)
        if call.writes and not (call.op == "mkdir" and existed[0]):
            for path in set(paths) - self._changed:
                self._changed.add(path)
                self._notes.append({"written": path})
        if call.writes or (existed[0] and not self.places.is_private(paths[0])):
            self.tell(caller, "used", os.path.dirname(paths[0]))

    def _catch_up(self, path: str, status: os.stat_result | None) -> None:
        """Begin an era, if something else has changed what native code is about to see."""
        above = lineage(path)
        stale = {each for each in self._replaced if each in above or os.path.dirname(each) == path}
        for folder in above[1:]:
            if folder in self._known or os.path.dirname(folder) in self._listed:
                stale |= {folder} if self._is_stale(folder, _status(folder)) else set()
        if self._is_stale(path, status):
            stale.add(path)
        if path in self._listed:
            with suppress(OSError):
                names = {*os.listdir(path), *self._listed[path]}
                children = (os.path.join(path, name) for name in names)
                stale |= {child for child in children if self._is_stale(child, _status(child))}
        if not stale:
            return
        self._era += 1
        self._era_of |= dict.fromkeys(stale, self._era)
        self._notes.append({"era": self._era, "path": path, "touch": self._touches[path], "replaced": sorted(stale)})
        for known in [each for each in self._known if not stale.isdisjoint(lineage(each))]:
            for table in (self._known, self._listed, self._opened):
                table.pop(known, None)
            self._changed.discard(known)
            self._replaced.discard(known)
        for each in stale:
            self._note(each, _status(each))

    def _is_stale(self, path: str, status: os.stat_result | None) -> bool:
        if path in self._changed:
            return False
        if path in self._known:
            return self._known[path] != _signature(status)
        parent = os.path.dirname(path)
        was_absent = parent in self._listed or self._known.get(parent, ()) is None
        return status is not None and was_absent and self.places.is_state(path)

    def _note(self, path: str, status: os.stat_result | None) -> None:
        if path not in self._known and path not in self._changed:
            self._known[path] = _signature(status)
            self._notes.append(self._describe(path, status))

    def _describe(self, path: str, status: os.stat_result | None) -> dict[str, Any]:
        era = max((self._era_of.get(each, 0) for each in lineage(path)), default=0) if self._era else 0
        entry: dict[str, Any] = {"file": path, "era": era, "kind": "missing"}
        if status is None:
            return entry
        if stat.S_ISLNK(status.st_mode):
            return entry | {"kind": "link", "target": self._target(path) or "."}
        if stat.S_ISDIR(status.st_mode):
            return entry | {"kind": "listed" if path in self._listed else "folder"}
        return entry | {"kind": "file", "size": status.st_size, "modified": status.st_mtime_ns, "mode": status.st_mode}

    def _target(self, path: str) -> str | None:
        try:
            return os.readlink(path)
        except OSError:
            return None

    def _note_link(self, path: str) -> str | None:
        if (target := self._target(path)) is not None:
            self._note(path, _status(path))
        return target

    def _list(self, folder: str) -> None:
        if folder not in self._listed:
            with suppress(OSError):
                self._listed[folder] = names = set(os.listdir(folder))
                if folder not in self._changed:
                    self._notes.append(self._describe(folder, _status(folder)))
                for name in names:
                    self._note(child := os.path.join(folder, name), _status(child))

    def _keep_tree(self, caller: Caller, call: FileCall, path: str, new_name: str) -> None:
        """Copy all that is being renamed, since it may be opened under its new name."""
        if (status := _status(path)) is None:
            return
        if stat.S_ISDIR(status.st_mode):
            self._list(path)
            for name in self._listed.get(path, set()) | set(os.listdir(path)):
                moved = os.path.join(path, name), os.path.join(new_name, name)
                self._keep_tree(caller, call, *moved)
                self._changed.update(moved)
        elif stat.S_ISREG(status.st_mode) and self.places.is_state(path):
            self._keep(caller, call, path, status)

    def _keep(self, caller: Caller, call: FileCall, path: str, status: os.stat_result) -> None:
        if path not in self._opened and path not in self._changed:
            self._opened[path] = None
            if not stat.S_ISREG(status.st_mode):
                self._opened[path] = "is no regular file"
            elif status.st_size > _LARGEST_OF_A_CACHE and not call.writes and self.places.is_a_cache(path):
                self._notes.append(self._describe(path, status) | {"cached": True})
            elif min(status.st_size, status.st_blocks * 512) > self._room:
                self._opened[path] = "does not fit within `max_native_mb`"
            else:
                try:
                    self._notes.append(self._describe(path, status) | self._copy(path))
                except OSError as error:
                    self._opened[path] = f"could not be copied: {error.strerror}"
        if why := self._opened.get(path):
            self.tell(caller, "uncopied", path, why=why)

    def _copy(self, path: str) -> dict[str, Any]:
        """Copy a file. A sparse one, as a memory-mapped store makes, is copied without its holes."""
        self._copies += 1
        copy, end = os.path.join(self.folder, f"copy-{self._copies}"), 0
        extents: list[tuple[int, int]] = []
        with open(path, "rb", buffering=0) as source, open(copy, "wb") as target:
            while True:
                try:
                    start = source.seek(end, os.SEEK_DATA)
                except OSError as error:
                    if error.errno == errno.ENXIO:
                        return {"copy": copy, "extents": extents}
                    raise
                size = source.seek(start, os.SEEK_HOLE) - start
                if size > self._room:
                    raise OSError(errno.EFBIG, "it does not fit within `max_native_mb`")
                data = os.pread(source.fileno(), size, start)
                target.write(data)
                extents.append((start, len(data)))
                self._room, end = self._room - size, start + size
