"""Notices edits to what a program hands to a database's driver: loaders, codecs and the hooks of a pool.

The tape holds the rows that these made, so a replay does not run them, and an edit to one would pass unseen.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import ModuleType
from typing import Any

from dejarun.ext import Lane, Twin, check_hook, is_users_code, passthrough, patch_method, patch_twin
from dejarun.ext._internal import is_defined_in_project

_POOL_HOOKS = ("check", "reset", "setup")
_POOL_EVENTS = ("checkout", "checkin", "reset")
_JSON = ("json", "default_json", "default_jsonb")
# For each module: the functions to watch, with the keywords that matter if not all arguments do.
_WATCHED: dict[str, dict[str, tuple[str, ...]]] = {
    "psycopg": {"adapt.AdaptersMap.register_loader": ()},
    "psycopg.types.json": {"set_json_loads": ()},
    "psycopg_pool": {"ConnectionPool.__init__": _POOL_HOOKS, "AsyncConnectionPool.__init__": _POOL_HOOKS},
    "psycopg2": {"extensions.new_type": (), "extensions.register_type": ()},
    "psycopg2.extras": {f"register_{kind}": () for kind in (*_JSON, "uuid", "inet", "ipaddress")},
    "asyncpg": {
        "Connection.set_type_codec": (),
        "Connection.set_builtin_type_codec": (),
        "Connection.reset_type_codec": (),
        "pool.Pool.__init__": _POOL_HOOKS,
    },
    "redis": {"commands.redismodules.RedisModuleCommands.json": ()},
}


def install(module: ModuleType) -> None:
    if module.__name__ == "sqlalchemy.dialects.postgresql":
        patch_method(sys.modules["sqlalchemy.event.registry"]._EventKey, "listen")(_watch_pool_event)
    for path, keywords in _WATCHED.get(module.__name__, {}).items():
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, module)
        _watch(owner, name, keywords)


def _watch(owner: Any, name: str, keywords: tuple[str, ...]) -> None:
    title = owner.__name__ if name == "__init__" else name

    @patch_twin(owner, name)
    async def _(lane: Lane, real: Twin, /, *args: Any, **options: Any) -> Any:
        if not keywords:
            _note(lane, title, args[isinstance(owner, type) :], options, is_users_code(_caller()))
        elif hooks := {key: options[key] for key in keywords if options.get(key) is not None}:
            _note(lane, title, (), hooks, True)
        return await real(*args, **options)


def _caller() -> Any:
    """The innermost frame that is not dejarun's."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("dejarun."):
        frame = frame.f_back
    return frame


def _watch_pool_event(lane: Lane, real: Any, self: Any, *args: Any, **options: Any) -> Any:
    if self.identifier in _POOL_EVENTS:
        _note(lane, "listen", (self.identifier, self.fn), {}, False)
    return real(self, *args, **options)


def _note(lane: Lane, name: str, args: tuple[Any, ...], options: dict[str, Any], is_the_programs: bool) -> None:
    """Check a call's hooks. What a library sets up by itself is left out, unless it passes on the program's code."""
    with passthrough():
        functions = list(filter(is_defined_in_project, _callables([*args, *options.values()])))
        title = f"{name}({_arguments(args, options)})" if functions or is_the_programs else None
    if title is not None:
        check_hook(lane, title, *functions)


def _callables(values: list[Any]) -> Iterator[Callable[..., Any]]:
    for value in values:
        if isinstance(value, partial):
            yield from _callables([value.func, *value.args, *value.keywords.values()])
        elif callable(value):
            yield value
        elif hasattr(value, "raw_decode"):  # a JSON decoder
            yield from _callables([type(value), *vars(value).values()])


def _arguments(args: tuple[Any, ...], options: dict[str, Any]) -> str:
    return ", ".join([*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in sorted(options.items()))])


def _describe(value: Any) -> str:
    """Words for an argument that are the same in a replay."""
    if isinstance(value, str | int | bool | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({_arguments(tuple(value), {})})"
    if isinstance(value, partial):
        return f"partial({_arguments((value.func, *value.args), value.keywords)})"
    if hasattr(value, "raw_decode"):
        hooks = {key: hook for key, hook in vars(value).items() if key.endswith(("_hook", "_float", "_int")) and hook}
        return f"{type(value).__name__}({_arguments((), hooks)})"
    if callable(value):
        return str(getattr(value, "__name__", None) or getattr(value, "name", None) or type(value).__name__)
    return "..."  # a connection or a cursor
