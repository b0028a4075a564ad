import os
import pty
import sys
from contextlib import suppress
from textwrap import dedent

import pytest
from support.project import DEJARUN

HEAD = """
import os, select, selectors, signal, subprocess, sys, threading, time
from subprocess import DEVNULL, PIPE, STDOUT, Popen, run
RANDOM = "od -An -N6 -tx1 /dev/urandom"
"""


def program(body):
    return HEAD + dedent(body)


CASES = {
    "run": """
        command = f"cat; {RANDOM}; {RANDOM} >&2; exit 3"
        done = run(command, shell=True, input="é\\n" * 50000, capture_output=True, text=True)
        print(len(done.stdout), done.stdout[-20:], done.stderr, done.returncode)
        print(subprocess.check_output(RANDOM.split()), subprocess.getoutput(RANDOM), os.popen(RANDOM).read())
        print(run(RANDOM, shell=True, stdout=DEVNULL, stdin=DEVNULL).returncode, os.system(f"{RANDOM}; exit 2"))
    """,
    "timeout": """
        child = Popen(f"{RANDOM}; exec sleep 60", shell=True, stdout=PIPE, stderr=PIPE)
        select.select([child.stdout], [], [])
        try:
            child.communicate(timeout=0.1)
        except subprocess.TimeoutExpired as error:
            print(error, error.output)
        try:
            child.wait(0.01)
        except subprocess.TimeoutExpired as error:
            print(error)
        child.kill()
        print(child.communicate(), child.returncode)
    """,
    "polling": """
        child, polls = Popen(["sleep", "0.1"]), 0
        while child.poll() is None:
            polls += 1
            time.sleep(0.005)
        print(polls, child.pid, child.returncode)
    """,
    "signals": """
        child = Popen(["sleep", "60"], start_new_session=True)
        os.kill(child.pid, 0)
        print(os.sched_getscheduler(child.pid), os.getsid(child.pid), os.getpriority(os.PRIO_PROCESS, child.pid))
        os.killpg(os.getpgid(child.pid), signal.SIGTERM)
        print(os.waitpid(child.pid, 0))
        try:
            os.kill(child.pid, 0)
        except ProcessLookupError:
            print("gone", child.wait())
    """,
    "conversation": """
        command = f"while read x; do echo $x $({RANDOM}); done"
        with Popen(command, shell=True, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as child:
            for word in "abc":
                child.stdin.write(word + "\\n")
                print(child.stdout.readline())
    """,
    "threads": """
        child = Popen(f"for i in 1 2 3 4 5; do {RANDOM}; {RANDOM} >&2; done", shell=True, stdout=PIPE, stderr=PIPE)
        pipes = child.stdout, child.stderr
        threads = [threading.Thread(target=lambda f=f: [print(line) for line in f]) for f in pipes]
        threads.append(threading.Thread(target=lambda: print(child.wait())))
        for thread in threads:
            thread.start()
        print(child.poll(), child.wait())
    """,
    "selectors": """
        child = Popen(f"for i in 1 2 3; do {RANDOM}; {RANDOM} >&2; done", shell=True, stdout=PIPE, stderr=PIPE)
        poller = select.poll()
        poller.register(child.stdout)
        print(len(poller.poll()))
        with selectors.DefaultSelector() as selector:
            selector.register(child.stdout, selectors.EVENT_READ, "out")
            selector.register(child.stderr, selectors.EVENT_READ, "err")
            while selector.get_map():
                for key, _ in selector.select():
                    print(key.data, data := os.read(key.fd, 7))
                    if not data:
                        selector.unregister(key.fd)
        child.wait()
    """,
    "pipeline": """
        first = Popen(RANDOM.split(), stdout=PIPE)
        second = Popen(["tr", "a-f", "A-F"], stdin=first.stdout, stdout=PIPE)
        first.stdout.close()
        print(second.communicate(), first.wait())
    """,
    "file": """
        with open("log.txt", "w+") as log:
            run(RANDOM.split(), stdout=log, stderr=STDOUT)
            log.seek(0)
            print(log.read())
        print(open("log.txt").read())
    """,
    "errors": """
        import shutil
        print(shutil.which("sh"), shutil.which("no-such-program"))
        for options in ({"args": ["no-such-program"]}, {"args": ["true"], "cwd": "nowhere"}):
            try:
                run(**options, capture_output=True)
            except FileNotFoundError as error:
                print(error, error.filename)
        child = Popen(["true"], stdin=PIPE, bufsize=0)
        child.wait()
        try:
            child.stdin.write(b"late")
        except BrokenPipeError as error:
            print(error)
    """,
    "inherited": """
        print("flushed", flush=True)
        print("held in the buffer")
        run(RANDOM.split())
        child = Popen(f"for i in 1 2 3 4 5 6; do {RANDOM}; sleep 0.01; done", shell=True)
        for i in range(6):
            print(i, flush=True)
            time.sleep(0.01)
        child.wait()
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_replays(roundtrip, case):
    recorded, _ = roundtrip(program(CASES[case]))
    assert recorded.code == 0, recorded.stderr
    assert recorded.stdout
    assert "Traceback" not in recorded.stderr


def test_a_replay_starts_nothing_and_moves(roundtrip, project):
    ledger = project.outside / "ledger"
    source = program(f'run([sys.executable, \'-c\', \'open("{ledger}", "a").write("x")\', __file__], check=True)')
    roundtrip(source, between=project.move)
    assert ledger.read_text() == "x"


@pytest.mark.parametrize(("old", "new"), [("-c", "-l"), ("hello", "goodbye"), ("fast", "slow")])
def test_another_argument_input_or_variable_diverges(project, old, new):
    source = program("run(['wc', '-c'], input=b'hello', env={**os.environ, 'MODE': 'fast'}, capture_output=True)")
    project.record(source, env={"UNRELATED": "not for the tape"})
    assert project.show()["steps"][0]["request"]["env"] == {"MODE": "fast"}
    assert project.replay().code == 0
    project.write("agent.py", source.replace(old, new))
    replayed = project.replay()
    assert replayed.code == 123
    assert new in replayed.stderr


def test_an_edited_child_script_is_drift(project):
    project.write("helper.py", "WORD = 'one'")
    project.write("child.py", "import helper\nprint(helper.WORD)")
    project.record(program("run([sys.executable, 'child.py'])"))
    project.write("helper.py", "WORD = 'two'")
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == ("one\n", "drifted")
    assert "helper.py" in replayed.report["drift"][0]["message"]


def test_housekeeping_has_no_number_and_may_be_missing(project):
    project.record("import platform\nplatform.processor()")
    assert not [step for step in project.show()["steps"] if step["kind"] == "process"]
    project.record("import platform")
    project.write("agent.py", "import platform\nprint(repr(platform.processor()))")
    assert project.replay().stdout == "''\n"


def test_a_copy_of_a_descriptor_is_reported(project):
    project.record(program("r, w = os.pipe()\nrun(['echo'], stdout=os.dup(w))\nprint(os.read(r, 9))"))
    assert "gave to a child" in project.show()["uncaptured"][0]["what"]
    assert project.replay().code == 123


def test_a_background_child_outlives_the_recording(project):
    os.mkfifo(gate := project.outside / "gate")
    project.write("agent.py", program(f"Popen('read x < {gate}; echo late $x', shell=True)"))
    recording = project.start(*DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py")
    assert recording.wait(60) == 0
    gate.write_text("word\n")
    assert recording.stdout.read() == b"late word\n"


def test_a_child_still_sees_a_terminal(project):
    project.write("agent.py", program("print('before')\nrun('test -t 1 && echo terminal', shell=True)\nprint('after')"))
    outer, inner = pty.openpty()
    recording = project.start(*DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py", stdout=inner)
    os.close(inner)
    seen = b""
    with suppress(OSError), open(outer, "rb", buffering=0) as terminal:
        while piece := terminal.read(100):
            seen += piece
    assert recording.wait() == 0
    assert seen == b"before\r\nterminal\r\nafter\r\n"
    replayed = project.replay()
    assert replayed.stdout == "before\nterminal\nafter\n", replayed.stderr
