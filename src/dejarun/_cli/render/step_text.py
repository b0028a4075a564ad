"""One step in full."""

import json
from collections.abc import Iterator

from dejarun._analysis import ModelStep, Step, Tape, ToolStep, labels
from dejarun._analysis.prompts import Prompts
from dejarun._cli.render.terminal import Line, Terminal
from dejarun._providers.parts import Json, objects
from dejarun._values import Data


def lines(tape: Tape, step: Step, terminal: Terminal, wire: bool) -> Iterator[Line]:
    """With `wire`, a model step's request and response follow what was read from them."""
    site = f" ({step.site})" if step.site else ""
    yield [(f"Step {step.n} of {len(tape.steps)}: {step.kind} {step.name}", "bold"), site]
    yield from terminal.wrapped(", ".join(filter(None, _notes(tape, step))), 2, "dim")
    if warning := labels.ABSORBED if step.origin == "absorbed" else labels.other_prompt(step):
        yield from terminal.wrapped(warning, 2, "yellow")
    if isinstance(step, ModelStep):
        yield from _model(tape, step, terminal)
    if isinstance(step, ToolStep):
        yield from section("Arguments", step.arguments, terminal)
        if not step.error:
            yield from section("Result", step.result if step.answered else labels.no_answer(step), terminal)
    elif wire or not isinstance(step, ModelStep):
        yield from section("Request", step.request, terminal)
        if sent := step.sent:
            yield from section("Sent", sent, terminal)
        if not step.answered:
            yield from section("Response", "sent, no answer seen", terminal)
        elif (response := step.response) is not None or not step.error:
            yield from section("Response", response, terminal)
    if step.error:
        yield from ([], [("Error", "bold")])
        yield from terminal.wrapped(labels.error(step.error), 2, "red")


def _notes(tape: Tape, step: Step) -> Iterator[str]:
    if isinstance(step, ToolStep) and step.hosted:
        yield "run by the provider"
    elif step.derived:
        yield "known from the conversation" + ("" if getattr(step, "ran", True) else ", and not known to have run")
    elif step.seconds != 0 or not tape.header.get("imported"):
        yield from (f"started {step.started}", f"took {labels.duration(step.seconds)}" if step.ended else "")
        if isinstance(step, ModelStep) and step.first_chunk_seconds is not None:
            yield f"first chunk after {labels.duration(step.first_chunk_seconds)}"
    yield f"lane {step.lane}"
    yield f"inside step {step.inside}" if step.inside else ""
    yield f"retry of step {step.retry_of}" if step.retry_of else ""
    yield "partial" if labels.is_cut(step) else ""
    if isinstance(step, ToolStep) and step.asked_by:
        yield f"asked for by step {step.asked_by}" + (f" as {step.call_id}" if step.call_id else "")
    if inner := [str(other.n) for other in tape.steps if other.inside == step.n]:
        yield f"holds step{'s' * (len(inner) > 1)} {' '.join(inner)}"


def _model(tape: Tape, step: ModelStep, terminal: Terminal) -> Iterator[Line]:
    prompts = Prompts()
    for earlier in tape.steps[: step.n]:
        if isinstance(earlier, ModelStep):
            change = prompts.change(earlier)
    names = {"provider": step.provider, "requested": step.requested_model, "answered": step.model}
    yield from section("Model", {key: name for key, name in names.items() if name} | step.params or "unknown", terminal)
    if step.tools:
        yield from _heading("Tools")
    for tool in step.tools:
        yield ["  ", (str(tool.get("name")), "cyan")]
        yield from terminal.wrapped(str(tool["description"]), 4) if tool.get("description") else ()
        yield from terminal.wrapped(labels.compact(tool["parameters"]), 4, "dim") if tool.get("parameters") else ()
    since = f", + marks what step {change.base.n} had not seen" if change.base and change.added else ""
    yield from _heading("Prompt", f"  {labels.counted(len(step.messages), 'message')}{since}")
    added = set(change.added if change.base else ())
    for place, message in enumerate(step.messages):
        yield from _message(message, ("+ " if place in added else "  ", "green"), terminal)
    if change.base and change.dropped:
        yield from _heading(f"Dropped since step {change.base.n}")
        for message in change.dropped:
            yield from _message(message, ("- ", "red"), terminal)
    used = [f"{n:,} {key.replace('_', ' ')}" for key, n in step.usage.items() if isinstance(n, int)]
    used += [] if step.usd is None else [labels.money(step.usd)]
    if step.text or step.reasoning or step.tool_calls or not step.error:
        yield from _heading("Reply", "  " + ", ".join(filter(None, [step.finish_reason, *used])))
        yield from _content(step.reply_message, 2, terminal) if step.answered else [["  sent, no answer seen"]]


def _heading(title: str, note: str = "") -> list[Line]:
    return [[], [(title, "bold"), (note, "dim")]]


def _message(message: Json, sign: tuple[str, str], terminal: Terminal) -> Iterator[Line]:
    about = [message.get("name"), message.get("tool_call_id"), message.get("is_error") and "error"]
    yield [sign, (str(message.get("role")), "magenta"), ("".join(f" {word}" for word in about if word), "dim")]
    yield from _content(message, 4, terminal)


def _content(message: Json, indent: int, terminal: Terminal) -> Iterator[Line]:
    if message.get("reasoning"):
        yield from terminal.wrapped(f"(thinks) {message['reasoning']}", indent, "dim")
    if message.get("content"):
        yield from terminal.wrapped(_block(message["content"]), indent)
    for block in objects(message.get("attachments")):
        yield [
            " " * indent,
            (f"{labels.attachment(block)} {labels.counted(len(labels.compact(block)), 'byte')}", "dim"),
        ]
    for call in objects(message.get("tool_calls")):
        yield [" " * indent, ("calls ", "dim"), (str(call.get("name")), "cyan"), (f" {call.get('id') or ''}", "dim")]
        yield from _fields(call.get("arguments"), indent + 2, terminal) if call.get("arguments") else ()


def section(title: str, value: Data, terminal: Terminal) -> Iterator[Line]:
    yield from _heading(title)
    yield from _fields(value, 2, terminal)


def _fields(value: Data, indent: int, terminal: Terminal) -> Iterator[Line]:
    if not isinstance(value, dict) or not value:
        yield from terminal.wrapped(_block(value), indent)
        return
    for key, item in value.items():
        label: Line = [" " * indent, (f"{key}: ", "dim")]
        if key == "headers" and isinstance(item, list) and all(isinstance(p, list) and len(p) == 2 for p in item):
            yield label
            yield from ([" " * (indent + 2), f"{name}: {text}"] for name, text in item)
        elif "\n" in (block := _block(item)) or indent + len(key) + 2 + len(block) > terminal.width:
            yield label
            yield from terminal.wrapped(block, indent + 2)
        else:
            yield [*label, block]


def _block(value: Data) -> str:
    if isinstance(value, str) and value:
        return value
    compact = labels.compact(value)
    return compact if len(compact) <= 80 else json.dumps(value, indent=2, ensure_ascii=False)
