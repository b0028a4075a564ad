"""Gives each lane of a replay the number that it had in the recording, or a new one."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from dejarun._engine.seam import BODY, Lane
from dejarun._tape.records import LaneStart

if TYPE_CHECKING:
    from dejarun._engine.record.recorder import Recorder
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.tape_index import TapeIndex


class Lanes:
    """Attributes: `journal`, which is told of each lane; `latest_step`, the id of each lane's latest recorded step."""

    def __init__(self, index: TapeIndex) -> None:
        self._index = index
        self._last_recorded = max(index.lanes.values(), default=0)
        self._new = itertools.count(self._last_recorded + 1)
        self._known = {0}
        self.journal: Recorder | None = None
        self.latest_step: dict[int, int] = {}

    def number(self, parent: Lane, label: str, ordinal: int) -> int:
        # A live tool's lane may be "step 7" of the new tape, while "step 7" on the old one is another call.
        n = None if label.startswith(BODY) else self._index.lanes.get((parent.n, label, ordinal))
        return self._start(n, parent, label, ordinal)

    def for_body(self, entry: Entry, caller: Lane, id: int) -> Lane:
        """The lane of a recorded tool call. It goes with its step, whoever makes the call."""
        label = f"{BODY}{id}"
        return Lane(caller.run, self._start(self._index.bodies.get(f"{BODY}{entry.begin.id}"), caller, label, 0), label)

    def _start(self, n: int | None, parent: Lane, label: str, ordinal: int) -> int:
        if n is None or n in self._known:
            n = next(self._new)
        self._known.add(n)
        if self.journal is not None:
            self.journal.write(LaneStart(n, parent.n, label, ordinal))
        return n

    def step_begun(self, lane: Lane, entry: Entry) -> None:
        """Note a lane's step. A new lane that takes an unknown lane's step is that one, renamed or moved."""
        is_unclaimed = lane.n > self._last_recorded and entry.begin.lane not in self._known
        if is_unclaimed and self.journal is None:  # a tape that is being written has the lane's number already
            lane.n = entry.begin.lane
            self._known.add(lane.n)
        self.latest_step[lane.n] = entry.begin.id
