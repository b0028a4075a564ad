"""Finds the random draws that a secret was made from, and puts others in their place.

A replay then makes a stand-in for the secret. The fact table `GENERATED` lists the stand-ins, so that the replay
redacts each as the recording redacted the real one.
"""

from __future__ import annotations

import hashlib
import re
from base64 import b32decode, b32encode, b64decode, b64encode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from os import urandom

from dejarun._redaction.known_secrets import WORD, has_placeholder
from dejarun._tape.records import Record, Values
from dejarun._values import Data

_PROBE = 5  # bytes
_FEWEST_BYTES, _FEWEST_CHOICES, _LONGEST_PREFIX = 8, 8, 16
_DIGESTS = ("sha256", "sha512", "sha1", "md5")  # what a program keeps of a key that it hands out
_PREFIX = re.compile(rb"[A-Za-z_.-]{0,16}[0-9]?[_.-]?={0,6}")
_STANDARD = bytes.maketrans(b"-_", b"+/")


def _uuid(draw: bytes, dash: bytes) -> bytes:
    if len(draw) != 16:
        return draw
    text = bytes([*draw[:6], draw[6] & 15 | 64, draw[7], draw[8] & 63 | 128, *draw[9:]]).hex().encode()
    return dash.join([text[:8], text[8:12], text[12:16], text[16:20], text[20:]])


_SPELLINGS: tuple[Callable[[bytes], bytes], ...] = (
    lambda draw: draw.hex().encode(),
    lambda draw: draw.hex().upper().encode(),
    lambda draw: urlsafe_b64encode(draw).rstrip(b"="),
    lambda draw: b64encode(draw).rstrip(b"="),
    lambda draw: b32encode(draw).rstrip(b"="),
    lambda draw: _uuid(draw, b"-"),
    lambda draw: _uuid(draw, b""),
    lambda draw: draw,
)


def probes(secret: bytes) -> set[bytes]:
    """Short pieces of the draw that this secret would have been made from, whichever way it is spelled."""
    decoded = [secret]
    for run in re.findall(rb"[0-9a-fA-F]{12,}", secret):
        decoded += (bytes.fromhex(run[at : at + (len(run) - at) // 2 * 2].decode()) for at in (0, 1))
    for run in re.findall(rb"[A-Za-z0-9+/]{11,}", secret.translate(_STANDARD)):
        decoded += (b64decode(run[at : at + (len(run) - at) // 4 * 4]) for at in range(4))
    for run in re.findall(rb"[A-Z2-7]{13,}", secret):
        decoded.append(b32decode(run[: len(run) // 8 * 8]))
    return {each[at : at + _PROBE] for each in decoded for at in range(0, len(each) - _PROBE + 1, 3)}


def _chosen(draw: bytes, alphabet: bytes) -> bytes:
    """The character that `secrets.choice` makes of a byte, or none if it draws again."""
    at = draw[0] >> (8 - len(alphabet).bit_length())
    return alphabet[at : at + 1]


def _overlap(secret: bytes, text: bytes) -> range:
    """The longest stretch of `text` that the secret ends with, or else starts with."""
    for size in range(len(secret), max(_FEWEST_CHOICES, len(secret) - _LONGEST_PREFIX) - 1, -1):
        for part in (secret[-size:], secret[:size]):
            if (at := text.find(part)) >= 0:
                return range(at, at + size)
    return range(0)


def may_be_drawn(secret: bytes, drawn: bytes | bytearray, chosen: dict[bytes, bytearray]) -> bool:
    if drawn and any(probe in drawn for probe in probes(secret)):
        return True
    return any(_overlap(secret, _text(draws, alphabet)) for alphabet, draws in list(chosen.items()))


def _text(draws: bytearray, alphabet: bytes) -> bytes:
    made = [_chosen(bytes([byte]), alphabet) for byte in range(256)]
    return bytes(draws).translate(b"".join(c or b"?" for c in made), bytes(n for n in range(256) if not made[n]))


def redraw(records: list[Record], secrets: Iterable[bytes], alphabets: list[bytes]) -> dict[bytes, bytes]:
    """Change the draws in these records. Returns each text that was made of one, with what a replay will make."""
    places: dict[tuple[int | None, str], list[tuple[list[bytes], int]]] = {}
    for n, record in enumerate(records):
        if type(record) is Values and record.key.startswith("bytes"):
            records[n] = record = record._replace(values=list(record.values))
            drawn = (at for at, draw in enumerate(record.values) if type(draw) is bytes and draw)
            places.setdefault((record.lane, record.key), []).extend((record.values, at) for at in drawn)
    made: dict[bytes, bytes] = {}
    for secret in secrets:
        pieces = probes(secret)
        parts: dict[bytes, bytes] = {}
        for (_, key), draws in places.items():
            if key.startswith("bytes1 "):
                for alphabet in alphabets:
                    parts |= _choose_again(draws, secret, alphabet)
            else:
                for values, at in draws:
                    if len(values[at]) >= _FEWEST_BYTES and any(piece in values[at] for piece in pieces):
                        parts |= _draw_again(values, at, secret)
        made |= parts
        whole = rest = secret
        for old, new in parts.items():
            whole = whole.replace(old, new)
            rest = rest.replace(old, b"")
        if parts and _PREFIX.fullmatch(rest):  # any other rest may be a secret itself
            made.update([(secret, whole), *_digests(secret, whole)])
    return made


def restored(value: Data, stand_ins: dict[str, Data]) -> Data:
    """An answer with each stand-in where its placeholder is, since the program may compare it with the one it made."""
    if isinstance(value, dict):
        return {key: restored(item, stand_ins) for key, item in value.items()}
    if isinstance(value, list):
        return [restored(item, stand_ins) for item in value]
    if isinstance(value, str) and has_placeholder(value):
        return restored(value.encode("utf-8", "surrogatepass"), stand_ins).decode("utf-8", "surrogatepass")
    if isinstance(value, bytes) and has_placeholder(value):
        for stand_in, placeholder in stand_ins.items():
            with suppress(ValueError, TypeError):
                old, new = bytes.fromhex(placeholder), bytes.fromhex(stand_in)
                if len(old) == len(new) and old in value and not old.endswith(WORD) and new.isascii():
                    value = re.sub(re.escape(old) + rb"(?![x0-9])", new.replace(b"\\", b"\\\\"), value)
    return value


def _draw_again(values: list[bytes], at: int, secret: bytes) -> dict[bytes, bytes]:
    old = values[at]
    # The two kinds of base64 must agree on it, since the old one may not show which the program uses.
    new = b64decode(b64encode(urandom(len(old))).translate(bytes.maketrans(b"+/", b"Pq")))

    def used(spell: Callable[[bytes], bytes]) -> int:
        text = spell(old)  # a program may keep only the start of it
        return next((n for n in range(len(text), min(len(text), 12) - 1, -1) if text[:n] in secret), 0)

    if not (size := used(spell := max(_SPELLINGS, key=used))):
        return {}
    values[at] = new
    return {spell(old)[:size]: spell(new)[:size]}


def _choose_again(draws: list[tuple[list[bytes], int]], secret: bytes, alphabet: bytes) -> dict[bytes, bytes]:
    """Each character becomes one of its own kind, since a program may draw until it has a digit and a capital."""

    def kind(draw: bytes) -> tuple[bool, ...]:
        char = _chosen(draw, alphabet)
        return bool(char), char.islower(), char.isupper(), char.isdigit()

    used = [(values, at) for values, at in draws if _chosen(values[at], alphabet)]
    text = b"".join(_chosen(values[at], alphabet) for values, at in used)
    old = new = b""
    for values, at in (used[n] for n in _overlap(secret, text)):
        while kind(draw := urandom(1)) != kind(values[at]):
            pass
        old, new, values[at] = old + _chosen(values[at], alphabet), new + _chosen(draw, alphabet), draw
    return {old: new} if old else {}


def _digests(old: bytes, new: bytes) -> Iterator[tuple[bytes, bytes]]:
    for name in _DIGESTS:
        with suppress(ValueError):  # a FIPS build lacks some
            yield hashlib.new(name, old).hexdigest().encode(), hashlib.new(name, new).hexdigest().encode()
