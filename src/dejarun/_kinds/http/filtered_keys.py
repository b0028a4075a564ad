"""Makes a request match a cassette's, from which the other recorder removed its keys, or in which it masked them."""

from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from dejarun._patterns import lazy
from dejarun._redaction import secret_names
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._redaction.redactor import Redactor

_MASK_IN_PATH = lazy(r"(?i)(?:<|%3C)[\w-]*(?:key|token|secret|filtered|redacted)[\w-]*(?:>|%3E)")
_MASK = lazy(r"(?i)[<\[{].*[>\]}]|[x*]*|.*(filtered|redacted|scrubbed|masked|hidden|dummy|fake|placeholder|api.?key).*")


def is_key(redactor: Redactor, name: str, value: Any) -> bool:
    """Whether a field of a redacted request holds a key, or a mask for one. Under `key` or `token` it may be data."""
    if not isinstance(value, str) or not (name.lower() == "key" or redactor.is_secret_name(name)):
        return False
    return secret_names.strength(name) >= secret_names.STRONG or has_placeholder(value) or bool(_MASK.fullmatch(value))


def path_with_placeholders(path: str) -> str:
    return _MASK_IN_PATH.sub("REDACTED", path)


def body_without_keys(redactor: Redactor, body: Any) -> Any:
    """A parsed JSON body, or a form, without the fields that hold keys."""
    if isinstance(body, dict):
        kept = ((name, value) for name, value in body.items() if not is_key(redactor, name, value))
        return {name: body_without_keys(redactor, value) for name, value in kept}
    if isinstance(body, bytes) and body:
        with suppress(ValueError):
            fields = parse_qsl(body.decode("ascii"), keep_blank_values=True, strict_parsing=True, errors="strict")
            return [field for field in fields if not is_key(redactor, *field)] or b""
    return body
