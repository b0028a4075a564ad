"""Takes a secret off a tape that was written before anything showed it to be one.

A token may come in a reply, a file or a variable with no telling name, and be known only once it is sent as a
credential. It may also lie there as the random draw that it was made from, or as the fragments of a stream.
The tape is rewritten as soon as that is known, so a run that is killed leaves none of it either.
"""

import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from io import BufferedReader, FileIO
from os import urandom
from time import monotonic

from dejarun import _values
from dejarun._redaction.redactor import Redactor
from dejarun._redaction.scanner import _long_runs, is_long
from dejarun._tape import framing, generated, reader
from dejarun._tape.encoding import Encoder
from dejarun._tape.records import GENERATED, OWN_SECRETS, SET_UP, Answer, Begin, Fact, Output, Record, Sent, Values
from dejarun._tape.revision import UNCOMMITTED
from dejarun._tape.split_secrets import redact_fragments
from dejarun._tape.writer import Writer, payloads_of
from dejarun._values import Data

_MANY = 8
_ALLOWANCE, _SHARE = 0.25, 0.05  # seconds, and the part of a run's time, that searches may take before they wait
_GZIP, _INFLATED = b"\x1f\x8b\x08", 1 << 16
_SCRAMBLED = (
    "a secret that came from none of the run's inputs may have been made from random draws, so the tape has others. "
    "Make keys with `secrets.token_urlsafe`, or make a boundary of the function that makes this one."
)
Locate = Callable[[bytes], tuple[str, Data] | None]
_Holder = tuple[type, bool]  # a kind of record, and whether it is of a file that a replay reads live


class Sweeper:
    """Keeps one tape free of what its redactor learns after `mark`.

    Attributes:
        mark: The redactor's, as of the last search.
        found: The secrets that the last search found.
        of_set_up: Those among them that draws of the set-up may have made.
    """

    def __init__(self, redactor: Redactor, mark: tuple[int, int], locate: Locate) -> None:
        """`locate` gives the fact by which a replay finds a secret in the project's files, if it is in one."""
        self.mark, self._locate = mark, locate
        self.found: set[bytes] = set()
        self.of_set_up: set[bytes] = set()
        self.is_for_set_up = False
        self._redactor = redactor
        self._redrawn: set[bytes] = set()
        self._told = (0, 0)
        self._began, self._spent = monotonic(), 0.0

    def is_due(self) -> bool:
        self._hand_over()
        return self._redactor.traces.tell is None or self._spent < _ALLOWANCE + _SHARE * (monotonic() - self._began)

    def _hand_over(self) -> None:
        secrets, traces = self._redactor._secrets, self._redactor.traces
        if traces.tell is not None and (now := (secrets.serial, len(traces.sent))) != self._told:
            told = {"secrets": secrets.learned_since(self._told[0]), "sent": traces.sent, "alphabets": traces.chosen}
            self._told = now
            traces.tell({name: [each.hex() for each in list(texts)] for name, texts in told.items()})

    def sweep(self, writer: Writer, in_place: bool, final: bool) -> None:
        """Rewrite the tape if it has to be. `in_place` is for a process that may not make a second file."""
        began, self.found, self.of_set_up = monotonic(), set(), set()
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
                    if type(each) is not Fact or each.table != "signature"
                ]
                writer.replace(*self._encode(recording.header, records, encoder.compressed(), final), in_place)
            if final or not encoder.compressed() or mark[1] == self.mark[1]:
                self.mark = mark
            self._redactor.traces.sent.clear()
        self._hand_over()
        self._spent += monotonic() - began

    def _search(self, contents: Iterable[bytes], mark: tuple[int, int]) -> bool:
        secrets, traces = self._redactor._secrets, self._redactor.traces
        late = [each for each in secrets.learned_since(self.mark[0]) if each not in self._redrawn]
        forms = {form: each for each in late for form in secrets.forms(each)}
        self.found = {forms[form] for form in held(contents, forms)} if late else set()
        self.found.update(
            each
            for each in late
            if any(map(traces.may_hold, secrets.forms(each)))
            or (traces.has_own_draws and each in traces.sent)
            or generated.may_be_drawn(each, traces.drawn, traces.chosen)
        )
        return bool(self.found) or mark[1] != self.mark[1]

    def _encode(self, header: Data, records: list[Record], unfinished: set[int], final: bool) -> tuple[Data, Encoder]:
        secrets, traces = self._redactor._secrets, self._redactor.traces
        self._redrawn.update(bytes.fromhex(r.key) for r in records if type(r) is Fact and r.table == GENERATED)
        self.found -= self._redrawn
        made = generated.redraw(records, self.found, list(traces.chosen))
        self._redrawn.update([*made, *made.values()])
        for text in made:
            secrets.learn(text, lasting=False)
        holders, facts = _holders(header, records, self.found - made.keys()), []
        for secret in sorted(self.found - made.keys()):
            is_own = secret in holders and _is_the_projects(holders[secret])
            may_be_drawn = secret in traces.sent and (is_own or secret not in holders)
            located = self._locate(secret) if is_own or may_be_drawn else None
            if is_own:
                facts.append(located or (urandom(8).hex(), ["", len(secret), secrets.placeholder(secret).hex()]))
            if may_be_drawn and not located and not any(text in secret for text in made):
                self._scramble(records, secret)
        records = [*(Fact(OWN_SECRETS, *fact) for fact in facts), *records]
        redactor = self._redactor.copy()
        redactor.traces.notes = traces.notes
        redact_fragments(records, redactor, unfinished, final)
        encoder = Encoder(redactor)
        stand_ins = [Fact(GENERATED, new.hex(), secrets.placeholder(old).hex()) for old, new in made.items()]
        encoder.add_all(deque([*stand_ins, *records]))
        encoder.settle()
        header = redactor.data(header)
        redactor.follow(self._redactor)
        return header, encoder

    def _scramble(self, records: list[Record], secret: bytes) -> None:
        from random import Random

        from dejarun._tape.unexplained import scramble

        lanes = (None, SET_UP)
        draws = [n for n, r in enumerate(records) if type(r) is Values and (r.lane in lanes or not self.is_for_set_up)]
        public = b"\0".join([*texts([each for each in records if type(each) is not Values]), *self._redrawn])
        public = re.sub(b"|".join(map(re.escape, self.found)), b"", public)
        if changed := scramble(records, draws, secret, public, Random(urandom(32))):
            self._redactor.traces.notes[_SCRAMBLED] = None
        if not changed.isdisjoint(lanes):
            self.of_set_up.add(secret)


def compress(
    records: list[Record], redactor: Redactor, mark: tuple[int, int], locate: Locate
) -> tuple[list[bytes], bytes]:
    """Records that many tapes start with, as the payloads of their frames, and as the content of those.

    Args:
        mark: The redactor's from before the first record.
    """
    encoder, sweeper = Encoder(redactor), Sweeper(redactor, mark, locate)
    encoder.add_all(deque(records))
    encoder.end_streams()
    if redactor.mark != mark and sweeper._search([bytes(encoder.pending)], redactor.mark):
        encoder = sweeper._encode({}, list(records), set(), final=True)[1]
        encoder.end_streams()
    return payloads_of(encoder), bytes(encoder.pending)


def clean(path: str, sweeper: Sweeper) -> bool:
    """Sweep a tape whose writer has stopped. Returns whether it was rewritten, which drops its signature."""
    with closing(Writer.resume(path, sweeper._redactor)) as writer:
        sweeper.sweep(writer, in_place=False, final=True)
    return bool(sweeper.found)


def after_a_kill(path: str, redactor: Redactor, told: Iterable[dict[str, list[str]]]) -> None:
    """Do the search that a killed run left undone. `told` is what its sweeper handed over."""
    for each in told:
        for secret in each["secrets"]:
            redactor._secrets.learn(bytes.fromhex(secret), lasting=False)
        redactor.traces.sent = set(map(bytes.fromhex, each["sent"]))
        redactor.traces.chosen = {bytes.fromhex(alphabet): bytearray() for alphabet in each["alphabets"]}
    redactor.traces.older = None
    clean(path, Sweeper(redactor, (0, 0), lambda secret: None))


def _contents(path: str) -> Iterator[bytes]:
    content = reader._Content()
    with BufferedReader(FileIO(path)) as file:
        for n, frame in enumerate(framing.scan(path, file.read)):
            yield bytes(content.of(frame)) if n else frame.payload


def held(contents: Iterable[bytes], secrets: Iterable[bytes]) -> set[bytes]:
    """A quick search of what is inside a tape's frames, that parses no record."""
    found: set[bytes] = set()
    wanted = set(secrets)
    long = {each for each in wanted if is_long(each)}
    for data in _windows(contents, max(map(len, wanted), default=1)):
        for text in (data, *_inflated(data)):
            runs = _long_runs(text) if len(long) > _MANY else text
            found.update(each for each in wanted if each in (runs if each in long else text))
    return found


def _windows(contents: Iterable[bytes], overlap: int) -> Iterator[bytes]:
    window = bytearray()
    for content in contents:
        window += content
        if len(window) >= framing.MAX_CONTENT:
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
                is_code = type(record) is Fact and record.table == UNCOMMITTED
                is_live = is_code or (type(record) is Answer and record.id in live)
                holders.setdefault(secret, []).append((type(record), is_live))
    return holders


def texts(data: Data) -> Iterator[bytes]:
    """Each text in some data, followed by what gzip has compressed in it."""
    return (each for text in _values.texts(data) for each in (text, *_inflated(text)))


def _is_the_projects(holders: list[_Holder]) -> bool:
    first, is_live = holders[0]
    return first in (Begin, Sent, Output) or (is_live and any(kind in (Begin, Sent) for kind, _ in holders))
