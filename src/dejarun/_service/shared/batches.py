"""Keeps a batch off a request's tape: one call, in which a shared worker sends the items of several requests.

A worker's items since its last call are remembered by their texts. A call that holds another request's text ends the
tape before it is written. That tape could not have replayed, since a replay has only the one item.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any

from dejarun._engine import context
from dejarun._engine.seam import Call, Lane
from dejarun._errors import DejarunError

_MOST_ITEMS, _MOST_TEXTS, _DEEPEST = 256, 64, 5
_SHORTEST, _SHORTEST_WITHIN, _LONGEST = 3, 12, 80  # characters: of a text, of one sought amid others, and compared


class _Batch:
    def __init__(self) -> None:
        self.items: deque[tuple[str, set[str]]] = deque(maxlen=_MOST_ITEMS)  # the id of a run, and the item's texts
        self.is_sent = False


_batch: ContextVar[_Batch | None] = ContextVar("dejarun.batch", default=None)


def note_taken(owner: Lane, item: Any) -> None:
    """Remember that the current worker took an item which `owner` queued."""
    if (batch := _batch.get()) is None:
        _batch.set(batch := _Batch())
    if batch.is_sent:
        batch.is_sent = False
        batch.items.clear()
    texts = (text for text in _leaves(item, _DEEPEST) if isinstance(text, str) and len(text) >= _SHORTEST)
    batch.items.append((owner.run.id, {text[:_LONGEST] for text in islice(texts, _MOST_TEXTS)}))


def guard(lane: Lane, call: Call) -> None:
    """End the tape of `lane` if this call holds another request's item."""
    if (batch := _batch.get()) is None or not call.numbered:
        return
    batch.is_sent, items = True, list(batch.items)
    others = {text for run, texts in items if run != lane.run.id for text in texts}
    others -= {text for run, texts in items if run == lane.run.id for text in texts}
    with context.passthrough():
        is_mixed = bool(others) and any(_holds(leaf, others) for leaf in _leaves(call.request, 2 * _DEEPEST))
    if is_mixed:
        lane.run.abandon_tape(
            DejarunError(
                "a shared worker made one call for several requests, and no tape holds another request's data. "
                "Name the function that queues the work and waits for it under `boundaries`."
            )
        )


def _holds(leaf: str | bytes, texts: set[str]) -> bool:
    whole = leaf if isinstance(leaf, str) else leaf.decode(errors="replace")
    for text in texts:
        forms = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
        if len(text) >= _SHORTEST_WITHIN:
            forms = (text, forms[0][1:-1], forms[1][1:-1])
        if whole == text or any(form in whole for form in forms):
            return True
    return False


def _leaves(value: Any, depth: int) -> Iterator[str | bytes]:
    """The texts in plain containers, dataclasses and pydantic models."""
    if isinstance(value, str | bytes):
        yield value
        return
    if hasattr(type(value), "__dataclass_fields__") or hasattr(type(value), "__pydantic_fields_set__"):
        value = getattr(value, "__dict__", None)
    if depth and isinstance(value, dict | list | tuple):
        for part in list(value.values() if isinstance(value, dict) else value):
            yield from _leaves(part, depth - 1)
