"""A library that has changed under its boundary never goes live unnoticed."""

import re
from pathlib import Path

import pytest
from packaging.version import Version

from dejarun._patching.versions import OLDEST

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
    def __exit__(self): pass
class AsyncHTTPTransport:
    async def handle_async_request(self, request): pass
    async def aclose(self): pass
    async def __aexit__(self): pass
"""


@pytest.mark.parametrize("library", ["httpx", "redis", "psycopg", "psycopg2", "asyncpg", "pycurl"])
def test_one_that_cannot_be_patched_costs_the_tape_and_not_the_run(project, library):
    project.write(f"{library}.py", FETCH)
    recorded = project.record(f"import {library}\nprint({library}.get())")
    assert recorded.code == 0 and "value" in recorded.stdout
    assert f"this version of {library} cannot be intercepted" in recorded.stderr


def test_one_that_goes_around_the_patch_is_recorded_at_its_socket(project, roundtrip):
    project.write("httpx.py", FETCH + OLD_NAMES)
    roundtrip("import httpx\nprint(httpx.get())")
    assert [step["name"] for step in project.show()["steps"]] == ["http GET /random"]


def test_an_older_one_is_named_and_left_alone(project):
    project.write("httpx.py", f"__version__ = '0.22.0'\n{OLD_NAMES}")
    recorded = project.record("import httpx\nprint(hasattr(httpx.HTTPTransport.handle_request, '__wrapped__'))")
    assert (recorded.code, recorded.stdout) == (0, "False\n")
    assert "httpx cannot be intercepted: it is 0.22.0, and dejarun needs 0.23 or later" in recorded.stderr
    assert project.replay().code == 123


# psycopg, as a release that has renamed one of the last things to be patched
RENAMING = """
import importlib.machinery, os
run = importlib.machinery.SourceFileLoader.exec_module
def exec_module(loader, module):
    run(loader, module)
    if module.__name__ == "psycopg":
        del module.AsyncCopy
importlib.machinery.SourceFileLoader.exec_module = exec_module
def ask():
    import psycopg
    with psycopg.connect(os.environ["DATABASE_URL"]) as db, db.transaction():
        return db.execute("select nextval('item_id_seq')").fetchone()[0], hasattr(db, "_dejarun_session")
"""


def test_half_of_a_boundary_is_taken_back(project, shop):
    recorded = project.record(f"{RENAMING}print(ask())")
    assert (recorded.code, recorded.stdout) == (0, "(4, False)\n") and "AsyncCopy" in recorded.stderr


def test_one_that_is_imported_outside_any_run_costs_the_later_ones(project, shop):
    ran = project.python(
        f"""{RENAMING}
import dejarun
with dejarun.record("first.tape"):
    pass
print(ask())
with dejarun.record("second.tape"):
    print(ask())
try:
    with dejarun.replay("first.tape"):
        ask()
except dejarun.Divergence as error:
    print("AsyncCopy" in str(error), ask())
"""
    )
    assert ran.stdout == "(4, False)\n(5, False)\nTrue (6, False)\n", ran.stderr
    assert "second.tape was lost: this version of psycopg" in ran.stderr


def test_a_replay_that_swallows_the_refusal_cannot_import_it_again(project, shop):
    ran = project.python(
        f"""{RENAMING}
import contextlib, dejarun, sys
with dejarun.record("run.tape"):
    pass
with contextlib.suppress(dejarun.Divergence), dejarun.replay("run.tape"):
    for _ in range(2):
        with contextlib.suppress(BaseException):
            print(ask())
        for name in [name for name in sys.modules if name.startswith("psycopg.")]:
            del sys.modules[name]
"""
    )
    assert (ran.code, ran.stdout) == (0, ""), ran.stderr
    assert shop.query("select last_value from item_id_seq") == [(3,)]


def test_one_that_only_the_live_side_imports_does_not_fail_it(project, shop):
    recorded = project.record(f"{RENAMING}import dejarun\nprint(dejarun.boundary(ask)())")
    assert (recorded.code, recorded.stdout) == (0, "(4, False)\n") and "was lost" in recorded.stderr


def test_the_docs_the_pins_and_the_code_name_the_same_versions():
    root = Path(__file__).parents[2]

    def versions(pattern, text):
        found = re.findall(pattern, text, re.MULTILINE)
        return {name.replace("-", "_"): Version(number) for name, number in found}

    table = (root / "docs/capture.md").read_text()
    pins = versions(r"^([\w-]+?)(?:-binary|\[.*\])?==(.*)", (root / "scripts/oldest.txt").read_text())
    claimed = versions(r"^\| `(\w+)` \| ([\d.]+) \|", table)
    bounds = versions(r'"([\w-]+)>=([\d.]+)"', (root / "pyproject.toml").read_text())
    del bounds["genai_prices"]  # it cannot be installed beside the oldest httpx and anyio
    enforced = {name: Version(number) for name, number in OLDEST.items()}
    assert bounds and (claimed | bounds).items() <= pins.items() and enforced.items() <= claimed.items()
    assert versions(r"^\| `(\w+)` \| ([\d.]+) \| refused", table).keys() == enforced.keys() - {"anyio"}
