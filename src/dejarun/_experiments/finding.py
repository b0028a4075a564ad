"""Finds the tapes that a command line names."""

import os
from collections.abc import Iterable, Iterator

from dejarun._errors import DejarunError
from dejarun._tape import store

SUITE_MARK = ".suite"  # in a folder of `dejarun test`, whose tapes are results and not recordings


def find_tapes(names: Iterable[str], project: str) -> list[str]:
    """The tapes that files, folders and run ids stand for, each once."""
    found: dict[str, str] = {}
    for name in names:
        if os.path.isdir(name):
            if not (paths := sorted(_under(name))):
                raise DejarunError(
                    f"{name} holds no {store.SUFFIX} file. Make tapes with `dejarun record`, or with `dejarun import`."
                )
        else:
            paths = [store.resolve(name, project)]
        for path in paths:
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _under(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DejarunError(f"cannot look for tapes in {error.filename}: {error.strerror}.")

    for folder, _, files in os.walk(top, onerror=refuse):
        if folder == top or SUITE_MARK not in files:
            yield from (os.path.join(folder, file) for file in files if file.endswith(store.SUFFIX))
