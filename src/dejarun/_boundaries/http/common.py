"""What the HTTP boundaries share: how a request begins, and how connecting is recorded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dejarun._engine import context
from dejarun._engine.run import Lane
from dejarun._engine.seam import PLAIN, Call, Crossing
from dejarun._kinds.http.ignored_hosts import is_ignored
from dejarun._providers.endpoints import is_model_endpoint

_TAIL = 1 << 15


def text_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[list[str]]:
    return [[name.decode("latin-1"), value.decode("latin-1")] for name, value in headers]


def begin(lane: Lane, client: str, method: str, url: str, headers: list[list[str]], body: bytes) -> Crossing:
    """Raises `NotOnTape` for a host in `ignore_hosts`, which is to look unreachable then."""
    origin, _, path = url.partition("://")[2].partition("?")[0].partition("/")
    name = f"{method} {origin.rpartition('@')[2]}/{path}"
    request = {"method": method, "url": url, "headers": headers, "body": body, "extra": {"client": client}}
    if method == "POST" and is_model_endpoint(f"/{path}", body) and _may_offer_tools(body):
        with context.passthrough():
            from dejarun._boundaries.functions.tools import offered
        offered.note_request(lane, body)
    ignored = is_ignored(url, lane.run.settings.ignore_hosts)
    crossing = lane.begin(Call("http", name, request, numbered=not ignored, optional=ignored))
    if crossing.origin == "live" and lane.run.replaying:
        with context.passthrough():
            from dejarun._boundaries.http.aws_signatures import signed_again

            crossing.outgoing = signed_again(lane.run, crossing.outgoing or request) or crossing.outgoing
    return crossing


def _may_offer_tools(body: bytes) -> bool:
    # Most clients put them at the end, after a history that may be megabytes long.
    return any(body.rfind(word, start) >= 0 for start in (-_TAIL, 0) for word in (b'"tools"', b'"functions"'))


def connecting(origin: str) -> Call:
    """Housekeeping: a replay needs no connection. Its answer says whether it failed, which is then a step."""
    return Call("connect", origin, {"origin": origin}, numbered=False, optional=True)


def fail_to_connect(lane: Lane, client: str, origin: str, failure: list[Exception], refs: dict[str, object]) -> None:
    """Raise the error of a failed connection, as a step. `failure` holds it where the attempt was live.

    Returns if a fork made that step live. The request then connects for itself, and fails if that does.
    """

    def outcome() -> dict[str, Any]:
        if failure:
            raise failure.pop()
        return {"status": 200, "reason": "Left to the request", "version": "HTTP/1.1", "headers": []}

    begin(lane, client, "CONNECT", origin, [], b"").answer("head", outcome, PLAIN._replace(refs=refs), last=True)


def unreachable() -> OSError:
    return ConnectionRefusedError(111, "Connection refused (a host in ignore_hosts, during a replay)")
