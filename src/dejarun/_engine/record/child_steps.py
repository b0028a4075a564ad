"""The model and tool calls of a child process, on its parent's tape.

They are there to be read. A replay never starts the child, so it neither asks for them nor compares them. On the tape
they are unnumbered crossings in lanes with the label `CHILD_LANE`, nested in the step of the process.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dejarun._tape.records import CHILD_LANE, Answer, Begin, Record, Sent

if TYPE_CHECKING:
    from dejarun._engine.record.recorder import Recorder
    from dejarun._tape.reader import Recording


def copy(recorder: Recorder, process: int, source: Recording, records: Iterable[Record], at: int | None = None) -> None:
    """Write crossings of another tape as those of the child whose step has the id `process`.

    Args:
        at: The time to give them all, in place of their own.
    """
    ids: dict[int | None, int] = {}
    lanes: dict[int, int] = {}
    for record in records:
        if isinstance(record, Begin):
            if record.lane not in lanes:
                lanes[record.lane] = recorder.root.child(CHILD_LANE).n
            ids[record.id] = recorder.new_id()
            recorder.steps += 1
            lane, inside = lanes[record.lane], ids.get(record.inside, process)
            record = record._replace(request=source.request(record), lane=lane, numbered=False, inside=inside)
        elif isinstance(record, Answer) and record.id in ids:
            record = Answer(record.id, record.op, record.value, record.error, record.time, None, record.last)
        elif not isinstance(record, Sent) or record.id not in ids:
            continue
        recorder.write(record._replace(id=ids[record.id], time=at or record.time))
