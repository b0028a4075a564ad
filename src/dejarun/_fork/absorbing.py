"""A replay that absorbs some bookkeeping: after an upgrade, under `--loose`, or where a setting ignores a table."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._engine.replay.policy import Policy
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._fork.bookkeeping.books import Books
from dejarun._fork.bookkeeping.reads import Stale
from dejarun._kinds import stores

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._fork.bookkeeping.branches import Said
    from dejarun._kinds.comparing import Difference


class Absorbing(Policy):
    """As strict as a replay in all else. A fork's policy builds on this one."""

    def __init__(self, player: Player) -> None:
        super().__init__(player)
        self.books = Books(player, self.changes.is_fork or self.changes.loose, self.new_replies)
        player.absorbs = True
        player.at_finish(self._find_unmatched_rules)

    def new_replies(self) -> list[Said]:
        """Each reply of a model that was not the tape's."""
        return []

    def begin(self, lane: Lane, call: Call) -> Crossing:
        entry = self.player.take(lane, call)
        try:
            crossing = self.books.read(lane, call, entry, may_repeat=False)
        except Stale as stale:
            raise self.books.stop(call, entry, stale) from None
        if crossing is None and entry is None:
            crossing = self.books.absorb(lane, call)
        return crossing or self.from_tape(lane, call, entry)

    def begin_set_up(self, lane: Lane, call: Call) -> Crossing:
        if (entry := self.books.for_new_set_up(lane, call)) is not None:
            return self.at_once(lane, call, entry)
        return super().begin_set_up(lane, call)

    def crossing_for(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing:
        self.books.note(entry)
        return self.books.file_crossing(lane, entry, copy) or super().crossing_for(lane, entry, copy)

    def _how_to_ignore(self, lane: Lane, call: Call, found: list[Difference]) -> list[str]:
        may_be_a_tools_work = self.new_replies() and self.books.branches.new_calls()
        return [] if may_be_a_tools_work else super()._how_to_ignore(lane, call, found)

    def _find_unmatched_rules(self) -> None:
        """Try the rules of `ignore` on each recorded call, since matching only does so for those that differ."""
        player = self.player
        ignored = player.comparer.ignored
        with context.passthrough(), player.lock:
            for entry in player.index.steps:
                if not ignored.unmatched:
                    break
                call = Call(entry.begin.kind, entry.begin.name, player.recording.request(entry.begin))
                player.matcher.essence(call)
                access = stores.access_of(call.kind, call.name, call.request) if call.kind != "http" else None
                for table in access.places if access else ():
                    ignored.has_table(table)
        self.findings.unmatched = list(ignored.unmatched)
