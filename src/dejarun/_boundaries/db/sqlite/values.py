"""Parameters and rows of sqlite3, between the program's types and the tape's.

A cell that the program's own code must still make is `{"text": bytes}` or `{"converter": name, "value": bytes}`.
"""

import os
import sqlite3
from _thread import _local
from collections.abc import Callable
from contextlib import closing
from copy import copy
from functools import lru_cache
from itertools import chain
from typing import Any

from dejarun.ext import Data, passthrough

_Connection = sqlite3.Connection
_NATIVE = (type(None), int, float, str, bytes)


def locate(database: str, uri: bool) -> tuple[str, str, str]:
    """A database's name as (prefix, path, query), with the path of a file made absolute."""
    prefix, query = "", ""
    if uri and database.startswith("file:"):
        database, mark, query = database.removeprefix("file:").removeprefix("//").partition("?")
        prefix, query = "file:", mark + query
    in_memory = database in ("", ":memory:") or "mode=memory" in query
    return prefix, database if in_memory else os.path.abspath(database), query


def _adapt(value: Any) -> Any:
    if type(value) in _NATIVE:
        return value
    value = sqlite3.adapt(value, sqlite3.PrepareProtocol, value)
    if isinstance(value, int | float | str):
        return value
    try:  # the generator of an `executemany` may fill one buffer again and again
        return bytes(view) if (view := memoryview(value)).c_contiguous else value
    except (TypeError, ValueError):
        return value


def _describe(value: Any) -> Data:
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else {"integer": hex(value)}
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return None if value is None else bytes(memoryview(value))
    except (TypeError, ValueError):  # SQLite refuses it too
        return {"type": type(value).__name__}


def adapt(parameters: Any) -> tuple[Any, Data]:
    """Parameters with the program's adapters applied, and the same as `Data`."""
    if isinstance(parameters, dict):
        named = {name: _adapt(value) for name, value in parameters.items()}
        described = {str(name): _describe(value) for name, value in named.items()}
        return named if type(parameters) is dict else copy(parameters), described  # a subclass may have `__missing__`
    try:
        listed = [_adapt(parameters[n]) for n in range(len(parameters))]
    except (TypeError, LookupError):
        return parameters, {"type": type(parameters).__name__}
    return listed, [_describe(value) for value in listed]


class _Fetching(_local):
    now = False


_fetching = _Fetching()


class _Deferred:
    """A converter that leaves its work for `build` while we fetch."""

    def __init__(self, name: str, convert: Callable[[bytes], Any]) -> None:
        self.name, self.convert = name, convert

    def __call__(self, value: bytes) -> Any:
        return {"converter": self.name, "value": value} if _fetching.now else self.convert(value)


def defer_converters() -> None:
    for name, convert in list(sqlite3.converters.items()):
        if not isinstance(convert, _Deferred):
            sqlite3.converters[name] = _Deferred(name, convert)


def defer_text(value: bytes) -> Data:
    return {"text": value}


def fetch(native: Callable[[], list[Any]]) -> list[Data]:
    before, _fetching.now = _fetching.now, True
    try:
        return list(map(list, native()))
    finally:
        _fetching.now = before


def _cell(cursor: Any, cell: Data) -> Any:
    if "text" in cell:
        factory = cursor.connection.text_factory
        return cell["text"].decode() if factory is str else factory(cell["text"])
    convert = sqlite3.converters.get(cell["converter"])
    return cell["value"] if convert is None else convert(cell["value"])


@lru_cache(maxsize=256)
def _described(columns: tuple[str, ...]) -> sqlite3.Cursor:
    """A native cursor with these columns, since `Row` takes its names from nothing else."""
    names = ", ".join('null as "{}"'.format(name.replace('"', '""')) for name in columns)
    with passthrough(), closing(_Connection(":memory:")) as connection:
        cursor = connection.execute(f"select {names}")
        cursor.fetchall()
        return cursor


def build(cursor: Any, rows: list[Data], columns: list[str]) -> list[Any]:
    """Rows as the program asked for them."""
    if dict in map(type, chain.from_iterable(rows)):
        rows = [[_cell(cursor, cell) if type(cell) is dict else cell for cell in row] for row in rows]
    built = list(map(tuple, rows))
    factory = cursor.row_factory
    if factory is None or not built:
        return built
    if isinstance(factory, type) and issubclass(factory, sqlite3.Row):
        cursor = _described(tuple(columns))
    return [factory(cursor, row) for row in built]
