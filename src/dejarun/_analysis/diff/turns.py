"""A run's decisions, in the form in which they are compared."""

from dataclasses import dataclass
from functools import cached_property

from dejarun._analysis import ModelStep, Tape, ToolStep
from dejarun._analysis.diff.align import Item
from dejarun._analysis.diff.calls import Call, spelled
from dejarun._analysis.diff.data import Cleaner, brief, canonical, has_facts, label, structured, without_prose
from dejarun._values import Data


@dataclass(eq=False)
class Turn:
    """One decision.

    Attributes:
        data: The answer, if it is JSON.
        text: The answer, if it is not the step's own.
    """

    step: ModelStep
    calls: list[Call]
    data: Data
    text: str | None = None

    @property
    def said(self) -> str:
        return self.step.text if self.text is None else self.text

    @cached_property
    def facts(self) -> Data:
        return without_prose(self.data)

    @cached_property
    def label(self) -> str | None:
        """The answer, if it is a word, a label or a number."""
        return None if self.calls or self.data is not None else label(self.said)

    @property
    def is_free_text(self) -> bool:
        return not self.calls and self.label is None and (self.data is None or not has_facts(self.facts))

    @property
    def unasked(self) -> list[Call]:
        """The calls that ran after it, though the reply does not name them."""
        return self.calls[len(self.step.tool_calls) :]

    def is_the_reply_of(self, other: "Turn") -> bool:
        """Whether the model itself said the same, whatever the code did next."""
        own = (sorted(call.key for call in turn.calls[: len(turn.step.tool_calls)]) for turn in (self, other))
        return next(own) == next(own) and (bool(self.step.tool_calls) or self.step.text == other.step.text)

    def has_another_label(self, other: "Turn") -> bool:
        return None not in (self.label, other.label) and self.label != other.label

    @cached_property
    def item(self) -> Item:
        key = (*sorted(call.key for call in self.calls), canonical(self.facts))
        family = (frozenset(call.name for call in self.calls), self.data is None)
        return Item(key, family, minor=not self.calls and self.data is None)

    def __str__(self) -> str:
        if self.calls:
            return f"calls {spelled(self.calls)}"
        return f"answers {brief(self.said if self.data is None else self.data, 90)}"


def turns(tape: Tape, volatile: tuple[str, ...]) -> list[Turn]:
    """A tool that ran although no reply names it counts with the reply before it: some agents ask in text or code."""
    cleaner = Cleaner(tape, volatile)
    found: dict[int | None, Turn] = {}
    for step, asked, text in tape.decisions:
        calls = [Call.of(call["name"], call["arguments"], cleaner) for call in asked]
        found[step.n] = Turn(step, calls, None if calls else cleaner.data(structured(text)))
    parents = {lane["n"]: lane["parent"] for lane in tape.lanes}
    latest: dict[tuple[int | None, int | None], Turn] = {}  # by enclosing step and lane, with None for any lane
    for later in tape.steps:
        if later.n in found:
            latest[later.inside, later.lane] = latest[later.inside, None] = found[later.n]
        elif isinstance(later, ToolStep) and later.asked_by is None:
            lane: int | None = later.lane
            while lane is not None and (later.inside, lane) not in latest:
                lane = parents[lane] if parents.get(lane, lane) < lane else None
            if turn := latest.get((later.inside, lane)):
                turn.calls.append(Call.of(later.name, later.arguments, cleaner))
    return list(found.values())
