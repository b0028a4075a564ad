"""The most that a model call may cost, as far as that can be known before it is made."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from dejarun._providers.parts import Json

_BYTES_PER_TOKEN = 3  # fewer than in prose, since code and other scripts are denser
_ATTACHMENT, _PER_ATTACHMENT = re.compile(rb"[A-Za-z0-9+/]{5000,}"), 1600  # base64, and the tokens of a large image
_LIMITS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "maxgenlen", "numpredict")
_CHOICES = ("n", "candidatecount")
_GROUPS = ("generationconfig", "inferenceconfig", "options")


class Forecast(NamedTuple):
    """What the calls so far, recorded or live, say of the next.

    Attributes:
        longest_reply: In tokens.
        unseen_tokens: The most by which a prompt was longer than its request shows, as with stored turns.
    """

    longest_reply: int = 0
    unseen_tokens: int = 0

    def after(self, body: bytes, usage: Json) -> "Forecast":
        """With what one more call has shown."""
        unseen = (usage.get("input_tokens") or 0) - _tokens_in(body)
        return Forecast(max(self.longest_reply, usage.get("output_tokens") or 0), max(self.unseen_tokens, unseen))

    def usage(self, body: bytes, params: Json | None = None) -> Json:
        """The most tokens that a request may take, once it is given these parameters."""
        given = _parameters(body, params or {})
        limit, choices = (max((given.get(name, 0) for name in names), default=0) for names in (_LIMITS, _CHOICES))
        asked = _tokens_in(body) + self.unseen_tokens
        usage = {"input_tokens": asked, "output_tokens": (limit or self.longest_reply) * max(choices, 1)}
        return usage | {"cache_write_tokens": asked} if b'"cache_control"' in body or b'"cachePoint"' in body else usage


def _tokens_in(body: bytes) -> int:
    text, attachments = _ATTACHMENT.subn(b"", body)
    return len(text) // _BYTES_PER_TOKEN + attachments * _PER_ATTACHMENT


def _parameters(body: bytes, params: Json) -> dict[str, int]:
    """A request's positive whole numbers, by their names without case or underscores."""
    found: Json = {}
    with suppress(ValueError, TypeError, RecursionError):
        found = _flat(dict(json.loads(body)))
    replacing = _flat(params)
    if replacing.keys() & _LIMITS:
        found = {name: value for name, value in found.items() if name not in _LIMITS}
    return {name: value for name, value in (found | replacing).items() if type(value) is int and value > 0}


def _flat(parameters: Json) -> Json:
    found: Json = {}
    for name, value in parameters.items():
        name = name.rpartition(".")[2].replace("_", "").lower()
        found |= _flat(value) if name in _GROUPS and isinstance(value, dict) else {name: value}
    return found
