"""`dejarun.ext` and the `adapters` setting. The adapter of docs/adapters.md runs from a package of its own."""

import ast
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
from support.service import rows

import dejarun
from dejarun import _settings, ext
from dejarun._tape.reader import read

PAGE = (Path(__file__).parent.parent / "docs/adapters.md").read_text()
BOUNDARIES = Path(dejarun.__file__).parent / "_boundaries"
DEJARUNS_SIDE = "http/common.py"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def install(project, name, source):
    """Make a package outside the project. Its folder is no `site-packages`, like that of an editable install."""
    (folder := project.outside / "packages" / name).mkdir(parents=True)
    (folder / "__init__.py").write_text(textwrap.dedent(source))
    project.env["PYTHONPATH"] = str(folder.parent)


def imports_of_dejarun(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "ext":
            yield f"dejarun.ext.{node.attr}"
        elif isinstance(node, ast.ImportFrom) and ast.unparse(node) == "from dejarun import ext":
            continue
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("dejarun"))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("dejarun")):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ["db", "http", "grpc", "zeromq.py", "keys.py"])
def test_an_adapter_imports_only_ext_and_its_own_package(part):
    files = [BOUNDARIES / part] if part.endswith(".py") else sorted((BOUNDARIES / part).rglob("*.py"))
    names = {name for file in files if file != BOUNDARIES / DEJARUNS_SIDE for name in imports_of_dejarun(file)}
    assert names and [n for n in names if not n.startswith(("dejarun.ext.", f"dejarun._boundaries.{part}."))] == []


@pytest.mark.parametrize("part", ["redis", "sqlite"])
def test_redis_and_sqlite_use_only_the_documented_names(part):
    names = {name for file in (BOUNDARIES / "db" / part).glob("*.py") for name in imports_of_dejarun(file)}
    others = {name for name in names if not name.startswith(f"dejarun._boundaries.db.{part}.")}
    assert others and others <= {f"dejarun.ext.{name}" for name in ext.__all__}


def test_the_page_has_every_name():
    from dejarun.ext import http

    cells = " ".join(re.findall(r"^\| (`.*?) \|", PAGE.partition("## Reference")[2], re.MULTILINE))
    assert set(re.findall(r"`(\w+)", cells)) == {*ext.__all__, *http.__all__}


def test_importing_patches_nothing(project):
    result = project.python("""
        import builtins, os, sys, time
        def seen():
            return [builtins.open, os.stat, time.time, *sys.meta_path]
        before = seen()
        import dejarun.ext
        print(before == seen(), [name for name in sys.modules if name.startswith(("dejarun._boundaries", "asyncio"))])
    """)
    assert result.stdout == "True []\n", result.stderr


@pytest.mark.parametrize("text", ['["a"]', '{ a.b = "c" }', '{ a = "c.py:x" }', '{ a = "" }', '{ "a-b" = "c" }'])
def test_a_malformed_setting_shows_the_right_form(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(f"[tool.dejarun]\nadapters = {text}\n")
    with pytest.raises(dejarun.DejarunError, match=r'adapters in .* such as \{ "pkg.client" = "my_adapter" \}'):
        _settings.load(tmp_path)


def test_the_variable_has_pairs(tmp_path, monkeypatch):
    monkeypatch.setenv("DEJARUN_ADAPTERS", "a.b=c, d = e")
    assert _settings.load(tmp_path).adapters == (("a.b", "c"), ("d", "e"))


# A library of the test's own, whose one effect is a line in a file outside the project.

LEDGER = """
    import os

    def post(amount, trace=None):
        with open(os.environ["LEDGER"], "a+") as file:
            print(amount, file=file)
            file.seek(0)
            return sum(map(int, file))

    class Account:
        @classmethod
        def opened(cls, amount):
            return post(amount)
"""
ADAPTER = """
    from dejarun import ext

    class Ledger(ext.Kind):
        name = "ledger"

        def match_key(self, request):
            return {"amount": request["amount"]}

    def install(module):
        @ext.patch_method(module, "post")
        def _(lane, real, amount, trace=None):
            call = Ledger().call(f"post {amount}", {"amount": amount, "trace": trace})
            return lane.cross(call, lambda: real(amount, trace))

        @ext.patch_method(module.Account, "opened")
        def _(lane, real, cls, amount):
            return cls.__name__, real(cls, amount)
"""
AGENT = """
    from ledger import Account, post
    class Savings(Account): ...
    print(post(5, trace="a"), Savings.opened(2))
"""


@pytest.fixture
def ledger(project):
    install(project, "ledger", LEDGER)
    project.env["LEDGER"] = path = project.outside / "ledger.txt"
    project.write("pyproject.toml", '[tool.dejarun]\nadapters = { ledger = "taping" }\n')
    project.write("taping.py", ADAPTER)
    return path


def test_an_adapter_in_the_project(project, ledger):
    project.write("bin/agent.py", AGENT)  # so the project is not on `sys.path`
    assert project.record("bin/agent.py").stdout == "5 ('Savings', 7)\n"
    first = project.show()["steps"][0]
    assert (first["kind"], first["name"], first["site"]) == ("call", "post 5", "bin/agent.py:3")
    assert "taping" not in repr(read(str(project.tape)).records)

    project.write("bin/agent.py", AGENT.replace('"a"', '"b"'))
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, "5 ('Savings', 7)\n"), replayed.stderr
    assert project.replay("--set", "1=40").stdout == "40 ('Savings', 7)\n"

    project.write("pyproject.toml", "")
    refused = project.replay()
    assert refused.code != 0 and refused.stdout == "" and "Traceback" not in refused.stderr
    assert 'adapters = { "ledger" = "ADAPTER_MODULE" }' in refused.stderr
    assert ledger.read_text() == "5\n2\n"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "the adapter taping for ledger is not installed, nor in the project. Install it"),
        ("", "has no function `install(module)`. Add one"),
        ("import no_such_thing", "failed to import: ModuleNotFoundError: No module named 'no_such_thing' (at "),
        ("def install(module):\n    module.post = None\n    module.nope", "failed in `install`: AttributeError"),
    ],
    ids=["missing", "no install", "bad import", "raises"],
)
def test_a_broken_adapter_costs_the_tape_and_stops_a_replay(project, ledger, source, said):
    assert project.record(AGENT).code == 0
    good = project.tape.read_bytes()
    (project.path / "taping.py").unlink() if source is None else project.write("taping.py", source)
    recorded = project.record(AGENT)
    assert recorded.stdout == "12 14\n" and said in recorded.stderr and "Traceback" not in recorded.stderr
    project.tape.write_bytes(good)
    replayed = project.replay()
    assert replayed.code != 0 and said in replayed.stderr
    assert ledger.read_text() == "5\n2\n" * 2


def test_a_misspelt_library_is_reported(project, ledger):
    recorded = project.record("import json", env={"DEJARUN_ADAPTERS": "legder=taping,json.nope=taping,ledger=taping"})
    assert sorted(what.partition(",")[0] for what in project.uncaptured()) == ["json.nope", "legder"]
    assert "correct `adapters`" in recorded.stderr


def test_blocks_reach_a_library_that_was_imported_before(project, ledger):
    result = project.python("""
        import dejarun
        from ledger import post
        for block in (dejarun.record, dejarun.replay):
            with block("block.tape"):
                print(post(5))
        print(post(1))
    """)
    assert result.stdout == "5\n5\n6\n", result.stderr


@pytest.mark.slow
def test_under_pytest(project, ledger):
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": "dejarun._pytest_plugin"}
    source = "import pytest, ledger\nTABLE = {'post': ledger.post}\n"
    project.write("test_it.py", source + "@pytest.mark.dejarun\ndef test_it():\n    assert TABLE['post'](5) == 5\n")
    for flags in (["--dejarun=record"], []):
        result = project.run(sys.executable, "-m", "pytest", *flags)
        assert result.code == 0, result.stdout
    (tape,) = project.path.rglob("*.tape")
    assert [step.name for step in dejarun.open(tape).steps] == ["post 5"] and ledger.read_text() == "5\n"


@pytest.mark.slow
def test_in_a_service(project, ledger):
    source = "import ledger\ndef handle(amount):\n    return ledger.post(amount)\nif __name__ == '__main__':\n"
    project.write("worker.py", source + "    print(handle(5), handle(2))\n")
    recorded = project.dejarun("record", "--each", "worker:handle", "--", sys.executable, "worker.py")
    assert recorded.stdout == "5 7\n", recorded.stderr
    found = rows(project)
    assert len(found) == 2
    for row in found:
        replayed = project.dejarun("replay", row["id"])
        assert replayed.code == 0 and "reproduced" in replayed.stderr, replayed.stderr
    project.write("pyproject.toml", "")
    assert "ADAPTER_MODULE" in project.dejarun("replay", found[0]["id"]).stderr
    assert ledger.read_text() == "5\n2\n"


# The page's adapter, with the real driver and a real server.

ASYNC_VISITS = """
    import asyncio, os
    import glide

    async def main():
        address = glide.NodeAddress("127.0.0.1", int(os.environ["VALKEY_PORT"]))
        credentials = glide.ServerCredentials(os.environ["VALKEY_PASSWORD"])
        client = await glide.GlideClient.create(glide.GlideClientConfiguration([address], credentials=credentials))
        name = (await client.get("name") or b"stranger").decode()
        print(name, "visit", await client.incr(f"visits:{name}"))
        await client.close()

    asyncio.run(main())
"""


@pytest.fixture
def valkey(project, redis_server):
    (adapter, program), (settings,) = blocks("python"), blocks("toml")
    install(project, "dejarun_glide", adapter)
    project.write("pyproject.toml", settings)
    project.write("visits.py", program)
    project.live_env |= {"VALKEY_PORT": redis_server.port, "VALKEY_PASSWORD": redis_server.password}
    return redis_server


def test_the_commands_of_the_page(project, valkey):
    for line in blocks("sh")[0].splitlines():
        result = project.dejarun(*shlex.split(line, comments=True)[1:], env=project.live_env)
        assert result.code == ("# 1" in line), f"{line}\n{result.stdout}\n{result.stderr}"
    assert "visits:Ada" in result.stdout and "visits:stranger" in result.stdout
    assert valkey.client.mget("visits:stranger", "visits:Ada") == [b"1", b"1"]

    project.write("pyproject.toml", "")
    assert "Incr visits:stranger" in project.dejarun("show", "run.tape").stdout
    assert "stranger" in project.dejarun("show", "run.tape", "--step", "2").stdout
    assert project.dejarun("export", "run.tape", "--format", "html", "-o", "run.html").code == 0
    assert project.dejarun("export", "run.tape", "--format", "jsonl", "-o", "run.jsonl").code == 0
    assert "visits:stranger" in (project.path / "run.jsonl").read_text()


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
def test_the_adapter_of_the_page(project, valkey, roundtrip, is_async):
    path = project.write("visits.py", ASYNC_VISITS) if is_async else project.path / "visits.py"
    recorded, _ = roundtrip("visits.py")
    assert recorded.stdout == "stranger visit 1\n" and project.uncaptured() == []
    steps = project.show()["steps"]
    assert [(step["kind"], step["name"]) for step in steps] == [("db", "Get name"), ("db", "Incr visits:stranger")]
    assert steps[0]["site"].startswith("visits.py:")
    assert valkey.password not in repr(read(str(project.tape)).records)

    assert project.replay("--set", "2=9").stdout == "stranger visit 9\n"
    misfit = project.replay("--set", "1=[3]")
    assert misfit.code != 0 and "Get gives a string or null" in misfit.stderr and "Traceback" not in misfit.stderr
    assert "placeholder for the password" in project.replay("--live", "db").stderr
    assert valkey.client.get("visits:stranger") == b"1"
    live = ("--live", "db", *["--allow", "file"] * is_async)  # that client makes a socket's file, to reach its core
    assert project.replay(*live, env=project.live_env).stdout == "stranger visit 2\n"

    path.write_text(path.read_text().replace("visits:", "calls:"))
    diverged = project.replay()
    assert diverged.report["verdict"] == "diverged" and "calls:stranger" in diverged.stderr
    assert valkey.client.keys() == [b"visits:stranger"]


def test_the_drivers_error_is_raised_again(project, valkey, roundtrip):
    valkey.client.set("visits:stranger", "many")
    _, replayed = roundtrip("visits.py", code=1)
    assert re.search(r"RequestError: .*not an integer", replayed.stderr)


SLIP = """
    import datetime, dejarun
    from dejarun import ext
    class Store(ext.Database):
        name = "store"
        def writes(self, request): return True
        def match_key(self, request): return request
    ext.here().cross(Store().call("put", {"key": 1}), lambda: None)
    print("went on")
"""


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("return True", "return request['oops']", "KeyError('oops')"),
        ("return request", "return request['oops']", "KeyError('oops')"),
        ('name = "store"', "", "needs a `name`"),
        ('{"key": 1}', '"key"', "must be a dictionary"),
        ('{"key": 1}', '{"key": datetime.date.max}', "values.dump"),
    ],
)
def test_a_slip_in_a_kind_is_named_and_costs_only_the_tape(project, old, new, said):
    assert project.record(SLIP).code == 0
    project.write("agent.py", SLIP.replace(old, new))
    replayed, recorded = project.replay(), project.record("agent.py")
    assert replayed.code == 123 and said in replayed.stderr
    assert recorded.stdout == "went on\n" and said in recorded.stderr and "was lost" in recorded.stderr


def test_writes_with_one_title_are_told_apart_by_their_requests(project):
    project.record(SLIP)
    first = project.tape.rename(project.tape.with_name("first.tape"))
    for source, same in ((SLIP, True), (SLIP.replace('"key": 1', '"key": 2'), None)):
        project.record(source)
        assert dejarun.diff(first, project.tape, "outcome").same is same
