"""What a taped socket needs from a replay or a fork, beyond single crossings. See `docs/sockets.md`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from dejarun._engine import context
from dejarun._engine.run import Lane, Run
from dejarun._engine.seam import Call, Crossing
from dejarun._tape.records import SET_UP
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.tape_index import Entry
    from dejarun._fork.policy import Fork

WHATS = "socket"  # a fact table: an address -> "db" or "model", if that word in a fork's flags covers it
LINKED = "linked"  # a key of a chore's `extra`: a fork has a real connection for it, or is to make one


def _player(run: Run) -> Player | None:
    return None if not run.replaying else cast("Player", run.set_up())


def again(lane: Lane, call: Call) -> Crossing | None:
    """A chore that the tape holds, used or not, and from any lane. Its answers come at once.

    A replay may open more connections than its recording did, as when a service's pool starts empty.
    """
    if (player := _player(lane.run)) is None:
        return None
    from dejarun._engine.replay.crossing import TapedSetUp

    if not (alike := _chores_like(player, call)):
        return None
    copy = None if player.journal is None else player.journal.begin_set_up(lane, call)
    return TapedSetUp(player, lane, max(alike, key=_replies), copy)


def set_aside_cut_off(lane: Lane, call: Call) -> None:
    """Keep a chore that set-up ended amid, as a driver's monitor may be, from answering for a whole one."""
    if (player := _player(lane.run)) is not None and (alike := _chores_like(player, call)):
        most = max(map(_replies, alike))
        for entry in alike:
            if entry.begin.lane == SET_UP and (count := _replies(entry)) < most and not (count and entry.over):
                entry.used = True


def _chores_like(player: Player, call: Call) -> list[Entry]:
    with context.passthrough(), player._state_lock:
        return [entry for entry in player.matcher.alike(call.kind, call.request) if not entry.begin.numbered]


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
    from dejarun._engine.changes import names

    what = player.facts(WHATS).get(address)
    call = Call("socket", address, {"address": address, "extra": {"what": what}})
    named = names([*player.changes.live, *player.changes.allow], call)
    return (named and what != "model") or (lane.scope is not None and lane.scope.live and not lane.scope.over)


def conclude_live(lane: Lane, call: Call) -> Crossing:
    """Begin a step that puts live ones into effect, such as a commit. The tape's answer would leave them undone."""
    from dejarun._engine.changes import names

    fork = cast("Fork", lane.run.set_up())
    if fork is not lane.run or not names(fork.changes.allow, call):
        return lane.begin(call)
    with context.passthrough(), fork._state_lock:
        entry = fork.matcher.take(lane.n, call.kind, call.request)
    return fork._go_live(lane, call, entry)


def check_login(run: Run, address: str, has_placeholder: bool) -> None:
    """Stop a fork before it logs in with a placeholder, or gives a password to a host that the tape chose."""
    from dejarun._engine.changes import names
    from dejarun._fork import credentials

    fork = cast("Fork", run.set_up())
    if has_placeholder:
        raise fork.trouble(
            f"a live login to {address} needs its password, and the tape holds only a placeholder. "
            "Export the variable that holds it, and try again."
        )
    flags = [what for what in (*fork.changes.live, *fork.changes.allow) if what.startswith("socket:")]
    host = address.rpartition(":")[0] or address
    with context.passthrough():
        is_named = names(flags, Call("socket", address, {"address": address}))
        is_the_tapes = not is_named and credentials.tape_chose_host(host, fork.recording, fork._own)
    if is_the_tapes:
        raise fork.trouble(
            f"a live login would send a password to {address}, and only the tape names that host. If you trust it, "
            f"set the variable that holds its address, or add --allow socket:{address}"
        )


def other_model(run: Run) -> str | None:
    """What a fork's `--model` names."""
    return None if (player := _player(run)) is None else player.changes.model


@contextmanager
def waiting(run: Run, for_the_world: bool) -> Iterator[None]:
    """Around a wait that is no event. Other threads go on meanwhile, and a wait for the world is no stall."""
    player: Any = _player(run)
    pending: set[object] = getattr(player, "in_flight", set()) if for_the_world else set()
    pending.add(token := object())
    try:
        if player is not None:
            player.release_turn()
            player.order.watch()
        yield
    finally:
        pending.discard(token)
