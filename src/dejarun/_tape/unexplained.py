"""Replaces the random draws that may have made a secret, where the way in which they made it is not known.

That is so for a key from the `random` module, or a digest of a draw. A replay then makes some other key.
"""

from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import Any

from dejarun._redaction.known_secrets import is_projects_draw
from dejarun._tape.records import Record, Values
from dejarun._values import Data

_ROW, _FITTING_ROW, _LONGEST_PREFIX = 6, 12, 16  # draws, or characters
_KINDS_OF_CHARACTER = 4
_KEPT_OF_A_FLOAT = 1 << 16


def scramble(records: list[Record], places: list[int], secret: bytes, public: bytes, fresh: Random) -> set[int | None]:
    """Change draws among the records at these places. Returns the lanes of those that changed.

    A row of draws that fits the secret's characters is changed alone. Without one, each that could have made a key is,
    unless `public` spells it out, as it does an id.
    """
    drawn = {n: each for n in places if type(each := records[n]) is Values and is_projects_draw(each.key)}
    changed = {n: new for n, each in drawn.items() if (new := _fitted(each.values, secret, fresh))}
    if not changed:
        for n, each in drawn.items():
            is_row = len(each.values) >= _ROW
            if (new := [_another(value, is_row, each.key, public, fresh) for value in each.values]) != each.values:
                changed[n] = new
    for n, values in changed.items():
        records[n] = drawn[n]._replace(values=values)
    return {drawn[n].lane for n in changed}


def _fitted(values: list[Any], secret: bytes, fresh: Random) -> list[Data] | None:
    """An alphabet is mostly in order, so the characters that were chosen from it rise with their draws."""
    if len(values) < _FITTING_ROW or type(values[0]) not in (int, float) or len(values) > 4096:
        return None
    is_float = type(values[0]) is float
    # `choice` draws again when a number is past the alphabet's end, which is in the upper half.
    limits = [1] if is_float else [n + 1 for n in sorted(set(values)) if max(values) // 2 - 4 <= n < 128]
    for skipped in range(min(len(secret) - _FITTING_ROW, _LONGEST_PREFIX) + 1):
        text = secret[skipped:]
        for limit in limits:
            used = [at for at, value in enumerate(values) if value < limit]
            for start in range(len(used) - len(text) + 1):
                row = used[start : start + len(text)]
                pairs = sorted(zip((values[at] for at in row), text, strict=True))
                falls = sum(
                    1 if x != y else len(text) * (a != b) for (x, a), (y, b) in pairwise(pairs) if b < a or x == y
                )
                if falls <= min(_KINDS_OF_CHARACTER, (len(text) - 8) // 4):
                    new = {at: fresh.random() if is_float else fresh.randrange(limit) for at in row}
                    return [new.get(at, value) for at, value in enumerate(values)]
    return None


def _another(value: Data, is_row: bool, key: str, public: bytes, fresh: Random) -> Data:
    bits = int(key.partition(" ")[0][4:]) if key.startswith("bits") else 0
    if bits >= 24 or (type(value) is bytes and len(value) >= 4) or (type(value) is float and not is_row):
        if any(text[:8] in public for text in _spellings(value)):
            return value
    elif not is_row:
        return value
    if type(value) is float:  # its first digits stay, and with them a choice that was made by it
        return fresh.random() if is_row else (int(value * _KEPT_OF_A_FLOAT) + fresh.random()) / _KEPT_OF_A_FLOAT
    # A draw for a range is taken for sure only in the lower half.
    if type(value) is bytes:
        return (fresh.getrandbits(8 * len(value)) >> 1).to_bytes(len(value))
    return fresh.getrandbits(max(bits - 1, 0))


def _spellings(value: Data) -> Iterator[bytes]:
    if type(value) is int:
        yield b"%08x" % value
        yield value.to_bytes(-(-value.bit_length() // 8), "little").hex().encode()
    if type(value) is bytes:
        yield from (value.hex().encode(), value.hex().upper().encode(), b64encode(value), urlsafe_b64encode(value))
    else:
        yield repr(value).encode()
