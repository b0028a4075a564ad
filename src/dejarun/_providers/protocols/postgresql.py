"""PostgreSQL, for drivers that are written in Python."""

import re

from dejarun._providers.protocols.base import Framed, Request, big, readable, text
from dejarun._providers.protocols.statements import Statements
from dejarun._values import Data

_ASKS_FOR_TLS = b"\0\0\0\x08\x04\xd2\x16/"
_NULL = b"\xff" * 4


def _cut(data: bytes, at: int) -> tuple[list[bytes], int]:
    """The counted values at `at`, as length, value, length, value..., and where they end."""
    pieces, count, at = [], big(data[at : at + 2]), at + 2
    for _ in range(count):
        size = data[at : at + 4]
        end = at + 4 + (0 if size == _NULL else big(size))
        pieces += [size, data[at + 4 : end]]
        at = end
    return pieces, at


def _values(pieces: list[bytes]) -> list[Data]:
    return [None if size == _NULL else readable(value) for size, value in zip(pieces[::2], pieces[1::2], strict=True)]


class PostgreSQL(Framed):
    name, what, takes_turns, scrambles = "postgresql", "db", True, True

    def __init__(self) -> None:
        super().__init__()
        self._statements = Statements()
        self._prepared: dict[bytes, str] = {}
        self._asked_for_tls = False
        self._sql = ""
        self._columns: list[str] = []  # of the latest result

    def change_hands(self) -> None:
        self._statements = Statements()

    def size(self, data: bytearray, from_client: bool) -> int | None:
        if not from_client and self._asked_for_tls:
            return 1
        if len(data) < 5:
            return None
        return big(data[:4]) if from_client and data[0] == 0 else big(data[1:5]) + 1

    def fields(self, message: bytes) -> list[bytes]:
        if message[:1] == b"D":
            pieces, end = _cut(message, 5)
            return [message[:7], *pieces, message[end:]]
        return [message[:5], message[5:]]

    def contents(self, stored: Data) -> Data:
        rows = []
        for head, *pieces in stored:
            if head[:1] == b"T" and pieces:
                self._columns = list(map(text, re.findall(rb"(?s)([^\0]*)\0.{18}", pieces[0][2:])))
            elif head[:1] == b"D":
                rows.append(dict(zip(self._columns, pieces[1::2], strict=False)))
        return rows

    def read(self, messages: list[bytes]) -> Request:
        first = messages[0]
        self._asked_for_tls = first == _ASKS_FOR_TLS
        if first[0] == 0:
            words = text(first[8:]).split("\0") if first[5] == 3 else []
            settings = dict(zip(words[::2], words[1::2], strict=False))
            self.database = settings.get("database") or settings.get("user", "")
            return Request("start", {"start": big(first[4:8])}, "greeting", False)
        if first[:1] == b"p":
            return self.login()
        content: list[Data] = []
        for message in messages:
            content += self._parts(message[:1], message[5:])
        kinds = {message[:1] for message in messages}
        if kinds <= {b"X", b"S", b"H", b"C"}:
            return Request("close", text(b"".join(sorted(kinds))), "chore" if b"X" in kinds else "greeting", False)
        runs = bool(kinds & {b"Q", b"E", b"d", b"c", b"f", b"F"})
        request = self._statements.request(self._sql, content[0] if len(content) == 1 else content, runs=runs)
        several = sum(message[:1] in b"QE" for message in messages) > 1
        return request._replace(role="step", writes=request.writes or None) if several else request

    def _parts(self, kind: bytes, body: bytes) -> list[Data]:
        """A statement goes by its text: the name that a driver gives it depends on how many came before."""
        if kind == b"Q":
            self._sql = text(body[:-1])
            return [self._sql]
        if kind == b"P":
            name, sql, _ = body.split(b"\0", 2)
            self._sql = self._prepared[name] = text(sql)
            return [{"prepare": self._sql}]
        if kind == b"B":
            _, name, rest = body.split(b"\0", 2)
            self._sql = self._prepared.get(name, text(name))
            return [{"sql": self._sql, "parameters": _values(_cut(rest, 2 + 2 * big(rest[:2]))[0])}]
        if kind == b"D":
            return [{"describe": self._prepared.get(body[1:-1], self._sql)}]
        if kind == b"E":
            return [{"most rows": big(body[-4:])}] if big(body[-4:]) else []
        return [] if kind in b"SHC" else [{text(kind): readable(body)}]

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        found: dict[str, Data] = {}
        for message in (b"".join(fields) for messages in stored for fields in messages):
            if message[:1] == b"D":
                found.setdefault("rows", []).append(_values(_cut(message, 5)[0]))
            elif message[:1] == b"C":
                found["status"] = text(message[5:-1])
            elif message[:1] == b"E":
                found["error"] = next(text(part[1:]) for part in message[5:].split(b"\0") if part[:1] == b"M")
            elif message[:1] == b"d":
                found["copied"] = found.get("copied", "") + text(message[5:])
        return found or "ok"
