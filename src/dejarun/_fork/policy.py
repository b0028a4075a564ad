"""Chooses how a fork answers each call: set, live, tape, absorb, default, allow, or stop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from dejarun._engine import callers, context
from dejarun._engine.replay.ambient_values import MISSING
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._fork import edits, handlers, idle_changes, mcp
from dejarun._fork.absorbing import Absorbing
from dejarun._fork.allowed_files import AllowedFiles
from dejarun._fork.bookkeeping.reads import Stale
from dejarun._fork.http_calls import HttpCalls
from dejarun._fork.live_calls import LiveCalls
from dejarun._kinds import KINDS
from dejarun._tape.records import TOOLS
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.findings import Aspect
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._fork.bookkeeping.branches import Said

T = TypeVar("T")
_FOR_DEADLINES = ("loop", "monotonic")  # the clocks by which libraries time out


class Fork(Absorbing):
    """The policy of a replay with CHANGES that make it a new run.

    Attributes:
        replaced: The ids of the recorded steps that were live or set.
    """

    def __init__(self, player: Player) -> None:
        super().__init__(player)
        self.replaced: set[int] = set()
        self.live_calls, self.http, self.tools = LiveCalls(self), HttpCalls(self), mcp.Tools(self)
        self.allowed_files = None if {"file", "all"}.isdisjoint(self.changes.allow) else AllowedFiles(self)
        self._handlers = defaultdict(lambda: handlers.Handler(self), http=self.http, tool=self.tools)
        self._handlers.update((kind, handler(self)) for kind, handler in handlers.BY_KIND.items())

    def begin(self, lane: Lane, call: Call) -> Crossing:
        if self.player.is_request and not self.player.index.steps[0].used:  # this is the request itself
            return self.from_tape(lane, call, self.player.take(lane, call))
        return self._handlers[call.kind].begin(lane, call)

    def choose(self, handler: handlers.Handler, lane: Lane, call: Call, entry: Entry | None) -> Crossing:
        """Answer a call by the first rule that applies. `entry` is the recorded call that matches it."""
        changes, kind = self.changes, call.adapter or KINDS[call.kind]
        with context.passthrough(), self.player.lock:
            is_early = self._comes_before_from(lane, call, entry)
            is_named = not is_early and (self.is_in_a_live_tool(lane) or kind.is_named(changes.live, call))
            edit = edits.set_for(self, lane, call, entry) if changes.steps or changes.tools else None
        if edit is not None:
            return edits.answer(self, lane, call, *edit)  # set
        if handler.is_live(call, is_named or call.must_be_live):
            return self.live_calls.begin(handler, lane, call, entry)  # live
        # A step before `--from` that comes after a new answer, as another task's may, keeps the books like any other.
        if is_early and (not self.departed or kind.is_named(changes.named, call)):
            return handler.from_tape(lane, call, entry)  # tape
        is_allowed, stop = kind.is_named(changes.allow, call), None
        try:
            if crossing := self.books.read(lane, call, entry, may_repeat=not is_allowed):
                return crossing  # tape, as the run's own writes have changed it
        except Stale as stale:
            stop = partial(self.books.stop, call, entry, stale)
            if entry is not None:
                self.player.matcher.skip(entry)
            entry = None
        if entry is not None:
            return handler.from_tape(lane, call, entry)  # tape
        if not is_allowed and (crossing := self.books.absorb(lane, call)):
            return crossing  # absorb
        for value in () if is_early else edits.default_for(self, call):
            return edits.answer(self, lane, call, None, value)  # default
        if is_allowed and handler.may_be_allowed(call):
            crossing = self.live_calls.begin(handler, lane, call, None)
            self.books.note_allowed(call)
            return crossing  # allow
        if stop is not None:
            raise stop()
        return self.from_tape(lane, call, None)  # stop

    def new_replies(self) -> list[Said]:
        return self.http.models.replies()

    def depart(self, replaced: Entry | None) -> None:
        """Note that an answer is not the tape's. It is given in place of that of `replaced`."""
        if replaced is not None and KINDS[replaced.begin.kind].has_body:
            self.player.index.skip_inside(replaced)
        if not self.departed:
            self.departed = True
            self.player.index.forget_turns()
            self.tools.leave_the_recording()

    def is_early(self, entry: Entry) -> bool:
        start = self.changes.start
        return start > 1 and (self.player.index.number(entry) or start) < start

    def _comes_before_from(self, lane: Lane, call: Call, entry: Entry | None) -> bool:
        if self.changes.start <= 1:
            return False
        if entry is not None and entry.begin.numbered:
            return self.is_early(entry)
        mine = (each for each in self.player.index.unused_steps() if each.begin.lane == lane.n or not call.numbered)
        return (first := next(mine, None)) is not None and self.is_early(first)

    @staticmethod
    def is_in_a_live_tool(lane: Lane) -> bool:
        return lane.scope is not None and lane.scope.live and not lane.scope.over

    @property
    def is_in_an_unseen_tool(self) -> bool:
        """Whether the model's latest new reply called a tool that cannot be intercepted."""
        return any(not self.player.facts(TOOLS).get(name) for name in self.http.models.tools_asked_for())

    # Where a fork is freer than a replay

    def tolerates(self, aspect: Aspect, entry: Entry) -> bool:
        if self.is_early(entry):
            return aspect == "order"
        if aspect == "sent":
            return self._handlers[entry.begin.kind].tolerates_other_input(entry)
        return aspect != "request" or self.changes.loose

    def is_live(self, lane: Lane, kind: str) -> bool:
        if self.is_in_a_live_tool(lane):
            return True
        # What a tool that we cannot intercept is going to write is not known when it opens the file.
        named, allowed = (not {kind, "all"}.isdisjoint(whats) for whats in (self.changes.live, self.changes.allow))
        named = named or (allowed and self.is_in_an_unseen_tool)
        return named and not any(self.is_early(entry) for entry in self.player.index.unused_steps())

    def may_reach_the_world(self, lane: Lane | None) -> bool:
        return "all" in self.changes.live or (lane is not None and self.is_in_a_live_tool(lane))

    def fresh_value(self, lane: Lane, source: str, live: Callable[[], T]) -> Callable[[], T] | None:
        if self.player.goes_live and self.departed and source in _FOR_DEADLINES and callers.caller().file is None:
            return lambda: self.player.ambient.clock(source, MISSING, live)  # while calls are live, time-outs are real
        return live if self.is_in_a_live_tool(lane) else None

    def crossing_for(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing:
        return self.tools.server_crossing(lane, entry, copy) or super().crossing_for(lane, entry, copy)

    def why_body_is_skipped(self, entry: Entry) -> str | None:
        return self.tools.why_body_is_skipped(entry, super().why_body_is_skipped(entry))

    def check_ending(self, exit_code: int | None, exception: dict[str, Data] | None) -> None:
        """A new run may end as it likes, provided that its changes had their chance. A new crash speaks for itself."""
        if not exception or self.player.facts("outcome").get("exception"):
            idle_changes.check(self)
