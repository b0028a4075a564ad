"""How a replay answers a call: from the tape, or not at all. A fork's policy builds on this one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from dejarun._engine import callers, context
from dejarun._engine.record import child_steps
from dejarun._engine.replay import endings, redacted_edits
from dejarun._engine.replay.crossing import TapedCrossing, TapedSetUp
from dejarun._engine.replay.findings import Aspect, Observed
from dejarun._engine.seam import Call, Crossing, Lane, NotOnTape
from dejarun._errors import Divergence
from dejarun._kinds import KINDS, ignored
from dejarun._kinds.comparing import Difference, differences
from dejarun._tape.records import OTHER_PROMPT, STAND_IN
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.record.crossing import LiveCrossing
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player

T = TypeVar("T")
_MOST_CANDIDATES = 20  # of the recorded calls that a miss is compared with
_MOST_RULES = 4  # of `ignore` that are suggested at once


class Policy:
    """Answers every call from the tape.

    Attributes:
        departed: Some answer was not the tape's. Only a fork sets it.
        in_flight: The live answers that are being waited for.
        borrow: Finds an entry on another tape for a call that this one lacks.
        on_step: Sees each recorded step as it begins.
    """

    def __init__(self, player: Player) -> None:
        self.player, self.changes, self.findings = player, player.changes, player.findings
        self.departed = False
        self.in_flight: set[object] = set()
        self.borrow: Callable[[Call], Entry | None] | None = None
        self.on_step: Callable[[Entry], object] | None = None
        self.findings.tolerances.append(self.tolerates)

    def begin(self, lane: Lane, call: Call) -> Crossing:
        return self.from_tape(lane, call, self.player.take(lane, call))

    def begin_set_up(self, lane: Lane, call: Call) -> Crossing:
        """Answer a call of set-up, which may be made more often than it was."""
        with context.passthrough(), self.player.lock:
            alike = [entry for entry in self.player.matcher.alike(call) if entry.begin.lane == lane.n]
        if (entry := next((each for each in alike if not each.used), alike[-1] if alike else None)) is None:
            raise NotOnTape(call.name) if call.optional or not KINDS[call.kind].is_compared else self._miss(lane, call)
        entry.used = True
        return self.at_once(lane, call, entry)

    def at_once(self, lane: Lane, call: Call, entry: Entry) -> Crossing:
        """Answer from an entry, with no place in the order."""
        journal = self.player.journal
        return TapedSetUp(self.player, lane, entry, None if journal is None else journal.begin_set_up(lane, call))

    def from_tape(self, lane: Lane, call: Call, entry: Entry | None) -> Crossing:
        """Answer from the entry that matched. Without one, raise `NotOnTape` or a divergence."""
        player = self.player
        if entry is None and self.borrow is not None:
            entry = self.borrow(call)
        if entry is None:
            if call.optional or (player.imported and KINDS[call.kind].has_body):
                raise NotOnTape(call.name)
            with context.passthrough(), player.lock:
                entry = self._second_best(lane, call)
            if entry is None:
                raise self._miss(lane, call)
        elif entry.is_required and player.is_edited():
            with context.passthrough():
                redacted_edits.check_request(player, entry, call)
        if entry.is_required:
            player.lanes.step_begun(lane, entry)
            self.findings.recent.append(entry)
        if entry.begin.numbered and self.on_step is not None:
            self.on_step(entry)
        copy = None if player.journal is None else player.journal.begin(lane, call)
        if player.journal and copy and (records := player.index.of_children.get(entry.begin.id)):
            with context.passthrough():
                child_steps.copy(player.journal, copy.id, player.recording, records, at=player.journal.now())
        return self.crossing_for(lane, entry, copy)

    def crossing_for(self, lane: Lane, entry: Entry, copy: LiveCrossing | None) -> Crossing:
        return TapedCrossing(self.player, lane, entry, copy)

    def _second_best(self, lane: Lane, call: Call) -> Entry | None:
        """What may answer a call that matches nothing unused: housekeeping again, a cache's write, or a loose reply."""
        matcher, kind = self.player.matcher, call.adapter or KINDS[call.kind]
        if housekeeping := next((entry for entry in reversed(matcher.alike(call)) if not entry.begin.numbered), None):
            return housekeeping
        # The same code may work out another form of a value, if native code orders it.
        is_cached = kind.fills_a_cache(call.request) and not self.player.is_edited()
        if is_cached and (entry := matcher.next_step(lane.n, call)) is not None and entry.begin.name == call.name:
            entry.used = True
            self.player.drift("miss", "a cache", "another value was put in a cache, and the recorded one stands in")
            return entry
        if not self.changes.loose or not kind.asks_a_model(kind.informed(call, self.player.index)):
            return None
        unused = [entry for entry in matcher.unused_like(call) if kind.has_same_target(entry.begin, call)]
        if entry := next((each for each in unused if each.begin.lane == lane.n), unused[0] if unused else None):
            entry.used = True
            self.player.facts(OTHER_PROMPT).setdefault(str(entry.begin.id), self.player.id)
            found = kind.differences(matcher.essence(call, of=entry), matcher.essence(call))
            self.findings.differs("request", entry, "The request has changed.", found)
        return entry

    def _miss(self, lane: Lane, call: Call) -> Divergence:
        """The divergence for a call that the tape cannot answer, which compares it with the nearest one there."""
        player, matcher, kind = self.player, self.player.matcher, call.adapter or KINDS[call.kind]
        with context.passthrough():
            from dejarun._engine.replay import difference_text, messages

            now, library = matcher.essence(call), callers.calling_library()
            unused = matcher.unused_like(call)
            candidates = [entry for entry in unused if entry.begin.lane == lane.n][:1] or unused[:_MOST_CANDIDATES]
            if used := matcher.alike(call):
                steps = ", ".join(str(player.index.number(entry)) for entry in used)
                sentence = f"The tape holds this call, but it was already used, at step {steps}. This is one more."
                seen = Observed("miss", "This call is made more often than it was.", sentence=sentence)
            elif not candidates:
                advice = [*difference_text.describe_request(now), *kind.advice(call.request, library)]
                advice += self._how_to_ignore(lane, call, [])
                seen = Observed(
                    "miss", "The tape holds no such call.", "", advice=advice, sentence=messages.NO_SUCH_CALL
                )
            else:
                entry = min(candidates, key=lambda each: len(list(differences(matcher.essence(call, each), now))))
                found = kind.differences(matcher.essence(call, of=entry), now)
                advice = kind.advice(call.request, library, entry.begin.request) + self._how_to_ignore(
                    lane, call, found
                )
                seen = Observed("miss", "The request has changed.", "", entry, None, found, advice, sentence="")
            return self.findings.diverge(seen._replace(call=call))

    def _how_to_ignore(self, lane: Lane, call: Call, found: list[Difference]) -> list[str]:
        rules = list(
            dict.fromkeys(
                (call.adapter or KINDS[call.kind]).rules_to_ignore(call.request, found, lane.inside is not None)
            )
        )
        return ignored.advice(self.player.settings.ignore, rules) if 0 < len(rules) <= _MOST_RULES else []

    # Where a fork is freer than a replay

    def tolerates(self, aspect: Aspect, entry: Entry) -> bool:
        """Whether a difference in a step is only drift."""
        return self.changes.loose and aspect in ("order", "unused", "request", "gained")

    def is_early(self, entry: Entry) -> bool:
        """Whether a recorded step comes before `--from`."""
        return False

    def is_live(self, lane: Lane, kind: str) -> bool:
        """See `Run.is_live`."""
        return False

    def may_reach_the_world(self, lane: Lane | None) -> bool:
        """Whether a lane may do what no boundary captures."""
        return False

    def fresh_value(self, lane: Lane, source: str, live: Callable[[], T]) -> Callable[[], T] | None:
        """What reads a clock or a random source in place of the tape, if anything does."""
        return None

    def why_body_is_skipped(self, entry: Entry) -> str | None:
        """None if a tool's body is to run. Else what it reaches that is not captured, or `BY_CHOICE`."""
        return self.player.recording.facts.get(STAND_IN, {}).get(str(entry.begin.id))

    def check_ending(self, exit_code: int | None, exception: dict[str, Data] | None) -> None:
        """Judge how the program ended."""
        endings.compare(self.player, exit_code, exception)
