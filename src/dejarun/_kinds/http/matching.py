"""What is matched of an HTTP request, and what may differ unseen in the rest of it.

Changing what counts as the same request is a change of the tape's `rules`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from dejarun._kinds.comparing import Comparer
from dejarun._kinds.http import filtered_keys
from dejarun._kinds.kind import HiddenEdit, Request
from dejarun._patterns import lazy
from dejarun._providers.endpoints import host_of, is_model_endpoint
from dejarun._redaction.http import decode_body
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._redaction.redactor import is_generated
from dejarun._values import Data

# Credentials, transport, tracing, and what an SDK says of itself.
IGNORED_HEADER = lazy(
    r"host|connection|keep-alive|te|expect|date|cookie|accept-encoding|transfer-encoding|content-(length|encoding|md5)"
    r"|proxy-.*|.*user-agent|traceparent|tracestate|baggage|b3|sentry-trace|x-(b3|datadog|stainless|amzn-trace)-.*"
    r"|amz-sdk-.*|x-amz-(date|content-sha256|checksum-.*)|x-goog-api-client|.*(sdk|client)-version"
    r"|(content-|repr-)?digest|x-goog-hash|x-ms-.*(md5|crc64|sha256)|x-checksum-.*"
    r"|.*authorization|.*(signature|hmac).*|.*api-?key|openai-(organization|project)"
)
_CHECKSUM_TRAILER = lazy(rb"(?<=\r\n0\r\n)x-amz-checksum-\w+:[\w+/=]+(?=\r\n\r\n\Z)")  # of an upload to S3
_IGNORED_PARAMETER = lazy(r"x-(amz|goog)-(signature|credential|date|security-token)", re.IGNORECASE)
_SIGNATURE = lazy(r"sig|signature|hmac", re.IGNORECASE)
_CREDENTIAL = lazy(r".*(authorization|api-?key|cookie)")


def essence(comparer: Comparer, request: Request) -> Any:
    """The matched part of a request, as a JSON value."""
    request = comparer.redactor.data(request)
    body = filtered_keys.body_without_keys(comparer.redactor, _body(request)) if comparer.imported else _body(request)
    return comparer.comparable({**head(comparer, request), "body": comparer.ignored.left_out_of(body)})


def head(comparer: Comparer, request: Request) -> dict[str, Any]:
    """All that is matched but the body."""
    url = urlsplit(request["url"])
    origin = "" if is_model_endpoint(url.path, request["body"]) else f"{url.scheme}://{host_of(request['url'])}"
    headers: dict[str, str] = {}
    for name, value in () if comparer.imported else request["headers"]:  # other tools drop and rewrite them
        if _counts(comparer, name := name.lower()):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    query: dict[str, list[str]] = {}
    for name, value in parse_qsl(url.query, keep_blank_values=True, errors="surrogateescape"):
        is_filtered = comparer.imported and filtered_keys.is_key(comparer.redactor, name, value)
        if not (is_filtered or comparer.ignored.has("query", name)):
            query.setdefault(name, []).append("" if is_ignored_parameter(name, value) else value)
    path = filtered_keys.path_with_placeholders(url.path) if comparer.imported else url.path
    return {"method": request["method"], "url": origin + path, "query": query, "headers": headers}


def _counts(comparer: Comparer, header: str) -> bool:
    if header not in (known := comparer.counted_headers):
        is_left_out = comparer.ignored.has("header", header) or IGNORED_HEADER.fullmatch(header)
        known[header] = not (is_left_out or comparer.redactor.is_secret_name(header))
    return known[header]


def is_ignored_parameter(name: str, value: str) -> bool:
    """Whether a field of a query is a signature, or part of one."""
    return bool(_IGNORED_PARAMETER.fullmatch(name) or (_SIGNATURE.fullmatch(name) and is_generated(value)))


def _body(request: Request) -> Any:
    body = decode_body(request["headers"], request["body"])
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return _CHECKSUM_TRAILER.sub(b"", body) if body.endswith(b"\r\n\r\n") else body
    return body if isinstance(parsed, str) else parsed


def matched_parts(comparer: Comparer, request: Request, like: Request) -> list[Data]:
    """See `Kind.matched_parts`."""
    url, original = urlsplit(request["url"]), urlsplit(like["url"])
    fields = zip(url.query.split("&"), original.query.split("&"), strict=False)
    return [
        url.path,
        [field for field, was in fields if not is_ignored_parameter(*map(unquote_plus, was.partition("=")[::2]))],
        [value for name, value in request["headers"] if _counts(comparer, name.lower())],
        decode_body(request["headers"], request["body"]),
    ]


def hidden_edits(comparer: Comparer, recorded: Request, now: Request) -> Iterator[HiddenEdit]:
    """How the headers and cookies that are not matched differ."""
    old, new = (_plain_headers(comparer, side) for side in (recorded, now))
    for name in () if comparer.imported else sorted(old | new):
        is_other = old.get(name) != new.get(name) and (name == "host" or (name in old and name in new))
        if is_other and not comparer.ignored.has("header", name):
            yield HiddenEdit(f"sends another {name} header than it did")
    if (cookies := _cookies(now)) != (earlier := _cookies(recorded)) and not comparer.ignored.has("header", "cookie"):
        redacted = comparer.redactor.named("cookie", cookies)
        if comparer.comparable(redacted) != comparer.comparable(earlier):
            yield HiddenEdit("sends other cookies than it did")
        elif comparer.own_secret_lengths(cookies, redacted):
            yield HiddenEdit("sends a cookie that is redacted on the tape, so an edit to it cannot be seen")


def _plain_headers(comparer: Comparer, request: Request) -> dict[str, str]:
    """The headers that are not matched on account of their names, though their values are the program's own words."""
    found = {}
    for name, value in request["headers"]:
        if (name := name.lower()) == "host":
            if not value.lower().lstrip("[").startswith(urlsplit(request["url"]).hostname or ""):
                found[name] = value
        elif ("signature" in name or comparer.redactor.is_secret_name(name)) and not _CREDENTIAL.fullmatch(name):
            redacted = comparer.redactor.data({"headers": [[name, value]]})["headers"][0][1]
            if not has_placeholder(redacted) and not is_generated(value):
                found[name] = value
    return found


def _cookies(request: Request) -> str:
    headers = (value for name, value in request["headers"] if name.lower() == "cookie")
    return "; ".join(sorted(cookie.strip() for header in headers for cookie in header.split(";")))
