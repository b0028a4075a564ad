"""The exact level: every step's request and answer, and their order."""

import re
from hashlib import sha256
from urllib.parse import parse_qsl, urlsplit

from dejarun._analysis import ModelStep, Step, Tape
from dejarun._analysis.diff.align import Item, align, join_moves, without_tail
from dejarun._analysis.diff.data import Cleaner, canonical, describe, listed, structured
from dejarun._analysis.diff.outcome import ending_changes
from dejarun._analysis.diff.result import Change, Findings, place
from dejarun._kinds.http.matching import IGNORED_HEADER, is_ignored_parameter
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._values import Data

# Beyond what a replay ignores: what servers and proxies add, and ids that are new for each request.
_TRANSPORT = re.compile(
    r"server(-timing)?|via|age|vary|expires|alt-svc|nel|report-to|set-cookie|strict-transport-security|cf-.*|x-cache.*"
    r"|x-(envoy|amz-cf|amz-id|served|runtime|timer).*|.*(request-?|trace-|correlation-)id|.*rate-?limit.*"
    r"|.*idempotency-key|.*-(ms|time|duration)"
)
_TIMING = re.compile(r"created(?:_at)?|completed_at|createTime|\w+_(?:duration|time|ms)|timings|latencyMs")
_DETAILED = 50  # changes whose model requests are searched for the place; each holds the whole conversation


class _Side:
    def __init__(self, tape: Tape) -> None:
        self.steps = tape.steps
        self._cleaner = Cleaner(tape)
        # A model's request is left out: after one inserted turn all later ones differ, and would be no landmarks.
        self.items = [
            Item(self._digest([self.answer(s), s.kind, s.kind == "model" or self.request(s)]), (s.kind, s.name))
            for s in tape.steps
        ]

    def request(self, step: Step) -> Data:
        request = {name: value for name, value in step.request.items() if name != "extra"}
        if isinstance(request.get("url"), str) and "headers" in request:
            address, _, query = request["url"].partition("?")
            fields = sorted(parse_qsl(query, keep_blank_values=True), key=lambda field: field[0])
            request["url"] = _path(address) if step.kind == "model" else re.sub(r"//[^/]*@", "//", address, count=1)
            request["query"] = [
                f"{k}={v}" for k, v in fields if not is_ignored_parameter(k, v) and not has_placeholder(v)
            ]
            request["headers"] = _headers(request["headers"])
        return request

    def answer(self, step: Step) -> dict[str, Data]:
        response = step.response
        if step.status is not None:
            response = response | {"headers": _headers(response["headers"])}
            if step.kind == "model":
                response["body"] = _untimed(response["body"])
        elif step.kind == "db" and isinstance(response, dict) and "result" in response and "rows" in response:
            response = response | {"rows": _unpaged(response["rows"])}
        return {"answer": response, "sent": step.sent, "error": step.error, "partial": step.partial}

    def clean(self, value: Data) -> str:
        return self._cleaner.text(canonical(value))

    def _digest(self, value: Data) -> bytes:
        return sha256(self.clean(value).encode()).digest()


def _unpaged(pages: Data) -> Data:
    """A query's rows as one page. How many a tape holds in each is no part of the run."""
    if not isinstance(pages, list) or not all(isinstance(page, dict) and "rows" in page for page in pages):
        return pages
    return pages[-1] | {"rows": [row for page in pages for row in page["rows"]]} if pages else pages


def compare(a: Tape, b: Tape) -> Findings:
    old, new = _Side(a), _Side(b)
    pairs, moves = join_moves(old.items, new.items, align(old.items, new.items))
    found = Findings()
    found.pairs = [
        (None if i is None else i + 1, None if j is None else j + 1) for i, j in pairs if (i, j) not in moves
    ]
    for i, j in without_tail(pairs, a.complete, b.complete):
        if i is not None and j is not None:
            x, y = old.steps[i], new.steps[j]
            if (i, j) in moves:
                found.changes.append(_change(x, y, "{} comes at another point"))
            else:
                cut_off = not (a.complete or _is_over(x)) or not (b.complete or _is_over(y))
                answered_alike = cut_off or old.items[i].key == new.items[j].key
                found.changes += _altered(old, new, x, y, answered_alike, len(found.changes) < _DETAILED)
        elif i is not None:
            found.changes.append(_change(old.steps[i], None, "now skips {}"))
        elif j is not None:
            found.changes.append(_change(None, new.steps[j], "now also has {}"))
    if not found.changes and a.complete and b.complete:
        finished = (sorted((s for s in t.steps if s.finish_order), key=lambda s: s.finish_order or 0) for t in (a, b))
        swapped = next(((x, y) for x, y in zip(*finished, strict=False) if x.n != y.n), None)
        if swapped:
            early = swapped[1]
            found.changes.append(_change(early, early, "{} finishes earlier among the steps in progress"))
    if found.changes:
        first = found.changes[0]
        found.lead = [f"First change: {place(first.a, first.b)}", *(f"  {p}" for p in first.message.split("; "))]
    found.changes += ending_changes(a, b)
    if old.clean(a.stdout.decode(errors="replace")) != new.clean(b.stdout.decode(errors="replace")):
        (found.notes if a.steps or b.steps else found.doubts).append("Standard output differs. It is not a step.")
    if not a.steps and not b.steps:
        found.notes.append("Neither tape has a step.")
    return found


def _altered(old: _Side, new: _Side, x: Step, y: Step, answered_alike: bool, detailed: bool) -> list[Change]:
    if x.kind != y.kind or (x.kind == "tool" and x.name != y.name):
        return [Change(x.n, y.n, f"has {_title(y)} instead of {_title(x)}", f"has {_sort(y)} instead of {_sort(x)}")]
    parts: dict[str, tuple[Data, Data]] = {}
    if not answered_alike and x.kind == "model" and not detailed:
        return [_change(x, y, "{} has another answer")]
    if _raw_request(x) != _raw_request(y):
        parts["request"] = old.request(x), new.request(y)
    if not answered_alike:
        answers = old.answer(x), new.answer(y)
        for name, title in (("sent", "content"), ("answer", "answer"), ("error", "error"), ("partial", "ending")):
            parts[title] = answers[0][name], answers[1][name]
    parts = {name: (p, q) for name, (p, q) in parts.items() if old.clean(p) != new.clean(q)}
    if not parts:
        return []
    change = _change(x, y, "{} has another " + listed(list(parts)))
    if detailed or x.kind != "model":
        if "answer" in parts and _said(x) != _said(y):  # rather than the reply's id, which comes first
            parts["answer"] = _said(x), _said(y)
        details = (f"{name} {describe(p, q, 2)}" for name, (p, q) in parts.items())
        change = Change(x.n, y.n, "; ".join([change.message, *details]), change.summary)
    return [change]


def _said(step: Step) -> Data:
    if not isinstance(step, ModelStep):
        return None
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in step.tool_calls]
    return {"tool_calls": calls, "text": step.text}


def _is_over(step: Step) -> bool:
    return step.answered and step.ended is not None


def _raw_request(step: Step) -> Data:
    """Equal only for equal requests. It spares parsing the whole conversation at each turn."""
    request = step._recording.request(step._begin) if step.status is not None else {}
    return request if isinstance(request.get("body"), bytes) else object()


def _change(x: Step | None, y: Step | None, words: str) -> Change:
    step = y or x
    assert step is not None
    return Change(x.n if x else None, y.n if y else None, words.format(_title(step)), words.format(_sort(step)))


def _title(step: Step) -> str:
    return "the model call" if step.kind == "model" else f"{step.kind} {step.name}"


def _sort(step: Step) -> str:
    """The names of most steps hold paths or values."""
    return _title(step) if step.kind in ("tool", "call") else f"the {step.kind} step"


def _path(address: str) -> str:
    try:
        return urlsplit(address).path
    except ValueError:
        return address


def _headers(pairs: Data) -> dict[str, list[str]]:
    kept: dict[str, list[str]] = {}
    for pair in pairs if isinstance(pairs, list) else ():
        if isinstance(pair, list) and len(pair) == 2:
            name, value = str(pair[0]).lower(), str(pair[1])
            if not (IGNORED_HEADER.fullmatch(name) or _TRANSPORT.fullmatch(name) or has_placeholder(value)):
                kept.setdefault(name, []).append(value)
    return kept


def _untimed(reply: Data, depth: int = 2) -> Data:
    """A model's reply without the provider's clock readings. Tool arguments lie deeper, or are quoted."""
    if isinstance(reply, str) and depth == 2:
        return "\n".join(_untimed_event(line) for line in reply.split("\n"))
    if not isinstance(reply, dict) or not depth:
        return reply
    return {name: _untimed(value, depth - 1) for name, value in reply.items() if not _TIMING.fullmatch(name)}


def _untimed_event(line: str) -> str:
    start = line.find("{")
    event = structured(line[start:]) if start >= 0 else None
    return line if event is None else line[:start] + canonical(_untimed(event))
