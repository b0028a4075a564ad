"""A file's content on the tape: in pieces, so that none is whole in memory, and no piece of a path twice.

Each answer is one of these, and None ends them:

    bytes                       the piece itself
    [version, offset, length]   a piece of an earlier step, which a replay is sure to have taken by now
    int                         a piece in a crossing of its own, since reads that are no steps have no order
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from dejarun._boundaries.files import secret_files
from dejarun._engine import context
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._redaction.redactor import is_packed, neutral
from dejarun.ext import PLAIN, Call, Crossing, Data, Lane

if TYPE_CHECKING:
    from dejarun._boundaries.files.place import Place
    from dejarun._boundaries.files.real import RealFiles
    from dejarun._boundaries.files.shadow import ShadowFiles
    from dejarun._boundaries.files.state import Files

PIECE = 256 * 1024
_SMALL = 2048  # a smaller piece is stored again, so that its step can be read alone


def pieces(fd: int) -> Iterator[bytes]:
    """Reads without moving the file's position, and no further than its present end."""
    offset, size = 0, os.fstat(fd).st_size
    with suppress(OSError):  # the program's own read will meet the same error
        while (not size or offset < size) and (piece := os.pread(fd, PIECE, offset)):
            if len(piece) == PIECE:  # end at a line's end, so that no secret is cut in two
                piece = piece[: piece.rfind(b"\n", PIECE // 2) + 1] or piece
            offset += len(piece)
            yield piece


def is_taped(head: Data, flags: int) -> bool:
    """Whether an `open` is followed by the content. That of a log, opened to append, is taped only if it is read."""
    readable = flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_APPEND | getattr(os, "O_PATH", 0))
    return bool(readable and not head["stream"] and not head["folder"])


def _piece_call(files: Files, place: Place, number: int) -> Call:
    return files.call("piece", place, title="content of", optional=False, number=number)


def record(
    lane: Lane, files: RealFiles, crossing: Crossing, place: Place, fd: int, version: int, *, step: bool = False
) -> None:
    """Put what `fd` holds on the tape. `step` says that the crossing is numbered."""
    remaining, offset, is_archive = pieces(fd), 0, False
    fresh: dict[object, Data] = {}
    while True:
        with context.passthrough():
            piece = next(remaining, b"")
            if offset == 0:
                secret_files.learn(files.run.redactor, place.portable, piece)
                is_archive = is_packed(piece)  # it is searched for secrets as a whole
        value: Data = piece or None
        if len(piece) >= _SMALL and not is_archive:
            key = place.portable, step, sha256(piece).digest()
            if key in files.pieces:
                value = files.pieces[key]
            elif step:
                fresh[key] = [version, offset, len(piece)]
            else:
                value = fresh[key] = next(files.numbers)
                lane.cross(_piece_call(files, place, value), partial(_given, piece), PLAIN)
        crossing.answer("content", partial(_given, value))
        if not piece:
            break
        offset += len(piece)
    files.pieces.update(fresh)


def _given(value: Data) -> Data:
    return value


def replay(lane: Lane, files: ShadowFiles, crossing: Crossing, place: Place, copy: str, version: int) -> None:
    """Fill the shadow file `copy` from the tape."""
    fd, offset = context.call_through(lambda: os.open(copy, os.O_WRONLY)), 0
    try:
        while (piece := crossing.answer("content", partial(_given, None))) is not None:
            shared = isinstance(piece, int)
            if shared:
                piece = lane.cross(_piece_call(files, place, piece), bytes, PLAIN)
            with context.passthrough():
                if not isinstance(piece, bytes):
                    piece = _earlier_piece(files, place, *piece)
                elif len(piece) >= _SMALL and not shared:
                    if version not in files.pieces:
                        files.pieces[version] = files.folder.new_file()
                    with open(files.pieces[version], "r+b") as kept:
                        kept.seek(offset)
                        kept.write(piece)
                os.pwrite(fd, _as_written(files, place, piece, offset), offset)
            offset += len(piece)
        with context.passthrough():
            os.ftruncate(fd, offset)
    finally:
        context.call_through(lambda: os.close(fd))


def _as_written(files: ShadowFiles, place: Place, piece: bytes, offset: int) -> bytes:
    """The replay's own bytes, where the tape's piece is only their redacted form."""
    if has_placeholder(piece) and (copy := files.on_disk(place)):
        with suppress(OSError), open(copy, "rb") as file:
            own = os.pread(file.fileno(), len(piece), offset)
            sides = {neutral(side.decode("latin-1")) for side in (piece, files.run.redactor.data(own))}
            if len(own) == len(piece) and len(sides) == 1:
                return own
    return piece


def _earlier_piece(files: Files, place: Place, version: int, offset: int, length: int) -> bytes:
    if version not in files.pieces:
        files.run.refuse(f"the content of {place.portable} is in an earlier read, which this replay left out")
    with open(files.pieces[version], "rb") as kept:
        return os.pread(kept.fileno(), min(length, PIECE), offset)


def note_source(files: Files, place: Place, fd: int) -> None:
    """Tell the run of a project file that is read live. A large one goes by its digest."""
    with context.passthrough():
        digest, content, whole = sha256(), b"", os.fstat(fd).st_size <= 16 * PIECE
        for n, piece in enumerate(pieces(fd)):
            if n == 0:
                secret_files.learn(files.run.redactor, place.portable, piece)
            if whole:
                content += piece
            else:
                digest.update(piece)
    files.run.source(files.source_name(place), content if whole else digest.digest())
