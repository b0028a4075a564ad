"""Keeps logins off the tape, and lets them succeed in a replay whose password is a placeholder."""

from __future__ import annotations

import re
import sys
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from dejarun._engine import callers
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap
from dejarun._patterns import lazy
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._values import Data

# SCRAM (RFC 5802). A nonce is printable, and has no comma.
_CLIENT_NONCE = lazy(rb"n=[^,]*,r=([!-+\--~]+)")
_SERVER_NONCE = lazy(rb"(?<=r=)[!-+\--~]+(?=,s=)")
_SIGNATURE = lazy(rb"(?<=v=)[A-Za-z0-9+/]{27,86}={1,2}")
_PASSWORD_NAME = lazy(r"(?i).*(password|passwd|passphrase|secret|credentials?)|_*(pass|pwd)")
_MOST_FRAMES, _MOST_ITEMS, _SHORTEST = 30, 200, 4
_signatures: dict[bytes, bytes] = {}  # by the client's nonce, the signature that it expects of the server


class Scram:
    """The server of a SCRAM login proves that it knows the password, and its proof would let one guess that.

    So the proof is not stored. A replay gives the client the one that the client has just worked out for itself.
    """

    def __init__(self) -> None:
        self._nonce = self._real = b""

    def sent(self, raw: bytes, is_live: bool) -> None:
        if found := _CLIENT_NONCE.search(raw):
            self._nonce, self._real = found[1], b""
            if not is_live:
                _signatures[self._nonce] = b""
                _watch_signing()

    def hidden(self, stored: Data) -> Data:
        if isinstance(stored, list):
            return list(map(self.hidden, stored))
        if not (self._nonce and isinstance(stored, bytes) and (found := _SIGNATURE.search(stored))):
            return stored
        self._real = found[0]
        return stored.replace(found[0], re.sub(rb"[^=]", b"A", found[0]))

    def restored(self, data: bytes) -> bytes:
        if not self._nonce:
            return data
        if (found := _SERVER_NONCE.search(data)) and len(found[0]) >= len(self._nonce):
            return data.replace(found[0], self._nonce + found[0][len(self._nonce) :])
        if found := _SIGNATURE.search(data):
            signature, self._nonce = self._real or _signatures.pop(self._nonce, b""), b""
            if len(signature) == len(found[0]):
                return data.replace(found[0], signature)
        return data


@cache
def _watch_signing() -> None:
    """A client signs the whole dialogue twice: for itself, and then as the server should."""
    import hmac

    initialize, digest = hmac.HMAC.__init__, hmac.digest

    def note(message: Any, signature: Callable[[], bytes]) -> None:
        if _signatures and type(message) is bytes and (found := _CLIENT_NONCE.match(message)):  # noqa: SIM102
            if found[1] in _signatures:
                _signatures[found[1]] = b64encode(signature())

    @wrap(hmac.HMAC, "__init__")
    def _(self: Any, key: Any, msg: Any = None, digestmod: Any = "") -> None:
        initialize(self, key, msg, digestmod)
        note(msg, self.digest)

    @wrap(hmac, "digest")
    def _(key: Any, msg: Any, *args: Any, **kwargs: Any) -> bytes:
        result = digest(key, msg, *args, **kwargs)
        note(msg, lambda: result)
        return result


def without_passwords(run: Run, data: bytes) -> bytes:
    """For a protocol that is not known: `data` without what the code that is sending it holds as a password."""
    for password in sorted({each for each in _held_passwords() if each in data}, key=len, reverse=True):
        run.redactor.learn("password", password)
        data = data.replace(password, b"REDACTED")
    return data


def has_only_a_placeholder() -> bool:
    """Whether the password that is nearest to the code that is logging in came from the tape."""
    return has_placeholder(next(_held_passwords(), b""))


def _held_passwords() -> Iterator[bytes]:
    frame: Any = sys._getframe(1)
    for _ in range(_MOST_FRAMES):
        if callers.owner(frame) != callers.OURS:
            yield from _named(dict(frame.f_locals), depth=2)
        if (frame := frame.f_back) is None:
            return


def _named(values: dict[Any, Any], depth: int) -> Iterator[bytes]:
    for name, value in list(values.items())[:_MOST_ITEMS]:
        if type(value) in (str, bytes):
            if type(name) is str and len(value) >= _SHORTEST and _PASSWORD_NAME.fullmatch(name):
                yield value.encode(errors="replace") if type(value) is str else value
        elif depth and type(value) is dict:
            yield from _named(value, depth - 1)
        elif depth and name == "self" and type(value).__dictoffset__:
            yield from _named(object.__getattribute__(value, "__dict__"), depth - 1)
