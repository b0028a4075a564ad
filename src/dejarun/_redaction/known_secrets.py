"""The secrets of one run: a placeholder for each, and the encoded forms in which each may turn up again."""

from __future__ import annotations

import re
import sys
from _json import encode_basestring, encode_basestring_ascii
from _thread import RLock
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from dejarun._patterns import lazy
from dejarun._redaction import tokens
from dejarun._redaction.scanner import KEY_BYTES, LONG, _long_runs, is_long

WORD = b"REDACTED"
MOST_PACKED = 256 << 20  # bytes of an archive, or of the content of one part, that are held in memory to be searched
ARCHIVE_CURE = "Keep secrets out of it, or make a boundary of the function that uses it."
_MOST_NEEDLES = 1024  # that are sought one by one. Earlier ones are found through an index.
_MOST_JOINED, _MOST_OLDER = 4 << 20, 16 << 20
_OWN_DRAW = lazy(r"(?:random|bits\d+|bytes\d+) (?:(?!tempfile|email)\S+ \S+ \S+ [^-]\S*|\S+ numpy\.random\S* .*)")

_PREFIX = (
    rb"sk-(?:ant-(?:(?:api|admin|oat)[0-9]{2}-)?|proj-|svcacct-|or-v1-|lf-)?|[sr]k_(?:live|test)_|whsec_|gh[pousr]_"
    rb"|github_pat_|glpat-|xox[abeprs]-|xapp-|AKIA|ASIA|AIza|ya29\.|hf_|gsk_|xai-|pplx-|r8_|tvly-|lsv2_|pcsk_|nvapi-|npm_"
)
_PUBLIC = lazy(_PREFIX)
_PUBLIC_START = lazy(rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%%[0-9A-F]{2}))(?:%b)" % _PREFIX)  # not the end of "task-"
_PLACEHOLDER = lazy(rb"(?:%b)?REDACTED[0-9]*x*|%b" % (_PREFIX, tokens.PLACEHOLDER.encode()))
# Within a text. A secret of fewer than 8 bytes has only the start of the word.
PLACEHOLDERS = lazy(rf"{tokens.PLACEHOLDER}|REDACTED[0-9]*x*|\bREDA(?:C(?:TE?)?)?\b")
_UNRESERVED = KEY_BYTES.translate(None, b"+/=%") + b"~"

Edit = tuple[int, bytes]  # where, and what is written over the bytes there


class Needle(NamedTuple):
    """One form of a secret. `shift` is its offset in a group of three bytes, if the form is base64."""

    text: bytes
    secret: bytes
    shift: int | None
    serial: int


def is_placeholder(value: bytes) -> bool:
    return WORD.startswith(value) or _PLACEHOLDER.fullmatch(value) is not None


def has_placeholder(text: str | bytes | bytearray) -> bool:
    """Whether a placeholder stands for a secret anywhere in `text`."""
    if isinstance(text, str):
        return "REDA" in text and PLACEHOLDERS.search(text) is not None
    return b"REDA" in text and has_placeholder(text.decode("latin-1"))


def is_projects_draw(key: str) -> bool:
    """Whether the values under this key are random draws that the project's code asked for."""
    return _OWN_DRAW.fullmatch(key) is not None


class Traces:
    """What a tape holds that may spell a secret in another form. It spares reading the tape to find out.

    Attributes:
        drawn: The random bytes.
        chosen: By alphabet, the bytes that `secrets.choice` drew.
        has_own_draws: The project's code has drawn something.
        sent: The secrets that the program has just sent, and that nothing had shown before.
        joined: The latest texts that were streamed in fragments, or unpacked.
        older: The long runs of the earlier ones. None if those are too many to keep.
        tell: Hands secrets to a launcher, which finishes the tape after a kill. Only with one may a search wait.
        notes: What to tell of the changes that a replay may not survive.
        splits: How often a secret was seen in such a text.
    """

    def __init__(self, earlier: Traces | None = None) -> None:
        self.drawn: bytearray = bytearray(earlier.drawn if earlier else b"")
        self.chosen: dict[bytes, bytearray] = {k: v[:] for k, v in list(earlier.chosen.items())} if earlier else {}
        self.joined = bytearray()
        self.has_own_draws: bool = earlier is not None and earlier.has_own_draws
        self.sent: set[bytes] = set()
        self.tell: Callable[[dict[str, list[str]]], object] | None = None
        self.older: bytes | None = b""
        self.notes: dict[str, None] = dict(earlier.notes) if earlier else {}
        self.splits = 0

    def note_joined(self, text: bytes, repeated: bytes = b"") -> None:
        """`text` starts with `repeated`, which was noted before."""
        self.joined += text[len(repeated) :] if self.joined.endswith(repeated) else text
        if len(self.joined) > _MOST_JOINED:
            if self.older is not None:
                older = self.older + b" " + _long_runs(bytes(self.joined))
                self.older = older if len(older) < _MOST_OLDER else None
            del self.joined[: -_MOST_JOINED // 4]

    def note_blanked(self, what: str) -> None:
        self.notes[f"{what} cannot be searched for secrets, so it is left off the tape. {ARCHIVE_CURE}"] = None

    def may_hold(self, secret: bytes) -> bool:
        if self.older is None or secret in self.joined:
            return True
        return bool(self.older) and max(_long_runs(secret).split(), key=len, default=b"") in self.older


class Secrets:
    """Safe to use from any thread: the lists of needles are replaced, never changed.

    Attributes:
        serial: How many secrets have been learned.
        known: Stands for this set of secrets. A copy has the same, until either learns another.
        longest: The length of the longest needle.
        multiline: Some secret has a line break in it.
    """

    def __init__(self) -> None:
        self.serial = 0
        self.known = object()
        self.longest = 0
        self.multiline = False
        self._lock = RLock()
        self._placeholders: dict[bytes, bytes] = {}
        self._counts: dict[int, int] = {}
        self._needles: dict[bytes, list[Needle]] = {}  # by secret, in the order in which they were learned
        self._lasting: dict[bytes, list[Needle]] = {}
        self._index: dict[int, tuple[Needle, ...]] = {}  # by eight bytes of each, at eight offsets in a row
        self._indexed = 0  # the serial at which that last grew
        self._long: list[Needle] = []  # those that can only be inside a long run of key characters
        self._other: list[Needle] = []

    def copy(self) -> Secrets:
        twin = Secrets()
        with self._lock:
            vars(twin).update({name: dict(it) if type(it) is dict else it for name, it in vars(self).items()})
        twin._lock = RLock()
        return twin

    def placeholder(self, secret: bytes) -> bytes:
        """As long as the secret. Its number counts the secrets of that length, and so tells nothing of them."""
        with self._lock:
            if secret not in self._placeholders:
                public = _PUBLIC.match(secret)
                prefix = public[0] if public and len(secret) - public.end() > len(WORD) else b""
                number = self._counts[len(secret)] = self._counts.get(len(secret), 0) + 1
                text = prefix + WORD + b"%d" % number
                if len(text) > len(secret):
                    text = prefix + WORD
                self._placeholders[secret] = text.ljust(len(secret), b"x")[: len(secret)]
            return self._placeholders[secret]

    def assign(self, secret: bytes, placeholder: bytes) -> None:
        """Give a secret the placeholder that it has on a tape. No other secret will get that one."""
        if len(placeholder) == len(secret) and is_placeholder(placeholder):
            number = int(placeholder.partition(WORD)[2].rstrip(b"x") or b"0")
            with self._lock:
                self._placeholders[secret] = placeholder
                self._counts[len(secret)] = max(self._counts.get(len(secret), 0), number)

    def learn(self, secret: bytes, lasting: bool) -> None:
        with self._lock:
            if (needles := self._needles.get(secret)) is None:
                self.placeholder(secret)
                needles = [Needle(text, secret, shift, self.serial + 1) for text, shift in _forms(secret).items()]
                self._long = self._long + [needle for needle in needles if is_long(needle.text)]
                self._other = self._other + [needle for needle in needles if not is_long(needle.text)]
                self.longest = max(self.longest, *(len(needle.text) for needle in needles))
                self.multiline = self.multiline or b"\n" in secret
                self.serial += 1
                self.known = object()
                self._needles[secret] = needles
                if len(self._long) + len(self._other) > _MOST_NEEDLES:
                    self._move_to_index()
            if lasting:
                self._lasting[secret] = needles

    def _move_to_index(self) -> None:
        for needle in self._long + self._other:
            for at in range(len(needle.text) - 15, len(needle.text) - 7) if len(needle.text) >= LONG else ():
                word = int.from_bytes(needle.text[at : at + 8], sys.byteorder)
                self._index[word] = (*self._index.get(word, ()), needle)
        self._long, self._other = [], [needle for needle in self._other if len(needle.text) < LONG]
        self._indexed = self.serial

    def learned_since(self, serial: int) -> list[bytes]:
        """In the order in which they were learned."""
        with self._lock:
            return list(islice(reversed(self._needles), max(self.serial - serial, 0)))[::-1]

    def forms(self, secret: bytes) -> list[bytes]:
        return [needle.text for needle in self._needles[secret]]

    def is_begun(self, text: bytes) -> bool:
        """Whether `text` may end amid a secret, or with one."""
        run = text[len(text.rstrip(KEY_BYTES)) :]
        if len(run) >= 4 and any(needle.text[:4] in run for needle in self._long + self._other):
            return True
        return _PUBLIC_START.search(text, len(text) - len(run)) is not None or self.unfinished(text) <= len(text) - 4

    def lasting_forms(self) -> set[bytes]:
        """Every spelling of the secrets that the run was given, as opposed to those met in traffic."""
        return {needle.text for needles in list(self._lasting.values()) for needle in needles}

    def any_since(self, serial: int, data: bytes) -> bool:
        """Whether `data` holds a secret that was learned after `serial`."""
        recent = (n.serial > serial and n.text in data for n in self._long + self._other)
        return serial != self.serial and (serial < self._indexed or any(recent))

    def edits(self, data: bytes, low: int, high: int, runs: bytes, hide: Callable[[bytes], bytes]) -> Iterator[Edit]:
        """What replaces the known secrets between `low` and `high`. `runs` are the long runs there.

        `hide` gives the placeholder of a secret.
        """
        needles = [needle for needle in self._other if data.find(needle.text, low, high) >= 0]
        if runs:
            needles += [needle for needle in self._long if runs.find(needle.text) >= 0]
        if self._index and high - low >= LONG:
            words = memoryview(data)[low : high - (high - low) % 8].cast("Q")
            needles += {needle for word in self._index.keys() & words for needle in self._index[word]}
        for needle in needles:
            size = len(needle.text)
            at = data.find(needle.text, low, high)
            while at >= 0:
                if needle.shift is not None:
                    yield self._in_base64(data, at, needle, needle.shift, hide(needle.secret))
                elif size >= 12 or _stands_alone(data, at, at + size):
                    yield at, hide(needle.secret).ljust(size, b"x")[:size]
                at = data.find(needle.text, at + size, high)

    def unfinished(self, data: bytes) -> int:
        """Where the end of `data` starts to spell a known secret that has other than key characters."""
        earliest = len(data)
        if self._index:  # any of those may have begun. A word is not cut, since a later search must meet it whole.
            earliest = max(data.rfind(b"\n") + 1, len(data[: -self.longest].rstrip(KEY_BYTES)))
        for needle in self._other:
            text = needle.text
            if data[-1:] in text:
                at = data.find(text[:1], max(len(data) - len(text), 0))
                while 0 <= at < earliest and not text.startswith(memoryview(data)[at:]):
                    at = data.find(text[:1], at + 1)
                earliest = at if 0 <= at < earliest else earliest
        return earliest

    def _in_base64(self, data: bytes, at: int, needle: Needle, shift: int, placeholder: bytes) -> Edit:
        """The base64 of the placeholder, which is what the program will make of it on replay."""
        start = at - (0, 2, 3)[shift]
        encoded = data[max(start, 0) : start + -(-(shift + len(placeholder)) * 4 // 3)]
        # The characters at each end also hold bits of the bytes beside the secret.
        if start >= 0 and not encoded.translate(None, KEY_BYTES[:66]) and len(encoded) % 4 != 1:
            decoded = a2b_base64(encoded.translate(tokens.STANDARD) + b"A" * (-len(encoded) % 4))
            if decoded.startswith(needle.secret, shift):
                text = _base64(decoded[:shift] + placeholder + decoded[shift + len(placeholder) :])[: len(encoded)]
                return start, text.translate(tokens.URL_SAFE) if encoded.translate(tokens.STANDARD) != encoded else text
        return at, _core(placeholder, shift)


def apply(data: bytes, edits: list[Edit]) -> bytes:
    """Returns `data` with the edits written over it. It is the same object if there are none."""
    if not edits:
        return data
    result = bytearray(data)
    # Where edits overlap, the longest is written last, and so stays a whole placeholder.
    for at, text in sorted(edits, key=lambda edit: len(edit[1])):
        result[at : at + len(text)] = text
    return bytes(result)


def outside(position: int, spans: Iterable[tuple[int, int]]) -> int:
    """The nearest place at or before `position` that is inside none of the spans."""
    for start, end in sorted(spans, reverse=True):
        if start < position < end:
            position = start
    return position


def decodings(value: bytes, before: bytes) -> Iterator[bytes]:
    """What a secret stands for, if it was found in an encoded form."""
    if b"%" in value:
        yield re.sub(rb"%([0-9A-Fa-f]{2})", lambda match: bytes([int(match[1], 16)]), value)
    try:
        if b"\\" in value:
            import json

            yield json.loads(b'"%b"' % value).encode("utf-8", "surrogatepass")
        if before.lower() == b"basic ":
            user, colon, password = a2b_base64(value, strict_mode=True).partition(b":")
            if colon:
                yield password or user
    except ValueError:
        return


def _stands_alone(data: bytes, start: int, end: int) -> bool:
    """A short secret inside a longer word or number is a coincidence."""
    escaped = data[max(start - 2, 0) : start][:1] == b"\\" or data[max(start - 3, 0) : start][:1] == b"%"
    return not data[end : end + 1].isalnum() and (escaped or not data[max(start - 1, 0) : start].isalnum())


def _base64(data: bytes) -> bytes:
    return b2a_base64(data, newline=False)


def _core(secret: bytes, shift: int) -> bytes:
    """The base64 characters that depend on the secret alone."""
    return _base64(bytes(shift) + secret)[(0, 2, 3)[shift] : (shift + len(secret)) * 4 // 3]


def _forms(secret: bytes) -> dict[bytes, int | None]:
    forms: dict[bytes, int | None] = {}
    if len(secret) >= 8:
        for shift in range(3):
            forms[_core(secret, shift)] = forms[_core(secret, shift).translate(tokens.URL_SAFE)] = shift
    texts = [secret]
    if secret.translate(None, _UNRESERVED):
        for layout in (b"%%%02X", b"%%%02x"):
            quoted = b"".join(bytes([byte]) if byte in _UNRESERVED else layout % byte for byte in secret)
            texts += (quoted, quoted.replace(b"%20", b"+"), quoted.replace(layout % ord("/"), b"/"))
        for quote in (encode_basestring_ascii, encode_basestring):  # as `json` does, which is slow to import
            once = quote(secret.decode("utf-8", "surrogateescape"))[1:-1]
            twice = encode_basestring_ascii(once)[1:-1], encode_basestring(once)[1:-1]
            for text in (once, once.replace("/", "\\/"), *twice):
                texts.append(text.encode("utf-8", "surrogateescape"))
    return forms | dict.fromkeys(texts)
