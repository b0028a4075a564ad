"""Edits that matching cannot see, because it makes all placeholders equal and leaves cookies out.

A value from the tape or the environment is the same secret whatever it reads. One that edited code spells out may be
another, and of the recorded one only the length is known.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dejarun._tape.records import Data
from dejarun._tape.redaction import placeholder_spans

if TYPE_CHECKING:
    from dejarun._engine.player import Player
    from dejarun._engine.script import Entry


def check_request(run: Player, entry: Entry, request: dict[str, Data]) -> None:
    """Report what may differ between `request` and the entry that it matched. For the live side."""
    kind, recorded = entry.begin.kind, run.recording.request(entry.begin)
    now, then = (run.matcher.matched_parts(kind, side) for side in (request, recorded))
    if now != then:
        check(run, entry, now, run.matcher.matched_parts(kind, run.redactor.data(request), like=request), then)
    if kind == "http" and (cookies := _cookies(request)) != (earlier := _cookies(recorded)):
        redacted = run.redactor.named("cookie", cookies)
        if run.matcher.comparable(redacted) != run.matcher.comparable(earlier):
            run.drift(f"{entry} sends other cookies than it did")
        elif _own_lengths(run, cookies, redacted):
            run.drift(f"{entry} sends a cookie that is redacted on the tape, so an edit to it cannot be seen")


def check(run: Player, entry: Entry, now: Data, redacted: Data, recorded: Data) -> None:
    """Diverge if a secret of the program's own has another length than it had, and otherwise report drift."""
    if not (own := _own_lengths(run, now, redacted)):
        return
    lengths = Counter(end - start for text in _texts(recorded) for start, end in placeholder_spans(text))
    if new := own - lengths:
        details = [f"A value that was redacted as a secret has changed: it is now {min(new)} bytes long, and was not."]
        raise run.diverged(details, entry)
    run.drift(f"{entry} holds a value that is redacted on the tape, so an edit that keeps its length cannot be seen")


def _own_lengths(run: Player, now: Data, redacted: Data) -> Counter[int]:
    """The lengths of the secrets in `now` that came from neither the tape nor the environment."""
    return Counter(
        end - start
        for plain, hidden in zip(_texts(now), _texts(redacted), strict=False)
        if plain != hidden
        for start, end in placeholder_spans(hidden)
        if not run.redactor.is_given(plain, start, end)
    )


def _texts(data: Data) -> Iterator[bytes]:
    if isinstance(data, str):
        yield data.encode("utf-8", "surrogatepass")
    elif isinstance(data, bytes):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts(item)


def _cookies(request: dict[str, Data]) -> str:
    headers = (value for name, value in request["headers"] if name.lower() == "cookie")
    return "; ".join(sorted(cookie.strip() for header in headers for cookie in header.split(";")))
