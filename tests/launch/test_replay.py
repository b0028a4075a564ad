import os
import sys

import pytest

from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape.reader import read
from dejarun._tape.records import End, Fact
from dejarun._tape.writer import Writer

RANDOM = "import random; print(random.random())"
ASK = "import dejarun\nask = dejarun.boundary(lambda question: 42)\n"


def forge(project, *records, **fields):
    """Replace the project's tape with one of no steps, and these fields in its header."""
    header = read(project.tape).header | fields
    writer = Writer.create(project.tape, header, Redactor(Settings()))
    for record in (*records, End(0, 0)):
        writer.append(record)
    writer.close()


def assert_refused(result, words):
    assert (result.code, result.stdout) == (125, "")
    assert words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("words", [["../shop/agent.py"], ["-u", "{}/shop/agent.py"], ["-m", "tool"], ["-m", "kit"]])
def test_the_projects_own_code_replays_from_its_folder_after_a_move(project, words):
    for name in ("shop/agent.py", "work/tool.py", "work/kit/__main__.py"):
        project.write(name, f"import os; print(os.path.basename(os.getcwd())); {RANDOM}")
    words = [word.format(project.path) for word in words]
    recorded = project.dejarun("record", "-o", project.tape, "--", "python", *words, cwd="work")
    project.move()
    replayed = project.replay(env={"TMPDIR": project.outside})
    assert replayed.stdout == recorded.stdout and replayed.stdout.startswith("work\n")
    assert replayed.report.keys() >= {"verdict", "divergence", "live", "drift", "absorbed", "seal"}
    assert replayed.report["verdict"] == "reproduced"
    assert os.listdir(project.outside) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["sh", "-c", "echo ran"]},
        {"argv": ["python", "-c", "print('ran')"]},
        {"argv": ["python", "../outside/other.py"]},
        {"argv": ["python", "link.py"]},
        {"argv": ["python", "notes.txt"]},
        {"argv": ["python", ".venv/lib/site-packages/tool.py"]},
        {"argv": ["python", "-m", "this"]},
        {"argv": ["python", "-m", "pytest", "--version"]},
        {"argv": ["python", "-Wignore::this.Warning", "agent.py"]},
        {"argv": ["python", "-i", "agent.py"]},
        {"cwd": "../outside", "argv": ["python", "other.py"]},
        {"command": "agent.py"},
    ],
)
def test_any_other_recorded_command_needs_to_be_named(project, fields):
    project.record("print('ran')")
    (project.outside / "other.py").write_text("print('ran')")
    (project.path / "link.py").symlink_to(project.outside / "other.py")
    for name in ("notes.txt", ".venv/lib/site-packages/tool.py"):
        project.write(name, "print('ran')")
    forge(project, **fields)
    assert_refused(project.replay(), "-- CMD")


def test_the_recorded_interpreter_is_not_used(project):
    project.record("import sys; print(sys.executable, file=sys.stderr)")
    forge(project, command=["/elsewhere/python3", "agent.py"], argv=["/elsewhere/python3", "agent.py"])
    assert project.replay().stderr.startswith(sys.executable)


@pytest.mark.parametrize(
    "command",
    [["python", "-I", "agent.py"], ["echo", "ran"], ["sh", "-c", "echo ran; python -E agent.py"], ["no-such-program"]],
)
def test_a_command_without_the_hook_does_not_run(project, command):
    project.record("print('ran')")
    assert_refused(project.replay("--", *command), "dejarun: ")


def test_a_named_wrapper_replays_and_repeats_no_effect(project):
    project.write("agent.py", RANDOM)
    project.write("run.sh", "echo ran >> log\npython agent.py\n")
    recorded = project.dejarun("record", "-o", project.tape, "--", "sh", "run.sh")
    replayed = project.replay("--", "sh", "run.sh")
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)
    if replayed.report["seal"]["files"] == "kernel":
        assert (project.path / "log").read_text() == "ran\n"


def test_hash_seed_zone_and_encodings_are_restored(project):
    source = """
        import locale, sys, time
        print(hash("a"), time.ctime(1e9), time.tzname, locale.setlocale(locale.LC_ALL, ""), sys.stdout.encoding)
    """
    env = {"PYTHONHASHSEED": "random", "TZ": "Asia/Kolkata", "LC_ALL": "C", "PYTHONIOENCODING": "latin-1"}
    recorded = project.record(source, env=env)
    replayed = project.replay(env={"PYTHONHASHSEED": "5", "TZ": "America/Lima", "LC_ALL": "C.UTF-8"})
    assert replayed.stdout == recorded.stdout and "IST" in replayed.stdout


def test_the_machines_own_zone_is_restored(project):
    recorded = project.record("import time; print(time.ctime(1e9), time.tzname)")
    assert project.replay(env={"TZ": "Pacific/Chatham"}).stdout == recorded.stdout


def test_the_header_cannot_set_loader_variables_or_name_paths(project):
    project.record("import os; assert not {'LD_PRELOAD', 'LC_ALL'} & set(os.environ)")
    forge(project, locale={"variables": {"LD_PRELOAD": "x.so", "LC_ALL": "../x"}})
    assert project.replay().code == 0
    forge(project, timezone="../../x", timezone_rule=None)
    assert_refused(project.replay(), "time zone")
    forge(project, hash_seed="x")
    assert_refused(project.replay(), "hash seed")


def test_other_output_is_drift_when_a_package_or_the_command_changed(project):
    project.record("import sys; sys.argv[1:] and print('more')")
    assert project.replay("--", "python", "agent.py", "-v").report["verdict"] == "drifted"
    project.record("print('more')")
    sources = [Fact("source", path, digest) for path, digest in read(project.tape).facts["source"].items()]
    forge(project, *sources)
    assert project.replay().report["verdict"] == "diverged"
    forge(project, *sources, Fact("package", "requests", "0.1"))
    assert project.replay().report["verdict"] == "drifted"


@pytest.mark.parametrize(
    "edit",
    [
        "ask('other')",
        "import sys; sys.excepthook = lambda *_: print('Traceback', file=sys.stderr)\nask('other')",
        "import os\ntry: ask('other')\nfinally: os._exit(0)",
        "import os\ntry: ask('other')\nfinally: os.kill(os.getpid(), 9)",
        "while True:\n  try: ask('other')\n  except BaseException: pass",
        "import threading; threading.Thread(target=ask, args=['other']).start()",
        "import asyncio\nasync def f(): ask('other')\n"
        "async def main(): await asyncio.wait([asyncio.create_task(f())])\nasyncio.run(main())",
    ],
)
def test_a_divergence_sticks_and_is_told_without_a_traceback(project, edit):
    project.record(ASK + "ask('this')")
    project.write("agent.py", ASK + edit)
    replayed = project.replay()
    assert (replayed.code, replayed.report["divergence"]["step"]) == (123, 1)
    assert replayed.stderr.startswith("Replay diverged") and "Traceback" not in replayed.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [("raise SystemExit(3)", "raise SystemExit(4)"), ("{}[0]", "[][0]"), ("{}[0]", "exit(1)"), ("", "{}[0]")],
)
def test_another_ending_is_a_divergence(project, before, after):
    project.record(before)
    project.write("agent.py", after)
    replayed = project.replay()
    assert (replayed.code, replayed.report["verdict"]) == (123, "diverged")


def test_bad_tapes_and_reports_are_refused(project):
    assert_refused(project.replay(), "run.tape")
    assert_refused(project.dejarun("replay", "last"), "no tape")
    project.record(RANDOM)
    assert_refused(project.replay("--report", project.tape), "would destroy")
    assert_refused(project.replay("--report", "nowhere/report.json"), "no folder")
    whole = project.tape.read_bytes()
    for content in (b"", b"not a tape at all", whole[:-60] + bytes([whole[-60] ^ 1]) + whole[-59:]):
        project.tape.write_bytes(content)
        assert_refused(project.replay(), "run.tape")
