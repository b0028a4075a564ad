"""Reads a tape. Nothing on it is run, imported or trusted."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any

from dejarun._tape import framing
from dejarun._tape.decoding import Bodies, Decoder
from dejarun._tape.header import Header, header_of, opened
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import Begin, End, Fact, Record
from dejarun._tape.spilling import Spill
from dejarun._values import Data
from dejarun._zstd.package import zstandard

# All the records of a tape may decompress to this much, plus a multiple of the file's size.
_ALLOWANCE, _RATIO = 4 << 30, 100


class Recording:
    """The content of a tape.

    Attributes:
        packed: The records, with each row of pieces as one. A replay needs no more.
        end: None if the run never finished.
        complete: The run finished, and nothing after that is torn.
        facts: The latest value of each fact, by table and key.
        has_body: Whether a `Begin` has this body. It is faster than building the whole request to compare.
    """

    def __init__(self, path: str, header: Header, records: Sequence[Record | Pieces], torn: bool = False) -> None:
        self.path = path
        self.header = header
        self.packed = records
        self.end: End | None = None
        self.facts: dict[str, dict[str, Data]] = {}
        for record in records:
            if type(record) is Fact:
                self.facts.setdefault(record.table, {})[record.key] = record.value
            elif type(record) is End:
                self.end = record
        self.complete = self.end is not None and not torn
        self._bodies = Bodies()
        self.has_body = self._bodies.has_body

    @cached_property
    def records(self) -> list[Record]:
        """In the order written. The request of a `Begin` is whole only through `request`."""
        return [record for each in self.packed for record in (each if isinstance(each, Pieces) else (each,))]

    def request(self, begin: Begin) -> dict[str, Data]:
        """The whole request. A resent body is built on each call, so keep few of them."""
        return self._bodies.whole(begin.request)


def read(
    path: str | os.PathLike[str], *, spill: str | None = None, unwritten: bytes = b"", shares_headers: bool = False
) -> Recording:
    """The whole tape. One with a torn tail is read as far as it goes, and is incomplete.

    Args:
        spill: A private folder in which to keep bodies, rows and reads. Their records are then of subclasses.
        unwritten: What its writer is holding back.
        shares_headers: Save memory, for a caller that changes no record.

    Raises:
        TapeError: The tape is missing, foreign, too new or damaged.
    """
    path = os.fspath(path)
    with opened(path) as file, closing(Spill(spill)) if spill else nullcontext() as spilled:
        frames = framing.scan(path, file.read)
        frame = framing.first(path, frames)
        header = header_of(path, frame)
        decoder, content = Decoder(spilled, shares_headers), _Content()
        for frame in frames:
            try:
                if frame.flags & framing.NEW_WRITER:
                    decoder.restart()
                decoder.feed(content.of(frame))
            except Exception as error:  # whatever the codecs make of bytes that no writer of ours wrote
                why = f"the frame that starts there cannot be read ({str(error) or type(error).__name__})"
                raise framing.damaged(path, frame.start, why) from None
        try:
            decoder.feed(bytearray(unwritten))
            records = decoder.finish()
        except Exception as error:
            raise framing.damaged(path, frame.start, f"a stream does not add up ({error})") from None
        return Recording(path, header, records, torn=file.seekable() and file.tell() > frame.end)


class _Content:
    """Decompresses frames, and stops as soon as one gives more than the format allows."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._sink = _Sink()  # not `self`: the garbage collector cannot see a cycle through the stream
        self._total = 0

    def of(self, frame: framing.Frame) -> bytearray:
        if frame.flags & framing.NEW_STREAM:
            decompressor = zstandard.ZstdDecompressor(max_window_size=1 << framing.WINDOW_LOG)
            # With a smaller buffer the library may keep the end of a frame back until the next one.
            self._stream = decompressor.stream_writer(self._sink, write_size=framing.MAX_CONTENT + 1)
        if self._stream is None:
            raise ValueError("it continues a stream that never began")
        content = self._sink.content = bytearray()
        self._stream.write(frame.payload)
        self._total += len(content)
        if self._total > _ALLOWANCE + _RATIO * frame.end:
            raise ValueError("the tape decompresses to more than the format allows")
        return content


class _Sink:
    def __init__(self) -> None:
        self.content = bytearray()

    def write(self, data: bytes) -> int:
        self.content += data
        if len(self.content) > framing.MAX_CONTENT:
            raise ValueError("it decompresses to more than 1 MiB")
        return len(data)
