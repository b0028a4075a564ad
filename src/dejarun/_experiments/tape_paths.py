"""Finds the tapes that a command line names."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dejarun._errors import DejarunError, TapeError
from dejarun._store import index
from dejarun._store.archive import Archive, is_fork, resolve
from dejarun._store.filters import Filter
from dejarun._tape import store
from dejarun._tape.header import holds_no_run, read_header

SUITE_MARK = ".suite"  # in a folder of `dejarun test`, whose tapes are results and not recordings


def find_tapes(names: Iterable[str], project: str, wanted: Filter | None = None) -> list[str]:
    """The tapes that files, folders and run ids stand for, each once, as far as a filter keeps them.

    A store stands for its recordings, less those that an update has replaced. The forks in it are experiments, which
    may have stopped halfway, and would be paid for again. An empty file there is what a full disk left.
    """
    found: dict[str, str] = {}
    for name in names:
        if name.rstrip("/") == store.url():
            paths = _recordings(list(Archive(project).files(_ids(project, wanted))), project, bool(wanted))
            if not (paths or wanted):
                raise DejarunError(f"{name} holds no tape. Make some with `dejarun record`.")
        elif os.path.isdir(name):
            paths = _in_folder(name, project, wanted)
        else:
            paths = [path for path in [resolve(name, project)] if not wanted or wanted.keeps(path)]
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _in_folder(folder: str, project: str, wanted: Filter | None) -> list[str]:
    own: list[str] = []
    stored: list[str] = []
    for path in _under(folder):
        (stored if _is_stored(path, project) else own).append(path)
    stored = [path for path in stored if not holds_no_run(path)]
    if not (own or stored):
        raise DejarunError(
            f"{folder} holds no {store.SUFFIX} file. Make tapes with `dejarun record`, or with `dejarun import`."
        )
    if stored and (ids := _ids(project, wanted)) is not None:
        stored = [path for path in stored if os.path.basename(path).removesuffix(store.SUFFIX) in ids]
    recordings = _recordings(stored, project, may_be_none=bool(own or wanted))
    return sorted([*recordings, *(filter(wanted.keeps, own) if wanted else own)])


def _ids(project: str, wanted: Filter | None) -> set[str] | None:
    """Those of the store's runs that a filter keeps, if there is one."""
    return {row["id"] for row in wanted.runs(Archive(project))} if wanted else None


def _recordings(stored: list[str], project: str, may_be_none: bool) -> list[str]:
    replaced = index.successors(Archive(project)) if stored else {}
    latest = [path for path in stored if not replaced or id_of(path) not in replaced]
    return [path for path in latest if not is_fork(path)] or ([] if may_be_none else latest)


def id_of(path: str) -> str | None:
    """The id of the run on a tape, if that can be read."""
    with suppress(TapeError):
        return str(read_header(path).get("id"))
    return None


def _is_stored(path: str, project: str) -> bool:
    return os.path.realpath(os.path.dirname(path)) == os.path.realpath(store.location(project))


def _under(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DejarunError(f"cannot look for tapes in {error.filename}: {error.strerror}.")

    for folder, inner, files in os.walk(top, onerror=refuse):
        inner[:] = [name for name in inner if not name.startswith("s3%")]  # the spool of another store
        if folder == top or SUITE_MARK not in files:
            yield from (os.path.join(folder, file) for file in files if file.endswith(store.SUFFIX))
