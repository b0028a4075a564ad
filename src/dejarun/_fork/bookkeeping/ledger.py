"""What a run has written otherwise than its recording did, and so which recorded answers no longer hold."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from dejarun._engine.replay.matching import Entry
from dejarun._kinds import stores
from dejarun._kinds.comparing import unfolded
from dejarun._kinds.database import Database
from dejarun._kinds.kind import Answers, Request
from dejarun._kinds.stores import sql, values
from dejarun._kinds.stores.access import ANYWHERE, Access, overlap
from dejarun._providers import endpoints
from dejarun._values import texts

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player

_SHORTEST_TRACE = 6  # a shorter text may be in an answer by chance


class Done(NamedTuple):
    """A call that was answered as `entry` was."""

    request: Request
    access: Access
    entry: Entry

    @property
    def answers(self) -> Answers:
        return answers_of(self.entry)

    @property
    def failed(self) -> bool:
        return has_failed(self.entry)


def answers_of(entry: Entry) -> Answers:
    return [(answer.op, answer.value) for answer, _ in entry.answers if answer.error is None]


def has_failed(entry: Entry) -> bool:
    return not entry.packed or any(answer.error for answer, _ in entry.answers)


def copy_of(recorded: Entry) -> Entry:
    """An entry with the same answers, which have no places in the order."""
    entry = Entry(recorded.begin, is_required=False)
    entry.packed = [(answer._replace(position=None), None) for answer, _ in recorded.answers]
    entry.sent, entry.over, entry.used = recorded.sent, recorded.over, True
    return entry


def nearest(lane: int, access: Access, alike: list[tuple[Entry, Access]]) -> Entry | None:
    """Of recorded calls like a new one: its lane's next, else any lane's next, else the latest that is used."""

    def distance(each: tuple[Entry, Access]) -> tuple[int, ...]:
        entry, other = each
        fits = other.rows > access.rows, other.rows != access.rows
        return *fits, entry.used, entry.begin.lane != lane, -entry.begin.id if entry.used else entry.begin.id

    return min(alike, key=distance)[0] if alike else None


def _sort_of_one_more(write: Access) -> values.Sort:
    """A message more or less changes only a conversation's size. Any other write may be a decision."""
    return "measure" if any(b" " in text.strip() for text in texts(unfolded(write.values))) else "plain"


class Ledger:
    """The caller holds the run's lock, and is in `passthrough`.

    Args:
        may_be_left_out: Whether a recorded write is one that this run need not make.
    """

    def __init__(self, player: Player, may_be_left_out: Callable[[Access], bool]) -> None:
        self._player, self._may_be_left_out = player, may_be_left_out
        self._accesses: dict[int, Access | None] = {}
        self._history: list[Entry | Done] = []  # a step that was made as it was recorded is only its entry
        self._changed: dict[str, set[str]] = defaultdict(set)  # by store: the places that hold something else now
        self._replaced: dict[str, set[str]] = defaultdict(set)  # by store: texts that only the recording wrote
        self._written: set[str] = set()  # texts that this run wrote in their place
        self._sorts: dict[str, set[values.Sort]] = defaultdict(set)  # by store: of the values that differ
        self._live: dict[str, set[str]] = defaultdict(set)  # by store: the places that this run really wrote

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    # What the recording did

    def access(self, entry: Entry) -> Access | None:
        if (begin := entry.begin).id not in self._accesses:
            found = None
            if not (begin.kind == "http" and endpoints.names_model(urlsplit(begin.request["url"]).path)):
                found = stores.access_of(begin.kind, begin.name, self._player.recording.request(begin))
            self._accesses[begin.id] = found and stores.as_answered(begin.kind, found, answers_of(entry))
        return self._accesses[begin.id]

    @cached_property
    def _by_store(self) -> dict[str, list[tuple[Entry, Access]]]:
        found = defaultdict(list)
        for entry in self._player.index.steps:
            if (access := self.access(entry)) is not None:
                found[access.store].append((entry, access))
        return found

    def recorded(self, access: Access) -> list[tuple[Entry, Access]]:
        """The steps that had the same effect on the same store, in the tape's order."""
        return [each for each in self._by_store.get(access.store, ()) if each[1].effect == access.effect]

    def alike(self, access: Access) -> list[tuple[Entry, Access]]:
        """Those of them that differ from a call only in their values, and whose answers can be given."""
        same_shape = (each for each in self.recorded(access) if each[1].shape == access.shape)
        return [(entry, other) for entry, other in same_shape if not (entry.used and has_failed(entry))]

    def before(self, entry: Entry, store: str) -> list[Done]:
        """The recording's calls to a store, up to an entry."""
        earlier = (each for each, _ in self._by_store.get(store, ()) if each.begin.id < entry.begin.id)
        return list(filter(None, map(self.as_recorded, earlier)))

    def as_recorded(self, entry: Entry) -> Done | None:
        access = self.access(entry)
        return None if access is None else Done(self._player.recording.request(entry.begin), access, entry)

    def schema(self, store: str) -> list[str]:
        """The statements that made a database's tables, views and triggers, as far as the tape has them."""
        return self._schemas.get(store, [])

    @cached_property
    def _schemas(self) -> dict[str, list[str]]:
        known = self._player.recording.facts.get(Database.SCHEMA, {})
        found = {store: list(map(str, statements)) for store, statements in known.items()}
        for entry in self._player.index.entries.values():
            text = entry.begin.request.get("sql") if entry.begin.kind == "db" else None
            if isinstance(text, str) and "create" in text.lower() and (access := self.access(entry)):
                made = (each for each in sql.statements(text) if sql.parse(each).verb == "create")
                found.setdefault(access.store, []).extend(made)
        return found

    # What this run does

    def note(self, entry: Entry) -> None:
        """Note a step that is made as it was recorded."""
        self._history.append(entry)
        access = self.access(entry) if self._changed else None
        if access is not None and access.writes and overlap(access.reads, self._places(access.store)):
            self._changed[access.store] |= access.writes  # it copies from a place that has changed

    def note_other(self, done: Done, replaced: Access | None) -> None:
        """Note a write that the recording did not make. It may stand in the place of one that it did."""
        self._history.append(done)
        if not (access := done.access).writes:
            return
        self._changed[access.store] |= access.writes | (replaced.writes if replaced else frozenset())
        if replaced is None:
            self._sorts[access.store].add(_sort_of_one_more(access))
        for each in self.differences(replaced, access) if replaced else ():
            self._sorts[access.store].add(each.sort)
            if each.sort in ("wording", "plain") and isinstance(each.old, str):
                self._replaced[access.store].add(each.old)
                self._written.add(str(each.new))

    def note_live(self, access: Access) -> None:
        self._live[access.store] |= access.writes

    def differences(self, recorded: Access, now: Access) -> Iterator[values.Changed]:
        comparer = self._player.comparer
        return values.changed(comparer.comparable(recorded.values), comparer.redacted(now.values))

    def so_far(self, store: str) -> list[Done]:
        """This run's calls to a store."""
        done = (each if isinstance(each, Done) else self.as_recorded(each) for each in self._history)
        return [each for each in done if each is not None and each.access.store == store]

    def is_written_since(self, entry: Entry, store: str) -> bool:
        """Whether a recorded write to a store was made after this entry's answer was first given."""
        for each in reversed(self._history):
            if each is entry:
                break
            if isinstance(each, Entry) and (access := self.access(each)) and access.store == store and access.writes:
                return True
        return False

    # What that does to the recorded answers

    def is_known_only_live(self, read: Access) -> bool:
        """Whether a call reads a place that this run has really written."""
        places = self._live.get(read.store)
        return places is not None and overlap(sql.reach(places, self.schema(read.store)), read.reads)

    def changed_writes(self, entry: Entry, store: str) -> list[Access]:
        """The recording's writes before an entry, to the places that hold something else now."""
        places = self._places(store, self.out_of_turn(entry, store))
        earlier = (each for each in self._by_store.get(store, ()) if each[0].begin.id < entry.begin.id)
        return [access for other, access in earlier if access.writes & places and other.begin.kind == entry.begin.kind]

    def changed_sorts(self, store: str, entry: Entry | None) -> set[values.Sort]:
        """The sorts of value in which a store differs from what it held when `entry` was answered."""
        more_or_less = self._writes_out_of_turn(entry, store) if entry else ()
        return self._sorts.get(store, set()).union(map(_sort_of_one_more, more_or_less))

    def changed_place(self, read: Access, entry: Entry | None) -> str | None:
        """A place that a call reads, and that holds something else than when `entry` was answered."""
        places = self._places(read.store, () if entry is None else self.out_of_turn(entry, read.store))
        if not overlap(places, read.reads):
            return None
        return min((places & read.reads or places) - {ANYWHERE} or {read.store})

    def out_of_turn(self, entry: Entry, store: str) -> Iterator[str]:
        """The places of the writes that a lane made before this entry and not now, or the other way round."""
        return (place for access in self._writes_out_of_turn(entry, store) for place in access.writes)

    def _writes_out_of_turn(self, entry: Entry, store: str) -> Iterator[Access]:
        for other, access in self._by_store.get(store, ()):
            if access.effect == "write" and other.used != (other.begin.id < entry.begin.id):
                is_its_own = other.begin.lane == entry.begin.lane and other.begin.inside is None
                yield from [access] if is_its_own and self._may_be_left_out(access) else ()

    def _places(self, store: str, more: Iterable[str] = ()) -> set[str]:
        places = self._changed.get(store, set()).union(more)
        return sql.reach(places, self.schema(store)) if places else places

    def traces(self, store: str | None) -> list[str]:
        """The texts that only the recording wrote: to this store, or with None to any."""
        replaced = self._replaced.values() if store is None else [self._replaced.get(store, set())]
        return [text for each in replaced for text in each - self._written if len(text) >= _SHORTEST_TRACE]

    def holds_any(self, answer: object, traces: list[str]) -> bool:
        spelled = json.dumps(unfolded(self._player.comparer.comparable(answer))) if traces else ""
        return any(json.dumps(text)[1:-1] in spelled for text in traces)
