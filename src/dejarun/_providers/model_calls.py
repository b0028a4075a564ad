"""Decides what a model call is. `show` and forks both ask here, so that they cannot disagree."""

import json

from dejarun._patterns import lazy
from dejarun._providers.endpoints import counts_tokens, may_name_model, names_model

_PROMPT_FIELDS = ("messages", "contents", "input", "prompt")
_PROMPT_FIELD = lazy(rb'"(messages|contents|input|prompt)"\s*:')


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
