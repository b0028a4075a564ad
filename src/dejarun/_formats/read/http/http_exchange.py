"""An HTTP exchange as another tool saved it, made into one that a real client accepts."""

import json
import re
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlencode

from dejarun._analysis.labels import counted
from dejarun._formats.read.coerce import as_text, is_cut, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import Crossing, Run
from dejarun._providers.parts import listed
from dejarun._redaction import http
from dejarun._values import Data

Headers = list[list[str]]
UNTIMED = "It does not tell how long calls took, which overlapped, or where a stream's pieces ended."
_SSE, _LINES, _FRAMES = "text/event-stream", "application/x-ndjson", "application/vnd.amazon.eventstream"
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)|(?<=\r\r)")
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def headers_of(saved: Data) -> Headers:
    """Pairs, from a mapping (to values or lists of them), or a list of pairs, `{name, value}` records or lines."""
    if isinstance(saved, dict) and isinstance(saved.get("_store"), dict):  # requests' CaseInsensitiveDict
        saved = list(saved["_store"].values())
    elif isinstance(saved, dict) and isinstance(saved.get("dictitems"), dict):
        saved = saved["dictitems"]
    found = []
    for item in saved.items() if isinstance(saved, dict) else listed(saved):
        if isinstance(item, dict):
            item = (item.get("name"), item.get("value"))
        elif isinstance(item, str | bytes):
            item = _latin(item).partition(":")[::2]
        elif not isinstance(item, list | tuple):
            continue
        elif all(isinstance(each, list) for each in item):  # a set of pairs, as a Python tag wraps it
            found += headers_of(item)
            continue
        if len(item) == 2 and _NAME.fullmatch(name := _latin(item[0])):  # HTTP/2's `:status` is no header
            lines = (line for value in listed(item[1]) for line in _latin(value).strip().split("\n"))
            found += [[name, line.strip()] for line in lines]
    return found


def _latin(value: Data) -> str:
    if isinstance(value, bytes):
        return value.decode("latin-1")
    text = as_text(value)
    return text if max(text, default="") <= "\xff" else to_bytes(text).decode("latin-1")


def header(headers: Headers, name: str) -> str:
    return next((value for key, value in headers if key.lower() == name), "")


def _without(headers: Headers, *names: str) -> Headers:
    return [pair for pair in headers if pair[0].lower() not in names]


def to_bytes(text: str | bytes, headers: Headers | None = None) -> bytes:
    """Text in the charset that the headers name, or else in UTF-8."""
    if isinstance(text, bytes):
        return text
    if charset := re.search(r'charset="?([\w-]+)', header(headers or [], "content-type"), re.IGNORECASE):
        with suppress(LookupError, UnicodeError):
            return text.encode(charset[1])
    return text.encode(errors="surrogatepass")


def serialized(value: Data, headers: Headers) -> bytes:
    """The bytes of a body that was saved parsed."""
    if isinstance(value, dict) and "x-www-form-urlencoded" in header(headers, "content-type"):
        return urlencode(value, doseq=True).encode()
    return to_bytes(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_text))


def is_text(body: bytes) -> bool:
    try:
        return "\0" not in body.decode()
    except UnicodeDecodeError:
        return False


def _decoded(headers: Headers, body: bytes) -> tuple[Headers, bytes]:
    """The body without its content encoding. Where they disagree, the bytes are trusted over the header."""
    claimed, kind = header(headers, "content-encoding").lower(), header(headers, "content-type").lower()
    bare = _without(headers, "content-encoding")
    if is_text(body):
        return bare, body
    magic = "gzip" if body.startswith(b"\x1f\x8b") else "zstd" if body.startswith(b"\x28\xb5\x2f\xfd") else None
    if magic and "," not in claimed:
        plain = http.decode_body([["content-encoding", magic]], body)
        # With no header, it may be an archive that was downloaded as such.
        unlabelled = "/" not in kind and plain.lstrip().startswith((b"{", b"[", b"data:", b"event:"))
        return (bare, plain) if claimed or unlabelled or "json" in kind or "text/" in kind else (headers, body)
    if claimed in ("", "identity", "gzip", "zstd") or _frames(body):
        return bare, body
    return (bare, http.decode_body(headers, body)) if http.encodings(headers) else (headers, body)


def _frames(body: bytes) -> list[bytes]:
    """The messages of an AWS event stream, or none if it is not one."""
    frames, at = [], 0
    while at < len(body):
        size = int.from_bytes(body[at : at + 4])
        if size < 16 or at + size > len(body):
            return []
        frames.append(body[at : at + size])
        at += size
    return frames


def _sniff(body: bytes) -> str | None:
    if re.match(rb"\s*(data:|event:|id:|retry:|: )", body):
        return _SSE
    if _frames(body):
        return _FRAMES
    if not isinstance(parsed(as_text(body)), str):
        return "application/json"
    return _LINES if isinstance(parsed(as_text(body.partition(b"\n")[0])), dict) else None


def _events(kind: str, body: bytes) -> list[bytes] | None:
    if _SSE in kind:
        return [event for event in _EVENT_END.split(body) if event]
    if "ndjson" in kind or "jsonl" in kind:
        return body.splitlines(keepends=True)
    return (_frames(body) or None) if _FRAMES in kind else None


def request(method: Data, url: Data, headers: Headers, body: bytes) -> Crossing:
    """The crossing, as yet unanswered.

    Raises:
        BadSource: The method or the URL is missing or malformed.
    """
    method, url = as_text(method).strip().upper(), as_text(url).strip()
    if not re.fullmatch(r"[A-Z_-]+", method):
        raise BadSource(f"expected the request's HTTP method, and found {method[:20]!r}.")
    if "://" not in url:
        raise BadSource("expected the request's absolute URL.")
    headers, body = _decoded(headers, body)
    origin, _, path = url.partition("://")[2].partition("?")[0].partition("/")
    fields = {"method": method, "url": url, "headers": http.with_length(headers, len(body)), "body": body, "extra": {}}
    return Crossing("http", f"{method} {origin.rpartition('@')[2]}/{path}", fields, [])


def answer(crossing: Crossing, status: int, reason: Data, version: Data, headers: Headers, body: bytes) -> None:
    """Give a crossing its response: decoded, framed to fit its body, and cut into events if it is a stream."""
    pieces: list[bytes] = []
    if crossing.request["method"] != "HEAD" and status not in (204, 304):
        headers, body = _decoded(_without(headers, "content-length", "transfer-encoding"), body)
        # Some cassettes drop or mask every header, and clients choose their parser by this one.
        if "/" not in header(headers, "content-type") and (kind := _sniff(body)):
            headers = [*_without(headers, "content-type"), ["content-type", kind]]
        events = _events(header(headers, "content-type").lower(), body)
        pieces = events or ([body] if body else [])
        headers.append(["transfer-encoding", "chunked"] if events else ["content-length", str(len(body))])
    if not reason:
        reason = next((known.phrase for known in HTTPStatus if known == status), "")
    # Clients that parse their own bytes speak HTTP/1 only.
    version = "HTTP/1.0" if as_text(version).endswith("1.0") and len(pieces) < 2 else "HTTP/1.1"
    head = {"status": status, "reason": " ".join(_latin(reason).split()), "version": version, "headers": headers}
    crossing.answers = [("head", head), *(("body", piece) for piece in pieces), ("body", None)]


def run_of(format: str, crossings: list[Crossing], lacks: list[str], bodiless: int) -> Run:
    """`bodiless` counts the requests and responses whose body the source left out."""
    lacks = ["It holds HTTP only: no files, databases, clock, random numbers or exit status.", *lacks]
    if bodiless:
        lacks.append(f"The body is missing from {counted(bodiless, 'HTTP message')}, and is empty on the tape.")
    if cut := sum(len(step.answers) == 3 and is_cut(as_text(step.answers[1][1])) for step in crossings):
        lacks.append(f"The JSON of {counted(cut, 'response')} is cut short.")
    heads = [step.answers[0][1]["headers"] for step in crossings if step.answers]
    if encoded := sum(bool(header(headers, "content-encoding")) for headers in heads):
        lacks.append(f"{counted(encoded, 'response')} could not be decoded here. For `br`, install brotli.")
    return Run(format, crossings, lacks, replayable=any(step.answers for step in crossings), verbatim=True)
