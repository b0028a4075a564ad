"""VCR cassettes: VCR.py's layouts old and new, those of its custom serializers, and Ruby's, Betamax's and Go's."""

import re
from base64 import b64decode
from urllib.parse import urlencode

from dejarun._formats.read.coerce import as_text, instant, integer
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.http import http_exchange
from dejarun._formats.read.runs import Crossing, Run
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_MICROSECONDS = {"h": 3600e6, "m": 60e6, "s": 1e6, "ms": 1e3, "µs": 1, "μs": 1, "us": 1, "ns": 1e-3}


def read(document: Data) -> list[Run] | None:
    interactions = _interactions(document)
    if interactions is None:
        return None
    if not interactions:
        raise BadSource("it is a cassette with no interactions.")
    crossings, bodiless = [], 0
    for n, interaction in enumerate(interactions, 1):
        try:
            crossing, missing = _crossing(mapping(interaction))
        except (BadSource, ValueError) as error:
            raise BadSource(f"interaction {n}: {error}") from None
        crossings.append(crossing)
        bodiless += missing
    lacks = [http_exchange.UNTIMED]
    if any(step.took for step in crossings):
        lacks = ["It does not tell which calls overlapped, or where a stream's pieces ended."]
    return [http_exchange.run_of("vcr", crossings, lacks, bodiless)]


def _interactions(document: Data) -> list[Data] | None:
    if isinstance(found := first(document, "interactions", "http_interactions"), list):
        return found
    requests, responses = first(document, "requests"), first(document, "responses")
    if isinstance(requests, list) and isinstance(responses, list):
        if len(requests) != len(responses):
            raise BadSource(f"it is a cassette with {len(requests)} requests but {len(responses)} responses.")
        return [{"request": one, "response": other} for one, other in zip(requests, responses, strict=True)]
    items = listed(document)
    return items if items and first(first(items[0], "request"), "method") else None


def _crossing(interaction: dict[str, Data]) -> tuple[Crossing, int]:
    request, response = mapping(interaction.get("request")), mapping(interaction.get("response"))
    url = first(request, "uri", "url")
    if url is None and "host" in request:
        scheme, port = request.get("protocol", "http"), request.get("port")
        port = "" if (scheme, port) in (("http", 80), ("https", 443)) or not port else f":{port}"
        url = f"{scheme}://{request['host']}{port}{request.get('path', '/')}"
    asked, told = http_exchange.headers_of(request.get("headers")), http_exchange.headers_of(response.get("headers"))
    sent, received = _body(request, asked), _body(response, told)
    if not sent and request.get("form") and "x-www-form-urlencoded" in http_exchange.header(asked, "content-type"):
        sent = urlencode(request["form"], doseq=True).encode()  # go-vcr's
    crossing = http_exchange.request(request.get("method"), url, asked, sent or b"")

    status = first(response, "status_code", "code", "status")
    code = integer(status.get("code") if isinstance(status, dict) else as_text(status).partition(" ")[0])
    if code is None or not 100 <= code <= 999:
        raise BadSource("expected a response with `status.code` or `status_code`.")
    empty = code in (204, 304) or crossing.request["method"] == "HEAD"
    if received is None and not empty and http_exchange.header(told, "content-length") != "0":
        raise BadSource("expected the response's body in `body.string`, `body`, `content` or `parsed_body`.")
    http_exchange.answer(
        crossing, code, first(status, "message"), first(response, "http_version", "proto"), told, received or b""
    )
    crossing.started = instant(http_exchange.header(told, "date")) or instant(interaction.get("recorded_at"))
    crossing.took = _duration(response.get("duration"))
    bodies = [(sent, asked)] if empty else [(sent, asked), (received, told)]
    return crossing, sum(not body and bool(integer(http_exchange.header(h, "content-length"))) for body, h in bodies)


def _duration(saved: Data) -> int:
    """Microseconds, from a duration as Go writes it: `1m2.5s`, or a number of nanoseconds."""
    text = f"{saved}ns" if isinstance(saved, int) else as_text(saved)
    pieces = re.findall(r"(\d{1,15}(?:\.\d+)?)([nuµμm]?s|[hm])", text[:60])
    return min(round(sum(float(number) * _MICROSECONDS[unit] for number, unit in pieces)), 10**12)


def _body(message: dict[str, Data], headers: http_exchange.Headers) -> bytes | None:
    """None if the message has no field for one."""
    if "parsed_body" in message:
        return http_exchange.serialized(message["parsed_body"], headers)
    if "body" not in message and "content" not in message:
        return None
    body = first(message, "body", "content")
    if isinstance(body, dict):
        if body.get("base64_string"):
            return b64decode(as_text(body["base64_string"]))
        if "string" in body or "base64_string" in body:
            body = body.get("string")
        elif isinstance(body.get("state"), list) and body["state"]:  # a BytesIO, under a Python tag
            body = body["state"][0]
        elif "method" not in message:
            return None
    if isinstance(body, list) and all(isinstance(piece, str | bytes) for piece in body):
        return b"".join(http_exchange.to_bytes(piece) for piece in body)
    # VCR.py saves as text only what was UTF-8, whatever charset the headers name.
    return (
        http_exchange.to_bytes(body or b"")
        if isinstance(body, str | bytes | None)
        else http_exchange.serialized(body, headers)
    )
