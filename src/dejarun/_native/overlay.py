"""A replay's watcher. It performs the file calls of native code on the tape's copies, and refuses all else.

The copies lie in a tree that mirrors the real one, inside the replay's scratch folder. That tree never holds a link:
links are kept in a table and followed by name, so no path on a tape can lead out of it.
"""

import errno
import json
import os
import stat
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from dejarun._engine import context
from dejarun._engine.paths import is_within, lineage
from dejarun._native import kernel
from dejarun._native.kernel import Notice, Syscall
from dejarun._native.places import Places, resolve
from dejarun._native.watcher import FORKED, LIVE_TOOLS, Caller, FileCall, Watcher

_REFUSED = -errno.EACCES
_VERBS = {"stat": "look at", "readlink": "look at", "mkdir": "make the folder", "symlink": "make the link"}
_ALWAYS_WRITABLE = ("/dev/", "/proc/")


class Era(NamedTuple):
    """Files to lay out once native code names `path` for the `touch`th time, in place of those that are `replaced`.

    Each of the `files` is an entry of the tape, with an absolute `path`, and for a file the name under which it waits.
    """

    path: str
    touch: int
    replaced: list[str]
    files: list[dict[str, Any]]


class Rules(NamedTuple):
    """Attributes:
    was_watched: Whether the recording had a watcher. If not, native code reads the disk, and that is told.
    offline: Nothing is live, so even Python's own calls reach no address and start no program.
    may_write: A fork has named something that may change real files.
    all_live: A fork has named everything.
    """

    was_watched: bool
    offline: bool
    may_write: bool
    all_live: bool


class Overlay(Watcher):
    replays = True

    def __init__(self, folder: str, places: Places, rules: Rules, eras: list[Era], written: set[str]) -> None:
        """`written` has the paths that native code changed in the recording."""
        super().__init__(folder, places)
        self._rules = rules
        self._eras: dict[str, list[Era]] = {}  # by the path that begins them
        for era in eras[1:]:
            self._eras.setdefault(era.path, []).append(era)
        self._root, self._scratch = os.path.join(folder, "files"), os.path.dirname(folder)
        self._written, self._written_in = written, {os.path.dirname(path) for path in written}
        self._entries: dict[str, dict[str, Any]] = {}
        self._links: dict[str, str] = {}
        self._made: set[str] = set()
        self._without_content: dict[int, dict[str, Any]] = {}  # by inode
        self._touches: Counter[str] = Counter()
        self._allowed_children: set[int] = set()
        self._asking = 0  # the thread whose call is being decided
        os.mkdir(self._root)
        os.symlink(".", os.path.join(folder, "link"))  # stands for any link that is asked about
        self._lay_out(eras[0])

    def _lay_out(self, era: Era) -> None:
        for path in era.replaced:
            with suppress(OSError):  # what is open stays usable
                os.rename(self._root + path, os.path.join(self.folder, f"replaced-{os.urandom(8).hex()}"))
            for table in (self._entries, self._links):
                for below in [each for each in table if is_within(each, path)]:
                    del table[below]
        for entry in era.files:
            path, kind = entry["path"], entry["kind"]
            self._entries[path] = entry
            if kind == "missing":
                continue
            with suppress(OSError):
                folder = path if kind in ("folder", "listed") else os.path.dirname(path)
                os.makedirs(self._root + folder, exist_ok=True)
                if kind == "link":
                    self._link(path, entry["target"])
                elif kind == "file" and "content" in entry:
                    os.rename(entry["waiting"], self._root + path)
                elif kind == "file":
                    os.link(entry["waiting"], self._root + path)  # the old name keeps the inode from being used again
                    self._without_content[os.stat(entry["waiting"]).st_ino] = entry

    def _link(self, path: str, target: str) -> None:
        os.close(os.open(self._root + path, os.O_CREAT | os.O_EXCL, 0o600))  # so that listings have it
        self._links[path] = target

    def _as_the_program_knows(self, path: str) -> str:
        """Translate a path in one of a replay's own folders, where a descriptor or the working folder may lead."""
        if path.startswith(self._scratch):
            if is_within(path, self._root):
                return path[len(self._root) :] or "/"
            with suppress(OSError, ValueError), open(os.path.join(self.folder, "folders"), "rb") as file:
                for ours, theirs in json.load(file).items():
                    if is_within(path, ours):
                        return str(theirs + path[len(ours) :])
        return path

    # Sockets, programs and attributes

    def _decide(self, notice: Notice) -> int | None:
        self._asking = notice.thread
        return super()._decide(notice)

    def _is_allowed_live(self, caller: Caller) -> bool:
        """Whether a live tool may be asking: by its own thread, or by a native worker, which names no owner."""
        if self._rules.all_live or not self.shared[LIVE_TOOLS]:
            return self._rules.all_live
        return caller.thread is None or caller.thread.id != self._asking or caller.thread.has_set(context.IN_LIVE_TOOL)

    def _refuse(self, caller: Caller, what: str) -> int | None:
        if self._is_allowed_live(caller):
            self.tell(caller, "uncaptured", what)
            return None
        self.tell(caller, "refused", what)
        return _REFUSED

    def on_child(self, notice: Notice, shape: Syscall) -> int | None:
        if not self._rules.offline and self._is_a_new_native_child(notice.thread):
            is_a_file_call = shape.paths and shape.op not in ("execute", "attributes")
            if is_a_file_call and not self._may_change_a_file(notice, shape):
                return None
            if (caller := self.native_caller(notice.thread)) and self._refuse(caller, "a new process"):
                return _REFUSED
            self._allowed_children.add(notice.thread)
        if shape.paths and shape.op not in ("execute", "attributes"):
            return None
        if shape.op == "attributes":
            return None if self._rules.may_write else _REFUSED
        if shape.op == "execute" and self._rules.offline and (caller := self.native_caller(notice.thread)):
            self.tell(caller, "refused", "a new process")
        return _REFUSED if self._rules.offline else None

    def _is_a_new_native_child(self, pid: int) -> bool:
        """Whether native code started this. Python uses a thread with no filter, or a fork that it announces."""
        if self.shared[FORKED] or pid in self._allowed_children:
            return False
        with open(f"/proc/{pid}/status", "rb") as status:
            fields = dict(line.partition(b":")[::2] for line in status)
        if not self._allowed_children.isdisjoint((int(fields[b"Tgid"]), int(fields[b"PPid"]))):
            self._allowed_children.add(pid)
        return pid not in self._allowed_children

    @staticmethod
    def _may_change_a_file(notice: Notice, shape: Syscall) -> bool:
        if shape.op != "open" or shape.flags is None:
            return shape.op not in ("stat", "lstat", "readlink")
        path = kernel.Memory(notice.thread).text(notice.args[shape.paths[0][1]])
        return FileCall("open", [], notice.args[shape.flags], True).writes and not path.startswith(_ALWAYS_WRITABLE)

    def on_other(self, notice: Notice, shape: Syscall) -> int | None:
        if shape.op == "attributes":
            return self._on_attributes(notice, shape)
        caller, otherwise = self.native_caller(notice.thread), _REFUSED if self._rules.offline else None
        if caller is None or self.serves_a_boundary(notice.thread):
            return otherwise
        if shape.op in ("listen", "execute"):
            return self._refuse(caller, "a server socket" if shape.op == "listen" else "a new program")
        what = self.address(notice, shape)
        is_a_look_up = what in ("a DNS look-up", "a datagram socket")  # an event loop has threads of its own for those
        if what is None or (caller.thread is None and not self._rules.offline and is_a_look_up):
            return otherwise
        return self._refuse(caller, what)

    def _on_attributes(self, notice: Notice, shape: Syscall) -> int | None:
        """Pretend to set a copy's mode, owner or time. The seal lets none be set, even by the watcher."""
        otherwise = None if self._rules.may_write else _REFUSED
        if (caller := self.native_caller(notice.thread)) is None:
            return otherwise
        try:
            if shape.paths and notice.args[shape.paths[0][1]]:
                path = self.file_call(notice, shape).paths[0]
            else:
                path = self.path_of(notice.thread, notice.args[0] & 0xFFFFFFFF)
        except OSError:
            return otherwise
        known = resolve(self._as_the_program_knows(path), True, self._links.get)
        if is_within(path, self._scratch) or os.path.lexists(self._root + known):
            return 0
        is_covered = self.places.is_state(known) and self._covers(caller, FileCall("stat", [known], 0, True), known)
        if is_covered or not os.path.lexists(known):  # it fails as it would on the disk
            return -errno.ENOENT
        return self._refuse(caller, f"an attempt to change the attributes of {known}")

    # Files

    def on_file(self, notice: Notice, shape: Syscall, call: FileCall) -> int | None:
        given = [self._as_the_program_knows(path) for path in call.paths]
        plain = [os.path.normpath(path) for path in given]
        is_state = any(map(self.places.is_state, plain))
        if not is_state and (not call.writes or plain[-1].startswith((self._scratch, *_ALWAYS_WRITABLE))):
            return None
        if (caller := self.native_caller(notice.thread)) is None:
            return None
        try:
            paths = [resolve(path, call.follows, self._links.get) for path in given]
        except OSError:
            return -errno.ELOOP
        if not call.writes and not self.places.is_state(paths[0]):
            return None
        if call.op != "open" and paths[0] not in self._links and self.places.is_on_the_way(paths[0]):
            return -errno.EEXIST if call.op == "mkdir" else _REFUSED if call.writes else None
        for path in paths:
            self._touches[path] += 1
            while (waiting := self._eras.get(path)) and self._touches[path] >= waiting[0].touch:
                self._lay_out(waiting.pop(0))
        unknown = next((path for path in paths if not self._covers(caller, call, path)), None)
        if unknown is not None:
            return self._on_unknown(caller, call, unknown)
        try:
            return self._perform(notice, shape, call, caller, paths, plain[0])
        except OSError as error:
            return -(error.errno or errno.EIO)

    def _covers(self, caller: Caller, call: FileCall, path: str) -> bool:
        """Whether the tape can answer for a path. Stores name new files at random, so their folder counts."""
        above = lineage(path)
        if not self._made.isdisjoint(above):
            return True
        is_here = os.path.lexists(self._root + path)
        is_known = is_here or path in self._entries or self._kind(os.path.dirname(path)) == "listed"
        is_known = is_known or any(self._kind(folder) == "missing" for folder in above)
        if call.op == "open" and not call.flags & (os.O_PATH | os.O_ACCMODE) and os.path.isdir(self._root + path):
            return self._kind(path) == "listed"
        if call.writes and not (call.op == "mkdir" and is_here):
            if path in self._written or (self._rules.was_watched and self.places.is_private(path) and not is_known):
                return path in self._written or not self._is_allowed_live(caller)
            return os.path.dirname(path) in self._written_in and (is_known or not os.path.lexists(path))
        return is_known or (os.path.dirname(path) in self._written_in and not os.path.lexists(path))

    def _kind(self, path: str) -> str | None:
        return self._entries[path]["kind"] if path in self._entries else None

    def _on_unknown(self, caller: Caller, call: FileCall, path: str) -> int | None:
        is_private = self.places.is_private(path)
        if call.op == "mkdir" and (is_private or not self._rules.was_watched) and os.path.isdir(path):
            return -errno.EEXIST
        if not call.writes and (is_private or not self._rules.was_watched):
            if not is_private or (call.op == "open" and os.path.exists(path)):
                self.tell(caller, "live", path)
            return None
        verb = ("write to" if call.writes else "read") if call.op == "open" else _VERBS.get(call.op, call.op)
        return self._refuse(caller, f"an attempt to {verb} {path}")

    def _perform(
        self, notice: Notice, shape: Syscall, call: FileCall, caller: Caller, paths: list[str], given: str
    ) -> int | None:
        path = paths[0]
        if call.writes:
            self.tell(caller, "used", os.path.dirname(path))
            if self.places.is_private(path) and path not in self._written and os.path.isdir(os.path.dirname(path)):
                os.makedirs(self._root + os.path.dirname(path), exist_ok=True)
        is_new = call.writes and not os.path.lexists(self._root + paths[-1])
        result: int | None = 0
        if call.op == "open":
            result = self._open(notice, call, caller, path, given)
        elif call.op == "symlink":
            self._link(path, self.memory.text(notice.args[0]))
        elif call.op == "readlink":
            if path not in self._links:
                return -errno.EINVAL if os.path.lexists(self._root + path) else -errno.ENOENT
            buffer, size = notice.args[shape.paths[0][1] + 1 :][:2]
            self.memory.write(buffer, target := os.fsencode(self._links[path])[:size])
            return len(target)
        else:
            is_link = call.op == "stat" and path in self._links
            copies = [f"{self.folder}/link"] if is_link else [self._root + each for each in paths]
            result = self._repeat(notice, shape, copies)
            if call.op in ("remove", "rename"):
                target_of_link = self._links.pop(path, None)
                self._links.pop(paths[-1], None)
                if call.op == "rename" and target_of_link is not None:
                    self._links[paths[-1]] = target_of_link
        if is_new:
            self._made.add(paths[-1])
        return result

    def _repeat(self, notice: Notice, shape: Syscall, paths: list[str]) -> int:
        """Make the very call that the program made, on other paths."""
        args, buffers = list(notice.args), [kernel.Buffer(os.fsencode(path)) for path in paths]
        for (_, at), buffer in zip(shape.paths, buffers, strict=True):
            args[at] = buffer.address
        if shape.result is None:
            return kernel.call(notice.number, *args)
        at, size = shape.result
        answer = kernel.Buffer(size)
        args[at] = answer.address
        result = kernel.call(notice.number, *args)
        self.memory.write(notice.args[at], answer.data.raw)
        return result

    def _open(self, notice: Notice, call: FileCall, caller: Caller, path: str, given: str) -> int | None:
        if path in self._links:
            return -errno.ELOOP
        place, entry = self._root + path, None
        with suppress(OSError):
            look_up = self._without_content.pop if call.flags & os.O_TRUNC else self._without_content.get
            entry = look_up(os.stat(place).st_ino, None)
        if entry is not None and not call.flags & (os.O_TRUNC | os.O_PATH):
            if call.writes or not _is_unchanged(given, entry):
                return self._refuse(caller, f"an attempt to open {path}, of which the tape has no copy")
            if not entry.get("cached"):
                self.tell(caller, "live", path)
            place = given
        fd = os.open(place, call.flags & ~os.O_PATH, 0o600)  # the kernel cannot pass on a descriptor of that kind
        try:
            return self.listener.give(notice, fd, call.flags)
        finally:
            os.close(fd)


def _is_unchanged(path: str, entry: dict[str, Any]) -> bool:
    """Whether a file is as it was recorded. A cache may have been filled anew, with the same content."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_as_old = entry.get("cached") or status.st_mtime_ns == entry["modified"]
    return bool(stat.S_ISREG(status.st_mode) and status.st_size == entry["size"] and is_as_old)
