"""Tells a run's story from its bookkeeping. The terminal and the viewer both fold a timeline by this."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from dejarun._analysis import Step, Tape
from dejarun._analysis.labels import counted
from dejarun._analysis.request_step import RequestStep
from dejarun._analysis.timeline.failures import fatal_step
from dejarun._analysis.writing import is_write, only_asks

_FEW = 3  # so many steps in a row are shown, whatever they are
_LONG = 30  # a run with no model and no tool has no other story, so nothing of a shorter one is folded


class Fold(NamedTuple):
    """Steps in a row that are shown as one line."""

    steps: list[Step]

    @property
    def writes(self) -> int:
        return sum(map(is_write, self.steps))

    @property
    def failures(self) -> int:
        return sum(bool(step.error or step._refused) for step in self.steps)

    def __str__(self) -> str:
        kinds = Counter(step.kind for step in self.steps).most_common()
        size = f"{counted(len(self.steps), 'step')} ({', '.join(f'{n:,} {kind}' for kind, n in kinds)})"
        size = counted(len(self.steps), f"{kinds[0][0]} step") if len(kinds) == 1 else size
        failed = f", {self.failures:,} failed" * bool(self.failures)
        return f"{size}, {counted(self.writes, 'write') if self.writes else 'no writes'}{failed}"


def folded(tape: Tape) -> list[Step | Fold]:
    """A tape's steps in their order, with each stretch of bookkeeping as one item."""
    has_a_story = any(step.kind in ("model", "tool") for step in tape.steps)
    if not has_a_story and len(tape.steps) <= _LONG:
        return list(tape.steps)
    fatal, parents = fatal_step(tape), {step.inside for step in tape.steps}

    def is_of_the_story(step: Step) -> bool:
        is_a_turn = step.kind in ("model", "tool", "note") or isinstance(step, RequestStep)
        return is_a_turn or step is fatal or step.n in parents or step.origin == "edited"

    items: list[Step | Fold] = []
    has_begun = not has_a_story
    for is_kept, group in groupby(tape.steps, is_of_the_story):
        steps = list(group)
        items += steps if is_kept or len(steps) <= _FEW else _gap(steps, has_begun)
        has_begun |= any(step.kind in ("model", "tool") for step in steps)
    return items


def _gap(steps: list[Step], has_begun: bool) -> Iterator[Step | Fold]:
    """What lies between two steps of the story. The few that reach other people or programs stay in sight."""
    outward = [step for step in steps if _reaches_out(step)]
    names = Counter(step.name for step in outward if step.kind == "process")
    outward = [step for step in outward if has_begun or names[step.name] < 2]  # what getting ready repeats is routine
    if len(outward) > _FEW * (1 + has_begun):
        outward = [step for step in outward if step.kind in ("http", "socket", "input")]
    kept = set(outward if len(outward) <= _FEW * (1 + has_begun) else ())
    for is_kept, group in groupby(steps, kept.__contains__):
        stretch = list(group)
        yield from stretch if is_kept or len(stretch) == 1 else [Fold(stretch)]


def _reaches_out(step: Step) -> bool:
    if step.kind == "socket" and step._begin.request.get("extra", {}).get("what") == "db":
        return False
    if step.kind == "process":
        return step.inside is not None or not only_asks(step)
    return step.kind in ("call", "input") or (step.kind in ("http", "socket") and is_write(step))
