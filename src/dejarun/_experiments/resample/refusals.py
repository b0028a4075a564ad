"""Reads a provider's error for what to do next: try again, pass on to another request, or ask that model no more.

The status alone does not tell. A bad key may be a 400, an expired file a 403, and an overload may come amid a 200.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from dejarun._experiments.resample.question import Question
from dejarun._providers import errors, rewrite

RETRIES, _RETRIES_WHEN_LIMITED = 2, 6
_LONGEST_WAIT = 600

_BAD_KEY = r"api_key_(invalid|expired)|api key (not valid|expired)|(incorrect|invalid)[ _]api[ _]key"
_NO_CREDIT = (
    r"insufficient[ _](quota|balance|credits)|credit[ _]balance|spend(ing)?[ _]limit|api usage limits"
    r"|billing_(error|hard_limit|not_active|disabled|unavailable)|available credits"
)
_NO_ACCESS = r"organization_on_hold|location is not supported|unsupported_region|region_not_supported"
_DAY_IS_SPENT = r'"quotaid": *"[^"]*perday'
_OF_THIS_REQUEST = r"request too large|flagged|moderation"
# What a provider keeps for a while, as its errors and as requests name it.
_STORED = r"(?<![a-z])(file|cached ?content|container|vector.store|item|interaction|thread)s?(?![a-z])"
_NAMES_STORED = rb'(?i)"(file_?(id|uri|url)|vector_store_ids|container|previous_\w+_id)"\s*:|"id": *"(rs|msg|fc)_'
_STATUS_IN_A_STREAM = {
    429: r"rate_limit|throttling|resource_exhausted|too_many_requests",
    500: r"overloaded|server_?(error|exception)|api_error|unavailable|timeout|^internal|modelstreamerror",
}
_DELAY = r"(?:try again|retry) (?:in|after) ((?:[\d.]+ ?(?:ms|[hms]))+)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Refusal(NamedTuple):
    """What an error calls for.

    Attributes:
        retries: How often a request that meets it is worth sending again.
        wait: The seconds that the provider asks for, if it says.
        is_rate_limit: Every call to that host should wait.
        lasting: Why no later call to that model would fare better, if that is so.
    """

    retries: int = 0
    wait: float | None = None
    is_rate_limit: bool = False
    lasting: str | None = None


def read(question: Question, status: int, headers: Mapping[str, str], body: bytes, error: str) -> Refusal:
    """`error` is what the reply's reader made of it, which is all that is used of a stream."""
    said = (error if status < 300 else body.decode(errors="replace")).lower()
    if status < 300:
        code = re.match(r"[45]\d\d\b", said)
        named = (each for each, words in _STATUS_IN_A_STREAM.items() if re.search(words, said))
        status = int(code[0]) if code else next(named, 400)
    if status < 500 and _is_of_this_request(question, status, said):
        return Refusal()
    if lasting := _lasting(question, status, said):
        return Refusal(lasting=lasting)
    is_passing = status >= 500 or status in (408, 409, 429)
    if not {"true": True, "false": False}.get(headers.get("x-should-retry", ""), is_passing):
        return Refusal()
    wait = errors.retry_after(headers.items(), body)
    wait = _wait_in_words(said) if wait is None else wait
    if wait is not None and wait > _LONGEST_WAIT:
        return Refusal(lasting=f"the provider asks for a pause of {wait:.0f} seconds")
    return Refusal(_RETRIES_WHEN_LIMITED if status == 429 else RETRIES, wait, status == 429)


def _is_of_this_request(question: Question, status: int, said: str) -> bool:
    """Whether it is refused for what it holds, though the status speaks of a key, a model or a rate."""
    is_gone = status in (400, 403, 404) and re.search(_STORED, said) and re.search(_NAMES_STORED, question.body)
    is_the_account = re.search(f"{_BAD_KEY}|{_NO_CREDIT}|model_not_found", said)
    return bool((is_gone or re.search(_OF_THIS_REQUEST, said)) and not is_the_account)


def _lasting(question: Question, status: int, said: str) -> str | None:
    if status >= 500:
        return None
    if status == 402 or re.search(_NO_CREDIT, said):
        return "the account has no credit left"
    if rewrite.is_unknown_model(status, said.encode()) or "model_not_found" in said:
        if question.is_pinned:
            return f"the provider does not offer {question.model}, the snapshot that was recorded. Choose with --model"
        return f"the provider does not offer {question.model}. Choose another with --model"
    if status in (401, 403) or re.search(_BAD_KEY, said):
        return "the provider refused the key" if question.key else "the provider wants a key"
    if re.search(_NO_ACCESS, said):
        return "the provider does not serve this account, or this region"
    if re.search(_DAY_IS_SPENT, said):
        return "the day's quota is used up"
    return f"no model is served at {question.url}" if status in (404, 405) or status < 400 else None


def _wait_in_words(said: str) -> float | None:
    """From a message such as "Please try again in 1m3.5s"."""
    spans = [re.findall(r"(\d+(?:\.\d+)?) ?(ms|[hms])", span) for span in re.findall(_DELAY, said)]
    return max((sum(float(number) * _SECONDS[unit] for number, unit in span) for span in spans), default=None)
