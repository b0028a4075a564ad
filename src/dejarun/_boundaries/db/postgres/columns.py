"""The values in parameters and rows, as `Data`."""

import _thread
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from dejarun.ext import Data, values

SCALARS, TAG = values.SCALARS, values.TAG
_naming_a_class = _thread.allocate_lock()


def dump(value: Any) -> Data:
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls is list:
        return [dump(item) for item in value]
    if cls is tuple:
        return {TAG: "tuple", "items": [dump(item) for item in value]}
    if cls.__module__.startswith("asyncpg"):
        if cls.__name__ == "UUID":
            return {TAG: "uuid", "value": str(value), "asyncpg": True}
        if cls.__name__ == "Record":
            return {TAG: "tuple", "items": [dump(item) for item in value], "asyncpg": list(value.keys())}
    if cls is memoryview and value.format == "c":
        return {TAG: "memoryview", "value": bytes(value), "format": "c"}
    return values.dump(value)


def load(data: Data) -> Any:
    if type(data) is list:
        return [load(item) for item in data]
    if type(data) is not dict:
        return data
    form = data.get(TAG)
    if form == "tuple":
        items = [load(item) for item in data["items"]]
        return records(data["asyncpg"], [items])[0] if "asyncpg" in data else tuple(items)
    if form == "uuid" and "asyncpg" in data:
        return sys.modules["asyncpg.pgproto.pgproto"].UUID(data["value"])
    if form == "memoryview" and "format" in data:
        return memoryview(data["value"]).cast("c")
    return values.load(data)


def dump_rows(rows: Iterable[Iterable[Any]]) -> list[list[Data]]:
    return [[value if type(value) in SCALARS else dump(value) for value in row] for row in rows]


def read_rows(all_rows: Callable[[], Any], one_row: Callable[[int], Any], count: int) -> list[Data]:
    """A row that the driver cannot convert, such as an infinite date, is kept as the error that fetching it raises."""

    def attempt(index: int) -> Data:
        try:
            row = one_row(index)
        except Exception as error:
            return values.dump_error(error)
        return dump_rows([row])[0]

    try:
        rows = all_rows()
    except Exception:
        return [attempt(index) for index in range(count)]
    return list(dump_rows(rows))


def load_rows(rows: Iterable[Data]) -> list[Any]:
    return [values.load_error(row) if isinstance(row, dict) else tuple(load(row)) for row in rows]


def fetched(row: Any) -> Any:
    if isinstance(row, BaseException):
        raise row
    return row


class _Names(dict[str, int]):
    """asyncpg takes a record's keys by iterating over this, and two columns may have one name."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__((name, index) for index, name in enumerate(names))
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


def records(names: Sequence[str], rows: Iterable[Iterable[Any]], cls: type | None = None) -> list[Any]:
    """asyncpg's records have no constructor. Its helper makes them, of the class that its module calls `Record`."""
    protocol: Any = sys.modules["asyncpg.protocol.protocol"]
    keys, elements = _Names(names), [tuple(row) for row in rows]
    with _naming_a_class:
        plain, protocol.Record = protocol.Record, cls or protocol.Record
        try:
            made = [protocol._create_record(keys, row) for row in elements]
        finally:
            protocol.Record = plain
    if made and type(made[0]) is not (cls or plain):
        raise values.Unloadable("this version of asyncpg cannot make records of a `record_class`. Upgrade it.")
    return made


def parameter(value: Any) -> Data:
    """What a parameter is matched by. It takes no connection, so it is the same with the server gone."""
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls in (list, tuple):
        return [parameter(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != TAG for key in value):
        return {str(key): parameter(item) for key, item in value.items()}
    if any(base.__module__.startswith("psycopg") for base in cls.__mro__):
        for wrapped in ("obj", "adapted"):  # Json, Jsonb, Binary, AsIs
            if hasattr(value, wrapped):
                return {cls.__name__: parameter(getattr(value, wrapped))}
    try:
        return dump(value)
    except values.Unstorable:
        return repr(value)


def text(query: Any) -> str:
    """A statement as it is matched and shown. The objects of `psycopg.sql` and `psycopg2.sql` are written out."""
    if isinstance(query, str):
        return str.__str__(query)
    if isinstance(query, bytes):
        return query.decode(errors="backslashreplace")
    kinds = {base.__name__ for base in type(query).__mro__}
    if "Template" in kinds:
        parts = (part if isinstance(part, str) else f"{{{_literal(part.value)}:{part.format_spec}}}" for part in query)
        return "".join(parts)
    if "Composable" not in kinds:
        return repr(query)
    inner = query._obj if hasattr(query, "_obj") else query._wrapped
    if "Composed" in kinds:
        return "".join(map(text, inner))
    if "Identifier" in kinds:
        return ".".join(map(quoted_name, inner))
    if "Placeholder" in kinds:
        return f"%({inner})s" if inner else "%s"
    return text(inner) if "SQL" in kinds else _literal(inner)


def _literal(value: Any) -> str:
    return text(value) if hasattr(value, "as_string") else repr(parameter(value))


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def snapshot(value: Any) -> Any:
    """A generator may change what it has yielded, once the driver would have been done with it."""
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls in (list, tuple):
        return cls(map(snapshot, value))
    if isinstance(value, dict):
        value = copy(value)
        value.update({key: snapshot(item) for key, item in value.items()})
    elif isinstance(value, list | bytearray) or cls.__name__ == "ndarray":
        value = copy(value)
    elif cls.__name__ in ("Json", "Jsonb") and cls.__module__.startswith("psycopg"):
        value, name = copy(value), "obj" if hasattr(value, "obj") else "adapted"
        setattr(value, name, snapshot(getattr(value, name)))
    return value


class Batch:
    """The rows of an `executemany`. A generator is the program's own code, so it runs here and not on the live side."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.described: list[Data] = []
        self._rows: list[Any] = []
        self._error: Exception | None = None
        try:
            for row in rows:
                self._rows.append(row if type(rows) in (list, tuple) else snapshot(row))
                self.described.append(parameter(row))
        except Exception as error:
            self._error = error

    def __iter__(self) -> Iterator[Any]:
        yield from self._rows
        if self._error is not None:
            raise self._error
