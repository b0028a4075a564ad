"""The parts of a run or a step in a few words, for the terminal and the viewer."""

import json
import math
import os
import shlex
from typing import NamedTuple

from dejarun._analysis import ModelStep, Step, Tape, ToolStep
from dejarun._providers.parts import Json, count, listed, mapping, objects, string
from dejarun._values import Data

_ENOUGH = 600  # characters: more than any line can hold
ABSORBED = "absorbed: this write was not made"


def compact(value: Data) -> str:
    return json.dumps(value, ensure_ascii=False)


def brief(value: Data) -> str:
    """The start of a value, on one line."""
    text = value if isinstance(value, str) and value.strip() else compact(value)
    return " ".join(text[: 4 * _ENOUGH].split())[:_ENOUGH] + ("…" if len(text) > 4 * _ENOUGH else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error(found: Json) -> str:
    return f"{found.get('type')}: {found['message']}" if found.get("message") else str(found.get("type"))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 120:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def signature(arguments: Data) -> str:
    if not isinstance(arguments, dict):
        return f"({compact(arguments)[:_ENOUGH]})"
    return "(" + ", ".join(f"{name}={compact(value)[:_ENOUGH]}" for name, value in arguments.items()) + ")"


def attachment(block: Json) -> str:
    kind = string(block.get("type")) or next(iter(block), "attachment")
    return f"[{kind} {block['name']}]" if block.get("name") else f"[{kind}]"


def message(item: Json) -> str:
    words = [brief(item["content"])] if item.get("content") else []
    words += (f"{call.get('name')}{signature(call.get('arguments'))}" for call in objects(item.get("tool_calls")))
    return " ".join([*map(attachment, objects(item.get("attachments"))), *words]) or "(empty)"


def tokens(step: ModelStep) -> str:
    used = [step.usage.get(key) for key in ("input_tokens", "output_tokens")]
    sides = ["?" if number is None else f"{number:,}" for number in used]
    return "" if used == [None, None] else f"{sides[0]} → {sides[1]} tok"


def money(usd: float | None) -> str:
    """Dollars, to the cent or to two figures."""
    if usd is None:
        return "unknown"
    return f"${usd:,.{max(2, 1 - math.floor(math.log10(usd))) if usd > 0 else 2}f}"


def is_cut(step: Step) -> bool:
    """SDKs close a stream at its last event, without waiting for the end. That reply is whole."""
    return step.partial and not (isinstance(step, ModelStep) and (step.finish_reason or step.name == "embeddings"))


def no_answer(step: Step) -> str:
    if isinstance(step, ToolStep) and step.derived:
        return "no result in the reply" if step.hosted else "no result in a later prompt"
    return "sent, no answer seen"


def result(step: Step) -> str:
    """What a step gave, without the bookkeeping that only a replay needs."""
    value = step.result if isinstance(step, ToolStep) else step.response
    fields = mapping(value)
    match step.kind:
        case "tool":
            # An MCP result wraps its text in blocks.
            texts = [
                string(block.get("text")) for block in objects(fields.get("content")) if block.get("type") == "text"
            ]
            return brief("\n".join(texts) if texts else value)
        case "input" if step.status is not None:
            return f"{step.status} {brief(fields.get('body') or '')}"
        case "file" if "seekable" in mapping(fields.get("result", fields)):
            value = step.sent.get("write") or fields.get("content") or fields.get("read") or None
        case "process" if "start" in fields:
            codes = [code for code in listed(fields.get("exit")) if code is not None]  # a poll gives None while it runs
            ending = f"exit {codes[-1]}" if codes else ""
            said = string(fields.get("stdout")) or string(fields.get("stderr"))
            value = ": ".join(filter(None, [ending, "" if '"jsonrpc"' in said[:80] else said])) or None
        case "db" if "reply" in (outcome := mapping(fields.get("result", fields))):
            value = outcome["reply"]
        case "db" if "rowcount" in (outcome := mapping(fields.get("result", fields))):
            rows = [row for batch in objects(fields.get("rows")) for row in listed(batch.get("rows"))]
            changed = count(outcome["rowcount"])
            value = rows if "rows" in fields else None if changed is None else counted(changed, "row")
    return "" if value is None else brief(value)


def rpc_method(step: Step) -> str:
    """What tells one MCP request from the next, as they all go to one address."""
    body = mapping(step.request.get("body")) if step.kind == "http" else {}
    return string(body.get("method")) if "jsonrpc" in body else ""


def path(name: str) -> str:
    """From the working directory, if it lies inside."""
    return os.path.relpath(name) if name.startswith(os.getcwd() + os.sep) else name


def command(tape: Tape) -> str:
    given = tape.header.get("command")
    return shlex.join(map(str, given)) if isinstance(given, list) else string(given)


def recorded_by(tape: Tape) -> str | None:
    return f"{tape.header['user']} on {tape.header.get('host')}" if tape.header.get("user") else None


def commit(tape: Tape) -> str | None:
    edits = ", with uncommitted changes" if tape.header.get("dirty") else ""
    return f"{tape.header['commit']}{edits}" if tape.header.get("commit") else None


def other_prompt(step: Step) -> str | None:
    return step.other_prompt and f"this reply answered another prompt, in run {step.other_prompt}; --loose kept it"


def other_prompts(tape: Tape) -> str | None:
    if not (steps := tape.other_prompts):
        return None
    return f"the model never saw the prompt of step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}: " + (
        "--loose kept a reply that answered another prompt"
    )


def gap(uncaptured: Json) -> str:
    return f"{uncaptured['what']}" + (f" ({uncaptured['site']})" if uncaptured["site"] else "")


class Frame(NamedTuple):
    """`own` says that it is of the program's code, and no library's."""

    site: str
    function: str
    own: bool


def frames(tape: Tape) -> list[Frame]:
    """Of a crash, the program's own frames and, last, the one that raised."""
    return [
        Frame(
            f"{str(each.get('file')).rpartition('-packages/')[2]}:{each.get('line')}",
            str(each.get("function")),
            bool(each.get("own")),
        )
        for each in tape.traceback
        if each.get("own") or each is tape.traceback[-1]
    ]


def ending(tape: Tape) -> str:
    exit_code, exception, _ = tape.outcome
    parts = [] if tape.complete else ["incomplete: the recording stopped before the run ended"]
    if name := tape.facts.get("outcome", {}).get("signal"):
        parts.append(f"ended by {name}")
    if cap := tape.facts.get("outcome", {}).get("capped"):
        parts.append(f"at the cap of max_run_mb = {cap}")
    if tape.status is not None:
        parts.append(f"status {tape.status}")
    elif exit_code is not None:
        parts.append(f"exit {exit_code}")
    parts += [f"flagged: {why}" for why in tape.flags]
    if exception:
        parts.append(error(exception))
    return ", ".join(parts)
