"""httpx and httpx2, at their network transports. Redirects, auth flows and decoding happen above, and run again.

Checked against httpx 0.23 and 0.29, and httpx2 2.18.
"""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from dejarun.ext import PLAIN, Call, Codec, Crossing, Lane, NotOnTape, http, patch_method

_POOLS = {"handle_request": "ConnectionPool", "handle_async_request": "AsyncConnectionPool"}
# For `httpcore_mocks.py`, while a transport calls a mocked pool: the library, the transport and its `cross`.
above_a_mock: ContextVar[Any] = ContextVar("dejarun.httpx_above_a_mock", default=None)


def is_mocked(httpcore: Any, method: str) -> bool:
    """Whether a method of httpcore's pools has been replaced, by something other than dejarun."""
    function = getattr(getattr(httpcore, _POOLS[method], None), method, None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is not None and not home.startswith((f"{httpcore.__name__}.", "dejarun._patching."))


def _text_headers(headers: Any) -> list[list[str]]:
    return [[name.decode("latin-1"), value.decode("latin-1")] for name, value in headers.raw]


def _raw_headers(headers: list[list[str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def _is_end(answer: object) -> bool:
    """A head or a piece does not end the step, but an error in its place does."""
    return answer is None


class _Body:
    """A response's body, a piece at a time. `_stream` is there only where the response was live."""

    def __init__(self, crossing: Crossing, request: Any) -> None:
        self._crossing = crossing
        self._codec = Codec(PLAIN.dump, PLAIN.load, {"request": request})
        self._stream: Any = None
        self._pieces: Any = None
        self._ended = self._closed = False

    def __del__(self) -> None:
        self._crossing.close()


class _SyncBody(_Body):
    def _read(self) -> bytes | None:
        self._pieces = self._pieces or iter(self._stream)
        return next(self._pieces, None)

    def __iter__(self) -> Iterator[bytes]:
        while not self._ended:
            if (piece := self._crossing.answer("body", self._read, self._codec, last=_is_end)) is None:
                self._ended = True
            else:
                yield piece

    def close(self) -> None:
        self._crossing.only_live(lambda: self._stream.close())
        self._crossing.close()


class _AsyncBody(_Body):
    async def _read(self) -> bytes | None:
        self._pieces = self._pieces or aiter(self._stream)
        return await anext(self._pieces, None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._ended:
            if (piece := await self._crossing.answer_async("body", self._read, self._codec, last=_is_end)) is None:
                self._ended = True
            else:
                yield piece

    async def _close(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            # Left to the loop, finalizing it would be work of the program's that a replay does not have.
            pieces, self._pieces = self._pieces, None
            if hasattr(pieces, "aclose") and not getattr(pieces, "ag_running", False):
                await pieces.aclose()

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            self._crossing.close()
            with suppress(NotOnTape):
                await self._crossing.answer_async("close", self._close, self._codec, optional=True)


def install(httpx: ModuleType) -> None:
    sync_body = type("ResponseStream", (_SyncBody, httpx.SyncByteStream), {})
    async_body = type("AsyncResponseStream", (_AsyncBody, httpx.AsyncByteStream), {})
    handle, handle_async = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request
    httpcore = httpx.__name__.replace("httpx", "httpcore")

    def begin(lane: Lane, request: Any, content: bytes) -> Crossing:
        headers = _text_headers(request.headers)
        try:
            return http.begin(lane, httpx.__name__, request.method, str(request.url), headers, content)
        except NotOnTape:
            raise httpx.ConnectError(str(http.unreachable())) from None

    def outgoing(crossing: Crossing, request: Any) -> Any:
        if (other := crossing.outgoing) is None:
            return request
        parts = {"headers": _raw_headers(other["headers"]), "stream": httpx.ByteStream(other["body"])}
        return httpx.Request(request.method, other["url"], extensions=request.extensions, **parts)

    def head(body: _Body) -> Codec[Any]:
        return Codec(_dump_head, lambda taped: _load_head(httpx, taped, body), body._codec.refs)

    def with_body(lane: Lane, response: Any, body: _Body) -> Any:
        if response.status_code == 101:
            lane.run.uncaptured("a connection upgraded from HTTP")
        if response.stream is not body:
            body._stream, response.stream = response.stream, body
        return response

    @patch_method(httpx.HTTPTransport, "handle_request")
    def _(lane: Lane, real: Any, self: Any, request: Any) -> Any:
        if lane.run.rules < 2 or not is_mocked(sys.modules.get(httpcore), "handle_request"):
            return cross(lane, self, request)
        token = above_a_mock.set((httpx, self, cross))
        try:
            return real(self, request)
        finally:
            above_a_mock.reset(token)

    def cross(lane: Lane, self: Any, request: Any) -> Any:
        crossing = begin(lane, request, request.read())
        body = sync_body(crossing, request)
        response = crossing.answer("head", lambda: handle(self, outgoing(crossing, request)), head(body), last=_is_end)
        return with_body(lane, response, body)

    @patch_method(httpx.AsyncHTTPTransport, "handle_async_request")
    async def _(lane: Lane, real: Any, self: Any, request: Any) -> Any:
        if lane.run.rules < 2 or not is_mocked(sys.modules.get(httpcore), "handle_async_request"):
            return await cross_async(lane, self, request)
        token = above_a_mock.set((httpx, self, cross_async))
        try:
            return await real(self, request)
        finally:
            above_a_mock.reset(token)

    async def cross_async(lane: Lane, self: Any, request: Any) -> Any:
        crossing = begin(lane, request, await request.aread())
        body = async_body(crossing, request)
        response = await crossing.answer_async(
            "head", lambda: handle_async(self, outgoing(crossing, request)), head(body), last=_is_end
        )
        return with_body(lane, response, body)

    @patch_method(httpx.AsyncHTTPTransport, "aclose")
    @patch_method(httpx.AsyncHTTPTransport, "__aexit__")
    async def _(lane: Lane, real: Any, self: Any, *args: Any) -> None:
        """Closing a pool lets other tasks run, for as long as it has connections. A replay's has none."""
        with suppress(NotOnTape):
            call = Call("connect", "close", {"close": "pool"}, numbered=False, optional=True)
            await lane.cross_async(call, lambda: real(self, *args), PLAIN)


def _dump_head(response: Any) -> dict[str, Any]:
    extensions = response.extensions
    texts = {key: extensions.get(name) for key, name in (("reason", "reason_phrase"), ("version", "http_version"))}
    return {
        "status": response.status_code,
        **{key: None if text is None else text.decode("latin-1") for key, text in texts.items()},
        "headers": _text_headers(response.headers),
    }


def _load_head(httpx: ModuleType, head: dict[str, Any], body: _Body) -> Any:
    texts = {"reason_phrase": head["reason"], "http_version": head["version"]}
    return httpx.Response(
        head["status"],
        headers=_raw_headers(head["headers"]),
        stream=body,
        extensions={name: text.encode("latin-1") for name, text in texts.items() if text is not None},
    )
