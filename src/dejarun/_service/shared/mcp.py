"""An MCP session that start-up opened carries the calls of all requests on one stream. So each call is a step.

`_tool_output_schemas` was checked against mcp 2.4.
"""

from contextlib import nullcontext, suppress
from types import ModuleType
from typing import Any

from dejarun._service.shared import waits
from dejarun.ext import Call, Lane, patch_method, setting_up


def patch_session(module: ModuleType) -> None:
    session = module.ClientSession
    waits.note_makers(session)
    patch_method(session, "send_request")(_send)
    if validating := next(filter(vars(session).__contains__, ("validate_tool_result", "_validate_tool_result")), None):
        patch_method(session, validating)(_validate)


async def _validate(lane: Lane, real: Any, self: Any, name: str, result: Any) -> Any:
    """Count it as set-up when the first call of a tool asks for its schema."""
    is_first = lane.run.is_request and waits.is_shared(lane, self) and name not in self._tool_output_schemas
    with setting_up(once=f"MCP schema of {name}") if is_first else nullcontext():
        return await real(self, name, result)


async def _send(lane: Lane, real: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not waits.is_shared(lane, self):
        return await real(self, request, *args, **kwargs)
    message = request.model_dump(by_alias=True, mode="json", exclude_none=True)
    with suppress(AttributeError, KeyError):
        message["params"].pop("_meta", None)
    call = Call("call", f"MCP {message.get('method')}", message)
    return await lane.cross_async(call, lambda: real(self, request, *args, **kwargs))
