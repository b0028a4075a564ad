"""What the path of a request tells of models. A replay asks on every request, so nothing here parses a body."""

import re
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from dejarun._patterns import lazy

_MODEL_IN_PATH = lazy(
    r"/(models|tunedModels|endpoints)/[^/]+(:|%3A)"
    r"((stream)?(generateContent|rawPredict)|predict|embedContent|batchEmbedContents)$"
    r"|/model/.+/(converse|invoke)[\w-]*$|/(deployments|engines)/[^/]+/(completions|embeddings)$|/chat/completions/?$"
    r"|^/xai_api\.Chat/GetCompletion(Chunk)?$|^/google\.[\w.]+Service/((Stream)?GenerateContent|(Batch)?EmbedContents?)$",
    re.IGNORECASE,
)
_MODEL_IN_BODY = lazy(
    r"/(completions|responses|realtime|embeddings|v1/messages|api/(chat|generate|embed))/?$"
    r"|/v1(alpha|beta\d?)?(/projects/[^/]+/locations/[^/]+)?/interactions$"
)
_NAME_IN_PATH = (
    r"/(?:models|tunedModels|endpoints)/([^/]+)(?::|%3[Aa])[A-Za-z]+$|/model/(.+)/(?:converse|invoke|count)[\w-]*$"
    r"|/(?:deployments|engines)/([^/]+)/"
)
_OF_A_REPLY = lazy(
    r"/(?:responses|interactions|chat/completions)/([\w-]+)(?:/cancel|/input_items|/messages)?(?:\?|$)"
    r"|/generation\?id=([\w-]+)"  # OpenRouter's account of what it cost
)
_COUNTS_TOKENS = lazy(
    r"(/messages/count_tokens|/responses/input_tokens|/models/[^/]+(:|%3A)(count|compute)Tokens|/model/.+/count-tokens"
    r"|/models/count-tokens(:|%3A)rawPredict|^/google\.[\w.]+Service/CountTokens|^/xai_api\.Tokenize/TokenizeText)$"
)
_MODEL_SERVICE = lazy(r"/models/[^/]+:\w+$")


@lru_cache(maxsize=64)
def names_model(path: str) -> bool:
    """Whether the path alone shows a call that generates or embeds."""
    return bool(_MODEL_IN_PATH.search(path))


@lru_cache(maxsize=64)
def may_name_model(path: str) -> bool:
    """Whether model calls go to such a path, as other services' requests may too."""
    return bool(_MODEL_IN_BODY.search(path)) or format_of(path) == "cohere"


@lru_cache(maxsize=64)
def counts_tokens(path: str) -> bool:
    """Whether a request only measures a prompt. That is no model call, and is harmless beside a live one."""
    return "oken" in path and bool(_COUNTS_TOKENS.search(path))


def compacts(path: str) -> bool:
    """Whether a request has a model shorten a history. It decides nothing, and is paid for."""
    return path.endswith("/responses/compact")


def is_model_endpoint(path: str, body: bytes) -> bool:
    """Whether a request may go to a provider, so that its origin plays no part in matching.

    Tapes depend on this rule. It does not say what a model call is: `model_calls` does.
    """
    if names_model(path) or _MODEL_SERVICE.search(path):
        return True
    return may_name_model(path) and format_of(path) != "cohere" and b'"model"' in body


_FORMAT_OF_PATH = (
    (r"/(embeddings|embed)/?$|embedcontents?$|/model/.*embed.*/invoke$", "embeddings"),
    (r"/(responses|realtime)/?$", "responses"),
    (r"^/xai_api\.chat/", "xai"),
    (r"/messages/?$|/anthropic/.*rawpredict$", "anthropic"),
    (r"generatecontent$", "gemini"),
    (r"/interactions$", "interactions"),
    (r"/converse(-stream)?$", "converse"),
    (r"/invoke[\w-]*$", "invoke"),
    (r"/api/(chat|generate)/?$", "ollama"),
    (r"/v[12]/chat/?$", "cohere"),
    (r"/completions/?$|rawpredict$", "openai"),
)


@lru_cache(maxsize=64)
def host_of(url: str) -> str:
    """With its port, and without a user or a password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def reply_fetched_from(url: str) -> str | None:
    """The id of the model's reply that a request polls, reads again, cancels or deletes."""
    found = _OF_A_REPLY.search(url)
    return None if found is None or found[1] in ("compact", "input_tokens") else found[1] or found[2]


def model_span(path: str) -> slice | None:
    """Where a path names its model, still quoted."""
    found = re.search(_NAME_IN_PATH, path)
    return slice(*found.span(found.lastindex or 0)) if found else None


def model_in(url: str) -> str | None:
    path = urlsplit(url).path
    return unquote(path[span]) if (span := model_span(path)) else None


@lru_cache(maxsize=64)
def requested_in(url: str, named: str) -> str | None:
    """The model that a request asks for, given what its body names. Google's gRPC names the path of a resource."""
    is_a_resource = url.startswith("grpc:") and urlsplit(url).path.startswith("/google.")
    return (named.rpartition("/")[2] if is_a_resource else named) or model_in(url)


@lru_cache(maxsize=64)
def format_of(path: str) -> str | None:
    """The wire format that a request to this path is written in."""
    return next((name for pattern, name in _FORMAT_OF_PATH if re.search(pattern, path.lower())), None)
