"""The recorded clock and random values, and what stands in when an edit asks for others."""

from _thread import RLock
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from dejarun._engine import callers
from dejarun._engine.moves.following import Moves
from dejarun._tape.records import SET_UP, Values
from dejarun._values import Data

MISSING: Any = object()


class _Queue(deque[Data]):
    """The next values of one caller. The rest stay in their records, which may be on disk, until they are needed."""

    __slots__ = ("records",)

    def __init__(self) -> None:
        self.records: deque[Values] = deque()


class AmbientValues:
    def __init__(self, records: Iterable[Values], moves: Moves) -> None:
        self._moves = moves
        self._queues: dict[tuple[int | None, str], _Queue] = defaultdict(_Queue)
        self._first: dict[str, Data] = {}
        self._offsets: dict[str, Any] = {}  # clock -> recorded time less real time, at its last reading
        for record in sorted(records, key=lambda each: each.lane in (None, SET_UP)):  # set-up may be days older
            self._queues[record.lane, record.key].records.append(record)
            if (source := record.key.partition(" ")[0]) not in self._first and (values := record.values):
                self._first[source] = values[0]
        self._serving: dict[tuple[int | None, str, str], list[_Queue]] = {}  # by lane, source and caller
        self._refilling = RLock()

    def borrow(self, records: Iterable[Values], packages: set[str]) -> None:
        """Add what these libraries read on another tape, for any lane that has no such values of its own."""
        for record in records:
            if record.key.rsplit(" ", 4)[-3].partition(".")[0] in packages:
                self._queues[SET_UP, record.key].records.append(record)
        self._serving.clear()

    def count(self, lane: int, key: str) -> int:
        if (queue := self._queues.get((lane, key))) is None:
            return 0
        while queue.records:
            queue.extend(queue.records.popleft().values)
        return len(queue)

    def queues(self, lane: int | None, source: str, caller: callers.Caller) -> list[_Queue]:
        """Where this caller's values come from, best first."""
        if (found := self._serving.get((lane, source, caller.key))) is None:
            found = self._serving[lane, source, caller.key] = self._find(lane, f"{source} {caller.key}", caller.file)
        return found

    def take(self, lane: int | None, source: str, caller: callers.Caller) -> Data:
        """The next value for this caller, or `MISSING`."""
        for queue in self.queues(lane, source, caller):
            if queue or self._refill(queue):
                return queue.popleft()
        return MISSING

    def _refill(self, queue: _Queue) -> bool:
        with self._refilling:
            while queue.records and not queue:
                queue.extend(queue.records.popleft().values)
        return bool(queue)

    def _find(self, lane: int | None, key: str, file: str | None) -> list[_Queue]:
        queue = self._queues.get((lane, key))
        if queue is None and file is not None:
            queue = self._queues.get((lane, self._moves.key(key)))
        return self._find_strays(lane, key, file) if queue is None else [queue]

    def _find_strays(self, lane: int | None, key: str, file: str | None) -> list[_Queue]:
        """Values for a caller that the tape does not know. They must be ones that their own caller cannot ask for."""
        source, via, module, function, lines = key.rsplit(" ", 4)
        same_way, recorded_key = f"{source} {via} ", self._moves.key(key)
        as_script = f"{source} {via} __main__ {function} {lines.split(',')[0]},"
        texts = callers.known_lines() if file else []
        present = set(map(callers.line_digest, texts))
        found = []
        for (other_lane, other_key), queue in self._queues.items():
            if other_key == recorded_key:  # another lane did this work, as when threads race to be first
                found.append((2, queue))
            elif file and other_lane == lane and module != "__main__" and f"{other_key},".startswith(as_script):
                found.append((0, queue))  # a test imports what was recorded as a script
            elif file and other_lane == lane and other_key.startswith(same_way):
                other_module, other_function, other_lines = other_key.rsplit(" ", 4)[-3:]
                name, then = other_function.rpartition(".")[2], other_lines.split(",")
                is_alike = other_function == function or then[0] == lines.split(",")[0]
                may_have_moved = is_alike and other_lines != "-"
                if other_module != module and not (
                    may_have_moved and self._moves.has_left(other_module, other_function, other_lines)
                ):
                    continue
                renamed = name[0] != "<" and not any(f"def {name}(" in text for text in texts)
                if renamed or not present.issuperset(then):
                    found.append((0 if is_alike and other_module == module else 1, queue))
        return [queue for _, queue in sorted(found, key=lambda match: match[0])]

    def clock(self, source: str, taped: Data, live: Callable[[], Any]) -> Any:
        """`taped`, or where that is `MISSING`, the last reading plus the time that has really passed."""
        now = live()
        if taped is MISSING:
            if source not in self._offsets:
                self._offsets[source] = self._first.get(source, now) - now
            return now + self._offsets[source]
        self._offsets[source] = taped - now
        return taped

    def skip_time(self, seconds: float) -> None:
        """Move the clocks on. Those that count in whole numbers count nanoseconds."""
        for source, offset in list(self._offsets.items()):
            self._offsets[source] = offset + (round(seconds * 1e9) if isinstance(offset, int) else seconds)
