"""The bytes inside frames to records: the inverse of `encoding`, for input that may be malformed."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import msgpack  # type: ignore[import-untyped]

from dejarun._redaction import http
from dejarun._tape import wire
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import Answer, Begin, Output, Record, Sent, Values
from dejarun._tape.spilling import Spill
from dejarun._tape.wire import Stream
from dejarun._values import Data

_NONE = type(None)
_INT, _STR, _BOOL, _POSITION = (int,), (str,), (bool,), (list, _NONE)
# The types of each record's fields, in the order of `wire.RECORDS`. None allows any data.
_FIELDS: tuple[tuple[tuple[type, ...] | None, ...], ...] = (
    (_INT, _INT, _STR, _INT),
    (_INT, _INT, _STR, _STR, (dict,), (str, _NONE), _INT, _BOOL, (int, _NONE)),
    (_INT, _STR, None, (dict, _NONE), _INT, _POSITION, _BOOL),
    (_INT, _STR, None, _INT),
    (_INT, _STR, None, _POSITION),
    ((int, _NONE), _STR, (list,)),
    (_STR, _STR, None),
    (None,),
    (_INT, _INT),
)
_CACHED = 16


class _Extension(NamedTuple):
    code: int
    content: Data


class Delta:
    """A request body, as the start and the end of an earlier one with new bytes between."""

    __slots__ = ("base", "middle", "prefix", "size", "suffix")

    def __init__(self, base: Delta | bytes, prefix: int, suffix: int, middle: bytes) -> None:
        if type(middle) is not bytes or type(prefix) is not int or type(suffix) is not int:
            raise ValueError("a resent body is malformed")
        self.base, self.prefix, self.suffix, self.middle = base, prefix, suffix, middle
        self.size = prefix + len(middle) + suffix
        if min(prefix, suffix) < 0 or prefix + suffix > len(base) or self.size > wire.MAX_RECORD:
            raise ValueError("a resent body does not fit the one that it repeats")

    def __len__(self) -> int:
        return self.size


class Bodies:
    """Builds resent bodies. The latest are kept, so that reading a conversation in order copies each once."""

    def __init__(self) -> None:
        self._built: dict[Delta, bytes] = {}

    def whole(self, request: dict[str, Data]) -> dict[str, Data]:
        body = request.get("body")
        if not isinstance(body, Delta):
            return request
        built = self._built  # replaced and never changed, as threads share it
        parts: list[memoryview] = []
        wanted: list[tuple[Delta | bytes, int, int]] = [(body, 0, len(body))]
        while wanted:
            source, start, end = wanted.pop()
            if start >= end:
                continue
            if isinstance(source, bytes) or source in built:
                parts.append(memoryview(source if isinstance(source, bytes) else built[source])[start:end])
                continue
            tail = source.prefix + len(source.middle)
            shift = len(source.base) - source.size
            wanted += (
                (source.base, max(start, tail) + shift, end + shift),
                (source.middle, max(start - source.prefix, 0), min(end, tail) - source.prefix),
                (source.base, start, min(end, source.prefix)),
            )
        content = b"".join(parts)
        self._remember(body, content)
        return {**request, "body": content}

    def has_body(self, begin: Begin, body: bytes) -> bool:
        stored = begin.request.get("body")
        if not isinstance(stored, Delta):
            return bool(stored == body)
        if len(body) != stored.size:
            return False
        base = stored.base if isinstance(stored.base, bytes) else self._built.get(stored.base)
        if base is None or type(body) is not bytes:
            return bool(self.whole({"body": stored})["body"] == body)
        start, end = memoryview(base)[: stored.prefix], memoryview(base)[len(base) - stored.suffix :]
        if same := body.startswith(start) and body.startswith(stored.middle, stored.prefix) and body.endswith(end):
            self._remember(stored, body)
        return same

    def _remember(self, body: Delta, content: bytes) -> None:
        others = [entry for entry in self._built.items() if entry[0] is not body.base]
        self._built = dict(others[-_CACHED:]) | {body: content}


class _Owed:
    """The pieces of one stream that were written without their bytes, and the bytes that came for them."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[int, int]] = deque()  # of those still unpaid: the place among the records, the length
        self.data = bytearray()
        self.decoded = bytearray()
        self.decoded_lengths: list[int] | None = None


def _share_headers(message: Data, known: dict[tuple[str, str], list[str]]) -> None:
    """Have equal headers be one object. Otherwise they take more memory than the bodies of a conversation do."""
    if type(message) is not dict or type(headers := message.get("headers")) is not list:
        return
    for at, pair in enumerate(headers):
        if type(pair) is list and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str:
            headers[at] = known.setdefault((pair[0], pair[1]), pair)


class Decoder:
    """Takes the content of each frame in turn."""

    def __init__(self, spill: Spill | None = None, shares_headers: bool = False) -> None:
        self._spill = spill
        self._headers: dict[tuple[str, str], list[str]] | None = {} if shares_headers else None
        self._records: list[Any] = []
        self._owed: dict[Stream, _Owed] = {}
        self._extensions = 0
        self._sound: set[tuple[object, ...]] = set()  # the codes and types of records that have been checked
        self.restart()

    def restart(self) -> None:
        """Another writer takes over. What the last one left unfinished stays so."""
        self._settle()
        self._time = 0
        self._bodies: dict[int, Delta | bytes] = {}
        self._unpacker = msgpack.Unpacker(
            ext_hook=self._extension, unicode_errors="surrogatepass", max_buffer_size=wire.MAX_RECORD,
            max_array_len=1 << 27,
        )  # fmt: skip

    def feed(self, content: bytearray) -> None:
        self._unpacker.feed(content)
        for row in self._unpacker:
            if type(row) is not list or not row or type(row[0]) is not int or row[0] < 0:
                raise ValueError("a record is malformed")
            if row[0] < len(_FIELDS):
                self._record(row)
            elif row[0] in (wire.FILL, wire.RECODE):
                self._payment(row)
            elif row[0] == wire.PIECES:
                self._pieces(*row[1:5])
            else:
                self._extensions = 0  # a record of a later format that says old readers may skip it
            if self._extensions:
                raise ValueError("an extension value is out of place")

    def finish(self) -> list[Record | Pieces]:
        self._settle()
        return [record for record in self._records if record is not None]

    def _extension(self, code: int, content: bytes) -> Data:
        if code not in (wire.OWED, wire.DELTA):
            return wire.extension(code, content)
        self._extensions += 1
        return _Extension(code, wire.unpack(content))

    def _claim(self, value: Data, code: int) -> bool:
        found = type(value) is _Extension and value.code == code
        self._extensions -= found
        return found

    def _record(self, row: list[Any]) -> None:
        code, kind, fields = row[0], wire.RECORDS[row[0]], _FIELDS[row[0]]
        if (shape := (code, *map(type, row))) not in self._sound:
            if len(row) <= len(fields) or any(t and type(v) not in t for t, v in zip(fields, row[1:], strict=False)):
                raise ValueError(f"a record of type {kind.__name__} is malformed")
            if len(row) == len(fields) + 1:  # extra fields could make any number of shapes
                self._sound.add(shape)
        if (at := wire.TIME_AT.get(code)) is not None:
            row[at] = self._time = self._time + row[at]
        record = kind._make(row[1 : len(fields) + 1])
        if self._headers is not None and kind in (Begin, Answer):
            _share_headers(record.request if kind is Begin else record.value, self._headers)
        if kind is Begin:
            body = record.request.get("body")
            if self._claim(body, wire.DELTA):
                base, prefix, suffix, middle = body.content
                body = record.request["body"] = Delta(self._bodies[base], prefix, suffix, middle)
            if isinstance(body, bytes | Delta):
                self._bodies[record.id] = body
        elif kind in (Answer, Sent, Output):
            value = record.data if kind is Output else record.value
            if self._claim(value, wire.OWED):
                if type(value.content) is not int or value.content <= 0:
                    raise ValueError("a piece's length is malformed")
                key = wire.STDOUT if kind is Output else (code, record.id, record.op)
                self._owed.setdefault(key, _Owed()).pieces.append((len(self._records), value.content))
            elif kind is Output and type(value) is not bytes:
                raise ValueError("a piece of output is malformed")
            elif self._spill and kind is Answer and type(value) is bytes:
                record = self._spill.keep(record)
            elif self._spill and kind is Answer and type(value) is dict and record.op == "rows":
                record = self._spill.keep_rows(record)
        elif kind is Values and self._spill:
            record = self._spill.keep_values(record)
        self._records.append(record)

    def _pieces(self, id: int, data: bytes, lengths: list[int], delays: list[int]) -> None:
        pieces = Pieces(id, data, lengths, delays, self._time)
        self._time += sum(delays)
        if self._spill is not None:
            self._spill.keep_pieces(pieces)
        self._records.append(pieces)

    def _payment(self, row: list[Any]) -> None:
        owed = self._owed[row[1], row[2], row[3]]
        if row[0] == wire.FILL:
            owed.data += row[4]
            while owed.pieces and len(owed.data) >= owed.pieces[0][1]:
                place, length = owed.pieces.popleft()
                self._set(place, bytes(owed.data[:length]))
                del owed.data[:length]
                if self._spill and type(self._records[place]) is Answer:
                    self._records[place] = self._spill.keep(self._records[place])
        else:
            owed.decoded += row[4]
            owed.decoded_lengths = owed.decoded_lengths or []
            owed.decoded_lengths += row[5]

    def _settle(self) -> None:
        recoded = {}
        for key, owed in self._owed.items():
            at, data = 0, memoryview(owed.data)
            for place, length in owed.pieces:
                # A piece of which nothing was written is left out: an empty one would read as the stream's end.
                self._set(place, bytes(data[at : at + length]) or None)
                at += length
            if owed.decoded_lengths is not None:
                recoded[key[1]] = key[2], owed
        if recoded:
            places: dict[int, list[int]] = {crossing: [] for crossing in recoded}
            for place, record in enumerate(self._records):
                if isinstance(record, Answer) and record.id in places:
                    places[record.id].append(place)
            for crossing, (op, owed) in recoded.items():
                self._recode(places[crossing], op, owed)
        for owed in self._owed.values():
            for place, _ in owed.pieces:
                if self._records[place][0 if type(self._records[place]) is Output else 2] is None:
                    self._records[place] = None
        self._owed = {}

    def _set(self, place: int, piece: bytes | None) -> None:
        record = self._records[place]
        self._records[place] = record._replace(**{"data" if type(record) is Output else "value": piece})

    def _recode(self, places: list[int], op: str, owed: _Owed) -> None:
        """Encode again a compressed body in which a secret was replaced, and mend its Content-Length."""
        records = self._records
        head = [p for p in places if http.is_op(records[p].op, "head") and isinstance(records[p].value, dict)][-1]
        headers = records[head].value["headers"]
        names = http.encodings(headers)
        kept = [p for p in places if records[p].op == op and type(records[p].value) is bytes and records[p].value]
        unpaid = [(place, length) for place, length in owed.pieces if records[place].value is None]
        if not names:
            raise ValueError("a redacted body needs brotli; install the package brotli to read this tape")
        sent = sum(len(records[place].value) for place in kept) + sum(length for _, length in unpaid)
        decoder = http.Decoder(names)
        pieces, total = [], 0
        for place in kept:
            parts = []
            for part in decoder.feed(records[place].value):
                parts.append(part)
                if (total := total + len(part)) > wire.MAX_RECORD:
                    raise ValueError("a redacted body decodes to more than 2 GiB")
            pieces.append(b"".join(parts))
        at = 0
        for length in owed.decoded_lengths or ():
            pieces.append(bytes(owed.decoded[at : at + length]))
            at += length
        encoded = http.encode(names, pieces)
        for place, piece in zip([*kept, *(place for place, _ in unpaid)], encoded, strict=False):
            self._set(place, piece or None)
        # A body that was cut short stays short of its Content-Length by as much as it was.
        missing = max((http.content_length(headers) or 0) - sent, 0)
        mended = http.with_length(headers, sum(map(len, encoded)) + missing)
        records[head] = records[head]._replace(value={**records[head].value, "headers": mended})
