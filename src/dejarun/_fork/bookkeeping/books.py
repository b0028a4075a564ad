"""Decides which writes are absorbed, and answers them and the reads that follow."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._engine.replay.findings import Observed
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._errors import Divergence
from dejarun._fork import edits
from dejarun._fork.bookkeeping.files import Files, WrittenFile
from dejarun._fork.bookkeeping.grounds import Grounds
from dejarun._fork.bookkeeping.ledger import Done, Ledger, answers_of, copy_of, has_failed, nearest
from dejarun._fork.bookkeeping.reads import Reads, Stale
from dejarun._fork.bookkeeping.receipts import Receipts
from dejarun._kinds import stores
from dejarun._kinds.database import Database
from dejarun._kinds.kind import ADAPTER, Kind
from dejarun._kinds.stores import sql
from dejarun._kinds.stores.access import Access
from dejarun._tape.records import ABSORBED, NATIVE_FILES, ORIGIN

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.report import Ground
    from dejarun._fork.bookkeeping.branches import Branches, Said


class Books:
    """One run's bookkeeping.

    Args:
        covers_the_program: Its own writes are absorbed too, and not only those of libraries and to ignored tables.
        new_replies: Gives each reply that was live or set.
    """

    def __init__(self, player: Player, covers_the_program: bool, new_replies: Callable[[], list[Said]] = list) -> None:
        self._player, self._new_replies = player, new_replies
        self._grounds, self.files = Grounds(player, covers_the_program), Files(player)
        self._ledger = Ledger(player, self._grounds.covers)
        self._reads = Reads(player, self._ledger, self.files, self._grounds)
        self._stores: set[str] = set()  # in which something was absorbed, so that a commit more or less is no matter
        self._receipts = Receipts()
        player.at_finish(self._close)

    @cached_property
    def branches(self) -> Branches:
        from dejarun._fork.bookkeeping.branches import Branches

        return Branches(self._player, self._ledger, self._new_replies)

    def note(self, entry: Entry) -> None:
        """Note a step that is made as it was recorded."""
        if entry.begin.numbered and entry.begin.kind not in ("tool", "file"):
            with context.passthrough(), self._player.lock:
                self._ledger.note(entry)

    def note_answered_by_a_flag(self, call: Call, crossing: TapedCrossing) -> None:
        """Note a call that the tape lacks, and that was not made."""
        with context.passthrough(), self._player.lock:
            if (access := stores.access_of(call.kind, call.name, call.request)) and access.effect == "write":
                self._ledger.note_other(Done(call.request, access, crossing.entry), None)

    def note_allowed(self, call: Call) -> None:
        """Note a call that the tape lacks, and that is really made."""
        with context.passthrough(), self._player.lock:
            if (access := stores.access_of(call.kind, call.name, call.request)) and access.effect == "write":
                self._ledger.note_live(access)

    # Writes

    def absorb(self, lane: Lane, call: Call) -> Crossing | None:
        """Answer a write that the tape lacks as a recorded one was answered. None if it is not to be absorbed."""
        if call.optional or not call.numbered:
            return None
        with context.passthrough(), self._player.lock:
            access = stores.access_of(call.kind, call.name, call.request)
            if access is None or access.effect not in ("write", "steer") or _only_guesses_that_it_writes(call):
                return None
            if call.kind == "file" and not access.writes and not self.files.is_written(call.request["path"]):
                return None  # only a file of this run's own making may be given a mode or an owner
            follows = access.effect == "steer" and access.store in self._stores
            if (ground := "ignored" if follows else self._grounds.of(lane, access)) is None:
                return None
            if (recorded := self._counterpart(lane, call, access, ground)) is None:
                return None
            if (entry := self._answered_as(call, access, recorded, ground)) is None:
                return None
            replaced = None if recorded.used else recorded
            self._use_up(lane, replaced)
            was = self._ledger.access(replaced) if replaced else None
            only_migrates = ground == "library" and all(sql.only_makes_room(a.shape) for a in (access, was or access))
            if not only_migrates:
                self._ledger.note_other(Done(call.request, access, entry), was)
            self._stores.add(access.store)
        self._player.findings.keeps_order = False
        self._player.order.hurried = True
        opens = call.kind == "file" and call.request["op"] == "write"
        crossing = (WrittenFile if opens else TapedCrossing)(self._player, lane, entry, self._copy(lane, call))
        crossing.accept_any_input()
        if isinstance(crossing, WrittenFile):
            crossing.is_new = True
        if call.kind == "file":
            self.files.note(call.request, crossing)
        if access.writes or call.kind == "file":
            self._list(call.kind, call.name, crossing, replaced, ground)
        return crossing

    def _counterpart(self, lane: Lane, call: Call, access: Access, ground: Ground) -> Entry | None:
        """The recorded call whose place a new one takes, or failing that, whose answer it shares."""
        may_be_inside = ground == "ignored" or access.effect == "steer"
        alike = [each for each in self._ledger.alike(access) if may_be_inside or each[0].begin.inside is None]
        if (found := nearest(lane.n, access, alike)) is not None:
            return None if ground == "program" and access.writes and self.branches.claims(access, found) else found
        may_be_reworded = ground == "ignored" or (ground == "library" and self._player.is_upgraded)
        if not (may_be_reworded and call.kind == "db" and "sql" in call.request and access.writes):
            return None
        verb = access.shape.partition(" ")[0]
        same_tables = (each for each in self._ledger.recorded(access) if each[1].writes == access.writes)
        alike = [each for each in same_tables if each[1].shape.startswith(verb) and not has_failed(each[0])]
        return nearest(lane.n, access, alike) or self._blank(call)

    def _answered_as(self, call: Call, access: Access, recorded: Entry, ground: Ground) -> Entry | None:
        """The entry that answers a write as a recorded one was answered. None if that answer cannot be right."""
        entry, is_an_insert = copy_of(recorded), "sql" in call.request and access.shape.startswith("insert")
        if not is_an_insert or ADAPTER in call.request or has_failed(recorded) or recorded.begin.id < 0:
            return entry
        if (done := self._ledger.as_recorded(recorded)) is None or done.access.shape != access.shape:
            return entry
        inserts = (each for each, other in self._ledger.recorded(access) if other.writes == access.writes)
        others = [answers_of(each) for each in inserts if not has_failed(each)] if recorded.used else None
        if (answers := self._receipts.answers(call.request, done, others)) is None:
            return None if ground == "program" else entry
        pairs = zip(entry.packed, answers, strict=True)
        entry.packed = [(answer._replace(value=value), None) for (answer, _), (_, value) in pairs]
        return entry

    def _blank(self, call: Call) -> Entry:
        """An answer with no rows. It leaves the connection as it is, whatever the sample's transaction was."""
        sample = edits.sample_for(self._player, call)
        return edits.entry_for(call, [], None, [(op, result | {"connection": {}}) for op, result in sample])

    def for_new_set_up(self, lane: Lane, call: Call) -> Entry | None:
        """The answer to a statement with which an upgraded library migrates its own tables at start-up."""
        if not self._player.is_upgraded or call.optional or "sql" not in call.request:
            return None
        with context.passthrough(), self._player.lock:
            access = stores.access_of(call.kind, call.name, call.request)
            if self._player.matcher.alike(call) or access is None or access.effect != "write":
                return None
            if self._grounds.of(lane, access) != "library":
                return None
            self._player.findings.has_other_bookkeeping = True
            return self._blank(call)

    def _use_up(self, lane: Lane, recorded: Entry | None) -> None:
        if recorded is not None:
            self._player.matcher.skip(recorded)
            if recorded.is_required:
                self._player.lanes.step_begun(lane, recorded)
                self._player.findings.recent.append(recorded)

    def _copy(self, lane: Lane, call: Call) -> LiveCrossing | None:
        return None if self._player.journal is None else self._player.journal.begin(lane, call)

    def _list(self, kind: str, name: str, crossing: Crossing, replaced: Entry | None, ground: Ground) -> None:
        player = self._player
        player.declare(ORIGIN, str(crossing.id), "absorbed")
        player.declare(ABSORBED, str(crossing.id), {"of": replaced and replaced.begin.id, "ground": ground})
        with context.passthrough():
            step, name = player.index.number(replaced), player.redactor.data(name)
        player.findings.absorbed.append({"kind": kind, "name": name, "step": step, "ground": ground})

    def file_crossing(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing | None:
        """The crossing for a recorded change to a file. None for any other step."""
        begin, player = entry.begin, self._player
        if begin.kind != "file" or not begin.numbered or not self._grounds.covers_the_program:
            return None
        opens = begin.request["op"] in ("write", "update")
        crossing = (WrittenFile if opens else TapedCrossing)(player, lane, entry, copy)
        with context.passthrough(), player.lock:
            if isinstance(crossing, WrittenFile) and self._absorbs_content(lane, entry):
                crossing.absorbs = True
            elif isinstance(crossing, WrittenFile) and not {"file", "all"}.isdisjoint(player.changes.allow):
                crossing.is_allowed = not self.is_read_by_native_code(entry)
            self.files.note(begin.request, crossing)
        return crossing

    def _absorbs_content(self, lane: Lane, entry: Entry) -> bool:
        if lane.inside is not None or not {"file", "all"}.isdisjoint(self._player.changes.named):
            return False
        if self.is_read_by_native_code(entry):
            return False
        access = Access("files", "write", "", writes=frozenset([entry.begin.request["path"]]))
        return bool(entry.log) or not self.branches.is_only_in_branches(access)

    def is_read_by_native_code(self, entry: Entry) -> bool:
        copies = self._player.recording.facts.get(NATIVE_FILES, {}).values()
        return any(copy["path"] == entry.begin.request.get("path") and copy["kind"] == "file" for copy in copies)

    def _close(self) -> None:
        """List the files that got other content, and excuse the recorded bookkeeping that was not made."""
        player = self._player
        for each in self.files.written:
            each.stop_comparing()
            if each.absorbs and each.differs():
                self._list("file", each.entry.begin.name, each, each.entry, "ignored" if each.entry.log else "program")
        if self._grounds.covers_the_program:
            return  # any step may be left out
        with context.passthrough(), player.lock:
            for entry in list(player.index.unused_steps()):
                if (access := self._ledger.access(entry)) is None:
                    continue
                if self._grounds.is_ignored(access) or (access.effect == "steer" and access.store in self._stores):
                    player.matcher.skip(entry)
                elif entry.begin.inside is None and self._grounds.covers(access):
                    player.matcher.skip(entry)
                    player.findings.has_other_bookkeeping = True
                else:
                    continue
                self._stores.add(access.store)

    # Reads

    def read(self, lane: Lane, call: Call, entry: Entry | None, may_repeat: bool) -> Crossing | None:
        """The crossing for a read that `entry` does not simply answer. See `Reads.answer`."""
        with context.passthrough(), self._player.lock:
            if (found := self._reads.answer(lane, call, entry, may_repeat)) is None:
                return None
            recorded, answers = found
            if entry is not None and answers is not None and call.kind == "file" and call.request["op"] != "read":
                entry.packed = edits.entry_with(call, answers, entry).packed  # the step goes on as it was recorded
                return None
            self._use_up(lane, recorded if recorded is entry or (recorded and not recorded.used) else None)
            given = copy_of(recorded) if recorded and answers is None else edits.entry_with(call, answers or [], None)
        crossing = TapedCrossing(self._player, lane, given, self._copy(lane, call))
        if answers is not None:
            self._player.declare(ORIGIN, str(crossing.id), "edited")
        return crossing

    def check_live(self, lane: Lane, call: Call) -> None:
        """Diverge before a live call that would miss what was absorbed."""
        if call.numbered and (self._ledger.has_changes or self.files.written):
            try:
                with context.passthrough(), self._player.lock:
                    self._reads.check_live(lane, call)
            except Stale as stale:
                raise self.stop(call, None, stale) from None

    def stop(self, call: Call, entry: Entry | None, stale: Stale) -> Divergence:
        summary = "This reads what the run has written otherwise than the recording did, so its answer is not known."
        sentence = f"This reads {stale.place}, which the run has written otherwise than the recording did."
        advice = ["That write was not made, so neither the tape nor the world has the answer."]
        seen = Observed("miss", summary, entry=entry, call=call, advice=advice, sentence=sentence, is_stale=True)
        return self._player.findings.diverge(seen)


def _only_guesses_that_it_writes(call: Call) -> bool:
    """An adapter that does not say which of its calls write has them all taken for writes, its look-ups too."""
    if call.adapter is None or ADAPTER not in call.request or not call.request.keys().isdisjoint(("sql", "commands")):
        return False
    return type(call.adapter).writes in (Kind.writes, Database.writes)
