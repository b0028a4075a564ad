"""Follows what a fork writes to files, so that it reads back its own content and not the recording's."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._fork.bookkeeping.ledger import answers_of
from dejarun._kinds import FILE
from dejarun._kinds.kind import Answers, Call, Request, first_result
from dejarun._kinds.local import is_opened_to
from dejarun._values import Data, texts

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._engine.seam import Lane

# What a program leaves for people. A child is taken to read such a file only if its command names it.
_RECORDS = re.compile(r".*\.(jsonl?|ndjson|log|md|txt|csv|html?|pdf|png|pkl|pickle|eval)|.*history[^/]*")
_STATUSES = ("stat", "lstat", "fstat")
_SIZE = 6  # its place in a file's status


class WrittenFile(TapedCrossing):
    """A file that is open for writing.

    Attributes:
        absorbs: Other content than the recording's is absorbed. If not, it is compared as it is written.
        is_new: The recording did not write this path here.
        is_allowed: Other content is really written, under `--allow file`.
    """

    absorbs = is_new = is_allowed = False

    def __init__(self, run: Player, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> None:
        super().__init__(run, lane, entry, copy)
        self._written: list[Data] = []
        self._compared = (-1, False)  # how many writes there had been, and whether they differed

    def send(self, op: str, value: Data, live: Callable[[], object] | None = None) -> None:
        self._written.append(value)
        self.stop_comparing()
        super().send(op, value, live)

    def stop_comparing(self) -> None:
        """Accept any content if it is absorbed or allowed. A file opened before `--from` must replay until then."""
        if (self.absorbs or self.is_allowed) and self.may_differ:
            self.accept_any_input()

    @property
    def may_differ(self) -> bool:
        policy = self._run.policy
        return policy.departed or not policy.is_early(self.entry)

    @property
    def recorded_content(self) -> bytes:
        return b"".join(texts([sent.value for sent in self.entry.sent]))

    @property
    def content(self) -> bytes:
        return b"".join(texts(self._written))

    def differs(self) -> bool:
        if self._compared[0] != len(self._written):
            with context.passthrough():
                then, now, comparer = self.recorded_content, self.content, self._run.comparer
                self._compared = len(self._written), then != now and comparer.comparable(then) != comparer.redacted(now)
        return self.is_new or self._compared[1]


class Files:
    """Attributes: `written`, each file that was opened for writing."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self.written: list[WrittenFile] = []
        self._by_path: dict[str, list[WrittenFile]] = {}  # the writes that a path's present content comes from
        self._with_other_names: set[str] = set()  # folders
        self._gone: set[str] = set()  # paths that were removed or renamed

    def note(self, request: Request, crossing: TapedCrossing) -> None:
        """Note a change to a file. It may be answered as one to another path was."""
        path, recorded = request["path"], crossing.entry.begin.request
        last = str(request.get("to", path))
        if last != recorded.get("to", recorded["path"]):
            self._with_other_names.add(posixpath.dirname(last) or ".")
        self._gone.discard(last)
        if request["op"] in ("rename", "remove"):
            self._gone.add(path)
        if isinstance(crossing, WrittenFile):
            self.written.append(crossing)
            self._by_path[path] = [*([] if _empties(request) else self._by_path.get(path, [])), crossing]
        elif request["op"] == "rename":
            self._by_path[last] = self._by_path.pop(path, [])
        elif request["op"] == "remove":
            self._by_path.pop(path, None)

    def differs(self, path: str) -> bool:
        return any(each.differs() for each in self._by_path.get(path, ()))

    @property
    def paths(self) -> list[str]:
        return list(self._by_path)

    def writes_to(self, path: str) -> list[WrittenFile]:
        return self._by_path.get(path, [])

    def forget(self, *paths: str) -> None:
        """Note that what was written to these paths has been replaced on the real disk."""
        for path in paths:
            self._by_path.pop(path, None)

    def is_written(self, path: str) -> bool:
        return bool(self._by_path.get(path))

    def is_gone(self, path: str) -> bool:
        return path in self._gone

    def is_listed_otherwise(self, request: Request) -> bool:
        return request["op"] == "list" and request["path"] in self._with_other_names

    def answers(self, request: Request, recorded: Answers) -> Answers | None:
        """The answers to a call about a file that the fork has written. None if they are not known."""
        if not self.is_written(path := request["path"]):
            return None
        answers = self.from_copy(request, recorded)
        if answers is None and request["op"] in ("stat", "lstat") and (appended := self._appended(path)) is not None:
            older = first_result(answers_of(self._by_path[path][0].entry)).get("size", 0)
            return _with_size(recorded, older + len(appended))
        return answers

    def after_appends(self, request: Request, recorded: Answers, then: list[Entry]) -> Answers | None:
        """The answers to a read of an older file that both runs only added to. `then` are the recording's writes."""
        pieces = [piece for op, piece in recorded if op == "content" and piece is not None]
        appended = self._appended(request["path"])
        if appended is None or not all(isinstance(piece, bytes) for piece in pieces):
            return None
        content, was = b"".join(pieces), b"".join(texts([sent.value for each in then for sent in each.sent]))
        if not all(appends(each, request["path"]) for each in then) or not content.endswith(was):
            return None
        return FILE.edited_answers(request, content.removesuffix(was) + appended, recorded)

    def _appended(self, path: str) -> bytes | None:
        writes = self._by_path.get(path, ())
        is_known = writes and all(appends(each.entry, path) for each in writes)
        return b"".join(each.content for each in writes) if is_known else None

    def from_copy(self, request: Request, recorded: Answers) -> Answers | None:
        """The answers to a call about a file, from the fork's own copy. None if it has no whole one."""
        if (copy := self._player.copy_of(request["path"])) is None or not posixpath.isfile(copy):
            return None
        with open(copy, "rb") as file:
            content = file.read()
        if request["op"] in _STATUSES:
            return _with_size(recorded, len(content))
        head, *pieces = FILE.edited_answers(request, content, recorded)
        return [head] if request["op"] != "read" and len(recorded) == 1 else [head, *pieces]

    def read_by(self, call: Call) -> Iterator[str]:
        """The files with other content that a child process, or a boundary function, may read."""
        said = b" ".join(texts([call.request.get("argv"), call.request.get("arguments")])).decode(errors="replace")
        folder = call.request.get("cwd")
        for path in self._by_path:
            is_beside = folder is not None and (path.startswith(f"{folder}/") or (folder == "." and path[0] != "/"))
            may_be_found = not _RECORDS.fullmatch(path) or re.search(r"\bgit\b|\*", said)
            if (posixpath.basename(path) in said or (is_beside and may_be_found)) and self.differs(path):
                yield path


def needs_content(request: Request) -> bool:
    """Whether a call's answer depends on what its file holds."""
    return request["op"] in ("read", "update", "write", *_STATUSES) and not _empties(request)


def _with_size(status: Answers, size: int) -> Answers:
    return [(op, [[*stat[:_SIZE], size, *stat[_SIZE + 1 :]], more]) for op, (stat, more) in status]


def appends(entry: Entry, path: str) -> bool:
    request = entry.begin.request
    return request["op"] == "write" and request["path"] == path and is_opened_to("append", request)


def _empties(request: Request) -> bool:
    return is_opened_to("truncate", request)
