"""Decides what a model call is. `show` and forks both ask here, so that they cannot disagree."""

import json

from dejarun._patterns import lazy
from dejarun._providers.endpoints import may_name_model, names_model

_PROMPT_FIELDS = ("messages", "contents", "input", "prompt")
_PROMPT_FIELD = lazy(rb'"(messages|contents|input|prompt)"\s*:')
_COUNTS_TOKENS = lazy(
    r"(/messages/count_tokens|/responses/input_tokens|/models/[^/]+(:|%3A)(count|compute)Tokens|/model/.+/count-tokens"
    r"|/models/count-tokens(:|%3A)rawPredict|^/google\.[\w.]+Service/CountTokens|^/xai_api\.Tokenize/TokenizeText)$"
)


def is_model_call(path: str, body: bytes, replies_as_model: bool | None) -> bool:
    """Whether a POST asks a model to generate or embed.

    Args:
        replies_as_model: Whether the endpoint's reply is in the layout of a model's. None if no reply is known.
    """
    if counts_tokens(path):
        return False
    if names_model(path):
        return replies_as_model is not False or not path.endswith(":predict")  # any model on Vertex: images, tables
    if replies_as_model is None:
        return may_name_model(path) and looks_like_a_prompt(body)
    return replies_as_model and (may_name_model(path) or bool(_PROMPT_FIELD.search(body)))


def looks_like_a_prompt(body: bytes) -> bool:
    """Whether a request's own fields hold a prompt, and name a model or a prompt that the provider keeps."""
    try:
        asked = json.loads(body)
    except (ValueError, RecursionError):
        return False
    if not isinstance(asked, dict) or not any(field in asked for field in _PROMPT_FIELDS):
        return False
    is_stored = isinstance(asked.get("prompt"), dict) and "id" in asked["prompt"]
    return is_stored or any(isinstance(asked.get(field), str) for field in ("model", "agent"))


def counts_tokens(path: str) -> bool:
    """Whether a request only measures a prompt. That is no model call, and is harmless beside a live one."""
    return "oken" in path and bool(_COUNTS_TOKENS.search(path))


def compacts(path: str) -> bool:
    """Whether a request has a model shorten a history. It decides nothing, and is paid for."""
    return path.endswith("/responses/compact")
