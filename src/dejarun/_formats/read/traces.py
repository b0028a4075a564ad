"""Spans as runs: one run for each trace, and one step for each real call, however many spans report it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dejarun._analysis.labels import counted
from dejarun._formats.read import conventions, spans
from dejarun._formats.read.coerce import as_text, integer, parsed
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import ONLY_READABLE, Crossing, Run, model_step, tool_step
from dejarun._formats.read.spans import Span
from dejarun._formats.write import jsonl
from dejarun._providers.parts import mapping
from dejarun._tape.records import Fact
from dejarun._values import Data

_LABELS = ("gen_ai.conversation.id", "session.id", "user.id")


@dataclass(eq=False)
class _Call:
    """`outer` is the nearest call whose span encloses this one's. `own` is what our own export adds."""

    span: Span
    kind: str
    fields: dict[str, Data]
    own: dict[str, Data]
    outer: _Call | None = None

    @property
    def is_model(self) -> bool:
        return self.kind not in ("tool", "other")

    def ancestors(self) -> Iterator[_Call]:
        call = self.outer
        while call is not None:
            yield call
            call = call.outer

    def fill(self, other: _Call) -> None:
        """Take what another report of the same call has, and this one lacks."""
        self.fields |= {key: value for key, value in other.fields.items() if value and not self.fields.get(key)}


def read(document: Data) -> list[Run] | None:
    found = spans.find(document)
    # A chat record may have a name, a time and a trace id too.
    return runs_of("otel", found) if any(span.attributes or span.events or span.ended for span in found) else None


def runs_of(format: str, found: list[Span]) -> list[Run]:
    """Raises `BadSource` if no trace has a step."""
    traces: dict[str, list[Span]] = {}
    for span in found:
        traces.setdefault(span.trace, []).append(span)
    runs = [run for trace in traces.values() if (run := _run(format, trace))]
    if not runs:
        raise BadSource(
            f"it holds {counted(len(found), 'span')}, but no call of a model or a tool. Expected attributes such as "
            "`gen_ai.operation.name` or `openinference.span.kind`, Langfuse's GENERATION and TOOL, "
            "or LangSmith's llm and tool."
        )
    if empty := len(traces) - len(runs):
        for run in runs:
            run.lacks.append(f"Left out: {counted(empty, 'trace')} with no call of a model or a tool.")
    return runs


def _calls(trace: list[Span]) -> list[_Call]:
    calls: dict[str, _Call] = {}
    for span in trace:
        own = mapping(parsed(span.attributes.get("dejarun.step")))
        kind = conventions.kind(span) or ("other" if own else None)
        if kind is not None:
            fields = conventions.tool_fields(span) if kind == "tool" else conventions.model_fields(span)
            calls[span.id] = _Call(span, kind, fields, own)
    parents = {span.id: span.parent for span in trace}
    for call in calls.values():
        above, seen = call.span.parent, {call.span.id}
        while above in parents and above not in seen:
            seen.add(above)
            call.outer = call.outer or calls.get(above)
            above = parents[above]
        if above in seen:
            raise BadSource(f"the span {above} is its own ancestor.")
    return list(calls.values())


def _real(calls: list[_Call]) -> list[_Call]:
    """The calls in order, without those that only wrap or repeat another."""
    inner: dict[_Call, list[_Call]] = {}
    for call in calls:
        if call.outer is not None and not call.own and _repeats(call, call.outer):
            inner.setdefault(call.outer, []).append(call)
    real: list[_Call] = []
    by_reply: dict[str, _Call] = {}
    for call in sorted(calls, key=_order):
        if call in inner:
            continue
        below = call
        for outer in call.ancestors():
            if inner.get(outer) != [below]:
                break
            call.fill(below := outer)
        # Two instrumentations may report one reply side by side.
        twin = by_reply.get(call.fields["id"]) if call.is_model else None
        if twin is not None and (call.span.started or 0) < (twin.span.ended or 0):
            twin.fill(call)
            continue
        if call.is_model and call.fields["id"]:
            by_reply[call.fields["id"]] = call
        real.append(call)
    return real


def _repeats(call: _Call, outer: _Call) -> bool:
    if call.is_model:
        return outer.is_model and (call.kind == "embeddings") == (outer.kind == "embeddings")
    pairs = ((call.fields[key], outer.fields.get(key)) for key in ("name", "arguments", "id"))
    return outer.kind == "tool" and all(a == b or a is None or b is None for a, b in pairs)


def _order(call: _Call) -> tuple[int, ...]:
    place = integer(call.own.get("n")) or 0
    return place, call.span.started or 0, sum(1 for _ in call.ancestors()), call.span.ended or 0


def _crossing(call: _Call) -> Crossing:
    fields, span = call.fields, call.span
    if call.own:
        step = jsonl.crossing(fields | {"call_id": fields["id"], "error": span.error} | call.own)
    elif call.is_model:
        step = model_step(fields | {"operation": call.kind}, span.error)
    else:
        step = tool_step(fields["name"], fields["arguments"], fields["result"], fields["id"], span.error)
    step.started, step.ended = span.started, span.ended
    return step


def _complete_tools(calls: list[_Call]) -> None:
    """Where a tool's span has no content, the conversation may."""
    models = [call.fields for call in calls if call.is_model]
    asked = {each["id"]: each["arguments"] for fields in models for each in fields["tool_calls"] or ()}
    told = {each.get("tool_call_id"): each["content"] for fields in models for each in fields["messages"] or ()}
    for call in calls:
        if call.kind == "tool" and not call.own and (call_id := call.fields["id"]):
            for key, known in (("arguments", asked), ("result", told)):
                if call.fields[key] is None:
                    call.fields[key] = known.get(call_id)


def _run(format: str, trace: list[Span]) -> Run | None:
    calls = _calls(trace)
    real = [call for call in _real(calls) if not call.own.get("derived")]
    exported = next((parsed(own) for span in trace if (own := span.attributes.get("dejarun.run"))), None)
    if not real and not exported:
        return None
    _complete_tools(real)
    steps = {call: _crossing(call) for call in real}
    for call, step in steps.items():
        step.inside = next((steps[outer] for outer in call.ancestors() if outer in steps and not outer.is_model), None)
    if exported:
        by_number = {call.own.get("n"): step for call, step in steps.items()}
        for call in sorted((call for call in calls if call.own.get("hosted")), key=_order):
            line = call.fields | {"call_id": call.fields["id"], "error": call.span.error} | call.own
            jsonl.add_hosted(by_number.get(call.own.get("asked_by")), line)
        return jsonl.run_of(format, mapping(exported), list(steps.values()))

    run = Run(format, list(steps.values()), [ONLY_READABLE, *_lacks(real)], overlapping=True, traced=True)
    if others := len(trace) - len(calls):
        run.lacks.append(
            f"Left out: {counted(others, 'span')} that {'is' if others == 1 else 'are'} no model or tool call."
        )
    for span in trace:
        run.sources += span.sources
        run.excused += span.excused
        run.labels |= span.labels
        run.labels |= {name: as_text(span.attributes[name]) for name in _LABELS if name in span.attributes}
    run.labels |= {"trace_id": trace[0].trace} if trace[0].trace else {}
    roots = [span for span in trace if not span.parent]
    if len(roots) == 1 and roots[0].error:
        run.facts, run.exit_code = [Fact("outcome", "exception", roots[0].error)], 1
    return run


def _lacks(calls: list[_Call]) -> Iterator[str]:
    models = [call for call in calls if call.kind in ("chat", "completion")]
    answered = [call for call in models if not call.span.error]
    tools = [call for call in calls if call.kind == "tool"]
    for what, among, noun, key in (
        ("The prompt is", models, "model call", "messages"),
        ("The reply, and so the decision, is", answered, "model call", "text"),
        ("Arguments are", tools, "tool call", "arguments"),
        ("The result is", [call for call in tools if not call.span.error], "tool call", "result"),
    ):
        if count := sum(call.fields[key] is None for call in among):
            yield f"{what} missing from {count} of {counted(len(among), noun)}."
    if cut := sum(conventions.is_cut_short(call.span) for call in calls):
        yield f"The tracer cut short or dropped content in {counted(cut, 'call')}. What is left of it is kept as text."
