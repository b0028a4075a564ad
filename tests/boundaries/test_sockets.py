"""The ways in which Python uses a socket, with a protocol that dejarun does not know."""

import secrets
import socketserver
import threading

import pytest

from dejarun._tape.reader import read

PRELUDE = """
import asyncio, os, select, selectors, socket, threading
address = ("localhost", int(os.environ["PORT"]))
"""


@pytest.fixture
def heard(project):
    """The lines that a server got. It answers each in a new way, but `wait` not at all, and hangs up at `bye`."""
    heard = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                heard.append(line)
                if line == b"bye\n":
                    return
                if line != b"wait\n":
                    self.wfile.write(f"{len(line)} {secrets.token_hex(4)}\n".encode())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        project.live_env["PORT"] = server.server_address[1]
        yield heard
        server.shutdown()


WAYS = {
    "blocking": """
with socket.create_connection(address) as s:
    s.sendall(b"one\\n")
    print(s.recv(2, socket.MSG_PEEK), s.recv(11, socket.MSG_WAITALL), s.getpeername(), s.getsockname())
    s.settimeout(0.02), s.send(b"wait\\n")
    try:
        s.recv(1)
    except TimeoutError as error:
        print(error)
    s.settimeout(None), s.sendmsg([b"by", b"e\\n"])
    print(s.makefile("rb").read())
""",
    "select": """
s = socket.socket()
s.setblocking(False)
s.connect_ex(address)
select.select([], [s], [])
print(s.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), s.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
s.send(b"wait\\n")
print(select.select([s], [], [], 0.02))
s.send(b"one\\n")
(poller := select.poll()).register(s, select.POLLIN)
print(len(poller.poll()), s.recv(99))
s.send(b"bye\\n")
(selector := selectors.DefaultSelector()).register(s, selectors.EVENT_READ)
print(len(selector.select()), s.recv(99))
""",
    "epoll": """
with socket.create_connection(address) as s, select.epoll() as poller:
    poller.register(s, select.EPOLLIN)
    for line in (b"one\\n", b"two\\n", b"bye\\n"):
        s.send(line)
        while poller.poll() and (byte := s.recv(1)).strip():
            print(byte)
""",
    "a thread that reads": """
s, lines = socket.create_connection(address), []
(reader := threading.Thread(target=lambda: lines.extend(s.makefile()))).start()
s.sendall(b"one\\n"), s.sendall(b"two\\n"), s.sendall(b"bye\\n")
reader.join()
print(lines)
""",
    **{
        loop: f"""
import {loop}
async def main():
    reader, writer = await asyncio.open_connection(*address)
    writer.write(b"x" * 3_000_000 + b"\\n")
    await writer.drain()
    print(await reader.readline(), writer.get_extra_info("peername"))
    writer.close()
    await writer.wait_closed()
    loop, s = asyncio.get_running_loop(), socket.socket()
    s.setblocking(False)
    await loop.sock_connect(s, address)
    await loop.sock_sendall(s, b"two\\n")
    print(await loop.sock_recv(s, 99))
    loop.add_reader(s, (ended := asyncio.Event()).set)
    s.send(b"bye\\n")
    await ended.wait()
    print(loop.remove_reader(s), s.recv(99))
{loop}.run(main())
"""
        for loop in ("asyncio", "uvloop")
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_each_write_is_a_step_and_a_replay_sends_none(project, roundtrip, heard, way):
    roundtrip(PRELUDE + WAYS[way])
    assert project.uncaptured() == []
    assert len(heard) == len(project.show()["steps"]) == 3


@pytest.mark.slow
def test_a_changed_write_diverges_though_it_is_swallowed_and_a_fork_does_not_resend(project, roundtrip, heard):
    source = """
        s = socket.create_connection(address)
        for line in (b"one\\n", b"two\\n"):
            try:
                print(s.sendall(line), s.recv(99))
            except BaseException:
                pass
    """.replace("\n        ", "\n")
    roundtrip(PRELUDE + source)
    project.write("agent.py", PRELUDE + source.replace("two", "three"))
    replayed = project.replay()
    assert replayed.code == 123 and '"two\\n"' in replayed.stderr and '"three\\n"' in replayed.stderr
    forked = project.replay("--allow", "socket:localhost")
    assert forked.code == 123 and "add --live socket:localhost" in forked.stderr and len(heard) == 2, forked.stderr
    assert project.replay("--live", "socket:localhost").code == 0
    assert heard[2:] == [b"one\n", b"three\n"]


def test_a_password_that_the_sender_holds_is_not_stored(project, roundtrip, heard):
    project.write("secret.py", f"def get(): return {(password := secrets.token_hex(6))!r}")
    source = """
import secret
def log_in(password):
    with socket.create_connection(address) as s:
        print(s.sendall(f"I am {password}\\n".encode()), s.recv(99))
log_in(secret.get())
"""
    roundtrip(PRELUDE + source)
    assert password in heard[0].decode() and password not in repr(read(project.tape).records)


def test_a_refused_connection_is_refused_again(roundtrip):
    recorded, _ = roundtrip("""
        import socket
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            print(socket.socket().connect_ex(unused.getsockname()))
    """)
    assert recorded.stdout == "111\n"


def test_a_pair_that_is_made_through_a_listener_is_no_server(project, roundtrip):
    recorded, _ = roundtrip("""
        import socket, threading
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = socket.create_connection(listener.getsockname())
            far, _ = listener.accept()
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=near.send, args=[b"wake"]).start()
        print(far.recv(4), far.getpeername() == near.getsockname())
    """)
    assert (recorded.stdout, project.uncaptured()) == ("b'wake' True\n", [])


def test_a_write_to_the_descriptor_is_reported(project, heard):
    source = "with socket.create_connection(address) as s: os.write(s.fileno(), b'one\\n'), s.recv(99)"
    assert "that is written to by its descriptor" in project.record(PRELUDE + source).stderr


def test_a_client_that_would_write_past_an_empty_transport_is_taped(project, roundtrip, heard):
    source = """
async def main():
    reader, writer = await asyncio.open_connection(*address)
    number = writer.get_extra_info("socket").fileno()
    writer.write(b"one\\n")
    await reader.readline()
    writer.write(b"two\\n") if writer.transport.get_write_buffer_size() else os.write(number, b"two\\n")
    while writer.transport.get_write_buffer_size():
        await asyncio.sleep(0)
    print(await reader.readline())
asyncio.run(main())
"""
    roundtrip(PRELUDE + source)
    assert len(project.show()["steps"]) == len(heard) == 2


def test_descriptors_still_pass_while_recording(project):
    recorded = project.record("""
        import os, socket, threading
        listener = socket.create_server("pass.sock", family=socket.AF_UNIX)
        def send():
            with socket.socket(socket.AF_UNIX) as s:
                s.connect("pass.sock")
                socket.send_fds(s, [b"x"], [1])
        threading.Thread(target=send).start()
        print(len(socket.recv_fds(listener.accept()[0], 1, 1)[1]))
    """)
    assert recorded.stdout == "1\n" and "that passes descriptors" in recorded.stderr


def test_tls_that_the_program_does_itself_is_reported_and_then_refused(project, tls_world):
    recorded = project.record(f"""
        import anyio, ssl
        async def main():
            options = dict(ssl_context=ssl.create_default_context(), tls_standard_compatible=False)
            async with await anyio.connect_tcp("127.0.0.1", {tls_world.port}, **options) as stream:
                await stream.send(b"GET /random HTTP/1.0\\r\\n\\r\\n")
                print(await stream.receive(12))
        anyio.run(main)
    """)
    assert "200" in recorded.stdout and "that the program encrypts itself" in recorded.stderr
    assert "Refused: a socket connection" in project.replay().stderr and tls_world.hits == 1
