"""Probes for a port, and listeners. All are on loopback, or in the test's own folder."""

import pytest


def reproduces(project, source):
    recorded = project.record(source)
    assert recorded.code == 0 and "captured" not in recorded.stderr, recorded.stderr
    replayed = project.replay()
    assert (replayed.report["verdict"], replayed.stdout) == ("reproduced", recorded.stdout), replayed.stderr
    return recorded.stdout


def test_probes_and_blocking_listeners_replay(project):
    printed = reproduces(project, """
        import os, socket, socketserver, threading
        server = socket.create_server(("127.0.0.1", 0))
        address = server.getsockname()
        print(address)
        try:
            socket.socket().bind(address)
        except OSError as error:
            print(error.strerror)
        server.settimeout(0.01)
        try:
            server.accept()
        except TimeoutError:
            print("nobody")
        with socketserver.UnixStreamServer("control.sock", socketserver.BaseRequestHandler) as control:
            threading.Thread(target=control.serve_forever, args=[0.01]).start()
            print(os.path.exists("control.sock"))
            control.shutdown()
        os.unlink("control.sock")
        threading.Thread(target=socket.create_server(("127.0.0.1", 0)).accept, daemon=True).start()
    """)  # fmt: skip
    assert printed.splitlines()[1:] == ["Address already in use", "nobody", "True"]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_idle_servers_on_a_loop_replay(project, loop):
    printed = reproduces(project, f"""
        import asyncio, {loop}
        async def main():
            async with await asyncio.start_server(print, "localhost", 0) as server:
                async with await asyncio.start_unix_server(print, "control.sock") as control:
                    await asyncio.sleep(0.01)
                    print(server.sockets[0].getsockname(), control.sockets[0].getsockname(), server.is_serving())
        {loop}.run(main())
    """)  # fmt: skip
    assert printed.endswith("control.sock True\n")


def test_a_listener_that_is_called_is_reported_and_then_refused(project):
    recorded = project.record("""
        import socket, threading
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=socket.create_connection, args=[server.getsockname()]).start()
        server.accept()
    """)
    assert "agent.py:4: a server socket on 127.0.0.1" in recorded.stderr
    assert "Refused: a server socket" in project.replay().stderr
