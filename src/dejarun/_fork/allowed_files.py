"""`--allow file` for the files that the recording wrote too.

What a file will hold is not known when it is opened, so it is opened in the shadow folder. If it then gets other
content than the recording gave it, that is carried to the real file, and later calls about that path are live.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._fork.bookkeeping.files import WrittenFile, appends
from dejarun._kinds.local import is_opened_to
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._tape.records import ORIGIN

if TYPE_CHECKING:
    from dejarun._engine.seam import Call
    from dejarun._fork.policy import Fork


class AllowedFiles:
    def __init__(self, fork: Fork) -> None:
        self._fork, self._player, self._files = fork, fork.player, fork.books.files
        self._real: set[str] = set()  # the paths that this run has really changed
        self._carried: dict[WrittenFile, int] = {}  # how many of each one's bytes the real file has
        fork.player.at_finish(lambda: self.carry_over(is_last=fork.findings.divergence is None))

    def is_about_a_real_file(self, call: Call) -> bool:
        """Whether a call must be live, because of what this run has written. Each append is judged by its content."""
        request = call.request
        if not (call.numbered or request["op"] in ("stat", "lstat")) or is_opened_to("append", request):
            return False
        if request["op"] not in ("read", "write", "update", "stat", "lstat"):
            self._carry(request["path"], is_last=request["op"] == "rename")
        return not self._real.isdisjoint(_paths(call))

    def before_going_live(self, call: Call) -> None:
        """Bring the real files up to date, for a call that is about to use them."""
        self.carry_over()
        request = call.request
        if call.numbered and request["op"] != "read":
            if request["op"] not in ("write", "remove"):
                self._carry(request["path"], is_needed=True)
            self._real.update(_paths(call))
            if request["op"] in ("rename", "remove") or is_opened_to("truncate", request):
                self._files.forget(*_paths(call))

    def carry_over(self, is_last: bool = False) -> None:
        """Really write each file that has got other content. Unless this `is_last`, some may be only half written."""
        for path in self._files.paths:
            self._carry(path, is_last)

    def _carry(self, path: str, is_last: bool = False, is_needed: bool = False) -> None:
        with context.passthrough(), self._player.lock:
            writes = [each for each in self._files.writes_to(path) if each.is_allowed and each.may_differ]
            only_appends = all(appends(each.entry, path) for each in writes)
            other = [each for each in writes if each.differs() and (is_last or not each.may_end_as_recorded())]
            other = other or writes * (is_needed and not only_appends)
            if not (due := [each for each in other if self._carried.get(each) != len(each.content)]):
                return
            if only_appends:
                self._write(path, b"".join(each.content[self._carried.get(each, 0) :] for each in due), os.O_APPEND)
            elif (copy := self._player.copy_of(path)) is not None:
                with open(copy, "rb") as file:
                    self._write(path, file.read(), os.O_TRUNC)
            else:
                raise self._fork.findings.give_up(
                    f"the tape holds only a part of {path}. To write it, use --live file."
                )
            self._real.add(path)
            for each in due:
                if each not in self._carried:
                    self._player.declare(ORIGIN, str(each.id), "live")
                    self._fork.findings.live.append({"kind": "file", "name": each.entry.begin.name})
                self._carried[each], each.is_real = len(each.content), True

    def _write(self, path: str, content: bytes, flag: int) -> None:
        give_up = self._fork.findings.give_up
        if has_placeholder(content):
            raise give_up(f"{path} was not written: it would hold a placeholder for a secret. Use --live file.")
        absolute, mode = self._player.opened_to_write[path]
        try:
            os.makedirs(os.path.dirname(absolute), exist_ok=True)  # the tape may have answered for `mkdir`
            with open(os.open(absolute, os.O_WRONLY | os.O_CREAT | flag, mode), "wb") as file:
                file.write(content)
        except OSError as error:
            raise give_up(f"--allow file could not write {path}: {error.strerror}.") from None


def _paths(call: Call) -> list[str]:
    return [call.request[key] for key in ("path", "to") if key in call.request]
