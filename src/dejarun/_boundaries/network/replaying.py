"""What a taped socket needs from a replay or a fork, beyond single crossings. See `docs/capture.md`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._kinds import KINDS
from dejarun._tape.records import SET_UP
from dejarun.ext import Call, Crossing, Data, Lane

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player
    from dejarun._fork.policy import Fork

WHATS = "socket"  # a fact table: an address -> "db" or "model", if that word in a fork's flags covers it


def _player(run: Run) -> Player | None:
    return None if not run.replaying else cast("Player", run.set_up())


def again(lane: Lane, call: Call) -> Crossing | None:
    """A chore that the tape holds, used or not, and from any lane. Its answers come at once.

    A replay may open more connections than its recording did, as when a service's pool starts empty.
    """
    if (player := _player(lane.run)) is None:
        return None
    alike = _chores_like(player, call)
    return player.policy.at_once(lane, call, max(alike, key=_replies)) if alike else None


def set_aside_cut_off(lane: Lane, call: Call) -> None:
    """Keep a chore that set-up ended amid, as a driver's monitor may be, from answering for a whole one."""
    if (player := _player(lane.run)) is not None and (alike := _chores_like(player, call)):
        most = max(map(_replies, alike))
        for entry in alike:
            if entry.begin.lane == SET_UP and (count := _replies(entry)) < most and not (count and entry.over):
                entry.used = True


def _chores_like(player: Player, call: Call) -> list[Entry]:
    with context.passthrough(), player.lock:
        return [entry for entry in player.matcher.alike(call) if not entry.begin.numbered]


def _replies(entry: Entry) -> int:
    return sum(answer.error is None and answer.op not in ("sent", "closed") for answer, _ in entry.answers)


def keep(run: Run, call: Call, answers: list[tuple[str, Data]]) -> None:
    """Put on a recording a chore that was done before it began."""
    crossing = run.begin_set_up(Lane(run, SET_UP, "set-up"), call)
    for op, value in answers:
        crossing.observe(op, value, None, last=False)
    crossing.close()


def may_go_live(lane: Lane, address: str) -> bool:
    """Whether a fork's flags name a connection, which is then really opened, so that its login is a real one.

    A model's is opened only for a live call, when its key and its host have been checked.
    """
    if not lane.run.goes_live or (player := _player(lane.run)) is not lane.run or player is None:
        return False
    what = player.facts(WHATS).get(address)
    call = Call("socket", address, {"address": address, "extra": {"what": what}})
    named = KINDS[call.kind].is_named(player.changes.named, call)
    return (named and what != "model") or (lane.scope is not None and lane.scope.live and not lane.scope.over)


def conclude_live(lane: Lane, call: Call) -> Crossing:
    """Begin a step that puts live ones into effect, such as a commit. The tape's answer would leave them undone."""
    player = cast("Player", lane.run.set_up())
    is_allowed = player is lane.run and KINDS[call.kind].is_named(player.changes.allow, call)
    return lane.begin(call._replace(must_be_live=is_allowed))


def check_login(run: Run, address: str, has_placeholder: bool) -> None:
    """See `LiveCalls.check_login`."""
    cast("Fork", cast("Player", run.set_up()).policy).live_calls.check_login(address, has_placeholder)


def other_model(run: Run) -> str | None:
    """What a fork's `--model` names, without its provider."""
    if (player := _player(run)) is None or player.changes.model is None:
        return None
    return cast("Fork", player.policy).http.models.chosen


@contextmanager
def waiting(run: Run, for_the_world: bool) -> Iterator[None]:
    """Around a wait that is no event. Other threads go on meanwhile, and a wait for the world is no stall."""
    player = _player(run)
    pending: set[object] = player.policy.in_flight if player and for_the_world else set()
    pending.add(token := object())
    try:
        if player is not None:
            player.release_turn()
            player.order.watch()
        yield
    finally:
        pending.discard(token)
