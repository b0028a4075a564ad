"""Objects to `Data`. `docs/tape-format.md` lists the forms."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from dejarun._values import Data, classes
from dejarun._values.error_numbers import Renumbered
from dejarun._values.forms import SCALARS, TAG, Refs, StandIn, Unstorable

MAX_DEPTH = 100
# How far into an exception's attributes we go to save what can be saved. A client's whole pool lies beyond.
_SALVAGE_DEPTH = 4
_MAX_CHAIN = 30


def text_of(obj: object, show: Callable[[object], str]) -> str:
    try:
        return str.__str__(show(obj))
    except Exception:
        return f"<unprintable {type(obj).__name__}>"


def _stand_in(obj: object) -> Data:
    return {TAG: "stand-in", "repr": text_of(obj, repr), "str": text_of(obj, str)}


class Dumper:
    """One call of `dump`. An object met twice is stored once, so that cycles and sharing survive."""

    def __init__(self, refs: Refs) -> None:
        self._refs = {id(obj): name for name, obj in (refs or {}).items() if type(obj) not in SCALARS}
        self._seen: dict[int, tuple[object, int, dict[str, Data]]] = {}
        self._depth = 0
        self._salvage = 0  # levels left in which an unstorable part gets a stand-in
        self._chain = 0

    def dump(self, obj: Any) -> Data:
        if type(obj) in SCALARS:
            return obj
        if id(obj) in self._refs:
            return {TAG: "ref", "name": self._refs[id(obj)]}
        if id(obj) in self._seen:
            _, number, first = self._seen[id(obj)]
            first["id"] = number
            return {TAG: "again", "id": number}
        if self._depth >= MAX_DEPTH:
            raise Unstorable(f"a value contains itself, or is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        try:
            return self._convert(obj)
        finally:
            self._depth -= 1

    def _part(self, obj: Any) -> Data:
        return self._salvaged(obj, self._salvage - 1) if self._salvage else self.dump(obj)

    def _salvaged(self, obj: Any, levels: int) -> Data:
        """The whole of `obj` if possible, else as much as lies within `levels`, else a stand-in."""
        before, known = self._salvage, len(self._seen)
        for attempt in (0, levels) if levels else (0,):
            self._salvage = attempt
            try:
                return self.dump(obj)
            except Exception:
                while len(self._seen) > known:
                    self._seen.popitem()
            finally:
                self._salvage = before
        return _stand_in(obj)

    def _items(self, items: Iterable[Any]) -> list[Data]:
        return [self._part(item) for item in items]

    def _mapping(self, pairs: Iterable[tuple[Any, Any]]) -> Data:
        pairs = list(pairs)
        if all(type(key) is str and key != TAG for key, _ in pairs):
            return {key: self._part(value) for key, value in pairs}
        # A text key stays a key, since redaction goes by names.
        items = [{k: self._part(v)} if type(k) is str else [self.dump(k), self._part(v)] for k, v in pairs]
        return {TAG: "dict", "items": items}

    def _convert(self, obj: Any) -> Data:
        cls = type(obj)
        if cls is list:
            return self._items(obj)
        if cls is dict:
            return self._mapping(obj.items())
        if cls in (tuple, set, frozenset):
            return {TAG: cls.__name__, "items": self._items(obj)}
        if cls is StandIn:
            return _stand_in(obj)
        if issubclass(cls, BaseException):
            return self.exception(obj)
        if issubclass(cls, Enum):
            value = obj._value_ if type(obj._value_) in SCALARS else None
            return {TAG: "enum", "type": classes.name_of(cls), "name": obj._name_, "value": value}
        if (known := self._standard(obj, cls.__module__.partition(".")[0], cls.__name__)) is not None:
            return known
        if classes.is_struct_sequence(cls):
            _, (items, extra) = obj.__reduce__()
            return {TAG: "struct", "type": classes.name_of(cls), "items": self._items(items), "more": self.dump(extra)}
        return self._object(obj)

    def _standard(self, obj: Any, package: str, name: str) -> Data:
        match package, name:
            case "builtins", "bytearray" | "memoryview":
                return {TAG: name, "value": bytes(obj)}
            case "builtins", "complex":
                return {TAG: name, "items": [obj.real, obj.imag]}
            case "builtins", "range" | "slice":
                return {TAG: name, "items": self._items((obj.start, obj.stop, obj.step))}
            case "builtins", "mappingproxy":
                return {TAG: name, "value": self._mapping(obj.items())}
            case "datetime", "datetime" | "time":
                value = obj.replace(tzinfo=None).isoformat()
                return {TAG: name, "value": value, "fold": obj.fold, "zone": self._zone(obj), "text": obj.isoformat()}
            case "datetime", "date":
                return {TAG: name, "value": obj.isoformat()}
            case "datetime", "timedelta":
                return {TAG: name, "items": [obj.days, obj.seconds, obj.microseconds]}
            case "datetime", "timezone":
                return {TAG: name, "items": self._items(obj.__getinitargs__())}
            case "zoneinfo", "ZoneInfo" if obj.key:
                return {TAG: "zone", "value": obj.key}
            case ("decimal", "Decimal") | ("uuid", "UUID") | ("fractions", "Fraction"):
                return {TAG: name.lower(), "value": str(obj)}
            case "pathlib", _ if name.endswith("Path"):
                return {TAG: "path", "type": name, "value": str(obj)}
            case "array", "array":
                return {TAG: name, "type": obj.typecode, "items": obj.tolist()}
            case "numpy", _ if name == "ndarray" or isinstance(obj, sys.modules["numpy"].generic):
                return self._numpy(obj, scalar=name != "ndarray")
        return None

    def _zone(self, moment: Any) -> Data:
        zone = moment.tzinfo
        if zone is None or type(zone).__module__ in ("datetime", "zoneinfo") or moment.utcoffset() is None:
            return self.dump(zone)
        # Other libraries' zones keep native or shared state. The offset and its name are what the moment needs.
        offset, name = moment.utcoffset(), moment.tzname()
        return {TAG: "timezone", "items": self._items((offset, name) if name else (offset,))}

    def _numpy(self, obj: Any, scalar: bool) -> Data:
        dtype = obj.dtype
        data = {TAG: "numpy", "dtype": self.dump(dtype.descr) if dtype.names else dtype.str}
        data["shape"] = None if scalar else list(obj.shape)
        if dtype.kind in "OU":  # as text, where redaction can read it
            data["items"] = self._items(obj.ravel().tolist())
        elif dtype.hasobject:
            raise Unstorable(f"a numpy array of {dtype} cannot be stored")
        else:
            data["value"] = obj.tobytes()
        return data

    def _object(self, obj: Any) -> Data:
        cls = type(obj)
        base: Any = classes.native_base(cls)
        if classes.has_finalizer(cls):
            raise Unstorable(f"a {cls.__qualname__} cannot be stored: a copy of it would run its finalizer")
        if base not in classes.BASES and base not in classes.SCALAR_BASES:
            raise Unstorable(f"a {cls.__qualname__} cannot be stored: it is not plain data")
        data: dict[str, Data] = {TAG: "object", "type": classes.name_of(cls)}
        if base in classes.SCALAR_BASES:
            data["value"] = base.__getnewargs__(obj)[0]
        elif base is tuple and len(fields := getattr(cls, "_fields", ())) == tuple.__len__(obj) > 0:
            data["fields"] = {name: self._part(item) for name, item in zip(fields, tuple.__iter__(obj), strict=True)}
        elif base in (tuple, frozenset):
            data["items"] = self._items(base.__iter__(obj))
        self._seen[id(obj)] = obj, len(self._seen), data
        if base in (dict, OrderedDict, defaultdict):
            data["value"] = self._mapping(base.items(obj))
        elif base in (list, set, deque):
            data["items"] = self._items(base.__iter__(obj))
        if base is deque:
            data["maxlen"] = obj.maxlen
        elif base is defaultdict and (factory := obj.default_factory) is not None:
            if factory not in classes.FACTORIES.values():
                raise Unstorable("a defaultdict cannot be stored unless its factory is a built-in type")
            data["factory"] = factory.__name__
        if state := _state(obj):
            data["state"] = self._mapping(state.items())
        return data

    def exception(self, exc: BaseException) -> Data:
        cls = type(exc)
        data: dict[str, Data] = {TAG: "exception", "type": classes.name_of(cls), "message": text_of(exc, str)}
        data["bases"] = [classes.name_of(base) for base in cls.__mro__[1:-1] if issubclass(base, BaseException)]
        state = _state(exc)
        if type(number := state.get("errno")) is Renumbered:
            state["errno"] = number.recorded
        if isinstance(exc, BaseExceptionGroup):
            del state["exceptions"]
            data["group"] = [state.pop("message"), [self.dump(member) for member in exc.exceptions]]
        elif isinstance(exc, AttributeError) and "obj" in state:
            state["obj"] = StandIn(*[f"<{type(state['obj']).__name__}>"] * 2)  # it may be the whole program
        elif isinstance(exc, BlockingIOError) and hasattr(exc, "characters_written"):
            data["written"] = exc.characters_written
        elif cls.__name__ == "ValidationError" and cls.__module__.startswith("pydantic_core"):
            invalid: Any = exc
            data["invalid"] = [invalid.title, self._salvaged(invalid.errors(include_url=False), _SALVAGE_DEPTH)]
        self._seen[id(exc)] = exc, len(self._seen), data
        data["args"] = [self._salvaged(arg, _SALVAGE_DEPTH) for arg in vars(BaseException)["args"].__get__(exc)]
        data["state"] = {str(name): self._salvaged(value, _SALVAGE_DEPTH) for name, value in state.items()}
        data["suppress"] = exc.__suppress_context__
        if self._chain < _MAX_CHAIN:
            self._chain += 1
            try:
                data["cause"] = self._salvaged(exc.__cause__, 0)
                data["context"] = self._salvaged(exc.__context__, 0)
            finally:
                self._chain -= 1
        return data


def _state(obj: object) -> dict[str, Any]:
    state = dict(classes.attributes(obj))
    for name, member in classes.members(type(obj)).items():
        try:
            value = member.__get__(obj)
        except AttributeError:
            continue
        # A native field that was never set reads as None, but setting it to None shows in `str(OSError)`.
        if value is not None or member.__objclass__.__module__ != "builtins":
            state[name] = value
    return state
