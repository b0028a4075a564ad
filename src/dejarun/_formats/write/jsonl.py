"""dejarun's own JSON Lines: a line for the run, then one for each step as `show --json` gives it."""

import json
from base64 import b64decode
from collections.abc import Iterator

from dejarun._analysis import Tape
from dejarun._formats.read.coerce import as_text, instant, integer
from dejarun._formats.read.errors import BadSource
from dejarun._formats.read.http import http_exchange
from dejarun._formats.read.runs import ONLY_READABLE, Crossing, Run, model_step, tool_step
from dejarun._providers.parts import first, listed, mapping
from dejarun._tape.records import Fact
from dejarun._values import Data, values

_VERSION = 1


def summary(tape: Tape) -> dict[str, Data]:
    return {
        "dejarun_export": _VERSION,
        "id": tape.id,
        "complete": tape.complete,
        "parent": tape.parent,
        "labels": tape.labels,
        "exit_code": tape.outcome.exit_code,
        "exception": tape.outcome.exception,
        "step_count": len(tape.steps),
    }


def export(tape: Tape) -> Iterator[str]:
    yield json.dumps(summary(tape) | {"header": tape.header, "uncaptured": tape.uncaptured}) + "\n"
    for step in tape.steps:
        yield json.dumps(step.to_json()) + "\n"


def read(document: Data) -> list[Run] | None:
    """Exports that were joined into one file are several runs."""
    lines = listed(document)
    starts = [at for at, line in enumerate(lines) if first(line, "dejarun_export") is not None]
    if starts[:1] != [0]:
        return None
    return [_run(lines[at], lines[at + 1 : end]) for at, end in zip(starts, [*starts[1:], len(lines)], strict=True)]


def _run(head: dict[str, Data], lines: list[Data]) -> Run:
    if integer(head["dejarun_export"]) != _VERSION:
        raise BadSource(f"it is an export of version {head['dejarun_export']}, and this dejarun reads {_VERSION}.")
    if len(lines) != integer(head.get("step_count")):
        raise BadSource(f"its first line promises {head.get('step_count')} steps, and it has {len(lines)}.")
    steps: dict[Data, Crossing] = {}
    for n, line in enumerate(lines, 1):
        if not isinstance(first(line, "kind"), str):
            raise BadSource(f"step {n} has no `kind`.")
        if line.get("hosted"):
            add_hosted(steps.get(line.get("asked_by")), line)
        elif not line.get("derived"):  # it is derived again when the tape is read
            step = crossing(line)
            step.inside = steps.get(line.get("inside"))
            steps[n] = step
    return run_of("jsonl", head, list(steps.values()))


def add_hosted(asker: Crossing | None, line: dict[str, Data]) -> None:
    """Put a tool that the provider ran back into its reply, from which its step is derived."""
    if asker is None or asker.kind != "model" or not asker.answers:
        raise BadSource("a tool that the provider ran follows no reply.")
    block = {"type": "server_tool_use", "id": line.get("call_id"), "name": line.get("name")}
    block |= {
        "input": line.get("arguments"),
        "output": line.get("result"),
        "error": first(line.get("error"), "message"),
    }
    block["status"] = "completed" if line.get("answered") else None
    asker.answers[0][1].setdefault("other_blocks", []).append(block)


def run_of(format: str, head: dict[str, Data], steps: list[Crossing]) -> Run:
    """A run that we exported, from its `summary`."""
    run = Run(format, steps, [ONLY_READABLE], mapping(head.get("labels")), overlapping=True, verbatim=True)
    run.exit_code = integer(head.get("exit_code"))
    if head.get("exception"):
        run.facts.append(Fact("outcome", "exception", head["exception"]))
    return run


def crossing(line: dict[str, Data]) -> Crossing:
    """A step from its JSON."""
    kind, name, error = line["kind"], as_text(line.get("name")), mapping(line.get("error")) or None
    request, response = mapping(line.get("request")), line.get("response")
    if kind == "model":
        step = model_step(line | {"operation": name}, error)
    elif kind == "tool":
        step = tool_step(name, line.get("arguments"), line.get("result"), line.get("call_id"), error)
    elif kind == "http":
        step = Crossing(kind, name, request | {"body": _bytes(request.get("body"))}, [], error)
        if status := integer(first(response, "status")):
            headers, body = http_exchange.headers_of(first(response, "headers")), _bytes(first(response, "body"))
            http_exchange.answer(step, status, None, None, headers, body)
    else:
        asked = {key: values.dump(value) for key, value in request.items()}
        step = Crossing(kind, name, asked, [] if error else [("result", values.dump(response))], error)
    if line.get("answered") is False:
        step.answers = []
    step.finished = line.get("ended", True) is not None
    step.site = as_text(line.get("site")) or None
    step.started, step.ended = instant(line.get("started")), instant(line.get("ended"))
    return step


def _bytes(body: Data) -> bytes:
    if isinstance(body, dict) and list(body) == ["base64"]:
        return b64decode(body["base64"])
    return http_exchange.to_bytes(as_text(body))
