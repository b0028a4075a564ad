"""However a stream is cut, a protocol passes on every byte, and nothing that arrives makes it hang."""

import random
import struct
import zlib

import bson
import pytest
from websockets.frames import Frame, Opcode

from dejarun._providers import protocols
from dejarun._providers.protocols.base import MALFORMED
from dejarun._providers.protocols.brokers import AMQP, MQTT
from dejarun._providers.protocols.lines import IMAP, RESP, SMTP
from dejarun._providers.protocols.mongodb import MongoDB, document
from dejarun._providers.protocols.mysql import MySQL
from dejarun._providers.protocols.postgresql import PostgreSQL
from dejarun._providers.protocols.statements import Statements
from dejarun._providers.protocols.websocket import WebSocket

pytestmark = pytest.mark.frameworks
SEEDS = range(40)


def payload(rng):
    return rng.randbytes(rng.choice([1, 2, 125, 126, 251, 300]))


def value(rng, depth=0):
    kinds = [None, True, rng.random(), rng.getrandbits(31), -rng.getrandbits(62), "é" * rng.randrange(4)]
    if depth < 3:
        kinds += [[value(rng, depth + 1) for _ in range(2)], {f"k{n}": value(rng, depth + 1) for n in range(2)}]
    return rng.choice(kinds)


def mongodb(command):
    body = bytes(5) + bson.encode(command)
    return struct.pack("<4i", 16 + len(body), 0, 0, 2013) + body


def mqtt(body):
    size = len(body)
    return b"\x30" + (bytes([size]) if size < 128 else bytes([size & 127 | 128, size >> 7])) + body


MESSAGES = {
    MongoDB: lambda rng: mongodb({"find": "items", "filter": value(rng)}),
    MySQL: lambda rng: len(body := payload(rng)).to_bytes(3, "little") + b"\1" + body,
    PostgreSQL: lambda rng: (
        rng.choice([b"D", b"T", b"Q"]) + (len(body := b"\0\1" + payload(rng)) + 4).to_bytes(4) + body
    ),
    MQTT: lambda rng: mqtt(payload(rng)),
    AMQP: lambda rng: b"\3\0\1" + len(body := payload(rng)).to_bytes(4) + body + b"\xce",
    RESP: lambda rng: b"*2\r\n$3\r\nGET\r\n$%d\r\n%b\r\n" % (len(body := payload(rng)), body),
}


def pieces(rng, data):
    cuts = sorted(rng.sample(range(1, len(data)), min(rng.randrange(12), len(data) - 1)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize("cls", MESSAGES)
def test_every_byte_passes_in_both_directions(cls):
    for rng in map(random.Random, SEEDS):
        stream = b"".join(MESSAGES[cls](rng) for _ in range(4))
        sending, recording, replay = cls(), cls(), cls()
        assert b"".join(raw for piece in pieces(rng, stream) for raw, _ in sending.requests(piece)) == stream
        stored = [each for piece in pieces(rng, stream) for each in recording.replies(piece)]
        assert b"".join(map(replay.wire, stored)) == stream


@pytest.mark.parametrize("cls", [*MESSAGES, SMTP, IMAP])
def test_damaged_bytes_are_passed_on_or_held_or_rejected(cls):
    for rng in map(random.Random, SEEDS):
        stream = bytearray(MESSAGES.get(cls, payload)(rng))
        stream[rng.randrange(len(stream))] = rng.choice([0, 255, rng.randrange(256)])
        protocol = cls()
        try:
            sent = b"".join(raw for raw, _ in protocol.requests(bytes(stream)))
            stored = protocol.replies(bytes(stream))
        except MALFORMED:
            continue
        assert sent + protocol.unsent == stream
        assert not stored or protocols.describe(cls.name, stored) is not None


def test_bson_is_read_as_the_driver_wrote_it_also_when_compressed():
    for rng in map(random.Random, SEEDS):
        message = mongodb(command := {"insert": "items", "documents": [value(rng)]})
        assert document(message) == command
        body = struct.pack("<2ib", 2013, len(message) - 16, 2) + zlib.compress(message[16:])
        [(_, request)] = MongoDB().requests(struct.pack("<4i", 16 + len(body), 0, 0, 2012) + body)
        assert (request.content, request.writes) == (command, True)


def test_websocket_frames_are_read_whatever_their_mask_and_length():
    for rng in map(random.Random, SEEDS):
        texts = ["é" * rng.choice([0, 1, 62, 63, 32767, 32768]) for _ in range(3)]
        frames = [Frame(Opcode.TEXT, text.encode()) for text in texts]
        sent = b"GET /chat HTTP/1.1\r\n\r\n" + b"".join(frame.serialize(mask=True) for frame in frames)
        got = b"HTTP/1.1 101 OK\r\n\r\n" + b"".join(frame.serialize(mask=False) for frame in frames)
        protocol = WebSocket()
        requests = [request for piece in pieces(rng, sent) for _, request in protocol.requests(piece)]
        assert [request.content for request in requests[1:]] == texts
        assert b"".join(protocol.wire(each) for piece in pieces(rng, got) for each in protocol.replies(piece)) == got


@pytest.mark.parametrize(
    ("sql", "writes", "prepares"),
    [
        ("select * from item", False, False),
        ("with gone as (delete from item returning *) select * from gone", True, False),
        ("select 2; drop table item", True, False),
        ("call restock()", True, False),
        ("use shop", False, True),
        ("set search_path = shop", False, True),
        ("set @@global.max_connections = 1", True, False),
        ("set @n = restock()", True, False),
    ],
)
def test_what_a_statement_does(sql, writes, prepares):
    request = Statements().request(sql, sql)
    assert (request.role, request.writes, request.prepares) == ("step", writes, prepares)


def test_an_imap_message_is_not_taken_for_a_command():
    imap, message = IMAP(), b"Subject: Login alert\r\n"
    writes = (b"A1 APPEND INBOX {%d}\r\n" % len(message), message, b"\r\n", b"A2 LOGIN ada hunter2\r\n")
    requests = [imap.read(data) for data in writes]
    assert [request.name for request in requests] == ["APPEND", "message", "message", "login"]
    assert "hunter2" not in repr(requests)
