"""Sends a translated request with the standard library, so that nothing of the program's own client goes with it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from dejarun._errors import DejarunError
from dejarun._providers.translation.asking import Translated

_TIMEOUT = 600
_AUTHORITIES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")
_contexts: dict[str | None, Any] = {}  # loading certificates takes longer than most requests


class Unreachable(DejarunError):
    """No connection to the target could be made."""


def send(asking: Translated, environment: Mapping[str, str]) -> tuple[int, list[list[str]], bytes]:
    """The status, headers and body of the reply. One that is cut or late is given as a gateway would give it.

    It follows no redirect, which would take the key elsewhere.

    Raises:
        Unreachable: Nothing was sent.
    """
    import http.client
    import urllib.request

    address = urlsplit(asking.url)
    proxies = _proxies(environment)
    is_direct = urllib.request.proxy_bypass_environment(address.netloc, proxies)  # type: ignore[attr-defined]
    proxy = None if is_direct else proxies.get(address.scheme) or proxies.get("all")
    request = urllib.request.Request(asking.url, asking.body, asking.headers | {"User-Agent": "dejarun"})
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(urllib.request.ProxyHandler({address.scheme: proxy} if proxy else {}))
    try:
        if address.scheme == "https":
            opener.add_handler(urllib.request.HTTPSHandler(context=_context(environment)))
        with opener.open(request, timeout=_TIMEOUT) as response:
            return response.status, [list(pair) for pair in response.headers.items()], response.read()
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ConnectionResetError | BrokenPipeError | http.client.HTTPException) or (
            isinstance(error, TimeoutError)
        ):
            return (
                504 if isinstance(error, TimeoutError) else 502,
                [],
                f"no reply from {address.netloc}: {cause}".encode(),
            )
        raise Unreachable(
            f"{asking.target} cannot be reached at {address.scheme}://{address.netloc}: {cause}. "
            "Check that it is running, and the variable that holds its address."
        ) from None


def _proxies(environment: Mapping[str, str]) -> dict[str, str]:
    """By scheme, and `no`. A name in lower case counts before one in capitals."""
    names = sorted(name for name in environment if re.fullmatch(r"(?i)(https?|all|no)_proxy", name))
    return {name.lower().removesuffix("_proxy"): environment[name] for name in names if environment[name]}


def _context(environment: Mapping[str, str]) -> Any:
    import ssl

    file = next(filter(None, map(environment.get, _AUTHORITIES)), None)
    if file not in _contexts:
        context = ssl.create_default_context(cafile=file)
        if file is None and not any(map(os.path.exists, filter(None, ssl.get_default_verify_paths()[:2]))):
            with suppress(ImportError):  # a Python that has no certificates of its own, as on macOS
                context.load_verify_locations(import_module("certifi").where())
        _contexts[file] = context
    return _contexts[file]
