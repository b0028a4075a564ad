"""A copy of a tape without some texts."""

from collections import defaultdict
from contextlib import closing, suppress
from typing import Any, cast

from dejarun._analysis import Tape
from dejarun._errors import DejarunError
from dejarun._redaction import http
from dejarun._redaction.fragments import recut, with_checksums, with_leaf
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._store.search import Path, Search, leaves, stream_of
from dejarun._store.substitution import Substitution
from dejarun._tape import reader, signing, store
from dejarun._tape.header import Header
from dejarun._tape.records import SCRUBBED, Answer, Begin, Fact, Output, Record, Sent, Values
from dejarun._tape.writer import Writer
from dejarun._values import Data

_SHORTEST = 3


def scrub(source: str, texts: list[str], output: str, settings: Settings) -> Tape:
    """Write the copy, and return it. Nothing is written unless every text was found, and none is left.

    Raises:
        DejarunError: It cannot be done.
    """
    recording = reader.read(source)
    for n, text in enumerate(texts, 1):
        which = f"text {n}" if len(texts) > 1 else "the text"
        if sum(map(str.isalnum, text)) < _SHORTEST:
            raise DejarunError(f"{which} has fewer than {_SHORTEST} letters or digits, and would match all over.")
        if not Search(text).in_tape(recording):
            raise DejarunError(f"{which} is not on {source}, so nothing was written. Check its spelling.")
    scrubber = _Scrubber(recording, Substitution(texts))
    with store.drafted(output) as draft:
        with closing(Writer.create(draft, scrubber.header(), Redactor(settings))) as writer:
            for record in scrubber.records():
                writer.append(record, flush=False)
        copy = reader.read(draft)
        if any(Search(text).in_tape(copy) for text in texts):
            raise DejarunError(
                "a text would still be on the copy, so nothing was written. It is in a form that cannot be rewritten, "
                "or is part of a stand-in or of the tape's own fields. Name a longer text."
            )
    return Tape(output)


def _value_of(record: Any) -> Data:
    return record.data if type(record) is Output else record.value


class _Scrubber:
    def __init__(self, recording: reader.Recording, substitution: Substitution) -> None:
        self._recording, self._substitute = recording, substitution
        self._records = list(recording.records)

    def header(self) -> Header:
        old = self._recording.header
        kept = {key: value for key, value in old.items() if key not in ("format", "min_reader", "changes", "replaces")}
        new = {key: self._data(value) for key, value in kept.items()}
        stand_ins = [*new.get("scrubbed", ()), *self._substitute.stand_ins]
        return cast(Header, new | {"id": store.new_id(), "parent": old.get("id"), "scrubbed": stand_ins})

    def records(self) -> list[Record]:
        self._scrub_streams()
        places: dict[str, None] = {}
        made: list[Record] = []
        for old, record in zip(self._recording.records, self._records, strict=True):
            if type(old) is Begin:
                record = old = old._replace(request=self._recording.request(old))
            if not (type(record) is Fact and record.table == signing.TABLE):
                made.append(new := self._record(record))
                if repr(new) != repr(old):
                    places[str(getattr(old, "id", None) or getattr(old, "table", type(old).__name__.lower()))] = None
        return [*(Fact(SCRUBBED, place, True) for place in places), *made]

    def _record(self, record: Record) -> Record:
        if type(record) is Begin:
            request = self._data(record.request)
            if isinstance(body := record.request.get("body"), bytes) and "headers" in request:
                request["body"] = self._body(body, request["headers"])
                if len(request["body"]) != len(body):
                    request["headers"] = http.with_length(request["headers"], len(request["body"]))
            return record._replace(name=self._data(record.name), request=request, site=self._data(record.site))
        if type(record) is Fact:
            return Fact(record.table, self._data(record.key), self._data(record.value))
        if type(record) is Values:
            return record._replace(values=[self._data(each, numbers=False) for each in record.values])
        if type(record) is Answer:
            record = record._replace(error=self._data(record.error))
        if isinstance(record, Answer | Sent) and type(record.value) is not bytes:
            return record._replace(value=self._data(record.value))
        return record

    def _data(self, data: Data, numbers: bool = True) -> Data:
        if isinstance(data, dict):
            return {self._substitute.text(key): self._data(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._data(each) for each in data]
        if isinstance(data, str | bytes):
            return self._substitute.text(data) if isinstance(data, str) else self._substitute.bytes(data)
        if type(data) in (int, float) and (numbers or len(str(data)) < 19):
            with suppress(ValueError):
                return type(data)(self._substitute.text(str(data)))
        return data

    def _scrub_streams(self) -> None:
        """The texts at one place in a stream's pieces are scrubbed as one text."""
        streams: dict[Path, list[tuple[int, Path, Any]]] = defaultdict(list)
        heads: dict[object, int] = {}
        for n, record in enumerate(self._records):
            if (stream := stream_of(record)) is not None:
                if type(record) is Answer and http.is_op(record.op, "head") and isinstance(record.value, dict):
                    heads[record.id] = n
                for path, leaf in leaves(_value_of(record)):
                    if isinstance(leaf, str | bytes) and path[-1:] != (None,):
                        streams[(*stream, path, type(leaf))].append((n, path, leaf))
        for key, found in streams.items():
            pieces = [leaf for _, _, leaf in found]
            whole = pieces[0][:0].join(pieces)
            head = heads.get(key[1]) if key[0] is Answer and http.is_op(str(key[2]), "body") else None
            headers = None if head is None else _value_of(self._records[head]).get("headers")
            changed: Any = self._substitute.text(whole) if key[-1] is str else self._body(whole, headers)
            if changed == whole:
                continue
            if len(changed) != len(whole) and head is not None:
                self._replace(head, ("headers",), http.with_length(headers, len(changed)))
            for (n, path, _), piece in zip(found, recut(changed, pieces), strict=True):
                self._replace(n, path, piece)

    def _replace(self, n: int, path: Path, leaf: Data) -> None:
        record: Any = self._records[n]
        value = with_leaf(_value_of(record), path, leaf)
        self._records[n] = Output(value) if type(record) is Output else record._replace(value=value)

    def _body(self, raw: bytes, headers: Data) -> bytes:
        names = http.encodings(headers)
        plain = http.decode_body(headers, raw) if names else raw
        if (changed := self._substitute.bytes(plain)) == plain:
            return raw
        if "vnd.amazon.eventstream" in repr(headers) and len(changed) == len(plain):
            changed = with_checksums(changed)
        return http.encode(names, [changed])[0] if plain is not raw else changed
