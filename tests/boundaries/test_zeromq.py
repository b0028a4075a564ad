"""pyzmq's sockets are taped, so that a program which talks to a Jupyter kernel replays."""

import secrets
import threading
from contextlib import suppress

import pytest

zmq = pytest.importorskip("zmq")
pytestmark = pytest.mark.frameworks


@pytest.fixture
def server(project):
    """Answers each message with its frames and a random one. Gives the list of the messages that it heard."""
    heard, context = [], zmq.Context()
    sock = context.socket(zmq.REP)
    project.env["ZMQ"] = f"tcp://127.0.0.1:{sock.bind_to_random_port('tcp://127.0.0.1')}"

    def reply():
        with sock, suppress(zmq.ContextTerminated):
            while True:
                heard.append(sock.recv_multipart())
                sock.send_multipart([*heard[-1], secrets.token_hex(4).encode()])

    threading.Thread(target=reply, daemon=True).start()
    yield heard
    context.term()


BLOCKING = """
    import os, zmq
    with zmq.Context() as context, context.socket(zmq.REQ) as sock:
        sock.connect(os.environ["ZMQ"])
        sock.send_multipart([b"refund", b"kettle", b"now"])
        print(sock.poll(60_000), sock.recv_multipart())
        sock.send(b"again", copy=False)
        print([(frame.bytes, frame.more) for frame in sock.recv_multipart(copy=False)])
"""
AWAITED = """
    import asyncio, os, zmq.asyncio, {loop}
    async def ask(context, word):
        with context.socket(zmq.REQ) as sock:
            sock.connect(os.environ["ZMQ"])
            await sock.send_multipart([word, b"kettle"])
            print(await sock.poll(60_000), await sock.recv_multipart())
    async def main():
        with zmq.asyncio.Context() as context:
            await asyncio.gather(ask(context, b"refund"), ask(context, b"again"))
    {loop}.run(main())
"""


@pytest.mark.parametrize("source", [BLOCKING, AWAITED.format(loop="asyncio"), AWAITED.format(loop="uvloop")])
def test_each_message_is_a_step_and_none_is_sent_again(project, roundtrip, server, source):
    recorded, _ = roundtrip(source)
    assert "kettle" in recorded.stdout and "Not captured" not in recorded.stderr and len(server) == 2
    assert [step["kind"] for step in project.show()["steps"]] == ["socket", "socket"]


def test_a_changed_message_diverges_and_a_fork_may_send_it(project, server):
    project.record(BLOCKING)
    project.write("agent.py", BLOCKING.replace("kettle", "toaster"))
    stopped = project.replay()
    assert stopped.code == 123 and "toaster" in stopped.stderr and len(server) == 2
    forked = project.replay("--live", "all")
    assert forked.code == 0 and server[2] == [b"refund", b"toaster", b"now"], forked.stderr


def test_a_bound_port_and_a_time_out_replay(roundtrip):
    source = """
        import zmq
        with zmq.Context() as context, context.socket(zmq.PULL) as sock:
            sock.rcvtimeo = 10
            print(sock.bind_to_random_port("tcp://127.0.0.1"), sock.poll(10))
            try:
                sock.recv()
            except zmq.Again as error:
                print(error)
    """
    assert roundtrip(source)[0].stdout.endswith(" 0\nResource temporarily unavailable\n")
