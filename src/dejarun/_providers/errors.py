"""How providers refuse a request: the pause that they ask for, and the layout of their errors."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from dejarun._providers.endpoints import format_of
from dejarun._providers.parts import Json

# By status: Anthropic's type, Google's status, and Bedrock's exception.
_NAMES = {
    400: ("invalid_request_error", "INVALID_ARGUMENT", "ValidationException"),
    401: ("authentication_error", "UNAUTHENTICATED", "UnrecognizedClientException"),
    402: ("billing_error", "FAILED_PRECONDITION", "AccessDeniedException"),
    403: ("permission_error", "PERMISSION_DENIED", "AccessDeniedException"),
    404: ("not_found_error", "NOT_FOUND", "ResourceNotFoundException"),
    408: ("timeout_error", "DEADLINE_EXCEEDED", "ModelTimeoutException"),
    413: ("request_too_large", "INVALID_ARGUMENT", "ValidationException"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED", "ThrottlingException"),
    500: ("api_error", "INTERNAL", "InternalServerException"),
    503: ("overloaded_error", "UNAVAILABLE", "ServiceUnavailableException"),
    504: ("timeout_error", "DEADLINE_EXCEEDED", "ModelTimeoutException"),
    529: ("overloaded_error", "UNAVAILABLE", "ServiceUnavailableException"),
}
_IN_THE_BODY = re.compile(rb'"retry_?delay"\s*:\s*"(\d+(?:\.\d+)?)s"', re.IGNORECASE)


def retry_after(headers: Iterable[Iterable[str]], body: bytes) -> float | None:
    """The seconds that a refusal asks to wait. Google says it in the body."""
    named = {name.lower(): value for name, value in map(tuple, headers)}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(named[name]) * unit) < 1e9:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        date = named["retry-after"]
        from email.utils import parsedate_to_datetime

        return max(0, parsedate_to_datetime(date).timestamp() - time.time())
    return float(found[1]) if (found := _IN_THE_BODY.search(body)) else None


def written(url: str, status: int, error: Json, provider: str, wait: float | None) -> tuple[list[list[str]], bytes]:
    """The headers and the body with which the provider at `url` would give an error that `provider` gave."""
    format = format_of(urlsplit(url).path)
    anthropics, googles, bedrocks = _NAMES.get(status) or _NAMES[400 if status < 500 else 500]
    kind, message = re.sub(r"^HTTP \d+ ?", "", error["type"]), f"{provider}: {error['message']}"
    body: Json = {"error": {"message": message, "type": anthropics, "param": None, "code": kind or None}}
    if format == "anthropic":
        body = {"type": "error", "error": {"type": anthropics, "message": message}}
    elif format in ("gemini", "interactions"):
        retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{wait or 0:g}s"}
        body = {"error": {"code": status, "message": message, "status": googles, "details": [retry] * bool(wait)}}
    elif format == "ollama":
        body = {"error": message}
    elif format in ("converse", "invoke", "cohere"):
        body = {"message": message}
    return [["x-amzn-errortype", bedrocks]] * (format in ("converse", "invoke")), json.dumps(body).encode()
