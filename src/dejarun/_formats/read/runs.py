"""What every importer makes of its source, and the tape records that it becomes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from dejarun._providers import parts
from dejarun._tape.records import Answer, Begin, End, Fact, Record
from dejarun._values import Data, values

ONLY_READABLE = "It has no HTTP requests as they were sent, nor anything that the program read."
_LONG_PROMPT = 24  # messages


@dataclass(eq=False)
class Crossing:
    """One step.

    Attributes:
        answers: `(op, value)` pairs.
        error: `{type, message}`.
        started: In microseconds since the epoch, where the source tells.
        took: In microseconds, where the source tells how long it took and not when it ended.
    """

    kind: str
    name: str
    request: dict[str, Data]
    answers: list[tuple[str, Data]]
    error: dict[str, Data] | None = None
    started: int | None = None
    ended: int | None = None
    inside: Crossing | None = None
    site: str | None = None
    finished: bool = True
    took: int = 0


@dataclass
class Run:
    """One run of the source.

    Attributes:
        lacks: Sentences on what the source left out or cut short.
        replayable: It holds HTTP exchanges that a client can be given.
        overlapping: Steps end in the order of their times. Otherwise each ends before the next begins.
        verbatim: Its reader takes every record whole or refuses the file, so there is nothing to account for.
        traced: It comes from a tracer, which may have been told to keep no content.
        sources: The objects of the file that it was read from, if the file holds several runs.
        excused: Objects of the file that hold no message, or only repeat one.
        unknown: Objects of the file whose type its reader does not know.
        left_out: `{place, count, first}` for what the file holds and the run does not. `accounting` fills it in.
    """

    format: str
    crossings: list[Crossing]
    lacks: list[str]
    labels: dict[str, Data] = field(default_factory=dict)
    facts: list[Fact] = field(default_factory=list)
    replayable: bool = False
    overlapping: bool = False
    exit_code: int | None = 0
    verbatim: bool = False
    traced: bool = False
    sources: list[Data] = field(default_factory=list)
    excused: list[Data] = field(default_factory=list)
    unknown: list[Data] = field(default_factory=list)
    left_out: list[dict[str, Data]] = field(default_factory=list)

    @property
    def started(self) -> int | None:
        return min((step.started for step in self.crossings if step.started is not None), default=None)

    def records(self, now: int) -> Iterator[Record]:
        """A step that has no time takes that of the step before it, or `now`."""
        clock = self.started or now
        ids = {step: n for n, step in enumerate(self.crossings, 1)}
        running: list[tuple[int, int, Crossing]] = []
        latest = clock
        requests = _without_repeats(self.crossings)
        for step, n in ids.items():
            clock = step.started or (latest if step.took else clock)
            ancestors = set(_ancestors(step))
            done = [r for r in running if r[2] not in ancestors and (r[0] <= clock or not self.overlapping)]
            yield from _endings(done)
            running = [each for each in running if each not in done]
            inside = ids.get(step.inside) if step.inside else None
            yield Begin(n, 0, step.kind, step.name, requests.get(step, step.request), step.site, clock, True, inside)
            running.append((max(step.ended or clock + step.took, clock), n, step))
            latest = max(latest, running[-1][0])
        yield from _endings(running)
        yield from self.facts
        if self.exit_code is not None:
            yield Fact("outcome", "closed", True)
            yield End(self.exit_code, latest)


def _without_repeats(steps: list[Crossing]) -> dict[Crossing, dict[str, Data]]:
    """Shorter requests for the long prompts that only add to the call before, or a tape would grow quadratically."""
    requests = {}
    latest: dict[Crossing | None, Crossing] = {}
    for n, step in enumerate(steps):
        if step.kind != "model":
            continue
        before, asked = latest.get(step.inside), step.request["messages"]
        if before is not None and len(asked) > _LONG_PROMPT:
            reply = before.answers[0][1]
            said = parts.message(
                "assistant", reply["text"], reasoning=reply["reasoning"], tool_calls=reply["tool_calls"]
            )
            known = [*before.request["messages"], said]
            if asked[: len(known)] == known:
                reply["id"] = reply.get("id") or f"before {n}"
                requests[step] = step.request | {"messages": asked[len(known) :], "continues": reply["id"]}
        if step.answers and not step.error:
            latest[step.inside] = step
    return requests


def _ancestors(step: Crossing) -> Iterator[Crossing]:
    while step.inside is not None:
        step = step.inside
        yield step


def _endings(steps: list[tuple[int, int, Crossing]]) -> Iterator[Answer]:
    for time, n, step in sorted(steps, key=lambda each: (each[0], -each[1])):
        ends = step.finished and step.error is None
        for count, (op, value) in enumerate(step.answers, 1):
            yield Answer(n, op, value, None, time, last=ends and count == len(step.answers))
        if step.error is not None:
            op = "head" if step.kind == "http" else "result"
            yield Answer(n, op, None, {"data": None} | step.error, time, last=True)


def model_step(fields: dict[str, Data], error: dict[str, Data] | None = None) -> Crossing:
    """A model call without its bytes, from the fields that `show --json` gives one, and its `operation`."""
    request = {
        "provider": fields.get("provider"),
        "requested_model": fields.get("requested_model"),
        "params": fields.get("params") or {},
        "messages": fields.get("messages") or [],
        "tools": fields.get("tools") or [],
    }
    reply = {
        "model": fields.get("model"),
        "text": fields.get("text") or "",
        "reasoning": fields.get("reasoning") or "",
        "tool_calls": fields.get("tool_calls") or [],
        "usage": fields.get("usage") or {},
        "finish_reason": fields.get("finish_reason"),
    }
    reply |= {"other_blocks": blocks} if (blocks := fields.get("other_blocks")) else {}
    said = reply["text"] or reply["tool_calls"] or reply["reasoning"]
    answers: list[tuple[str, Data]] = [("result", reply)] if said or not error else []
    return Crossing("model", fields.get("operation") or "chat", request, answers, error)


def tool_step(
    name: str, arguments: Data, result: Data, call_id: Data = None, error: dict[str, Data] | None = None
) -> Crossing:
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"input": arguments}
    request = {"name": name, "arguments": values.dump(arguments), "extra": {"call_id": call_id} if call_id else {}}
    return Crossing("tool", name, request, [] if error else [("result", values.dump(result))], error)
