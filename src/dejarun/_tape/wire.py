"""The inner layer of a tape: records as msgpack arrays. See `docs/tape-format.md`."""

from typing import Any

import msgpack  # type: ignore[import-untyped]

from dejarun._tape.records import Answer, Begin, End, Fact, LaneStart, Output, Sent, Turn, Values
from dejarun._values import Data

RECORDS: tuple[Any, ...] = (LaneStart, Begin, Answer, Sent, Turn, Values, Fact, Output, End)
CODES = {kind: code for code, kind in enumerate(RECORDS)}
# Where a record's time is in its array, after the code.
TIME_AT = {CODES[kind]: kind._fields.index("time") + 1 for kind in RECORDS if "time" in kind._fields}
FILL, RECODE, PIECES = 9, 10, 11

BIG_INT, OWED, DELTA = 0, 1, 2  # extension types

MAX_RECORD = (1 << 31) - 1

# A stream of bytes: the code of its records, the crossing's id, and the op.
Stream = tuple[int, int, str]
STDOUT: Stream = (CODES[Output], 0, "")


def _extend(value: object) -> msgpack.ExtType:
    if isinstance(value, int):
        return msgpack.ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    raise TypeError(f"the type {type(value).__qualname__} is not data that a tape can hold")


def packer() -> msgpack.Packer:
    return msgpack.Packer(default=_extend, unicode_errors="surrogatepass")


def extension(code: int, content: bytes) -> Data:
    if code != BIG_INT:
        raise ValueError(f"extension type {code} is out of place")
    return int.from_bytes(content, signed=True)


def unpack(content: bytes) -> Data:
    return msgpack.unpackb(content, ext_hook=extension, unicode_errors="surrogatepass")
