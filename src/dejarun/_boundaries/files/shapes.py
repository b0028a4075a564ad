"""What else decides a written file's content, beside the bytes of its writes. In edited code a change is drift."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING

from dejarun._boundaries.files import contents
from dejarun._engine import context
from dejarun._engine.source_digests import checksum
from dejarun._system import link_to
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._boundaries.files.handles import Handle
    from dejarun._engine.run import Run

TABLE = "file.shape"  # the number of a handle -> its aspects
_CHANGED = {
    "mode": "{} is made with another mode",
    "places": "{} is written or cut at other places",
    "content": "native code writes other content to {}",
    "bytes": "a library writes other content to {}",
}


def total(run: Run, path: str) -> int | None:
    """A checksum of a file's content, if it has any that can be read."""
    with context.passthrough(), suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return reduce(lambda start, piece: checksum(run, piece, start), contents.pieces(file.fileno()), 0)
    return None


class Shape:
    """What is compared of one handle that is open for writing.

    Attributes:
        is_whole: The shadow's copy starts with all that the real file did.
        has_unseen_writes: The file changed, and not by a write that we saw.
    """

    def __init__(self, handle: Handle, mode: int, is_whole: bool) -> None:
        self.is_whole, self.has_unseen_writes = is_whole, False
        self._run, self._fd = handle.files.run, handle.fd
        self._appends = bool(handle.flags & os.O_APPEND)
        self._aspects: dict[str, Data] = {"mode": mode} if handle.flags & os.O_CREAT else {}
        self._end = self._places = 0

    def wrote(self, size: int, offset: int | None) -> None:
        """Note a write's place if it does not go on from the last one, so that it is no matter how they are cut."""
        if not self._appends:
            start = os.lseek(self._fd, 0, os.SEEK_CUR) - size if offset is None else offset
            if start != self._end:
                self._places = zlib.crc32(b"%d>%d" % (self._end, start), self._places)
            self._end = start + size

    def truncated(self, size: int) -> None:
        self._places = zlib.crc32(b"%d|" % size, self._places)

    def add_uncompared(self, data: bytes) -> None:
        with context.passthrough():
            self._aspects["bytes"] = checksum(self._run, data, self._aspects.get("bytes", 0))

    def close(self, handle: Handle, still_open: bool) -> None:
        run, aspects = self._run, self._aspects
        if not self.has_unseen_writes:  # a child that shares the descriptor moves its position, but not in a replay
            aspects["places"] = self._places
        elif still_open and self.is_whole and not self._appends:
            content = total(run, link_to(self._fd))
            aspects |= {} if content is None else {"content": content}
        run.declare(TABLE, str(handle.number), aspects)
        if run.is_edited():
            recorded = handle.files.recorded[TABLE].get(str(handle.number), {})
            for name, value in aspects.items():
                if recorded.get(name, value) != value:
                    run.drift("miss", handle.place.portable, _CHANGED[name].format(handle.place.portable))
