"""Takes rows out of a store's summaries, while services go on adding to them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from dejarun._store.backends import Folder, Place
from dejarun._tape import summaries
from dejarun._tape.locks import LOCK_EX, flock


def names(place: Place) -> list[str]:
    found = (name for name in place.names(summaries.FOLDER) if name.endswith(summaries.SUFFIX))
    return sorted(f"{summaries.FOLDER}/{name}" for name in found)


@contextmanager
def held(folder: Folder, name: str) -> Iterator[None]:
    """An appender that finds its file held starts another. Raises `FileNotFoundError` if it has been replaced."""
    with open(folder.file(name), "rb") as file:
        flock(file, LOCK_EX)
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(folder.file(name))):
            raise FileNotFoundError(name)
        yield


def drop(place: Place, is_unwanted: Callable[[bytes], bool]) -> int:
    """Returns how many lines went. What stays gets a new name first, so an interruption can only repeat rows."""
    dropped, seen = 0, set[str]()
    while pending := [name for name in names(place) if name not in seen]:  # another may be rewriting them too
        for name in pending:
            seen.add(name)
            with suppress(FileNotFoundError), held(place, name) if isinstance(place, Folder) else nullcontext():
                lines = [line for line in place.read(name).splitlines() if line]
                kept = [line for line in lines if not is_unwanted(line)]
                if len(kept) < len(lines):
                    if kept:
                        seen.add(new := summaries.new_name(name.rpartition("/")[2][:8]))
                        place.create(new, b"\n".join(kept) + b"\n")
                    place.delete(name)
                    dropped += len(lines) - len(kept)
    return dropped
