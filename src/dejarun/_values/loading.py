"""`Data` to objects. The only modules imported here are fixed ones of the standard library."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, Flag
from types import MappingProxyType
from typing import Any

from dejarun._values import Data, classes, error_numbers
from dejarun._values.forms import TAG, Refs, StandIn, Unloadable

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FROM_ITEMS: dict[str, Any] = {"complex": complex, "range": range, "slice": slice}
_FROM_VALUE: dict[str, Any] = {"bytearray": bytearray, "memoryview": memoryview}
_PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")


def namesake(module: str, qualname: str, base: type[BaseException], message: str) -> type[BaseException]:
    """An exception class that prints as the one that cannot be had."""
    body = {"__module__": module, "__qualname__": qualname, "__str__": lambda _: message, "_dejarun_namesake": True}
    return type(qualname.rpartition(".")[2], (base,), body)


def _loaded(name: str) -> Any:
    cls = classes.find(name)
    if cls is None:
        raise Unloadable(f"the type {name} is not loaded. Import its module before the call that returns it")
    if classes.has_finalizer(cls):
        raise Unloadable(f"a {name} is not rebuilt, as its finalizer would run")
    return cls


def _set_state(obj: object, state: dict[str, Any]) -> None:
    members = classes.members(type(obj))
    for name, value in state.items():
        if name in members:
            members[name].__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


class Loader:
    """One call of `load`."""

    def __init__(self, refs: Refs) -> None:
        self._refs = refs or {}
        self._seen: dict[int, object] = {}
        self._in_exception = False

    def load(self, data: Data) -> Any:
        if isinstance(data, list):
            return [self.load(item) for item in data]
        if not isinstance(data, dict):
            return data
        if TAG not in data:
            return {key: self.load(value) for key, value in data.items()}
        try:
            return self._tagged(data[TAG], data)
        except Unloadable:
            if not self._in_exception:
                raise
            # The program should still get its exception, even without this part.
            return StandIn(*[f"<{data.get('type') or data.get('name') or data[TAG]}>"] * 2)

    def _tagged(self, tag: str, data: Data) -> Any:
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.load(data["items"]))
        if tag in _FROM_ITEMS:
            return _FROM_ITEMS[tag](*self.load(data["items"]))
        if tag in _FROM_VALUE and isinstance(data["value"], bytes):
            return _FROM_VALUE[tag](data["value"])
        match tag:
            case "dict":
                pairs = (next(iter(item.items())) if isinstance(item, dict) else item for item in data["items"])
                return {self.load(key): self.load(value) for key, value in pairs}
            case "mappingproxy":
                return MappingProxyType(self.load(data["value"]))
            case "object":
                return self._object(data)
            case "exception":
                return self._exception(data)
            case "again" if data["id"] in self._seen:
                return self._seen[data["id"]]
            case "ref":
                if data["name"] not in self._refs:
                    raise Unloadable(f"the replay has no live object named {data['name']!r}")
                return self._refs[data["name"]]
            case "stand-in":
                return StandIn(str(data["repr"]), str(data["str"]))
            case "enum":
                return self._enum(data)
            case "struct" if classes.is_struct_sequence(cls := _loaded(data["type"])):
                return cls(self.load(data["items"]), self.load(data["more"]))
            case "numpy":
                return self._numpy(data)
            case "datetime" | "time" | "date" | "timedelta" | "timezone":
                return self._time(tag, data)
        return _standard(tag, data)

    def _time(self, tag: str, data: Data) -> Any:
        import datetime

        cls = getattr(datetime, tag)
        if tag in ("timedelta", "timezone"):
            return cls(*self.load(data["items"]))
        value = cls.fromisoformat(data["value"])
        return value if tag == "date" else value.replace(fold=data["fold"], tzinfo=self.load(data["zone"]))

    def _enum(self, data: Data) -> Any:
        cls = _loaded(data["type"])
        if issubclass(cls, Enum):
            if data["name"] in cls._member_map_:
                return cls._member_map_[data["name"]]
            if issubclass(cls, Flag) and isinstance(data["value"], int):
                return vars(Flag)["_missing_"].__func__(cls, data["value"])
        raise Unloadable(f"{data['type']} has no member {data['name']}")

    def _numpy(self, data: Data) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None:
            raise Unloadable("numpy is not loaded. Import it before the call that returns an array")
        dtype = numpy.dtype(self.load(data["dtype"]))
        if "items" in data:
            array = numpy.empty(len(data["items"]), dtype)
            for index, item in enumerate(self.load(data["items"])):
                array[index] = item
        else:
            array = numpy.frombuffer(data["value"], dtype).copy()  # numpy refuses to read pointers from bytes
        return array[0] if data["shape"] is None else array.reshape(data["shape"])

    def _object(self, data: Data) -> Any:
        cls = _loaded(data["type"])
        base: Any = classes.native_base(cls)
        if base in classes.SCALAR_BASES and type(data["value"]) is base:
            obj = base.__new__(cls, data["value"])
        elif base in (tuple, frozenset):
            fields = data.get("fields")
            if fields is not None and tuple(fields) != tuple(cls._fields):
                raise Unloadable(f"the fields of {data['type']} have changed since the recording")
            obj = base.__new__(cls, self.load(data["items"] if fields is None else list(fields.values())))
        elif base in classes.BASES:
            obj = base.__new__(cls)
        else:
            raise Unloadable(f"a {data['type']} is not plain data")
        if "id" in data:
            self._seen[data["id"]] = obj
        if base in (dict, OrderedDict, defaultdict):
            if "factory" in data:
                base.__init__(obj, classes.FACTORIES[data["factory"]])
            for key, value in self.load(data["value"]).items():
                base.__setitem__(obj, key, value)
        elif base is deque:
            vars(deque)["__init__"](obj, self.load(data["items"]), data["maxlen"])
        elif base in (list, set):
            base.__init__(obj, self.load(data["items"]))
        _set_state(obj, self.load(data.get("state", {})))
        return obj

    def _exception(self, data: Data) -> BaseException:
        before, self._in_exception = self._in_exception, True
        try:
            exc = self._blank_exception(data)
            if "id" in data:
                self._seen[data["id"]] = exc
            vars(BaseException)["args"].__set__(exc, self.load(data["args"]))
            for name, value in data["state"].items():
                value = self.load(value)
                with suppress(AttributeError, TypeError):  # a read-only native field
                    _set_state(exc, {name: value})
            error_numbers.renumber(exc)
            if "written" in data:
                vars(OSError)["characters_written"].__set__(exc, data["written"])
            for link in ("cause", "context"):
                if isinstance(other := self.load(data.get(link)), BaseException):
                    vars(BaseException)[f"__{link}__"].__set__(exc, other)
            vars(BaseException)["__suppress_context__"].__set__(exc, bool(data["suppress"]))
            return exc
        finally:
            self._in_exception = before

    def _blank_exception(self, data: Data) -> BaseException:
        if "invalid" in data and (invalid := _validation_error(*self.load(data["invalid"]))) is not None:
            return invalid
        arguments = self.load(data.get("group", []))
        module, _, qualname = data["type"].partition(":")
        for name in (data["type"], *data["bases"]):
            cls = classes.find(name)
            if cls is None or not issubclass(cls, BaseException) or classes.has_finalizer(cls):
                continue
            try:
                if name != data["type"]:
                    cls = namesake(module, qualname, cls, data["message"])
                builtin: Any = cls
                while builtin.__module__ != "builtins" or "_dejarun_namesake" in vars(builtin):
                    builtin = builtin.__base__
                exc: BaseException = builtin.__new__(cls, *arguments)
            except TypeError:
                continue  # a native class that only its own constructor can make
            return exc
        raise Unloadable(f"{data['type']} is not an exception")


def _validation_error(title: str, errors: list[dict[str, Any]]) -> BaseException | None:
    """pydantic's error has native state, and programs catch it by name."""
    core = sys.modules.get("pydantic_core")
    if core is None:
        return None
    build: Callable[..., BaseException] = core.ValidationError.from_exception_data
    try:
        return build(title, errors)
    except (KeyError, TypeError):
        return build(title, [{**it, "type": core.PydanticCustomError(it["type"], it["msg"])} for it in errors])


def _standard(tag: str, data: Data) -> Any:
    match tag:
        case "decimal":
            from decimal import Decimal

            return Decimal(data["value"])
        case "fraction":
            from fractions import Fraction

            return Fraction(*map(int, data["value"].split("/")))
        case "uuid":
            from uuid import UUID

            try:
                return UUID(data["value"])
            except ValueError:
                raise Unloadable(f"{data['value']!r} is no UUID; it may have been redacted") from None
        case "zone":
            from zoneinfo import ZoneInfo

            return ZoneInfo(data["value"])
        case "path" if data["type"] in _PATHS:
            import pathlib

            return getattr(pathlib, data["type"])(data["value"])
        case "array":
            from array import array

            return array(data["type"], data["items"])
    raise Unloadable(f"a stored value has the unknown or malformed form {tag!r}")
