"""Tools that the program names itself, with `@dejarun.tool` or the `tools` setting, and those of MCP."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.functions.tools import arguments, calling
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._patching import patch

served: set[str] = set()  # the tools that MCP servers have listed


def wrap(function: Any, wanted: Callable[[Run], bool] | None = None, name: str | None = None) -> Any:
    """A function of the same kind that is a tool in every run, or in those that `wanted` accepts."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, wanted, name))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a tool must be a function or a method, not {function!r}")
    signature = arguments.signature_of(function)
    title = name or getattr(function, "__name__", type(function).__name__)

    def identify(lane: Lane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
        given = arguments.chosen(signature, None, args, kwargs) if wanted is None or wanted(lane.run) else None
        return None if given is None else (title, given)

    return calling.wrap(function, identify)


def install(module: ModuleType) -> None:
    if module.__name__ == "claude_agent_sdk":
        patch.patch_method(module, "create_sdk_mcp_server", always=True)(_serve_in_process)
    else:
        _patch_session(module.ClientSession)


def _patch_session(session: Any) -> None:
    """Intercept each `tools/call`, whatever the transport, and whichever framework is in front."""

    def identify(lane: Lane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
        given = dict(zip(("self", "name", "arguments"), args, strict=False)) | kwargs
        return (given["name"], given.get("arguments") or {}) if "name" in given else None

    identify.request = {"extra": {"through": "MCP"}}  # type: ignore[attr-defined]
    session.call_tool = calling.wrap(session.call_tool, identify)
    real = session.list_tools

    @patch.wrap(session, "list_tools")
    async def _(*args: Any, **kwargs: Any) -> Any:
        listed = await real(*args, **kwargs)
        served.update(tool.name for tool in listed.tools)
        return listed


def _serve_in_process(_: object, real: Any, name: str, version: str = "1.0.0", tools: Any = None, **more: Any) -> Any:
    """Intercept the tools that the Claude Agent SDK serves to its child from the program's own process."""
    for tool in tools or ():
        with suppress(AttributeError):  # the real function will say what is wrong with it
            if not getattr(tool.handler, calling.MARK, False):
                tool.handler = calling.wrap(tool.handler, partial(_identify, tool.name))
    return real(name, version, tools, **more)


def _identify(name: str, lane: Lane, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    return (name, args[0]) if lane.run.rules >= 2 and args and isinstance(args[0], dict) else None
