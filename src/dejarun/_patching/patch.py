"""Ways to stand in for functions and classes so that the program cannot tell."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cache, partial, update_wrapper
from itertools import chain, compress, repeat, tee
from operator import is_not
from types import BuiltinFunctionType, ModuleType
from typing import Any

from dejarun._engine import context, pauses

_IMMUTABLE = 1 << 8  # of a type's flags
_COROUTINE = 0x80  # of a code object's flags; `inspect` is slow to import
_replaced: dict[int, tuple[object, object]] = {}  # id of the original -> (original, replacement)


class Builtin(staticmethod):  # type: ignore[type-arg]
    """A function that, like one written in C, does not bind as a method, and pickles and copies by name."""

    def __get__(self, instance: object, owner: type | None = None) -> Builtin:
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def replace(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Put `function` in place of one of a module's functions."""
    original = getattr(module, name)
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = module.__name__, original.__doc__
    replacement = Builtin(function)
    setattr(module, name, replacement)
    note_replacement(original, replacement)


def note_replacement(original: object, replacement: object) -> None:
    """Have `rebind_early_imports` put `replacement` wherever a module holds `original`."""
    _replaced[id(original)] = (original, replacement)


def replacements_of(originals: list[object]) -> list[object]:
    return [_replaced[id(each)][1] for each in originals if id(each) in _replaced]


def rebind_early_imports(but: ModuleType | None = None) -> None:
    """Reach the modules that ran `from time import time` before the function was replaced."""
    kinds = tuple({type(original) for original, _ in _replaced.values()})  # `id` raises a slow audit event
    for name, module in list(sys.modules.items()):
        # The originals stay where they are defined, and with the import system.
        keeps = name != "__main__" and name.startswith(("dejarun", "_", "posix", "importlib"))
        if isinstance(module, ModuleType) and not keeps and module is not but:
            names = object.__getattribute__(module, "__dict__")
            for key, value in list(names.items()):
                # Two boundaries may share a function.
                while issubclass(type(value), kinds) and (found := _replaced.get(id(value))) is not None:
                    names[key] = value = found[1]


def live_objects() -> list[Any]:
    """List all that the collector tracks, but tuples: holding one that another thread is building would crash it."""
    objects, again = tee(chain.from_iterable(map(gc.get_objects, [None])))  # all in one call, which keeps the GIL
    return list(compress(objects, map(is_not, map(type, again), repeat(tuple))))


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of a method or Python function. The caller keeps the real one."""

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, name, update_wrapper(function, getattr(owner, name)))

    return install


def set_on_type(owner: Any, name: str, value: object) -> None:
    """As `setattr`, even on a native type."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
        import ctypes

        gc.get_referents(owner.__dict__)[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


def patch_method(owner: Any, name: str, *, always: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace a method, or a module's function, with the decorated one. Outside a run the real one is called.

    The decorated function takes the current lane and the real function, and then the call's own arguments. It is
    `async` if the real one is:

        @patch_method(Client, "get")
        def _(lane, real, self, key):
            return lane.cross(KIND.call(f"GET {key}", {"key": key}), lambda: real(self, key))

    Args:
        always: Call the decorated function outside a run too, with None for the lane.
    """
    real, here = real_function(owner, name), context.here  # held here, for finalizers that run at exit

    def install(in_a_run: Callable[..., Any]) -> Callable[..., Any]:
        def blocking(*args: Any, **options: Any) -> Any:
            if (lane := here()) is None and not always:
                return real(*args, **options)
            return in_a_run(lane, real, *args, **options)

        async def awaited(*args: Any, **options: Any) -> Any:
            if (lane := here()) is None and not always:
                return await real(*args, **options)
            return await in_a_run(lane, real, *args, **options)

        put_in_place(owner, name, awaited if is_async(in_a_run) else blocking)
        return in_a_run

    return install


def patch_unless_passing_through(owner: Any, name: str, *tables: Sized) -> Callable[[Callable[..., Any]], None]:
    """As `patch_method`, for a patch that also sees code which is in no run. It takes the real function, and no lane.

    A call in `passthrough` goes straight to the real function, unless a debugger's expression makes it.

    Args:
        tables: While any of these has an entry, the patch sees such a call too.
    """
    real, passing, beside = getattr(owner, name), context.PASSTHROUGH.get, pauses.BESIDE.get  # held for use at exit

    def install(patch: Callable[..., Any]) -> None:
        def blocking(*args: Any, **options: Any) -> Any:
            if passing() and beside() is None and not any(tables):
                return real(*args, **options)
            return patch(real, *args, **options)

        async def awaited(*args: Any, **options: Any) -> Any:
            return await blocking(*args, **options)

        put_in_place(owner, name, awaited if is_async(real) else blocking)

    return install


def is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return bool(getattr(getattr(function, "__code__", None), "co_flags", 0) & _COROUTINE)


def _as_declared(owner: Any, name: str) -> object:
    return next((vars(cls)[name] for cls in getattr(owner, "__mro__", ()) if name in vars(cls)), None)


def real_function(owner: Any, name: str) -> Any:
    """The function behind a name. That of a class method takes the class."""
    return found.__func__ if isinstance(found := _as_declared(owner, name), classmethod) else getattr(owner, name)


def put_in_place(owner: Any, name: str, replacement: Any) -> None:
    """Replace a function by one that takes `*args`, but is bound as the real one was, and shows its signature."""
    real, declared = real_function(owner, name), _as_declared(owner, name)
    update_wrapper(replacement, real)
    is_standard = str(getattr(real, "__module__", None) or "builtins").partition(".")[0] in sys.stdlib_module_names
    if not is_standard:  # for mocks such as respx, which do not follow `__wrapped__`
        import inspect

        with suppress(Exception):  # a native function may have none
            replacement.__signature__ = inspect.signature(real)
    if isinstance(owner, ModuleType) and isinstance(real, BuiltinFunctionType | Builtin):
        replace(owner, name, replacement)
    else:
        binding: Any = type(declared) if type(declared) in (classmethod, staticmethod) else None
        set_on_type(owner, name, replacement if binding is None else binding(replacement))


def read_into(read: Callable[[int], bytes | None], buffer: Any, /) -> Any:
    """Do a file's `readinto` by way of its patched `read`."""
    view = memoryview(buffer).cast("B")
    if (data := read(len(view))) is None:
        return None
    view[: len(data)] = data
    return len(data)


def pin_hash(cls: type) -> None:
    """Hash instances made in a run by when they were made, not by address, so that a set of them keeps its order."""
    initialize = cls.__init__  # type: ignore[misc]

    @wrap(cls, "__init__")
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        give_hash(self)
        initialize(self, *args, **kwargs)

    cls.__hash__ = pinned_hash  # type: ignore[method-assign,assignment]


def give_hash(instance: Any) -> None:
    if (lane := context.here()) is not None and not context.collecting() and not hasattr(instance, "_dejarun_hash"):
        instance._dejarun_hash = lane.new_hash()


def pinned_hash(instance: Any) -> int:
    return getattr(instance, "_dejarun_hash", None) or object.__hash__(instance)


def with_subclass(factory: Any, ours: Any) -> Any:
    """A factory whose results are of our subclass of a native class, even if it is a subclass from before the patch."""
    is_earlier = isinstance(factory, type) and issubclass(factory, ours.__bases__) and not issubclass(factory, ours)
    return _mixed(factory, ours) if is_earlier else factory


@cache
def _mixed(factory: type, ours: type) -> type:
    if factory is ours.__base__:
        return ours
    return type(factory)(factory.__name__, (factory, ours), {"__module__": factory.__module__})
