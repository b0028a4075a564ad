"""Langfuse's exports and API replies. An observation is read as the span that it came from, or would have."""

from collections.abc import Iterator

from dejarun._formats.read import conventions, traces
from dejarun._formats.read.coerce import as_text, instant, integer, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import Run
from dejarun._formats.read.spans import Span, attributes_of
from dejarun._providers.parts import first, listed, mapping, total
from dejarun._values import Data

_TYPES = ("GENERATION", "SPAN", "EVENT", "TOOL", "AGENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_PARTS = {
    "cache_read_tokens": ("input_cached_tokens", "input_cache_read", "cache_read_input_tokens"),
    "cache_write_tokens": ("input_cache_creation", "cache_creation_input_tokens"),
    "reasoning_tokens": ("output_reasoning_tokens", "output_reasoning"),
}
_LABELS = ("name", "userId", "sessionId", "release", "version", "environment")


def read(document: Data) -> list[Run] | None:
    found = list(_spans(document, {}))
    if not found and any("observations" in mapping(item) for item in listed(first(document, "data") or document)):
        raise BadSource("it holds Langfuse traces without their observations. Export those too.")
    return traces.runs_of("langfuse", found) if found else None


def _spans(node: Data, trace: dict[str, Data]) -> Iterator[Span]:
    for item in map(mapping, listed(node)):
        if item.get("type") in _TYPES and first(item, "startTime", "start_time"):
            yield _span(item, trace)
        elif item.get("observations"):
            yield from _spans(item["observations"], mapping(item.get("trace")) or item)
        else:
            yield from _spans(first(item, "data", "traces", "trace"), trace)


def _input(value: Data) -> Data:
    """Langfuse's LangChain handler puts each tool's schema among the messages, as one of the role `tool`."""
    items = listed(parsed(value))
    schemas = [item for item in items if first(item, "role") == "tool" and first(item.get("content"), "function")]
    if not schemas:
        return value
    return {"messages": [item for item in items if item not in schemas], "tools": [item["content"] for item in schemas]}


def _span(item: dict[str, Data], trace: dict[str, Data]) -> Span:
    counts = [first(item, "usageDetails", "usage_details"), item.get("usage")]
    usage = mapping(parsed(counts[1])) | mapping(parsed(counts[0]))
    own = {
        "langfuse.observation.type": item["type"],
        "langfuse.observation.input": _input(item.get("input")),
        "langfuse.observation.output": item.get("output"),
        "langfuse.observation.model.name": first(item, "model", "providedModelName"),
        "langfuse.observation.model.parameters": first(item, "modelParameters", "model_parameters"),
    }
    span = Span(
        as_text(first(item, "traceId", "trace_id") or trace.get("id")),
        as_text(item.get("id")),
        as_text(first(item, "parentObservationId", "parent_observation_id")),
        as_text(item.get("name")),
        instant(first(item, "startTime", "start_time")),
        instant(first(item, "endTime", "end_time")),
        attributes_of(first(parsed(item.get("metadata")), "attributes")),
    )
    span.attributes |= {name: value for name, value in own.items() if value is not None}
    for side, older in (("input", "prompt"), ("output", "completion")):
        names = conventions.USAGE[f"{side}_tokens"]
        # Langfuse counts cached and reasoning tokens apart, under keys such as `input_cached_tokens`.
        apart = sum(
            integer(n) or 0 for key, n in usage.items() if key.startswith(f"{side}_") and key != f"{side}_tokens"
        )
        count = first(usage, f"{side}_tokens", f"{older}_tokens") or (integer(usage.get(side)) or 0) + apart
        if side == "input" and "input" in usage:  # as Anthropic names them, they are apart too
            count += total(usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")) or 0
        if first(span.attributes, *names) is None:
            span.attributes[names[0]] = count or first(item, f"{side}Usage", f"{older}Tokens") or None
    for name, keys in _PARTS.items():
        if first(span.attributes, *conventions.USAGE[name]) is None:
            span.attributes[conventions.USAGE[name][0]] = first(usage, *keys)
    span.sources = [item]
    if item.get("level") == "ERROR":
        span.error = {"type": "Error", "message": as_text(first(item, "statusMessage", "status_message"))}
    span.labels = {name: as_text(trace[name]) for name in _LABELS if trace.get(name)}
    return span
