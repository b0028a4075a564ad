"""lm15, the HTTP client inside DSPy, which speaks to sockets itself. It hands over bodies already decoded."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from dejarun._boundaries.http import common
from dejarun._engine.context import here
from dejarun._engine.run import Lane
from dejarun._engine.seam import Codec, Crossing, NotOnTape
from dejarun._patching.patch import wrap


def install(module: ModuleType) -> None:
    (_patch_async if hasattr(module, "StdlibAsyncTransport") else _patch_sync)(module)


def _begin(lane: Lane, module: ModuleType, request: Any) -> Crossing:
    headers = [list(header) for header in request.headers]
    try:
        return common.begin(lane, "lm15", request.method, request.url, headers, request.body or b"")
    except NotOnTape:
        raise module.ConnectError(str(common.unreachable())) from None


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


def _patch_sync(module: ModuleType) -> None:
    real = module.StdlibTransport.stream

    @wrap(module.StdlibTransport, "stream")
    def _(self: Any, request: Any) -> Any:
        if (lane := here()) is None or self._closed:
            return real(self, request)
        crossing = _begin(lane, module, request)
        response = crossing.answer(
            "head", lambda: real(self, _outgoing(crossing, request)), _head(module.TransportResponse), last=_is_none
        )
        live_chunks, live_release = response._chunks, response._release

        def chunks() -> Iterator[bytes]:
            while (piece := crossing.answer("body", lambda: next(live_chunks, None), last=_is_none)) is not None:
                yield piece

        def release(consumed: bool) -> None:
            crossing.close()
            crossing.only_live(lambda: (live_release(consumed), live_chunks.close()))

        response._chunks, response._release = chunks(), release
        return response


def _patch_async(module: ModuleType) -> None:
    real, head = module.StdlibAsyncTransport._do_stream, _head(module.AsyncTransportResponse)

    @wrap(module.StdlibAsyncTransport, "_do_stream")
    async def _(self: Any, request: Any) -> Any:
        if (lane := here()) is None or self._closed:
            return await real(self, request)
        crossing = _begin(lane, module, request)
        response = await crossing.answer_async(
            "head", lambda: real(self, _outgoing(crossing, request)), head, last=_is_none
        )
        live_chunks, live_release = response._chunks, response._release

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

        response._chunks, response._release = chunks(), release
        return response
