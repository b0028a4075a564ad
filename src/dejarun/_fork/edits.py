"""The answers that `--set` and `--default` put in place of a tape's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dejarun._engine import context
from dejarun._engine.replay.crossing import TapedCrossing
from dejarun._engine.replay.matching import Entry
from dejarun._engine.seam import Call, Crossing, Lane
from dejarun._kinds import KINDS
from dejarun._kinds.http.kind import is_model
from dejarun._kinds.kind import Answers, Request
from dejarun._tape.records import ORIGIN, Answer, Begin
from dejarun._values import Data, values

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._fork.policy import Fork


def set_for(fork: Fork, lane: Lane, call: Call, entry: Entry | None) -> tuple[Entry | None, Data] | None:
    """The step that `--set` replaces for a call, and the value that it gives. None if it does not apply."""
    changes = fork.changes
    if entry is None and (nearest := fork.player.matcher.next_step(lane.n, call)) is not None:
        # A changed request stands in the place of its lane's next step.
        entry = nearest if str(nearest.begin.id) in changes.steps and nearest.begin.name == call.name else None
    if entry is not None and str(entry.begin.id) in changes.steps:
        return entry, changes.steps[str(entry.begin.id)]
    return (entry, changes.tools[call.name]) if KINDS[call.kind].has_body and call.name in changes.tools else None


def answer(fork: Fork, lane: Lane, call: Call, replaced: Entry | None, value: Data) -> Crossing:
    """A crossing that gives `value`, in place of the recorded step `replaced`."""
    player = fork.player
    fork.depart(replaced)
    with context.passthrough():
        try:
            entry = entry_for(call, value, replaced, fork.tools.sample_for(call) or sample_for(player, call))
        except Exception as error:
            is_a_bug = call.adapter is not None and not isinstance(error, ValueError)
            why = f"made its adapter's `edited_answers` raise {error!r}" if is_a_bug else f"does not fit: {error}"
            raise fork.findings.give_up(f"the value for {call.kind} {call.name} {why}") from None
        if is_model(call.kind, call.request):
            fork.http.models.note_set_reply(value)
    if replaced is not None:
        fork.replaced.add(replaced.begin.id)
        replaced.used = True
        kept = {None, *(event for _, event in entry.packed)}
        for event in (event for _, event in replaced.answers if event not in kept):
            player.order.drop(event or 0)
        fork.findings.recent.append(replaced)
    copy = None if player.journal is None else player.journal.begin(lane, call)
    crossing = TapedCrossing(player, lane, entry, copy, is_set=True)
    if replaced is None:
        crossing.accept_any_input()
        fork.books.note_answered_by_a_flag(call, crossing)
    player.declare(ORIGIN, str(crossing.id), "edited")
    return crossing


def default_for(fork: Fork, call: Call) -> list[Data]:
    """The value that `--default` gives for a call that the tape lacks, if it gives one."""
    changes, kind = fork.changes, call.adapter or KINDS[call.kind]
    if kind.has_body and call.name in changes.defaults:
        return [changes.defaults[call.name]]
    if call.optional or not call.numbered:
        return []
    with context.passthrough():  # of two WHATs that cover a call, the longer is the narrower
        named = sorted((what for what in changes.other_defaults if kind.is_named([what], call)), key=_breadth)
    return [changes.other_defaults[what] for what in named[:1]]


def _breadth(what: str) -> tuple[bool, int]:
    return what == "all", -len(what)


def sample_for(player: Player, call: Call) -> Answers:
    """A driver's answer to a recorded statement of the same sort. It has what is not rows, such as a status."""

    def sort(request: Request) -> object:
        return request.get("database"), request.get("op"), str(request.get("sql")).upper().split()[:1]

    entries = [each for each in player.index.entries.values() if "sql" in call.request and "sql" in each.begin.request]
    entries = [each for each in entries if sort(each.begin.request) == sort(call.request)]
    results = [answer.value for each in entries for answer, _ in each.answers if answer.op == "result"]
    return [("result", result | {"columns": None}) for result in results if isinstance(result, dict)][-1:]


def entry_for(call: Call, value: Data, replaced: Entry | None, sample: list[tuple[str, Data]]) -> Entry:
    """An entry that gives `value`, at the places in the order of the one that it replaces."""
    given = [*((each.op, each.value) for each, _ in (replaced.answers if replaced else ())), *sample]
    given = [*sample, *given] if call.kind == "tool" else given
    answers = (call.adapter or KINDS[call.kind]).edited_answers(call.request, values.load(value), given)
    return entry_with(call, answers, replaced)


def entry_with(call: Call, answers: Answers, replaced: Entry | None) -> Entry:
    """An entry that gives these answers."""
    begin = replaced.begin if replaced else Begin(-1, 0, call.kind, call.name, call.request, None, 0, True)
    recorded = replaced.answers if replaced else []
    entry = Entry(begin, replaced is not None)
    entry.used = entry.over = True
    entry.sent = replaced.sent if replaced else []
    places = [(each.position, event) for each, event in recorded if each.op not in ("sent", "close")]
    for index, (op, data) in enumerate(answers):
        last = index == len(answers) - 1
        position, event = places[-1 if last else 0] if places else (None, None)
        entry.packed.append((Answer(begin.id, op, data, None, 0, position, last), event))
    return entry
