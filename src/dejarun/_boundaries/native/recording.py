"""Puts on the tape what the watcher of a recording has copied, and reports what it could not."""

from __future__ import annotations

import _socket
import ctypes
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.files import secret_files
from dejarun._boundaries.native.watcher_link import Event, WatcherLink
from dejarun._engine import context, culprits
from dejarun._errors import USE_A_BOUNDARY
from dejarun._native.copying import Copier
from dejarun._native.watcher import BROKEN, ENDED
from dejarun._tape.records import NATIVE, NATIVE_ERAS, NATIVE_FILES, NATIVE_TOOLS, NATIVE_WRITTEN, STAND_IN, Fact

if TYPE_CHECKING:
    from dejarun._boundaries.native import Watch
    from dejarun._engine.record.recorder import Recorder
    from dejarun._engine.seam import Scope

_libc = ctypes.CDLL(None)
_TCP_INFO, _BYTES = 11, slice(120, 136)  # `tcpi_bytes_acked` and `tcpi_bytes_received`


def _traffic(fd: int, inode: int) -> bytes | None:
    """How much has passed through a socket. None once it is closed."""
    info, size = ctypes.create_string_buffer(256), ctypes.c_uint32(256)
    with suppress(OSError):
        if os.fstat(fd).st_ino == inode:
            _libc.getsockopt(fd, _socket.IPPROTO_TCP, _TCP_INFO, info, ctypes.byref(size))
            return info.raw[_BYTES]
    return None


class Recording(WatcherLink):
    run: Recorder

    def __init__(self, watch: Watch, folder: str) -> None:
        super().__init__(watch, folder)
        self.watcher = Copier(folder, self.places, int(self.run.settings.max_native_mb * 2**20))
        self._connections: dict[int, tuple[int, str]] = {}  # descriptor -> the socket's inode, and what it reaches
        self._at_start: dict[int, dict[int, bytes | None]] = {}  # a tool call -> each one's traffic as it began
        self._reached: dict[str, str] = {}  # the name of a tool -> what may stay open from one call to the next
        self._failure = "its process was ended, or could not write to the temporary folder"

    def take(self, event: Event) -> None:
        kind, what = event["event"], event["what"]
        if kind == "notes":
            for note in event["notes"]:
                self._keep(note, event)
        elif kind == "unprivileged":
            what = f"{what} could not gain its privileges, since a fork of the watched process started it"
            cure = "start it with `subprocess` in the first process, or set `max_native_mb = 0`"
            culprits.report(self.run, what, cure, [], [])
        elif kind == "broken":
            self._failure = what
        elif kind == "used":
            for scope in self.tools_of(event):
                self.run.declare(NATIVE_TOOLS, str(scope.id), self.run.paths.portable(what))
        elif kind == "uncopied":
            self._report(event, f"{self.run.paths.portable(what)}, which native code opens, and which {event['why']}")
        else:
            self._report(event, f"{what}, made by native code")

    def _report(self, event: Event, what: str) -> None:
        scopes = self.tools_of(event)
        frames = event["frames"]
        if not scopes:
            with suppress(Exception):  # a guess must not cost the tape
                from dejarun._engine.replay import likely_causes

                frames = likely_causes.awaiting(self.run, frames)
        culprits.report(self.run, what, USE_A_BOUNDARY, frames, scopes)
        if event.get("socket") is not None:
            fd, inode = event["socket"]
            self._connections[fd] = inode, what
        elif event["event"] == "uncopied" or "connection" in what:
            self._reached |= {scope.name: what for scope in scopes}

    def _keep(self, note: dict[str, Any], event: Event) -> None:
        run, portable = self.run, self.run.paths.portable
        run.declare(NATIVE, "files", True)
        if "written" in note:
            return run.declare(NATIVE_WRITTEN, portable(note["written"]), True)
        if "touch" in note:
            era = {"path": portable(note["path"]), "touch": note["touch"]}
            return run.declare(NATIVE_ERAS, str(note["era"]), era | {"replaced": [*map(portable, note["replaced"])]})
        path = note["path"] = portable(note.pop("file"))
        if note["kind"] == "link" and note["target"].startswith(run.paths.project + "/"):
            note["target"] = os.path.relpath(note["target"], os.path.dirname(os.path.join(run.paths.project, path)))
        if (copy := note.pop("copy", None)) is not None:
            with open(copy, "rb") as file:
                content = [[start, file.read(size)] for start, size in note.pop("extents")]
            os.unlink(copy)
            for _, data in content[:1]:
                secret_files.learn(run.redactor, path, data)
            note["content"] = run.redactor.data(content)
            if note["content"] != content and any(b"\0" in data for _, data in content):
                why = "holds a secret. Its copy is redacted, and a store with checksums may reject that"
                self._report(event | {"event": "uncopied"}, f"{path}, which native code opens, and which {why}")
        run.write(Fact(NATIVE_FILES, f"{note['era']} {path}", note), flush=copy is not None)  # not kept in memory

    def tools_changed(self, ended: Scope | None = None) -> None:
        """Also ask each socket what has passed: a client that keeps one makes no call that the watcher sees."""
        super().tools_changed()
        with context.passthrough(), self._lock:
            traffic = {fd: _traffic(fd, inode) for fd, (inode, _) in self._connections.items()}
            for id in list(self.watch.tools):
                self._at_start.setdefault(id, traffic)
            if ended is not None:
                before = self._at_start.pop(ended.id, {})
                used = [fd for fd in before if fd in traffic and traffic[fd] != before[fd]]
                reached = self._connections[used[0]][1] if used else self._reached.get(ended.name)
                if reached is not None and str(ended.id) not in self.run.facts(STAND_IN):
                    self.run.declare(STAND_IN, str(ended.id), reached)
            for fd in [fd for fd, passed in traffic.items() if passed is None]:
                if not any(start.get(fd) for start in self._at_start.values()):
                    del self._connections[fd]

    def finish(self) -> None:
        self.read_events()
        self.watcher.shared[ENDED] = 1
        if self.watcher.shared[BROKEN]:
            self.run.declare(NATIVE, "watched", False)
            what = f"some of what native code did, since its watcher failed: {self._failure}"
            self.run.declare("uncaptured", what, {"site": None, "what": what, "cure": "record again"})
