"""Secrets in a text that is streamed as events, a few characters in each, as a model's reply is."""

from __future__ import annotations

import zlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from operator import getitem
from typing import TYPE_CHECKING, Any, AnyStr

from dejarun._patterns import lazy
from dejarun._redaction import http
from dejarun._redaction.scanner import KEY_BYTES
from dejarun._tape.records import Answer, Begin, Output, Sent
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._redaction.redactor import Redactor

YIELDING = ("call", "tool")  # the kinds of crossing whose answers may be the items of a generator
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
_WINDOW, _TAIL, _TOKEN = 4096, 512, 32
_LONGEST_EVENT = 64 << 10


def has_items(begin: Begin) -> bool:
    """Whether a crossing's answers may be a text in fragments."""
    return begin.kind in YIELDING or (begin.kind == "socket" and begin.request.get("protocol") == "websocket")


def _is_aws(data: bytes) -> bool:
    return len(data) >= 12 and zlib.crc32(data[:8]) == int.from_bytes(data[8:12])


def _unwrapped(text: bytes) -> bytes:
    with suppress(ValueError):
        return a2b_base64(text)
    return b""


def _hidden(redactor: Redactor, fragments: list[bytes], are_events: bool, final: bool = True) -> bytes:
    """The fragments joined, without secrets. The items of an ordinary list are searched only for known ones."""
    text = b"".join(fragments)
    end = len(text if final else text.rstrip(KEY_BYTES))
    return redactor.joined(text[:end], are_events or len(text) < _TOKEN * len(fragments)) + text[end:]


class Watcher:
    """Reads one stream as it is written, and tells the redactor when the tape holds the fragments of a secret."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._unread = b""
        self._is_worth_reading: bool | None = None
        self._items = 0
        self.is_amid_a_secret = False
        self._are_events = self._is_aws = False
        self._index = b"0"
        self._tails: dict[object, bytes] = {}
        self._groups: dict[object, list[bytes]] = {}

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
        if not self._is_worth_reading or (is_one_value and (final or len(data) > _LONGEST_EVENT)):
            self._is_worth_reading, self._unread = False, b""
            return
        end = end or (len(data) if len(data) > _LONGEST_EVENT else 0)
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

    def feed_item(self, item: Data, final: bool) -> None:
        for path, text in _strings(item):
            self._groups.setdefault(path, []).append(text)
        self._items += 1
        if final or self._items % _TOKEN == 0:
            self._look(final)

    def _look(self, final: bool) -> None:
        groups, self._groups = self._groups, {}
        is_begun = self._redactor._secrets.is_begun
        for key in [*groups, *(self._tails.keys() - groups.keys() if final else ())]:
            new = groups.get(key, [])
            if len(new) > 4 and len(set(new)) == 1:
                continue  # the same in each event
            fragments = [self._tails[key], *new] if key in self._tails else new
            text = b"".join(fragments)
            if len(fragments) > 1 or key in self._tails:
                self._redactor.traces.note_joined(text, self._tails.get(key, b""))
                hidden = _hidden(self._redactor, fragments, self._are_events, final)
                if hidden != text and hidden != b"".join(map(self._redactor.data, fragments)):
                    self._redactor.traces.splits += 1
                text = hidden
            self._tails[key] = text[-max(_TAIL, self._redactor.longest) :]
        self.is_amid_a_secret = self._are_events and not final and any(map(is_begun, self._tails.values()))


def _whole_messages(data: bytes) -> int:
    at = 0
    while at + 16 <= (end := at + int.from_bytes(data[at : at + 4])) <= len(data):
        at = end
    return at


def _strings(item: Data, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], bytes]]:
    if isinstance(item, str):
        if 0 < len(item) < _WINDOW:
            yield path, item.encode("utf-8", "surrogatepass")
    elif isinstance(item, bytes):  # a WebSocket's text is stored with a line break
        if 1 < len(item) + bool(path) < _WINDOW:
            yield path, item if path else item.removesuffix(b"\n")
    elif isinstance(item, dict | list) and len(item) < _TOKEN:
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _strings(value, (*path, key))


def recut(whole: AnyStr, pieces: Iterable[AnyStr]) -> list[AnyStr]:
    """`whole` in pieces like these. If it has another length, they grow or shrink alike."""
    ends: list[int] = list(accumulate(map(len, pieces)))
    cuts = [0, *(-(-end * len(whole) // max(ends[-1], 1)) for end in ends)]
    return [whole[cuts[n] : cuts[n + 1]] for n in range(len(ends))]


def _redact_events(redactor: Redactor, data: bytes, are_events: bool) -> bytes:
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
                spans, recut(_hidden(redactor, fragments, are_events), fragments), strict=True
            ):
                result[start:end] = new
    return bytes(result)


def _redact_body(redactor: Redactor, data: bytes) -> bytes:
    if not _is_aws(data):
        are_events = _EVENTS.match(data) is not None
        is_worth_it = b"\n" in data[:-1] and (are_events or _JSON.match(data))
        return _redact_events(redactor, data, are_events) if is_worth_it else data
    if inner := [_unwrapped(text) + b"\n" for text in _WRAPPED.findall(data)]:
        events = iter(recut(_redact_events(redactor, b"".join(inner), True), inner))
        again = _WRAPPED.sub(lambda old: b2a_base64(next(events)[:-1], newline=False) or old[0], data)
    else:
        again = _redact_events(redactor, data, True)
    return data if again == data else with_checksums(again)


def with_checksums(events: bytes) -> bytes:
    """Each message of an AWS event stream starts with its length, and ends with its CRC."""
    mended, at = bytearray(events), 0
    while at + 16 <= (end := at + int.from_bytes(mended[at : at + 4])) <= len(mended):
        mended[end - 4 : end] = zlib.crc32(mended[at : end - 4]).to_bytes(4)
        at = end
    return bytes(mended)


def redact(records: list[Any], redactor: Redactor, unfinished: set[int]) -> None:
    """Replace such secrets in these records. The compressed bodies of the `unfinished` crossings are left alone."""
    streams: dict[tuple[Any, ...], list[int]] = {}
    items: dict[tuple[Any, ...], list[tuple[int, bytes]]] = {}
    heads, yielding = {}, set()
    for n, record in enumerate(records):
        if type(record) is Answer and record.id in yielding:
            for path, text in _strings(record.value):
                items.setdefault((record.id, record.op, *path), []).append((n, text))
        if type(record) is Begin and has_items(record):
            yielding.add(record.id)
        elif type(record) is Output:
            streams.setdefault((Output, None, ""), []).append(n)
        elif type(record) in (Answer, Sent) and type(record.value) is bytes:
            if record.value:
                streams.setdefault((type(record), record.id, record.op), []).append(n)
        elif type(record) is Answer and http.is_op(record.op, "head") and isinstance(record.value, dict):
            heads[record.id] = n
    for (_, _, *way), found in items.items():
        fragments = [text for _, text in found]
        if len(set(fragments)) > 1:
            for (n, old), new in zip(found, recut(_hidden(redactor, fragments, False), fragments), strict=True):
                if new != old:
                    leaf = reduce(getitem, way, records[n].value)
                    leaf = new + leaf[len(new) :] if isinstance(leaf, bytes) else new.decode(errors="replace")
                    records[n] = records[n]._replace(value=with_leaf(records[n].value, way, leaf))
    for (kind, id, _), places in streams.items():
        field = "data" if kind is Output else "value"
        pieces = [getattr(records[n], field) for n in places]
        head = records[heads[id]] if kind is Answer and id in heads else None
        headers = head and head.value.get("headers")
        plain = http.decode_body(headers, raw := b"".join(pieces))
        if (plain is not raw and id in unfinished) or (hidden := _redact_body(redactor, plain)) == plain:
            continue
        if plain is raw or head is None:
            pieces = recut(hidden, pieces)
        else:
            size = -(-len(hidden) // len(pieces))
            pieces = http.encode(http.encodings(headers), [hidden[n * size :][:size] for n in range(len(pieces))])
            mended = head.value | {"headers": http.with_length(headers, sum(map(len, pieces)))}
            records[heads[id]] = head._replace(value=mended)
        for n, piece in zip(places, pieces, strict=True):
            records[n] = records[n]._replace(**{field: piece})


def with_leaf(data: Data, path: Sequence[Any], leaf: Data) -> Data:
    """A copy of nested data, with `leaf` at the end of `path`."""
    if not path:
        return leaf
    copy: Any = dict(data) if isinstance(data, dict) else list(data)
    copy[path[0]] = with_leaf(data[path[0]], path[1:], leaf)
    return copy
