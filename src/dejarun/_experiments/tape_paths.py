"""Finds the tapes that a command line names."""

import os
from collections.abc import Iterable, Iterator

from dejarun._errors import DejarunError
from dejarun._store.archive import Archive, is_fork, resolve
from dejarun._tape import store
from dejarun._tape.header import holds_no_run

SUITE_MARK = ".suite"  # in a folder of `dejarun test`, whose tapes are results and not recordings


def find_tapes(names: Iterable[str], project: str) -> list[str]:
    """The tapes that files, folders and run ids stand for, each once. A store stands for its recordings.

    The forks in it are experiments, which may have stopped halfway, and would be paid for again. An empty file there
    is what a full disk left.
    """
    found: dict[str, str] = {}
    for name in names:
        if name.rstrip("/") == store.url():
            paths = list(Archive(project).files())
            if not (paths := [path for path in paths if not is_fork(path)] or paths):
                raise DejarunError(f"{name} holds no tape. Make some with `dejarun record`.")
        elif os.path.isdir(name):
            paths = [path for path in sorted(_under(name)) if not (_is_stored(path, project) and holds_no_run(path))]
            if not (paths := [path for path in paths if not (_is_stored(path, project) and is_fork(path))] or paths):
                raise DejarunError(
                    f"{name} holds no {store.SUFFIX} file. Make tapes with `dejarun record`, or with `dejarun import`."
                )
        else:
            paths = [resolve(name, project)]
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _is_stored(path: str, project: str) -> bool:
    return os.path.realpath(os.path.dirname(path)) == os.path.realpath(store.location(project))


def _under(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DejarunError(f"cannot look for tapes in {error.filename}: {error.strerror}.")

    for folder, inner, files in os.walk(top, onerror=refuse):
        inner[:] = [name for name in inner if not name.startswith("s3%")]  # the spool of another store
        if folder == top or SUITE_MARK not in files:
            yield from (os.path.join(folder, file) for file in files if file.endswith(store.SUFFIX))
