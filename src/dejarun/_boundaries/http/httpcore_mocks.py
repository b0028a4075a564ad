"""Mocks of httpcore's pools, such as respx's, which sit below the transports where httpx is cut.

A mock is the program's own code, and must run in a replay too. So while one is in place, the cut moves below it, and
only the requests that it lets through are steps.
"""

from copy import copy
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from dejarun._boundaries.http.httpx_transports import above_a_mock, is_mocked
from dejarun.ext import Lane, patch_method


def install(httpcore: ModuleType) -> None:
    if is_mocked(httpcore, "handle_request") or is_mocked(httpcore, "handle_async_request"):
        return  # a mock that is older than the first run would be hidden under the patch

    def send(lane: Lane, real: Any, pool: Any, request: Any, body: bytes) -> Any:
        """Make a step of httpcore's request, with a copy of the transport whose pool has no mock."""
        httpx, transport, cross = above_a_mock.get()
        transport, unmocked = copy(transport), partial(real, pool)
        transport._pool = SimpleNamespace(handle_request=unmocked, handle_async_request=unmocked)  # httpx 0.23 to 0.29
        parts = {"headers": request.headers, "stream": httpx.ByteStream(body), "extensions": request.extensions}
        return cross(lane, transport, httpx.Request(request.method.decode(), bytes(request.url).decode(), **parts))

    def converted(response: Any) -> Any:
        parts = {"headers": response.headers.raw, "content": response.stream, "extensions": response.extensions}
        return httpcore.Response(response.status_code, **parts)

    @patch_method(httpcore.ConnectionPool, "handle_request")
    def _(lane: Lane, real: Any, self: Any, request: Any) -> Any:
        if above_a_mock.get() is None:
            return real(self, request)
        return converted(send(lane, real, self, request, b"".join(request.stream)))

    @patch_method(httpcore.AsyncConnectionPool, "handle_async_request")
    async def _(lane: Lane, real: Any, self: Any, request: Any) -> Any:
        if above_a_mock.get() is None:
            return await real(self, request)
        return converted(await send(lane, real, self, request, b"".join([piece async for piece in request.stream])))
