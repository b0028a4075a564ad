"""The one table of providers: their hosts, their wire formats, and the variables that hold their keys and addresses."""

import re
from functools import lru_cache
from typing import Any, NamedTuple


class Provider(NamedTuple):
    """A company or a server that answers model calls.

    Attributes:
        format: The wire format that it is asked in.
        marks: Parts of a host's name by which a step is labelled as this provider's. They vouch for nothing.
        hosts: An expression for its own hosts. A tape may send a live key to these, so it must match no name that a
            customer can register, as one can under `openai.azure.com` and `s3.amazonaws.com`.
        home: Its base URL, if all customers have the same.
        keys: The variables that hold its key.
        bases: The variables that give another base URL.
        header: Where the key is sent.
    """

    format: str
    marks: tuple[str, ...] = ()
    hosts: str = ""
    home: str = ""
    keys: tuple[str, ...] = ()
    bases: tuple[str, ...] = ()
    header: str = "Authorization"


def _at(home: str, *keys: str, mark: str = "", format: str = "openai", **more: Any) -> Provider:
    """A provider with one host, that of `home`."""
    host = home.split("/")[2]
    return Provider(format, (mark or host,), re.escape(host), home, keys, **more)


PROVIDERS = {
    "azure": Provider(
        "openai", ("openai.azure.com", "ai.azure.com", "cognitiveservices.azure.com"),
        keys=("AZURE_OPENAI_API_KEY",), bases=("AZURE_OPENAI_ENDPOINT",), header="api-key",
    ),
    "vertex": Provider("gemini", ("aiplatform.googleapis.com",), r"([\w-]+-)?aiplatform\.googleapis\.com"),
    "gemini": _at(
        "https://generativelanguage.googleapis.com", "GEMINI_API_KEY", "GOOGLE_API_KEY",
        format="gemini", bases=("GOOGLE_GEMINI_BASE_URL",), header="x-goog-api-key",
    ),
    "bedrock": Provider(
        "converse", ("bedrock",), r"bedrock-runtime\.[a-z]{2}(-[a-z]+)+-\d\.amazonaws\.com",
        keys=("AWS_BEARER_TOKEN_BEDROCK",), bases=("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"),
    ),
    "openai": _at("https://api.openai.com/v1", "OPENAI_API_KEY", bases=("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": _at(
        "https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN",
        format="anthropic", bases=("ANTHROPIC_BASE_URL",), header="x-api-key",
    ),
    "mistral": _at("https://api.mistral.ai/v1", "MISTRAL_API_KEY", mark="mistral.ai"),
    "groq": _at("https://api.groq.com/openai/v1", "GROQ_API_KEY", mark="groq.com"),
    "deepseek": _at("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", mark="deepseek.com"),
    "openrouter": _at("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "together": _at("https://api.together.xyz/v1", "TOGETHER_API_KEY", mark="api.together."),
    "xai": _at("https://api.x.ai/v1", "XAI_API_KEY"),
    "fireworks": _at("https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY", mark="fireworks.ai"),
    "cerebras": _at("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY", mark="cerebras.ai"),
    "perplexity": _at("https://api.perplexity.ai", "PERPLEXITY_API_KEY", mark="perplexity.ai"),
    "cohere": Provider(
        "openai", ("api.cohere.",), r"api\.cohere\.(ai|com)", "https://api.cohere.ai/compatibility/v1",
        ("CO_API_KEY", "COHERE_API_KEY"),
    ),
    "ollama": Provider("ollama", home="http://127.0.0.1:11434", bases=("OLLAMA_HOST",)),
}  # fmt: skip
# The variable without which each provider's SDK will not start.
REQUIRED_KEYS = frozenset(each.keys[0] for each in PROVIDERS.values() if each.home and each.keys)
_VENDORS = "|".join(key.partition("_")[0] for each in PROVIDERS.values() if each.hosts for key in each.keys)
# An expression for the variables that send an SDK elsewhere than to its default host.
BASE_URL_VARIABLES = rf"(?:{_VENDORS})_\w*(?:BASE_URL|API_BASE|ENDPOINT_URL\w*)|OLLAMA_HOST"


@lru_cache(maxsize=64)
def is_providers_own(host: str) -> bool:
    """Whether a host, with its port, belongs to a provider and cannot belong to anybody else."""
    return any(each.hosts and re.fullmatch(each.hosts, host) for each in PROVIDERS.values())
