"""A call's model, tokens and finish reason, wherever a log keeps them, with the meaning that a recording gives them."""

from collections.abc import Iterator

from dejarun._formats.read.coerce import as_text
from dejarun._providers import parts
from dejarun._providers.formats import anthropic, bedrock_converse, gemini, openai_chat, openai_responses
from dejarun._providers.parts import count, first, listed, mapping, string, total
from dejarun._values import Data

_HOLDERS = (
    "generations", "choices", "message", "kwargs", "data", "response_metadata", "generation_info", "llm_output",
    "llmOutput", "metadata", "extra", "response", "raw",
)  # fmt: skip
_USAGE = ("usage_metadata", "usageMetadata", "usage", "token_usage", "tokenUsage", "tokens")


def of(saved: Data) -> dict[str, Data]:
    """Those of `model`, `usage` and `finish_reason` that a message or a response holds."""
    found: dict[str, Data] = {}
    for holder in _holders(saved, 4):
        own = {
            "model": string(first(holder, "model", "model_name", "modelVersion", "model_version", "modelId")),
            "usage": next(filter(None, (usage(holder.get(name)) for name in _USAGE)), None),
            "finish_reason": as_text(first(holder, "finish_reason", "stop_reason", "finishReason", "stopReason")),
        }
        found = {key: value for key, value in own.items() if value} | found
    return found


def _holders(saved: Data, depth: int) -> Iterator[dict[str, Data]]:
    while isinstance(saved, list) and saved:
        saved = saved[0]
    if isinstance(saved, dict):
        yield saved
        for name in _HOLDERS if depth else ():
            yield from _holders(saved.get(name), depth - 1)


def usage(saved: Data) -> dict[str, Data] | None:
    """Token counts in any provider's or framework's layout, or None if it has none."""
    used = {parts.snake(name): value for name, value in mapping(saved).items() if value is not None}
    if "prompt_token_count" in used:
        found = gemini.reply([{"usageMetadata": saved}]).usage
    elif "prompt_tokens" in used:
        found = openai_chat.reply([{"usage": used}]).usage
    elif "input_tokens_details" in used:
        found = openai_responses.reply([{"usage": used}]).usage
    elif "inputTokens" in mapping(saved) and used.keys() & {"cache_read_input_tokens", "cache_write_input_tokens"}:
        found = bedrock_converse.reply([{"usage": saved}]).usage
    elif used.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"}:
        found = anthropic.reply([{"usage": used}]).usage
    else:
        found = _of_a_framework(used)
    return None if found["input_tokens"] is None and found["output_tokens"] is None else found


def _of_a_framework(used: dict[str, Data]) -> dict[str, Data]:
    """LangChain's, Codex's, Inspect's and the Vercel AI SDK's names."""
    of_input, of_output = mapping(used.get("input_token_details")), mapping(used.get("output_token_details"))
    for_an_hour = of_input.get("ephemeral_1h_input_tokens")
    written = of_input.get("cache_creation") or total(of_input.get("ephemeral_5m_input_tokens"), for_an_hour)
    counts = {
        "input_tokens": first(used, "input_tokens", "input"),
        "output_tokens": first(used, "output_tokens", "output"),
        "cache_read_tokens": of_input.get("cache_read")
        or first(used, "cached_input_tokens", "input_tokens_cache_read", "cache_read_tokens", "cache_read", "cached"),
        "cache_write_tokens": written
        or first(used, "cache_write_input_tokens", "input_tokens_cache_write", "cache_write_tokens", "cache_write"),
        "cache_write_1h_tokens": for_an_hour,
        "reasoning_tokens": of_output.get("reasoning")
        or first(used, "reasoning_output_tokens", "reasoning_tokens", "thoughts"),
        "input_audio_tokens": of_input.get("audio"),
        "output_audio_tokens": of_output.get("audio"),
    }
    return inclusive(counts, first(used, "total_tokens", "total"))


def inclusive(counts: dict[str, Data], total_tokens: Data = None) -> dict[str, Data]:
    """Usage in which input includes cached tokens and output includes reasoning.

    Sources differ on that, even between versions. A part was counted apart if it is larger than its whole, or if the
    source's own total only adds up that way.
    """
    found = parts.usage(**counts)
    asked, said = found["input_tokens"], found["output_tokens"]
    cached = total(found.get("cache_read_tokens"), found.get("cache_write_tokens")) or 0
    thought = found.get("reasoning_tokens", 0)
    rest = (count(total_tokens) or 0) - (asked or 0) - (said or 0)
    if asked is not None and (cached > asked or rest in (cached, cached + thought)):
        found["input_tokens"] = asked + cached
    if said is not None and (thought > said or rest in (thought, cached + thought)):
        found["output_tokens"] = said + thought
    return found


def provider_and_model(name: Data) -> dict[str, Data]:
    """The fields for a requested model that may be written as `provider/model`."""
    provider, _, model = as_text(name).partition("/")
    provider = {"google": "gemini", "grok": "xai", "azureai": "azure"}.get(provider, provider)
    return {"provider": provider, "requested_model": model} if model else {"requested_model": as_text(name) or None}


def first_choice(output: Data) -> dict[str, Data]:
    return mapping(next(iter(listed(first(output, "choices"))), None))
