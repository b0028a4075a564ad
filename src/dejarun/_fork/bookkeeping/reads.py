"""Finds the right answer to a read that comes after absorbed writes, or says that there is none."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dejarun._fork.bookkeeping import files
from dejarun._fork.bookkeeping.ledger import Ledger, answers_of, has_failed, nearest
from dejarun._kinds import stores
from dejarun._kinds.kind import ADAPTER, Answers, Call
from dejarun._kinds.stores import values, web
from dejarun._kinds.stores.access import Access, overlap
from dejarun._values import texts

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._engine.seam import Lane
    from dejarun._fork.bookkeeping.grounds import Grounds


class Stale(Exception):
    """A call reads `place`, which this run has written otherwise, and its answer cannot be worked out."""

    def __init__(self, place: str) -> None:
        self.place = place


class Found(NamedTuple):
    """The recorded call whose place a read takes, and other answers if that one's no longer hold."""

    recorded: Entry | None
    answers: Answers | None = None


class Reads:
    """The caller holds the run's lock, and is in `passthrough`."""

    def __init__(self, player: Player, ledger: Ledger, written: files.Files, grounds: Grounds) -> None:
        self._player, self._ledger, self._files, self._grounds = player, ledger, written, grounds

    def answer(self, lane: Lane, call: Call, entry: Entry | None, may_repeat: bool) -> Found | None:
        """None if `entry`, the recorded call that matches, is all that there is to go by. Raises `Stale`.

        Args:
            may_repeat: A read that the tape has no more answers for is a poll, and gets the latest again.
        """
        if call.kind == "file":
            return self._of_a_file(call, entry, may_repeat)
        if call.numbered and _may_read_anything(call):
            self._check_opaque(call, entry)
        elif call.numbered:
            return self._of_a_store(lane, call, entry, may_repeat)
        return None

    def check_live(self, lane: Lane, call: Call) -> None:
        """Raise `Stale` for a live call that would miss what was absorbed, since the world never got that."""
        if _may_read_anything(call):
            self._check_opaque(call, None)
        access = stores.access_of(call.kind, call.name, call.request)
        if access is not None and (place := self._ledger.changed_place(access, None)):
            raise Stale(place)
        if access is not None and access.reads and call.kind == "http":
            self._check_views(lane, access, None)

    def _check_opaque(self, call: Call, entry: Entry | None) -> None:
        if path := next(self._files.read_by(call), None):
            raise Stale(path)
        self._check_traces(entry, None)

    def _check_traces(self, entry: Entry | None, store: str | None) -> None:
        """An answer may come from a place that its call does not name. Then it shows what the recording wrote."""
        traces = self._ledger.traces(store)
        step = self._player.index.step(entry) if entry is not None and traces else None
        if step is not None and self._ledger.holds_any(step.response, traces):
            raise Stale(store or "a store")

    def _check_views(self, lane: Lane, read: Access, entry: Entry | None) -> None:
        """A host may give back under one path what it was sent under another, or a total of that."""
        if not (sorts := self._ledger.changed_sorts(read.store, entry)):
            return
        writes = self._ledger.changed_writes(entry, read.store) if entry else []
        step = self._player.index.step(entry) if entry else None
        body = step.response.get("body") if step is not None and isinstance(step.response, dict) else None
        is_in_a_tool = lane.inside is not None
        if web.may_be_a_total(read, body, sorts, is_in_a_tool) or any(web.shows(body, write) for write in writes):
            raise Stale(read.store)

    def _of_a_status(self, call: Call, entry: Entry) -> Found | None:
        """The status of a path which the recording had written by now and this run has not, or the other way round."""
        request = call.request
        if self._files.is_written(request["path"]):
            alike = (each for each in (entry, *self._player.matcher.alike(call)) if not has_failed(each))
            if (sample := next(alike, None)) and (answers := self._files.answers(request, answers_of(sample))):
                return Found(entry, answers)
        if request["path"].endswith(".log") or (self._files.is_written(request["path"]) and not has_failed(entry)):
            return None  # it is there in both runs
        if has_failed(entry) and self._files.is_gone(request["path"]):
            return None
        raise Stale(request["path"])

    def _of_a_file(self, call: Call, entry: Entry | None, may_repeat: bool) -> Found | None:
        request = call.request
        path, is_read = request.get("path", ""), request["op"] == "read" and call.numbered
        if self._files.is_listed_otherwise(request):
            raise Stale(path)
        read = Access("files", "read", "", reads=frozenset([path]))
        if entry is not None and request["op"] == "list":
            left_out = (each for each in self._ledger.out_of_turn(entry, "files") if not self._files.is_written(each))
            if any((posixpath.dirname(each) or ".") == path for each in left_out):
                raise Stale(path)
        if entry is not None and request["op"] in ("stat", "lstat") and self._ledger.changed_place(read, entry):
            return self._of_a_status(call, entry)
        if not files.needs_content(request) or not (is_read or (entry is not None and self._files.is_written(path))):
            return None
        if not self._files.differs(path) and not (is_read and self._ledger.changed_place(read, entry)):
            is_a_poll = is_read and entry is None and may_repeat and self._player.matcher.alike(call)
            answers = self._files.from_copy(request, []) if is_a_poll else None
            return Found(None, answers) if answers else None
        answers = self._files.answers(request, [] if entry is None else answers_of(entry))
        if answers is None and is_read and entry is not None and not has_failed(entry):
            then = [each.entry for each in self._ledger.before(entry, "files") if path in each.access.writes]
            answers = self._files.after_appends(request, answers_of(entry), then)
        if answers is None and request["op"] in ("read", "update"):
            raise Stale(path)
        return Found(entry, answers) if answers else None

    def _of_a_store(self, lane: Lane, call: Call, entry: Entry | None, may_repeat: bool) -> Found | None:
        ledger = self._ledger
        access = stores.access_of(call.kind, call.name, call.request) if entry is None else ledger.access(entry)
        if access is None or access.effect not in (("read", "both") if entry else ("read",)):
            return None
        if self._grounds.is_ignored(access):
            recorded = None if entry else nearest(lane.n, access, ledger.alike(access))
            return None if recorded is None else Found(recorded)
        if ledger.is_known_only_live(access):
            raise Stale(min(access.reads))
        recorded = entry or self._reworded(lane, access) or (self._polled(call, access) if may_repeat else None)
        if (place := ledger.changed_place(access, recorded)) is None:
            self._check_traces(recorded, access.store)
            if call.kind == "http" and recorded is not None:
                self._check_views(lane, access, recorded)
            return None if recorded is entry else Found(recorded)
        if alone := recorded is None:
            recorded = self._about_rows_of_this_run(lane, access)
        return None if recorded is None else Found(recorded, self._worked_out(call, access, recorded, alone, place))

    def _polled(self, call: Call, access: Access) -> Entry | None:
        latest = next((each for each in reversed(self._player.matcher.alike(call)) if not has_failed(each)), None)
        return None if latest is None or self._ledger.is_written_since(latest, access.store) else latest

    def _reworded(self, lane: Lane, access: Access) -> Entry | None:
        """The query that an upgraded library made in other words: on the same tables, and with the same values."""
        if not self._player.is_upgraded or self._grounds.of(lane, access) != "library":
            return None
        unused = ((entry, other) for entry, other in self._ledger.recorded(access) if not entry.used)
        alike = [each for each in unused if overlap(each[1].reads, access.reads) and self._asks_alike(each[1], access)]
        self._player.findings.has_other_bookkeeping |= bool(alike)
        return nearest(lane.n, access, alike)

    def _asks_alike(self, recorded: Access, now: Access) -> bool:
        """Whether two queries have the same parameters, whatever is written in their text."""
        sides = (each.values[-1] if isinstance(each.values, list) else each.values for each in (recorded, now))
        old, new = map(self._player.comparer.redacted, sides)
        return bool(old == new)

    def _about_rows_of_this_run(self, lane: Lane, access: Access) -> Entry | None:
        """A recorded query that differs from a new one only in ids that this run has made up and written."""
        recorded = nearest(lane.n, access, self._ledger.alike(access))
        if recorded is None or (other := self._ledger.access(recorded)) is None:
            return None
        done = self._ledger.so_far(access.store)
        written = b" ".join(texts([each.access.values for each in done if each.access.writes]))
        told = b" ".join(texts([each.answers for each in done if not each.access.writes]))
        for each in self._ledger.differences(other, access):
            if not values.FRESH.fullmatch(new := str(each.new)) or new.encode() not in written or new.encode() in told:
                return None
        return recorded

    def _worked_out(self, call: Call, access: Access, recorded: Entry, alone: bool, place: str) -> Answers:
        from dejarun._fork.bookkeeping import scratch_redis, scratch_sql

        ledger, store, read = self._ledger, access.store, self._ledger.as_recorded(recorded)
        if call.kind == "db" and ADAPTER not in call.request and access.effect == "read" and read is not None:
            then, now = ledger.before(recorded, store), ledger.so_far(store)
            with suppress(scratch_sql.CannotTell):
                if "sql" in call.request:
                    answers = scratch_sql.answers(ledger.schema(store), then, read, now, call.request, alone)
                    if not ledger.holds_any(answers, ledger.traces(store)):
                        return answers
                elif not alone:
                    return scratch_redis.answers(then, read, now)
        raise Stale(place)


def _may_read_anything(call: Call) -> bool:
    return call.kind in ("process", "call") and ADAPTER not in call.request
