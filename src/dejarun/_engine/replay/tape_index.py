"""A tape, laid out for replaying: which crossings it holds, and the place of each event in the order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from dejarun._engine import context
from dejarun._engine.replay.matching import Entry, Matcher
from dejarun._engine.seam import BODY
from dejarun._kinds import KINDS
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import CHILD_LANE, Answer, Begin, LaneStart, Output, Position, Record, Sent, Turn, Values
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._analysis import Step, Tape
    from dejarun._engine.order.order import Order
    from dejarun._kinds.comparing import Comparer
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording


class LoopEvent(NamedTuple):
    event: int
    ticks: int
    idle: bool
    from_thread: bool


class TapeIndex:
    """Attributes: `entries`, by the id of each crossing; `steps`, the numbered ones; `matcher`, which finds them."""

    def __init__(self, recording: Recording, order: Order, settings: Settings, comparer: Comparer) -> None:
        self.recording, self._settings = recording, settings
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
        self.order = order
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
                if record.label.startswith(BODY):
                    self.bodies[record.label] = record.n
                elif record.label == CHILD_LANE:
                    self._child_lanes.add(record.n)
            elif isinstance(record, Values):
                self.values.append(record)
            elif type(record) is Output:
                self.output.append(record.data)
        self.matcher = Matcher(recording, self.entries.values(), comparer, order)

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
        event = self.order.add(lane)
        if position is not None:
            loop, ticks, idle = position
            self.loop_events.setdefault(loop, deque()).append(LoopEvent(event, ticks, bool(idle), from_thread))
        return event

    def _add_begin(self, begin: Begin) -> None:
        is_required = begin.numbered and KINDS[begin.kind].is_required(begin, self._settings)
        entry = self.entries[begin.id] = Entry(begin, is_required)
        if begin.numbered:
            self.steps.append(entry)
        if entry.is_required:
            self._latest_step[begin.lane] = begin.id

    def _add_answer(self, answer: Answer | Pieces) -> None:
        entry = self.entries[answer.id]
        if isinstance(answer, Pieces):
            ordered = self._is_ordered and entry.is_required
            return entry.packed.append((answer, self.order.add(None, len(answer)) if ordered else None))
        entry.over |= answer.last
        if answer.op != "closed":
            ordered = self._is_ordered and (entry.is_required or answer.position is not None)
            entry.packed.append((answer, self._event(None, answer.position) if ordered else None))

    def _add_turn(self, turn: Turn) -> None:
        if turn.position is not None:
            self.loop_turns[turn.lane, turn.key, turn.value] = self._event(None, turn.position, turn.key == "post")
        elif turn.key == "signal":
            event = self._event(None, None)
            self.order.signals[event] = turn.value
            self.turns.setdefault((0, 0, "signal"), deque()).append((event, turn.value))
        else:
            key = (turn.lane, self._latest_step.get(turn.lane, 0), turn.key)
            self.turns.setdefault(key, deque()).append((self._event(turn.lane, None), turn.value))

    def skip_inside(self, tool: Entry) -> None:
        """Pass over all that a tool's body did, since it is not going to run."""
        ids, lanes = {tool.begin.id}, {self.bodies.get(f"{BODY}{tool.begin.id}")}
        for (parent, _, _), n in self.lanes.items():
            if parent in lanes:
                lanes.add(n)
        for entry in self.entries.values():
            if entry.begin.inside in ids and not entry.used:
                ids.add(entry.begin.id)
                self.matcher.skip(entry)
        for (lane, _, _), turns in self.turns.items():
            for event, _ in turns if lane in lanes else ():
                self.order.drop(event)
        for (lane, _, _), event in self.loop_turns.items():
            if lane in lanes:
                self.order.drop(event)

    def forget_turns(self) -> None:
        """Stop ordering threads at their locks and queues, since the run has left the recording. Sleeps stay."""
        for key in [key for key in self.turns if not key[2].startswith("sleep")]:
            for event, _ in self.turns.pop(key):
                self.order.drop(event)
        for post in [post for post in self.loop_turns if post[1] == "post"]:
            self.order.drop(self.loop_turns.pop(post))

    def caller_keys(self) -> list[str]:
        """The keys of the tape's values and waits. Each timer has a value."""
        waiting = map(str, self.recording.facts.get("waiting", {}).values())
        return [*(record.key for record in self.values), *(key for _, _, key in list(self.turns)), *waiting]

    def unused_steps(self) -> Iterator[Entry]:
        return (entry for entry in self.steps if entry.is_required and not entry.used)

    # The tape as people see it. It takes time to read, so that waits until something needs it.

    @cached_property
    def tape(self) -> Tape:
        with context.passthrough():
            from dejarun._analysis import Tape

            return Tape(self.recording)

    @cached_property
    def _shown(self) -> dict[int | None, Step]:
        return {step.id: step for step in self.tape.steps}

    @cached_property
    def model_endpoints(self) -> dict[str, bool]:
        from dejarun._analysis.model_steps import model_endpoints

        return model_endpoints(self.tape.steps)

    def step(self, entry: Entry) -> Step | None:
        return self._shown.get(entry.begin.id)

    def number(self, entry: Entry | None) -> int | None:
        """The number that `show` gives a step."""
        return self._shown[entry.begin.id].n if entry is not None and entry.begin.id in self._shown else None

    def name(self, entry: Entry) -> str:
        """The kind and the name that `show` gives a step."""
        return f"{step.kind} {step.name}" if (step := self._shown.get(entry.begin.id)) else str(entry)

    def title(self, entry: Entry) -> str:
        return f"{self.number(entry) or ''} {self.name(entry)}".lstrip()
