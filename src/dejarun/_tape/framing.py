"""The outer layer of a tape: the magic, then checksummed, hash-chained frames. See `docs/tape-format.md`."""

from binascii import crc_hqx
from collections import deque
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import chain
from typing import NamedTuple

from dejarun._errors import TapeError

FORMAT = 1
MAGIC = b"\x89DEJARUN\r\n\x1a\n"
FIRST_LINK = sha256(MAGIC).digest()

NEW_STREAM = 1 << 23  # the payload starts a zstd stream
NEW_WRITER = 1 << 22  # and nothing that an earlier writer left unfinished is continued
MAX_PAYLOAD = (1 << 22) - 1
MAX_CONTENT = 1 << 20  # what one payload may decompress to
WINDOW_LOG = 22

_HEAD, DIGEST = 5, 4  # bytes before a payload, and after it


class Frame(NamedTuple):
    start: int
    end: int
    flags: int
    payload: bytes
    link: bytes  # the hash of the tape up to the end of this frame


def damaged(path: str, offset: int, why: str) -> TapeError:
    return TapeError(f"{path} is damaged at byte {offset}: {why}. Use another copy of the tape, or record again.")


def scan(path: str, read: Callable[[int], bytes]) -> Iterator[Frame]:
    """Every whole frame, checked. It stops at a torn tail.

    Raises:
        TapeError: The file is no tape, or is damaged.
    """
    magic = read(len(MAGIC))
    if not magic:
        raise TapeError(f"{path} is empty, so nothing was recorded in it. Record the run again.")
    if not MAGIC.startswith(magic):
        wrong = [at for at, byte in enumerate(magic) if byte != MAGIC[at]]
        if len(magic) == len(MAGIC) and (len(wrong) == 1 or wrong[0] >= 8):
            raise damaged(path, wrong[0], "its signature was altered, as happens when a tape is copied as text")
        raise TapeError(f"{path} is not a dejarun tape. Make one with: dejarun record -o FILE -- python agent.py")
    start, link = len(MAGIC), FIRST_LINK
    while len(head := read(_HEAD)) == _HEAD:
        # The length has a check of its own, or a damaged one that points past the end would pass for a torn tail.
        if crc_hqx(head[:3], 0xFFFF) != int.from_bytes(head[3:]):
            raise damaged(path, start, "a frame's length fails its check")
        word = int.from_bytes(head[:3])
        size = word & MAX_PAYLOAD
        rest = read(size + DIGEST)
        if len(rest) < size + DIGEST:
            return
        payload = rest[:size]
        link = sha256(link + head + payload).digest()
        if rest[size:] != link[:DIGEST]:
            raise damaged(path, start, "the frame that starts there fails its checksum")
        end = start + _HEAD + len(rest)
        yield Frame(start, end, word - size, payload, link)
        start = end


def first(path: str, frames: Iterator[Frame]) -> Frame:
    """The header's frame."""
    for frame in frames:
        return frame
    raise TapeError(f"{path} was cut short inside its header, so it holds no run. Copy it again, or record again.")


def last_two(path: str, read: Callable[[int], bytes]) -> deque[Frame]:
    """The last two whole frames, or the header's alone."""
    frames = scan(path, read)
    return deque(chain([first(path, frames)], frames), maxlen=2)
