"""All the steps of a run in one value, whose size grows in line with its turns. `viewer/src/unpack.ts` reads it.

A sequence is `{base, parts}`. Each part is the number of an item in the pool, or `[start, end]` of the sequence that
step `base` has in the same field.
"""

import json
from collections.abc import Hashable, Iterable

from dejarun._analysis import ModelStep, Tape
from dejarun._providers.parts import Json
from dejarun._viewer.details import Details

_CUT = "}"  # a request's text is pooled in the pieces between these


class _Pool:
    def __init__(self) -> None:
        self.items: list[object] = []
        self._numbers: dict[Hashable, int] = {}
        self._recent: dict[int, tuple[object, int]] = {}  # by identity: successive prompts share their messages
        self._sequences: dict[tuple[str, int | None], list[int]] = {}

    def sequence(self, field: str, n: int | None, base: int | None, items: Iterable[object]) -> Json:
        numbers = self._sequences[field, n] = list(map(self._number, items))
        earlier = self._sequences.get((field, base), [])
        places = {number: place for place, number in reversed(list(enumerate(earlier)))}
        parts: list[int | list[int]] = []
        run: list[int] | None = None
        for number in numbers:
            if run is not None and run[1] < len(earlier) and earlier[run[1]] == number:
                run[1] += 1
            else:
                run = [places[number], places[number] + 1] if number in places else None
                parts.append(run or number)
        return {"base": base, "parts": parts}

    def _number(self, item: object) -> int:
        if isinstance(item, str):
            return self._numbers.get(item) or self._add(item, item)
        if id(item) not in self._recent:
            if len(self._recent) > 20_000:
                self._recent.clear()
            self._recent[id(item)] = item, self._add((json.dumps(item),), item)
        return self._recent[id(item)][1]

    def _add(self, key: Hashable, item: object) -> int:
        if (number := self._numbers.setdefault(key, len(self.items))) == len(self.items):
            self.items.append(item)
        return number


def pack(tape: Tape, details: Details, raw: bool) -> Json:
    pool, steps = _Pool(), []
    for step in tape.steps:
        detail: Json = details.of(step) | {"raw": details.raw(step) if raw else None}
        if isinstance(step, ModelStep):
            model = detail["model"]
            for field in ("messages", "tools"):
                model[field] = pool.sequence(field, step.n, model["base"], model[field])
            model["dropped"] = pool.sequence("dropped", step.n, None, model["dropped"])
            if raw and isinstance(body := detail["raw"].get("request_body"), str):
                detail["raw"]["request_body"] = None
                detail["pieces"] = pool.sequence("pieces", step.n, model["base"], body.split(_CUT))
        steps.append(detail)
    return {"pool": pool.items, "steps": steps}
