"""Secrets that are written in the project's own files, and that a run sends before anything shows what they are.

A replay reads such a secret from the file, and has to redact it from the start. The tape says in which file it is, and
holds too little of a digest to tell it by without that file. One that the program computes has no digest at all: the
replay takes for it what the program sends where the tape has its placeholder.
"""

import os
import re
from hashlib import sha256
from itertools import product

from dejarun._engine import source_digests
from dejarun._engine.moves.homes import Homes
from dejarun._engine.run import Run
from dejarun._tape.late_secrets import texts
from dejarun._tape.records import OWN_SECRETS
from dejarun._values import Data

_AROUND = 12  # bytes
_START = re.compile(rb"(?<![A-Za-z0-9])\S")


def _digest(salt: str, text: bytes) -> str:
    return sha256(salt.encode() + text).hexdigest()[:6]


def _content(run: Run, portable: str) -> bytes:
    path = run.paths.of_source(portable)
    return (source_digests.read(path) or b"") if os.path.isfile(path) else b""


def locate(run: Run, secret: bytes) -> tuple[str, Data] | None:
    """The key and the value of its fact, or None if no file spells it out. Call it in `passthrough`."""
    for path in dict.fromkeys([*map(run.paths.portable, sorted(source_digests.files())), *run.facts("source")]):
        content = _content(run, path)
        if any(_START.match(content, found.start()) for found in re.finditer(re.escape(secret), content)):
            salt = os.urandom(8).hex()
            return salt, [path, len(secret), _digest(salt, secret)]
    return None


def learn_by_place(run: Run, now: Data, recorded: Data) -> None:
    """Teach a replay's redactor the computed secrets that are in `now`, each once."""
    table = run.facts(OWN_SECRETS)
    for salt, fact in list(table.items()):
        if not (isinstance(fact, list) and len(fact) == 3 and fact[0] == "" and isinstance(fact[2], str)):
            continue
        placeholder = bytes.fromhex(fact[2])
        for text, then in product(list(texts(now)), [each for each in texts(recorded) if placeholder in each]):
            at = then.find(placeholder)
            before, after = then[max(at - _AROUND, 0) : at], then[at + len(placeholder) :][:_AROUND]
            start = rb"\A" * (at < _AROUND) + re.escape(before)
            end = re.escape(after.partition(b"REDA")[0]) + rb"\Z" * (len(after) < _AROUND and b"REDA" not in after)
            around = re.compile(b"(?s)%b(.{%d})%b" % (start, len(placeholder), end))
            found = (each[1] for each in around.finditer(text))
            if secret := next((each for each in found if not any(each in old for old in texts(recorded))), None):
                run.redactor._secrets.learn(secret, lasting=False)
                del table[salt]
                break


def learn(run: Run, table: dict[str, Data], homes: Homes) -> None:
    """Teach a replay's redactor those that the files still hold, or that have moved to another file."""

    def found_in(path: str, salt: str, length: int, digest: str) -> list[bytes]:
        content = _content(run, path)
        texts = (content[start.start() : start.start() + length] for start in _START.finditer(content))
        return [text for text in texts if _digest(salt, text) == digest]

    for salt, fact in table.items():
        if isinstance(fact, list) and list(map(type, fact)) == [str, int, str]:
            found = found_in(fact[0], salt, *fact[1:])
            if not found and fact[0].endswith(".py"):
                found = next(filter(None, (found_in(path, salt, *fact[1:]) for path in homes.files)), [])
            for text in found:
                run.redactor._secrets.learn(text, lasting=True)
