"""Mocks of httpcore's pools, such as respx's, which sit below the transports where httpx is cut.

A mock is the program's own code, and must run in a replay too. So while one is in place, the cut moves below it, and
only the requests that it lets through are steps.
"""

from __future__ import annotations

from copy import copy
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from dejarun._boundaries.http.httpx_transports import above_a_mock, is_mocked
from dejarun.ext import Lane, Twin, patch_twin


def install(httpcore: ModuleType) -> None:
    if is_mocked(httpcore, "handle_request") or is_mocked(httpcore, "handle_async_request"):
        return  # a mock that is older than the first run would be hidden under the patch

    @patch_twin(httpcore.ConnectionPool, "handle_request")
    @patch_twin(httpcore.AsyncConnectionPool, "handle_async_request")
    async def _(lane: Lane, real: Twin, self: Any, request: Any) -> Any:
        """Make a step of httpcore's request, with a copy of the transport whose pool has no mock."""
        if (above := above_a_mock.get()) is None:
            return await real(self, request)
        httpx, transport, cross = above
        transport, send = copy(transport), partial(real.function, self)
        transport._pool = SimpleNamespace(handle_request=send, handle_async_request=send)  # httpx 0.23 to 0.29
        body = b"".join([piece async for piece in request.stream] if real.is_async else request.stream)
        parts = {"headers": request.headers, "stream": httpx.ByteStream(body), "extensions": request.extensions}
        response = cross(lane, transport, httpx.Request(request.method.decode(), bytes(request.url).decode(), **parts))
        response = await response if real.is_async else response
        parts = {"headers": response.headers.raw, "content": response.stream, "extensions": response.extensions}
        return httpcore.Response(response.status_code, **parts)
