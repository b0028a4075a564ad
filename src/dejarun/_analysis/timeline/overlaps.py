"""Finds the calls that were under way at the same time. What merely stays open beside them races with nothing."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from dejarun._analysis.steps import Step


def finishing_places(steps: Sequence[Step]) -> dict[Step, tuple[int, int]]:
    """For each call that overlapped calls of other lanes: its place among them by finishing, and their number."""
    places: dict[Step, tuple[int, int]] = {}
    for group in _groups(_calls(steps)):
        ended = sorted((step for step in group if step.finish_order), key=lambda step: step.finish_order or 0)
        if len({step.lane for step in ended}) > 1:
            places |= {step: (place, len(ended)) for place, step in enumerate(ended, 1)}
    return places


def _calls(steps: Sequence[Step]) -> list[Step]:
    holders, tools = {step.inside for step in steps}, {step.n for step in steps if step.kind == "tool"}
    calls = [
        step
        for step in steps
        if step.n and not step.derived and step.inside not in tools and (step.n in tools or step.n not in holders)
    ]
    # Beside a model's calls, a database mostly keeps the books.
    passed_over = ("file", "note", "db") if any(step.kind == "model" for step in steps) else ("file", "note")
    calls = sorted((step for step in calls if step.kind not in passed_over), key=lambda step: step._begin.time)
    starts = [step._begin.time for step in calls]
    during = (range(at + 1, bisect_left(starts, _end(step))) for at, step in enumerate(calls))
    return [step for step, places in zip(calls, during, strict=True) if not _stays_open(step, calls, places)]


def _stays_open(step: Step, calls: list[Step], during: range) -> bool:
    """Whether it is a server, a cursor or a stream of events, and not a call that the program waits for."""
    if step.kind in ("model", "tool") or not during:
        return False
    if step.kind == "process":
        return any(calls[at].kind != "process" for at in during)
    is_a_stream = "event-stream" in str(step._head().get("headers"))
    return step._last is None or step.partial or is_a_stream or step.kind == "input"


def _end(step: Step) -> float:
    return float("inf") if step._last is None else step._last.time


def _groups(calls: list[Step]) -> Iterator[list[Step]]:
    group: list[Step] = []
    end = -1.0
    for step in calls:
        if step._begin.time >= end:
            yield group
            group = []
        group.append(step)
        end = max(end, _end(step))
    yield group
