"""Sockets that raise no audit event. Each is aimed at the test's own loopback world or temporary folder."""

import pytest


@pytest.mark.parametrize(
    ("attempt", "what"),
    [
        ("create_datagram_endpoint(asyncio.Protocol, remote_addr=('127.0.0.1', {port}))", "a socket connection"),
        ("sock_connect(socket.socket(type=socket.SOCK_DGRAM), ('127.0.0.1', {port}))", "a socket connection to 127"),
    ],
)
def test_uvloop_is_reported_and_then_refused(project, world, attempt, what):
    recorded = project.record(f"""
        import asyncio, socket, uvloop
        async def main():
            try:
                await asyncio.get_running_loop().{attempt.format(port=world.port)}
            except OSError:
                pass
        uvloop.run(main())
    """)
    assert recorded.code == 0 and f"agent.py:4: {what}" in recorded.stderr
    replayed = project.replay()
    assert replayed.code == 123 and f"Refused: {what}" in replayed.stderr


def test_a_boundary_in_no_module_is_reported(project):
    project.write("pyproject.toml", '[tool.dejarun]\nboundaries = ["nope:f", "shop.nope:f", "shop.mail:send"]')
    project.write("shop/__init__.py", "raise SystemExit")
    project.write("shop/mail.py", "def send(): pass")
    said = project.record("pass").stderr
    assert said.count("there is no such module") == 2 and "shop.mail" not in said
