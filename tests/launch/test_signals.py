import fcntl
import os
import signal
import sys
import termios

import pytest
from support.project import DEJARUN

# Signals are relayed in the order they came, so by SIGRTMAX any repeat of an earlier one has arrived.
ECHO = """
    import os, signal
    watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH, signal.SIGRTMIN, signal.SIGRTMAX}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    print("ready", os.isatty(0), flush=True)
    while (number := signal.sigwait(watched)) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""
WAIT = "import signal; print('ready', flush=True)\nwhile True: signal.pause()"


def start(project, source, **options):
    project.write("agent.py", source)
    launcher = project.start(*DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py", **options)
    return launcher, launcher.stdout.readline()


def rest(launcher):
    launcher.send_signal(signal.SIGRTMAX)
    return launcher.stdout.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH, signal.SIGRTMIN])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(project, send, number):
    launcher, _ = start(project, ECHO)
    send(launcher.pid, number)
    assert int(launcher.stdout.readline()) == number
    assert rest(launcher) == b""
    assert launcher.wait() == 0


def test_ctrl_c_at_a_terminal_arrives_once(project):
    keyboard, terminal = os.openpty()
    launcher, ready = start(project, ECHO, stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    os.write(keyboard, b"\x03")
    assert (ready, int(launcher.stdout.readline()), rest(launcher)) == (b"ready True\n", signal.SIGINT, b"")
    launcher.wait()
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_launcher_dies_as_the_program_did(project, number):
    launcher, _ = start(project, WAIT)
    launcher.send_signal(number)
    assert launcher.wait() == -number


def test_killing_the_launcher_takes_the_program_along(project):
    launcher, _ = start(project, WAIT)
    launcher.kill()
    assert launcher.stdout.read() == b""  # returns once the program's end of the pipe has closed


def test_ignored_signals_stay_ignored(project):
    source = "import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    _, line = start(project, source, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert line == b"True\n"


def test_a_suspended_program_suspends_the_launcher(project):
    project.write("agent.py", "import signal; print(flush=True)\nwhile True: signal.pause()")
    shell = f"""
        import os, signal, subprocess, sys
        command = {[*DEJARUN, "record", "--", sys.executable, "agent.py"]}
        job = subprocess.Popen(command, process_group=0, stdout=subprocess.PIPE)
        try:
            job.stdout.readline()
            os.killpg(job.pid, signal.SIGTSTP)
            print(os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP)
            os.killpg(job.pid, signal.SIGCONT)
            job.terminate()
            print(job.wait())
        finally:
            job.kill()
    """
    assert project.run(sys.executable, project.write("shell.py", shell)).stdout == "True\n-15\n"
