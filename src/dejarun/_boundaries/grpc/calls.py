"""What the two gRPC boundaries share. A call is taped as the HTTP request that it is, with its messages in JSON.

Its answers are a `head`, a `body` for each message, and a `status`.
The private names that this package uses were checked against grpcio 1.86.
"""

import weakref
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from urllib.parse import quote

import grpc  # type: ignore[import-untyped,unused-ignore]

from dejarun import ext
from dejarun._boundaries.grpc import messages
from dejarun.ext import Call, Codec, Crossing, Data, Divergence, Lane, NotOnTape, http, passthrough
from dejarun.ext._internal import call_through, names_model
from dejarun.ext._sockets import Untaped, begin_chore, taping

Metadata = tuple[tuple[str, Any], ...]
OK: dict[str, Data] = {"code": "OK", "details": "", "trailers": [], "debug": ""}
CANCELLED = OK | {"code": "CANCELLED", "details": "Locally cancelled by application!"}
IGNORED = OK | {"code": "UNAVAILABLE", "details": "Connection refused (a host in ignore_hosts, during a replay)"}
_targets: dict[int, str] = {}  # by the id of a native channel
_forks: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have made a live call


def patch_taped(owner: Any, name: str) -> Callable[[Callable[..., Any]], object]:
    """As `patch_method`. The real method is also called where the tape is from before gRPC was captured."""
    return lambda body: ext.patch_method(owner, name)(
        lambda lane, real, /, *args, **options: (partial(body, lane, real) if taping() else real)(*args, **options)
    )


def pairs(metadata: Iterable[Any] | None) -> list[list[str]]:
    def text(value: Any) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    found = ((text(name), value) for name, value in metadata or ())
    return [[n, b64encode(v).decode() if n.endswith("-bin") and isinstance(v, bytes) else text(v)] for n, v in found]


def metadata_of(stored: list[list[str]]) -> Metadata:
    datum = grpc._cython.cygrpc._Metadatum
    return tuple(datum(name, messages.bytes_of(text) if name.endswith("-bin") else text) for name, text in stored)


def patch_credentials(cls: Any) -> None:
    """Keep a placeholder out of a channel's token. grpcio asks for that in its own thread, and only for a real call."""

    @ext.patch_method(cls, "__call__", always=True)
    def _(lane: Lane | None, real: Any, self: Any, url: Any, method: Any, callback: Callable[..., object]) -> None:
        def checked(metadata: Any, code: Any, details: bytes | None) -> object:
            try:
                with passthrough():
                    for fork in [each for each in _forks if not each.finished]:
                        fork.policy.live_calls.require_keys({"url": "", "headers": pairs(metadata)})
            except Divergence:  # it sticks, and the caller is about to meet it
                return callback(None, grpc._cython.cygrpc.StatusCode.unauthenticated, b"no key")
            return callback(metadata, code, details)

        call_through(lambda: real(self, url, method, checked))


def head(metadata: Any) -> dict[str, Data]:
    return {"status": 200, "reason": "OK", "version": "HTTP/2", "headers": pairs(metadata)}


def status(code: str, details: str | None, trailers: Any, debug: str | None) -> dict[str, Data]:
    """The answer for how a call ended. Unless it is OK, it is raised as the `status` of the step's error."""
    found = {"code": code, "details": details or "", "trailers": pairs(trailers), "debug": debug or ""}
    if code == "OK":
        return found
    error = grpc.RpcError(f"{code}: {details}")
    error.status = found
    raise error


def begin_housekeeping(lane: Lane, what: str) -> Crossing:
    return begin_chore(lane, Call("socket", f"gRPC {what}", {"grpc": what}, False), is_needed=False)


def note_target(channel: Any, target: str) -> None:
    """Remember a channel's target. A native channel crashes if asked for it once closed, and may outlive `channel`.

    So nothing is forgotten here: a later channel with the same id takes the place.
    """
    _targets[id(channel._channel)] = target


def target_of(native_channel: Any) -> str:
    return _targets.get(id(native_channel), "channel")


def _host(target: str) -> str:
    if target.startswith("unix"):
        return quote(target, safe="")
    return target.rpartition("/")[2].removeprefix("dns:").removeprefix("ipv4:").removesuffix(":443")


class Rpc:
    """One call. For a host in `ignore_hosts` that the tape lacks it `is_ignored`, and nothing answers it."""

    def __init__(
        self, lane: Lane, target: str, method: str, metadata: Any, request: tuple[Any, bytes] | None, deserializer: Any
    ) -> None:
        """`request` is the message and its bytes, or None for a stream of them."""
        with passthrough():
            self._replies = messages.class_of(deserializer) if deserializer else None
            cls, self.request = (messages.class_of(request[0]), request[1]) if request else (None, b"")
            body = messages.to_line(cls, self.request).rstrip() if request else b""
        self.codec: Codec[bytes | None] = Codec(self._dump, self._load)
        self.metadata, self._is_model = metadata, names_model(method)
        self.is_ignored = False
        try:
            self.crossing = http.begin(lane, "grpc", "POST", f"grpc://{_host(target)}{method}", pairs(metadata), body)
        except NotOnTape:
            self.crossing, self.is_ignored = Untaped(is_live=False), True
        if self.crossing.origin == "live" and lane.run.goes_live:
            _forks.add(lane.run.set_up())
        if (outgoing := self.crossing.outgoing) is not None:
            self.metadata = metadata_of(outgoing["headers"])
            try:
                self.request = messages.from_line(cls, outgoing["body"], strict=True)
            except messages.Misfit as error:
                lane.run.refuse(f"--param or --model does not fit this request: {error}")

    def start(self, make: Callable[[], object]) -> None:
        """Make the real call, if there is one. Only a failure, as on a closed channel, is an answer."""
        failure: list[Exception] = []

        def fail() -> None:
            raise failure.pop()

        try:
            self.crossing.only_live(make)
        except Exception as error:
            failure.append(error)
        if failure or self.crossing.has_answer("start"):
            self.crossing.answer("start", fail, last=True)

    def _dump(self, raw: bytes | None) -> Data:
        return None if raw is None else messages.to_line(self._replies, raw)

    def _load(self, line: Data) -> bytes | None:
        """A recorded line may have fields that the class has since lost, and so may a model's reply that we wrote."""
        if line is None:
            return None
        is_the_users = not (line.endswith(b"\n") or self._is_model)
        try:
            return messages.from_line(self._replies, line, strict=is_the_users)
        except messages.Misfit as error:
            raise ext.values.Unloadable(str(error)) from None

    def note_sent(self, message: Any, raw: bytes) -> None:
        """One message of a stream of requests."""
        with passthrough():
            line = messages.to_line(messages.class_of(message), raw)
        self.crossing.send("body", line)
