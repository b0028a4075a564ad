"""The checks at the end of a replay: what it left undone, how it ended, and what it printed."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from dejarun._engine.replay import redacted_edits
from dejarun._engine.replay.findings import Observed
from dejarun._errors import Divergence
from dejarun._kinds import KINDS
from dejarun._kinds.comparing import ABSENT, Difference, differences
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player

_ADDRESS = r"\b0x[0-9a-f]{8,16}\b|\b1[234]\d{13}\b"  # of an object, or of a thread
_ADDRESS += r"|\b(?:[4-9]|1[0-2])\d{9}\b" * (sys.platform == "darwin")
_NOT_CAPTURED = "read something that is not captured, or threads raced without a lock."


def check_undone(player: Player) -> None:
    """Report the input that a replay did not send, and the steps that it did not make."""
    findings, is_fork = player.findings, player.changes.is_fork
    with suppress(Divergence):
        for check in player.sending:
            check.finish()
    for log in (entry.log for entry in player.index.steps if entry.log and not entry.used):
        player.drift("unused", log, f"other lines were logged to {log}")
    if findings.edits:
        redacted_edits.check_left_out(player, list(findings.edits))
    # A daemon thread may have been cut off anywhere, so a step that it never finished need not be begun.
    unused = [entry for entry in player.index.unused_steps() if entry.packed or entry.begin.lane == 0]
    if unused := [entry for entry in unused if not (is_fork and findings.tolerates("unused", entry))]:
        first, later = unused[0].begin, len(unused) - 1
        left = f"it, and left {later} later steps unused too" if later else "it"
        advice = [] if later else KINDS[first.kind].advice(player.recording.request(first), None)
        with suppress(Divergence):
            summary = f"The recording made this call. The replay ended without making {left}."
            findings.differs("unused", unused[0], summary, advice=advice)
    elif not player.recording.complete and not is_fork:
        findings.diverge(Observed("incomplete", "The replay went on to an end that the tape does not hold.", "the end"))


def compare(player: Player, exit_code: int | None, exception: dict[str, Data] | None) -> None:
    """Compare how the program ended, and then what it printed."""
    if (end := player.recording.end) is None or player.imported:
        return
    findings, recorded = player.findings, player.facts("outcome").get("exception")
    was, now = ((side or {}).get("type") for side in (recorded, exception))
    if was != now:
        summary = f"The recording ended with {was or 'no exception'}; the replay with {now or 'none'}"
        sentence = f"{summary}: {exception['message']}." if exception else None
        found = [Difference(path="exception", recorded=was, now=now)]
        findings.diverge(Observed("ending", f"{summary}.", "the exception", differences=found, sentence=sentence))
    elif exit_code is not None and exit_code != end.exit_code:
        summary = f"The recording exited with {end.exit_code}; the replay with {exit_code}."
        found = [Difference(path="exit code", recorded=end.exit_code, now=exit_code)]
        findings.diverge(Observed("ending", summary, "the exit code", differences=found))
    else:
        _compare_output(player)
        if recorded is not None and exception is not None and findings.divergence is None:
            old, new = (
                re.sub(_ADDRESS, "", player.comparer.redacted(each["message"])) for each in (recorded, exception)
            )
            if old != new:
                player.drift("ending", "the exception", f"the {now} that ends the run says {new!r}; it said {old!r}")


def _compare_output(player: Player) -> None:
    findings, both = player.findings, (b"".join(player.index.output), b"".join(player.printed))
    if both[0] == both[1]:
        return
    recorded, now = (player.comparer.redacted(side, addresses=True) for side in both)
    if recorded == now:
        return
    seen = Observed(
        "stdout", "Standard output differs:", "standard output", differences=_first_other_line(recorded, now)
    )
    if findings.swaps and not findings.edits and sorted(recorded.splitlines()) != sorted(now.splitlines()):
        findings.diverge(seen)
    elif findings.edits or findings.drifts or re.sub(_ADDRESS, "", recorded) == re.sub(_ADDRESS, "", now):
        findings.drift(seen._replace(summary="stdout differs from the recording"))
    else:
        opening = "The code is unchanged, so it" if findings.provenance.is_unchanged([]) else "Perhaps the program"
        findings.diverge(seen._replace(advice=[] if player.is_request else [f"{opening} {_NOT_CAPTURED}"]))


def _first_other_line(recorded: str, now: str) -> list[Difference]:
    old, new = recorded.splitlines(True), now.splitlines(True)
    at = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    old_line, new_line = (side[at] if at < len(side) else ABSENT for side in (old, new))
    return list(differences(old_line, new_line, f"line {at + 1}"))
