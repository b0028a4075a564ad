"""A project's store as a whole, and how a name on the command line finds a tape in it."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress

from dejarun._errors import DejarunError, TapeError
from dejarun._settings import find_project
from dejarun._store.backends import Bucket, Folder, Place
from dejarun._tape import store
from dejarun._tape.header import read_header

PINS, ERASED, RECEIPTS, SUITES, CACHE = "pins", "erased", "receipts", "suites", "cache"


class Archive:
    """Attributes: `folder`, the store or else its spool; `bucket`; `home`, whichever of them has the last word."""

    def __init__(self, project: str | None = None) -> None:
        self.folder = Folder(store.location(project or find_project()))
        url = store.url()
        self.bucket = None if url is None else Bucket(url, Folder(os.path.join(self.folder.path, CACHE)))
        self.home: Place = self.bucket or self.folder
        self.places: list[Place] = [self.folder, *filter(None, [self.bucket])]
        self.name = url or self.folder.path
        if os.path.exists(self.folder.path) and not os.path.isdir(self.folder.path):
            raise DejarunError(f"the store {self.folder.path} is not a folder. Correct DEJARUN_STORE.")
        if url is not None:
            with suppress(TapeError):  # whatever needs the spool will say so
                store.make(self.folder.path)

    def tapes(self) -> dict[str, Place]:
        """By run id, which is the file's name."""
        return {run_id: place for place in reversed(self.places) for run_id in tape_ids(place)}

    def pins(self) -> set[str]:
        return set(self.home.names(PINS))

    def erased(self) -> set[str]:
        return set(self.home.names(ERASED))

    def files(self, only: set[str] | None = None) -> Iterator[str]:
        """The path of every tape, or of those with these run ids, fetched if need be."""
        tapes = self.tapes()
        wanted = (tapes.keys() if only is None else tapes.keys() & only) - self.erased()
        return (tapes[name].file(name + store.SUFFIX) for name in sorted(wanted))

    def find(self, name: str) -> tuple[str, Place]:
        """A run id, a unique prefix of one, or `last`. Raises `TapeError`."""
        if name != "last" and os.path.isfile(self.folder.file(name + store.SUFFIX)):
            _refuse_erased(self.folder, name)
            return name, self.folder
        erased = self.erased()
        tapes = {run_id: place for run_id, place in self.tapes().items() if run_id not in erased}
        if name == "last":
            return self._last(tapes)
        known = tapes.keys() | erased
        matches = [name] if name in known else sorted(each for each in known if name and each.startswith(name))
        if len(matches) > 1:
            some = ", ".join(matches[-3:])
            raise TapeError(f"{len(matches)} run ids start with {name!r}, such as {some}. Give more of the id.")
        if not matches:
            where = "no such file, and no such tape in"
            raise TapeError(f"No tape {name!r}: {where} {self.name}. Give a path, a run id or `last`.")
        if matches[0] in erased:
            _refuse_erased(self.home, matches[0])
        return matches[0], tapes[matches[0]]

    def _last(self, tapes: dict[str, Place]) -> tuple[str, Place]:
        if not tapes:
            raise TapeError(f"There is no tape in {self.name} yet. Make one with: dejarun record -- python agent.py")

        def file(run_id: str) -> str:
            return tapes[run_id].file(run_id + store.SUFFIX)

        # Ids sort by their start. A tape that was copied in under another name is not a recording made here.
        if recorded := sorted((each for each in tapes if each[:8].isdigit() and each[8:9] == "-"), reverse=True):
            found = next((each for each in recorded if not is_fork(file(each))), recorded[0])
        else:
            found = max(tapes, key=lambda each: os.path.getmtime(file(each)))
        return found, tapes[found]


def tape_ids(place: Place) -> list[str]:
    cut = len(store.SUFFIX)
    return [name[:-cut] for name in place.names() if name[-cut:] == store.SUFFIX]


def is_fork(path: str) -> bool:
    try:
        return read_header(path).get("parent") is not None
    except TapeError:
        return False


def _refuse_erased(place: Place, run_id: str) -> None:
    try:
        content = place.read(f"{ERASED}/{run_id}")
    except (FileNotFoundError, NotADirectoryError):
        return
    when = ""
    with suppress(ValueError, KeyError, TypeError):
        mark = json.loads(content)
        when = f" on {mark['time']}. The receipt is {place.address(mark['receipt'])}"
    raise TapeError(f"The run {run_id} was erased{when}.")


def resolve(name: str | os.PathLike[str], project: str | None = None) -> str:
    """The path of the tape that `name` means: a path, an s3:// URL, a run id or a unique prefix of one, or `last`.

    Raises:
        DejarunError: No tape has that name, or several do, or it was erased.
    """
    name = os.fspath(name)
    if os.path.isfile(name):
        return name
    if os.sep in name:
        folder, run_id = os.path.split(name.removesuffix(store.SUFFIX))
        is_uploaded = (url := store.url()) is not None and (
            folder == url or os.path.abspath(folder) == store.location(project or find_project())
        )
        if not is_uploaded:
            if name.startswith("s3://"):
                raise TapeError(f"{name} is not in the store. Set DEJARUN_STORE={folder}")
            _refuse_erased(Folder(folder), run_id)
            return name  # the reader says what is wrong with it
        name = run_id
    try:
        run_id, place = Archive(project).find(name)
    except TapeError:
        if os.path.exists(name):
            return name
        raise
    return place.file(run_id + store.SUFFIX)
