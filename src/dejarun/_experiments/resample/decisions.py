"""Compares a new reply with a recorded decision, as `dejarun diff` does."""

from typing import NamedTuple

from dejarun._analysis import ModelStep
from dejarun._analysis.diff.calls import Call, mismatch
from dejarun._analysis.diff.data import Cleaner, structured, without_prose
from dejarun._analysis.diff.decisions import change_between
from dejarun._analysis.diff.turns import Turn
from dejarun._providers.parts import Reply


class Other(NamedTuple):
    """Another decision. `summary` is equal for those that changed alike, and `words` has this one's values."""

    summary: str
    words: str


class Recorded:
    """The decision of one step. With `ignores_prose`, sentences in a call's arguments are wording too."""

    def __init__(self, step: ModelStep, cleaner: Cleaner, ignores_prose: bool = False) -> None:
        self._step, self._cleaner, self._ignores_prose = step, cleaner, ignores_prose
        self.turn = self._turn(step)
        self._known: dict[object, Other] = {}

    def _turn(self, reply: ModelStep | Reply) -> Turn:
        calls = [
            Call.of(call["name"], without_prose(given) if self._ignores_prose else given, self._cleaner)
            for call in reply.tool_calls
            for given in [call["arguments"]]
        ]
        return Turn(self._step, calls, None if calls else self._cleaner.data(structured(reply.text)), reply.text)

    def is_repeated_by(self, reply: Reply) -> bool:
        """Whether a reply has the very same text."""
        return self._cleaner.text(reply.text).strip() == self._cleaner.text(self._step.text).strip()

    def other(self, reply: Reply) -> Other | None:
        """What a reply decides instead, or None if it decides the same."""
        old, new = self.turn, self._turn(reply)
        if not (new.calls or reply.text.strip()):
            words = f"says nothing ({reply.finish_reason or 'no reason given'})"
            return Other(words, words)
        if (key := (new.item.key, new.label)) == (old.item.key, old.label):
            return None
        if key not in self._known:
            self._known[key] = _described(old, new)
        return self._known[key]


def _described(old: Turn, new: Turn) -> Other:
    if old.item.key == new.item.key and not old.has_another_label(new):
        kinds = ("a label", "free text") if old.label is None else ("free text", "a label")
        return Other("answers with {} instead of {}".format(*kinds), str(new))
    change = change_between(old, new, set())
    # A long value is cut short, so a decision of the same kind is told by where it differs.
    is_alike = mismatch(old.calls, new.calls).altered or None not in (old.data, new.data)
    return Other(change.summary, change.message if is_alike else str(new))
