"""Tells model calls from other HTTP requests."""

import re

_MODEL_IN_PATH = re.compile(
    r"/models/[^/]+:\w+$|/model/.+/(converse|invoke)[\w-]*$|/deployments/[^/]+/(chat/completions|completions|embeddings)$"
)
_MODEL_IN_BODY = re.compile(r"/(completions|responses|embeddings|v1/messages|api/(chat|generate|embed))$")


def is_model_call(path: str, body: bytes) -> bool:
    return bool(_MODEL_IN_PATH.search(path) or (_MODEL_IN_BODY.search(path) and b'"model"' in body))
