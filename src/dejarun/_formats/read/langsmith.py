"""LangSmith's runs, as its API, SDKs and exports give them: flat or nested. Each is read as a span."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from dejarun._formats.read import call_facts, traces
from dejarun._formats.read.coerce import as_text, instant, parsed
from dejarun._formats.read.runs import Run
from dejarun._formats.read.spans import Span
from dejarun._providers.parts import first, listed, mapping
from dejarun._values import Data

_CONTAINERS = ("runs", "run", "data", "traces", "trace", "post", "child_runs", "children")
_LONGEST_LITERAL = 100_000


def read(document: Data) -> list[Run] | None:
    updates = {as_text(first(each, "id")): each for each in listed(first(document, "patch"))}
    found = {span.id: span for span in _spans(document, "", updates)}
    for span in found.values():
        root = span
        for _ in found:  # a bound, as runs may form a circle
            if root.trace or root.parent not in found:
                break
            root = found[root.parent]
        span.trace = root.trace or root.parent or root.id
    return traces.runs_of("langsmith", list(found.values())) if found else None


def _spans(node: Data, parent: str, updates: dict[str, Data]) -> Iterator[Span]:
    for item in listed(node):
        if isinstance(item, list):
            yield from _spans(item, parent, updates)
            continue
        above = parent
        if isinstance(first(item, "run_type"), str) and item.keys() & {"inputs", "outputs", "start_time"}:
            update = mapping(updates.get(as_text(item.get("id"))))
            span = _span(item | {name: value for name, value in update.items() if value is not None}, parent)
            span.id, span.sources = span.id or f"run {id(item)}", [item]
            above = span.id
            yield span
        for name in _CONTAINERS:
            yield from _spans(first(item, name), above, updates)


def _span(run: dict[str, Data], parent: str) -> Span:
    extra = mapping(parsed(run.get("extra")))
    metadata = mapping(extra.get("metadata") or first(run, "metadata", "custom_metadata"))
    inputs, outputs = parsed(run.get("inputs")), parsed(run.get("outputs"))
    if list(mapping(outputs)) in (["output"], ["outputs"]):  # the SDK's wrapper around what is no object
        outputs = first(outputs, "output", "outputs")
    kind = run["run_type"].lower().replace("chat_model", "llm")
    attributes = {"openinference.span.kind": kind, "input.value": inputs, "output.value": outputs}
    if kind == "tool":
        attributes |= {"input.value": _arguments(inputs), "tool_call.id": extra.get("tool_call_id")}
    else:
        given = mapping(extra.get("invocation_params")) or (inputs if first(inputs, "model") else {})
        attributes |= {
            "llm.invocation_parameters": {k: v for k, v in given.items() if v is not None and not k.startswith("_")},
            "llm.provider": metadata.get("ls_provider"),
            "gen_ai.request.model": metadata.get("ls_model_name") or first(given, "model", "model_name"),
        }
    span = Span(
        as_text(run.get("trace_id")),
        as_text(first(run, "id", "run_id")),
        as_text(run.get("parent_run_id")) or parent,
        as_text(run.get("name")),
        instant(run.get("start_time")),
        instant(run.get("end_time")),
        {name: value for name, value in attributes.items() if value is not None and value != {}},
    )
    span.usage = call_facts.of(outputs).get("usage") or call_facts.of(metadata).get("usage") or _counted(run)
    if run.get("error"):
        span.error = {"type": "Error", "message": as_text(run["error"])}
    labels = {"project": run.get("session_name"), "thread_id": first(metadata, "thread_id", "session_id")}
    span.labels = {name: as_text(value) for name, value in labels.items() if value}
    span.excused = [run.get("serialized"), run.get("events"), extra.get("runtime")]
    if kind == "tool":
        span.excused.append(run.get("inputs"))  # they are kept whole, in another spelling
    return span


def _counted(run: dict[str, Data]) -> dict[str, Data] | None:
    """The counts that the server adds to a run. It gives zeros where it has none."""
    run = run | mapping(run.get("token_usage"))
    counts = {
        "input_tokens": run.get("prompt_tokens"),
        "output_tokens": run.get("completion_tokens"),
        "input_token_details": run.get("prompt_token_details"),
        "output_token_details": run.get("completion_token_details"),
    }
    return call_facts.usage(counts) if any(counts.values()) else None


def _arguments(inputs: Data) -> Data:
    """LangChain logs a tool's arguments as `{"input": TEXT}`, where the text is JSON or a Python literal."""
    text = inputs["input"] if list(mapping(inputs)) == ["input"] else None
    if isinstance(found := parsed(text), dict):
        return found
    if isinstance(text, str) and text.startswith("{'") and len(text) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parsed(as_text(dict(ast.literal_eval(text))))
    return inputs
