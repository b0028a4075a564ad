"""A warm parent must give the results that new processes give."""

import json
import sys

import pytest

DRIVER = """
import json, sys
from dejarun._experiments.suite.trial import Runner
from dejarun._launch.unattended import TimedOut

with Runner(timeout=float(sys.argv[1])) as runner:
    verdicts = []
    for tape in sys.argv[2:]:
        try:
            verdicts.append(runner.run(tape, [], {}, tape + ".new").report["verdict"])
        except TimedOut:
            verdicts.append("timed out")
    print(json.dumps([verdicts, runner.forked]))
"""


@pytest.fixture
def library(project):
    """A library that reads a setting as it is imported, and has state."""
    folder = project.outside / "site-packages"
    folder.mkdir()
    (folder / "lib.py").write_text("import os\nLIMIT = os.environ.get('LIB_LIMIT', '10')\nseen = []\n")
    project.env["PYTHONPATH"] = str(folder)


def record(project, name, *args, **env):
    command = ("record", "-o", name, "--", sys.executable, "agent.py", *args)
    assert project.dejarun(*command, env=project.live_env | env).code == 0
    return name


def suite(project, *tapes, timeout=60):
    done = project.run(sys.executable, "-c", DRIVER, timeout, *tapes)
    assert done.code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_nothing_leaks_from_one_tape_to_the_next(project, library):
    project.write("settings.py", "import os, time\nWHO, AT = os.environ['WHO'], time.time()\n")
    source = """
        import os, random, sys, urllib.request, lib, settings
        lib.seen.append(sys.argv[1:])
        print(lib.seen, settings.WHO, settings.AT, random.random(), {"a", "b", "c"})
        print(urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read())
        """
    project.write("agent.py", source)
    tapes = [record(project, f"{n}.tape", *"ab"[:n], WHO=f"user{n}") for n in range(3)]

    assert suite(project, *tapes) == [["reproduced"] * 3, 2]
    assert project.dejarun("replay", "2.tape.new").code == 0


def test_a_setting_read_at_import_gets_a_parent_of_its_own(project, library):
    project.write("agent.py", "import lib\nprint(lib.LIMIT)\n")
    ten, five = record(project, "ten.tape"), record(project, "five.tape", LIB_LIMIT="5")

    assert suite(project, ten, five, ten, five) == [["reproduced"] * 4, 2]


def test_an_edit_that_a_preloaded_library_would_hide_is_seen(project, library):
    source = "import os, sys\nif sys.argv[1:]:\n    {}\nimport lib\nprint(lib.LIMIT)\n"
    project.write("agent.py", source.format("pass"))
    plain, other = record(project, "plain.tape"), record(project, "other.tape", "other")
    project.write("agent.py", source.format("os.environ['LIB_LIMIT'] = '3'"))

    assert suite(project, plain, plain, other) == [["reproduced", "reproduced", "drifted"], 1]


@pytest.mark.parametrize(
    "imported, use", [("import urllib.robotparser", "urllib.robotparser.__name__"), ("import plugin", "lib.seen")]
)
def test_an_import_that_only_another_tape_makes_is_missed(project, library, imported, use):
    (project.outside / "site-packages/plugin.py").write_text("import lib\nlib.seen.append('plugin')\n")
    source = f"import sys, urllib, lib\nif sys.argv[1:]:\n    {{}}\nelse:\n    {imported}\nprint({use})\n"
    project.write("agent.py", source.format(imported))
    plain, other = record(project, "plain.tape"), record(project, "other.tape", "other")
    project.write("agent.py", source.format("pass"))

    verdicts, forked = suite(project, plain, plain, other)

    assert verdicts[:2] == ["reproduced"] * 2 and verdicts[2] != "reproduced" and forked == 1


def test_a_preloaded_package_is_imported_in_any_way(project, library):
    source = """
        import importlib, importlib.util, pkgutil
        from xml.dom.minidom import parseString
        from email import generator
        print(importlib.util.find_spec("lib").origin, importlib.import_module("lib").__spec__.name)
        print(len(pkgutil.get_data("sqlite3", "dump.py")), generator.__name__, parseString("<a/>").toxml())
        """
    project.write("agent.py", source)

    assert suite(project, *[record(project, "a.tape")] * 3) == [["reproduced"] * 3, 2]


def test_a_tape_that_hangs_is_timed_out_and_the_next_one_runs(project):
    project.write("agent.py", "import sys\n")
    plain, other = record(project, "plain.tape"), record(project, "other.tape", "hang")
    project.write("agent.py", "import sys\nwhile sys.argv[1:]:\n    pass\n")

    assert suite(project, plain, other, plain, timeout=4)[0] == ["reproduced", "timed out", "reproduced"]


def test_requests_are_forked_though_a_library_reads_the_machine_as_it_is_imported(project, library):
    (project.outside / "site-packages/lib.py").write_text("STAT = open('/proc/stat').read()\n")  # as psutil does
    project.write("app.py", "import lib\ndef handle(n):\n    return n\n")
    project.write("main.py", "import app\napp.handle(1), app.handle(2)\n")
    assert project.dejarun("record", "--each", "app:handle", "--", sys.executable, "main.py").code == 0

    assert suite(project, *(project.path / ".dejarun").glob("*.tape")) == [["reproduced"] * 2, 1]
