"""`pytest --dejarun=update` and `--dejarun=missing`, and a service's request as a test."""

import json
import re
import shlex
import sys

import pytest
from support.desk import Desk

import dejarun

PYTEST = (sys.executable, "-m", "pytest", "-q", "-rA", "-p", "no:cacheprovider", "-p", "dejarun._pytest_plugin")
TESTS = """
    import pytest
    from desk import handle
    from net import post

    @pytest.fixture(scope="module")
    def shift():
        return post("/audit", {"order": "open"})

    @pytest.mark.dejarun
    def test_refund(shift, tmp_path):
        (tmp_path / "order").write_text("A1")
        assert handle(f"{(tmp_path / 'order').read_text()} in {tmp_path}").startswith("R1")

    @pytest.mark.dejarun(set={"tool:refund": {"receipt": "R9"}}, loose=True)
    def test_set():
        assert handle("A1").startswith("R9")
"""
APPS = """
import asyncio, io, os, sys
from desk import handle

KEY = os.environ["OPENAI_API_KEY"]

def function(order):
    return {"said": handle(order)}

def wsgi(environ, start_response):
    said = handle(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])).decode())
    start_response("200 OK", [])
    return [said.encode()]

async def asgi(scope, receive, send):
    said = handle((await receive())["body"].decode())
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": said.encode()})
"""
SERVER = """
import asyncio, io, sys, wsgiref.util
import apps

kind, order = sys.argv[1:]
if kind == "function":
    apps.function(order)
elif kind == "wsgi":
    environ = {"REQUEST_METHOD": "POST", "CONTENT_LENGTH": str(len(order)), "wsgi.input": io.BytesIO(order.encode())}
    wsgiref.util.setup_testing_defaults(environ)
    list(apps.wsgi(environ, lambda *_: None))
else:
    async def receive():
        return {"type": "http.request", "body": order.encode()}
    async def send(message):
        pass
    scope = {"type": "http", "method": "POST", "path": "/", "headers": [], "query_string": b""}
    asyncio.run(apps.asgi(scope, receive, send))
"""


class Tests(Desk):
    __test__ = False

    def run(self, *words, live=False):
        """Returns the output, and the names of the tests that failed."""
        env = (self.project.live_env if live else {}) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = self.project.run(*PYTEST, *words, env=env)
        failed = set(re.findall(r"(?m)^(?:FAILED|ERROR) \S+::(\S+)", result.stdout))
        assert result.code == bool(failed), result.stdout + result.stderr
        return result.stdout, failed

    def follow(self, output, start, live=False):
        """Run the first command that is advised after `start`."""
        return self.run(*shlex.split(re.search(rf"{start} +pytest (.*?)(   \(|$)", output, re.M)[1]), live=live)

    def serve(self, kind, order):
        """Record one request, and give its tape to the tests."""
        self.project.write("apps.py", APPS), self.project.write("server.py", SERVER)
        command = ("record", "--each", f"apps:{kind}", "--", "python", "server.py", kind, order)
        self.project.dejarun(*command, env=self.project.live_env)
        (tape,) = self.project.path.glob(".dejarun/*.tape")
        (self.project.path / "tapes").mkdir(exist_ok=True)
        self.counts()
        return tape.rename(self.project.path / "tapes" / f"{order}.tape")

    def tapes(self):
        return {path.name: path.read_bytes() for path in self.project.path.glob("tapes/**/*.tape")}


@pytest.fixture
def tests(project, world):
    return Tests(project, world)


@pytest.mark.slow
def test_an_update_replaces_the_tapes_of_the_tests_that_pass(tests, project):
    project.write("test_desk.py", TESTS)
    tests.run("--dejarun=record", live=True), tests.counts()
    tapes, path = tests.tapes(), project.path / "tapes/test_desk/test_refund.tape"
    first = dejarun.open(path)
    assert not tests.run("--dejarun=update")[1] and tests.tapes() == tapes

    tests.edit("Be careful", "Take care")
    output, failed = tests.run()
    assert failed == {"test_refund"} and "--dejarun-loose test_desk.py::test_refund" in output
    assert not tests.follow(output, "Update it:", live=True)[1] and tests.counts() == (3, 0)
    second = dejarun.open(path)
    assert (second.replaces, second.parent, second.labels) == (first.id, None, first.labels)
    assert second.header["command"] == first.header["command"]

    tests.edit("Take care", "Be wary")
    assert "another prompt" in tests.run("--dejarun=update", "--dejarun-loose")[0]
    assert b"R9" not in json.dumps([s.to_json() for s in dejarun.open(path.with_name("test_set.tape")).steps]).encode()
    assert not tests.run()[1]

    tapes = tests.tapes()
    tests.edit("{result['receipt']}: ", "")
    assert tests.run("--dejarun=update", "-k", "refund")[1] == {"test_refund"} and tests.tapes() == tapes
    tests.edit('f"{reply', "f\"{result['receipt']}: {reply")
    tests.edit('post("/audit", {"order": order})', "pass")
    output, failed = tests.run("--dejarun=update", "-k", "refund")
    assert failed and "/audit" in output and tests.tapes() == tapes
    assert not tests.follow(output, "Accept it:")[1] and not tests.run()[1] and tests.counts() == (0, 0)


@pytest.mark.slow
def test_missing_records_only_what_has_no_tape(tests, project):
    test = "\n    @pytest.mark.dejarun\n    def test_{0}(shift):\n        assert handle('{0}').startswith('R1')\n"
    project.write("test_desk.py", TESTS + test.format("c"))
    tests.run("--dejarun=record", live=True), tests.counts()
    tapes = tests.tapes()
    project.write("test_desk.py", TESTS + test.format("b") + test.format("c"))
    assert "--dejarun=missing" in tests.run()[0]
    assert not tests.run("--dejarun=missing", live=True)[1]
    assert tests.counts() == (3, 3)  # with the fixture's write
    assert tests.tapes().items() > tapes.items() and not tests.run()[1] and tests.counts() == (0, 0)


@pytest.mark.parametrize("kind", ["asgi", "wsgi", "function"])
def test_a_request_runs_as_it_was_recorded(tests, project, world, kind):
    tests.serve(kind, "A1")
    said = 'response["said"]' if kind == "function" else 'response["body"]'
    project.write(
        "test_requests.py",
        f"""
        import urllib.request, pytest
        {"import apps" * (kind == "asgi")}

        @pytest.mark.dejarun("tapes/A1.tape")
        def test_refund(dejarun_request):
            assert dejarun_request.{said}.startswith("R1")
            assert [step.name for step in dejarun_request.steps if step.kind == "tool"] == ["check_stock", "refund"]

        @pytest.mark.dejarun("tapes/A1.tape", set={{"tool:refund": {{"receipt": "R9"}}}}, loose=True)
        def test_changes(dejarun_request):
            assert dejarun_request.{said}.startswith("R9")

        @pytest.mark.dejarun("tapes/A1.tape")
        def test_sealed(dejarun_request):
            urllib.request.urlopen("{world.url}/refund", b"{{}}")
        """,
    )
    output, failed = tests.run()
    assert failed == {"test_sealed"} and "the test's own code is sealed" in output and tests.counts() == (0, 0)


@pytest.mark.slow
def test_a_crash_fails_its_test_until_it_is_fixed_and_requests_are_updated(tests, project):
    crash, good = tests.serve("asgi", "declined"), tests.serve("asgi", "A1")
    project.write(
        "test_requests.py",
        """
        import pytest

        @pytest.mark.dejarun("tapes/declined.tape")
        def test_declined(dejarun_request):
            assert dejarun_request.status == 200
        """,
    )
    output, failed = tests.run()
    assert failed == {"test_declined"} and "KeyError" in output
    tests.edit("result['receipt']", "result.get('receipt', 'declined')")
    assert not tests.run()[1]

    first = dejarun.open(good)
    tests.edit("Be careful", "Take care")
    output, failed = tests.run()
    assert failed == {"test_declined", "replay"} and "Replay diverged at step 2" in output
    output, failed = tests.run("--dejarun=update", "--dejarun-allow=model", live=True)
    assert not failed and "updated tapes/A1.tape" in output and tests.counts() == (6, 0)
    second = dejarun.open(good)
    assert (second.replaces, second.header["command"]) == (first.id, first.header["command"])
    assert dejarun.open(crash).status == 200 and project.dejarun("test", "tapes").code == 0
