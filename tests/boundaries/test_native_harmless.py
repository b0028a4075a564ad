"""The watcher of native code needs no privilege, and never harms the run that it watches."""

import os
import shutil
import sys
import time

import pytest
from support.project import DEJARUN

START = "import io, os, sys\nio.FileIO(__file__).close()\n"  # this starts the watcher


def record_unprivileged(project, source):
    """Root gives up every capability, which is all that sets it apart for a filter."""
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("setpriv is not on PATH")
    prefix = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()
    project.write("agent.py", source)
    recorded = project.run(*prefix, *DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py")
    return recorded, lambda: project.run(*prefix, *DEJARUN, "replay", project.tape)


def test_it_works_without_privileges(project):
    (limit := project.outside / "limit").write_text("approve")
    recorded, replay = record_unprivileged(project, START + f"print(io.FileIO({str(limit)!r}).read())")
    limit.unlink()
    replayed = replay()
    assert recorded.stdout == replayed.stdout == "b'approve'\n" and "reproduced" in replayed.stderr


@pytest.mark.parametrize(
    "start",
    [
        "import subprocess; subprocess.run(words)",
        "os.system(' '.join(words))",
        "os.waitpid(os.posix_spawnp(words[0], words, os.environ), 0)",
        "import pexpect; print(pexpect.run(' '.join(words)).decode().replace('\\r', ''), end='')",
        "import asyncio\nasync def main(): await (await asyncio.create_subprocess_exec(*words)).wait()\n"
        "asyncio.run(main())",
        "import asyncio, uvloop\nasync def main(): await (await asyncio.create_subprocess_exec(*words)).wait()\n"
        "uvloop.run(main())",
        "os.execvp(words[0], words)",
    ],
    ids=["subprocess", "system", "posix_spawn", "pexpect", "asyncio", "uvloop", "exec"],
)
def test_a_child_inherits_no_filter_so_that_it_can_gain_privileges(project, start):
    source = START + "words = ['grep', '-e', 'NoNewPrivs', '-e', 'Seccomp', '/proc/self/status']\n" + start
    recorded, _ = record_unprivileged(project, source)
    assert "NoNewPrivs" in recorded.stdout and recorded.stdout == project.python("agent.py").stdout, recorded.stderr


def test_no_connection_is_lost_to_a_signal(project):
    source = """
import dejarun, signal, socket
@dejarun.boundary
def connect_often():
    server = socket.create_server(("127.0.0.1", 0))
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
    for n in range(600):
        with socket.socket() as client:
            client.settimeout([None, 30][n % 2])
            assert not [client.connect, client.connect_ex][n // 2 % 2](server.getsockname())
            client.send(b"x")
            server.accept()[0].close()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return socket.socket(type=socket.SOCK_DGRAM).connect_ex(("127.0.0.1", 0))
print(connect_often())
"""
    recorded = project.record(START + source)
    assert (recorded.code, recorded.stdout) == (0, "0\n"), recorded.stderr


def process_of(project, name):
    """The keeper and the watcher are copies of the program, and so have its command line."""
    psutil = pytest.importorskip("psutil")
    ours = [process for process in psutil.process_iter(["cmdline"], []) if str(project.path) in process.info["cmdline"]]
    [found] = [process for process in ours if process.name() == name]
    return found


@pytest.mark.parametrize("which", ["keeper", "watcher"])
def test_the_program_goes_on_if_a_watching_process_is_killed(project, which):
    source = "print('ready', flush=True)\nsys.stdin.readline()\nprint(io.FileIO('pyproject.toml').read(9))"
    project.write("agent.py", START + source)
    process = project.start(*DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py", project.path)
    process.stdout.readline()
    process_of(project, f"native-{which}").kill()
    stdout, stderr = process.communicate(b"\n", 60)
    assert (process.returncode, stdout) == (0, b"b'[project]'\n")
    assert (b"its watcher failed" in stderr) == (which == "watcher")


def test_a_daemon_that_outlives_the_run_still_opens_files(project):
    go, done = project.outside / "go", project.outside / "done"
    daemon = f"os.setsid(); os.closerange(0, 3)\n while not os.path.exists({str(go)!r}): time.sleep(0.01)"
    daemon += f"\n io.FileIO({str(done)!r}, 'w'); os._exit(0)"
    try:
        assert project.record(START + f"import time\nif os.fork() == 0:\n {daemon}").code == 0
    finally:
        go.touch()
    for _ in range(6000):
        if done.exists():
            return
        time.sleep(0.01)
    pytest.fail("the daemon could not make its file")


def test_a_copy_that_finds_no_room_costs_only_the_copy(project):
    (large := project.outside / "large").write_bytes(b"x" * 300_000)
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
    recorded = project.record(limit + START + f"print(len(io.FileIO({str(large)!r}).read()))")
    assert (recorded.code, recorded.stdout) == (0, "300000\n") and "could not be copied" in recorded.stderr


def test_a_program_in_plain_python_has_no_watcher(project):
    source = "print([line for line in open('/proc/self/status') if line.startswith(('Seccomp', 'Threads'))])"
    assert project.record(source).stdout == project.python(source).stdout


@pytest.mark.parametrize("program", ["true", "no-such-program"])
def test_starting_a_child_keeps_no_object_of_its_caller_alive(project, program):
    source = f"""
import gc, subprocess
gc.disable()
class Held:
    def __del__(self): print("dropped")
def start():
    held = Held()
    try: subprocess.run([{program!r}])
    except OSError: pass
    try: os.waitpid(os.posix_spawnp({program!r}, ["child"], {{}}), 0)
    except OSError: pass
start()
print("after")
"""
    assert project.record(START + source).stdout == "dropped\nafter\n"


def test_a_fork_warns_of_threads_only_if_the_program_has_them(project):
    fork = "os.waitpid(os.fork() or os._exit(0), 0)\n"
    source = f"{START}{fork}import threading, time\n"
    source += f"threading.Thread(target=time.sleep, args=[600], daemon=True).start()\n{fork}"
    recorded, live = project.record(source), project.python(source)
    assert recorded.stderr.count("multi-threaded") == live.stderr.count("multi-threaded")
