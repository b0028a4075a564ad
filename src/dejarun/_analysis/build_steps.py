"""Turns a tape's records into steps, and numbers them. Nothing else does, as some steps are on no record."""

import heapq

from dejarun._analysis import agent_streams
from dejarun._analysis.declined import declined
from dejarun._analysis.model_steps import Conversations, ModelStep, as_model_step
from dejarun._analysis.pairing import Asked, nest_mcp_requests, pair
from dejarun._analysis.request_step import RequestStep
from dejarun._analysis.socket_steps import SocketStep
from dejarun._analysis.steps import Step
from dejarun._analysis.tool_steps import DerivedToolStep, HostedToolStep, ToolStep
from dejarun._tape.header import is_request
from dejarun._tape.reader import Recording
from dejarun._tape.records import CHILD_LANE, ORIGIN, TOOLS, WRITING_TOOLS, Answer, Begin, LaneStart, Sent
from dejarun._values import Data


def gather(recording: Recording) -> list[Step]:
    """Every crossing, numbered or not, in the order they began. A derived step follows the step that asked for it."""
    crossings, endings = _crossings(recording)
    crossings = _with_children(crossings)
    conversations = Conversations()
    recorded = [_read(step, conversations) if step._begin.numbered else step for step in crossings]
    first = next((n for n, step in enumerate(recorded) if step._begin.numbered), None)
    if is_request(recording.header) and first is not None:
        recorded[first] = RequestStep(recorded[first])
    paired = pair(recorded)
    steps: list[Step] = []
    for step in recorded:
        steps.append(step)
        if isinstance(step, ModelStep):
            steps += (HostedToolStep(step, call) for call in step.hosted_calls)
        if isinstance(step, ModelStep) and not step.error:
            places = range(len(step.tool_calls))
            steps += (DerivedToolStep(step, place) for place in places if Asked(step, place) not in paired)
    asked_for, steps = steps, _without_calls_never_run(steps, recording)
    _note_calls_not_made(asked_for, set(steps), recording.facts.get(TOOLS, {}))
    _number(steps, endings)
    if (is_fork := recording.header.get("parent") is not None) or ORIGIN in recording.facts:
        _mark_origins(steps, recording.facts.get(ORIGIN, {}), "tape" if is_fork else "live")
    nest_mcp_requests(steps)
    _mark_retries(recorded)
    return steps


def _without_calls_never_run(steps: list[Step], recording: Recording) -> list[Step]:
    """Leave out the calls that a model asked for and the code did not make.

    A tool whose function is intercepted has a recorded step for each call. Any other may have run unseen, unless
    nothing at all happened afterwards, or a fork lacks the writes that the tool made in its parent.
    """
    if writing := recording.facts.get(WRITING_TOOLS):
        left_out = declined(steps, writing)
        steps = [step for step in steps if step not in left_out]
    offered = {} if "imported" in recording.header else recording.facts.get(TOOLS, {})
    # Under the first rules, every tool counted as found in a program that had imported MCP's client.
    is_reliable = recording.header.get("rules") != 1 or "mcp" not in recording.facts.get("package", {})
    kept, is_the_end = [], recording.complete
    for step in reversed(steps):
        is_only_asked = isinstance(step, DerivedToolStep) and not step.in_child and step.name in offered
        if not (is_only_asked and (is_the_end or (is_reliable and offered[step.name] is True))):
            kept.append(step)
            is_the_end = is_the_end and not step._begin.numbered
    return kept[::-1]


def _note_calls_not_made(steps: list[Step], kept: set[Step], offered: dict[str, Data]) -> None:
    for step in steps:
        if isinstance(step, DerivedToolStep) and step._asker and step not in kept:
            is_intercepted = offered.get(step.name) is True
            (step._asker.calls_not_made if is_intercepted else step._asker.calls_unseen).append(step._call)


def _crossings(recording: Recording) -> tuple[list[Step], list[int]]:
    """The crossings, and their ids in the order they ended."""
    steps: list[Step] = []
    by_id: dict[int, Step] = {}
    endings = []
    child_lanes = set()
    for record in recording.records:
        if isinstance(record, LaneStart) and record.label == CHILD_LANE:
            child_lanes.add(record.n)
        elif isinstance(record, Begin):
            in_child = record.lane in child_lanes
            kind = SocketStep if record.kind == "socket" and "protocol" in record.request else Step
            by_id[record.id] = kind(recording, record._replace(numbered=True) if in_child else record)
            by_id[record.id].in_child = in_child
            steps.append(by_id[record.id])
        elif isinstance(record, Sent) and record.id in by_id:
            by_id[record.id]._sent.append(record)
        elif isinstance(record, Answer) and record.id in by_id:
            if record.last and by_id[record.id]._last is None:
                endings.append(record.id)
            by_id[record.id]._take(record)
    return steps, endings


def _with_children(crossings: list[Step]) -> list[Step]:
    """The crossings, with the calls of child processes placed among them by when they began."""
    reported = [step for each in crossings if each.kind == "process" for step in agent_streams.model_steps(each)]
    of_children = sorted([*reported, *(step for step in crossings if step.in_child)], key=_began)
    return list(heapq.merge((step for step in crossings if not step.in_child), of_children, key=_began))


def _began(step: Step) -> int:
    return step._begin.time


def _read(step: Step, conversations: Conversations) -> Step:
    return ToolStep(step) if step.kind == "tool" else as_model_step(step, conversations)


def _mark_origins(steps: list[Step], origins: dict[str, Data], default: str) -> None:
    origin = default
    of_number: dict[int | None, str] = {}
    for step in steps:  # a derived step follows the model step that it comes from
        if step.in_child:
            origin = of_number.get(step.inside, default)
        elif step.id is not None:
            origin = str(origins.get(str(step.id), default))
        step.origin = of_number[step.n] = origin


def _number(steps: list[Step], endings: list[int]) -> None:
    by_id: dict[int | None, Step] = {}
    n = 0
    for step in steps:
        if step._begin.numbered:
            step.n = n = n + 1
        if outer := by_id.get(step._begin.inside):
            step.inside = outer.n or outer.inside
        if step.id is not None:
            by_id[step.id] = step
    for order, step in enumerate((by_id[ended] for ended in endings if by_id[ended].n), 1):
        step.finish_order = order


def _mark_retries(steps: list[Step]) -> None:
    failed: dict[int, Step] = {}  # by lane, its latest request if that failed
    for step in steps:
        if step.n is None or step.kind not in ("model", "http"):
            continue
        before = failed.pop(step.lane, None)
        if before is not None and _asked(before) == _asked(step):
            step.retry_of = before.retry_of or before.n
        if step.error or not step.answered or step._refused:
            failed[step.lane] = step


def _asked(step: Step) -> object:
    request = step.request
    return [request.get(key) for key in ("method", "url", "body")] if step._begin.kind == "http" else request
