"""Makes pickles of equal values equal.

A pickle writes a string once, and refers back to it wherever the very same object comes again. Values that a replay
rebuilds from the tape share other objects than the recorded ones did.
"""

from contextlib import suppress

from dejarun._values import Data

_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES")
_MOST_GROWTH = 64  # times its own size; a few bytes could otherwise stand for gigabytes


def unshared(value: Data) -> Data:
    """A copy in which each pickle spells out all its strings. Pickles are only parsed, and never loaded."""
    if isinstance(value, dict):
        return {name: unshared(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unshared(item) for item in value]
    if isinstance(value, bytes) and value.startswith(_STARTS) and value.endswith(b"."):
        with suppress(ValueError, KeyError):
            return _spelled_out(value)
    return value


def _spelled_out(data: bytes) -> bytes:
    from pickletools import genops

    ops = [(op.name, argument, start or 0) for op, argument, start in genops(data)]
    ends = [start for *_, start in ops[1:]] + [len(data)]
    result, text, others = bytearray(), None, 0
    memo: dict[object, bytes] = {}  # a place in the pickle's memo -> what to write for a reference to it
    for (name, argument, start), end in zip(ops, ends, strict=True):
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            if text is None:
                result += b"\x94"  # MEMOIZE
                text, others = b"j" + others.to_bytes(4, "little"), others + 1  # LONG_BINGET
            memo[len(memo) if name == "MEMOIZE" else argument], text = text, None
        elif name != "FRAME":
            result += memo[argument] if name in ("BINGET", "LONG_BINGET") else data[start:end]
            text = data[start:end] if name in _TEXTS else None
        if len(result) > _MOST_GROWTH * len(data):
            return data
    return bytes(result)
