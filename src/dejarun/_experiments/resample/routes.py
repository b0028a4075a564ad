"""Where a prompt is sent, and with which key. A tape can choose only among the providers' own hosts."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from dejarun._errors import DejarunError
from dejarun._providers.catalog import PROVIDERS, is_providers_own
from dejarun._providers.endpoints import host_of
from dejarun._providers.translation.aws import Signer
from dejarun._providers.translation.targets import check_base

# Where the SDKs look for a key, if that is elsewhere or in another order than in the catalog.
_KEYS = {
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "azure": ("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),
    "ollama": ("OLLAMA_API_KEY",),
}
_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_CUSTOM_HEADERS = {"openai": "OPENAI", "azure": "OPENAI", "anthropic": "ANTHROPIC", "groq": "GROQ"}


class Route(NamedTuple):
    base: str
    headers: dict[str, str]
    key: str = ""
    signer: Signer | None = None


def home_of(provider: str) -> str:
    """The address of a provider that a trace names, or an empty string."""
    return PROVIDERS[provider].home if provider in PROVIDERS else ""


def _host(url: str) -> str:
    return host_of(url).replace("localhost:", "127.0.0.1:")


def _first(names: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, str]:
    return next(((name, value) for name in names if (value := environment.get(name, "").strip())), ("", ""))


def route(kind: str, recorded: str, key_header: str, base_url: str | None, environment: Mapping[str, str]) -> Route:
    """Raises `DejarunError` if the caller has given no address, or no key where one is needed.

    Args:
        kind: A wire format, or `azure`.
        recorded: The URL that the call went to.
        key_header: The header in which it carried a key, if it did.
    """
    provider, base = _address(kind, recorded, base_url, environment)
    service = PROVIDERS[provider]
    provider = key_owner(provider, base, environment)
    keys = PROVIDERS[provider].keys
    name, key = _first(_KEYS.get(provider, keys), environment)
    signer = None
    if provider == "bedrock" and not key and environment.get("AWS_ACCESS_KEY_ID"):
        region = re.search(r"[a-z]{2}(-[a-z]+)+-\d(?=\.)", _host(base))
        named = _first(("AWS_REGION", "AWS_DEFAULT_REGION"), environment)[1]
        signer = Signer.of(environment, region[0] if region else named or "us-east-1")
    is_needed = is_providers_own(_host(base)) or (key_header and not base_url)
    if not (key or signer) and keys and is_needed and provider != "ollama":
        raise DejarunError(f"it needs {keys[0]}, which is not set. A tape holds no keys: export it, and try again.")
    if not (key.isascii() and key.isprintable()):
        raise DejarunError(f"{name} holds characters that no key has. Set it again.")
    base = base.rstrip("/")
    if base_url and kind == "openai" and not urlsplit(base).path:
        base += "/v1"
    elif kind != "openai":
        base = re.sub(r"/(openai|v1|v1beta)$", "", base)
    # Some versions of Anthropic's SDK send the key as a bearer token, and a gateway may take only that.
    is_bearer = service.header == "Authorization" or name.endswith("_TOKEN")
    is_bearer = is_bearer or (provider == "anthropic" and key_header == "authorization")
    headers = {} if not key else {"authorization": f"Bearer {key}"} if is_bearer else {service.header.lower(): key}
    return Route(base, headers | _headers_from(environment, provider), key, signer)


def key_owner(provider: str, base: str, environment: Mapping[str, str]) -> str:
    """Whose key goes to an address: that of the provider whose host it is, whatever format is spoken there.

    A caller who has pointed a provider's own variable at that host has put the host's key in that provider's too.
    """
    host, own_base = _host(base), _first(PROVIDERS[provider].bases, environment)[1]
    if own_base and _host(own_base) == host:
        return provider
    return next((name for name, each in PROVIDERS.items() if each.keys and re.fullmatch(each.hosts, host)), provider)


def _address(kind: str, recorded: str, base_url: str | None, environment: Mapping[str, str]) -> tuple[str, str]:
    """The provider to ask, and its base URL."""
    provider, host = "bedrock" if kind == "converse" else kind, _host(base_url or recorded)
    service = PROVIDERS[provider]
    bases = ("CO_API_URL",) if kind == "cohere" else service.bases
    source, base = ("--base-url", base_url) if base_url else _first(bases, environment)
    if source == "OLLAMA_HOST" and "://" not in base:
        name, slash, path = base.partition("/")
        port = "" if re.search(r":\d+$", name) else ":11434"
        base = f"http://{'127.0.0.1' * name.startswith(':')}{name}{port}{slash}{path}"
    if base:
        check_base(source, base)
    for name, other in PROVIDERS.items() if kind == "openai" else ():
        if name == "openai" or other.format != "openai" or not other.home:
            continue
        gateway = environment.get("GROQ_BASE_URL", "").strip() if name == "groq" else ""
        is_its = host == _host(other.home) or (gateway and host == _host(gateway))
        if is_its and (_first(other.keys, environment)[1] or not base):
            if gateway:
                check_base("GROQ_BASE_URL", gateway)
            return name, base_url or (f"{gateway.rstrip('/')}/openai/v1" if gateway else other.home)
    if base:
        return provider, base
    if kind in ("converse", "cohere") and re.fullmatch(service.hosts, host):
        return provider, f"https://{host}"
    if not service.home or _host(service.home) != host:
        went = f"it went to {host}, which only the tape names" if recorded else "its provider is unknown"
        raise DejarunError(f"{went}. Give the address to use with --base-url, or in {bases[0]}.")
    return provider, service.home


def _headers_from(environment: Mapping[str, str], provider: str) -> dict[str, str]:
    """The headers that the provider's SDK takes from variables."""
    named = _OPENAI_ACCOUNT.items() if provider == "openai" else ()
    headers = {header: value for header, variable in named if (value := environment.get(variable, "").strip())}
    if provider in _CUSTOM_HEADERS:
        lines = environment.get(f"{_CUSTOM_HEADERS[provider]}_CUSTOM_HEADERS", "").split("\n")
        pairs = (line.split(":", 1) for line in lines if ":" in line)
        headers |= {name.strip().lower(): value.strip() for name, value in pairs}
    return headers
