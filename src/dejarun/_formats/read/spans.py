"""Spans out of their containers: OTLP JSON, Tempo, Jaeger, Zipkin, Phoenix and the SDK's console exporter."""

import re
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isnan

from dejarun._formats.read.coerce import as_text, instant, integer, parsed
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_CONTAINERS = (
    "resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "instrumentationLibrarySpans", "spans",
    "resourceLogs", "resource_logs", "scopeLogs", "scope_logs", "logRecords", "log_records", "logs",
    "data", "trace", "traces", "result", "edges", "node", "project",
)  # fmt: skip
_NAMESPACES = ("gen_ai", "llm", "openinference", "input", "output", "tool", "embedding", "session", "user")
_PHOENIX_KINDS = ("LLM", "TOOL", "EMBEDDING", "CHAIN", "AGENT", "RETRIEVER", "RERANKER", "GUARDRAIL", "EVALUATOR")
_SPAN_ID = ("spanId", "span_id", "spanID", "context.span_id")
_TRACE_ID = ("traceId", "trace_id", "traceID", "context.trace_id")
_PARENT_ID = ("parentSpanId", "parent_span_id", "parentSpanID", "parent_id", "parentId")
_START = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "timestamp")
_END = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")


@dataclass(eq=False)
class Span:
    """Ids are hex, and times microseconds. An event is its name, and its attributes with its body.

    `usage` is for a source that keeps it beside the attributes. `sources` and `excused` are as for a `Run`.
    """

    trace: str
    id: str
    parent: str
    name: str
    started: int | None
    ended: int | None
    attributes: dict[str, Data]
    events: list[tuple[str, dict[str, Data]]] = field(default_factory=list)
    error: dict[str, Data] | None = None
    dropped: bool = False
    labels: dict[str, Data] = field(default_factory=dict)
    usage: dict[str, Data] | None = None
    sources: list[Data] = field(default_factory=list)
    excused: list[Data] = field(default_factory=list)

    def get(self, *names: str) -> Data:
        """The first of these attributes that is set. One that was flattened, as in `name.0.role`, is rebuilt."""
        for name in names:
            if (value := self.attributes.get(name)) is not None:
                return value
            if below := self.below(name):
                return _unflatten(below)
        return None

    def below(self, prefix: str) -> dict[str, Data]:
        prefix += "."
        return {key[len(prefix) :]: value for key, value in self.attributes.items() if key.startswith(prefix)}


def _unflatten(flat: dict[str, Data]) -> Data:
    groups: dict[str, dict[str, Data]] = {}
    for key, value in flat.items():
        head, _, rest = key.partition(".")
        groups.setdefault(head, {})[rest] = value
    tree = {head: group[""] if "" in group else _unflatten(group) for head, group in groups.items()}
    return [tree[key] for key in sorted(tree, key=int)] if all(key.isdecimal() for key in tree) else tree


def _flatten(key: str, value: Data) -> Iterator[tuple[str, Data]]:
    is_shallow = key.count(".") < 2 or key.endswith("_details")
    if isinstance(value, dict) and is_shallow and not key.endswith((".value", "parameters")):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}", inner)
    elif isinstance(value, list):
        yield key, _rebuilt(value)
    else:
        yield key, value


def _rebuilt(items: list[Data]) -> list[Data]:
    """Objects whose keys are dotted paths, as trees. Phoenix has such lists within such lists."""

    def tree(item: dict[str, Data]) -> Data:
        lists = {key: _rebuilt(value) for key, value in item.items() if "." in key and isinstance(value, list)}
        return _unflatten(item | lists)

    return [tree(item) if isinstance(item, dict) and item else item for item in items]


def attributes_of(saved: Data) -> dict[str, Data]:
    saved = parsed(saved)
    if isinstance(saved, list):
        return {as_text(first(pair, "key")): _value(first(pair, "value")) for pair in saved}
    found: dict[str, Data] = {}
    for key, value in mapping(saved).items():
        found.update(_flatten(key, value) if key in _NAMESPACES else [(key, value)])
    return found


def _value(value: Data) -> Data:
    """What an OTLP `AnyValue` holds. Anything else is returned as it is."""
    if not isinstance(value, dict) or len(value) != 1:
        return None if value == {} else value
    [(kind, inner)] = value.items()
    match kind.replace("_v", "V"):
        case "stringValue" | "boolValue" | "bytesValue":
            return inner
        case "intValue":
            return integer(inner)
        case "doubleValue":
            return float(inner)
        case "arrayValue":
            return [_value(item) for item in listed(first(inner, "values"))]
        case "kvlistValue":
            return attributes_of(listed(first(inner, "values")))
    return value


def _hex(value: Data) -> str:
    text = as_text(value).removeprefix("0x")
    if re.fullmatch(r"[\w+/-]{11}=|[\w+/-]{22}==", text, re.ASCII):
        text = b64decode(text.replace("-", "+").replace("_", "/")).hex()
    return text.lower() if text.strip("0") else ""


def _ids(item: dict[str, Data]) -> tuple[str, str]:
    ids = item | mapping(first(item, "context", "spanContext"))
    return _hex(first(ids, *_TRACE_ID)), _hex(first(ids, *_SPAN_ID, "id"))


def _rows(document: Data) -> Data:
    """The rows of a data frame that pandas wrote by columns, as it does by default. Anything else stays as it is."""
    columns = mapping(document)
    if not isinstance(columns.get("context.trace_id"), dict):
        return document
    return [
        {"context.span_id": row} | {name: mapping(column).get(row) for name, column in columns.items()}
        for row in columns["context.trace_id"]
    ]


def _items(node: Data) -> Iterator[dict[str, Data]]:
    """Every span and log record in the document."""
    for item in listed(node):
        if isinstance(item, list):
            yield from _items(item)
        elif _is_span(item) or _event_name(item):
            yield item
            yield from _items(first(item, "child_spans", "children"))
        else:
            for name in _CONTAINERS:
                yield from _items(first(item, name))


def _is_span(item: Data) -> bool:
    if first(item, "name", "operationName") is None or "body" in item:
        return False
    trace, span = _ids(item)
    return bool(span and (trace or first(item, *_SPAN_ID)) and first(item, *_START, "attributes") is not None)


def _event_name(item: Data) -> str:
    name = first(item, "eventName", "event_name") or attributes_of(first(item, "attributes")).get("event.name")
    return name if isinstance(name, str) and name.startswith("gen_ai.") else ""


def _event(item: dict[str, Data]) -> tuple[str, dict[str, Data]]:
    fields = attributes_of(first(item, "attributes", "fields"))
    name = _event_name(item) or as_text(item.get("name") or fields.get("event"))
    body = _value(item.get("body")) or fields.get("gen_ai.event.content")
    return name, fields | mapping(parsed(body))


def _span(item: dict[str, Data]) -> Span:
    # A data frame has NaN in its empty cells.
    cells = {key: value for key, value in item.items() if not (isinstance(value, float) and isnan(value))}
    columns = {key.removeprefix("attributes."): value for key, value in cells.items() if key.startswith("attributes.")}
    attributes = attributes_of(first(item, "attributes", "span_attributes", "tags"))
    attributes.update(pair for key, value in columns.items() if value is not None for pair in _flatten(key, value))
    # Phoenix moves this attribute out to a field, which for other tools holds OpenTelemetry's own kind.
    if (kind := as_text(first(item, "span_kind", "spanKind")).upper()) in _PHOENIX_KINDS:
        attributes.setdefault("openinference.span.kind", kind)
    links = (link for link in listed(item.get("references")) if first(link, "refType") == "CHILD_OF")
    parent = first(cells, *_PARENT_ID) or first(next(links, None) or item.get("parentSpanContext"), *_SPAN_ID)
    started, ended = instant(first(item, *_START)), instant(first(item, *_END))
    if started and not ended and (duration := integer(item.get("duration"))) is not None:
        ended = started + duration
    span = Span(*_ids(item), _hex(parent), as_text(first(item, "name", "operationName")), started, ended, attributes)
    span.events = [_event(mapping(event)) for event in listed(first(item, "events", "span_events", "logs"))]
    span.sources = [item]
    span.dropped = any(integer(item.get(f"dropped{what}Count")) for what in ("Attributes", "Events"))

    status = item.get("status")
    code = (
        first(status, "code", "status_code")
        or first(item, "status_code", "statusCode")
        or attributes.get("otel.status_code")
    )
    failed = as_text(code or status).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")
    if failed or attributes.get("error") is True or attributes.get("error.type"):
        raised = next((fields for name, fields in reversed(span.events) if name == "exception"), {})
        message = first(status, "message", "description") or first(item, "status_message", "statusMessage")
        span.error = {
            "type": as_text(attributes.get("error.type") or raised.get("exception.type") or "Error"),
            "message": as_text(raised.get("exception.message") or message or attributes.get("otel.status_description")),
        }
    return span


def find(document: Data) -> list[Span]:
    """The document's spans, each once, with the GenAI log records that belong to them as events."""
    spans: dict[tuple[str, str], Span] = {}
    logs = []
    for item in _items(_rows(document)):
        if _is_span(item):
            spans[_ids(item)] = _span(item)
        else:
            logs.append(item)
    loose = 0
    for item in logs:
        name, fields = _event(item)
        trace, span_id = _ids(item)
        key = (trace, span_id or f"log {loose}")
        # With no span to go by, a call ends at its reply.
        loose += not span_id and not name.endswith(".message")
        if key not in spans:
            time = instant(first(item, "timeUnixNano", "timestamp", "observedTimeUnixNano"))
            spans[key] = Span(*key, "", name, time, time, {"gen_ai.operation.name": "chat"})
        spans[key].events.append((name, fields))
        spans[key].sources.append(item)
    return list(spans.values())
