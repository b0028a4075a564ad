"""The short-lived tokens that model calls bear, as on Azure and Vertex. No variable holds one: a step fetched it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine.replay import messages
from dejarun._kinds.kind import Request
from dejarun._redaction import http
from dejarun._redaction.known_secrets import has_placeholder

if TYPE_CHECKING:
    from dejarun._analysis import Step, Tape

# A refresh token may be good for one use, and the new one would be lost. An assertion bears the tape's time.
_NOT_REPEATABLE = re.compile(rb"refresh_token|assertion")


def _borne_by(request: Request) -> set[str]:
    """The placeholders that a request has where a key belongs."""
    values = (str(value) for name, value in request.get("headers") or () if str(name).lower() != "cookie")
    return {value.split()[-1] for value in values if has_placeholder(value)}


def _givers(tape: Tape, tokens: set[str]) -> Iterator[Step]:
    for step in tape.steps if tokens else ():
        if step.kind in ("http", "process") and not step.in_child:
            answer = step._received().decode(errors="replace") if step.kind == "http" else repr(step.response)
            if any(re.search(rf"{re.escape(token)}(?!\w)", answer) for token in tokens):
                yield step


def endpoints(tape: Tape) -> set[str]:
    """The paths from which the recording fetched a token that a model call bore."""
    tokens = {token for step in tape.steps if step.kind == "model" for token in _borne_by(step._begin.request)}
    return {urlsplit(step._begin.request["url"]).path for step in _givers(tape, tokens) if step.kind == "http"}


def can_be_fetched_again(request: Request) -> bool:
    """Whether a request for a token has its real secrets, and changes nothing if it is repeated."""
    body = http.decode_body(request["headers"], request["body"])
    return not (
        _NOT_REPEATABLE.search(body) or has_placeholder(body) or has_placeholder(request["url"]) or _borne_by(request)
    )


def missing_message(tape: Tape, request: Request) -> str | None:
    """What to do about a live request whose token came from a taped step. None if it did not."""
    if (step := next(_givers(tape, _borne_by(request)), None)) is None:
        return None
    what = f"http:{urlsplit(step._begin.request['url']).hostname}" if step.kind == "http" else "process"
    return (
        f"a live call needs the token that step {step.n} fetched, and the tape holds only its placeholder. To fetch "
        f"a new one, export the secrets that it is fetched with, and add --live {messages.pasteable(what)}"
    )
