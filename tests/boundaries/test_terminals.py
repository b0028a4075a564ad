"""Pseudo-terminals, descriptors that are passed to a child, and input that an event loop waits for."""

import os
import re

import pytest
from support.project import DEJARUN

NANOSECONDS = r"\d{9}"
PEXPECT = """
    import pexpect
    shell = pexpect.spawn("sh", env={"PS1": "> ", "PATH": "/usr/bin:/bin"}, encoding="utf-8", echo=False)
    shell.expect("> ")
    shell.sendline("date +%N | tee -a effects; exit 3")
    shell.expect(pexpect.EOF)
    shell.close()
    print(shell.before.strip(), shell.exitstatus)
"""


def test_a_child_on_a_terminal_of_the_programs_own(roundtrip):
    recorded, _ = roundtrip(
        """
        import os, pty, select, subprocess
        ours, theirs = pty.openpty()
        child = subprocess.Popen(["sh", "-c", "read word; test -t 1 && date +$word%N"], stdin=theirs, stdout=theirs)
        os.close(theirs)
        os.write(ours, b"at\\n")
        said = b""
        try:
            while select.select([ours], [], [], 30)[0]:
                said += os.read(ours, 100)
        except OSError as error:
            print(said.split()[-1].decode(), error.errno, child.wait())
        """
    )
    assert re.fullmatch(f"at{NANOSECONDS} 5 0\n", recorded.stdout)


def test_passed_pipes_are_taped_both_ways_and_what_is_sent_is_compared(roundtrip, project):
    source = """
        import os, subprocess
        (asked, ask), (hear, tell) = os.pipe(), os.pipe()
        answers = open(hear)
        script = f"read word < /dev/fd/{asked}; date +$word%N > /dev/fd/{tell}"
        child = subprocess.Popen(["sh", "-c", script], pass_fds=[asked, tell])
        os.close(asked), os.close(tell)
        with os.fdopen(ask, "w") as questions:
            questions.write("now\\n")
        print(answers.read(), end="")
        child.wait()
    """
    assert re.fullmatch(f"now{NANOSECONDS}\n", roundtrip(source)[0].stdout)
    project.write("agent.py", source.replace("now", "then"))
    assert project.replay().code == 123


@pytest.mark.parametrize("run", ["asyncio", "uvloop"])
def test_a_loop_reads_a_passed_pipe(roundtrip, run):
    recorded, _ = roundtrip(
        f"""
        import asyncio, os, {run}
        async def main():
            hear, tell = os.pipe()
            child = await asyncio.create_subprocess_exec("sh", "-c", "date +%N; sleep 0.1; date +%N", stdout=tell)
            os.close(tell)
            reader = asyncio.StreamReader()
            protocol = asyncio.StreamReaderProtocol(reader)
            await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, open(hear, "rb"))
            print((await reader.read()).decode(), await child.wait())
        {run}.run(main())
        """
    )
    assert re.fullmatch(f"({NANOSECONDS}\n){{2}} 0\n", recorded.stdout)


@pytest.mark.frameworks
def test_pexpect_replays_and_an_edit_to_its_command_or_its_input_is_seen(roundtrip, project):
    recorded, _ = roundtrip(PEXPECT)
    assert recorded.stdout == (project.path / "effects").read_text().strip() + " 3\n"
    assert [step["name"] for step in project.show()["steps"]] == ["sh"]
    for old, new in (('"sh"', '"sh -e"'), ("exit 3", "exit 4")):
        project.write("agent.py", PEXPECT.replace(old, new))
        assert project.replay().report["divergence"]["step"] == 1


def typed_at_a_terminal(project, source, typed):
    """What the program prints when it is recorded with this typed, and when it is replayed with no terminal."""
    ours, theirs = os.openpty()
    script = project.write("agent.py", source)
    process = project.start(*DEJARUN, "record", "-o", project.tape, "--", "python", script, stdin=theirs)
    assert os.read(process.stdout.fileno(), 5) == b"ready"
    os.write(ours, typed)
    printed = "ready" + process.communicate(timeout=60)[0].decode()
    os.close(ours), os.close(theirs)
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == (printed, "reproduced"), replayed.stderr
    return printed


@pytest.mark.parametrize("run", ["asyncio", "uvloop"])
def test_keys_that_a_loop_waits_for(project, run):
    source = f"""
        import asyncio, os, termios, tty, {run}
        async def main():
            loop, keys, before = asyncio.get_running_loop(), asyncio.Queue(), termios.tcgetattr(0)
            tty.setraw(0)
            loop.add_reader(0, lambda: keys.put_nowait(os.read(0, 1)))
            print("ready", flush=True)
            print([await keys.get() for _ in range(2)], os.isatty(0), loop.remove_reader(0))
            termios.tcsetattr(0, termios.TCSANOW, before)
        {run}.run(main())
    """
    assert typed_at_a_terminal(project, source, b"ok") == "ready\n[b'o', b'k'] True True\n"


@pytest.mark.frameworks
def test_prompt_toolkit(project):
    source = """
        from prompt_toolkit import PromptSession
        print("ready", flush=True)
        print("you typed", PromptSession().prompt("> "))
    """
    assert typed_at_a_terminal(project, source, b"hello\n").endswith("you typed hello\n")


@pytest.mark.parametrize(
    "talk",
    [
        "ours.settimeout(60); ours.sendall(b'hi'); print(ours.makefile('rb').read())",
        "print(asyncio.run(awaited()))",
    ],
)
def test_a_socket_pair_that_is_shared_with_a_child(roundtrip, project, talk):
    source = f"""
        import asyncio, socket, subprocess, sys
        ours, theirs = socket.socketpair()
        code = "import os, sys; fd = int(sys.argv[1]); os.write(fd, os.read(fd, 9) + os.urandom(4).hex().encode())"
        child = subprocess.Popen([sys.executable, "-c", code, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        theirs.close()
        async def awaited():
            reader, writer = await asyncio.open_connection(sock=ours)
            writer.write(b"hi")
            return await reader.read()
        {talk}
        child.wait()
    """
    assert len(roundtrip(source)[0].stdout) == len("b'hi12345678'\n") and project.uncaptured() == []
