"""Secrets that are written in the project's own files, and that a run sends before anything shows what they are.

A replay reads such a secret from the file, and has to redact it from the start. The tape says in which file it is, and
holds too little of a digest to tell it by without that file.
"""

from __future__ import annotations

import os
import re
from hashlib import sha256
from typing import TYPE_CHECKING

from dejarun._engine import sources
from dejarun._tape.records import Data

if TYPE_CHECKING:
    from dejarun._engine.run import Run

_START = re.compile(rb"(?<![A-Za-z0-9])\S")


def _digest(salt: str, text: bytes) -> str:
    return sha256(salt.encode() + text).hexdigest()[:6]


def _content(run: Run, portable: str) -> bytes:
    path = os.path.join(run.paths.project, portable)
    return (sources.read(path) or b"") if os.path.isfile(path) else b""


def locate(run: Run, secret: bytes) -> tuple[str, Data] | None:
    """The key and the value of its fact, or None if no file spells it out. For the live side."""
    for path in dict.fromkeys([*map(run.paths.portable, sorted(sources.files())), *run.facts("source")]):
        content = _content(run, path)
        if any(_START.match(content, found.start()) for found in re.finditer(re.escape(secret), content)):
            salt = os.urandom(8).hex()
            return salt, [path, len(secret), _digest(salt, secret)]
    return None


def learn(run: Run, table: dict[str, Data]) -> None:
    """Teach a replay's redactor those that the files still hold."""
    for salt, fact in table.items():
        if isinstance(fact, list) and list(map(type, fact)) == [str, int, str]:
            content = _content(run, fact[0])
            for start in _START.finditer(content):
                if _digest(salt, text := content[start.start() : start.start() + fact[1]]) == fact[2]:
                    run.redactor._secrets.learn(text, lasting=True)
