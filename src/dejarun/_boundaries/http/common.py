"""How a request begins and how connecting is recorded, for every HTTP client. `dejarun.ext.http` exports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dejarun._engine import context
from dejarun._engine.seam import PLAIN, Call, Crossing, Lane
from dejarun._kinds.http.ignored_hosts import is_ignored
from dejarun._providers.endpoints import is_model_endpoint, may_name_model

_TAIL = 1 << 15  # bytes at the end of a body: room for a long list of tools


def signers(_: object) -> dict[str, Callable[[dict[str, Any]], dict[str, Any]]]:
    """A fork's ways to sign a live request again, each by the Authorization header that it replaces."""
    return {}


def begin(lane: Lane, client: str, method: str, url: str, headers: list[list[str]], body: bytes) -> Crossing:
    """Start the step of a request. Raises `NotOnTape` for a host in `ignore_hosts`, which is to look unreachable."""
    origin, _, path = url.partition("://")[2].partition("?")[0].partition("/")
    name = f"{method} {origin.rpartition('@')[2]}/{path}"
    request = {"method": method, "url": url, "headers": headers, "body": body, "extra": {"client": client}}
    if method == "POST" and _may_offer_tools(body) and _may_ask_a_model(f"/{path}", body):
        with context.passthrough():
            from dejarun._boundaries.functions.tools import offered
        offered.note_request(lane, body)
    ignored = bool(patterns := lane.run.settings.ignore_hosts) and is_ignored(url, patterns)
    crossing = lane.begin(Call("http", name, request, numbered=not ignored, optional=ignored))
    if lane.run.goes_live and crossing.origin == "live":
        signature = next((value for name, value in headers if name.lower() == "authorization"), "")
        if signature.startswith("AWS4-") and (sign := lane.run.state(signers).get(signature)) is not None:
            with context.passthrough():
                crossing.outgoing = sign(crossing.outgoing or request)
    return crossing


def _may_ask_a_model(path: str, body: bytes) -> bool:
    return is_model_endpoint(path, body) or (may_name_model(path) and b'"model"' in body)


def _may_offer_tools(body: bytes) -> bool:
    # Most clients put them at the end, after a history that may be megabytes long.
    return any(body.rfind(word, start) >= 0 for start in (-_TAIL, 0) for word in (b'"tools"', b'"functions"'))


def connecting(origin: str) -> Call:
    """Describe connecting, which is housekeeping. Its answer says whether it failed, which is then a step."""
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
    """The error for a request whose `begin` raised `NotOnTape`."""
    return ConnectionRefusedError(111, "Connection refused (a host in ignore_hosts, during a replay)")
