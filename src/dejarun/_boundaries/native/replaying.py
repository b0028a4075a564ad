"""Lays out a tape's copies for the watcher of a replay, and makes a divergence of what that refuses."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dejarun._boundaries.files.patching import files_of
from dejarun._boundaries.native.watcher_link import Event, WatcherLink
from dejarun._engine import context, culprits
from dejarun._engine.paths import is_within
from dejarun._engine.replay.likely_causes import NativeCalls
from dejarun._errors import USE_A_BOUNDARY, Divergence, TapeError
from dejarun._native.overlay import Era, Overlay, Rules
from dejarun._native.watcher import BROKEN, ENDED
from dejarun._seal import audit
from dejarun._tape.records import NATIVE, NATIVE_ERAS, NATIVE_FILES, NATIVE_TOOLS, NATIVE_WRITTEN

if TYPE_CHECKING:
    from dejarun._boundaries.native import Watch
    from dejarun._engine.replay.player import Player


class Replay(WatcherLink):
    run: Player

    def __init__(self, watch: Watch, folder: str) -> None:
        super().__init__(watch, folder)
        run = self.run
        self._was_watched = bool(run.facts(NATIVE).get("watched"))
        self._refused: list[str] = []
        self._is_explaining = self._has_written = False
        self._files: list[dict[str, Any]] = []
        rules = Rules(self._was_watched, not run.goes_live, run.changes.may_write, "all" in run.changes.live)
        try:
            eras = self._unpack()
        except (KeyError, TypeError, ValueError, OverflowError, OSError) as error:
            raise TapeError(f"cannot unpack the files that native code read: {error!r}") from error
        self._written = {self._absolute(path) for path in run.facts(NATIVE_WRITTEN)}
        self.watcher = Overlay(folder, self.places, rules, eras, self._written)

    def _absolute(self, portable: str) -> str:
        """Make a path absolute. It is only ever a name within the watcher's own tree, so it must hold no `..`."""
        return "/" + os.path.normpath(os.path.join(self.run.paths.project, portable)).lstrip("/")

    def _unpack(self) -> list[Era]:
        eras = {0: Era("", 0, [], [])}
        for number, era in self.run.facts(NATIVE_ERAS).items():
            replaced = [*map(self._absolute, era["replaced"])]
            eras[int(number)] = Era(self._absolute(era["path"]), era["touch"], replaced, [])
        for n, taped in enumerate(self.run.facts(NATIVE_FILES).values()):
            entry = taped | {"path": self._absolute(taped["path"]), "waiting": os.path.join(self.folder, f"copy-{n}")}
            eras[entry["era"]].files.append(entry)
            if entry["kind"] == "file":
                with open(entry["waiting"], "wb", buffering=0) as file:
                    for start, data in entry.get("content", ()):
                        os.pwrite(file.fileno(), data, start)
                    file.truncate(entry["size"])
                with suppress(OSError):  # a wrapper's seal may be in force already
                    os.chmod(entry["waiting"], entry["mode"] & 0o777 | 0o600)
                    os.utime(entry["waiting"], ns=(entry["modified"], entry["modified"]))
                self._files.append(entry)
        return [eras[number] for number in sorted(eras)]

    def start(self) -> None:
        super().start()
        calls = self.run.state(NativeCalls)
        calls.collect, calls.has_a_store_open = self._explain, self._has_a_store_open
        self._tell_folders()
        audit.watch("os.chdir", self._tell_folders)

    def _has_a_store_open(self) -> bool:
        """Whether a copy is open or mapped. Work on such a file makes no call that the watcher sees."""
        copies = os.path.join(self.folder, "files", "")
        if any(os.path.realpath(f"/proc/self/fd/{fd}").startswith(copies) for fd in os.listdir("/proc/self/fd")):
            return True
        with open("/proc/self/maps", "rb") as maps:
            return os.fsencode(copies) in maps.read()

    def _tell_folders(self, *_: object) -> None:
        """Publish the stand-in folders. The working folder may be one, and native code names paths from there."""
        with context.passthrough(), suppress(OSError):
            self.watcher.publish("folders", files_of(self.run).stands_for)

    def take(self, event: Event) -> None:
        run, kind, what = self.run, event["event"], event["what"]
        what = what.replace(run.paths.project + "/", "")
        where = f" ({site})" if (site := culprits.site(run, event["frames"])) else ""
        if kind == "used":
            self._has_written = True
            if name := culprits.function(event["frames"]):
                functions = run.state(NativeCalls).functions
                functions[name] = functions.pop(name, None)
        elif kind == "live":
            run.drift("miss", what, f"native code read {what} from the disk{where}, since the tape has no copy of it")
        elif kind == "uncaptured":
            if run.journal is not None:
                what = f"{what}, made by native code"
                culprits.report(run.journal, what, USE_A_BOUNDARY, event["frames"], self.tools_of(event))
        elif kind == "broken":
            self._refuse([f"dejarun failed to answer a call of native code: {what}"])
        elif not self._was_watched or self._is_covered_by_a_result(event):
            run.drift("refused", what, f"native code was refused {what}{where}")
        else:
            cure = culprits.cure(run, USE_A_BOUNDARY, event["frames"])[0]
            refusal = f"Refused: {what}, made by native code{where}"
            why = "The tape cannot answer this, and a replay may not do it."
            self._refuse([refusal, why, f"Cure: {cure}, and record again"])

    def _is_covered_by_a_result(self, event: Event) -> bool:
        """Whether this is the work of an unedited tool, whose recorded result stands in if it gives another."""
        run = self.run
        natives = (run.journal or run).facts(NATIVE_TOOLS)
        return not run.is_edited() and any(str(scope.id) in natives for scope in self.tools_of(event))

    def _refuse(self, lines: list[str]) -> None:
        """Keep the first refusal as the divergence, however the program dealt with its error."""
        if not self._refused:
            self._refused = lines

    def read_events(self) -> None:
        super().read_events()
        if self._refused and not self._is_explaining and self.run.findings.divergence is None:
            lines, self._refused = self._refused, []
            self.run.refuse("\n".join(lines))

    def _explain(self) -> list[str]:
        """Give the refusal behind a divergence that showed before the watcher's events were read."""
        self._is_explaining = True
        try:
            self.read_events()
        finally:
            self._is_explaining = False
        return self._refused if self.run.findings.divergence is None else []

    def finish(self) -> None:
        self.watcher.shared[ENDED] = 1
        if self.watcher.shared[BROKEN]:
            self._explain()
            self._refuse(["dejarun failed to answer a call of native code"])
        with suppress(Divergence):
            self.read_events()
        with context.passthrough():
            self._note_edits()

    def _note_edits(self) -> None:
        """Report each edit that had no chance to act, so that it does not pass for a match."""
        run, folders = self.run, {os.path.dirname(path) for path in self._written} - {self.run.paths.project}
        if self._has_written and run.is_edited() and not run.changes.is_fork:
            run.drift("unused", "native code", "what native code wrote to its files is not compared with the recording")
        for entry in self._files:
            path = entry["path"]
            is_only_read = "content" in entry and not entry["era"] and path not in self._written
            if not is_only_read or not is_within(path, run.paths.project):
                continue
            if any(is_within(path, folder) for folder in folders) or not _differs(path, entry):
                continue
            files = files_of(run)
            if (place := files.locate(path)) is not None and files.reads_from_disk(place):
                summary = f"{place.portable} has changed, but native code read it as it was recorded"
                run.drift("unused", place.portable, summary)


def _differs(path: str, entry: dict[str, Any]) -> bool:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != entry["size"] or status.st_mtime_ns == entry["modified"]:
                return bool(status.st_size != entry["size"])
            return any(os.pread(file.fileno(), len(data), start) != data for start, data in entry["content"])
    except OSError:
        return False
