"""WebSocket. Messages are stored unmasked and inflated, so that they can be read, compared and redacted.

A whole text message from the server is stored as its bytes and a line break. Anything else is a dict.
"""

import json
import zlib
from base64 import b64encode
from collections import deque
from contextlib import suppress
from hashlib import sha1
from typing import Any, NamedTuple

from dejarun._providers.protocols.base import Framed, Request, big, http_head, little, readable
from dejarun._providers.protocols.model_sockets import ModelSocket, Speech, model_socket
from dejarun._values import Data

_MORE, _TEXT, _BINARY, _CLOSE, _PING, _PONG = 0, 1, 2, 8, 9, 10
_KINDS = {_MORE: "continuation", _TEXT: "text", _BINARY: "binary", _CLOSE: "close", _PING: "ping", _PONG: "pong"}
_KEY_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, section 1.3
_OF_THE_HANDSHAKE = ("sec-websocket-", "upgrade", "connection")
_NAMING_FIELDS = ("type", "method", "event", "action", "op")
_LONGEST_NAME, _MOST_BRACKETS = 60, 300


def frame(opcode: int, payload: bytes, final: bool = True, from_client: bool = False) -> bytes:
    """A client's has a mask of zeros, which changes nothing."""
    size, masked = len(payload), from_client << 7
    code, width = (size, 0) if size < 126 else (126, 2) if size < 1 << 16 else (127, 8)
    length = size.to_bytes(width) if width else b""
    return bytes([final << 7 | opcode, masked | code]) + length + bytes(4 * from_client) + payload


def _header(data: bytes | bytearray) -> tuple[int, int]:
    """Its length, and that of the payload."""
    width = {126: 2, 127: 8}.get(data[1] & 0x7F, 0)
    return 2 + width + 4 * (data[1] >> 7), big(data[2 : 2 + width]) if width else data[1] & 0x7F


class _Message(NamedTuple):
    """A frame of the client's, as `resent` needs it."""

    opcode: int
    payload: bytes
    final: bool
    speech: Speech | None = None


class _Direction:
    """Reads the frames of one side."""

    def __init__(self) -> None:
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._is_compressed = False

    def read(self, data: bytes) -> tuple[int, bytes, bool]:
        start, size = _header(data)
        opcode, payload, final = data[0] & 15, data[start:], bool(data[0] >> 7)
        if data[1] >> 7:
            mask = (data[start - 4 : start] * (size // 4 + 1))[:size]
            payload = (little(payload) ^ little(mask)).to_bytes(size, "little")
        if opcode in (_TEXT, _BINARY):
            self._is_compressed = bool(data[0] & 0x40)
        if opcode < _CLOSE and self._is_compressed:
            payload = self._inflater.decompress(payload + b"\0\0\xff\xff" * final)
            if self._inflater.eof:
                self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        return opcode, payload, final


def _parsed(payload: bytes) -> Data:
    """JSON as a value, where a tape can hold that, so that a difference is shown by its path."""
    if payload[:1] in (b"{", b"[") and payload.count(b"{") + payload.count(b"[") < _MOST_BRACKETS:
        with suppress(ValueError):
            value = json.loads(payload, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits)
            json.dumps(value, ensure_ascii=False).encode()  # fails for half of a surrogate pair
            return value
    return readable(payload)


def _name(content: Any, otherwise: str) -> str:
    names = (content.get(field) for field in _NAMING_FIELDS) if isinstance(content, dict) else ()
    return next((name for name in names if isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME), otherwise)


class WebSocket(Framed):
    name = "websocket"

    def __init__(self) -> None:
        super().__init__()
        self._client, self._server = _Direction(), _Direction()
        self._key = ""
        self._is_open = self._was_refused = False
        self._pings: deque[bytes] = deque(maxlen=64)
        self._model: ModelSocket | None = None

    def size(self, data: bytearray, from_client: bool) -> int | None:
        return sum(_header(data)) if len(data) >= 2 and len(data) >= _header(data)[0] else None

    def requests(self, data: bytes) -> list[tuple[bytes, Request]]:
        if self.path:
            return [(raw, self._read(*self._client.read(raw))) for raw in self.whole(self.unsent, data, True)]
        self.unsent += data
        head, found, rest = bytes(self.unsent).partition(b"\r\n\r\n")
        if not found:
            return []
        self.unsent.clear()
        return [(head + found, self._open(head)), *self.requests(rest)]

    def _open(self, head: bytes) -> Request:
        line, headers = http_head(head)
        named = {name.lower(): value for name, value in headers}
        self.path, self._key = line.split()[1], named.get("sec-websocket-key", "")
        self.headers = [pair for pair in headers if not pair[0].lower().startswith(_OF_THE_HANDSHAKE)]
        if (model := model_socket(self.path)) is not None:
            self._model, self.what = model, "model"
        content = {"open": self.path, "subprotocols": named.get("sec-websocket-protocol", "")}
        return Request(f"open {self.path.partition('?')[0]}", content, "opening", False)

    def _read(self, opcode: int, payload: bytes, final: bool) -> Request:
        kind, message = _KINDS.get(opcode, "frame"), _Message(opcode, payload, final)
        if opcode == _PING:
            self._pings.append(payload)
        if opcode >= _CLOSE:
            return Request(kind, kind, "chore" if opcode == _CLOSE else "aside", False, message=message)
        content = _parsed(payload) if final and opcode != _MORE else readable(payload)
        request = Request(_name(content, kind), content if opcode == _TEXT else {kind: content}, message=message)
        if self._model is None or opcode != _TEXT:
            return request
        request = request._replace(message=message._replace(speech=self._model.speech_of(payload)))
        return request._replace(writes=False, prepares=self._model.keeps_state, asks_model=self._model.sent(payload))

    def replies(self, data: bytes) -> list[Data]:
        if self._was_refused:
            return [{"raw": data}] if data else []
        if self._is_open:
            return [self._stored(*self._server.read(raw)) for raw in self.whole(self.unread, data, False)]
        self.unread += data
        head, found, rest = bytes(self.unread).partition(b"\r\n\r\n")
        if not found:
            return []
        self.unread.clear()
        line, headers = http_head(head)
        self._is_open, self._was_refused = True, line.split()[1:2] != ["101"]
        return [{"status": line, "headers": headers}, *self.replies(rest)]

    @staticmethod
    def _stored(opcode: int, payload: bytes, final: bool) -> Data:
        return payload + b"\n" if opcode == _TEXT and final else {"opcode": opcode, "data": payload, "final": final}

    def wire(self, stored: Data) -> bytes:
        if isinstance(stored, bytes):
            if self._model is not None and (body := self._model.received(stored)) is not None:
                self.unasked = Request("response", None, asks_model=body)
            return frame(_TEXT, stored[:-1])
        if "status" in stored:
            self._is_open = True
            accept = b64encode(sha1((self._key + _KEY_SUFFIX).encode(), usedforsecurity=False).digest()).decode()
            lines = (f"{n}: {accept if n.lower() == 'sec-websocket-accept' else v}" for n, v in stored["headers"])
            return "\r\n".join([stored["status"], *lines, "", ""]).encode("latin-1")
        if "raw" in stored:
            return stored["raw"]  # type: ignore[no-any-return]
        payload = stored["data"]
        if stored["opcode"] == _PONG and self._pings:  # a replay's ping may hold other random bytes
            if payload not in self._pings and len(payload) == len(self._pings[0]):
                payload = self._pings[0]
            if payload in self._pings:
                self._pings.remove(payload)
        return frame(stored["opcode"], payload, stored["final"])

    def ends_model_reply(self, stored: Data) -> bool:
        return self._model is not None and isinstance(stored, bytes) and self._model.is_end(stored)

    def resent(self, raw: bytes, request: Request, rewritten: bytes | None = None) -> bytes:
        """Nothing is compressed: the client's compressor remembers messages that this server never got."""
        if request.role == "opening":
            lines = raw.split(b"\r\n")
            if self._model is not None and self.other_model:
                path = self._model.path_for(self.path, self.other_model)
                lines[0] = lines[0].replace(self.path.encode("latin-1"), path.encode("latin-1"), 1)
            return b"\r\n".join(line for line in lines if not line.lower().startswith(b"sec-websocket-extensions"))
        if request.message is None:
            return raw
        opcode, payload, final, speech = request.message
        if speech is not None and (payload := speech.resent(payload)) is None:
            return b""
        if rewritten is not None and self._model is not None and request.asks_model is not None:
            payload = self._model.rewritten(payload, request.asks_model, rewritten)
        if self._model is not None and self.other_model:
            payload = self._model.message_for(payload, self.other_model)
        return frame(opcode, payload, final, from_client=True)

    def offers(self) -> bytes:
        return json.dumps(self._model.offers() if self._model is not None else {}).encode()

    def retold(self, stored: Data) -> list[bytes]:
        events = self._model.retold(stored) if self._model is not None else []
        return [frame(_TEXT, json.dumps(event).encode(), from_client=True) for event in events]

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        def one(each: Data) -> Data:
            if isinstance(each, bytes):
                return _parsed(each[:-1])
            if "opcode" not in each:
                return each.get("status") or readable(each["raw"])
            if each["opcode"] == _CLOSE:
                return {"close": big(each["data"][:2]), "reason": readable(each["data"][2:])}
            return {_KINDS.get(each["opcode"], "frame"): readable(each["data"])}

        return one(stored[0]) if len(stored) == 1 else list(map(one, stored))
