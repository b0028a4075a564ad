"""Keys, endpoints and proxies of live calls: they are the caller's, and never the tape's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._providers.catalog import BASE_URL_VARIABLES, is_providers_own
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._tape.records import Answer
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._tape.reader import Recording

# Without one of these an SDK has a default, which is what a caller who has not set it expects.
_ROUTES = re.compile(rf"(?i){BASE_URL_VARIABLES}|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE")
_NO_MODEL = re.compile(r"(?i)\w+_proxy|AWS_(?!\w*BEDROCK)\w+")
_PLACES = re.compile(r"(?i)\w*(URL|URI|DSN|ENDPOINT|API_BASE|_HOST)|AWS_\w+|OPENAI_(ORG|PROJECT)_ID")


def from_caller(taped: Mapping[str, Data], caller: Mapping[str, str]) -> dict[str, str | None]:
    """The taped variables that a replay with live calls reads from its own environment instead."""
    return {
        name: caller.get(name)
        for name, value in taped.items()
        if _ROUTES.fullmatch(name) or (name in caller and (has_placeholder(value or "") or _PLACES.fullmatch(name)))
    }


def is_model_host(host: str, caller: Mapping[str, str]) -> bool:
    """Whether a host, with its port, is a provider's, or the one that the caller names in a provider's place."""
    named = (value for name, value in caller.items() if _ROUTES.fullmatch(name) and not _NO_MODEL.fullmatch(name))
    return is_providers_own(host) or any(host in (value, urlsplit(value).netloc) for value in named)


def missing_for(request: dict[str, Data], taped: Mapping[str, Data], caller: Mapping[str, str]) -> list[str]:
    """The variables whose placeholders a request holds, and that the caller has not set."""
    text = " ".join([request["url"], *(value for name, value in request["headers"] if name.lower() != "cookie")])
    secrets = ((name, value) for name, value in taped.items() if value and has_placeholder(value))
    held = (name for name, value in secrets if re.search(f"{re.escape(value)}(?!x)", text))  # not a longer one's start
    return [name for name in held if not caller.get(name)]


def missing_message(names: list[str]) -> str:
    if not names:
        return "a live call needs a key, and the tape holds only its placeholder. Give it through the environment."
    return f"a live call needs {' or '.join(names)}, which is not set. A tape holds no keys: export it, and try again."


def tape_chose(host: str, recording: Recording, vouched: str) -> bool:
    """Whether a host came from the tape, and from nothing in `vouched`: the caller's environment and code."""
    host = re.sub(r"\.?(:(80|443))?$", "", host.lower())  # a client may spell it otherwise than it was given
    if is_providers_own(host) or re.search(rf"(?i)(?<![\w.-]){re.escape(host)}(?![\w.-])", vouched):
        return False
    answers = (record.value for record in recording.records if isinstance(record, Answer))
    given = (*answers, *recording.facts.get("env", {}).values(), recording.header.get("argv"))
    return any(
        host.encode() in value.lower() if isinstance(value, bytes) else host in repr(value).lower() for value in given
    )
