"""MongoDB. BSON is read here, since a tape is also shown where no driver is installed."""

import math
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from dejarun._providers.protocols.base import Framed, Request, little, readable, text
from dejarun._values import Data

_REPLY, _QUERY, _COMPRESSED, _MESSAGE = 1, 2004, 2012, 2013
_HAS_CHECKSUM = 1
_DECOMPRESSORS, _ZSTD = {1: "snappy", 2: "zlib"}, 3  # by the protocol's numbers for them
# These depend on the connection's past, or on the time that is left.
_UNCOMPARED = ("lsid", "$clusterTime", "txnNumber", "maxTimeMS", "$readPreference", "recoveryToken")
_READS = (
    "find", "getMore", "count", "distinct", "aggregate", "explain", "listIndexes", "listCollections", "listDatabases",
    "listSearchIndexes", "dbStats", "dbstats", "collStats", "serverStatus", "abortTransaction",
)  # fmt: skip
_ENDINGS = ("commitTransaction", "abortTransaction")
_MAY_NAME_A_SECRET = re.compile(rb"(?i)pass|pwd|secret|token|key\0|auth|credential|cookie|session")
_FIXED = {1: 8, 6: 0, 7: 12, 8: 1, 9: 8, 10: 0, 16: 4, 17: 8, 18: 8, 19: 16, 127: 0, 255: 0}  # sizes, by type
_COUNTED = {2: 4, 3: 0, 4: 0, 5: 5, 12: 16, 13: 4, 14: 4, 15: 0}  # what a type takes beyond the length that it states


def _elements(data: bytes) -> Iterator[tuple[str, Data]]:
    return ((name, _value(kind, data[start:end])) for name, kind, start, end in _places(data))


def _places(data: bytes) -> Iterator[tuple[str, int, int, int]]:
    """Each element's name and type, and where its value starts and ends."""
    at = 4
    while kind := data[at]:
        start = data.index(0, at + 1) + 1
        if kind == 11:  # a regular expression, and its options
            end = data.index(0, data.index(0, start) + 1) + 1
        else:
            end = start + (_FIXED[kind] if kind in _FIXED else little(data[start : start + 4]) + _COUNTED[kind])
        if not start <= end < len(data):
            raise ValueError("a BSON value runs past its document")
        yield text(data[at + 1 : start - 1]), kind, start, end
        at = end


def _value(kind: int, raw: bytes) -> Data:
    match kind:
        case 1:
            number = struct.unpack("<d", raw)[0]
            return number if math.isfinite(number) else {"$numberDouble": repr(number)}
        case 2:
            return text(raw[4:-1])
        case 3:
            return dict(_elements(raw))
        case 4:
            return [value for _, value in _elements(raw)]
        case 5:
            return {"$binary": raw[5:]} if raw[4] == 0 else {"$binary": raw[5:], "subType": raw[4]}
        case 7:
            return {"$oid": raw.hex()}
        case 8:
            return raw != b"\0"
        case 9:
            return {"$date": int.from_bytes(raw, "little", signed=True)}
        case 10:
            return None
        case 11:
            return {"$regex": readable(raw[:-1].replace(b"\0", b"/"))}
        case 16 | 18:
            return int.from_bytes(raw, "little", signed=True)
    return {f"$type {kind}": raw.hex()}


def _decompressed(method: int, body: bytes) -> bytes:
    if method == _ZSTD:
        from dejarun._zstd.package import zstandard

        return zstandard.ZstdDecompressor().decompressobj().decompress(body)
    return import_module(_DECOMPRESSORS[method]).decompress(body)  # type: ignore[no-any-return]


def _uncompressed(message: bytes) -> bytes:
    if little(message[12:16]) != _COMPRESSED:
        return message
    body = message[25:]
    if method := message[24]:
        try:
            body = _decompressed(method, body)
        except Exception as error:  # each library has an error of its own
            raise ValueError("a message cannot be decompressed") from error
    return (16 + len(body)).to_bytes(4, "little") + message[4:12] + message[16:20] + body


def document(message: bytes) -> dict[str, Data]:
    """The command or the reply that a message holds."""
    operation = little(message[12:16])
    if operation != _MESSAGE:
        return dict(_elements(message[36 if operation == _REPLY else message.index(0, 20) + 9 :]))
    body: dict[str, Data] = {}
    sequences: dict[str, list[Data]] = {}
    at = 20
    while at < len(message) - 4 * (message[16] & _HAS_CHECKSUM):
        end = at + 1 + little(message[at + 1 : at + 5])
        if message[at] == 0:
            body = dict(_elements(message[at + 1 : end]))
        else:
            start = message.index(0, at + 5) + 1
            documents = sequences[text(message[at + 5 : start - 1])] = []
            while start < end:
                size = little(message[start : start + 4])
                documents.append(dict(_elements(message[start : start + size])))
                start += size
        at = end
    return body | sequences


def _in_order(command: dict[str, Data]) -> dict[str, Data]:
    """Matching takes no notice of the order of keys, which matters in a sort."""
    if isinstance(order := command.get("sort"), dict):
        command["sort"] = [list(pair) for pair in order.items()]
    for stage in command.get("pipeline", ()):
        if isinstance(order := stage.get("$sort"), dict):
            stage["$sort"] = [list(pair) for pair in order.items()]
    return command


class _ForkSessions:
    """A fork draws the recording's session ids, and a server would take its writes for retries of the recorded ones."""

    def __init__(self) -> None:
        self._mask = little(os.urandom(6))
        self._transactions: set[tuple[bytes, bytes]] = set()  # that the server has been told of

    def renamed(self, message: bytes) -> bytes:
        """The message in a session of the fork's own. It starts its transaction, if that began on the tape."""
        if little(message[12:16]) != _MESSAGE or message[16] & _HAS_CHECKSUM or message[20] != 0:
            return message
        body = bytearray(message[21 : 21 + little(message[21:25])])
        rest = message[21 + len(body) :]
        places = {name: slice(start, end) for name, _, start, end in _places(bytes(body))}
        if "lsid" not in places:
            return message
        tail = slice(places["lsid"].stop - 7, places["lsid"].stop - 1)  # of the UUID
        body[tail] = (little(body[tail]) ^ self._mask).to_bytes(6, "little")
        if "autocommit" in places and "txnNumber" in places:
            transaction = bytes(body[places["lsid"]]), bytes(body[places["txnNumber"]])
            is_under_way = transaction in self._transactions
            if not is_under_way and places.keys().isdisjoint(("startTransaction", *_ENDINGS)):
                body[-1:] = b"\x08startTransaction\0\1\0"
                body[:4] = len(body).to_bytes(4, "little")
            self._transactions.add(transaction)
        return (21 + len(body) + len(rest)).to_bytes(4, "little") + message[4:21] + body + rest


_fork_sessions = cache(_ForkSessions)


class MongoDB(Framed):
    name, what, takes_turns, scrambles = "mongodb", "db", True, True
    _answering = bytes(4)  # the id of the message that the next reply follows

    def size(self, data: bytearray, from_client: bool) -> int | None:
        return little(data[:4]) if len(data) >= 4 else None

    def fields(self, message: bytes) -> list[bytes]:
        message = _uncompressed(message)
        return [message[:16], message[16:]]

    def wire(self, stored: Data) -> bytes:
        data = b""
        for message in map(b"".join, stored):
            data += message[:8] + self._answering + message[12:]
            self._answering = message[4:8]
        return data

    def contents(self, stored: Data) -> Data:
        return [document(b"".join(fields)) for fields in stored if _MAY_NAME_A_SECRET.search(fields[-1])]

    def read(self, messages: list[bytes]) -> Request:
        self._answering = messages[-1][4:8]
        [command] = (document(_uncompressed(message)) for message in messages)
        verb, subject = next(iter(command.items()))
        if verb.lower() in ("hello", "ismaster"):
            if "maxAwaitTimeMS" in command:
                return Request("monitor", "monitor", "chore", False)
            hello = {"hello": little(messages[0][12:16]), "login": "speculativeAuthenticate" in command}
            return Request("hello", hello, "greeting", False)
        if verb in ("saslStart", "saslContinue", "authenticate"):
            return self.login()
        if verb in ("endSessions", "killCursors"):
            return Request(verb, verb, "chore", False)
        content = _in_order({key: value for key, value in command.items() if key not in _UNCOMPARED})
        content.get("readConcern", {}).pop("afterClusterTime", None)
        if verb.lower() in ("ping", "buildinfo"):
            return Request(verb, content, "greeting", False)
        place = [command.get("$db"), command.get("collection", subject)]
        stores = any(key in ("$out", "$merge") for stage in command.get("pipeline", ()) for key in stage)
        name = f"{verb} {'.'.join(part for part in place if isinstance(part, str))}"
        return Request(name, content, "step", verb not in _READS or stores, concludes=verb in _ENDINGS)

    def resent(self, raw: bytes, request: Request, rewritten: bytes | None = None) -> bytes:
        return _fork_sessions().renamed(_uncompressed(raw)) if request.name != "send" else raw

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        replies = [document(b"".join(fields)) for messages in stored for fields in messages]
        for reply in replies:
            for key in ("$clusterTime", "operationTime"):
                reply.pop(key, None)
        return replies[0] if len(replies) == 1 else replies
