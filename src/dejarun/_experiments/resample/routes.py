"""Where a prompt is sent, and with which key. A tape can choose only among the providers' own hosts."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from dejarun._errors import DejarunError
from dejarun._providers.catalog import PROVIDERS
from dejarun._providers.endpoints import host_of


class Route(NamedTuple):
    base: str
    headers: dict[str, str]
    key: str = ""


def home_of(provider: str) -> str:
    """The address of a provider that a trace names, or an empty string."""
    return PROVIDERS[provider].home if provider in PROVIDERS else ""


def _host(url: str) -> str:
    return host_of(url).replace("localhost:", "127.0.0.1:")


def _first(names: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, str]:
    return next(((name, value) for name in names if (value := environment.get(name, "").strip())), ("", ""))


def check_base(source: str, base: str) -> None:
    try:
        address = urlsplit(base)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\s?#@]", base):
        raise DejarunError(f"{source} is no base URL. Write it as in http://localhost:8080/v1, with no query or login.")


def route(kind: str, recorded: str, had_key: bool, base_url: str | None, environment: Mapping[str, str]) -> Route:
    """Raises `DejarunError` if the caller has given no address, or no key where one is needed.

    Args:
        kind: A wire format, or `azure`.
        recorded: The URL that the call went to.
        had_key: Whether it carried a key.
    """
    service = PROVIDERS["bedrock" if kind == "converse" else kind]
    if kind == "converse" and re.fullmatch(service.hosts, _host(base_url or recorded)):
        service = service._replace(home=f"https://{_host(base_url or recorded)}")
    source, base = ("--base-url", base_url) if base_url else _first(service.bases, environment)
    if source == "OLLAMA_HOST" and "://" not in base:
        base = f"http://{base}" + ("" if ":" in base else ":11434")
    if base:
        check_base(source, base)
    like_openai = (each for each in PROVIDERS.values() if each.format == "openai" and each.home and not each.bases)
    for other in like_openai if kind == "openai" else ():
        has_key = bool(_first(other.keys, environment)[1])
        if _host(other.home) == _host(base_url or recorded) and (has_key or not base):
            service, base = other, base_url or ""
    if not base:
        if not service.home or _host(service.home) != _host(recorded):
            went = f"it went to {_host(recorded)}, which only the tape names" if recorded else "its provider is unknown"
            raise DejarunError(f"{went}. Give the address to use with --base-url, or in {service.bases[0]}.")
        base = service.home
    name, key = _first(service.keys, environment)
    if not key and service.keys and (_host(base) == _host(service.home) or (had_key and not base_url)):
        raise DejarunError(
            f"it needs {service.keys[0]}, which is not set. A tape holds no keys: export it, and try again."
        )
    if not (key.isascii() and key.isprintable()):
        raise DejarunError(f"{name} holds characters that no key has. Set it again.")
    base = base.rstrip("/")
    if base_url and kind == "openai" and not urlsplit(base).path:
        base += "/v1"
    elif kind != "openai":
        base = re.sub(r"/(openai|v1|v1beta)$", "", base)
    is_bearer = service.header == "Authorization" or name.endswith("_AUTH_TOKEN")
    headers = {} if not key else {"Authorization": f"Bearer {key}"} if is_bearer else {service.header: key}
    if service is PROVIDERS["openai"]:
        for header, variable in (("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID")):
            if value := environment.get(variable, "").strip():
                headers[header] = value
    return Route(base, headers, key)
