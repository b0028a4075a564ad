"""Cookies that the program prints.

Every cookie is redacted, as any may be a credential. But one that the program shows is data to it, and a replay must
show the same. It is put back, unless its name or its attributes say that it guards something.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from dejarun._patterns import lazy
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._engine.run import Run

TABLE = "printed cookie"  # the header as redacted -> its bytes as they came, as numbers
_GUARDED = lazy(r"(?i)^[^=]*(sess|sid|auth|token|key|secret|pass|jwt|login|csrf|xsrf)|;\s*(httponly|secure)\b")


def _headers(op: str, value: Data) -> list[list[str]]:
    return (value.get("headers") or []) if op.endswith("head") and isinstance(value, dict) else []


class Cookies:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._recent: deque[tuple[bytes, str]] = deque(maxlen=32)

    def answered(self, op: str, value: Data) -> None:
        """Call this before the answer is written, while its cookies are not yet known as secrets."""
        for name, header in _headers(op, value):
            if name.lower() == "set-cookie" and not _GUARDED.search(header):
                text = header.partition(";")[0].partition("=")[2].strip('" ')
                if text and self._run.redactor.data(text) == text:
                    self._recent.append((text.encode("latin-1"), header))

    def printed(self, data: bytes) -> None:
        for text, header in list(self._recent):
            if text in data and (redacted := self._run.redactor.named("set-cookie", header)) != header:
                self._run.declare(TABLE, redacted, list(header.encode("latin-1")))


def restored(run: Run, op: str, value: Data) -> Data:
    """A recorded answer, with its printed cookies as they came."""
    if not (printed := run.facts(TABLE)) or not _headers(op, value):
        return value
    headers = [
        [name, bytes(printed[text]).decode("latin-1") if text in printed else text] for name, text in value["headers"]
    ]
    run.redactor.data({"headers": headers})  # it learns them, as the recording's did
    return value | {"headers": headers}
