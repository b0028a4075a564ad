"""Counts the steps that wrote, so that an effect which happens more or less often is seen beneath equal tool calls."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple
from urllib.parse import urlsplit

from dejarun._analysis import Step, Tape
from dejarun._analysis.diff.data import Cleaner, canonical, cut, without_prose
from dejarun._analysis.diff.result import Change, Findings
from dejarun._analysis.diff.writes import Writes, is_rpc
from dejarun._analysis.writing import is_write
from dejarun._values import Data

_ID_IN_PATH = re.compile(r"(?<=/)(?!v\d)[^/ ]*\d[^/ ]*|(?<=:)\d+(?=/)")
_OF_A_STORE = ("db", "file")  # frameworks keep checkpoints and logs there, more of them on a longer road


class Effects(NamedTuple):
    """A run's writes, by their kinds and titles.

    Attributes:
        contents: What was sent by those that were made outside any tool call.
        is_whole: No tool's body was skipped, so all that the run would have written is here.
    """

    counts: Counter[tuple[str, str]]
    contents: dict[tuple[str, str], list[str]]
    is_whole: bool


def of(tape: Tape, found: Writes, cleaner: Cleaner) -> Effects:
    loose, writing = set(found.loose), {call.n for call in found.seen}
    counts: Counter[tuple[str, str]] = Counter()
    contents = defaultdict(list)
    for step in tape.steps:
        if step.kind in ("model", "tool") or step.retry_of or step._refused or not is_write(step) or is_rpc(step):
            continue
        if step in loose or step.inside in writing or step.inside is None:
            key = step.kind, _ID_IN_PATH.sub("*", f"{step.kind} {cleaner.text(step.name)}")
            counts[key] += 1
            if step in loose and step.kind != "file":
                contents[key].append(_content(step, cleaner))
    is_whole = not any(step.kind == "tool" and step.origin == "edited" for step in tape.steps)
    return Effects(counts, {key: sorted(sent) for key, sent in contents.items()}, is_whole)


def _content(step: Step, cleaner: Cleaner) -> str:
    sent: Data = step.name
    if step.kind == "http":
        sent = [cleaner.text(urlsplit(step.request["url"]).path), step.request.get("body")]
    elif step.kind in ("db", "call"):  # a statement is no prose, however long it is
        request = {name: value for name, value in step.request.items() if name not in ("extra", "database")}
        sent = [str(request.pop("sql", "")).split(), request]
    return canonical(without_prose(cleaner.data(sent)))


def times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")


def compare(old: Effects, new: Effects, found: Findings) -> None:
    """Add what the tool calls that were compared do not already account for."""
    if found.changes:
        return
    for key in {**old.counts, **new.counts}:
        kind, title = key
        before, now = old.counts[key], new.counts[key]
        if before != now and (old.is_whole if now > before else new.is_whole):
            message = f"{cut(title, 80)}: {times(before)} in A, {times(now)} in B"
            if kind in _OF_A_STORE:
                found.doubts.append(f"The runs wrote differently, which may be bookkeeping. {message}.")
            else:
                summary = f"makes {title} {'more' if now > before else 'less'} often"
                found.changes.append(Change(None, None, message, summary, writes=True))
        elif old.contents.get(key) != new.contents.get(key):
            found.doubts.append(f"Outside any tool call, the runs sent other data with {cut(title, 80)}.")
