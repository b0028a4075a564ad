"""Cookies that the program prints.

Every cookie is redacted, as any may be a credential. But one that the program shows is data to it, and a replay must
show the same. It is put back, unless its name or its attributes say that it guards something.
"""

from collections import deque

from dejarun._kinds.kind import AnyRun
from dejarun._patterns import lazy

TABLE = "printed cookie"  # a fact table: the header as redacted -> its bytes as they came, as numbers
_GUARDED = lazy(r"(?i)^[^=]*(sess|sid|auth|token|key|secret|pass|jwt|login|csrf|xsrf)|;\s*(httponly|secure)\b")


class Cookies:
    """Watches a recording's output for the latest cookies that it received. It is a run's state."""

    def __init__(self, run: AnyRun) -> None:
        self._run = run
        self._recent: deque[tuple[bytes, str]] = deque(maxlen=32)
        run.output_watchers.append(self._printed)

    def received(self, headers: list[str]) -> None:
        """Note `Set-Cookie` headers. Call this before they are written, while they are not yet known as secrets."""
        for header in headers:
            text = header.partition(";")[0].partition("=")[2].strip('" ')
            if text and not _GUARDED.search(header) and self._run.redactor.data(text) == text:
                self._recent.append((text.encode("latin-1"), header))

    def _printed(self, data: bytes) -> None:
        for text, header in list(self._recent):
            if text in data and (redacted := self._run.redactor.named("set-cookie", header)) != header:
                self._run.declare(TABLE, redacted, list(header.encode("latin-1")))


def restored(run: AnyRun, recorded: list[list[str]]) -> list[list[str]]:
    """A reply's recorded headers, with its printed cookies as they came."""
    printed = run.facts(TABLE)
    headers = [[name, bytes(printed[text]).decode("latin-1") if text in printed else text] for name, text in recorded]
    run.redactor.data({"headers": headers})  # it learns them, as the recording's did
    return headers
