"""MySQL and MariaDB."""

from contextlib import suppress

from dejarun._providers.protocols.base import MALFORMED, Framed, Request, little, readable, text
from dejarun._providers.protocols.statements import Statements
from dejarun._values import Data

_USE, _QUERY, _PREPARE, _EXECUTE, _CHANGE_USER = 2, 3, 22, 23, 17
_CHORES = {1: "quit", 14: "ping", 25: "close statement", 26: "reset statement", 31: "reset"}
_WITH_DATABASE, _COMPRESS, _QUERY_ATTRIBUTES = 8, 0x20, 1 << 27  # of a client's capabilities
_NULL, _END, _ERROR = 0xFB, 0xFE, 0xFF
_SIZES = {1: 1, 2: 2, 3: 4, 4: 4, 5: 8, 8: 8, 9: 4, 13: 2}  # of the binary values that state no length, by type


def _cut(payload: bytes) -> list[bytes]:
    """A row or a column's definition as length, value, length, value... Any other packet stays whole."""
    pieces, at = [], 0
    while at < len(payload):
        first = payload[at]
        start = at + {0xFC: 3, 0xFD: 4, 0xFE: 9}.get(first, 1)
        end = start + (0 if first == _NULL else first if first < _NULL else little(payload[at + 1 : start]))
        pieces += [payload[at:start], payload[start:end]]
        at = end
    return pieces if at == len(payload) else [payload]


def _binary(data: bytes, types: list[int], nulls: int) -> list[bytes | None]:
    """The values of a prepared statement's parameters, or of one of its rows. `nulls` has a bit for each."""
    values: list[bytes | None] = []
    at = 0
    for n, kind in enumerate(types):
        if nulls >> n & 1 or kind == 6:
            values.append(None)
            continue
        if (size := _SIZES.get(kind)) is None:
            start = at + {0xFC: 3, 0xFD: 4, 0xFE: 9}.get(data[at], 1)
            size, at = data[at] if data[at] < _NULL else little(data[at + 1 : start]), start
        values.append(data[at : (at := at + size)])
    if at != len(data):
        raise ValueError("binary values do not add up")
    return values


class MySQL(Framed):
    name, what, takes_turns, scrambles = "mysql", "db", True, True

    def __init__(self) -> None:
        super().__init__()
        self._statements = Statements()
        self._capabilities = 0
        self._in_login = True
        self._preparing: str | None = None
        self._prepared: dict[bytes, str] = {}
        self._columns: list[str] = []  # of the latest result
        self._types: list[int] | None = None  # of its columns, if its rows are binary
        self._parameters: dict[bytes, tuple[int, list[bytes]]] = {}  # by statement: how many, and their types

    def change_hands(self) -> None:
        self._statements = Statements()

    def size(self, data: bytearray, from_client: bool) -> int | None:
        is_compressed = self._capabilities & _COMPRESS and not self._in_login
        return little(data[:3]) + (7 if is_compressed else 4) if len(data) >= 4 else None

    def fields(self, message: bytes) -> list[bytes]:
        return [message[:4], *_cut(message[4:])]

    def contents(self, stored: Data) -> Data:
        rows = []
        for _, *pieces in stored:
            if pieces[:2] == [b"\3", b"def"] and len(pieces) > 9:
                self._columns.append(text(pieces[9]))
                if self._types is not None:
                    self._types.append(b"".join(pieces)[-6])
            elif self._types and (row := b"".join(pieces))[:1] == b"\0":
                start = 1 + (len(self._types) + 9) // 8
                values = _binary(row[start:], self._types, little(row[1:start]) >> 2)
                rows.append(dict(zip(self._columns, values, strict=True)))
            elif len(pieces) == 2 * len(self._columns):
                rows.append(dict(zip(self._columns, pieces[1::2], strict=True)))
        return rows

    def _bound(self, statement: bytes, data: bytes) -> Data:
        """A prepared statement's parameters one by one, so that each can be redacted. Numbers stay bytes."""
        with suppress(*MALFORMED):
            count, types = self._parameters[statement]
            is_named = bool(self._capabilities & _QUERY_ATTRIBUTES)
            rest = data[is_named:]
            nulls, at = little(rest[: (count + 7) // 8]), (count + 7) // 8 + 1
            if rest[at - 1]:
                types = [rest[at + n * (2 + is_named) :][:2] for n in range(count)]
                self._parameters[statement], at = (count, types), at + count * (2 + is_named)
            values = _binary(rest[at:], [kind[0] for kind in types], nulls)
            return [*(value and readable(value) for value in values), {"types": b"".join(types).hex()}]
        return readable(data)

    def _note_login(self, payload: bytes) -> None:
        """Take the client's capabilities and its database from the answer to the server's greeting."""
        self._capabilities = self._capabilities or little(payload[:4])
        if self._logins <= 1 and little(payload[:4]) == self._capabilities and self._capabilities & _WITH_DATABASE:
            scramble = payload.find(0, 32) + 1
            if 0 < scramble < len(payload):
                self.database = text(payload[scramble + 1 + payload[scramble] :].partition(b"\0")[0])

    def wire(self, stored: Data) -> bytes:
        data = super().wire(stored)
        self._in_login &= not any(fields[0][3:] != b"\0" and b"".join(fields)[4:5] == b"\0" for fields in stored)
        if self._preparing is not None and data[4:5] == b"\0":
            self._prepared[data[5:9]] = self._preparing
            self._parameters[data[5:9]] = little(data[11:13]), []
        self._preparing = None
        return data

    def read(self, messages: list[bytes]) -> Request:
        payload = b"".join(message[4:] for message in messages)
        if self._in_login or (messages[0][3] == 0 and payload[0] == _CHANGE_USER):
            self._in_login = True
            self._note_login(payload)
            return self.login()
        if messages[0][3] != 0 or self._capabilities & _COMPRESS:
            return Request("send", readable(b"".join(messages)))
        command, rest, self._columns = payload[0], payload[1:], []
        self._types = [] if command == _EXECUTE else None
        if command in _CHORES:
            return Request(_CHORES[command], _CHORES[command], "greeting" if command == 14 else "chore", False)
        if command == _QUERY:
            rest = rest.removeprefix(b"\0\1") if self._capabilities & _QUERY_ATTRIBUTES else rest
            return self._statements.request(text(rest), readable(rest))
        if command == _PREPARE:
            self._preparing = text(rest)
            return self._statements.request(text(rest), {"prepare": text(rest)}, runs=False)
        if command == _EXECUTE and (sql := self._prepared.get(rest[:4])):
            return self._statements.request(sql, {"sql": sql, "parameters": self._bound(rest[:4], rest[9:])})
        if command == _USE:
            self.database = text(rest)
            return Request("use", {"use": self.database}, "greeting", False)
        return Request(f"command {command}", readable(rest))

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        packets = [b"".join(fields)[4:] for messages in stored for fields in messages]
        first = packets[0]
        if first[0] == _ERROR:
            return {"error": little(first[1:3]), "message": text(first[9:])}
        if first[0] == 0 and len(packets) > 1 and packets[1].startswith(b"\3def"):
            return "prepared"
        if first[0] == 0:
            return {"changed": first[1] if first[1] < _NULL else little(first[2 : 4 + first[1] - 0xFC])}
        if len(first) > 1:
            return super().describe(stored)
        columns = [text(_cut(packet)[9]) for packet in packets[1 : 1 + first[0]]]
        rows = [_cut(packet) for packet in packets[1 + first[0] :] if packet[0] != _END]
        values = [
            [None if size[0] == _NULL else readable(value) for size, value in zip(row[::2], row[1::2], strict=True)]
            if len(row) == 2 * len(columns)
            else readable(b"".join(row))  # of a prepared statement, whose rows are binary
            for row in rows
        ]
        return {"columns": columns, "rows": values}
