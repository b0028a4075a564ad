"""Edits that matching cannot see, because it makes all placeholders equal and leaves cookies and `extra` out.

A value from the tape or the environment is the same secret whatever it reads. One that edited code spells out may be
another, and of the recorded one only the length is known.
"""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dejarun._engine import context, source_digests
from dejarun._patterns import lazy
from dejarun._redaction.redactor import is_generated, neutral, placeholder_spans
from dejarun._tape.records import NATIVE_WRITTEN
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.replay.findings import Account
    from dejarun._engine.replay.player import Player
    from dejarun._engine.replay.tape_index import Entry
    from dejarun._engine.run import Run

# Keys of a request's `extra`.
SETTING = "setting"  # aspects of the call, by their names for people: in edited code, another is drift
RECEIVER = "receiver"  # checksums of a method's object, by attribute: in edited code, another is drift
MEANT = "meant"  # it is no step, but the program meant it: in edited code, leaving it out is drift

_CREDENTIAL = lazy(r".*(authorization|api-?key|cookie)")


def checksum(run: Run, data: bytes, start: int = 0) -> int:
    """The same wherever the project is, and for text with a secret as with its placeholder."""
    if b"\0" not in data:
        data = neutral(run.redactor.data(data).decode("latin-1")).encode("latin-1")
    for root in sorted({run.paths.project, run.paths.recorded_project}, key=len, reverse=True):
        data = data.replace(os.fsencode(root), b"")
    return zlib.crc32(data, start)


def check_left_out(run: Account, edits: list[str]) -> None:
    """At the end of a replay of edited code."""
    if run.facts(source_digests.UNRUN) or run.recording.header.get("block"):
        with context.passthrough():
            from dejarun._engine import unrun_code

            unrun_code.check_left_out(run, edits)
    if run.changes.is_fork:
        return _check_native_writers(run, edits) if run.facts(NATIVE_WRITTEN) else None
    for entry in run.index.entries.values():
        if not entry.used and entry.begin.kind == "file" and entry.begin.lane >= 0:
            succeeded = all(answer.error is None for answer, _ in entry.answers)
            if succeeded and entry.begin.request.get("extra", {}).get(MEANT):
                run.drift("miss", "", f"the replay left out a change that the recording made: {entry.begin.name}")


def _check_native_writers(run: Account, edits: list[str]) -> None:
    """Report an edit to a module that made native code write, or to any module if it is not known which did."""
    with context.passthrough():
        from dejarun._engine.replay.likely_causes import NativeCalls

    ends = tuple(f"/{name.partition(':')[0].replace('.', '/')}.py" for name in run.state(NativeCalls).functions)
    writers = [path for path in run.facts("source") if f"/{path}".replace("/__init__", "").endswith(ends)]
    if edited := [path for path in edits if path.endswith(".py") and path in (writers or edits)]:
        run.drift("miss", "", f"what native code wrote to its files is not compared, and {edited[0]} has changed")


def check_request(run: Player, entry: Entry, request: dict[str, Data]) -> None:
    """Report what may differ between `request` and the entry that it matched. Call it in `passthrough`."""
    kind, recorded = entry.begin.kind, run.recording.request(entry.begin)
    now, then = (run.matcher.matched_parts(kind, side) for side in (request, recorded))
    if now != then:
        check(run, entry, now, run.matcher.matched_parts(kind, run.redactor.data(request), like=request), then)
    if kind == "http":
        _check_headers(run, entry, request, recorded)
    elif kind in ("process", "db"):
        _check_setting(run, entry, request, recorded)
    elif kind == "call":
        _check_receiver(run, entry, request, recorded)
    if kind == "http" and (cookies := _cookies(request)) != (earlier := _cookies(recorded)):
        redacted = run.redactor.named("cookie", cookies)
        if run.matcher.comparable(redacted) != run.matcher.comparable(earlier):
            run.drift("miss", "", f"{entry} sends other cookies than it did")
        elif _own_lengths(run, cookies, redacted):
            run.drift(
                "miss", "", f"{entry} sends a cookie that is redacted on the tape, so an edit to it cannot be seen"
            )


def _check_setting(run: Player, entry: Entry, request: dict[str, Data], recorded: dict[str, Data]) -> None:
    now, then = (side.get("extra", {}).get(SETTING) for side in (request, recorded))
    if now is not None and then is not None:
        now, then = (run.matcher.comparable(run.redactor.data(side)) for side in (now, then))
        if names := sorted(name for name in now.keys() | then.keys() if now.get(name) != then.get(name)):
            run.drift(
                "miss",
                "",
                f"{entry} is started otherwise than it was, so it might answer otherwise: {', '.join(names)}",
                untried=True,
            )


def _check_receiver(run: Player, entry: Entry, request: dict[str, Data], recorded: dict[str, Data]) -> None:
    now, then = (side.get("extra", {}).get(RECEIVER, {}) for side in (request, recorded))
    if paths := sorted(path for path in now.keys() & then.keys() if now[path] != then[path]):
        run.drift(
            "miss",
            "",
            f"{entry} is called on another object, so it might answer otherwise: {', '.join(paths)}",
            untried=True,
        )


def _check_headers(run: Player, entry: Entry, request: dict[str, Data], recorded: dict[str, Data]) -> None:
    now, then = (_plain_headers(run, side) for side in (request, recorded))
    for name in () if run.imported else sorted(now.keys() | then.keys()):
        if now.get(name) != then.get(name) and (name == "host" or (name in now and name in then)):
            run.drift("miss", "", f"{entry} sends another {name} header than it did")


def _plain_headers(run: Player, request: dict[str, Data]) -> dict[str, str]:
    """Those that are not matched on account of their names, though their values are the program's own words."""
    from urllib.parse import urlsplit  # a recording imports this module too, and has no need of it

    found = {}
    for name, value in request["headers"]:
        if (name := name.lower()) == "host":
            if not value.lower().lstrip("[").startswith(urlsplit(request["url"]).hostname or ""):
                found[name] = value
        elif ("signature" in name or run.redactor.is_secret_name(name)) and not _CREDENTIAL.fullmatch(name):
            redacted = run.redactor.data({"headers": [[name, value]]})["headers"][0][1]
            if "REDA" not in redacted and not is_generated(value):
                found[name] = value
    return found


def check(run: Player, entry: Entry, now: Data, redacted: Data, recorded: Data) -> None:
    """Diverge if a secret of the program's own has another length than it had, and otherwise report drift."""
    if not (own := _own_lengths(run, now, redacted)):
        return
    lengths = Counter(end - start for text in _texts(recorded) for start, end in placeholder_spans(text))
    if new := own - lengths:
        details = [f"A value that was redacted as a secret has changed: it is now {min(new)} bytes long, and was not."]
        raise run.diverged(details, entry)
    run.drift(
        "miss",
        "",
        f"{entry} holds a value that is redacted on the tape, so an edit that keeps its length cannot be seen",
    )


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
