"""Finds secrets that base64 hides from a plain search: across its line breaks, and inside an archive."""

from __future__ import annotations

import re
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from dejarun._patterns import lazy
from dejarun._redaction import resent
from dejarun._redaction.known_secrets import Edit, apply, outside

if TYPE_CHECKING:
    from dejarun._redaction.redactor import Redactor

_LINE_OF_BASE64 = 56  # at the least; MIME's have 76 characters, and PEM's 64
BREAK = lazy(
    rb"[\r\n\\](?<=[A-Za-z0-9+/]{%d}[\r\n\\])(?:(?<=\\)\\*(?:r\\+)?n|(?<=\r)\n|(?<=\n))[ \t]*" % _LINE_OF_BASE64
)
AMID_LINES = lazy(
    rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{%d,128}+[\r\n\\](?:[A-Za-z0-9+/\\\r\n]|(?<=\s) )*+\Z" % _LINE_OF_BASE64
)
_LONG_RUN = lazy(rb" [^ ]{%d}" % _LINE_OF_BASE64)
_PACKED_BASE64 = rb"(?:UEsDB|H4sI|QlpoO|/Td6WFo|KLUv/|JVBERi|eJ|eN)[A-Za-z0-9+/]{20,}+=*"
PACKED_RUN, _STARTS_PACKED = lazy(_PACKED_BASE64), lazy(b" " + _PACKED_BASE64)


def edits(redactor: Redactor, data: bytes, earlier: list[Edit], low: int, high: int, runs: bytes) -> list[Edit]:
    """Returns the edits that are needed between `low` and `high` besides the `earlier` ones."""
    runs = b" " + runs
    is_wrapped = _LONG_RUN.search(runs) and max(data.find(b"\n", low, high), data.find(b"\\", low, high)) >= 0
    breaks = [found.span() for found in BREAK.finditer(data, low, high)] if is_wrapped else []
    has_packed = _STARTS_PACKED.search(runs)
    if not has_packed and not breaks:
        return []
    data = apply(data, earlier)
    bounds = [low, *(at for span in breaks for at in span), high]
    lines = list(zip(bounds[::2], bounds[1::2], strict=True))
    text = b"".join(data[start:end] for start, end in lines)
    new = (
        apply(text, list(redactor._secrets.edits(text, 0, len(text), text, redactor._placeholder))) if breaks else text
    )
    if has_packed:
        new = PACKED_RUN.sub(partial(_packed_run, redactor), new)
    if breaks:
        redactor.traces.note_joined(new)
    if new == text:
        return []
    # One edit spans all the lines that changed, so that a stream is not cut between them.
    parts: list[bytes] = []
    at = 0
    for (start, end), following in zip(lines, [*bounds[2::2], high], strict=True):
        parts += (new[at : (at := at + end - start)], data[end:following])
    whole, old = b"".join(parts), data[low:high]
    first, last = (resent._shared(whole, old, len(old), from_end) for from_end in (False, True))
    spans = [(at, at + len(each)) for at, each in earlier]
    start, end = outside(low + first, spans), -outside(last - high, ((-b, -a) for a, b in spans))
    return [(start, data[start : low + first] + whole[first : len(whole) - last] + data[high - last : end])]


def _packed_run(redactor: Redactor, run: re.Match[bytes]) -> bytes:
    if run.string[run.start() - 1 : run.start()].isalnum() and run.string[run.start() - 2] != ord("\\"):
        return run[0]
    with suppress(ValueError):
        if (redacted := redactor.unpacked(raw := a2b_base64(run[0] + b"=="))) is not raw:
            return b2a_base64(redacted, newline=False)[: len(run[0])].ljust(len(run[0]), b"=")
    return run[0]
