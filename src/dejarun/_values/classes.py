"""Which classes keep all their state where Python can see it, and how a class is found again by name."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

# Native types whose whole content we know how to read and to restore.
BASES = (object, SimpleNamespace, dict, OrderedDict, defaultdict, list, deque, set, frozenset, tuple)
SCALAR_BASES = (str, bytes, int, float)
# All that a stored defaultdict may call.
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, tuple, int, float, str, bool, bytes, deque, OrderedDict)}

_IMMUTABLE, _HEAP = 1 << 8, 1 << 9
_POINTER = tuple.__itemsize__
# Gives the present name of a class that has moved to another module. A replay sets it.
follow_move: Callable[[str], str] = str


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find(name: str) -> type | None:
    """The loaded class of that name, or the one that had it before a move."""
    if (found := _in_its_module(name)) is None:  # not `or`: a class may be false, as an enum without members is
        found = _in_its_module(name := follow_move(name))
    return _search(*name.partition(":")[::2]) if found is None else found


def _in_its_module(name: str) -> type | None:
    """Read the namespaces directly, as a module's `__getattr__` may import."""
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    try:
        for part in qualname.split("."):
            found = (vars(found) if issubclass(type(found), type) else object.__getattribute__(found, "__dict__"))[part]
    except (KeyError, AttributeError):
        found = None
    if issubclass(type(found), type) and name_of(found) == name:  # type: ignore[arg-type]
        return found  # type: ignore[return-value]
    return None


def _search(module: str, qualname: str) -> type | None:
    """Classes made in a function, or by a factory, are known only to their bases. The newest comes first."""
    waiting: list[type] = [object]
    seen: set[int] = set()
    while waiting:
        cls = waiting.pop()
        if cls.__qualname__ == qualname and cls.__module__ == module and "_dejarun_namesake" not in vars(cls):
            return cls
        children: list[type] = type.__subclasses__(cls)
        children = [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
        waiting += children
    return None


def native_base(cls: type) -> type:
    """The nearest class in the layout of `cls` that is not written in Python."""
    while (base := cls.__base__) is not None:
        slots = sum(isinstance(member, MemberDescriptorType) for member in vars(cls).values())
        slots += (cls.__dictoffset__ != base.__dictoffset__) + (cls.__weakrefoffset__ != base.__weakrefoffset__)
        if (
            cls.__flags__ & (_HEAP | _IMMUTABLE) != _HEAP
            or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
            or cls.__basicsize__ - base.__basicsize__ > slots * _POINTER
        ):
            break
        cls = base
    return cls


def has_finalizer(cls: type) -> bool:
    return any("__del__" in vars(base) for base in cls.__mro__)


def is_struct_sequence(cls: type) -> bool:
    return cls.__base__ is tuple and "n_sequence_fields" in vars(cls) and native_base(cls) is cls


def members(cls: type) -> dict[str, Any]:
    """The descriptors of the slots of `cls`, and of the native fields of an exception, by name."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base not in BASES and base not in SCALAR_BASES
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", "__weakref__", "__suppress_context__")
    }


def attributes(obj: object) -> dict[str, Any]:
    """The object's own `__dict__`, whatever its class does about attribute access."""
    try:
        found: dict[str, Any] = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found
