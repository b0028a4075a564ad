"""Reads `PROVIDER:NAME`, and finds that provider's address and key in the caller's environment."""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from dejarun._errors import DejarunError
from dejarun._providers import reading, rewrite
from dejarun._providers.catalog import PROVIDERS
from dejarun._providers.endpoints import format_of, host_of
from dejarun._providers.translation.aws import Signer

_SPELLINGS = {name: (name, each.format) for name, each in PROVIDERS.items()} | {
    "openai-chat": ("openai", "openai"),
    "openai-responses": ("openai", "responses"),
}
# What follows the colon in a plain name: Ollama's tags, OpenRouter's variants, OpenAI's old fine-tunes, and stages.
_TAG = re.compile(
    r"(\d[\w.]*|latest|instruct|text|chat|code|base|mini|small|medium|large|cloud|[veq]\d[\w.]*|fp16"
    r"|free|online|nitro|floor|beta|thinking|extended|ft"
    r"|prod|production|staging|stage|dev|test|stable|canary|preview|alpha|main|default|current|custom|tuned)(-[\w.-]+)?"
)
# A model's name has several words, and its tag has one. With a provider it is the other way round.
_NAME_AND_TAG = re.compile(r"[a-z]+([_-][a-z]+)+:(?!model$)[a-z]{2,}")
# No model is named much like these, whereas llama:latest and mixtral:8x7b are no slips.
_WITHOUT_MODELS = ("anthropic", "openai", "bedrock", "openrouter", "fireworks", "together", "cerebras")
_PATHS = {"openai": "/chat/completions", "responses": "/responses", "anthropic": "/v1/messages", "ollama": "/api/chat"}
# How the path of a request that counts or compacts a prompt ends, and that of the model call which it goes with.
_OF_AN_ERRAND = re.compile(r"(/count[_-]tokens|/input_tokens|/compact|countTokens)$")
_ERRANDS = {"/count-tokens": "/converse", "countTokens": "generateContent"}
_OPENAI_HEADERS = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


class Route(NamedTuple):
    """Where a target is asked, and with what. `signer` is for Bedrock without an API key."""

    url: str
    headers: dict[str, str]
    key: str = ""
    signer: Signer | None = None


class Target(NamedTuple):
    """A model at a provider.

    Attributes:
        prefix: What stood before the colon.
        provider: Its name in the catalog.
        format: The wire format that it is asked in.
    """

    prefix: str
    provider: str
    format: str
    model: str

    def __str__(self) -> str:
        return f"{self.prefix}:{self.model}"

    def is_spoken_in(self, url: str) -> bool:
        """Whether a model request is written as this provider takes it, whichever host it names."""
        address = urlsplit(url)
        format = format_of(_OF_AN_ERRAND.sub(lambda found: _ERRANDS.get(found[0], ""), address.path)) or ""
        if self.prefix != self.provider and format != self.format:
            return False
        if format == "invoke":  # each maker has a format of its own there
            return self.provider == "bedrock" and "anthropic." in address.path and "anthropic." in self.model
        if self.provider == "vertex" and (format == "anthropic") != (rewrite.family_of(self.model) == "anthropic"):
            return False
        return reading.provider_of(address.netloc, address.path, format) == self.provider

    def serves(self, url: str, environment: Mapping[str, str]) -> bool:
        """Whether a model request goes to this provider already, so that only its model has to change."""
        if not self.is_spoken_in(url):
            return False
        service = PROVIDERS[self.provider]
        if not url.startswith("http") or not (service.home or _first(service.bases, environment)[1]):
            return True  # the program alone knows the address
        there, here = (host_of(each).replace("localhost", "127.0.0.1") for each in (self._base(environment), url))
        return there == here

    def route(self, environment: Mapping[str, str]) -> Route:
        """Raises `DejarunError` if the caller has given no address, or no key where one is needed."""
        service, base = PROVIDERS[self.provider], self._base(environment)
        name, key = _first(service.keys, environment)
        if not (key.isascii() and key.isprintable()):
            raise DejarunError(f"{name} holds characters that no key has. Set it again.")
        headers = {"Content-Type": "application/json"}
        signer = None
        if key:
            is_bearer = service.header == "Authorization" or name.endswith("_AUTH_TOKEN")
            headers |= {"Authorization": f"Bearer {key}"} if is_bearer else {service.header: key}
        elif self.provider == "bedrock":
            signer = Signer.of(environment, _region(environment) or "us-east-1")
        elif self.provider != "ollama":
            raise DejarunError(
                f"{self} needs {service.keys[0]}, which is not set. Export it, and try again."
                + " For a server that takes no key, any value will do." * (base != service.home)
            )
        if self.format == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        if self.provider == "openai":
            headers |= {header: value for name, header in _OPENAI_HEADERS.items() if (value := environment.get(name))}
        model = quote(self.model.removeprefix("models/"), safe="")
        paths = {"gemini": f"/v1beta/models/{model}:generateContent", "converse": f"/model/{model}/converse"}
        return Route(base + (_PATHS | paths)[self.format], headers, key, signer)

    def _base(self, environment: Mapping[str, str]) -> str:
        service, upper = PROVIDERS[self.provider], self.provider.upper()
        if self.provider == "vertex":
            raise DejarunError(
                f"{self} works only for a program that asks Vertex itself, in that model's format, since no variable "
                "holds a key of Vertex's. Name the model's maker, as in gemini:NAME or anthropic:NAME."
            )
        names = service.bases or (f"{upper}_BASE_URL", f"{upper}_API_BASE")
        name, base = _first(names, environment)
        if not base:
            if self.provider == "bedrock" and (region := _region(environment)):
                return f"https://bedrock-runtime.{region}.amazonaws.com"
            if not service.home:
                wanted = "AWS_REGION" if self.provider == "bedrock" else names[0]
                raise DejarunError(f"{self} needs {wanted}, which is not set. Export it, and try again.")
            return service.home
        if name == "OLLAMA_HOST" and "://" not in base:
            base = f"http://{base}" + ("" if re.search(r":\d+/?$", base) else ":11434")
        check_base(name, base := base.rstrip("/"))
        if service.format != "openai":
            return re.sub(r"/(v1|v1beta)$", "", base)
        if self.provider == "azure":
            return re.sub(r"/openai(/v1)?$", "", base) + "/openai/v1"
        # OpenAI's SDK takes a base as it is. The others' add their own version to a bare host.
        return base if urlsplit(base).path or self.provider == "openai" else base + urlsplit(service.home).path


def parse(name: str, takes_tags: bool = False) -> Target | None:
    """The target that a model's name gives, or None if it names no provider.

    Args:
        takes_tags: The program's own models have a colon in their names, as Ollama's do. Any word may then stand
            before one, unless it looks like a provider's that was mistyped.

    Raises:
        DejarunError: It names a provider that is not known, or no model.
    """
    given, colon, model = name.strip().partition(":")
    prefix, is_tag = given.lower(), bool(_TAG.fullmatch(model))
    if not colon or prefix in ("ft", "arn") or (prefix == "mistral" and is_tag):  # Ollama has a mistral:7b
        return None
    if prefix in _SPELLINGS:
        if not model.strip():
            raise DejarunError(f"{name!r} names a provider and no model. Write {prefix}:NAME.")
        provider, format = _SPELLINGS[prefix]
        return Target(prefix, provider, format, model.strip())
    is_a_slip = difflib.get_close_matches(prefix, _WITHOUT_MODELS, 1, 0.8)
    if (is_tag and not is_a_slip) or not re.fullmatch(r"[a-z_-]*", prefix):
        return None
    close = difflib.get_close_matches(prefix, _SPELLINGS, 1, 0.75) or ["gemini"] * prefix.startswith("google")
    if (takes_tags or _NAME_AND_TAG.fullmatch(f"{prefix}:{model}")) and not close and not rewrite.family_of(model):
        return None
    guess = f"Did you mean {close[0]}:{model}? " if close else ""
    raise DejarunError(
        f"{name!r} names the provider {given!r}, which dejarun does not know. {guess}"
        f"The providers are {', '.join(sorted(_SPELLINGS))}. If the colon is part of the model's name, put its "
        f"provider first, as in openai:{name} or ollama:{name}."
    )


def _first(names: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, str]:
    return next(((name, value) for name in names if (value := environment.get(name, "").strip())), ("", ""))


def _region(environment: Mapping[str, str]) -> str:
    name, region = _first(("AWS_REGION", "AWS_DEFAULT_REGION"), environment)
    if not re.fullmatch(r"[a-z0-9-]*", region):
        raise DejarunError(f"{name} is no region. Write it as in us-east-1.")
    return region


def check_base(name: str, base: str) -> None:
    try:
        address = urlsplit(base)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\s?#@]", base):
        raise DejarunError(f"{name} is no base URL. Write it as in http://localhost:8080/v1, with no query or login.")
