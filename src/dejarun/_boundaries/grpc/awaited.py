"""`grpc.aio`, cut below its call objects: each is given a stand-in for its native call."""

from __future__ import annotations

import asyncio
import inspect
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import grpc  # type: ignore[import-untyped,unused-ignore]

from dejarun._boundaries.grpc import calls as grpc_calls
from dejarun._boundaries.grpc.calls import Rpc, begin_housekeeping, patch_taped
from dejarun.ext import TYPED, Data, Lane, NotOnTape, here, passthrough, patch_method
from dejarun.ext._internal import PASSTHROUGH
from dejarun.ext._sockets import taping


def install(module: ModuleType) -> None:
    calls = sys.modules["grpc.aio._call"]
    for name in ("UnaryUnaryCall", "UnaryStreamCall", "StreamUnaryCall", "StreamStreamCall"):
        _patch_call(getattr(calls, name))
    _patch_channel(module.Channel)


def _patch_channel(cls: Any) -> None:
    @patch_method(cls, "__init__", always=True)
    def _(lane: Lane | None, initialize: Any, self: Any, target: str, *args: Any, **kwargs: Any) -> None:
        with passthrough(PASSTHROUGH.get() or taping() is not None):  # its polling thread is no part of the run
            initialize(self, target, *args, **kwargs)
        grpc_calls.note_target(self, target)

    @patch_taped(cls, "get_state")
    def _(lane: Lane, get_state: Any, self: Any, try_to_connect: bool = False) -> Any:
        with suppress(NotOnTape):
            crossing = begin_housekeeping(lane, "state")
            state = crossing.answer("result", lambda: get_state(self, try_to_connect).name, last=True)
            return grpc.ChannelConnectivity[state]
        return grpc.ChannelConnectivity.READY

    @patch_method(cls, "channel_ready")
    @patch_method(cls, "wait_for_state_change")
    async def _(lane: Lane, real: Any, *args: Any, **kwargs: Any) -> Any:
        if taping() is None:
            return await real(*args, **kwargs)
        with suppress(NotOnTape):
            crossing = begin_housekeeping(lane, real.__name__)
            await crossing.answer_async("result", lambda: real(*args, **kwargs), TYPED, last=True)


def _patch_call(cls: Any) -> None:
    signature = inspect.signature(cls.__init__)

    @patch_taped(cls, "__init__")
    def _(lane: Lane, real: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        native = NativeCall(lane, *(given[name] for name in ("channel", "method", "response_deserializer", "deadline")))
        serializer = given["request_serializer"]

        def serialize(message: Any) -> Any:
            native.message = message
            return serializer(message) if serializer else message

        given.update(channel=SimpleNamespace(call=native.prepare), request_serializer=serialize)
        real(*bound.args, **bound.kwargs)


class NativeCall:
    """Has the methods of `cygrpc._AioCall`. Answers are taken from the tape as they are asked for."""

    def __init__(self, lane: Lane, channel: Any, method: bytes, deserializer: Any, deadline: float | None) -> None:
        self.message: Any = None  # the latest that was serialized
        self._lane, self._channel, self._method = lane, channel, method.decode()
        self._deserializer, self._deadline = deserializer, deadline
        self._timeout = None if deadline is None else deadline - time.time()
        self._arguments: tuple[Any, ...] = ()
        self._rpc: Rpc | None = None
        self._real: Any = None
        self._reply: asyncio.Future[bytes] | None = None  # of the real call, if that has a single one
        self._is_unary = self._is_cancelled = False
        self._initial_metadata: Any = None
        self._status: Any = None
        self._messages: deque[bytes] = deque()
        self._callbacks: list[Callable[[], object]] = []
        self._reading, self._begun = asyncio.Lock(), asyncio.Event()

    def prepare(self, *arguments: Any) -> NativeCall:
        self._arguments = arguments
        return self

    def __repr__(self) -> str:
        return f"<_AioCall of {self._method}>"

    def _begin(self, metadata: Any, request: bytes | None) -> Rpc:
        target, sent = grpc_calls.target_of(self._channel), None if request is None else (self.message, request)
        lane = here() or self._lane
        try:
            rpc = self._rpc = Rpc(lane, target, self._method, metadata, sent, self._deserializer)
        finally:
            self._begun.set()
        if rpc.is_ignored:
            self._end(grpc_calls.IGNORED)
        try:
            rpc.start(self._make_real)
        except Exception:
            self._end(grpc_calls.CANCELLED)
            raise
        return rpc

    def _make_real(self) -> None:
        """The deadline is set anew, since a fork's clock is that of its tape."""
        method, _, *more = self._arguments
        self._real = self._channel.call(method, None if self._timeout is None else time.time() + self._timeout, *more)

    async def _do(self, op: str, live: Callable[[], Any]) -> None:
        if self._rpc is not None:
            with suppress(NotOnTape):
                await self._rpc.crossing.answer_async(op, live, optional=True)

    # Starting

    async def unary_unary(self, request: bytes, metadata: Any, *more: Any) -> bytes | None:
        rpc, self._is_unary = self._begin(metadata, request), True
        rpc.crossing.only_live(lambda: self._await_reply(self._real.unary_unary(rpc.request, rpc.metadata, *more)))
        await self.status()
        return self._messages[0] if self._messages else None

    def _await_reply(self, reply: Any) -> None:
        self._reply = asyncio.ensure_future(reply)

    async def initiate_unary_stream(self, request: bytes, metadata: Any, *more: Any) -> None:
        rpc = self._begin(metadata, request)
        await self._do("sent", lambda: self._real.initiate_unary_stream(rpc.request, rpc.metadata, *more))

    async def _initiate(self, start: Callable[[Any], Any], observer: Callable[[], object]) -> None:
        """Messages may be written once the metadata has gone, which is long before a reply."""

        async def live() -> None:
            sent = asyncio.get_running_loop().create_future()
            self._await_reply(start(lambda *_: None if sent.done() else sent.set_result(None)))
            assert self._reply is not None
            await asyncio.wait([sent, self._reply], return_when=asyncio.FIRST_COMPLETED)

        await self._do("begun", live)
        observer()

    async def stream_unary(self, metadata: Any, observer: Callable[[], object], *more: Any) -> bytes | None:
        self._begin(metadata, None)
        self._is_unary = True
        await self._initiate(lambda sent: self._real.stream_unary(metadata, sent, *more), observer)
        await self.status()
        return self._messages[0] if self._messages else None

    async def initiate_stream_stream(self, metadata: Any, observer: Callable[[], object], *more: Any) -> None:
        self._begin(metadata, None)
        await self._initiate(lambda sent: self._real.initiate_stream_stream(metadata, sent, *more), observer)

    # Sending

    async def _send(self, sending: Callable[[], Any]) -> None:
        async def live() -> None:
            with suppress(grpc._cython.cygrpc.InternalError):  # the call has ended, and its status says why
                await sending()

        await self._do("sent", live)

    async def send_serialized_message(self, raw: bytes) -> None:
        assert self._rpc is not None
        self._rpc.note_sent(self.message, raw)
        await self._send(lambda: self._real.send_serialized_message(raw))

    async def send_receive_close(self) -> None:
        await self._begun.wait()
        await self._send(lambda: self._real.send_receive_close())

    # Receiving

    async def _live_head(self) -> dict[str, Data]:
        head = asyncio.ensure_future(self._real.initial_metadata())
        try:
            if self._reply is not None:
                await asyncio.wait([head, self._reply], return_when=asyncio.FIRST_COMPLETED)
                if self._reply.done():
                    self._reply.result()  # raises if the call could not be made
            return grpc_calls.head(await head)
        finally:
            head.cancel()

    async def _live_message(self) -> bytes | None:
        if self._is_unary and self._reply is not None:
            raw = await asyncio.shield(self._reply)
            return raw if self._real.is_ok() else None
        raw = await self._real.receive_serialized_message()
        return None if raw is grpc.aio.EOF else raw

    async def _live_status(self) -> dict[str, Data]:
        status = await self._real.status()
        code = grpc._common.CYGRPC_STATUS_CODE_TO_STATUS_CODE[status.code()].name
        return grpc_calls.status(code, status.details(), status.trailing_metadata(), status.debug_error_string())

    async def _advance(self, has_enough: Callable[[], object]) -> None:
        await self._begun.wait()
        while self._status is None and not has_enough():
            async with self._reading:
                if self._rpc is None or self._rpc.is_ignored:
                    self._end(grpc_calls.CANCELLED)
                elif self._status is not None or has_enough():
                    return
                elif self._initial_metadata is None:
                    head = await self._rpc.crossing.answer_async("head", self._live_head)
                    self._initial_metadata = grpc_calls.metadata_of(head["headers"])
                else:
                    await self._take_message(self._rpc)

    async def _take_message(self, rpc: Rpc) -> None:
        if (raw := await rpc.crossing.answer_async("body", self._live_message, rpc.codec)) is not None:
            self._messages.append(raw)
            if not self._is_unary:
                return
        try:
            self._end(await rpc.crossing.answer_async("status", self._live_status, last=True, optional=True))
        except grpc.RpcError as error:
            self._end(error.status)
        except NotOnTape:  # an answer that `--set` gave
            self._end(grpc_calls.OK)
            rpc.crossing.close()

    def _end(self, status: dict[str, Data]) -> None:
        if self._status is not None:
            return
        code, trailers = grpc.StatusCode[status["code"]].value[0], grpc_calls.metadata_of(status["trailers"])
        self._status = grpc._cython.cygrpc.AioRpcStatus(code, status["details"], trailers, status["debug"])
        self._initial_metadata = self._initial_metadata or ()
        self._begun.set()
        while self._callbacks:
            self._callbacks.pop(0)()

    async def receive_serialized_message(self) -> Any:
        await self._advance(lambda: self._messages)
        return self._messages.popleft() if self._messages and not self._is_cancelled else grpc.aio.EOF

    async def initial_metadata(self) -> Any:
        await self._advance(lambda: self._initial_metadata is not None)
        return self._initial_metadata

    async def status(self) -> Any:
        await self._advance(lambda: False)
        return self._status

    # State

    def cancel(self, details: str) -> None:
        if self._status is None:
            self._is_cancelled = True
            if self._rpc is not None:
                self._rpc.crossing.only_live(lambda: self._real.cancel(details))
                self._rpc.crossing.close()
            self._end(grpc_calls.CANCELLED | {"details": details})

    def done(self) -> bool:
        return self._status is not None and (self._is_unary or self._is_cancelled or not self._messages)

    def cancelled(self) -> bool:
        return self._status is not None and self._status.code() == grpc.StatusCode.CANCELLED.value[0]

    def is_ok(self) -> bool:
        return self._status is not None and self._status.code() == grpc.StatusCode.OK.value[0]

    def is_locally_cancelled(self) -> bool:
        return self._is_cancelled

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        callback() if self._status is not None else self._callbacks.append(callback)

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.time(), 0)
