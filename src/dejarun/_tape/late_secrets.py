"""Takes a secret off a tape that was written before anything showed it to be one.

A token may come in a reply, a file or a variable with no telling name, and be known only once it is sent as a
credential. It may also lie there as the random draw that it was made from, or as the fragments of a stream.
The tape is rewritten as soon as that is known, so a run that is killed leaves none of it either.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import BufferedReader, FileIO
from time import monotonic
from typing import TYPE_CHECKING

from dejarun._tape import _fragments, _frames, generated, reader
from dejarun._tape._encoding import Encoder
from dejarun._tape._scanning import KEY_BYTES, LONG, _long_runs
from dejarun._tape.records import GENERATED, OWN_SECRETS, Answer, Begin, Data, Fact, Output, Record, Sent

if TYPE_CHECKING:
    from dejarun._tape.redaction import Redactor
    from dejarun._tape.writer import Writer

_SHORTEST, _MANY = 8, 8
_MOST_WAITING = 256  # half of what a redactor remembers
_ALLOWANCE, _SHARE = 0.25, 0.05  # seconds, and the part of a run's time, that searches may take before they wait
_GZIP, _INFLATED = b"\x1f\x8b\x08", 1 << 16
Locate = Callable[[bytes], tuple[str, Data] | None]
_Holder = tuple[type, bool]  # a kind of record, and whether it is of a file that a replay reads live


class Sweeper:
    """Keeps one tape free of what its redactor learns after `mark`.

    Attributes:
        mark: The redactor's, as of the last search.
        found: The secrets that the last search found.
        staying: Those that a replay would compute, and send before knowing. Redacted, that would not match.
    """

    def __init__(self, redactor: Redactor, mark: tuple[int, int], locate: Locate) -> None:
        """`locate` gives the fact by which a replay finds a secret in the project's files, if it is in one."""
        self.mark, self._locate = mark, locate
        self.found: set[bytes] = set()
        self.staying: set[bytes] = set()
        self._redactor = redactor
        self._redrawn: set[bytes] = set()
        self._began, self._spent = monotonic(), 0.0

    def is_due(self) -> bool:
        waiting = self._redactor.mark[0] - self.mark[0]
        return waiting >= _MOST_WAITING or self._spent < _ALLOWANCE + _SHARE * (monotonic() - self._began)

    def sweep(self, writer: Writer, in_place: bool, final: bool) -> None:
        """Rewrite the tape if it has to be. `in_place` is for a process that may not make a second file."""
        began, self.found = monotonic(), set()
        with writer.paused(final) as encoder:
            if encoder is None:
                return
            mark, unwritten = self._redactor.mark, encoder.unwritten()
            if self._search(_contents(writer.file), mark):
                if unwritten is None:
                    return
                recording = reader.read(writer.file, unwritten=unwritten)
                records = [
                    each._replace(request=recording.request(each)) if type(each) is Begin else each
                    for each in recording.records
                ]
                writer.replace(*self._encode(recording.header, records, encoder.compressed()), in_place)
            if final or not encoder.compressed() or mark[1] == self.mark[1]:
                self.mark = mark
        self._spent += monotonic() - began

    def cleaned(self, records: list[Record], encoder: Encoder) -> Encoder:
        """For records that are in memory, as a service's set-up is: `encoder`, which has read them, or a better one."""
        if self._search([bytes(encoder.pending)], self._redactor.mark):
            encoder = self._encode({}, list(records), set())[1]
            encoder.end_streams()
        return encoder

    def _search(self, contents: Iterable[bytes], mark: tuple[int, int]) -> bool:
        traces = self._redactor.traces
        late = [each for each in self._redactor._secrets.learned_since(self.mark[0]) if len(each) >= _SHORTEST]
        late = [each for each in late if each not in self._redrawn]
        self.found = held(contents, late) if late else set()
        self.found.update(
            each for each in late if each in traces.joined or generated.may_be_drawn(each, traces.drawn, traces.chosen)
        )
        return bool(self.found) or mark[1] != self.mark[1]

    def _encode(self, header: Data, records: list[Record], unfinished: set[int]) -> tuple[Data, Encoder]:
        made = generated.redraw(records, self.found, list(self._redactor.traces.chosen))
        self._redrawn.update(made)
        for text in made:
            self._redactor._secrets.learn(text, lasting=False)
        holders = _holders(header, records, self.found - made.keys())
        own = {secret for secret in holders if _is_the_projects(holders[secret])}
        located = {secret: fact for secret in own if (fact := self._locate(secret))}
        own -= located.keys()
        records = [*(Fact(OWN_SECRETS, *fact) for fact in located.values()), *records]
        self.staying |= {secret for secret in own if not any(text in secret for text in made)}
        redactor = self._redactor.copy()
        redactor._secrets.forget(self.staying | own)
        _fragments.redact(records, redactor, unfinished)
        encoder = Encoder(redactor)
        stand_ins = [Fact(GENERATED, new.hex(), redactor._secrets.placeholder(old).hex()) for old, new in made.items()]
        encoder.add_all(deque([*stand_ins, *records]))
        encoder.settle()
        header = redactor.data(header)
        redactor.follow(self._redactor)
        return header, encoder


def _contents(path: str) -> Iterator[bytes]:
    content = reader._Content()
    with BufferedReader(FileIO(path)) as file:
        for n, frame in enumerate(_frames.scan(path, file.read)):
            yield bytes(content.of(frame)) if n else frame.payload


def held(contents: Iterable[bytes], secrets: Iterable[bytes]) -> set[bytes]:
    """A quick search of what is inside a tape's frames, that parses no record."""
    found: set[bytes] = set()
    wanted = set(secrets)
    long = {each for each in wanted if len(each) >= LONG and not each.translate(None, KEY_BYTES)}
    for data in _windows(contents, max(map(len, wanted))):
        for text in (data, *_inflated(data)):
            runs = _long_runs(text) if len(long) > _MANY else text
            found.update(each for each in wanted if each in (runs if each in long else text))
    return found


def _windows(contents: Iterable[bytes], overlap: int) -> Iterator[bytes]:
    window = bytearray()
    for content in contents:
        window += content
        if len(window) >= _frames.MAX_CONTENT:
            yield bytes(window)
            del window[:-overlap]
    yield bytes(window)


def _inflated(data: bytes) -> Iterator[bytes]:
    at = -1
    while (at := data.find(_GZIP, at + 1)) >= 0:
        with suppress(zlib.error):
            yield zlib.decompressobj(31).decompress(data[at : at + _INFLATED], _INFLATED)


def _holders(header: Data, records: list[Record], secrets: set[bytes]) -> dict[bytes, list[_Holder]]:
    """For each secret, the records that hold it, in order."""
    holders: dict[bytes, list[_Holder]] = {}
    sources, live = {each.key for each in records if type(each) is Fact and each.table == "source"}, set()
    for record in (header, *records) if secrets else ():
        if type(record) is Begin and record.kind == "file" and record.request.get("path") in sources:
            live.add(record.id)
        text = b"\0".join(texts(record.request if type(record) is Begin else record))
        for secret in secrets:
            if secret in text:
                holders.setdefault(secret, []).append((type(record), type(record) is Answer and record.id in live))
    return holders


def texts(data: Data) -> Iterator[bytes]:
    if isinstance(data, str):
        yield data.encode("utf-8", "surrogatepass")
    elif isinstance(data, bytes):
        yield from (data, *_inflated(data))
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from texts(item)


def _is_the_projects(holders: list[_Holder]) -> bool:
    first, is_live = holders[0]
    return first in (Begin, Sent, Output) or (is_live and any(kind in (Begin, Sent) for kind, _ in holders))
