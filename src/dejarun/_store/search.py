"""Finds a text on a tape, however it was compressed, escaped, encoded or cut into pieces."""

import binascii
import codecs
import html
import json
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product
from urllib.parse import unquote

from dejarun._analysis import ModelStep, Tape
from dejarun._redaction import http
from dejarun._redaction.unpacking import contents
from dejarun._tape.reader import Recording
from dejarun._tape.records import Answer, Begin, Fact, Output, Sent, Values
from dejarun._values import Data

Path = tuple[object, ...]
BASE64 = re.compile(r"[A-Za-z0-9+/_-]{6,}(?:(?:\r?\n|\\+(?:r\\+)?n|\\+/)[A-Za-z0-9+/_-]+)*={0,2}")
# In a stream of events: a JSON field's name and its string, or a line of data that is not JSON.
FIELD = re.compile(r'"([^"\\\n]{1,80})"\s*:\s*"((?:[^"\\\n]|\\.)*)"|^(data): ?(?![{\[ ]["{\[\]}])"?(.*?)"?\r?$', re.M)
_JSON_FIELD = re.compile(FIELD.pattern.partition("|^(data)")[0])  # with one first character, it is much faster
_PERCENT, _ENTITY = re.compile(r"%[0-9a-fA-F]{2}"), re.compile(r"&(?:#|\w\w)")
_ESCAPE = re.compile(
    r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}(?:\\x[0-9a-fA-F]{2})*)|U(00[01][0-9a-fA-F]{5})|(.))", re.S
)
_SHORT_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_FOLD_TO_ASCII = (
    "\xdf\u0130\u0149\u017f\u01f0\u1e96\u1e97\u1e98\u1e99\u1e9a\u1e9e\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06"
)
_DEEPEST = 5
_EDGE = 256  # characters: as much as a text is taken to span, however it is escaped
_SHORTEST_TEXT, _SHORTEST_LINE = 12, 60  # in binary data; of base64 that is broken into lines
_ENCODINGS = ("utf-8", "latin-1", "utf-16-le", "utf-16-be")
_ALSO_WRITTEN = {" ": ("+",)}
_TEXT = re.compile(rb"[^\0-\x08\x0b\x0c\x0e-\x1f\x7f]*")
_TAG = re.compile(r"<[^<>]*>")
_ESCAPED_BREAK = re.compile(rb"\\+[rn]")


def _folded(text: str, for_ascii: bool = False) -> str:
    """Without case. If only ASCII will be sought in it, other characters become `?`, which is much faster."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        if for_ascii and not any(map(text.__contains__, _FOLD_TO_ASCII)):
            return text.encode("ascii", "replace").lower().decode()
    return text.casefold()


def leaves(data: Data, path: Path = ()) -> Iterator[tuple[Path, str | bytes | int | float]]:
    """Every text and number with the way to it. A key's way ends in None."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield (*path, key, None), key
            yield from leaves(value, (*path, key))
    elif isinstance(data, list | tuple):
        for n, value in enumerate(data):
            yield from leaves(value, (*path, n))
    elif isinstance(data, str | bytes | int | float) and not isinstance(data, bool):
        yield path, data


def stream_of(record: object) -> Path | None:
    """Records of one stream share this."""
    if isinstance(record, Answer | Sent):
        return type(record), record.id, record.op
    return () if isinstance(record, Output) else None


def _contents(recording: Recording) -> Iterator[Data]:
    """All that a tape holds, with the pieces of each stream joined and HTTP bodies decoded."""
    yield recording.header
    streams: dict[Path, list[Data]] = defaultdict(list)
    heads: dict[int, Data] = {}
    for record in recording.records:
        if type(record) is Begin:
            request = recording.request(record)
            yield record.name, request
            if isinstance(body := request.get("body"), bytes) and http.encodings(request.get("headers")):
                yield http.decode_body(request["headers"], body)
        elif type(record) is Fact:
            yield record.key, record.value
        elif type(record) is Values:
            yield record.values
        elif (stream := stream_of(record)) is not None:
            value = record.data if isinstance(record, Output) else getattr(record, "value", None)
            yield getattr(record, "error", None)
            if isinstance(record, Answer) and http.is_op(record.op, "head") and isinstance(value, dict):
                heads[record.id] = value.get("headers")
            for path, leaf in leaves(value):
                streams[(*stream, path, type(leaf))].append(leaf)
    for key, pieces in streams.items():
        if key[-1] is bytes:
            yield (whole := b"".join(pieces))
            if key[0] is Answer and http.encodings(headers := heads.get(key[1])):  # type: ignore[call-overload]
                yield http.decode_body(headers, whole)
        else:
            yield "".join(pieces) if key[-1] is str else pieces
            yield pieces if key[-1] is str and len(pieces) > 1 else None
    for step in Tape(recording).steps:  # a provider's own framing
        if isinstance(step, ModelStep):
            yield step.text, step.reasoning, step.tool_calls


def from_base64(run: str) -> bytes:
    plain = re.sub(r"\\+[rn]|[\\\r\n=]", "", run).translate({45: 43, 95: 47})
    return binascii.a2b_base64(plain[: len(plain) - (len(plain) % 4 == 1)] + "==")


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        if found[2]:  # the bytes of UTF-8, as Python prints them, or else Latin-1
            raw = bytes.fromhex(found[2].replace("\\x", ""))
            with suppress(UnicodeError):
                return raw.decode()
            return raw.decode("latin-1")
        code = found[1] or found[3]
        return chr(min(int(code, 16), 0x10FFFF)) if code else _SHORT_ESCAPES.get(found[4], found[4])

    # The commonest escapes go first, since a call for each is slow. Until then `\u005c` holds a backslash's place.
    text = text.replace("\\\\", "\\u005c").replace("\\n", "\n").replace('\\"', '"')
    with suppress(ValueError):  # JSON's own escapes
        return str(json.loads('"' + text.replace('"', '\\"') + '"', strict=False)) if "\\" in text else text
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mask(kept: bytes) -> bytes:
    """A table that turns these bytes into `a`, so that `find` can look for a run of them. A pattern is far slower."""
    return bytes(b"a"[0] if byte in kept else 0 for byte in range(256))


_PRINTABLE = bytes([*b"\t\r\n", *range(32, 127)])
_IS_PRINTABLE, _MAY_BE_TEXT = _mask(_PRINTABLE), _mask(_PRINTABLE + bytes(range(128, 256)))
_IS_BASE64 = _mask(string.ascii_letters.encode() + b"0123456789+/_-")
_CAPITALS = bytes(b"A"[0] if byte in string.ascii_uppercase.encode() else _IS_BASE64[byte] for byte in range(256))
_BASE64_BYTES = re.compile(BASE64.pattern.replace("{6,}", "+").encode())
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def _texts_within(data: bytes) -> str:
    """The stretches of text in binary data, such as the rows of a database, with a zero between each two."""
    printable, found, end = data.translate(_IS_PRINTABLE), [], 0
    while (at := printable.find(b"a" * _SHORTEST_TEXT, end)) >= 0:
        near = data[max(end, at - _EDGE) : at].translate(_MAY_BE_TEXT)
        start, end = at - len(near.rpartition(b"\0")[2]), _TEXT.match(data, at).end()  # type: ignore[union-attr]
        found.append(data[start:end])
    return b"\0".join(found).decode(errors="replace")


def _patterns(text: str) -> list[re.Pattern[bytes]]:
    """Patterns for a text in each encoding, to be sought in bytes whose ASCII letters are in lower case."""
    found: dict[bytes, None] = {}
    for form, encoding in product({unicodedata.normalize(name, text) for name in ("NFC", "NFD")}, _ENCODINGS):
        pieces = []
        for character in form:
            spellings = set()
            for case in (character, character.lower(), character.upper(), *_ALSO_WRITTEN.get(character, ())):
                with suppress(UnicodeError):
                    spellings.add(re.escape(case.encode(encoding).lower()))
            pieces.append(b"(?:%s)" % b"|".join(sorted(spellings)) if spellings else None)
        if None not in pieces:
            found[b"".join(filter(None, pieces))] = None
    return list(map(re.compile, found))


class Search:
    """For one text, in any case. Its time is linear in the size of what it reads.

    Attributes:
        unreadable: What the latest tape holds that could not be read, and so may hide the text.
    """

    def __init__(self, text: str) -> None:
        self.unreadable: set[str] = set()
        self._text, self._patterns = _folded(text), _patterns(text)
        shortest = min(max(len(text.encode(errors="replace")) * 4 // 3, 4), _SHORTEST_LINE)
        self._run = re.compile(rb"A[Aa]*+(?<=[Aa]{%d})" % shortest)  # in a mask: one that is long, and has a capital
        self._seen: set[int] = set()  # the hashes of long values that do not hold it; a history is resent often

    def in_tape(self, recording: Recording) -> bool:
        self._seen.clear()
        self.unreadable.clear()
        return any(map(self.in_data, _contents(recording)))

    def in_data(self, data: Data) -> bool:
        return any(self._within(leaf if isinstance(leaf, str | bytes) else str(leaf), 0) for _, leaf in leaves(data))

    def _is_new(self, value: str | bytes, role: object) -> bool:
        if len(value) <= _EDGE:
            return len(value) >= len(self._text) // 3
        is_new = (seen := hash((role, value))) not in self._seen
        self._seen.add(seen)
        return is_new

    def _within(self, value: str | bytes, depth: int) -> bool:
        if not self._is_new(value, type(value)):  # ASCII bytes hash as their text does
            return False
        found = self._in_bytes(value, depth) if isinstance(value, bytes) else self._in_text(value, depth)
        if found:
            self._seen.clear()
        return found

    def _in_bytes(self, data: bytes, depth: int) -> bool:
        if b"\0" not in data:
            with suppress(UnicodeError):
                return self._in_text(data.decode(), depth)
        lowered = data.lower()
        if any(pattern.search(lowered) for pattern in self._patterns) or self._within(_texts_within(data), depth):
            return True
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and self._within(
            data.decode("utf-16", "replace"), depth
        ):
            return True
        return depth <= _DEEPEST and any(self._within(part, depth + 1) for part in contents(data, self.unreadable.add))

    def _in_text(self, text: str, depth: int) -> bool:
        folded = _folded(text, for_ascii=self._text.isascii() and "?" not in self._text)
        if self._text in folded or (" " in self._text and self._text in folded.replace("+", " ")):
            return True
        if depth >= _DEEPEST:
            return False
        rest, runs = self._split_off_base64(text)
        readings: Iterator[str | bytes] = chain(_readings(rest), self._decoded(runs))
        return any(self._within(each, depth + 1) for each in readings)

    def _split_off_base64(self, text: str) -> tuple[str, list[bytes]]:
        """The text, and its runs of base64. It loses the middle of each long run, which would slow its readings."""
        data = text.encode(errors="surrogatepass")
        mask = data.translate(_CAPITALS)
        kept, runs, end, done = [], [], 0, 0
        while found := self._run.search(mask, end):
            start = max(mask.rfind(b"\0", end, found.start()) + 1, end)
            end = _BASE64_BYTES.match(data, start).end()  # type: ignore[union-attr]
            runs.append(data[start:end])
            if end - start > 4 * _EDGE:
                kept.append(data[done : start + _EDGE])
                done = end - _EDGE
        return (b" ".join([*kept, data[done:]]).decode(errors="surrogatepass") if kept else text), runs

    def _decoded(self, runs: list[bytes]) -> Iterator[bytes]:
        """A run may start amid other characters, as after a slash in a URL, so it is read from four places.

        A long one in the alphabet that is always padded starts where its length says, unless it was cut short.
        """
        short = []
        for run in runs:
            if not self._is_new(run, "base64"):
                continue
            plain = (_ESCAPED_BREAK.sub(b"", run) if b"\\" in run else run).translate(_FROM_URL_SAFE, b"\\\r\n")
            is_padded = len(plain) > _EDGE and (plain.endswith(b"=") or b"+" in plain)
            for skipped in {0, len(plain) % 4} if is_padded else range(4):
                digits = plain[skipped:].rstrip(b"=")
                if len(digits) > 4 * _EDGE or digits.startswith(b"e"):  # zlib is known only by how it starts
                    yield binascii.a2b_base64(digits + b"A" * (-len(digits) % 4))[: len(digits) * 3 // 4]
                else:
                    short.append(digits + b"A" * (4 + -len(digits) % 4))
        if short:
            yield binascii.a2b_base64(b"".join(short))


def _readings(text: str) -> Iterator[str]:
    if "\\" in text:
        yield _unescaped(text)
    if _PERCENT.search(text) and (plain := unquote(text)) != text:
        yield plain
    if _ENTITY.search(text) and (plain := html.unescape(text)) != text:
        yield plain
    if "</" in text:  # a word processor cuts a word wherever it was edited
        yield _TAG.sub("", text)
    if "\n" in text:
        fields = defaultdict(list)
        for found in (FIELD if "data:" in text else _JSON_FIELD).finditer(text):
            fields[found[1]].append(found[found.lastindex or 0])
        yield from ("".join(pieces) for pieces in fields.values() if len(pieces) > 1)
