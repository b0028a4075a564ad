"""grpcio's blocking API, cut at its multi-callables, below any interceptor."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from queue import Full, Queue
from types import ModuleType
from typing import Any

import grpc  # type: ignore[import-untyped,unused-ignore]

from dejarun._boundaries.grpc import calls, connectivity
from dejarun._boundaries.grpc.calls import Rpc
from dejarun.ext import Data, Divergence, Lane, NotOnTape, passthrough, patch_method
from dejarun.ext._internal import call_through

_OPTIONS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")
_SLICE = 0.05  # seconds between looks at whether a call still takes requests


def install(module: ModuleType) -> None:
    if module.__name__ == "grpc._plugin_wrapping":
        return calls.patch_credentials(module._Plugin)
    for name, streams in (("_UnaryUnaryMultiCallable", False), ("_StreamUnaryMultiCallable", True)):
        cls = getattr(module, name)
        _patch(cls, "__call__", cls.future, streams, lambda call: call.finished())
        _patch(cls, "with_call", cls.future, streams, lambda call: (call.finished(), call))
        _patch(cls, "future", cls.future, streams, lambda call: call.in_the_background())
    for name in ("_UnaryStreamMultiCallable", "_SingleThreadedUnaryStreamMultiCallable", "_StreamStreamMultiCallable"):
        cls = getattr(module, name)
        _patch(cls, "__call__", cls.__call__, name.startswith("_Stream"), lambda call: call)
    connectivity.patch(module.Channel)

    @patch_method(module.Channel, "__init__", always=True)
    def _(lane: Lane | None, initialize: Any, self: Any, target: str, *args: Any, **kwargs: Any) -> None:
        initialize(self, target, *args, **kwargs)
        calls.note_target(self, target)


def _patch(cls: Any, name: str, start: Any, streams: bool, finish: Callable[[_Call], Any]) -> None:
    @calls.patch_taped(cls, name)
    def _(lane: Lane, real: Any, self: Any, *args: Any, **options: Any) -> Any:
        given = dict(zip(("request_iterator" if streams else "request", *_OPTIONS), args, strict=False)) | options
        request = given.pop("request_iterator" if streams else "request")
        if not streams and (raw := grpc._common.serialize(request, self._request_serializer)) is None:
            return call_through(lambda: real(self, *args, **options))  # it raises, and sends nothing
        target = getattr(self, "_target", None) or calls.target_of(self._channel)
        place = grpc._common.decode(target), grpc._common.decode(self._method)
        rpc = Rpc(lane, *place, given.get("metadata"), None if streams else (request, raw), self._response_deserializer)
        of_bytes = copy.copy(self)
        of_bytes._request_serializer = of_bytes._response_deserializer = None
        call = _Call(rpc, self._response_deserializer, given.get("timeout"), is_unary=start.__name__ == "future")
        given["metadata"] = rpc.metadata
        outbox: Queue[bytes | None] | None = call_through(lambda: Queue(1)) if streams else None
        requests = rpc.request if outbox is None else iter(outbox.get, None)
        rpc.start(lambda: setattr(call, "real", start(of_bytes, requests, **given)))
        if outbox is not None:
            call.send_all(request, self._request_serializer, outbox)
        return finish(call)


class _Call(grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[misc,unused-ignore]
    """What the program holds of a call. Its answers are taken from the tape as they are asked for."""

    def __init__(self, rpc: Rpc, deserializer: Any, timeout: float | None, is_unary: bool) -> None:
        super().__init__()
        self.real: Any = None
        self._rpc, self._deserializer, self._is_unary = rpc, deserializer, is_unary
        self._deadline = None if timeout is None else time.time() + timeout
        self._head: dict[str, Data] | None = None
        self._outcome: dict[str, Data] | None = calls.IGNORED if rpc.is_ignored else None
        self._ending = threading.Lock()
        self._messages: deque[Any] = deque()
        self._callbacks: list[Callable[[], object]] = []
        self._reading = threading.RLock()
        self._future: futures.Future[None] | None = None
        self._was_cancelled = False

    @property
    def _status(self) -> dict[str, Data] | None:
        """Another thread may end the call. The lock gives each look at that a place in the order."""
        with self._ending:
            return self._outcome

    # Sending

    def send_all(self, requests: Any, serializer: Any, outbox: Queue[bytes | None]) -> None:
        """The iterator is the program's code, so a thread of the run consumes it. The real call reads `outbox`."""

        def put(raw: bytes | None) -> bool:
            """False once the call has ended."""
            while not self.real.done():
                with suppress(Full):
                    outbox.put(raw, timeout=_SLICE)
                    return True
            with suppress(Full):
                outbox.put_nowait(None)
            return False

        def hand_over(raw: bytes | None) -> bool:
            try:
                return self._rpc.crossing.answer("sent", lambda: put(raw), optional=True)
            except NotOnTape:
                return self._status is None

        def consume() -> None:
            try:
                for message in requests:
                    self._rpc.note_sent(message, raw := serializer(message) if serializer else message)
                    if not hand_over(raw):
                        return
            except Divergence:  # it sticks, and the reader is about to meet it
                return
            except Exception:
                grpc._channel._LOGGER.exception("Exception iterating requests!")
                self._abort(calls.OK | {"code": "UNKNOWN", "details": "Exception iterating requests!"})
            hand_over(None)

        if not self._rpc.is_ignored:
            threading.Thread(target=consume, daemon=True).start()

    # Receiving

    def _take_head(self) -> None:
        if self._head is None and self._status is None:
            self._head = self._rpc.crossing.answer("head", lambda: calls.head(self.real.initial_metadata()))

    def _live_message(self) -> bytes | None:
        try:
            return self.real.result() if self._is_unary else next(self.real, None)
        except (grpc.RpcError, grpc.FutureCancelledError):
            return None

    def _live_status(self) -> dict[str, Data]:
        """The call's own methods would wait for ever for what a local cancellation leaves unset."""
        code, state = self.real.code(), self.real._state
        details = grpc._common.decode(state.details or "")
        debug = grpc._common.decode(state.debug_error_string or "")
        return calls.status(code.name, details, state.trailing_metadata, debug)

    def _advance(self) -> None:
        """Take one more message, or the end."""
        with self._reading:
            self._take_head()
            if self._status is not None:
                return
            raw = self._rpc.crossing.answer("body", self._live_message, self._rpc.codec)
            if raw is not None:
                if (message := grpc._common.deserialize(raw, self._deserializer)) is None:
                    self._abort(calls.OK | {"code": "INTERNAL", "details": "Exception deserializing response!"})
                    return
                self._messages.append(message)
                if not self._is_unary:
                    return
            try:
                status = self._rpc.crossing.answer("status", self._live_status, last=True, optional=True)
            except grpc.RpcError as error:
                status = error.status
            except NotOnTape:  # an answer that `--set` gave
                status = calls.OK
                self._rpc.crossing.close()
        self._end(status)

    def _end(self, status: dict[str, Data]) -> None:
        with self._ending:
            self._outcome = self._outcome or status
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def _abort(self, status: dict[str, Data]) -> None:
        self._end(status)
        self._rpc.crossing.only_live(lambda: self.real.cancel())
        self._rpc.crossing.close()

    def _ended(self, timeout: float | None = None) -> dict[str, Data]:
        if self._future is not None and self._status is None:
            try:
                self._future.result(timeout)
            except futures.TimeoutError:
                raise grpc.FutureTimeoutError from None
        while (status := self._status) is None:
            self._advance()
        return status

    def _error(self, blocking: bool = False) -> Any:
        """grpcio's own error for the status."""
        channel = grpc._channel
        with passthrough():
            state = channel._RPCState(
                (), self.initial_metadata(), self.trailing_metadata(), self.code(), self.details()
            )
            state.debug_error_string, state.callbacks = self.debug_error_string(), None
            if blocking:
                return channel._InactiveRpcError(state)
            return channel._MultiThreadedRendezvous(state, None, None, None)

    def finished(self) -> Any:
        try:
            if self._ended()["code"] != "OK":
                raise self._error(blocking=True)
        except (KeyboardInterrupt, SystemExit):
            self.cancel()
            raise
        return self.result()

    def in_the_background(self) -> _Call:
        done: futures.Future[None] = futures.Future()

        def wait() -> None:
            try:
                while self._status is None:
                    self._advance()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._future = done
        threading.Thread(target=wait, daemon=True).start()
        return self

    def __iter__(self) -> _Call:
        return self

    def __next__(self) -> Any:
        while not self._messages and self._status is None:
            self._advance()
        if self._messages and not self._was_cancelled:
            return self._messages.popleft()
        raise StopIteration if self._ended()["code"] == "OK" else self._error()

    next = __next__

    # grpc.Call and grpc.Future

    def initial_metadata(self) -> Any:
        if self._head is None and self._status is None:
            with self._reading:
                self._take_head()
        return calls.metadata_of(self._head["headers"] if self._head else [])

    def trailing_metadata(self) -> Any:
        return calls.metadata_of(self._ended()["trailers"])

    def code(self) -> Any:
        return grpc.StatusCode[self._ended()["code"]]

    def details(self) -> Any:
        return self._ended()["details"]

    def debug_error_string(self) -> Any:
        return self._ended()["debug"]

    def done(self) -> bool:
        return self._status is not None

    def is_active(self) -> bool:
        return not self.done()

    running = is_active

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.time(), 0)

    def cancel(self) -> bool:
        if self.done():
            return False
        self._was_cancelled = True
        self._abort(calls.CANCELLED)
        return True

    def cancelled(self) -> bool:
        return self._was_cancelled

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self._ending:
            if self._outcome is None:
                self._callbacks.append(callback)
            return self._outcome is None

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self.add_callback(lambda: fn(self)):
            fn(self)

    def exception(self, timeout: float | None = None) -> Any:
        status = self._ended(timeout)
        if self._was_cancelled:
            raise grpc.FutureCancelledError
        return None if status["code"] == "OK" else self._error()

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._messages[0] if self._messages else None

    def traceback(self, timeout: float | None = None) -> Any:
        try:
            self.result(timeout)
        except grpc.RpcError as error:
            return error.__traceback__
