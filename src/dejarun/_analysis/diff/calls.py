"""Tool calls, and the words for how two groups of them differ."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dejarun._analysis.diff.data import Cleaner, brief, canonical, changed_fields, describe, listed
from dejarun._analysis.prompts import beyond
from dejarun._kinds.comparing import differing
from dejarun._values import Data

_MOST_RIVALS = 20  # calls of one tool among which the nearest is looked for


class Call(NamedTuple):
    name: str
    arguments: Data
    key: str

    @classmethod
    def of(cls, name: Data, arguments: Data, cleaner: Cleaner) -> "Call":
        arguments = cleaner.data(arguments, str(name))
        return cls(str(name), arguments, canonical([name, arguments]))

    def __str__(self) -> str:
        if not isinstance(self.arguments, dict):
            return f"{self.name}({brief(self.arguments)})"
        return f"{self.name}({', '.join(f'{name}={brief(value)}' for name, value in self.arguments.items())})"


class Mismatch(NamedTuple):
    """What is left of two groups of calls once those in both are taken out."""

    removed: list[Call]
    added: list[Call]
    altered: list[tuple[Call, Call]]

    @property
    def tools(self) -> set[str]:
        return {call.name for call in (*self.removed, *self.added, *(old for old, _ in self.altered))}

    @property
    def summary(self) -> str:
        parts = sorted(
            {f"calls {a.name} with another {changed_fields(a.arguments, b.arguments)}" for a, b in self.altered}
        )
        if self.removed and self.added:
            parts.append(f"calls {names(self.added)} instead of {names(self.removed)}")
        elif self.removed or self.added:
            parts.append(f"now skips {names(self.removed)}" if self.removed else f"now also calls {names(self.added)}")
        return "; ".join(parts)

    @property
    def message(self) -> str:
        parts = [f"calls {a.name} with {describe(a.arguments, b.arguments)}" for a, b in self.altered]
        if self.removed and self.added:
            parts.append(f"calls {names(self.added)} instead of {names(self.removed)}")
            parts[-1] += f": {spelled(self.removed)} -> {spelled(self.added)}"
        elif self.removed:
            parts.append(f"now skips {spelled(self.removed)}")
        elif self.added:
            parts.append(f"now also calls {spelled(self.added)}")
        return "; ".join(parts)


def names(calls: Iterable[Call]) -> str:
    return listed(sorted({call.name for call in calls}))


def spelled(calls: Iterable[Call]) -> str:
    return ", ".join(map(str, calls))


def mismatch(a: Sequence[Call], b: Sequence[Call]) -> Mismatch:
    """Compare two groups in which order means nothing. Calls of one tool are paired with the nearest."""
    spare: dict[str, list[Call]] = {}
    for call in _beyond(b, a):
        spare.setdefault(call.name, []).append(call)
    removed, altered = [], []
    for call in _beyond(a, b):
        if rivals := spare.get(call.name):
            distances = [len(list(differing(call.arguments, other.arguments))) for other in rivals[:_MOST_RIVALS]]
            altered.append((call, rivals.pop(distances.index(min(distances)))))
        else:
            removed.append(call)
    return Mismatch(removed, [call for rivals in spare.values() for call in rivals], altered)


def _beyond(calls: Sequence[Call], others: Sequence[Call]) -> list[Call]:
    return [calls[place] for place in beyond([call.key for call in calls], [call.key for call in others])]
