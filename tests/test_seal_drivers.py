"""A client's connection is taped if the run opens it. A replay refuses one that is older."""

import pytest
from support.other_servers import OtherServers

WS = "f\"ws://127.0.0.1:{os.environ['WS']}\""
GRPC = "f\"127.0.0.1:{os.environ['GRPC']}\""
SOCKET = "a socket connection to 127.0.0.1"
# What is imported, how to connect, how to use the connection `c`, and what that is called.
CLIENTS = {
    "grpc aio": (
        "grpc",
        f"grpc.aio.insecure_channel({GRPC})",
        "await c.unary_unary('/shop/One')(word)",
        "a gRPC call of /shop/One",
    ),
    "websockets": ("websockets", f"await websockets.connect({WS})", "await c.send(word) or await c.recv()", SOCKET),
    "smtp": ("smtplib", "smtplib.SMTP('127.0.0.1', int(os.environ['SMTP']), 'me')", "c.docmd(word.decode())", SOCKET),
    "streams": (
        "socket",
        "await asyncio.open_connection('127.0.0.1', int(os.environ['SMTP']))",
        "c[1].write(word + b'\\n') or await c[0].readuntil(word.upper())",
        SOCKET,
    ),
    "zmq": (
        "zmq",
        "(c := zmq.Context.instance().socket(zmq.REQ)).connect(f\"tcp://127.0.0.1:{os.environ['ZMQ']}\") and c",
        "c.send(word) or c.recv()",
        "a ZeroMQ socket at tcp://127.0.0.1",
    ),
}
CASES = [("grpc aio", "uvloop"), ("websockets", "uvloop"), ("smtp", "asyncio"), ("zmq", "asyncio")]


@pytest.fixture(scope="module")
def servers():
    with OtherServers() as servers:
        yield servers


def program(client, loop, main):
    imports, connect, use, _ = CLIENTS[client]
    return f"""
        import asyncio, contextlib, os, sys, dejarun, {loop}, {imports}
        stack, c = contextlib.ExitStack(), None
        async def say(word):
            global c
            if c is None:
                c = {connect}
            return {use}
        @dejarun.tool
        async def ask(word):
            return await say(word)
        async def main():
            {main}
            dejarun.tool(name="hang_up")(lambda: stack.close())()
        {loop}.run(main())
    """


@pytest.mark.parametrize(("client", "loop"), CASES)
def test_tools_that_share_a_connection_run_in_a_replay(project, roundtrip, servers, client, loop):
    servers.heard.clear()
    source = program(client, loop, "print(await ask(b'one'), await ask(b'two'))")
    recorded, replayed = roundtrip(source, env=servers.env)
    assert "TWO" in recorded.stdout and project.uncaptured() == []
    assert replayed.report["drift"] == [] and len(servers.heard) == 2


@pytest.mark.parametrize(("client", "loop"), [("streams", "uvloop"), ("zmq", "asyncio")])
def test_a_connection_from_before_a_block_is_refused_with_no_help_from_the_kernel(project, servers, client, loop):
    blocks = """with dejarun.record("empty.tape"): pass
            await say(b'before')
            with dejarun.record("block.tape"): await say(b'one')
            try:
                with dejarun.replay("block.tape"): await say(b'two')
            except dejarun.Divergence as error:
                print(error)"""
    servers.heard.clear()
    ran = project.python(program(client, loop, blocks), env=servers.env)
    assert f"Refused: {CLIENTS[client][3]}" in ran.stdout and len(servers.heard) == 2, ran.stderr
