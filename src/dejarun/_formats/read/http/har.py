"""HTTP archives, as browsers, proxies and Polly.js write them."""

from base64 import b64decode
from urllib.parse import urlencode

from dejarun._analysis.labels import counted
from dejarun._formats.read.coerce import as_text, instant, integer, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.http import http_exchange
from dejarun._formats.read.runs import Crossing, Run
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data


def read(document: Data) -> list[Run] | None:
    entries = first(first(document, "log"), "entries")
    if not isinstance(entries, list):
        entries = listed(document)
        if not (entries and first(entries[0], "startedDateTime") and first(entries[0], "request")):
            return None
    crossings, bodiless = [], 0
    for n, entry in enumerate(map(mapping, entries), 1):
        if as_text(first(entry.get("request"), "url")).startswith(("data:", "blob:", "about:")):
            continue
        try:
            crossing, missing = _crossing(entry)
        except (BadSource, ValueError) as error:
            raise BadSource(f"entry {n}: {error}") from None
        crossings.append(crossing)
        bodiless += missing
    if not crossings:
        raise BadSource("it is a HAR file with no HTTP entries.")
    if all(step.started for step in crossings):
        crossings.sort(key=lambda step: step.started or 0)
    lacks = ["It does not tell where a stream's pieces ended."]
    if local := len(entries) - len(crossings):
        lacks.append(f"Left out: {counted(local, 'request')} for a data:, blob: or about: URL.")
    if failed := sum(not step.answers for step in crossings):
        lacks.append(f"{counted(failed, 'request')} got no response.")
    if sockets := sum(bool(first(entry, "_webSocketMessages")) for entry in entries):
        lacks.append(f"The messages of {counted(sockets, 'WebSocket')} are left out.")
    return [http_exchange.run_of("har", crossings, lacks, bodiless)]


def _crossing(entry: dict[str, Data]) -> tuple[Crossing, int]:
    request, response = mapping(entry.get("request")), mapping(entry.get("response"))
    post, content = mapping(request.get("postData")), mapping(response.get("content"))
    asked, told = _headers(request, post), _headers(response, content)
    fields = [(first(field, "name"), first(field, "value") or "") for field in listed(post.get("params"))]
    sent, received = _body(post, asked) or urlencode(fields).encode(), _body(content, told)
    crossing = http_exchange.request(request.get("method"), request.get("url"), asked, sent)
    status = integer(response.get("status")) or 0
    if status >= 100:
        http_exchange.answer(crossing, status, response.get("statusText"), response.get("httpVersion"), told, received)
    else:
        message = as_text(first(response, "_error", "_failureText")) or "no response"
        crossing.error = {"type": "ConnectionError", "message": message}
    crossing.started = instant(entry.get("startedDateTime"))
    if crossing.started and isinstance(took := entry.get("time"), int | float) and 0 < took < 1e12:
        crossing.ended = crossing.started + int(took * 1000)
    sizes = ((sent, request.get("bodySize")), (received, content.get("size")))
    return crossing, sum(not body and (integer(size) or 0) > 0 for body, size in sizes)


def _headers(message: dict[str, Data], content: dict[str, Data]) -> http_exchange.Headers:
    headers = http_exchange.headers_of(message.get("headers"))
    if not http_exchange.header(headers, "content-type") and content.get("mimeType"):
        headers += http_exchange.headers_of({"content-type": content["mimeType"]})
    return headers


def _body(content: dict[str, Data], headers: http_exchange.Headers) -> bytes:
    text = as_text(content.get("text"))
    # Polly.js saves an encoded body as a JSON list of its chunks: in base64, or in hex before version 6.
    if content.get("encoding") == "base64":
        return b"".join(b64decode(as_text(chunk)) for chunk in listed(parsed(text)))
    if content.get("_isBinary") or text.startswith('["1f8b'):
        return b"".join(bytes.fromhex(as_text(chunk)) for chunk in listed(parsed(text)))
    return http_exchange.to_bytes(text, headers)
