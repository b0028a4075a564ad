"""Notices edits to what a program hands to a database's driver: loaders, codecs and the hooks of a pool.

The tape holds the rows that these made, so a replay does not run them, and an edit to one would pass unseen.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._engine import callers, context
from dejarun._engine.context import here
from dejarun._patching.patch import wrap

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
        _watch_pool_events(sys.modules["sqlalchemy.event.registry"]._EventKey)
    for path, keywords in _WATCHED.get(module.__name__, {}).items():
        *owners, name = path.split(".")
        owner = module
        for each in owners:
            owner = getattr(owner, each)
        _watch(owner, name, keywords)


def _watch(owner: Any, name: str, keywords: tuple[str, ...]) -> None:
    real, title = getattr(owner, name), owner.__name__ if name == "__init__" else name

    def note(args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if keywords:
            args, options = (), {key: options[key] for key in keywords if options.get(key) is not None}
        if options or not keywords:
            is_the_programs = bool(keywords) or callers.owner(sys._getframe(2)) == callers.USER
            _note(title, args[isinstance(owner, type) :], options, is_the_programs)

    def called(*args: Any, **options: Any) -> Any:
        note(args, options)
        return real(*args, **options)

    async def awaited(*args: Any, **options: Any) -> Any:
        note(args, options)
        return await real(*args, **options)

    wrap(owner, name)(awaited if inspect.iscoroutinefunction(real) else called)


def _watch_pool_events(event_key: Any) -> None:
    listen = event_key.listen

    @wrap(event_key, "listen")
    def _(self: Any, *args: Any, **options: Any) -> Any:
        if self.identifier in _POOL_EVENTS:
            _note("listen", (self.identifier, self.fn), {}, False)
        return listen(self, *args, **options)


def _note(name: str, args: tuple[Any, ...], options: dict[str, Any], is_the_programs: bool) -> None:
    """What a library sets up by itself is left out, unless it passes on the program's code."""
    if (lane := here()) is None:
        return
    is_run = not lane.run.replaying or lane.run.is_live(lane, "db")
    with context.passthrough():
        from dejarun._engine import unrun_code

        functions = [each for each in _callables([*args, *options.values()]) if unrun_code.is_the_projects(each)]
        if functions or is_the_programs:
            unrun_code.check_handed_over(lane.run, f"{name}({_arguments(args, options)})", functions, is_run)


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
