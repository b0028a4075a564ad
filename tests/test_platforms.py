"""macOS, Windows and a Python of the future, each simulated on Linux."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support.plain_model import completion, serve

from dejarun._kinds import KINDS

AGENT = """
import errno, multiprocessing, net, os, shutil, socket, tempfile, threading
def square(n):
    return n * n
if __name__ == "__main__":
    print(net.chat("Hello."))
    with tempfile.TemporaryDirectory() as folder:
        os.makedirs(os.path.join(folder, "a", "b"))
        print(open(shutil.copy2("notes.txt", os.path.join(folder, "a"))).read())
    address = getattr(threading, "thread_address", threading.get_ident)()
    with open(draft := f"notes.{address}.tmp", "w") as file:
        file.write("mug")
    os.replace(draft, "saved.txt")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [2, 3]))
    try:
        socket.create_connection(("127.0.0.1", int(os.environ["CLOSED_PORT"])))
    except OSError as error:
        print(error, isinstance(error, ConnectionRefusedError))
        if os.environ["SYSTEM"] == "linux":
            print(error.errno == errno.ECONNREFUSED)
"""
LIKE_WINDOWS = """
import os, signal, sys
import argparse, asyncio, http.server, shutil, ssl, subprocess, sysconfig, tempfile, uuid, webbrowser, zoneinfo
sysconfig.get_config_vars()
sys.modules.update(dict.fromkeys("fcntl termios resource pwd grp pty tty".split()))
for module, names in [
    (os, "fork mkfifo uname getuid geteuid pread pwrite fchmod register_at_fork O_CLOEXEC O_NOFOLLOW O_NONBLOCK"),
    (os, "O_DIRECTORY O_ACCMODE killpg getpgid sched_getaffinity"),
    (signal, "SIGTSTP SIGTTIN SIGTTOU SIGCHLD SIGKILL SIGHUP SIGPIPE pthread_sigmask"),
]:
    for name in names.split():
        delattr(module, name)
sys.platform = "win32"
from dejarun._cli import main
sys.exit(main())
"""


def python_that_starts_with(project, line):
    """An interpreter with the tests' libraries, which runs a line before dejarun's hook does."""
    project.run(sys.executable, "-m", "venv", "--without-pip", project.outside)
    packages = next(project.outside.glob("lib/*/site-packages"))
    shutil.copy(Path(__file__).parent / "support/like_macos.py", packages)
    (packages / "other.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n{line}\n")
    return project.outside / "bin/python"


@pytest.mark.parametrize("recorded_on", ["linux", "macos"])
def test_a_tape_replays_on_macos(project, world, free_tcp_port, recorded_on):
    serve(project, world, lambda body: completion("Hi."))
    python = python_that_starts_with(project, "import like_macos")
    (project.outside / "private").mkdir()
    (project.outside / "tmp").symlink_to("private")
    project.write("notes.txt", "kettle")
    project.write("agent.py", AGENT)
    linked = {"TMPDIR": str(project.outside / "tmp")}
    env = project.live_env | linked | {"CLOSED_PORT": str(free_tcp_port), "SYSTEM": recorded_on}
    recorder = sys.executable if recorded_on == "linux" else python
    recorded = project.run(recorder, "-m", "dejarun", "record", "-o", project.tape, "--", recorder, "agent.py", env=env)
    assert recorded.code == 0 and "not captured" not in recorded.stderr, recorded.stderr
    assert "kettle\n[4, 9]\n[Errno 111] Connection refused True\n" in recorded.stdout
    (project.path / "saved.txt").unlink()

    replayed = project.run(python, "-m", "dejarun", "replay", project.tape, "--", python, "agent.py", env=linked)
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert "reproduced the recording" in replayed.stderr and "is not known" in replayed.stderr
    assert not (project.path / "saved.txt").exists()
    tested = project.run(python, "-m", "dejarun", "test", project.tape, "--", python, "agent.py", env=linked)
    assert tested.code == 0, tested


def test_a_short_number_is_an_address_only_in_a_temporary_name():
    def are_alike(name):
        first, second = (KINDS["file"].match_key({"op": "write", "path": name % n}) for n in (6157316096, 6157320192))
        return first == second

    assert are_alike("notes.%d.tmp") and not are_alike("calls/%d.txt")


def test_on_windows_tapes_are_read_and_the_rest_names_wsl(project, world):
    serve(project, world, lambda body: completion("Hi."))
    project.write("agent.py", "import net; print(net.chat('Hello.'))")
    project.dejarun("record", "--", sys.executable, "agent.py", env=project.live_env)

    def windows(*words):
        return project.run(sys.executable, "-c", LIKE_WINDOWS, *words)

    for words in (["ls"], ["show", "last"], ["diff", "last", "last"], ["verify", "last"], ["view", "--help"]):
        there, here = windows(*words), project.dejarun(*words)
        assert (there.code, there.stdout) == (here.code, here.stdout), there.stderr
    assert (
        windows("export", "last", "--format", "html", "-o", "run.html").code == 0
        and (project.path / "run.html").stat().st_size
    )
    for name, code in (("record", 125), ("test", 2)):
        refused = windows(name, "--", "python", "agent.py")
        assert refused.code == code and "WSL" in refused.stderr and refused.stderr.count("\n") == 1


def test_a_newer_python_is_named_and_its_memory_is_left_alone(project):
    python = python_that_starts_with(project, "import dejarun._system as s; s.NEWEST_PYTHON = (3, 10)")
    watching = "import sys; sys.addaudithook(lambda event, _: event == 'ctypes.cdata' and print('memory'))\n"
    project.write("agent.py", watching + "import words")
    project.write("words.py", "print('a' in {'a', 'b'})")
    known = project.dejarun("record", "--", sys.executable, "agent.py")
    newer = project.dejarun("record", "--", python, "agent.py")
    assert (known.stdout, newer.stdout) == ("memory\nTrue\n", "True\n")
    assert "is newer than this dejarun knows (3.10)" in newer.stderr and "newer" not in known.stderr


def test_a_change_whose_flags_are_a_number_replays(roundtrip):
    recorded, _ = roundtrip("""
        import contextlib, os
        open("marked", "w").close()
        with contextlib.suppress(OSError):
            os.setxattr("marked", "user.mark", b"1", 0)
        print("marked")
    """)
    assert recorded.stdout == "marked\n"
