"""httpx and httpx2, at their network transports. Redirects, auth flows and decoding happen above, and run again."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._boundaries.http import common, httpcore_mocks, httpx_pools
from dejarun._engine.context import here
from dejarun._engine.run import Lane
from dejarun._engine.seam import PLAIN, Call, Codec, Crossing, NotOnTape
from dejarun._patching.patch import wrap


def _is_end(piece: bytes | None) -> bool:
    return piece is None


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

    def begin(lane: Lane, request: Any, content: bytes) -> Crossing:
        headers = common.text_headers(request.headers.raw)
        try:
            return common.begin(lane, httpx.__name__, request.method, str(request.url), headers, content)
        except NotOnTape:
            raise httpx.ConnectError(str(common.unreachable())) from None

    def outgoing(crossing: Crossing, request: Any) -> Any:
        if (other := crossing.outgoing) is None:
            return request
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in other["headers"]]
        stream = httpx.ByteStream(other["body"])
        return httpx.Request(
            request.method, other["url"], headers=headers, stream=stream, extensions=request.extensions
        )

    def head(body: _Body) -> Codec[Any]:
        return Codec(_dump_head, lambda taped: _load_head(httpx, taped, body), body._codec.refs)

    def with_body(lane: Lane, response: Any, body: _Body) -> Any:
        if response.status_code == 101:
            lane.run.uncaptured("a connection upgraded from HTTP", "Put the function that uses it in `boundaries`.")
        if response.stream is not body:
            body._stream, response.stream = response.stream, body
        return response

    @wrap(httpx.HTTPTransport, "handle_request")
    def _(self: Any, request: Any) -> Any:
        if (lane := here()) is None:
            return handle(self, request)
        if not httpcore_mocks.is_mocked(lane, httpx, "handle_request"):
            return cross(lane, self, request)
        with httpcore_mocks.below_the_mock(httpcore_mocks.Cut(httpx, self, cross)):
            return handle(self, request)

    def cross(lane: Lane, self: Any, request: Any) -> Any:
        crossing = begin(lane, request, request.read())
        body = sync_body(crossing, request)
        response = crossing.answer("head", lambda: handle(self, outgoing(crossing, request)), head(body), last=_never)
        return with_body(lane, response, body)

    @wrap(httpx.AsyncHTTPTransport, "handle_async_request")
    async def _(self: Any, request: Any) -> Any:
        if (lane := here()) is None:
            return await handle_async(self, request)
        if not httpcore_mocks.is_mocked(lane, httpx, "handle_async_request"):
            return await cross_async(lane, self, request)
        with httpcore_mocks.below_the_mock(httpcore_mocks.Cut(httpx, self, cross_async)):
            return await handle_async(self, request)

    async def cross_async(lane: Lane, self: Any, request: Any) -> Any:
        crossing = begin(lane, request, await request.aread())
        body = async_body(crossing, request)
        response = await crossing.answer_async(
            "head", lambda: handle_async(self, outgoing(crossing, request)), head(body), last=_never
        )
        return with_body(lane, response, body)

    for name in ("aclose", "__aexit__"):
        _patch_closing(httpx.AsyncHTTPTransport, name)
    httpx_pools.patch(httpx.HTTPTransport)


def _patch_closing(transport: type, name: str) -> None:
    """Closing a pool lets other tasks run, for as long as it has connections. A replay's has none."""
    real = getattr(transport, name)

    @wrap(transport, name)
    async def _(self: Any, *args: Any) -> None:
        if (lane := here()) is None:
            return await real(self, *args)  # type: ignore[no-any-return]
        with suppress(NotOnTape):
            call = Call("connect", "close", {"close": "pool"}, numbered=False, optional=True)
            await lane.cross_async(call, lambda: real(self, *args), PLAIN)


def _never(_: Any) -> bool:
    """A head does not end the step, but an error in its place does."""
    return False


def _dump_head(response: Any) -> dict[str, Any]:
    extensions = response.extensions
    texts = {key: extensions.get(name) for key, name in (("reason", "reason_phrase"), ("version", "http_version"))}
    return {
        "status": response.status_code,
        **{key: None if text is None else text.decode("latin-1") for key, text in texts.items()},
        "headers": common.text_headers(response.headers.raw),
    }


def _load_head(httpx: ModuleType, head: dict[str, Any], body: _Body) -> Any:
    texts = {"reason_phrase": head["reason"], "http_version": head["version"]}
    return httpx.Response(
        head["status"],
        headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in head["headers"]],
        stream=body,
        extensions={name: text.encode("latin-1") for name, text in texts.items() if text is not None},
    )
