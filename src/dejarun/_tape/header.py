"""Opens a tape and reads its header, which is all that a launcher or a listing needs.

The code that reads is loaded on first use, so that a launcher can start its program sooner.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader, FileIO
from stat import S_ISDIR
from typing import TYPE_CHECKING, BinaryIO, TypedDict, cast

from dejarun._errors import TapeError
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._tape.framing import Frame

_stat = os.stat


class Header(TypedDict, total=False):
    """What is known of a run as it starts. docs/tape-format.md describes the fields.

    A tape is not trusted, and a reader checks only the first two. Check any other before acting on it.
    """

    format: int
    min_reader: int
    rules: int
    dejarun: str
    id: str
    parent: str | None
    replaces: str
    labels: dict[str, str]
    started: str | None
    project: str
    cwd: str
    command: list[str]
    argv: list[str]
    python: str
    system: str
    executable: str
    apart: bool
    hash_seed: str | None
    timezone: str
    timezone_rule: str | None
    locale: dict[str, Data]
    commit: str | None
    dirty: bool | None
    host: str
    user: str
    block: bool
    each: dict[str, Data]
    changes: dict[str, Data]
    imported: dict[str, Data]
    scrubbed: list[str]
    pytest_variables: list[str]


def is_request(header: Mapping[str, object]) -> bool:
    """Whether a tape holds one request of a service."""
    return "each" in header


def can_replay(header: Mapping[str, object]) -> bool:
    """False for an import of a trace or a transcript, which holds no exchange that a client could be given."""
    return not isinstance(imported := header.get("imported"), dict) or imported.get("replayable") is not False


def require_replayable(header: Mapping[str, object]) -> None:
    """Raise `TapeError` if no program can be replayed on a tape."""
    if not can_replay(header):
        raise TapeError(
            "this tape cannot be replayed: it was imported from a file that holds no HTTP exchange. It works with "
            "show, diff, view and export. To replay the program, record it with `dejarun record`."
        )


def read_header(path: str | os.PathLike[str]) -> Header:
    """The header alone. Damage after it goes unnoticed.

    Raises:
        TapeError: The tape is missing, foreign, too new or damaged.
    """
    from dejarun._tape import framing

    path = os.fspath(path)
    with opened(path) as file:
        return header_of(path, framing.first(path, framing.scan(path, file.read)))


def holds_no_run(path: str) -> bool:
    """Whether a file is empty, or ends inside a tape's header, as one does that met a full disk."""
    from dejarun._tape import framing

    with suppress(TapeError), opened(path) as file:
        if framing.MAGIC.startswith(file.read(len(framing.MAGIC) + 1)):
            return True
        file.seek(0)
        return next(framing.scan(path, file.read), None) is None
    return False


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    try:
        if S_ISDIR(_stat(path).st_mode):
            raise TapeError(f"{path} is a folder, not a tape. Name one of the .tape files in it.")
        with BufferedReader(FileIO(path)) as file:
            yield file
    except FileNotFoundError:
        raise TapeError(f"No tape at {path}: the file does not exist. Check the path, or use `last`.") from None
    except OSError as error:
        raise TapeError(f"Cannot read the tape {path}: {error.strerror}. Check its path and permissions.") from None


def header_of(path: str, frame: "Frame") -> Header:
    from dejarun._tape import framing, wire

    try:
        header = wire.unpack(frame.payload)
    except (ValueError, TypeError):
        header = None
    if not isinstance(header, dict) or not all(type(header.get(key)) is int for key in ("format", "min_reader")):
        raise framing.damaged(path, frame.start, "its header is malformed")
    if header["min_reader"] > framing.FORMAT:
        raise TapeError(
            f"{path} is in tape format {header['format']}, which is newer than this dejarun reads "
            f"(format {framing.FORMAT}). Upgrade dejarun."
        )
    return cast(Header, header)
