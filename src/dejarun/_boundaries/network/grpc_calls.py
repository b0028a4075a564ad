"""What the two gRPC boundaries share. A call is taped as the HTTP request that it is, with its messages in JSON.

Its answers are a `head`, a `body` for each message, and a `status`.
"""

from __future__ import annotations

import sys
import weakref
from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import quote

from dejarun._boundaries._patching import wrap
from dejarun._boundaries.http import exchange
from dejarun._boundaries.network import grpc_messages
from dejarun._engine import context
from dejarun._engine.run import Lane
from dejarun._engine.seam import Codec, Crossing, NotOnTape
from dejarun._errors import Divergence
from dejarun._providers.endpoints import names_model
from dejarun._tape import values
from dejarun._tape.records import Data

Metadata = tuple[tuple[str, Any], ...]
OK: dict[str, Data] = {"code": "OK", "details": "", "trailers": [], "debug": ""}
CANCELLED = OK | {"code": "CANCELLED", "details": "Locally cancelled by application!"}
IGNORED = OK | {"code": "UNAVAILABLE", "details": "Connection refused (a host in ignore_hosts, during a replay)"}
_forks: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have made a live call


class RpcError(Exception):
    """How a status other than OK is stored, so that it is the step's error."""

    status: dict[str, Data]


def pairs(metadata: Iterable[Any] | None) -> list[list[str]]:
    def text(value: Any) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    found = ((text(name), value) for name, value in metadata or ())
    return [[n, b64encode(v).decode() if n.endswith("-bin") and isinstance(v, bytes) else text(v)] for n, v in found]


def metadata_of(stored: list[list[str]]) -> Metadata:
    datum = sys.modules["grpc._cython.cygrpc"]._Metadatum
    return tuple(datum(name, grpc_messages.bytes_of(text) if name.endswith("-bin") else text) for name, text in stored)


def patch_credentials(cls: Any) -> None:
    """grpcio asks a channel's credentials for a token in a thread of its own, and only for a real call."""
    real = cls.__call__

    @wrap(cls, "__call__")
    def _(self: Any, url: Any, method: Any, callback: Callable[[Any, Any, bytes | None], object]) -> None:
        def checked(metadata: Any, code: Any, details: bytes | None) -> object:
            try:
                with context.live():
                    for fork in [each for each in _forks if not each.finished]:
                        fork.require_keys({"url": "", "headers": pairs(metadata)})
            except Divergence:  # it sticks, and the caller is about to meet it
                return callback(None, sys.modules["grpc._cython.cygrpc"].StatusCode.unauthenticated, b"no key")
            return callback(metadata, code, details)

        context.call_live(lambda: real(self, url, method, checked))


def head(metadata: Any) -> dict[str, Data]:
    return {"status": 200, "reason": "OK", "version": "HTTP/2", "headers": pairs(metadata)}


def status(code: str, details: str | None, trailers: Any, debug: str | None) -> dict[str, Data]:
    """The answer for how a call ended. Raises it as an `RpcError` unless it is OK."""
    found = {"code": code, "details": details or "", "trailers": pairs(trailers), "debug": debug or ""}
    if code == "OK":
        return found
    error = RpcError(f"{code}: {details}")
    error.status = found
    raise error


def _host(target: str) -> str:
    if target.startswith("unix"):
        return quote(target, safe="")
    return target.rpartition("/")[2].removeprefix("dns:").removeprefix("ipv4:").removesuffix(":443")


class Rpc:
    """One call. `crossing` is None for a host in `ignore_hosts` that the tape lacks."""

    def __init__(
        self, lane: Lane, target: str, method: str, metadata: Any, request: tuple[Any, bytes] | None, deserializer: Any
    ) -> None:
        """`request` is the message and its bytes, or None for a stream of them."""
        with context.live():
            _order_maps()
            self._replies = grpc_messages.class_of(deserializer) if deserializer else None
            cls, self.request = (grpc_messages.class_of(request[0]), request[1]) if request else (None, b"")
            body = grpc_messages.to_line(cls, self.request).rstrip() if request else b""
        self.codec: Codec[bytes | None] = Codec(self._dump, self._load)
        self.metadata, self._is_model = metadata, names_model(method)
        self.crossing: Crossing | None = None
        with suppress(NotOnTape):
            self.crossing = exchange.begin(
                lane, "grpc", "POST", f"grpc://{_host(target)}{method}", pairs(metadata), body
            )
        if self.crossing is not None and self.crossing.is_live_in_a_replay:
            _forks.add(lane.run.set_up())
        if self.crossing is not None and (outgoing := self.crossing.outgoing) is not None:
            self.metadata = metadata_of(outgoing["headers"])
            try:
                self.request = grpc_messages.from_line(cls, outgoing["body"], strict=True)
            except grpc_messages.Misfit as error:
                lane.run.refuse(f"--param or --model does not fit this request: {error}")

    def _dump(self, raw: bytes | None) -> Data:
        return None if raw is None else grpc_messages.to_line(self._replies, raw)

    def _load(self, line: Data) -> bytes | None:
        """A recorded line may have fields that the class has since lost, and so may a model's reply that we wrote."""
        if line is None:
            return None
        is_the_users = not (line.endswith(b"\n") or self._is_model)
        try:
            return grpc_messages.from_line(self._replies, line, strict=is_the_users)
        except grpc_messages.Misfit as error:
            raise values.Unloadable(str(error)) from None

    def note_sent(self, message: Any, raw: bytes) -> None:
        """One message of a stream of requests."""
        if self.crossing is not None:
            with context.live():
                line = grpc_messages.to_line(grpc_messages.class_of(message), raw)
            self.crossing.send("body", line)


@cache
def _order_maps() -> None:
    """protobuf's native maps give their keys in an order that differs from process to process."""
    if (native := sys.modules.get("google._upb._message")) is None:
        return
    for name in ("ScalarMapContainer", "MessageMapContainer"):
        if (cls := getattr(native, name, None)) is not None:
            with suppress(TypeError):
                cls.__iter__ = _sorted(cls.__iter__)


def _sorted(real: Any) -> Any:
    return lambda self, here=context.here: real(self) if here() is None else iter(sorted(real(self)))
