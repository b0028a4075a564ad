"""lm15, the HTTP client inside DSPy, which speaks to sockets itself. It hands over bodies already decoded.

Its private names were checked against DSPy 3.5.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun.ext import Codec, Crossing, Lane, NotOnTape, Twin, http, patch_twin


def install(module: ModuleType) -> None:
    is_async = hasattr(module, "StdlibAsyncTransport")
    head = _head(module.AsyncTransportResponse if is_async else module.TransportResponse)

    async def send(lane: Lane, real: Twin, self: Any, request: Any) -> Any:
        if self._closed:
            return await real(self, request)
        headers = [list(header) for header in request.headers]
        try:
            crossing = http.begin(lane, "lm15", request.method, request.url, headers, request.body or b"")
        except NotOnTape:
            raise module.ConnectError(str(http.unreachable())) from None
        response = await real.answer(
            crossing, "head", lambda: real(self, _outgoing(crossing, request)), head, last=_is_none
        )
        taped_body = _async_body if is_async else _blocking_body
        response._chunks, response._release = taped_body(crossing, response._chunks, response._release)
        return response

    owner, name = (module.StdlibAsyncTransport, "_do_stream") if is_async else (module.StdlibTransport, "stream")
    patch_twin(owner, name)(send)


def _outgoing(crossing: Crossing, request: Any) -> Any:
    if (other := crossing.outgoing) is None:
        return request
    from dataclasses import replace

    return replace(request, url=other["url"], headers=list(map(tuple, other["headers"])), body=other["body"])


def _dump_head(response: Any) -> dict[str, Any]:
    headers = [list(header) for header in response.headers]
    return {"status": response.status, "reason": response.reason, "version": response.http_version, "headers": headers}


def _head(response_type: Any) -> Codec[Any]:
    def load(head: dict[str, Any]) -> Any:
        line = {"status": head["status"], "reason": head["reason"], "http_version": head["version"]}
        return response_type(**line, headers=list(map(tuple, head["headers"])), chunks=None, release=None)

    return Codec(_dump_head, load)


def _is_none(answer: object) -> bool:
    return answer is None


def _blocking_body(crossing: Crossing, live_chunks: Any, live_release: Any) -> tuple[Any, Any]:
    def chunks() -> Iterator[bytes]:
        while (piece := crossing.answer("body", lambda: next(live_chunks, None), last=_is_none)) is not None:
            yield piece

    def release(consumed: bool) -> None:
        crossing.close()
        crossing.only_live(lambda: (live_release(consumed), live_chunks.close()))

    return chunks(), release


def _async_body(crossing: Crossing, live_chunks: Any, live_release: Any) -> tuple[Any, Any]:
    def read() -> Any:
        return anext(live_chunks, None)

    async def chunks() -> AsyncIterator[bytes]:
        while (piece := await crossing.answer_async("body", read, last=_is_none)) is not None:
            yield piece

    async def release(consumed: bool) -> None:
        async def close() -> None:
            await live_release(consumed)
            await live_chunks.aclose()

        crossing.close()
        with suppress(NotOnTape):
            await crossing.answer_async("close", close, optional=True)

    return chunks(), release
