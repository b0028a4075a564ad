"""`--allow file` for the files that the recording wrote too.

What a file will hold is not known when it is opened, so it is opened in the shadow folder. If it gets other content
than the recording gave it, the real file is written when the fork has ended, unless that could lose or repeat anything.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from dejarun._engine import context
from dejarun._fork.bookkeeping.files import WrittenFile, appends
from dejarun._kinds.kind import Request
from dejarun._kinds.local import is_opened_to
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._tape.records import ORIGIN

if TYPE_CHECKING:
    from dejarun._engine.seam import Call
    from dejarun._fork.policy import Fork


class _Write(NamedTuple):
    path: str  # portable
    content: bytes
    flag: int  # O_APPEND or O_TRUNC
    steps: list[WrittenFile]


class AllowedFiles:
    def __init__(self, fork: Fork) -> None:
        self._fork, self._player, self._files = fork, fork.player, fork.books.files
        self._real: set[str] = set()  # the paths that this run has really changed
        fork.player.at_finish(self._finish)

    def _finish(self) -> None:
        if self._fork.findings.divergence is None:
            self._write_out(self._files.paths)

    def looks_at_a_real_file(self, call: Call) -> bool:
        """Whether a call must be live, since it reads what this run has really written."""
        is_a_look = call.request["op"] in ("stat", "lstat") or (call.numbered and call.request["op"] == "read")
        return is_a_look and call.request["path"] in self._real and not self._files.is_written(call.request["path"])

    def before_going_live(self, call: Call) -> None:
        """Settle what the shadow folder holds for the paths that a new call is about to change."""
        request = call.request
        if not call.numbered or request["op"] == "read":
            return
        paths = [request[key] for key in ("path", "to") if key in request]
        if request["op"] != "remove" and not is_opened_to("truncate", request):
            self._write_out(paths[:1])
        self._files.forget(*paths)
        self._real.update(paths)

    def _write_out(self, paths: list[str]) -> None:
        """Write each file that has got other content. If one is refused, none is written."""
        with context.passthrough(), self._player.lock:
            for write in [write for path in paths if (write := self._planned(path))]:
                self._write(write)
                for step in write.steps:
                    self._player.declare(ORIGIN, str(step.id), "live")
                    self._fork.findings.live.append({"kind": "file", "name": step.entry.begin.name})

    def _planned(self, path: str) -> _Write | None:
        opened = self._files.writes_to(path)
        steps = [each for each in opened if each.is_allowed and each.may_differ and each.differs()]
        if not steps or self._player.is_removed(path):
            return None
        if all(appends(each.entry, path) for each in opened):
            if any(_lines(each.content) & _lines(each.recorded_content) for each in steps):
                raise self._refusal(path, "some of the lines to add were added by the recording already")
            write = _Write(path, b"".join(each.content for each in steps), os.O_APPEND, steps)
        elif (copy := self._player.copy_of(path)) is None:
            raise self._refusal(path, "the tape holds only a part of it")
        elif os.path.lexists(self._absolute(path)) and not self._is_replaced_unseen(path):
            raise self._refusal(path, "the program went by what the file held at the recording, and it may hold more")
        else:
            with open(copy, "rb") as file:
                write = _Write(path, file.read(), os.O_TRUNC, steps)
        if has_placeholder(write.content):
            raise self._refusal(path, "it would hold a placeholder for a secret")
        return write

    def _requests(self, *paths: str) -> list[Request]:
        """The recorded calls about these paths that the fork has made."""
        entries = (each for each in self._player.index.entries.values() if each.used and each.begin.kind == "file")
        requests = (each.begin.request for each in entries)
        return [each for each in requests if each.get("path") in paths or each.get("to") in paths]

    def _is_replaced_unseen(self, path: str) -> bool:
        """Whether the first thing that the program did to a path was to replace it, whatever it held."""
        first = next(iter(self._requests(path)), None)
        return first is not None and (is_opened_to("truncate", first) or first.get("to") == path)

    def _write(self, write: _Write) -> None:
        absolute, draft = self._absolute(write.path), write.steps[0].entry.begin.request["path"]
        given = [each["mode"] for each in self._requests(write.path, draft) if each["op"] == "chmod"]
        mode = given[-1] if given else self._player.modes_of_new_files.get(draft, 0o600)
        try:
            os.makedirs(os.path.dirname(absolute), exist_ok=True)  # the tape may have answered for `mkdir`
            with open(os.open(absolute, os.O_WRONLY | os.O_CREAT | write.flag, mode), "wb") as file:
                if given:
                    os.fchmod(file.fileno(), mode)
                file.write(write.content)
        except OSError as error:
            raise self._fork.findings.give_up(f"--allow file could not write {write.path}: {error.strerror}.") from None

    def _absolute(self, path: str) -> str:
        return os.path.join(self._player.paths.project, path)

    def _refusal(self, path: str, why: str) -> BaseException:
        ways = "Use --live file to do all of the program's work on real files, or leave out --allow file."
        return self._fork.findings.give_up(f"{path} was not written: {why}. {ways}")


def _lines(content: bytes) -> set[bytes]:
    return {line for line in content.splitlines() if line.strip()}
