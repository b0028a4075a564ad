"""Edits that matching cannot see, because it makes all placeholders equal and leaves cookies and `extra` out.

A value from the tape or the environment is the same secret whatever it reads. One that edited code spells out may be
another, and of the recorded one only the length is known.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from dejarun._engine import context, source_digests
from dejarun._engine.replay.findings import Observed
from dejarun._kinds import KINDS
from dejarun._kinds.kind import MEANT, Call
from dejarun._redaction.redactor import placeholder_spans
from dejarun._tape.records import NATIVE_WRITTEN
from dejarun._values import Data, texts

if TYPE_CHECKING:
    from dejarun._engine.replay.matching import Entry
    from dejarun._engine.replay.player import Player


def check_left_out(run: Player, edits: list[str]) -> None:
    """At the end of a replay of edited code, report what the edits left out that is no step."""
    if run.facts(source_digests.UNRUN) or run.recording.header.get("block"):
        with context.passthrough():
            from dejarun._engine import unrun_code

            unrun_code.check_left_out(run, edits)
    if run.changes.is_fork:
        return _check_native_writers(run, edits) if run.facts(NATIVE_WRITTEN) else None
    for entry in run.index.entries.values():
        if not entry.used and entry.begin.lane >= 0:
            succeeded = all(answer.error is None for answer, _ in entry.answers)
            if succeeded and entry.begin.request.get("extra", {}).get(MEANT):
                summary = f"the replay left out a change that the recording made: {entry.begin.name}"
                run.drift("unused", entry.begin.name, summary)


def _check_native_writers(run: Player, edits: list[str]) -> None:
    """Report an edit to a module that made native code write, or to any module if it is not known which did."""
    with context.passthrough():
        from dejarun._engine.replay.likely_causes import NativeCalls

    ends = tuple(f"/{name.partition(':')[0].replace('.', '/')}.py" for name in run.state(NativeCalls).functions)
    writers = [path for path in run.facts("source") if f"/{path}".replace("/__init__", "").endswith(ends)]
    if edited := [path for path in edits if path.endswith(".py") and path in (writers or edits)]:
        summary = f"what native code wrote to its files is not compared, and {edited[0]} has changed"
        run.drift("unused", edited[0], summary)


def check_request(run: Player, entry: Entry, call: Call) -> None:
    """Report what may differ between a call and the entry that it matched. Call it in `passthrough`."""
    kind, request, recorded = call.adapter or KINDS[call.kind], call.request, run.recording.request(entry.begin)
    now, then = (kind.matched_parts(run.comparer, side, side) for side in (request, recorded))
    if now != then:
        check(run, entry, now, kind.matched_parts(run.comparer, run.redactor.data(request), request), then)
    for summary, untried in kind.hidden_edits(run.comparer, recorded, request):
        run.drift("miss", str(entry), f"{entry} {summary}", untried=untried)


def check(run: Player, entry: Entry, now: Data, redacted: Data, recorded: Data) -> None:
    """Diverge if a secret of the program's own has another length than it had, and otherwise report drift."""
    if not (own := run.comparer.own_secret_lengths(now, redacted)):
        return
    lengths = Counter(end - start for text in texts(recorded) for start, end in placeholder_spans(text))
    if (new := own - lengths) and not run.imported:  # another recorder's mask does not keep a key's length
        summary = f"A value that was redacted as a secret has changed: it is now {min(new)} bytes long, and was not."
        raise run.findings.diverge(Observed("miss", summary, entry=entry))
    summary = f"{entry} holds a value that is redacted on the tape, so an edit that keeps its length cannot be seen"
    run.drift("miss", str(entry), summary)
