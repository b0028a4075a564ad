"""Shows how two requests differ, spelled and cut so that a person sees the change."""

from __future__ import annotations

import json
import pickletools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from dejarun._redaction.known_secrets import has_placeholder

if TYPE_CHECKING:
    from dejarun._kinds.comparing import Difference

_ABSENT: Any = object()
_MOST_DIFFERENCES = 6
_CONTEXT = 40  # characters on each side of changed words
_LONGEST = 200
_PICKLE_OWN = ("PROTO", "FRAME", "PUT", "BINPUT", "LONG_BINPUT")  # opcodes whose arguments are no part of the value


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"


def _spelled(value: Any, ascii_only: bool = False) -> str:
    return "(absent)" if value is _ABSENT else json.dumps(_readable(value), ensure_ascii=ascii_only)


def _show(value: Any) -> str:
    return _shorten(_spelled(value))


def _show_both(recorded: Any, now: Any) -> tuple[str, str]:
    """Two values that differ, spelled and cut so that the difference shows."""
    old, new = _spelled(recorded), _spelled(now)
    if _as_seen(old) == _as_seen(new):
        old, new = _spelled(recorded, ascii_only=True), _spelled(now, ascii_only=True)
    if old == new:
        return f"{_shorten(old)} ({type(recorded).__name__})", f"{_shorten(new)} ({type(now).__name__})"
    start = next((at for at, (a, b) in enumerate(zip(old + "\0", new + "\1", strict=False)) if a != b)) - _CONTEXT
    if start <= _LONGEST // 2 - 2 * _CONTEXT or max(len(old), len(new)) <= _LONGEST:
        return _shorten(old), _shorten(new)
    return _shorten("…" + old[start:]), _shorten("…" + new[start:])


def _as_seen(text: str) -> str:
    """Text without what a terminal does not show: how accents are composed, kinds of space, invisible marks."""
    return "".join(char for char in unicodedata.normalize("NFKC", text) if char.isprintable())


def _readable(value: Any) -> Any:
    """A value in which pickles are shown by what they hold, and other binary data as words and hexadecimal."""
    if isinstance(value, dict):
        return {name: _readable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, str) or not re.search(r"[\0\udc80-\udcff]", value):
        return value
    data = value.encode(errors="backslashreplace" if re.search(r"[\ud800-\udc7f]", value) else "surrogateescape")
    with suppress(ValueError):
        if data[:1] == b"\x80":  # `genops` only parses: it runs and imports nothing
            held = (arg for op, arg, _ in pickletools.genops(data) if arg is not None and op.name not in _PICKLE_OWN)
            return "a pickle of " + " ".join(map(repr, held))
    parts = re.split(rb"([ -~]{4,})", data)
    return " ".join(part.decode() if n % 2 else part.hex(" ", -4) for n, part in enumerate(parts) if part)


def _changed_words(recorded: str, now: str) -> Iterator[tuple[str, str]]:
    """Each run of changed words, as recorded and as it is now, with a little of what surrounds it."""
    old, new = (re.findall(r"\s+|\S+", text) for text in (recorded, now))
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, same - _CONTEXT)
    old, new = old[start : same + 1500], new[start : same + 1500]  # comparing is quadratic
    for group in SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(12):
        (_, a, _, c, _), (_, _, b, _, d) = group[0], group[-1]
        before = "…" if start + a else ""
        yield before + "".join(old[a:b]) + "…" * (b < len(old)), before + "".join(new[c:d]) + "…" * (d < len(new))


def describe_differences(found: Sequence[Difference]) -> list[str]:
    """Lines that show the first few differences."""
    lines: list[str] = []
    for each in found[:_MOST_DIFFERENCES]:
        path, old, new = each["path"], each.get("recorded", _ABSENT), each.get("now", _ABSENT)
        if isinstance(old, str) and isinstance(new, str) and len(old) + len(new) > _CONTEXT:
            lines.append(path)
            if _readable(old) != _readable(new):
                old, new = _readable(old), _readable(new)
            else:
                old, new = (side.encode(errors="surrogateescape").hex(" ", -4) for side in (old, new))
                lines[-1] += "   holds the same values, stored otherwise"
            for pair in list(_changed_words(old, new))[:3]:
                was, became = _show_both(*pair)
                lines += [f"  recorded {was}", f"  now      {became}"]
        else:
            was, became = _show_both(old, new)
            lines.append(f"{path}   recorded {was}   now {became}")
    if len(found) > _MOST_DIFFERENCES:
        lines.append(f"and {len(found) - _MOST_DIFFERENCES} more differences")
    if any(map(has_placeholder, lines)):
        lines.append("Redaction may be the cause: where the recording had a secret, a replay gets a placeholder.")
    return lines


def describe_request(request: Any) -> list[str]:
    return [f"{name}   {_show(value)}" for name, value in request.items() if value and name != "headers"]
