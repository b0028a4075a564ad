"""Finds the recorded call that answers a new one: by content, then by lane and order.

What counts as the same content is up to the call's kind. Changing that is a change of the tape's `rules`.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import count, repeat
from typing import TYPE_CHECKING, Any

from dejarun._kinds import KINDS
from dejarun._kinds.kind import ADAPTER, Call, Kind, Request
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import Answer, Begin, Sent

if TYPE_CHECKING:
    from dejarun._engine.order.order import Order
    from dejarun._kinds.comparing import Comparer
    from dejarun._tape.reader import Recording

_Family = tuple[str, str | None]  # a step's kind, and its adapter: only calls of one family can match


class Entry:
    """One recorded call.

    Attributes:
        is_required: A replay must make this call.
        log: The file that it appends to, if that is a log.
        packed: Its answers, each with its event if it has a place in the order. A row of `Pieces` has its first's.
        over: It had ended when the recording did.
    """

    __slots__ = ("begin", "is_required", "log", "over", "packed", "sent", "used")

    def __init__(self, begin: Begin, is_required: bool) -> None:
        self.begin = begin
        self.log = KINDS[begin.kind].log_path(begin.request)
        self.is_required = is_required and not self.log
        self.packed: list[tuple[Any, int | None]] = []
        self.sent: list[Sent] = []
        self.over = self.used = False

    @property
    def answers(self) -> list[tuple[Answer, int | None]]:
        """A copy of `packed`, with an answer for each piece."""
        return list(unpacked(self.packed))

    def __str__(self) -> str:
        return f"{self.begin.kind} {self.begin.name}"


def unpacked(packed: Iterable[tuple[Any, int | None]]) -> Iterator[tuple[Answer, int | None]]:
    for answer, event in packed:
        if type(answer) is Pieces:
            yield from zip(answer, repeat(None) if event is None else count(event), strict=False)
        else:
            yield answer, event


def _family(call: Call | Begin) -> _Family:
    return call.kind, call.request.get(ADAPTER)


def _first_unused(entries: deque[Entry] | None) -> Entry | None:
    while entries and entries[0].used:
        entries.popleft()
    return entries[0] if entries else None


class _Alike:
    """The entries with one content: `every` one, and the queues of each lane and, under None, of all lanes."""

    def __init__(self) -> None:
        self.every: list[Entry] = []
        self.queues: dict[int | None, deque[Entry]] = {}


class Matcher:
    """Hands out a tape's entries. The caller holds the run's lock, and is in `passthrough`.

    Attributes:
        on_mismatch: Sees a request that matches nothing, with the one that its lane made next in the recording. It
            may teach the redactor something, since matching is then tried again.
    """

    def __init__(self, recording: Recording, entries: Iterable[Entry], comparer: Comparer, order: Order) -> None:
        self._recording, self._entries, self._comparer, self._order = recording, list(entries), comparer, order
        self.on_mismatch: Callable[[Request, Request], object] | None = None
        self._in_lane: dict[tuple[int, _Family], deque[Entry]] = {}
        self._by_content: dict[_Family, dict[bytes, _Alike]] = {}
        for entry in self._entries:
            self._in_lane.setdefault((entry.begin.lane, _family(entry.begin)), deque()).append(entry)

    def take(self, lane: int, call: Call) -> Entry | None:
        """Use up the unused entry that matches: this lane's earliest, else the earliest of all."""
        entry = _first_unused(self._in_lane.get((lane, _family(call))))
        if entry is None or not self._is_same(call, entry.begin):
            alike = self._alike(call)
            if entry is not None and not alike.every and self.on_mismatch is not None:
                self.on_mismatch(call.request, self._recording.request(entry.begin))
                alike = self._alike(call)
            entry = _first_unused(alike.queues.get(lane)) or _first_unused(alike.queues.get(None))
        if entry is not None:
            entry.used = True
        return entry

    def skip(self, entry: Entry) -> None:
        """Use up an entry whose answers nobody is going to take."""
        entry.used = True
        for answer, event in entry.packed:
            if event is not None:
                self._order.drop(event, len(answer) if type(answer) is Pieces else 1)

    def next_step(self, lane: int, call: Call) -> Entry | None:
        """The lane's next unused step of the same kind as a call, whatever its content."""
        entries = self._in_lane.get((lane, _family(call)), ())
        return next((entry for entry in entries if entry.is_required and not entry.used), None)

    def unused_like(self, call: Call) -> list[Entry]:
        """The unused steps of the same kind as a call, in any lane."""
        return [e for e in self._entries if e.is_required and not e.used and _family(e.begin) == _family(call)]

    def alike(self, call: Call) -> list[Entry]:
        """Every entry with a call's content, used or not."""
        return list(self._alike(call).every)

    def essence(self, call: Call, of: Entry | None = None) -> Any:
        """What is matched of a call, or of a recorded one by that call's rules, as a JSON value."""
        request = call.request if of is None else self._recording.request(of.begin)
        return (call.adapter or KINDS[call.kind]).essence(self._comparer, request)

    def _alike(self, call: Call) -> _Alike:
        kind = call.adapter or KINDS[call.kind]
        if (family := _family(call)) not in self._by_content:  # built only when needed, as it reads every request
            index: dict[bytes, _Alike] = {}
            for entry in (each for each in self._entries if _family(each.begin) == family):
                alike = index.setdefault(self._digest(kind, self._recording.request(entry.begin)), _Alike())
                alike.every.append(entry)
                for lane in (entry.begin.lane, None):
                    alike.queues.setdefault(lane, deque()).append(entry)
            self._by_content[family] = index
        return self._by_content[family].get(self._digest(kind, call.request)) or _Alike()

    def _is_same(self, call: Call, begin: Begin) -> bool:
        kind = call.adapter or KINDS[call.kind]
        if kind.is_plainly_same(self._comparer, self._recording, begin, call.request):
            return True
        return self._digest(kind, call.request) == self._digest(kind, self._recording.request(begin))

    def _digest(self, kind: Kind, request: Request) -> bytes:
        return sha256(json.dumps(kind.essence(self._comparer, request), sort_keys=True).encode()).digest()
