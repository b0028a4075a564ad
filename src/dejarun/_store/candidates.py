"""Finds every file that may be a tape, at any depth, for an erasure."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dejarun._errors import DejarunError
from dejarun._session.output_paths import is_tape
from dejarun._store.archive import CACHE, ERASED, PINS, RECEIPTS, SUITES, Archive
from dejarun._store.backends import Folder, Place
from dejarun._tape import store, summaries

_OWN_FILES = (".gitignore", ".uploading")
_HOLD_NO_TAPES = (PINS, ERASED, RECEIPTS, summaries.FOLDER, "index", "commands")


class Candidate(NamedTuple):
    """`key` is the run's id for a tape at the top of the store, and the address of any other."""

    key: str
    place: Place
    name: str


def is_the_store(archive: Archive, path: str) -> bool:
    return path.rstrip("/") == archive.name or os.path.realpath(path) == os.path.realpath(archive.folder.path)


def in_store(archive: Archive, unsearched: list[str]) -> Iterator[Candidate]:
    """A suite's folder is left out, as it goes whole. What is passed over is added to `unsearched`."""
    in_bucket = sorted(archive.bucket.everything()) if archive.bucket else []
    fetched = {f"{CACHE}/{name}" for name in in_bucket}
    on_disk = [name for name in _walk(archive.folder.path, unsearched) if name not in fetched]
    for place, names in zip(archive.places, (on_disk, in_bucket), strict=False):
        for name in names:
            folder, _, base = name.rpartition("/")
            if name.startswith(f"{SUITES}/") or base in _OWN_FILES or folder in _HOLD_NO_TAPES:
                continue
            if name.endswith(store.SUFFIX) or (place is archive.folder and is_tape(place.file(name))):
                is_run = not folder and name.endswith(store.SUFFIX)
                yield Candidate(name.removesuffix(store.SUFFIX) if is_run else place.address(name), place, name)
            elif not (folder == CACHE and name.endswith(store.DRAFT)):
                unsearched.append(f"{place.address(name)} is no tape")


def under(paths: Iterable[str], unsearched: list[str]) -> Iterator[Candidate]:
    """The tapes that files and folders stand for. Other files in a folder are none of dejarun's business."""
    seen = set()
    for path in paths:
        if os.path.isdir(path):
            folder, names = path, _walk(path, unsearched)
        elif os.path.exists(path) and (path.endswith(store.SUFFIX) or is_tape(path)):
            folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
            names = [name]
        else:
            what = "is no tape" if os.path.exists(path) else "does not exist"
            raise DejarunError(f"{path} {what}, so nothing was erased. Name tapes, or folders of them.")
        for name in names:
            file = os.path.join(folder, name)
            if (name.endswith(store.SUFFIX) or is_tape(file)) and os.path.realpath(file) not in seen:
                seen.add(os.path.realpath(file))
                yield Candidate(os.path.join(folder or ".", name), Folder(folder), name)


def _walk(top: str, unsearched: list[str]) -> list[str]:
    """The files below a folder, by their paths from it."""

    def note(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            unsearched.append(f"{error.filename}: {error.strerror}")

    found = []
    for folder, inner, files in os.walk(top, onerror=note):
        for path in (os.path.join(folder, name) for name in (*inner, *files)):
            if os.path.islink(path):
                unsearched.append(f"{path} is a link, which is not followed")
            elif os.path.isfile(path):
                found.append(os.path.relpath(path, top))
    return sorted(found)
