"""A tape as lines for a terminal."""

import json
import re
import shlex
from collections.abc import Iterator

from dejarun._analysis import Step, Tape
from dejarun._tape.records import Data

# Control characters, and those that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NAME_WIDTH, _RESULT_WIDTH = 56, 60


def inert(line: str) -> str:
    """One line with everything that a terminal would act on spelled out."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], line)


def lines(tape: Tape, name: str, step: Step | None, everything: bool) -> Iterator[str]:
    """The overview, or one step in full. Each line still has to pass through `inert`."""
    if step is not None:
        yield from _detail(step, len(tape.steps))
    else:
        yield from _overview(tape)
        if tape.steps and not everything:
            yield from ("", f"One step in full: dejarun show {shlex.quote(name)} --step N")
    if everything:
        yield from _unnumbered(tape)


def _overview(tape: Tape) -> Iterator[str]:
    yield f"Run {tape.id}"
    command = tape.header.get("command")
    facts = {
        "command": shlex.join(map(str, command)) if isinstance(command, list) else command,
        "started": tape.header.get("started"),
        "parent": tape.parent,
        "labels": " ".join(f"{key}={value}" for key, value in tape.labels.items()),
        "outcome": _ending(tape),
    }
    yield from (f"  {title:8} {value}" for title, value in facts.items() if value)
    yield ""
    yield from _table(tape.steps) if tape.steps else ("No steps.",)
    if tape.uncaptured:
        yield from ("", "Not captured, so a replay stops there:")
        for gap in tape.uncaptured:
            yield f"  {gap['what']}" + (f" ({gap['site']})" if gap["site"] else "")
            if gap.get("cure"):
                yield f"    {gap['cure']}"


def _ending(tape: Tape) -> str:
    exit_code, exception, _ = tape.outcome
    parts = [] if tape.complete else ["incomplete: the recording stopped before the run ended"]
    if name := tape.facts.get("outcome", {}).get("signal"):
        parts.append(f"ended by {name}")
    if exit_code is not None:
        parts.append(f"exit {exit_code}")
    if exception:
        parts.append(_error(exception))
    return ", ".join(parts)


def _error(error: dict[str, Data]) -> str:
    return f"{error.get('type')}: {error['message']}" if error.get("message") else str(error.get("type"))


def _short(text: str, width: int) -> str:
    text = inert(text[: width + 1])
    return text if len(text) <= width else text[: width - 3] + "..."


def _compact(value: Data) -> str:
    return json.dumps(value, ensure_ascii=False)


def _result(step: Step) -> str:
    if not step.answered:
        return "sent, no answer seen"
    if step.error:
        text = _error(step.error)
    elif step.status is not None:
        text = str(step.status)
    else:
        text = "" if (response := step.response) is None else _compact(response)
    return _short(text, _RESULT_WIDTH) + (" (partial)" if step.partial else "")


def _duration(step: Step) -> str:
    if (seconds := step.seconds) is None:
        return ""
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _table(steps: list[Step]) -> Iterator[str]:
    rows = [
        (str(s.n or "-"), s.kind, "  " * bool(s.inside) + _short(s.name, _NAME_WIDTH), _duration(s), s.site or "")
        for s in steps
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for step, row in zip(steps, rows, strict=True):
        cells = (format(cell, f"{side}{width}") for cell, side, width in zip(row, "><<><", widths, strict=True))
        yield f"  {'  '.join(cells)}  {_result(step)}".rstrip()


def _detail(step: Step, count: int) -> Iterator[str]:
    yield f"Step {step.n} of {count}: {step.kind} {step.name}" + (f" ({step.site})" if step.site else "")
    notes = [f"started {step.started}", step.ended and f"took {_duration(step)}", f"lane {step.lane}"]
    notes += [f"inside step {step.inside}" if step.inside else None, "partial" if step.partial else None]
    yield "  " + ", ".join(filter(None, notes))
    yield from _section("Request", step.request)
    if sent := step.sent:
        yield from _section("Sent", sent)
    if not step.answered:
        yield from ("", "Response", "  sent, no answer seen")
    elif (response := step.response) is not None or not step.error:
        yield from _section("Response", response)
    if step.error:
        yield from _section("Error", _error(step.error))


def _section(title: str, value: Data) -> Iterator[str]:
    yield from ("", title)
    if not isinstance(value, dict) or not value:
        yield from (f"  {line}" for line in _block(value))
        return
    for key, item in value.items():
        if key == "headers" and isinstance(item, list) and all(isinstance(p, list) and len(p) == 2 for p in item):
            yield "  headers:"
            yield from (f"    {name}: {text}" for name, text in item)
        elif len(block := _block(item)) == 1:
            yield f"  {key}: {block[0]}"
        else:
            yield f"  {key}:"
            yield from (f"    {line}" for line in block)


def _block(value: Data) -> list[str]:
    if isinstance(value, str) and value:
        return value.replace("\r\n", "\n").removesuffix("\n").split("\n")
    compact = _compact(value)
    return [compact] if len(compact) <= 80 else json.dumps(value, indent=2, ensure_ascii=False).split("\n")


def _unnumbered(tape: Tape) -> Iterator[str]:
    if tape.housekeeping:
        yield from ("", "Housekeeping")
        yield from _table(tape.housekeeping)
    if reads := tape.values:
        yield from ("", "Clock and random reads")
        for read in reads:
            where = "import" if read["lane"] is None else f"lane {read['lane']}"
            yield f"  {where}  {read['key']}  {len(read['values'])}x  {_short(_compact(read['values'][:8]), 60)}"
    for table, facts in tape.facts.items():
        yield from ("", f"Facts: {table}")
        yield from (f"  {key} = {_short(_compact(value), 200)}" for key, value in facts.items())
    if output := tape.stdout:
        yield from _section("Standard output", output.decode("utf-8", "backslashreplace"))
