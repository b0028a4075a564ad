"""Redaction of bytes that arrive in pieces. What may be the start of a secret is held until the rest is known."""

import errno
from collections import deque
from typing import NamedTuple

from dejarun._redaction import http
from dejarun._redaction.fragments import Watcher
from dejarun._redaction.known_secrets import MOST_PACKED
from dejarun._redaction.redactor import PACKED, Redactor, is_packed
from dejarun._redaction.scanner import LONGEST_EVENT, MOST_HELD

_CONTEXT = 256  # bytes of the line kept from before the held ones, where the name of a secret may be


class Release(NamedTuple):
    """Bytes that may be written. With `lengths` they are decoded, and those are the decoded sizes of further pieces."""

    data: bytes
    lengths: list[int] | None = None


class PlainStream:
    """A stream that is searched as it is. `feed` takes effect at `commit`, so an interrupted write leaves no trace."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._state = self._next = (b"", b"")  # context, held
        self._watcher: Watcher | None = None
        self._first_line = b""  # until there is a watcher
        self._is_blanked = False
        self._searched = 0  # how many bytes were held after the last search
        self._start = bytearray()  # all of it so far, while it may be an archive, which is searched whole
        self._started: int | None = 0  # how much of that is committed. None once it is passed on.
        self._starting: int | None = 0
        self.changed = False

    @property
    def held(self) -> bytes | None:
        return bytes(self._start[: self._started]) if self._started else self._state[1]

    @property
    def owed(self) -> bool:
        return bool(self._started or self._state[1])

    def feed(self, piece: bytes, final: bool) -> Release:
        if self._started is not None:
            self._start[self._started :] = piece
            first, self._starting = bytes(self._start[:512]), len(self._start)
            may_be_packed = is_packed(first) or (len(first) < 6 and any(mark.startswith(first) for mark in PACKED))
            if may_be_packed and not final and len(self._start) <= MOST_PACKED:
                return Release(b"")
            piece, self._starting = bytes(self._start), None
            self._is_blanked = may_be_packed and not final
            if may_be_packed and final and (redacted := self._redactor.unpacked(piece)) is not piece:
                piece, self.changed = redacted, True
        if self._is_blanked:
            self._redactor.traces.note_blanked(f"an archive of more than {MOST_PACKED >> 20} MiB")
            self.changed = True
            return Release(bytes(len(piece)))
        context, held = self._state
        data = context + held + piece
        is_amid_fragments = self._watch(piece, final) and len(held) < LONGEST_EVENT
        # A very long secret is searched again only when it has doubled, or the time would grow with its square.
        waits = not final and (is_amid_fragments or 2 * MOST_HELD < len(held) < 2 * self._searched)
        released = b"" if waits or not (held or piece) else self._redactor.settled(data, len(context), final)
        end = len(context) + len(released)
        self.changed = self.changed or not data.startswith(released, len(context))
        line = data.rfind(b"\n", 0, end) + 1
        self._next = data[max(end - _CONTEXT, line) : end], data[end:]
        self._searched = self._searched if waits else len(data) - end
        return Release(released)

    def _watch(self, piece: bytes, final: bool) -> bool:
        """Looks for a secret that is spread over the events of a stream. Returns whether one may have begun."""
        if self._watcher is None:
            piece = self._first_line = self._first_line + piece
            # Events come as lines, or as AWS's messages, which start with their length.
            if b"\n" not in piece and not piece.startswith(b"\0") and len(piece) <= LONGEST_EVENT:
                return False
            self._watcher, self._first_line = Watcher(self._redactor), b""
        self._watcher.feed(piece, final)
        return bool(self._watcher.unfinished)

    def commit(self) -> None:
        self._state, self._started = self._next, self._starting
        if self._started is None:
            self._start.clear()


class EncodedStream:
    """A compressed HTTP body, searched decoded.

    A piece is released as it came once all that it decodes to is known to be clean. From the first secret on, the
    stream is released decoded, and the reader encodes it again.
    """

    def __init__(self, redactor: Redactor, names: list[str]) -> None:
        self._decoder = http.Decoder(names)
        self._text = PlainStream(redactor)
        self._undecodable: PlainStream | None = None
        self._redactor = redactor
        # brotli and zstd give nothing of a block until they have all of it, so a piece holds more than it has shown.
        self._lag = 0 if set(names) <= {"gzip", "deflate"} else 1 << 20
        self._held: deque[tuple[bytes, int]] = deque()  # each piece, and the size that it decoded to
        self._searched = bytearray()  # decoded and redacted, from the start of the first held piece
        self._feeding = False
        self.owed = False

    @property
    def held(self) -> bytes | None:
        """The bytes that are owed, as they came. None if the stream is no longer written as it came."""
        if self._undecodable:
            return self._undecodable.held
        return None if self._text.changed else b"".join(raw for raw, _ in self._held)

    def feed(self, piece: bytes, final: bool) -> Release:
        if self._feeding:
            raise OSError(errno.EINTR, "The recording of a compressed body was interrupted")
        self._feeding = True
        if self._undecodable:
            return self._undecodable.feed(piece, final)
        size = 0
        try:
            parts = bytearray()
            for part in self._decoder.feed(piece):
                size += len(part)
                parts += part
                if len(parts) >= 1 << 20:
                    self._search(bytes(parts), final=False)
                    parts.clear()
        except http.Undecodable:
            self._search(bytes(parts), final=True)
            if not self._text.changed:
                # The header lied, or the body is damaged. The program must meet the same bytes on replay.
                self._undecodable = PlainStream(self._redactor)
                return self._undecodable.feed(b"".join(raw for raw, _ in self._held) + piece, final)
        else:
            self._search(bytes(parts), final)
        if piece:
            self._held.append((piece, size))
        return self._decoded() if self._text.changed else self._as_it_came(final)

    def commit(self) -> None:
        if self._undecodable:
            self._undecodable.commit()
        self.owed = self._undecodable.owed if self._undecodable else bool(self._held)
        self._feeding = False

    def _search(self, decoded: bytes, final: bool) -> None:
        self._searched += self._text.feed(decoded, final).data
        self._text.commit()

    def _decoded(self) -> Release:
        release = Release(bytes(self._searched), [size for _, size in self._held])
        self._searched.clear()
        self._held.clear()
        return release

    def _as_it_came(self, final: bool) -> Release:
        clean = []
        while self._held and (final or self._held[0][1] + self._lag <= len(self._searched)):
            raw, size = self._held.popleft()
            del self._searched[:size]
            clean.append(raw)
        return Release(b"".join(clean))
