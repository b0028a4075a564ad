import os
import re
import shutil
import signal
import sys

import pytest
from support.project import DEJARUN

from dejarun._tape.reader import read

PYTHON = sys.executable
RANDOM = "import random; print(random.random())"


def record(project, *command, **options):
    return project.dejarun("record", "-o", project.tape, "--", *command, **options)


def assert_refused(result, words):
    assert (result.code, result.stdout) == (125, "")
    assert words in result.stderr and "Traceback" not in result.stderr


def test_the_program_and_its_children_see_no_trace_of_the_hook(project):
    project.write("lib/sitecustomize.py", "import builtins; builtins.customized = True")
    source = """
        import os, subprocess, sys
        print(customized, sys.modules["sitecustomize"].__file__, sys.path, sorted(os.environ.items()), flush=True)
        subprocess.run([sys.executable, "-c", "import sys; print('dejarun' in sys.modules, sys.path)"])
    """
    env = {"PYTHONPATH": project.path / "lib", "LANG": "C"}
    assert project.record(source, env=env).stdout == project.python(source, env=env).stdout != ""


def test_the_store_labels_and_header(project):
    project.write("agent.py", "import dejarun, yaml, requests; dejarun.label(ticket=7); raise KeyError('lost')")
    assert project.dejarun("record", "--label", "team=a=b", "--", "python", "agent.py").code == 1

    [path] = (project.path / ".dejarun").glob("*.tape")
    tape = read(path)
    assert (tape.header["labels"], tape.facts["label"]) == ({"team": "a=b"}, {"ticket": "7"})
    assert (tape.header["command"], tape.header["cwd"]) == (["python", "agent.py"], ".")
    assert tape.facts["outcome"]["exception"].items() >= {"type": "KeyError", "message": "'lost'"}.items()
    assert {"pyyaml", "requests"} <= tape.facts["package"].keys() and "openai" not in tape.facts["package"]
    assert tape.end.exit_code == 1
    for name in ("last", tape.header["id"][:-2]):
        replayed = project.dejarun("replay", name)
        assert replayed.code == 1 and "reproduced" in replayed.stderr


def test_the_run_lasts_through_threads_and_exit_handlers(roundtrip):
    recorded, _ = roundtrip("""
        import atexit, random, threading
        atexit.register(lambda: print("exit", random.random()))
        def late():
            threading.main_thread().join()
            print("thread", random.random())
        threading.Thread(target=late).start()
    """)
    assert recorded.stdout.split()[::2] == ["thread", "exit"]


def test_os_exit_ends_the_run_in_order(roundtrip):
    recorded, _ = roundtrip("import os, random; print(random.random(), flush=True); os._exit(7)", code=7)
    assert 0 <= float(recorded.stdout) < 1


def test_exec_ends_the_run_and_is_not_replayed(project):
    recorded = project.record("""
        import os
        try:
            os.execvp("no-such-program", ["x"])
        except FileNotFoundError:
            os.execvp("echo", ["echo", "replaced"])
    """)
    assert recorded.stdout == "replaced\n" and "agent.py:5" in recorded.stderr and read(project.tape).complete
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (123, "")


def test_a_killed_program_leaves_an_incomplete_tape(project):
    recorded = project.record("import dejarun, os; dejarun.note('before'); os.kill(os.getpid(), 9)")
    assert recorded.code == -signal.SIGKILL and "incomplete" in recorded.stderr
    assert not read(project.tape).complete
    assert project.replay().code == 123


def test_only_the_first_python_of_a_shell_command_is_the_run(project):
    project.write("agent.py", RANDOM)
    recorded = record(project, "sh", "-c", "python agent.py; python -c 'print(2)'")
    assert recorded.code == 0 and recorded.stdout.endswith("\n2\n")
    assert "a second Python process" in recorded.stderr and read(project.tape).facts["uncaptured"]


def test_uv_run(project):
    project.write("agent.py", RANDOM)
    uv = shutil.which("uv", path=project.env["PATH"])
    env = {"HOME": os.environ["HOME"], "UV_CACHE_DIR": project.outside}
    recorded = record(project, uv, "run", "--offline", "--no-project", "--python", PYTHON, "agent.py", env=env)
    assert recorded.code == 0, recorded.stderr
    assert project.replay().stdout == recorded.stdout


def test_an_interpreter_without_dejarun_borrows_it(project):
    project.run(PYTHON, "-m", "venv", "--without-pip", project.outside)
    project.write("agent.py", RANDOM)
    recorded = record(project, project.outside / "bin/python", "agent.py")
    assert recorded.code == 0, recorded.stderr
    assert project.replay().stdout == recorded.stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["python", "-I", "agent.py"], "-I"),
        (["python", "-uE", "agent.py"], "-E"),
        (["python", "-S", "agent.py"], "-S"),
        (["python", "missing.py"], "no such file"),
        (["python", "-m", "missing"], "did not start"),
        (["no-such-program"], "no such command"),
        (["./agent.py"], "Permission denied"),
        (["true"], "nothing was recorded"),
        (["sh", "-c", "PYTHONPATH= python agent.py >/dev/null"], "nothing was recorded"),
        ([], "no command"),
    ],
)
def test_a_command_that_cannot_be_recorded_leaves_the_earlier_tape(project, command, words):
    project.record(RANDOM)
    earlier = project.tape.read_bytes()
    assert_refused(record(project, *command), words)
    assert project.tape.read_bytes() == earlier and not list(project.tape.parent.glob("*.old"))


def test_replacing_a_tape_is_said(project):
    assert "replacing the" not in project.record(RANDOM).stderr
    second = project.record(RANDOM)
    assert "replacing the tape" in second.stderr and not list(project.tape.parent.glob("*.old"))
    assert project.replay().stdout == second.stdout


@pytest.mark.parametrize(
    ("output", "words"),
    [("nowhere/x.tape", "no folder"), (".", "is a folder"), ("agent.py", "not a tape")],
)
def test_an_unusable_output_is_refused_before_the_program_runs(project, output, words):
    project.write("agent.py", RANDOM)
    assert_refused(project.dejarun("record", "-o", output, "--", "python", "agent.py"), words)
    assert (project.path / "agent.py").read_text() == RANDOM


SERVED = "def handle():\n    print('served')\nif __name__ == '__main__':\n    handle()\n    handle()\n"


@pytest.mark.parametrize("flags", [(), ("--each", "worker:handle")])
@pytest.mark.parametrize("store", ["full", "cannot be made"])
def test_a_store_that_takes_nothing_costs_the_tape_alone(project, flags, store):
    project.write("worker.py", SERVED)
    folder = project.outside if store == "full" else project.path / "worker.py" / "store"
    command = (*DEJARUN, "record", *flags, "--", "python", "worker.py")
    env = {"DEJARUN_STORE": folder, "PYTHONDONTWRITEBYTECODE": 1}
    if store == "full":
        project.write("worker.py", "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))\n" + SERVED)
    done = project.run(*command, env=env)
    assert (done.code, done.stdout) == (0, "served\n" * 2), done.stderr
    assert len(re.findall(r"was lost|tapes lost: [A-Z]", done.stderr)) == 1
    assert not flags or not list(project.outside.glob("*.tape"))


def test_a_second_recording_to_one_path_is_refused_and_harms_nothing(project):
    project.write("agent.py", "import sys\nprint(sys.argv[1], flush=True)\ninput()\n")
    first = project.start(*DEJARUN, "record", "-o", project.tape, "--", "python", "agent.py", "A")
    assert first.stdout.readline() == b"A\n"
    assert_refused(project.record("agent.py", "B"), "another recording is writing")
    block = project.run("python", "-c", f"import dejarun\nwith dejarun.record({str(project.tape)!r}):\n    print('C')")
    assert block.stdout == "C\n" and "another recording is writing" in block.stderr
    first.communicate(b"\n")
    assert project.replay().stdout == "A\n" and sorted(project.tape.parent.glob("*.tape*")) == [project.tape]


def test_a_full_disk_costs_the_tape_and_not_the_program(project):
    recorded = project.record("""
        import dejarun, os, resource, sys
        sys.dont_write_bytecode = True  # the limit would cut a module's cache short, and break every later import of it
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        fetch = dejarun.boundary(lambda: os.urandom(5000))
        print(sum(len(fetch()) for _ in range(10)))
    """)
    assert (recorded.code, recorded.stdout) == (0, "50000\n")
    assert "was lost" in recorded.stderr and "Traceback" not in recorded.stderr


def test_the_demo(project):
    result = project.dejarun("demo", env={"TMPDIR": project.outside})
    assert result.code == 0, result.stderr
    assert "First changed decision: step 3" in result.stdout and "Step 3 doomed the run" in result.stdout
    crashes = [line for line in result.stdout.splitlines() if "ValueError:" in line]
    assert len(crashes) == 4 and len(set(crashes)) == 1 and "stand-in" in result.stdout
    (kept,) = project.outside.iterdir()
    assert result.stdout.endswith(f"cd {kept} && dejarun view last\n")
    assert project.dejarun("show", "last", cwd=kept).code == 0
    assert os.listdir(project.path) == ["pyproject.toml"]
