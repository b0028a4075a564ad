"""Mocks of httpcore's pools, such as respx's, which sit below the transports where httpx is cut.

A mock is the program's own code, and must run in a replay too. So while one is in place, the cut moves below it, and
only the requests that it lets through are steps.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from dejarun._engine.context import here
from dejarun._engine.run import Lane
from dejarun._patching.patch import wrap

_POOLS = {"handle_request": "ConnectionPool", "handle_async_request": "AsyncConnectionPool"}


class Cut(NamedTuple):
    """The transport that is calling its pool, and the function that makes a step of a transport's request."""

    httpx: ModuleType
    transport: Any
    cross: Callable[[Lane, Any, Any], Any]

    def send(self, lane: Lane, request: Any, body: bytes, **pool: Callable[..., Any]) -> Any:
        """Make a step of httpcore's `request`, with a pool that has only these methods."""
        transport = copy(self.transport)
        transport._pool = SimpleNamespace(**pool)
        parts = {"headers": request.headers, "stream": self.httpx.ByteStream(body), "extensions": request.extensions}
        return self.cross(
            lane, transport, self.httpx.Request(request.method.decode(), bytes(request.url).decode(), **parts)
        )


_cut: ContextVar[Cut | None] = ContextVar("dejarun.httpx_cut", default=None)


def _is_replaced(httpcore: ModuleType, method: str) -> bool:
    function = getattr(getattr(httpcore, _POOLS[method], None), method, None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is not None and not home.startswith((f"{httpcore.__name__}.", __name__))


def is_mocked(lane: Lane, httpx: ModuleType, method: str) -> bool:
    httpcore = sys.modules.get(httpx.__name__.replace("httpx", "httpcore"))
    return httpcore is not None and lane.run.rules >= 2 and _is_replaced(httpcore, method)


@contextmanager
def below_the_mock(cut: Cut) -> Iterator[None]:
    token = _cut.set(cut)
    try:
        yield
    finally:
        _cut.reset(token)


def install(httpcore: ModuleType) -> None:
    if any(_is_replaced(httpcore, method) for method in _POOLS):
        return  # a mock that is older than the first run would be hidden under the patch
    blocking, awaited = httpcore.ConnectionPool.handle_request, httpcore.AsyncConnectionPool.handle_async_request

    def converted(response: Any) -> Any:
        parts = {"headers": response.headers.raw, "content": response.stream, "extensions": response.extensions}
        return httpcore.Response(response.status_code, **parts)

    @wrap(httpcore.ConnectionPool, "handle_request")
    def _(self: Any, request: Any) -> Any:
        if (cut := _cut.get()) is None or (lane := here()) is None:
            return blocking(self, request)
        return converted(cut.send(lane, request, b"".join(request.stream), handle_request=partial(blocking, self)))

    @wrap(httpcore.AsyncConnectionPool, "handle_async_request")
    async def _(self: Any, request: Any) -> Any:
        if (cut := _cut.get()) is None or (lane := here()) is None:
            return await awaited(self, request)
        body = b"".join([piece async for piece in request.stream])
        return converted(await cut.send(lane, request, body, handle_async_request=partial(awaited, self)))
