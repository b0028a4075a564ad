"""Replaces a text by a stand-in of the same shape, wherever and however it is written.

Each letter and digit is replaced by one as long, in the same case and the same escape, and the rest stays. So lengths,
offsets and patterns still hold for the program, and a stream can be cut again where it was cut before.
"""

import base64
import binascii
import gzip
import json
import re
import zlib
from collections import defaultdict
from contextlib import suppress
from itertools import chain, repeat

from dejarun._redaction.fragments import recut
from dejarun._redaction.unpacking import inflate
from dejarun._store.search import BASE64, FIELD, from_base64

_WIDE = {2: "ø", 3: "ẋ", 4: "𐐨"}  # letters with two cases, by their length in UTF-8
_LAST = "xyzwvutsrqponmlkjihgf"  # tells several texts apart
_NAMED = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&apos;", " ": "+"}
_SHORT_ESCAPES = {"\n": "n", "\t": "t", "\r": "r"}
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_DEEPEST = 4


def stand_in(text: str, n: int) -> str:
    letters = chain("redacted", repeat("x"))
    made = [
        each if not each.isalnum() else _WIDE.get(len(each.encode())) or ("9" if each.isdigit() else next(letters))
        for each in text
    ]
    if n and (last := max((at for at, each in enumerate(made) if each.isascii() and each.isalnum()), default=None)):
        made[last] = str((9 - n) % 10) if made[last].isdigit() else _LAST[n % len(_LAST)]
    return "".join(new.upper() if old.isupper() else new for old, new in zip(text, made, strict=True))


def _spellings(character: str) -> list[str]:
    """In a fixed order. A backslash stands for any number of them."""
    raw, wide = character.encode(), character.encode("utf-16-be")
    units = [wide[at : at + 2].hex() for at in range(0, len(wide), 2)]
    return [
        character,
        "".join(f"\\u{unit}" for unit in units),
        "".join(f"%{byte:02X}" for byte in raw),
        "".join(f"%25{byte:02X}" for byte in raw),
        "".join(f"\\x{byte:02x}" for byte in raw),
        f"\\x{ord(character):02x}" if ord(character) < 256 else f"\\U{ord(character):08x}",
        f"&#{ord(character)};",
        f"&#x{ord(character):x};",
        chr(0xDC00 + ord(character)) if 127 < ord(character) < 256 else character,  # Latin-1, read as UTF-8
    ]


def _pattern(character: str) -> str:
    cases = {each for each in (character, character.lower(), character.upper()) if len(each) == 1}
    forms = {form for each in cases for form in _spellings(each)}
    if not character.isalnum():
        forms |= {_NAMED.get(character, character), "\\" + _SHORT_ESCAPES.get(character, character)}
    ordered = sorted(forms, key=lambda form: (-len(form), form))
    return "(" + "|".join(re.escape(form).replace("\\\\", "\\\\+") for form in ordered) + ")"


def _respelled(found: str, old: str, new: str) -> str:
    if not old.isalnum():
        return found
    plain = re.sub(r"\\+", r"\\", found)
    slashes = re.match(r"\\*", found)[0] or "\\"  # type: ignore[index]
    for then, now in ((old.lower(), new.lower()), (old.upper(), new.upper()), (old, new)):
        for form, wanted in zip(_spellings(then), _spellings(now), strict=True) if len(then) == 1 else ():
            if form == plain or (len(form) > 1 and form.lower() == plain.lower()):
                return wanted.replace("\\", slashes)
    return new


class Substitution:
    def __init__(self, texts: list[str]) -> None:
        self.stand_ins = [stand_in(text, n) for n, text in enumerate(texts)]
        pairs = sorted(zip(texts, self.stand_ins, strict=True), key=lambda pair: -len(pair[0]))
        self._rules = [(re.compile("".join(map(_pattern, old)), re.IGNORECASE), old, new) for old, new in pairs]
        self._shortest = min(map(len, texts))

    def text(self, text: str, depth: int = 0) -> str:
        if len(text) < self._shortest:
            return text
        text = self._in_place(text)
        if "\n" in text:
            text = self._across_events(text)
        if "\\ndata:" in text and depth < _DEEPEST:
            text = _STRING.sub(lambda found: self._in_string(found[0], depth), text)
        return BASE64.sub(lambda run: self._in_base64(run[0], depth), text) if depth < _DEEPEST else text

    def bytes(self, data: bytes, depth: int = 0) -> bytes:
        if (inflated := inflate(data)) is not None and depth < _DEEPEST:
            if (changed := self.bytes(inflated, depth + 1)) == inflated:
                return data
            return gzip.compress(changed, mtime=0) if data[0] == 0x1F else zlib.compress(changed)
        if data[:2] in (b"\xff\xfe", b"\xfe\xff") and len(data) % 2 == 0:
            codec = "utf-16-le" if data[0] == 0xFF else "utf-16-be"
            return self.text(data.decode(codec, "surrogatepass"), depth).encode(codec, "surrogatepass")
        return self.text(data.decode(errors="surrogateescape"), depth).encode(errors="surrogateescape")

    def _in_place(self, text: str) -> str:
        for pattern, old, new in self._rules:
            text = pattern.sub(lambda found: "".join(map(_respelled, found.groups(), old, new)), text)  # noqa: B023
        return text

    def _across_events(self, text: str) -> str:
        """A model streams a name as several tokens, each in an event of its own."""
        spans = defaultdict(list)
        for found in FIELD.finditer(text):
            spans[found[1]].append(found.span(2 if found[1] else 4))
        edits: list[tuple[tuple[int, int], str]] = []
        for places in spans.values():
            pieces = [text[start:end] for start, end in places]
            if (changed := self._in_place(whole := "".join(pieces))) != whole:
                edits += zip(places, recut(changed, pieces), strict=True)
        parts, done = [], 0
        for (start, end), piece in sorted(edits):
            parts += [text[done:start], piece]
            done = end
        return "".join(parts) + text[done:]

    def _in_string(self, literal: str, depth: int) -> str:
        """A stream of events that is quoted in JSON."""
        with suppress(ValueError):
            if "\\ndata:" in literal and (changed := self.text(inner := json.loads(literal), depth + 1)) != inner:
                return json.dumps(changed, ensure_ascii=literal.isascii())
        return literal

    def _in_base64(self, run: str, depth: int) -> str:
        for skipped in range(4) if len(run) > self._shortest and not run.isdigit() and not run.islower() else ():
            with suppress(binascii.Error):
                data = from_base64(run[skipped:])
                if (changed := self.bytes(data, depth + 1)) != data:
                    is_url_safe = "-" in run[skipped:] or "_" in run[skipped:]
                    encoded = (base64.urlsafe_b64encode if is_url_safe else base64.b64encode)(changed).decode()
                    return run[:skipped] + _laid_out(encoded, run[skipped:])
        return run


def _laid_out(encoded: str, like: str) -> str:
    """With the line breaks and the padding of the original."""
    is_padded = like.endswith("=") or len(re.sub(r"\\+[rn]|[\\\r\n]", "", like)) % 4 == 0
    encoded = encoded if is_padded else encoded.rstrip("=")
    parts = re.split(r"(\r?\n|\\+(?:r\\+)?n)", like)
    parts[::2] = recut(encoded, [part.replace("\\", "") for part in parts[::2]])
    return "".join(parts)
