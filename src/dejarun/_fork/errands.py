"""Answers the requests that go with a model call, where the program's own provider did not get that call."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine import context
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._fork import edits
from dejarun._kinds import KINDS
from dejarun._providers.endpoints import counts_tokens, format_of, reply_fetched_from
from dejarun._providers.parts import MADE_UP

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._fork.policy import Fork

_BYTES_PER_TOKEN = 4
_NAMES_OF_A_COUNT = ("input_tokens", "totalTokens", "inputTokens")  # each format has its own


def answer(fork: Fork, lane: Lane, call: Call, entry: Entry | None) -> Crossing | None:
    """A crossing for a made-up reply that is fetched again, a count of tokens or an embedding. Else None."""
    request, models = call.request, fork.http.models
    url, path = request["url"], urlsplit(request["url"]).path
    if entry is not None and str(entry.begin.id) in fork.changes.steps:
        return None
    if entry is None and request["method"] == "GET" and MADE_UP in path.rpartition("/")[2] and "stream=true" not in url:
        with context.passthrough():
            stored = models.conversations.reply(reply_fetched_from(url) or "")
        return None if stored is None else edits.answer(fork, lane, call, None, stored)
    if models.other is None or not (counts_tokens(path) or format_of(path) == "embeddings"):
        return None
    with context.passthrough():
        by_host = [what for what in fork.changes.live if what.startswith("http:")]
        if not models.other.takes_over(url) or KINDS["http"].is_named(by_host, call):
            return None
    if entry is not None:
        return fork.from_tape(lane, call, entry)
    if counts_tokens(path) and url.startswith("http") and not path.endswith("computeTokens"):
        models.other.note_loss("a count of tokens is estimated from the prompt's length")
        count = len(request["body"]) // _BYTES_PER_TOKEN
        return edits.answer(fork, lane, call, None, dict.fromkeys(_NAMES_OF_A_COUNT, count))
    return None
