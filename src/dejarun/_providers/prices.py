"""What model calls cost, in US dollars: by a team's own prices, else by the data that `genai-prices` bundles."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from dejarun import _settings
from dejarun._errors import DejarunError
from dejarun._providers.parts import Json
from dejarun._settings import Rates

BYTES_PER_TOKEN = 4  # for a call whose tokens were not counted
_THEIR_PROVIDERS = {"gemini": "google", "vertex": "google", "vertex_ai": "google", "bedrock": "aws", "xai": "x-ai"}
_THEIR_UNITS = {"reasoning_tokens": "output_reasoning_tokens"}
_UNITS = (
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens",
    "reasoning_tokens", "input_audio_tokens", "output_audio_tokens", "web_searches",
)  # fmt: skip
_MAKERS = ("openai", "anthropic", "google")  # whose formats a gateway speaks, for the models of any of them
_ON_AWS = re.compile(r"([a-z-]+\.)?(amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.")
_SAMPLE = 1000  # tokens, few enough to be in any model's first tier


class UnknownPrice(DejarunError):
    """`--max-usd` was given for a model whose calls cannot be priced."""

    def __init__(self, model: str | None) -> None:
        how = "Install dejarun with its extra `prices`, or give" if find_spec("genai_prices") is None else "Give"
        super().__init__(
            f"--max-usd needs the price of {model or 'the model'}, which is not known. {how} it under [tool.dejarun], "
            f'in dollars for a million tokens: prices = {{ "{model or "NAME"}" = {{ input = 1.0, output = 4.0 }} }}'
        )


class Prices:
    def __init__(self, settings: _settings.Settings) -> None:
        self._own = sorted(settings.prices, key=lambda pair: ("*" in pair[0], -len(pair[0])))
        self.has_own = bool(self._own)

    def usd(
        self, provider: str, model: str | None, requested_model: str | None, usage: Json, when: datetime | None = None
    ) -> float | None:
        """What a call cost at a time, or today. A snapshot that is not known has the requested model's price."""
        if not is_counted(usage):
            return None
        names = [name.removeprefix("models/") for name in (model, requested_model) if name]
        for name in names:
            spellings = (name.lower(), f"{provider}:{name}".lower())
            for glob, rates in self._own:
                if any(fnmatchcase(each, glob.lower()) for each in spellings):
                    return rates.usd(usage)
        known = (_bundled(provider, name, usage, when) for name in names)
        return next((price for price in known if price is not None), None)

    def rates(self, provider: str, model: str | None, prompt_tokens: int = 0) -> Rates | None:
        """Today's prices of a model, which may be named as `PROVIDER:NAME`. Some rise with the size of the prompt."""
        from dejarun._providers import translation

        if target := translation.parse(model or "", takes_tags=True):
            provider, model = target.provider, target.model
        size = max(prompt_tokens, _SAMPLE)
        asked = {"input_tokens": size, "output_tokens": 0}
        units = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
        found = [self.usd(provider, model, None, asked | {unit: size}) for unit in units]
        if None in found:
            return None
        prompt, with_reply, *cached = ((price or 0) * 1e6 / size for price in found)
        return Rates(*(round(rate, 9) for rate in (prompt, with_reply - prompt, *cached)))


def of_this_project() -> Prices:
    return _of(_settings.find_project())


@cache
def _of(project: str) -> Prices:
    return Prices(_settings.load(project))


def total(prices: Iterable[float | None]) -> float | None:
    """A sum, which is unknown if any part is."""
    known = list(prices)
    return None if None in known else sum(filter(None, known), 0.0)


def is_counted(usage: Json) -> bool:
    """Whether a call's tokens are known. A gateway that does not count them may say 0 for both sides."""
    counts = usage.get("input_tokens"), usage.get("output_tokens")
    return None not in counts and any(counts)


def counted_or_guessed(usage: Json, asked: int, said: int) -> Json:
    """A call's usage. Where the provider gave no count, it is guessed from the bytes that were `asked` and `said`."""
    guessed = {"input_tokens": asked // BYTES_PER_TOKEN, "output_tokens": said // BYTES_PER_TOKEN}
    return usage if is_counted(usage) else usage | {unit: usage.get(unit) or n for unit, n in guessed.items()}


def _bundled(provider: str, name: str, usage: Json, when: datetime | None) -> float | None:
    if (library := _library()) is None or (listing := _listing(provider, name)) is None:
        return None
    maker, name = listing
    units = {_THEIR_UNITS.get(unit, unit): tokens for unit in _UNITS if (tokens := usage.get(unit))}
    with suppress(ValueError, TypeError):  # the counts do not add up
        price = library.calc_price(library.Usage(**units), name, provider_id=maker, genai_request_timestamp=when)
        return float(price.total_price)
    return None


@lru_cache(maxsize=256)
def _listing(provider: str, name: str) -> tuple[str, str] | None:
    """The provider in whose list a model is, and its name there.

    A step at a host that we do not know is named after its wire format. That may be a gateway, so the model is looked
    for at the provider that its name begins with, and at the makers. That a model is free there says nothing here.
    """
    own = _THEIR_PROVIDERS.get(provider, provider)
    name = name.rpartition("/models/")[2] if own == "google" else name
    if own not in (*_MAKERS, "unknown", ""):
        return (own, name) if _sample_price(own, name) is not None else None
    prefix, slash, rest = name.partition("/")
    places = [(_THEIR_PROVIDERS.get(prefix, prefix), rest)] if slash else [("aws", name)] * bool(_ON_AWS.match(name))
    places += [(maker, name) for maker in (own, *_MAKERS)]
    for place in places:
        if (price := _sample_price(*place)) or (price == 0 and place == (own, name)):
            return place
    return None


def _sample_price(maker: str, name: str) -> float | None:
    with suppress(LookupError, ValueError):
        usage = _library().Usage(input_tokens=_SAMPLE)
        return float(_library().calc_price(usage, name, provider_id=maker).total_price)
    return None


@cache
def _library() -> Any:
    try:
        import genai_prices
    except ImportError:
        return None
    return genai_prices
