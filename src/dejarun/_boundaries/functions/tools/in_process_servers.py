"""Tools that the Claude Agent SDK serves to its child from the program's own process."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.functions.tools import calling
from dejarun._engine.run import Lane
from dejarun._patching.patch import wrap


def install(sdk: ModuleType) -> None:
    real = sdk.create_sdk_mcp_server

    @wrap(sdk, "create_sdk_mcp_server")
    def _(name: str, version: str = "1.0.0", tools: Iterable[Any] | None = None, **options: Any) -> Any:
        for tool in tools or ():
            with suppress(AttributeError):  # the real function will say what is wrong with it
                if not getattr(tool.handler, calling.MARK, False):
                    tool.handler = calling.wrap(tool.handler, partial(_identify, tool.name))
        return real(name, version, tools, **options)


def _identify(name: str, lane: Lane, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    return (name, args[0]) if lane.run.rules >= 2 and args and isinstance(args[0], dict) else None
