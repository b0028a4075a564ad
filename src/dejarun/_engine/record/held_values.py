"""Variables that the program holds in a copy of the environment, and that are taped only once it sends them.

Most of such a copy is never used, and may be secret. But a value that shows in a request or in the output is on the
tape anyway, and a replay needs it to make that request again.
"""

import os

from dejarun._engine.run import Run
from dejarun._tape.records import Begin, Output, Sent
from dejarun._values import Data, texts

_LONG = 4096  # of a text that may repeat the last long one, as a conversation does
held: dict[str, tuple[str, set[bytes]]] = {}  # by name, the value and its spellings. A service's requests share it.


def hold(name: str, value: str) -> None:
    """Watch for a value in what any recording of this process sends from now on."""
    if name not in held or held[name][0] != value:
        forms = {value, repr(value)[1:-1], value.replace("'", "'\"'\"'")}
        if not (value.isascii() and value.isalnum()):
            import json
            from urllib.parse import quote, quote_plus

            forms |= {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
            forms |= {spell(value, safe="", errors="surrogateescape") for spell in (quote, quote_plus)}
        held[name] = value, {form.encode("utf-8", "surrogatepass") for form in forms}


class Watcher:
    """Looks through one recording's records for held values."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._last_long = b""

    def look(self, record: object) -> None:
        """Put on the tape each held value that this record sends out. Call it in `passthrough`."""
        sent: Data
        if type(record) is Begin:
            sent = record.request
        elif type(record) is Sent:
            sent = record.value
        elif type(record) is Output:
            sent = record.data
        else:
            return
        text, taped = b"\0".join(map(self._new_part, texts(sent))), self._run.facts("env")
        for name, (value, forms) in list(held.items()):
            if name not in taped and any(form in text for form in forms) and os.environ.get(name) == value:
                self._run.declare("env", name, value)

    def _new_part(self, text: bytes) -> bytes:
        if len(text) < 2 * _LONG:
            return text
        earlier, self._last_long, same = self._last_long, text, 0
        step = len(earlier)
        while (step := step // 2) >= _LONG:
            if text.startswith(memoryview(earlier)[same : same + step], same):
                same += step
        return text[max(0, same - _LONG) :]
