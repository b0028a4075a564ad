"""Puts a successor in its tape's place: over a file of the user's, or beside a tape of the store, which is history."""

import os
import shutil
import stat
from contextlib import suppress
from functools import cached_property

from dejarun import _settings
from dejarun._errors import DejarunError
from dejarun._session import signatures
from dejarun._store import index
from dejarun._store.archive import CACHE, Archive
from dejarun._tape import signing, store
from dejarun._tape.header import read_header
from dejarun._tape.store import is_being_written

_COPY_IT = "Copy it to a folder of your own, and update the copy."


class Replacer:
    """It asks the store once which runs are pinned or replaced, so make a new one after a long wait."""

    def __init__(self, project: str) -> None:
        self._project, self._archive = project, Archive(project)

    @cached_property
    def _pins(self) -> set[str]:
        return self._archive.pins()

    @cached_property
    def _successors(self) -> dict[str, str]:
        return index.successors(self._archive)

    def _is_stored(self, path: str) -> bool:
        top = os.path.realpath(self._archive.folder.path)
        return os.path.dirname(os.path.realpath(path)) in (top, os.path.join(top, CACHE))

    def obstacle(self, path: str) -> str | None:
        """Why a tape must not be updated, and what to do about that. Raises `TapeError` if it cannot be read."""
        header, real = read_header(path), os.path.realpath(path)
        if "imported" in header:
            return "it was imported, and holds only part of a run. Record the program with `dejarun record`."
        if is_being_written(real):
            return "it is still being written. Wait for its run to end."
        if signing.seems_signed(real):
            return "it is signed, and stays as its signer saw it. Record the run again."
        if not self._is_stored(path):
            if ".dejarun" in os.path.relpath(real, self._project).split(os.sep):
                return f"it is kept by a store, and is not a run of this one. {_COPY_IT}"
            if not (os.stat(real).st_mode & stat.S_IWUSR and os.access(real, os.W_OK)):
                return "it is read-only. To update it, make it writable."
            if not os.access(os.path.dirname(real), os.W_OK):
                return "its folder is read-only. To update it, make that writable."
        elif os.path.islink(path):
            return f"it is a link to a run of the store, which is history. {_COPY_IT}"
        elif os.path.basename(real).removesuffix(store.SUFFIX) in self._pins:
            return "it is pinned. To update it, release it with `dejarun pin --remove`."
        elif later := self._successors.get(str(header.get("id"))):
            return f"a later run has taken its place. Update that one: {later}"
        return None

    def replace(self, path: str, successor: str) -> str:
        """Put a copy of the file `successor` in the place of the tape at `path`, whole or not at all.

        Returns:
            Where the copy is.

        Raises:
            DejarunError: It was not done, and the tape is as it was.
        """
        header = read_header(successor)
        if why := self.obstacle(path):
            raise DejarunError(why)
        if str(read_header(path).get("id")) != header["replaces"]:
            raise DejarunError("another tape was put there while it was being tested. Run the update again.")
        target = store.path_for(self._project, header["id"]) if self._is_stored(path) else path
        try:
            with store.drafted(target) as draft:
                self._copy(successor, draft, like=os.stat(path))
        except OSError as error:
            raise DejarunError(f"it could not be written: {error.strerror}. Mend that, and update again.") from error
        return target

    def _copy(self, source: str, draft: str, like: os.stat_result) -> None:
        with open(source, "rb") as given, open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as to:
            shutil.copyfileobj(given, to)
            to.flush()
            signatures.sign(draft, self._project, _settings.load(self._project))
            with suppress(PermissionError):  # only root may give a file away
                os.fchown(to.fileno(), like.st_uid, like.st_gid)
            os.fchmod(to.fileno(), stat.S_IMODE(like.st_mode))
            os.fsync(to.fileno())
