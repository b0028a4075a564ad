"""A library that has changed under its boundary never goes live unnoticed."""

import pytest

FETCH = """
import os, socket, urllib.parse

def get():
    url = urllib.parse.urlsplit(os.environ["WORLD_URL"])
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(b"GET /random HTTP/1.0\\r\\n\\r\\n")
        return connection.makefile().read()
"""
OLD_NAMES = """
class SyncByteStream: pass
class AsyncByteStream: pass
class HTTPTransport:
    def handle_request(self, request): pass
class AsyncHTTPTransport:
    async def handle_async_request(self, request): pass
    async def aclose(self): pass
    async def __aexit__(self): pass
"""


@pytest.mark.parametrize("library", ["httpx", "redis", "psycopg", "psycopg2", "asyncpg"])
def test_one_that_cannot_be_patched_costs_the_tape_and_not_the_run(project, library):
    project.write(f"{library}.py", FETCH)
    recorded = project.record(f"import {library}\nprint({library}.get())")
    assert recorded.code == 0 and "value" in recorded.stdout
    assert f"this version of {library} cannot be intercepted" in recorded.stderr


def test_one_that_goes_around_the_patch_is_reported_and_sealed(project, world):
    project.write("httpx.py", FETCH + OLD_NAMES)
    assert "Not captured" in project.record("import httpx\nprint(httpx.get())").stderr
    hits = world.hits
    assert project.replay().code == 123 and world.hits == hits
