"""Secrets in a text that is streamed as events, a few characters in each, as a model's reply is."""

from __future__ import annotations

import zlib
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any, AnyStr

from dejarun._patterns import lazy
from dejarun._redaction.scanner import KEY_BYTES, LONGEST_EVENT
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._redaction.redactor import Redactor

_STRING = rb'([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)'
# A field with a string, or the number of the choice or the tool call that the next strings belong to.
_NO_TEXT = rb"id|object|model|type|role|item_id|system_fingerprint|service_tier|obfuscation"
_FIELD = lazy(rb'"(?!(?:%b)")(\w++)": ?(?:"%b"|(?<=ndex":)(\d+)|(?<=ndex": )(\d+))' % (_NO_TEXT, _STRING))
_LINE = lazy(rb'(?m)^(?:(?:data: ?|\w:)"%b"|data: ?+(?![{\["])([^\r\n]*))' % _STRING)
# Server-sent events, or JSON that starts as a model's reply does.
_EVENTS = lazy(rb'(?s)\s*(?:data:|event:|id:|retry:|:|\w:["{]|[\[{].{0,300}?"(?:candidates|assistant|delta|done)")')
_JSON = lazy(rb"\s*(?:\{|\[\s*\{)")
_WRAPPED = lazy(rb'(?<="bytes":")[A-Za-z0-9+/]+=*|(?<="bytes": ")[A-Za-z0-9+/]+=*')  # by Bedrock's InvokeModel
_LINES = "the lines that are not JSON"
_WINDOW = 4096  # bytes: a longer text is no fragment
_TAIL = 512  # bytes of a field's text that are searched again with its next fragments
_TOKEN = 32  # bytes: a model's fragments are shorter, on average
_BATCH = 32  # items that are searched together, unless one may hold part of a secret


def _is_aws(data: bytes) -> bool:
    return len(data) >= 12 and zlib.crc32(data[:8]) == int.from_bytes(data[8:12])


def _unwrapped(text: bytes) -> bytes:
    with suppress(ValueError):
        return a2b_base64(text)
    return b""


def without_secrets(redactor: Redactor, fragments: list[bytes], are_events: bool, has_ended: bool) -> list[bytes]:
    """Redacts the fragments as one text.

    Only known secrets are looked for in the items of an ordinary list, and in a last word that may still go on.
    """
    text = b"".join(fragments)
    end = len(text if has_ended else text.rstrip(KEY_BYTES))
    is_one_text = are_events or len(text) < _TOKEN * len(fragments)
    return recut(redactor.joined(text[:end], is_one_text) + redactor.joined(text[end:], False), fragments)


class Watcher:
    """Reads one stream as it is written, and tells the redactor when the tape holds the fragments of a secret.

    Attributes:
        unfinished: The fields whose text may be in the middle of a secret. Their writer waits for the rest.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._unread = b""
        self._is_worth_reading: bool | None = None
        self._items = 0
        self.unfinished: set[object] = set()
        self._are_events = self._is_aws = False
        self._index = b"0"
        self._tails: dict[object, bytes] = {}
        self._groups: dict[object, list[bytes]] = {}
        self._excess: Counter[object] = Counter()  # by how much a field's fragments are longer than a model's tokens

    def feed(self, piece: bytes, final: bool) -> None:
        if self._is_worth_reading is False:
            return
        data = self._unread = self._unread + piece
        if self._is_worth_reading is None:
            self._is_aws = _is_aws(data)
            self._are_events = self._is_aws or _EVENTS.match(data) is not None
        if len(data) < _WINDOW and not final and not self._are_events:
            return
        self._is_worth_reading = self._is_worth_reading or self._are_events or _JSON.match(data) is not None
        end = len(data) if final else _whole_messages(data) if self._is_aws else data.rfind(b"\n") + 1
        is_one_value = data[:1] in b"[{" and not self._tails and data.find(b"\n", 0, len(data) - 1) < 0
        if not self._is_worth_reading or (is_one_value and (final or len(data) > LONGEST_EVENT)):
            self._is_worth_reading, self._unread = False, b""
            return
        end = end or (len(data) if len(data) > LONGEST_EVENT else 0)
        data, self._unread = data[:end], data[end:]
        if self._is_aws:
            data = _WRAPPED.sub(lambda found: b'"' + _unwrapped(found[0]) + b"\n", data).replace(b'"bytes":', b"")
        groups, index = self._groups, self._index
        for name, text, number, spaced in _FIELD.findall(data):
            if text:
                groups.setdefault((name, index), []).append(text)
            elif number or spaced:
                index = number or spaced
        self._index = index
        if (self._are_events and data.count(b"data:") != data.count(b"data: {")) or b':"' in data[:3]:
            groups.setdefault(_LINES, []).extend(map(b"".join, _LINE.findall(data)))
        self._look(final)
        if self._are_events:
            self.unfinished = {key for key, tail in self._tails.items() if self._redactor._secrets.is_begun(tail)}

    def feed_item(self, item: Data, final: bool) -> None:
        """Reads the next item of a generator, or the next message of a WebSocket."""
        secrets, is_due = self._redactor._secrets, final
        for path, text in texts_by_path(item):
            group = self._groups.setdefault(path, [])
            group.append(text)
            tail = b"".join([self._tails.get(path, b""), *group])[-len(text) - max(secrets.longest, _TOKEN) :]
            is_due = is_due or path in self.unfinished or secrets.any_since(0, tail)
            # An item that is redacted by itself holds a whole secret, and no rest of it will come.
            if (path in self.unfinished and not text.translate(None, KEY_BYTES)) or (
                secrets.is_begun(tail) and self._redactor.data(text) == text
            ):
                self.unfinished.add(path)
            else:
                self.unfinished.discard(path)
        self._items += 1
        if is_due or self._items % _BATCH == 0:
            self._look(final)

    def _look(self, final: bool) -> None:
        groups, self._groups = self._groups, {}
        for key in [*groups, *(self._tails.keys() - groups.keys() if final else ())]:
            new = groups.get(key, [])
            if len(new) > 4 and len(set(new)) == 1:
                continue  # the same in each event
            tail = self._tails.get(key, b"")
            text = b"".join([tail, *new])
            self._excess[key] += sum(map(len, new)) - _TOKEN * len(new)
            if len(new) > 1 or tail:
                self._redactor.traces.note_joined(text, tail)
                end = len(text if final else text.rstrip(KEY_BYTES))
                hidden = self._redactor.joined(text[:end], self._are_events or self._excess[key] < 0) + text[end:]
                if hidden != text and hidden != b"".join([tail, *map(self._redactor.data, new)]):
                    self._redactor.traces.splits += 1
                text = hidden
            self._tails[key] = text[-max(_TAIL, self._redactor._secrets.longest) :]


def _whole_messages(data: bytes) -> int:
    at = 0
    while at + 16 <= (end := at + int.from_bytes(data[at : at + 4])) <= len(data):
        at = end
    return at


def texts_by_path(item: Data, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], bytes]]:
    if isinstance(item, str):
        if 0 < len(item) < _WINDOW:
            yield path, item.encode("utf-8", "surrogatepass")
    elif isinstance(item, bytes):  # a WebSocket's text is stored with a line break
        if 1 < len(item) + bool(path) < _WINDOW:
            yield path, item if path else item.removesuffix(b"\n")
    elif isinstance(item, dict | list) and len(item) < _TOKEN:
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            yield from texts_by_path(value, (*path, key))


def recut(whole: AnyStr, pieces: Iterable[AnyStr]) -> list[AnyStr]:
    """`whole` in pieces like these. If it has another length, they grow or shrink alike."""
    ends: list[int] = list(accumulate(map(len, pieces)))
    cuts = [0, *(-(-end * len(whole) // max(ends[-1], 1)) for end in ends)]
    return [whole[cuts[n] : cuts[n + 1]] for n in range(len(ends))]


def _redact_events(redactor: Redactor, data: bytes, are_events: bool, has_ended: bool) -> bytes:
    groups: dict[object, list[tuple[int, int]]] = {}
    index = b"0"
    for field in _FIELD.finditer(data):
        if field[2]:
            groups.setdefault((field[1], index), []).append(field.span(2))
        index = field[3] or field[4] or index
    groups[_LINES] = [line.span(line.lastindex or 0) for line in _LINE.finditer(data)] if are_events else []
    result = bytearray(data)
    for spans in groups.values():
        if len(set(fragments := [data[start:end] for start, end in spans])) > 1:
            for (start, end), new in zip(
                spans, without_secrets(redactor, fragments, are_events, has_ended), strict=True
            ):
                result[start:end] = new
    return bytes(result)


def redact_body(redactor: Redactor, data: bytes, has_ended: bool) -> bytes:
    """Replaces the secrets that are spread over the events of a body."""
    if not _is_aws(data):
        are_events = _EVENTS.match(data) is not None
        is_worth_it = b"\n" in data[:-1] and (are_events or _JSON.match(data))
        return _redact_events(redactor, data, are_events, has_ended) if is_worth_it else data
    if inner := [_unwrapped(text) + b"\n" for text in _WRAPPED.findall(data)]:
        events = iter(recut(_redact_events(redactor, b"".join(inner), True, has_ended), inner))
        again = _WRAPPED.sub(lambda old: b2a_base64(next(events)[:-1], newline=False) or old[0], data)
    else:
        again = _redact_events(redactor, data, True, has_ended)
    return data if again == data else with_checksums(again)


def with_checksums(events: bytes) -> bytes:
    """Each message of an AWS event stream starts with its length, and ends with its CRC."""
    mended, at = bytearray(events), 0
    while at + 16 <= (end := at + int.from_bytes(mended[at : at + 4])) <= len(mended):
        mended[end - 4 : end] = zlib.crc32(mended[at : end - 4]).to_bytes(4)
        at = end
    return bytes(mended)


def with_leaf(data: Data, path: Sequence[Any], leaf: Data) -> Data:
    """A copy of nested data, with `leaf` at the end of `path`."""
    if not path:
        return leaf
    copy: Any = dict(data) if isinstance(data, dict) else list(data)
    copy[path[0]] = with_leaf(data[path[0]], path[1:], leaf)
    return copy
