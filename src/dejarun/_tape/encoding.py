"""Turns records into frames: redacted, with times and resent bodies as differences."""

import re
from binascii import crc_hqx
from collections import deque
from collections.abc import Iterator
from hashlib import sha256
from itertools import groupby
from operator import itemgetter, sub
from typing import Any

from msgpack import ExtType, packb  # type: ignore[import-untyped]

from dejarun._redaction import http, resent
from dejarun._redaction.columns import Replies
from dejarun._redaction.fragments import Watcher
from dejarun._redaction.known_secrets import decodings, is_projects_draw
from dejarun._redaction.redactor import Redactor
from dejarun._redaction.streams import EncodedStream, PlainStream, Release
from dejarun._tape import framing, wire
from dejarun._tape.pieces import Gathered
from dejarun._tape.records import WITHHELD, Answer, Begin, End, Fact, Output, Record, Sent, Values
from dejarun._tape.wire import CODES, Stream

_BINARY = (bytes, bytearray, memoryview)
_NUMBERS = frozenset({int, float, bool, type(None)})
_MOST_QUERIES = 4096
_VALUE_AT = {CODES[Answer]: 3, CODES[Sent]: 3, CODES[Output]: 1}


def build_frame(link: bytes, flags: int, payload: bytes) -> tuple[bytes, bytes]:
    """Returns a frame's bytes, and the chain's next link."""
    word = (flags | len(payload)).to_bytes(3)
    head = word + crc_hqx(word, 0xFFFF).to_bytes(2)
    chained = sha256(link + head)
    chained.update(payload)
    link = chained.digest()
    return b"".join((head, payload, link[: framing.DIGEST])), link


def beginning(header: bytes, payloads: list[bytes]) -> tuple[bytes, bytes]:
    """The bytes of a tape that starts with this header and these payloads, and the link for its next frame."""
    frame, link = build_frame(framing.FIRST_LINK, 0, header)
    frames = [framing.MAGIC, frame]
    for n, payload in enumerate(payloads):
        frame, link = build_frame(link, 0 if n else framing.NEW_STREAM | framing.NEW_WRITER, payload)
        frames.append(frame)
    return b"".join(frames), link


def has_items(begin: Begin) -> bool:
    """Whether a crossing's answers may be a text in fragments."""
    return begin.kind in ("call", "tool") or (begin.kind == "socket" and begin.request.get("protocol") == "websocket")


class Encoder:
    """Adds whole records to `pending`. One that fails, or is interrupted, adds nothing."""

    def __init__(self, redactor: Redactor) -> None:
        self.pending = bytearray()
        self.numbers = 0  # how many bytes of `pending` are clock and random reads
        self._redactor = redactor
        self._packer = wire.packer()
        self._time = 0
        self._noted: set[str] = set()
        self._serial = redactor.mark[0]
        self._bodies: resent.Recent[int] = resent.Recent()
        self._streams: dict[int | None, dict[Stream, PlainStream | EncodedStream]] = {}
        self._encodings: dict[int, list[str]] = {}  # of the HTTP calls in progress
        self._batch: list[Answer] = []  # pieces in a row of one plain body, to be searched together
        self._batched = 0
        self._yielding: dict[int, Watcher | None] = {}  # the calls in progress that may be generators
        self._queries: dict[int, Replies] = {}  # a cursor's rows may follow its last answer

    def unwritten(self) -> bytes | None:
        """The records that would pay for all the bytes that are held back, unredacted. None if there are none such."""
        held = {key: stream.held for streams in self._streams.values() for key, stream in streams.items()}
        if None in held.values():
            return None
        return b"".join(self._payment(key, Release(data)) for key, data in held.items() if data)

    def compressed(self) -> set[int]:
        """The crossings that are amid a compressed body."""
        return {id for id, names in self._encodings.items() if names and self._streams.get(id)}

    @property
    def size(self) -> int:
        """Of what has not been written."""
        return len(self.pending) + self._batched

    @property
    def is_amid_a_secret(self) -> bool:
        """Whether the latest items of a generator or a WebSocket may be the start of a secret."""
        return any(watcher and watcher.unfinished for watcher in self._yielding.values())

    def add_all(self, queue: deque[Any]) -> None:
        """Empty the queue."""
        while queue:
            record = queue.popleft()
            if type(record) is Gathered:
                queue.extendleft(reversed(list(record.take())))
                continue
            if type(record) is Answer:
                id, op, value, error, _, _, last = record
                is_piece = op == "body" and type(value) is bytes and value and not last and error is None
                if is_piece and self._encodings.get(id) == []:
                    if self._batch and self._batch[0][0] != id:
                        self.settle()
                    self._batch.append(record)
                    self._batched += len(value)
                    continue
            self._add(record)
            traces = self._redactor.traces
            if type(record) is Values:
                traces.has_own_draws = traces.has_own_draws or is_projects_draw(record.key)
            elif self._serial != self._redactor._secrets.serial:
                self._note_new_secrets(record)

    def _note_new_secrets(self, record: Record) -> None:
        """One that first shows in what the program sends may be of its own making. A signature is no key."""
        new, self._serial = self._redactor._secrets.learned_since(self._serial), self._redactor.mark[0]
        if isinstance(record, Sent | Output) or (type(record) is Begin and record.kind not in ("file", "input")):
            signatures = re.findall(r"(?i:sig(?:nature)?=|basic )([\w%+/=.-]+)", repr(record))
            computed = {form for each in map(str.encode, signatures) for form in (each, *decodings(each, b""))}
            keys = (each for each in new if b" " not in each and not each.startswith(b"eyJ"))
            self._redactor.traces.sent.update(each for each in keys if each not in computed)

    def _add(self, record: Record) -> None:
        if self._batch:
            self.settle()
        redact = self._redactor.data
        code = CODES[type(record)]
        if self._queries and isinstance(record, Answer | Sent) and (replies := self._queries.get(record.id)):
            record = record._replace(value=replies.hidden(record.value))
            if type(record) is Answer and not replies.are_needed(record.value) and record.last:
                del self._queries[record.id]
        if isinstance(record, Begin):
            self._begin(record)
        elif isinstance(record, Answer):
            self._answer(record)
        elif isinstance(record, Sent) and isinstance(record.value, _BINARY):
            self._piece(record.id, (code, record.id, record.op), [code, *record], final=False)
        elif isinstance(record, Output):
            self._piece(None, wire.STDOUT, [code, *record], final=False)
        elif isinstance(record, Values) and _NUMBERS.issuperset(map(type, record.values)):
            before = len(self.pending)
            self._put([code, record.lane, redact(record.key), record.values])
            self.numbers += len(self.pending) - before
        elif isinstance(record, Fact) and record.table in ("env", "label"):
            self._put([code, record.table, redact(record.key), self._redactor.named(record.key, record.value)])
        else:
            if isinstance(record, End):
                self.end_streams()
            self._put([code, *redact(record)])

    def settle(self) -> None:
        """Bring `pending` up to date."""
        if not (batch := self._batch):
            return
        key = (CODES[Answer], batch[0].id, "body")
        streams = self._streams.setdefault(key[1], {})
        stream = streams.get(key) or streams.setdefault(key, PlainStream(self._redactor))
        joined = b"".join(map(itemgetter(2), batch))
        release = stream.feed(joined, False)
        is_paid = not stream.owed and len(release.data) == len(joined)
        if is_paid and any(map(itemgetter(5), batch)):  # these are not joined, and a later search must meet words whole
            is_paid = not any(piece[2][-1:].isalnum() for piece in batch[:-1])
        rows = _rows(batch, self._time, release.data if is_paid else None)
        self.pending += b"".join(map(self._packer.pack, rows)) + (b"" if is_paid else self._payment(key, release))
        self._time, self._batch, self._batched = batch[-1].time, [], 0
        stream.commit()

    def end_streams(self) -> None:
        self.settle()
        for crossing in list(self._streams):
            self._end(crossing)
        for watcher in filter(None, self._yielding.values()):
            watcher.feed_item(None, final=True)
        for note in sorted(self._redactor.traces.notes.keys() - self._noted):
            self._put([CODES[Fact], WITHHELD, note, True])
            self._noted.add(note)

    def _put(self, row: list[Any], after: bytes = b"") -> None:
        time = self._time
        if (at := wire.TIME_AT.get(row[0])) is not None:
            time, row[at] = row[at], row[at] - time
        packed = self._packer.pack(row)
        if len(packed) > wire.MAX_RECORD:
            raise ValueError("a record is larger than 2 GiB, the most that a tape can hold")
        if len(packed) > 1 << 20:
            self._packer = wire.packer()  # it keeps a buffer as large as its largest record
        self.pending += packed
        self.pending += after
        self._time = time

    def _begin(self, begin: Begin) -> None:
        # The request goes first: it may teach a secret that the name repeats.
        request = self._redactor.data(begin.request)
        name, site = self._redactor.data((begin.name, begin.site))
        if begin.kind == "db":
            self._queries[begin.id] = Replies(self._redactor, begin.request)
            if len(self._queries) > _MOST_QUERIES:
                del self._queries[next(iter(self._queries))]
            if request.get("sql") != begin.request.get("sql"):  # the name is its start, and may end amid a secret
                old, new = (" ".join(each["sql"].split())[:80] for each in (begin.request, request))
                name = begin.name.replace(old, new) if old in begin.name else name
        body = request.get("body")
        overlap = None
        if isinstance(body, bytes) and len(body) >= resent.MIN_SIZE and (overlap := self._bodies.closest(body)):
            middle = body[overlap.prefix : len(body) - overlap.suffix]
            delta = [overlap.note, overlap.prefix, overlap.suffix, middle]
            request["body"] = ExtType(wire.DELTA, self._packer.pack(delta))
        self._put([CODES[Begin], *begin[:3], name, request, site, *begin[6:]])
        if isinstance(body, bytes) and len(body) >= resent.MIN_SIZE:
            self._bodies.add(body, begin.id, overlap)
        if begin.kind == "http":
            self._encodings[begin.id] = []
        elif has_items(begin):
            self._yielding[begin.id] = None

    def _answer(self, answer: Answer) -> None:
        stream = (CODES[Answer], answer.id, answer.op)
        if answer.id in self._yielding and (not answer.last or self._yielding[answer.id]):
            watcher = self._yielding[answer.id] = self._yielding[answer.id] or Watcher(self._redactor)
            watcher.feed_item(answer.value, answer.last)
        if isinstance(answer.value, _BINARY) and answer.error is None:
            if answer.last:
                self._end(answer.id, but=stream)
            self._piece(answer.id, stream, [CODES[Answer], *answer], final=answer.last)
        else:
            value, error = answer.value, answer.error
            if value is not None or error is not None:
                value, error = self._redactor.data((value, error))
            if answer.last:
                self._end(answer.id)
            elif value is None and error is None:
                self._end_stream(answer.id, stream)
            self._put([CODES[Answer], answer.id, answer.op, value, error, *answer[4:]])
            if answer.id in self._encodings and http.is_op(answer.op, "head") and isinstance(value, dict):
                self._encodings[answer.id] = http.encodings(value.get("headers"))
        if answer.last:
            self._encodings.pop(answer.id, None)
            self._streams.pop(answer.id, None)
            self._yielding.pop(answer.id, None)

    def _piece(self, crossing: int | None, key: Stream, row: list[Any], final: bool) -> None:
        at = _VALUE_AT[key[0]]
        piece = row[at] = bytes(row[at])
        streams = self._streams.setdefault(crossing, {})
        is_body = key[0] == CODES[Answer] and http.is_op(key[2], "body") and key[1] in self._encodings
        if (stream := streams.get(key)) is None:
            names = self._encodings[key[1]] if is_body else None
            stream = streams[key] = EncodedStream(self._redactor, names) if names else PlainStream(self._redactor)
        # An empty read is how a pipe or a file says that it has ended.
        release = stream.feed(piece, final or (not piece and not is_body and key[0] == CODES[Answer]))
        if release.lengths is None and not stream.owed and len(release.data) == len(piece):
            row[at] = release.data
            self._put(row)
        else:
            if piece:
                row[at] = ExtType(wire.OWED, self._packer.pack(len(piece)))
            self._put(row, self._payment(key, release))
        stream.commit()

    def _payment(self, key: Stream, release: Release) -> bytes:
        row = [wire.FILL, *key, release.data] if release.lengths is None else [wire.RECODE, *key, *release]
        return bytes(self._packer.pack(row)) if release.data or release.lengths else b""

    def _end(self, crossing: int | None, but: Stream | None = None) -> None:
        for key in list(self._streams.get(crossing, ())):
            if key != but:
                self._end_stream(crossing, key)

    def _end_stream(self, crossing: int | None, key: Stream) -> None:
        if (stream := self._streams.get(crossing, {}).get(key)) is not None:
            self.pending += self._payment(key, stream.feed(b"", final=True))
            del self._streams[crossing][key]


def _rows(batch: list[Answer], time: int, data: bytes | None) -> Iterator[list[Any]]:
    """The records for pieces of one body. `data` is their bytes as redacted, or None if those are owed."""
    at = 0
    for position, alike in groupby(batch, itemgetter(5)):
        ids, _, values, _, times, _, _ = zip(*alike, strict=True)
        lengths, delays, time = list(map(len, values)), list(map(sub, times, (time, *times))), times[-1]
        if data is not None and position is None and len(lengths) > 1:
            yield [wire.PIECES, ids[0], data[at : (at := at + sum(lengths))], lengths, delays]
            continue
        for length, delay in zip(lengths, delays, strict=True):
            value = ExtType(wire.OWED, packb(length)) if data is None else data[at : (at := at + length)]
            yield [CODES[Answer], ids[0], "body", value, None, delay, position, False]
