import random

import pytest

from dejarun._boundaries.http import http11

RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\nA: b\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\na\r\n\r\n10\r\n0123456789abcdef\r\n0\r\n\r\n",
    b"HTTP/1.0 200 \r\nA: b\r\nA: c\r\n\r\nuntil the connection ends",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n",
    b"nonsense\r\n\r\n",
]


def cut(data, rng):
    while data:
        size = rng.randint(1, 9)
        yield data[:size]
        data = data[size:]


@pytest.mark.parametrize("whole", RESPONSES)
def test_any_beginning_of_a_response_comes_back_as_it_was_however_it_arrived(whole):
    rng = random.Random(1)
    for length in range(len(whole) + 1):
        reader, writer = http11.ResponseReader("GET"), http11.ResponseWriter("GET")
        for piece in [*cut(whole[:length], rng), b""]:
            reader.feed(piece)
        assert b"".join(writer.wire(value) for _, value in reader.events) == whole[:length]
        assert http11.is_end(reader.events[-1][1])


@pytest.mark.parametrize(
    ("raw", "body"),
    [
        (b"GET /a HTTP/1.1\r\nHost: x\r\n\r\n", b""),
        (b"PUT /a HTTP/1.1\r\nContent-Length: 4\r\n\r\n\r\n\r\n", b"\r\n\r\n"),
        (b"PUT /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n0\r\n2;x=y\r\nab\r\n0\r\nT: v\r\n\r\n", b"0ab"),
    ],
)
def test_a_request_is_whole_at_its_last_byte_and_no_sooner(raw, body):
    reader = http11.RequestReader()
    *early, request = (reader.feed(bytes([byte])) for byte in raw)
    assert not any(early)
    assert (request.url("http://x"), request.body, request.raw) == ("http://x/a", body, raw)
