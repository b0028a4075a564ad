"""Finds the recorded crossing that answers a call: by content, then by lane and order.

Changing what counts as the same request is a change of the tape's `rules`.
"""

from __future__ import annotations

import json
import math
import re
from collections import deque
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from dejarun._kinds import pickles
from dejarun._patterns import lazy
from dejarun._providers.endpoints import host_of, is_model_endpoint
from dejarun._redaction.http import decode_body
from dejarun._redaction.redactor import is_generated, neutral
from dejarun._tape.records import OWN_SECRETS, Begin
from dejarun._values import Data, values

if TYPE_CHECKING:
    from dejarun._engine.replay.tape_index import Entry, TapeIndex
    from dejarun._engine.run import Run
    from dejarun._tape.reader import Recording

# Credentials, transport, tracing, and what an SDK says of itself.
_IGNORED_HEADER = lazy(
    r"host|connection|keep-alive|te|expect|date|cookie|accept-encoding|transfer-encoding|content-(length|encoding|md5)"
    r"|proxy-.*|.*user-agent|traceparent|tracestate|baggage|b3|sentry-trace|x-(b3|datadog|stainless|amzn-trace)-.*"
    r"|amz-sdk-.*|x-amz-(date|content-sha256|checksum-.*)|x-goog-api-client|.*(sdk|client)-version"
    r"|(content-|repr-)?digest|x-goog-hash|x-ms-.*(md5|crc64|sha256)|x-checksum-.*"
    r"|.*authorization|.*(signature|hmac).*|.*api-?key|openai-(organization|project)"
)
_CHECKSUM_TRAILER = lazy(rb"(?<=\r\n0\r\n)x-amz-checksum-\w+:[\w+/=]+(?=\r\n\r\n\Z)")  # of an upload to S3
_IGNORED_PARAMETER = lazy(r"x-(amz|goog)-(signature|credential|date|security-token)", re.IGNORECASE)
_SIGNATURE = lazy(r"sig|signature|hmac", re.IGNORECASE)
# Temporary files are often named after a thread or an object, whose id is its address on a 64-bit machine.
_ADDRESS = lazy(r"(?<!\d)(?:1[234]\d|281)\d{12}(?!\d)")
_IN_REPR = lazy(r" at 0x[0-9a-f]{8,16}(?=>)")  # <Order object at 0x7f3a5c2e1d50>
_EVERY = -(1 << 62)  # in place of a lane: a queue from which nothing is taken


def _first_unused(entries: deque[Entry] | None) -> Entry | None:
    while entries and entries[0].used:
        entries.popleft()
    return entries[0] if entries else None


class Matcher:
    def __init__(self, run: Run, recording: Recording, script: TapeIndex) -> None:
        self._run, self._recording, self._index = run, recording, script
        self._in_lane: dict[tuple[int, str], deque[Entry]] = {}
        self._by_content: dict[str, dict[bytes, dict[int | None, deque[Entry]]]] = {}
        self._counted: dict[str, bool] = {}
        for entry in script.entries.values():
            self._in_lane.setdefault((entry.begin.lane, entry.begin.kind), deque()).append(entry)

    def take(self, lane: int, kind: str, request: dict[str, Data]) -> Entry | None:
        """Use up the unused entry that matches: this lane's earliest, else the earliest of all."""
        entry = _first_unused(self._in_lane.get((lane, kind)))
        if entry is None or not self._is_same(kind, request, entry.begin):
            alike = self._alike(kind, request)
            if entry is not None and not alike and self._run.facts(OWN_SECRETS):
                from dejarun._engine import own_secrets

                own_secrets.learn_by_place(self._run, request, self._recording.request(entry.begin))
                alike = self._alike(kind, request)
            entry = _first_unused(alike.get(lane)) or _first_unused(alike.get(None))
        if entry is not None:
            entry.used = True
        return entry

    def next_step(self, lane: int, kind: str) -> Entry | None:
        return next(
            (entry for entry in self._in_lane.get((lane, kind), ()) if entry.is_required and not entry.used), None
        )

    def alike(self, kind: str, request: dict[str, Data]) -> list[Entry]:
        """Every entry with this content, used or not."""
        return list(self._alike(kind, request).get(_EVERY, ()))

    def _alike(self, kind: str, request: dict[str, Data]) -> dict[int | None, deque[Entry]]:
        """The entries with this content, by lane; under None, those of all lanes."""
        if kind not in self._by_content:  # built only when needed, as it reads every request
            index = self._by_content[kind] = {}
            for entry in self._index.entries.values():
                if entry.begin.kind == kind:
                    queues = index.setdefault(self._digest(kind, self._recording.request(entry.begin)), {})
                    for key in (entry.begin.lane, None, _EVERY):
                        queues.setdefault(key, deque()).append(entry)
        return self._by_content[kind].get(self._digest(kind, request), {})

    def _is_same(self, kind: str, now: dict[str, Data], begin: Begin) -> bool:
        if kind == "http" and self._recording.has_body(begin, now["body"]):  # spares parsing the history at each turn
            then = begin.request | {"body": now["body"]}
            if now == then or self._head(now) == self._head(then):
                return True
        recorded = self._recording.request(begin)
        if kind != "http" and repr(now) == repr(recorded):  # `==` takes 1 for True
            return True
        return self._digest(kind, now) == self._digest(kind, recorded)

    def _digest(self, kind: str, request: dict[str, Data]) -> bytes:
        return sha256(json.dumps(self.essence(kind, request), sort_keys=True).encode()).digest()

    def essence(self, kind: str, request: dict[str, Data]) -> Any:
        """The part of a request that is matched, as a JSON value."""
        request = self._run.redactor.data(request)
        if kind == "http":
            return self.comparable({**self._head(request), "body": _body(request)})
        if kind == "file":
            request = request | {key: _without_addresses(request[key]) for key in ("path", "to") if key in request}
        if kind == "db" and "parameters" in request:
            request = request | {"parameters": _blobs_marked(request["parameters"])}
        if kind == "tool":
            return self.comparable(values.plain(request["arguments"]) | {"(tool)": request["name"]})
        return self.comparable({name: pickles.unshared(value) for name, value in request.items() if name != "extra"})

    def matched_parts(self, kind: str, request: dict[str, Data], like: dict[str, Data] | None = None) -> list[Data]:
        """What `essence` is made from, unparsed. A redacted copy, given the original as `like`, lines up with it."""
        if kind != "http":
            return [value for name, value in request.items() if name != "extra"]
        url, original = urlsplit(request["url"]), urlsplit((like or request)["url"])
        fields = zip(url.query.split("&"), original.query.split("&"), strict=False)
        return [
            url.path,
            [field for field, was in fields if not _is_ignored(*map(unquote_plus, was.partition("=")[::2]))],
            [value for name, value in request["headers"] if self._counts(name.lower())],
            decode_body(request["headers"], request["body"]),
        ]

    def comparable(self, value: Data, *, addresses: bool = False) -> Any:
        """Redacted data as a JSON value in which placeholders, moved paths and addresses make no difference."""
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            value = value if addresses else _IN_REPR.sub(" at 0x...", value)
            return self._run.paths.neutral(neutral(value))
        if isinstance(value, dict):
            return {self.comparable(name): self.comparable(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.comparable(item) for item in value]
        # A NaN differs from every NaN, but containers take the very same object for equal.
        return math.nan if isinstance(value, float) and math.isnan(value) else value

    def _head(self, request: dict[str, Data]) -> dict[str, Any]:
        url = urlsplit(request["url"])
        origin = "" if is_model_endpoint(url.path, request["body"]) else f"{url.scheme}://{host_of(request['url'])}"
        headers: dict[str, str] = {}
        for name, value in () if self._run.imported else request["headers"]:  # other tools drop and rewrite them
            if self._counts(name := name.lower()):
                headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return {
            "method": request["method"],
            "url": origin + url.path,
            "query": self._form(url.query),
            "headers": headers,
        }

    def _counts(self, header: str) -> bool:
        if header not in self._counted:
            self._counted[header] = not (_IGNORED_HEADER.fullmatch(header) or self._run.redactor.is_secret_name(header))
        return self._counted[header]

    def _form(self, query: str) -> dict[str, list[str]]:
        fields: dict[str, list[str]] = {}
        for name, value in parse_qsl(query, keep_blank_values=True, errors="surrogateescape"):
            fields.setdefault(name, []).append("" if _is_ignored(name, value) else value)
        return fields


def _is_ignored(name: str, value: str) -> bool:
    return bool(_IGNORED_PARAMETER.fullmatch(name) or (_SIGNATURE.fullmatch(name) and is_generated(value)))


def _without_addresses(path: str) -> str:
    return _ADDRESS.sub(lambda number: number[0] if int(number[0]) % 16 else "<address>", path)


def _blobs_marked(value: Data) -> Data:
    """To a database, bytes are not the text that they spell."""
    if isinstance(value, dict):
        return {name: _blobs_marked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_blobs_marked(item) for item in value]
    return {"bytes": value} if isinstance(value, bytes) else value


def _body(request: dict[str, Data]) -> Any:
    body = decode_body(request["headers"], request["body"])
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return _CHECKSUM_TRAILER.sub(b"", body) if body.endswith(b"\r\n\r\n") else body
    return body if isinstance(parsed, str) else parsed
