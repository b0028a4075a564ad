"""File results and errors as a tape holds them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import MemberDescriptorType
from typing import Any

from dejarun.ext import Data, NotOnTape

_STAT_FIELDS = {name for name, each in vars(os.stat_result).items() if isinstance(each, MemberDescriptorType)}


def dump_stat(status: os.stat_result) -> Data:
    reduced: Any = status.__reduce__()
    fields, extras = reduced[1]
    return [list(fields), dict(extras)]


def load_stat(data: Data) -> os.stat_result:
    fields, extras = data
    extras = {"st_flags": 0, "st_gen": 0, "st_birthtime": extras.get("st_mtime")} | extras  # only macOS has these
    return os.stat_result(fields, {name: value for name, value in extras.items() if name in _STAT_FIELDS})


@contextmanager
def naming_paths(path: Any, other: Any = None) -> Iterator[None]:
    """Give an error the paths as the program has spelled them now. It may come from the tape, or from a copy."""
    try:
        yield
    except OSError as error:
        error.__suppress_context__ |= isinstance(error.__context__, NotOnTape)
        if error.filename is not None:
            error.filename = path if isinstance(path, int) else os.fspath(path)
        if error.filename2 is not None and other is not None:
            error.filename2 = os.fspath(other)
        raise


def failure(path: Any, number: int = errno.ENOENT) -> OSError:
    return OSError(number, os.strerror(number), path if isinstance(path, int) else os.fspath(path))
