"""HTTP/1.1 framing, taken off for the tape and put back for a client that parses its own bytes.

A well-kept parser would reject what is malformed. This must pass it on, so that the client raises its own error.
"""

from __future__ import annotations

import re
from collections import deque
from typing import Any, NamedTuple

_HEAD_END = re.compile(rb"\r?\n\r?\n")
_STATUS = re.compile(r"(HTTP/\d\.\d) +(\d{3})(?: (.*))?")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]+)[ \t]*(?:;[^\n]*?)?\r?\n")
_LONGEST_HEAD = 1 << 20
_UNTIL_CLOSED = -1


def _split_head(head: bytes) -> tuple[str, list[list[str]]]:
    first, *lines = re.split(r"\r?\n(?![ \t])", head.decode("latin-1").rstrip("\r\n"))
    return first, [[name, value.lstrip(" \t")] for name, _, value in (line.partition(":") for line in lines)]


def _header(headers: list[list[str]], wanted: str) -> str:
    return next((value.strip().lower() for name, value in headers if name.lower() == wanted), "")


def _length(headers: list[list[str]]) -> int | None:
    text = _header(headers, "content-length")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _has_no_body(method: str, code: int, headers: list[list[str]], by_header: bool) -> bool:
    """`by_header` is for `http.client`, which reads the chunks of a 204 or a 304 that says it has some."""
    return method == "HEAD" or (code in (204, 304) and not (by_header and _is_chunked(headers)))


def _is_chunked(headers: list[list[str]]) -> bool:
    return _header(headers, "transfer-encoding").endswith("chunked")


class Request(NamedTuple):
    method: str
    target: str
    headers: list[list[str]]
    body: bytes
    raw: bytes

    def url(self, origin: str) -> str:
        return origin + self.target if self.target.startswith("/") else self.target

    def replaced(self, other: dict[str, Any] | None) -> Request:
        """This request with the URL, headers and body of a tape's request, if one is given."""
        if other is None:
            return self
        headers, body, target = other["headers"], other["body"], other["url"]
        if self.target.startswith("/"):  # a proxy is given the whole URL
            target = "/" + target.partition("://")[2].partition("/")[2]
        lines = [f"{self.method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "", ""]
        chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
        framed = chunk + b"0\r\n\r\n" if _is_chunked(headers) else body
        return Request(self.method, target, headers, body, "\r\n".join(lines).encode("latin-1") + framed)


class RequestReader:
    """Gathers what a client writes until it is a whole request, which can then be matched."""

    def __init__(self) -> None:
        self._raw = bytearray()
        self._head: tuple[str, list[list[str]]] | None = None
        self._at = 0
        self._chunks: list[bytes] = []

    def expects_continue(self) -> bool:
        """Whether the head alone has come, and asks for leave to send the body."""
        waiting = self._head is not None and self._at == len(self._raw) and not self._chunks
        return waiting and self._head is not None and _header(self._head[1], "expect") == "100-continue"

    def feed(self, data: bytes) -> Request | None:
        raw = self._raw
        raw += data
        if self._head is None:
            if (end := _HEAD_END.search(raw)) is None:
                return None
            self._head, self._at = _split_head(bytes(raw[: end.start()])), end.end()
        headers = self._head[1]
        if _is_chunked(headers):
            if not self._read_chunks():
                return None
            body = b"".join(self._chunks)
        else:
            if len(raw) - self._at < (_length(headers) or 0):
                return None
            body = bytes(raw[self._at :])
        return self.rest(body)

    def rest(self, body: bytes | None = None) -> Request | None:
        """The request so far, whole or not."""
        if self._head is None:
            return None
        line, headers = self._head
        method, _, rest = line.partition(" ")
        body = bytes(self._raw[self._at :]) if body is None else body
        return Request(method, rest.rpartition(" ")[0], headers, body, bytes(self._raw))

    def _read_chunks(self) -> bool:
        while (line := _CHUNK_SIZE.match(self._raw, self._at)) is not None:
            end = line.end() + int(line[1], 16)
            if end == line.end():
                return _HEAD_END.search(self._raw, end - 2) is not None
            if len(self._raw) < end + 2:
                break
            self._chunks.append(bytes(self._raw[line.end() : end]))
            self._at = end + 2
        return False


class ResponseReader:
    """Turns a response's bytes into events: `head`, then `body` pieces, then a `body` of None.

    A piece of a chunked body is one chunk. Bytes that fit no framing are passed on as `{"wire": bytes}`, and the end
    of the connection before the response's as `{"wire": b""}`.
    """

    def __init__(self, method: str, by_header: bool = False) -> None:
        self.events: deque[tuple[str, Any]] = deque()
        self._method, self._by_header = method, by_header
        self._buffer = bytearray()
        self._read: Any = self._read_head
        self._op = "head"
        self._left = 0

    def feed(self, data: bytes) -> None:
        """Empty `data` is the end of the connection."""
        self._buffer += data
        while self._buffer and self._read():
            pass
        if not data:
            if self._left == _UNTIL_CLOSED:
                self._end()
            elif self._read != self._read_surplus:
                self._read_raw()
                self.events.append((self._op, {"wire": b""}))

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _read_head(self) -> bool:
        end = _HEAD_END.search(self._buffer)
        if end is None:
            plausible = b"HTTP/".startswith(self._buffer[:5]) and len(self._buffer) < _LONGEST_HEAD
            return False if plausible else self._give_up()
        line, headers = _split_head(bytes(self._buffer[: end.start()]))
        if (status := _STATUS.fullmatch(line)) is None:
            return self._give_up()
        self._take(end.end())
        code = int(status[2])
        self.events.append(
            ("head", {"status": code, "reason": status[3] or "", "version": status[1], "headers": headers})
        )
        if code < 200 and code != 101:
            return True
        self._op, length = "body", _length(headers)
        if _has_no_body(self._method, code, headers, self._by_header):
            self._end()
        elif code != 101 and _is_chunked(headers):
            self._read = self._read_chunk
        else:
            self._read, self._left = self._read_plain, _UNTIL_CLOSED if length is None or code == 101 else length
            if self._left == 0:
                self._end()
        return True

    def _read_plain(self) -> bool:
        piece = self._take(len(self._buffer) if self._left == _UNTIL_CLOSED else self._left)
        self.events.append(("body", piece))
        if self._left != _UNTIL_CLOSED:
            self._left -= len(piece)
            if self._left == 0:
                self._end()
        return True

    def _read_chunk(self) -> bool:
        if (line := _CHUNK_SIZE.match(self._buffer)) is None:
            return self._give_up() if b"\n" in self._buffer else False
        start, size = line.end(), int(line[1], 16)
        if size == 0:
            if (trailers := _HEAD_END.search(self._buffer, start - 2)) is None:
                return False
            self._take(trailers.end())
            self._end()
        elif len(self._buffer) < start + size + 2:
            return False
        elif not self._buffer.startswith(b"\r\n", start + size):
            return self._give_up()
        else:
            self.events.append(("body", self._take(start + size + 2)[start:-2]))
        return True

    def _give_up(self) -> bool:
        self._read = self._read_raw
        return True

    def _read_raw(self) -> bool:
        if self._buffer:
            self.events.append((self._op, {"wire": self._take(len(self._buffer))}))
        return True

    def _end(self) -> None:
        self.events.append(("body", None))
        self._read, self._left = self._read_surplus, 0

    def _read_surplus(self) -> bool:
        return False


def is_end(value: Any) -> bool:
    return value is None or value == {"wire": b""}


class ResponseWriter:
    """The way back: the bytes for each of a `ResponseReader`'s events."""

    def __init__(self, method: str, by_header: bool = False) -> None:
        self.in_body = False
        self.left: int | None = None  # of a body whose length is known
        self._method, self._by_header = method, by_header
        self._chunked = False

    @property
    def is_framed(self) -> bool:
        return self._chunked or self.left is not None

    def wire(self, value: Any) -> bytes:
        if value is None:
            return b"0\r\n\r\n" if self._chunked else b""
        if isinstance(value, bytes):
            if self.left is not None:
                self.left -= len(value)
            return b"%x\r\n%b\r\n" % (len(value), value) if self._chunked and value else value
        if "wire" in value:
            return value["wire"]  # type: ignore[no-any-return]
        code, headers = value["status"], value["headers"]
        self.in_body = code >= 200 or code == 101
        if self.in_body and code != 101:
            if _has_no_body(self._method, code, headers, self._by_header):
                self.left = 0
            elif _is_chunked(headers):
                self._chunked = True
            else:
                self.left = _length(headers)
        lines = [f"{value['version']} {code} {value['reason']}", *(f"{name}: {text}" for name, text in headers)]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")
