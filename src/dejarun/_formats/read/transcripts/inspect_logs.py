"""Inspect's evaluation logs. Each sample is a run, read from its events or else from its messages."""

from collections.abc import Iterator

from dejarun._analysis.labels import counted
from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, instant
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.runs import ONLY_READABLE, Crossing, Run, model_step, tool_step
from dejarun._formats.read.transcripts import chats
from dejarun._providers.parts import first, listed, mapping, objects
from dejarun._tape.records import Fact
from dejarun._values import Data

Json = dict[str, Data]
# These events repeat the sample's own fields, or mark where something begins.
_BOOKKEEPING = ("sample_init", "state", "store", "step", "span_begin", "span_end", "score", "sandbox")
_OF_THE_WHOLE_LOG = ("eval", "plan", "results", "reductions", "stats")


def read(document: Data) -> list[Run] | None:
    is_log = isinstance(first(document, "eval"), dict) and "task" in document["eval"]
    samples = objects(document.get("samples") if is_log else first(document, "sample") or document)
    if not is_log and not (samples and samples[0].keys() >= {"id", "epoch", "messages"}):
        return None
    spec = document["eval"] if is_log else {}
    runs = [run for sample in samples if (run := _run(sample, spec))]
    if not runs:
        raise BadSource(f"it is an Inspect log of {counted(len(samples), 'sample')}, with no call of a model.")
    runs[0].excused += [first(document, name) for name in _OF_THE_WHOLE_LOG]
    for run in runs if len(runs) < len(samples) else ():
        run.lacks.append(f"Left out: {counted(len(samples) - len(runs), 'sample')} with no call of a model.")
    return runs


def _run(sample: Json, spec: Json) -> Run | None:
    older = mapping(sample.get("transcript"))
    attachments = mapping(sample.get("attachments") or older.get("content"))
    _resolve(sample, attachments)
    run = Run("inspect", [], [ONLY_READABLE], overlapping=True)
    pool = listed(first(sample.get("events_data"), "messages") or sample.get("message_pool"))
    _Events(run, pool).take(sample.get("events") or older.get("events"), None)
    models = [step for step in run.crossings if step.kind == "model"]
    if not _tell_the_conversation(models, sample) and (told := _from_messages(sample, spec)):
        # The events may still hold the calls of a model that graded it.
        told.crossings += [step for step in models if step.inside is None]
        told.excused, told.overlapping = run.excused, False
        run = told
    elif not models:
        return None
    elif rest := list(_after_the_last_reply(sample)):
        run.facts.append(Fact("conversation", "after the last reply", rest))
    scores = mapping(sample.get("scores")) or ({"score": sample["score"]} if sample.get("score") else {})
    labels = {"task": spec.get("task"), "sample": sample.get("id"), "epoch": sample.get("epoch")}
    labels |= {f"score.{name}": first(score, "value") for name, score in scores.items()}
    run.labels = {name: as_text(value) for name, value in labels.items() if value is not None}
    described = {name: sample.get(name) for name in ("input", "choices", "target", "metadata", "limit")}
    run.facts += [Fact("sample", name, value) for name, value in (described | {"scores": scores}).items() if value]
    if error := sample.get("error"):
        run.facts.append(Fact("outcome", "exception", {"type": "Error", "message": as_text(first(error, "message"))}))
        run.exit_code = 1
    run.sources = [sample]
    run.excused += [attachments, error, first(sample.get("events_data"), "calls"), sample.get("call_pool")]
    return run


def _resolve(node: Data, attachments: Json) -> None:
    """Put each long text back where the log refers to it."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            _resolve(value, attachments)
        elif isinstance(value, str) and value.startswith(("attachment://", "tc://")):
            node[key] = as_text(attachments.get(value.partition("://")[2], value))


def _tell_the_conversation(models: list[Crossing], sample: Json) -> bool:
    """Whether these calls hold any of the sample's replies. A solver may have got them in some other way."""
    replies = [step.answers[0][1] for step in models if step.answers]
    known = [(reply["text"], reply["tool_calls"]) for reply in replies]
    known += [_said(message) for step in models[:1] for message in step.request["messages"]]  # examples in the prompt
    told = messages.read(sample.get("messages"))
    return any(_said(message) in known for message in told if message["role"] == "assistant")


def _said(message: messages.Message) -> tuple[str, list[Data]]:
    return message["content"], message.get("tool_calls", [])


def _from_messages(sample: Json, spec: Json) -> Run | None:
    items = objects(sample.get("messages"))
    replies = [item for item in items if item.get("role") == "assistant"]
    if not replies:
        return None
    run = chats.run_of("inspect", items, call_facts.provider_and_model(spec.get("model")))
    last = [step for step in run.crossings if step.kind == "model"][-1].answers[0][1]
    last |= call_facts.of(sample.get("output"))
    if len(replies) == len(used := mapping(sample.get("model_usage"))) == 1:
        last["usage"] = last["usage"] or call_facts.usage(*used.values()) or {}
    return run


def _after_the_last_reply(sample: Json) -> Iterator[messages.Message]:
    told = messages.read(sample.get("messages"))
    last = max((at for at, message in enumerate(told) if message["role"] == "assistant"), default=len(told))
    return (message for message in told[last + 1 :] if message["role"] != "tool")


class _Events:
    def __init__(self, run: Run, pool: list[Data]) -> None:
        self._run, self._pool = run, pool
        self._parents: dict[str, str] = {}  # of each span
        self._tools: dict[str, Crossing | None] = {}  # by the span that each opened

    def take(self, events: Data, inside: Crossing | None) -> None:
        """Older logs nest a tool's events in it. Newer ones put both in one span."""
        for event in objects(events):
            kind, span = event.get("event"), as_text(event.get("span_id"))
            outer = inside or self._tool_around(span)
            if kind == "span_begin":
                self._parents[as_text(event.get("id"))] = as_text(event.get("parent_id"))
                if event.get("type") == "tool":
                    self._tools[as_text(event.get("id"))] = None
            if kind in _BOOKKEEPING:
                self._run.excused.append(event)
            elif kind is None:
                self._run.unknown.append(event)
            steps = [self._model(event)] if kind == "model" else [_tool(event)] if kind == "tool" else []
            for step in steps:
                step.started, step.ended = instant(event.get("timestamp")), instant(event.get("completed"))
                step.inside = outer
            self._run.crossings += steps
            if kind == "tool" and span in self._tools and self._tools[span] is None:
                self._tools[span] = steps[0]
            self.take(event.get("events"), steps[0] if kind == "tool" else outer)

    def _tool_around(self, span: str) -> Crossing | None:
        for _ in self._parents:  # a bound, as spans may form a circle
            if not span or self._tools.get(span):
                break
            span = self._parents.get(span, "")
        return self._tools.get(span)

    def _model(self, event: Json) -> Crossing:
        self._run.excused += [event.get("call"), event.get("config")]  # the first repeats it, in the provider's layout
        pooled = [item for start, end in listed(event.get("input_refs")) for item in self._pool[int(start) : int(end)]]
        output = mapping(event.get("output"))
        items = listed(call_facts.first_choice(output).get("message"))
        said = messages.merged(messages.read(items, "assistant"))
        self._run.excused += [
            part for item in items for part in listed(first(item, "content")) if first(part, "redacted")
        ]
        fields = call_facts.provider_and_model(event.get("model")) | call_facts.of(output) | said
        fields |= {
            "text": said["content"],
            "other_blocks": messages.hosted(items),
            "messages": messages.read(pooled or event.get("input")),
            "tools": messages.tools(event.get("tools")),
            "params": {name: value for name, value in mapping(event.get("config")).items() if value is not None},
        }
        problem = event.get("error") or output.get("error")
        step = model_step(fields, {"type": "Error", "message": as_text(problem)} if problem else None)
        if isinstance(seconds := output.get("time"), int | float) and 0 < seconds < 1e9:
            step.took = int(seconds * 1e6)
        return step


def _tool(event: Json) -> Crossing:
    error = event.get("error")
    if error:
        error = {"type": "ToolError", "message": as_text(first(error, "message"))}
    result = event.get("result")
    result = messages.flattened(result) if isinstance(result, list) else result
    return tool_step(as_text(event.get("function")), event.get("arguments"), result, event.get("id"), error or None)
