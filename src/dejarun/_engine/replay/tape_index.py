"""A tape, laid out for replaying: which crossings it holds, and the place of each event in the order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import count, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from dejarun._kinds.http.ignored_hosts import is_ignored
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import CHILD_LANE, Answer, Begin, LaneStart, Output, Position, Record, Sent, Turn, Values
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.order.order import Order
    from dejarun._tape.reader import Recording


class LoopEvent(NamedTuple):
    event: int
    ticks: int
    idle: bool
    from_thread: bool


def is_log(name: str) -> bool:
    """Whether the file step of this name appends to a log, where edited code may write other lines."""
    return name.startswith("append to ") and name.endswith(".log")


def unpacked(packed: list[tuple[Any, int | None]]) -> Iterator[tuple[Answer, int | None]]:
    for answer, event in packed:
        if type(answer) is Pieces:
            yield from zip(answer, repeat(None) if event is None else count(event), strict=False)
        else:
            yield answer, event


class Entry:
    """One recorded crossing."""

    __slots__ = ("begin", "is_log", "is_required", "over", "packed", "sent", "used")

    def __init__(self, begin: Begin, is_required: bool) -> None:
        self.is_log = begin.kind == "file" and is_log(begin.name)
        self.is_required = is_required and not self.is_log  # a replay must use it
        self.begin = begin
        self.packed: list[tuple[Any, int | None]] = []  # as `answers`, but a row of pieces has the event of its first
        self.sent: list[Sent] = []
        self.over = False  # it had ended when the recording did
        self.used = False

    @property
    def answers(self) -> list[tuple[Answer, int | None]]:
        """Each with its event, if it is in the order. The list may be changed."""
        self.packed[:] = unpacked(self.packed)
        return self.packed

    @answers.setter
    def answers(self, answers: list[tuple[Answer, int | None]]) -> None:
        self.packed = answers

    def __str__(self) -> str:
        return f"{self.begin.kind} {self.begin.name}"


class TapeIndex:
    def __init__(self, recording: Recording, order: Order, ignored_hosts: tuple[str, ...]) -> None:
        self._ignored_hosts = ignored_hosts
        self.entries: dict[int, Entry] = {}
        self.steps: list[Entry] = []
        self.lanes: dict[tuple[int, str, int], int] = {}
        self.bodies: dict[str, int] = {}  # the lane of each tool step, by its label
        # By lane, the lane's latest step, and key: an extra or missing wait upsets nothing past the next step.
        self.turns: dict[tuple[int, int, str], deque[tuple[int, Data]]] = {}
        self.loop_turns: dict[tuple[int, str, Data], int] = {}
        self.loop_events: dict[int, deque[LoopEvent]] = {}
        self.values: list[Values] = []
        self.output: list[bytes] = []
        self._order = order
        self._is_ordered = "imported" not in recording.header
        self._latest_step: dict[int, int] = {}
        self.of_children: dict[int, list[Record]] = {}  # by the id of a process, the crossings of that child
        self._child_lanes: set[int] = set()
        self._in_children: dict[int | None, list[Record]] = {}  # the same lists, by the id of each crossing
        for record in recording.packed:
            if self._child_lanes and self._is_a_childs(record):
                continue
            if isinstance(record, (Answer, Pieces)):
                self._add_answer(record)
            elif type(record) is Begin:
                self._add_begin(record)
            elif type(record) is Turn:
                self._add_turn(record)
            elif type(record) is Sent:
                self.entries[record.id].sent.append(record)
            elif type(record) is LaneStart:
                self.lanes[record.parent, record.label, record.ordinal] = record.n
                if record.label.startswith("step "):
                    self.bodies[record.label] = record.n
                elif record.label == CHILD_LANE:
                    self._child_lanes.add(record.n)
            elif type(record) is Values:
                self.values.append(record)
            elif type(record) is Output:
                self.output.append(record.data)

    def _is_a_childs(self, record: Record | Pieces) -> bool:
        """Whether a record is of a child process. If so it is kept apart, since no replay asks for it."""
        if type(record) is Begin and record.lane in self._child_lanes:
            outer = self._in_children.get(record.inside)
            self._in_children[record.id] = (
                self.of_children.setdefault(record.inside or 0, []) if outer is None else outer
            )
        if (kept := self._in_children.get(getattr(record, "id", None))) is not None:
            kept.extend(record) if isinstance(record, Pieces) else kept.append(record)
        return kept is not None

    def _event(self, lane: int | None, position: Position, from_thread: bool = False) -> int:
        event = self._order.add(lane)
        if position is not None:
            loop, ticks, idle = position
            self.loop_events.setdefault(loop, deque()).append(LoopEvent(event, ticks, bool(idle), from_thread))
        return event

    def _add_begin(self, begin: Begin) -> None:
        ignored = begin.kind == "note" or (
            begin.kind == "http" and is_ignored(begin.request["url"], self._ignored_hosts)
        )
        entry = self.entries[begin.id] = Entry(begin, begin.numbered and not ignored)
        if begin.numbered:
            self.steps.append(entry)
        if entry.is_required:
            self._latest_step[begin.lane] = begin.id

    def _add_answer(self, answer: Answer | Pieces) -> None:
        entry = self.entries[answer.id]
        if isinstance(answer, Pieces):
            ordered = self._is_ordered and entry.is_required
            return entry.packed.append((answer, self._order.add(None, len(answer)) if ordered else None))
        entry.over |= answer.last
        if answer.op != "closed":
            ordered = self._is_ordered and (entry.is_required or answer.position is not None)
            entry.packed.append((answer, self._event(None, answer.position) if ordered else None))

    def _add_turn(self, turn: Turn) -> None:
        if turn.position is not None:
            self.loop_turns[turn.lane, turn.key, turn.value] = self._event(None, turn.position, turn.key == "post")
        elif turn.key == "signal":
            event = self._event(None, None)
            self._order.signals[event] = turn.value
            self.turns.setdefault((0, 0, "signal"), deque()).append((event, turn.value))
        else:
            key = (turn.lane, self._latest_step.get(turn.lane, 0), turn.key)
            self.turns.setdefault(key, deque()).append((self._event(turn.lane, None), turn.value))

    def skip_inside(self, tool: Entry) -> None:
        """A tool's body is not going to run, so nothing that it did will be asked for."""
        ids, lanes = {tool.begin.id}, {self.bodies.get(f"step {tool.begin.id}")}
        for (parent, _, _), n in self.lanes.items():
            if parent in lanes:
                lanes.add(n)
        for entry in self.entries.values():
            if entry.begin.inside in ids and not entry.used:
                ids.add(entry.begin.id)
                self.skip(entry)
        for (lane, _, _), turns in self.turns.items():
            for event, _ in turns if lane in lanes else ():
                self._order.drop(event)
        for (lane, _, _), event in self.loop_turns.items():
            if lane in lanes:
                self._order.drop(event)

    def forget_turns(self) -> None:
        """The run has left the recording, so what threads saw of each other no longer holds. Sleeps stay."""
        for key in [key for key in self.turns if not key[2].startswith("sleep")]:
            for event, _ in self.turns.pop(key):
                self._order.drop(event)
        for post in [post for post in self.loop_turns if post[1] == "post"]:
            self._order.drop(self.loop_turns.pop(post))

    def skip(self, entry: Entry) -> None:
        entry.used = True
        for _, event in unpacked(entry.packed):
            if event is not None:
                self._order.drop(event)

    def unused_steps(self) -> Iterator[Entry]:
        return (entry for entry in self.steps if entry.is_required and not entry.used)
