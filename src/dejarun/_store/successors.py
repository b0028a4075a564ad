"""Makes a recording of a tape's new run, fit to take that tape's place: its *successor*.

A new run is written as a fork, with the times of a replay. Its successor is what the old tape was, which is usually no
fork, and each answer that was replayed keeps its time, its origin and its marks.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, cast

from dejarun._analysis import Tape
from dejarun._kinds import KINDS
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._store.search import Search
from dejarun._tape import signing
from dejarun._tape.header import Header, is_request
from dejarun._tape.reader import Recording
from dejarun._tape.records import (
    ABSORBED,
    ALIASES,
    COPIED,
    FIRST_USES,
    ORIGIN,
    SCRUBBED,
    STAND_IN,
    WRITING_TOOLS,
    Answer,
    Begin,
    End,
    Fact,
    Record,
    Sent,
)
from dejarun._tape.writer import Writer
from dejarun._values import Data

_KEPT_FIELDS = ("parent", "changes", "scrubbed", "pytest_variables", "pytest_fixtures")


def write(
    old: Tape,
    new: Tape,
    path: str,
    settings: Settings,
    fields: Header | None = None,
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Write the successor of `old` to `path`.

    Args:
        fields: Those of its header that are not to be as in the new run's.
        aliases: The folders that had another name in the new run, each with its name on the old tape.
    """
    was, now = old._recording, new._recording
    copied = {int(id): source for id, source in now.facts.get(COPIED, {}).items()}
    facts = _facts(was, now, copied) | {ALIASES: _aliases(was, now, aliases or {})}
    header = cast(Header, _header(was.header, now.header) | (fields or {}))
    with closing(Writer.create(path, header, Redactor(settings))) as writer:
        for table, known in facts.items():
            for key, value in known.items():
                writer.append(Fact(table, key, value), flush=False)
        for record in _records(old, now, copied):
            writer.append(record, flush=False)


def _header(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    kept = [*_KEPT_FIELDS]
    if is_request(old) or old.get("block"):  # their commands are never run, and say where they came from
        kept += ["command", "argv"]
    own = {key: value for key, value in new.items() if key not in kept}
    return own | {"parent": None} | {key: old[key] for key in kept if key in old} | {"replaces": str(old.get("id"))}


def _facts(old: Recording, new: Recording, copied: dict[int, int]) -> dict[str, dict[str, Data]]:
    def carried(table: str) -> dict[str, Data]:
        """The old tape's facts about crossings, under the new ids."""
        known = old.facts.get(table, {})
        return {str(id): known[str(source)] for id, source in copied.items() if str(source) in known}

    facts = {table: known for table, known in new.facts.items() if table not in (ABSORBED, COPIED, signing.TABLE)}
    facts |= {table: carried(table) for table in (SCRUBBED, FIRST_USES)}
    facts[ORIGIN] = carried(ORIGIN) | new.facts.get(ORIGIN, {})
    if old.header.get("parent") is None:
        facts[ORIGIN] = {id: origin for id, origin in facts[ORIGIN].items() if origin != "live"}
        facts[WRITING_TOOLS] = {}
    if new.facts.get(STAND_IN):  # those tools were not run, so they reached nothing this time
        in_tools = {key: gap for key, gap in old.facts.get("uncaptured", {}).items() if "tool" in gap}
        facts["uncaptured"] = in_tools | new.facts.get("uncaptured", {})
    if old.facts.get("outcome", {}).get("left running"):
        facts["outcome"] = facts["outcome"] | {"left running": True}
    return facts


def _aliases(old: Recording, new: Recording, given: Mapping[str, str]) -> dict[str, Data]:
    """The names of folders that are still on the tape: its replayed answers were given in another place."""
    then, now = old.header.get("project"), new.header.get("project")
    known = {other: now if name == then else name for other, name in old.facts.get(ALIASES, {}).items()} | dict(given)
    if isinstance(then, str):
        known[then] = now
    if not (known := {other: name for other, name in known.items() if other != name}):
        return {}
    records = [each for each in new.records if not (type(each) is Fact and each.table == ALIASES)]
    content = Recording(new.path, {"format": 1}, records)
    return {other: name for other, name in known.items() if Search(other).in_tape(content)}


def _records(old: Tape, new: Recording, copied: dict[int, int]) -> Iterator[Record]:
    """The new run's records but for its facts. A replayed answer takes as long as it did, and all later ones wait."""
    steps = {step.id: step for step in (*old.steps[is_request(old.header) :], *old.housekeeping)}
    taken: dict[tuple[int, str | None], deque[int]] = defaultdict(deque)  # by op, or under None for the last answer
    shift = 0
    for record in new.records:
        if isinstance(record, Begin):
            record = record._replace(request=new.request(record), time=record.time + shift)
            # A tool's own code has run again.
            if record.id in copied and (step := steps.get(copied[record.id])) and not KINDS[record.kind].has_body:
                record = _as_it_was_sent(record, step._begin)
                for answer in filter(None, [*(each for each in step._answers if not each.last), step._last]):
                    time = record.time + answer.time - step._begin.time
                    taken[record.id, None if answer.last else answer.op].append(time)
        elif isinstance(record, Answer) and (times := taken.get((record.id, None if record.last else record.op))):
            shift = max(shift, times[0] - record.time)
            record = Answer(*record)._replace(time=times.popleft())
        elif isinstance(record, Answer | Sent | End):
            record = record._replace(time=record.time + shift)
        if not isinstance(record, Fact):
            yield record


def _as_it_was_sent(begin: Begin, recorded: Begin) -> Begin:
    """Keep what a fork once changed in a request on its way out, since that is what the reply answered."""
    extra = recorded.request.get("extra")
    if not isinstance(extra, dict) or "rewritten" not in extra:
        return begin
    extra = begin.request.get("extra", {}) | {"rewritten": extra["rewritten"]}
    return begin._replace(request=begin.request | {"extra": extra})
