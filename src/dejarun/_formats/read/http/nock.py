"""The fixtures that nock's recorder and `nock.back` write."""

import re

from dejarun._formats.read.coerce import as_text, instant, integer
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.http import http_exchange
from dejarun._formats.read.runs import Crossing, Run
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_HEX = re.compile(r"(?:[0-9a-f]{2})+")
_USUAL_PORT = re.compile(r"^(https://[^/]+):443$|^(http://[^/]+):80$")


def read(document: Data) -> list[Run] | None:
    entries = listed(document)
    if not any(isinstance(first(entry, "scope"), str) and "path" in entry for entry in entries):
        return None
    crossings = []
    for n, entry in enumerate(map(mapping, entries), 1):
        try:
            crossings.append(_crossing(entry))
        except (BadSource, ValueError) as error:
            raise BadSource(f"entry {n}: {error}") from None
    return [http_exchange.run_of("nock", crossings, [http_exchange.UNTIMED], 0)]


def _crossing(entry: dict[str, Data]) -> Crossing:
    if not isinstance(entry.get("path"), str):
        raise BadSource("expected the request's `path`, as text.")
    url = _USUAL_PORT.sub(r"\1\2", as_text(entry.get("scope"))) + entry["path"]
    raw = first(entry, "rawHeaders", "headers")
    pairs = list(zip(raw[::2], raw[1::2], strict=False)) if isinstance(raw, list) else raw  # names and values in turn
    asked, told = http_exchange.headers_of(entry.get("reqheaders")), http_exchange.headers_of(pairs)
    crossing = http_exchange.request(entry.get("method") or "GET", url, asked, _body(entry.get("body"), asked, None))
    status = integer(first(entry, "status", "reply") or 200)
    if status is None or not 100 <= status <= 999:
        raise BadSource("expected the response's `status`, as a number.")
    received = _body(entry.get("response"), told, entry.get("responseIsBinary"))
    http_exchange.answer(crossing, status, None, None, told, received)
    crossing.started = instant(http_exchange.header(told, "date"))
    return crossing


def _body(saved: Data, headers: http_exchange.Headers, is_binary: bool | None) -> bytes:
    """nock saves JSON parsed, other text as it is, other bytes in hex, and an encoded body as chunks in hex."""
    is_encoded = http_exchange.header(headers, "content-encoding") or as_text(saved).startswith('["1f8b')
    if isinstance(saved, list) and is_encoded and all(_HEX.fullmatch(as_text(chunk)) for chunk in saved):
        return b"".join(bytes.fromhex(as_text(chunk)) for chunk in saved)
    if not isinstance(saved, str):
        return b"" if saved is None else http_exchange.serialized(saved, headers)
    if is_binary is not False and _HEX.fullmatch(saved):
        # Requests and old fixtures do not say which it is. Only what is not UTF-8 was saved in hex.
        content = bytes.fromhex(saved)
        if is_binary or not http_exchange.is_text(content):
            return content
    return http_exchange.to_bytes(saved)
