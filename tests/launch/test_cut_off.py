import os
import signal
import sys
import threading

import pytest
from support.project import DEJARUN


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_the_tape_names_the_signal_and_holds_all_that_was_finished(project, name):
    recorded = project.record(f"""
        import os, signal, urllib.request
        print(urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read(), flush=True)
        signal.raise_signal(signal.{name})
    """)
    shown = project.show("--all")
    assert f"cut off by {name}" in recorded.stderr and name in project.dejarun("show", project.tape).stdout
    assert not shown["complete"] and shown["steps"][0]["ended"] and shown["stdout"] == recorded.stdout
    assert f"cut short by {name}" in project.replay().stderr


def test_a_request_with_no_reply_is_shown_and_named(project, world):
    arrived, release = threading.Event(), threading.Event()
    world.route("/never", lambda _: (arrived.set(), release.wait(), {})[-1])
    project.write(
        "agent.py",
        f"""
        import http.client, os
        connection = http.client.HTTPConnection("127.0.0.1", {world.port})
        connection.request("GET", "/never")
        print(os.getpid(), flush=True)
        connection.getresponse()
        """,
    )
    launcher = project.start(*DEJARUN, "record", "-o", project.tape, "--", sys.executable, "agent.py")
    pid = int(launcher.stdout.readline())
    arrived.wait()
    os.kill(pid, signal.SIGKILL)
    launcher.wait()
    release.set()
    assert "sent, no answer seen" in project.dejarun("show", project.tape).stdout
    replayed = project.replay()
    assert replayed.report["divergence"]["step"] == 1 and "no answer was seen" in replayed.stderr
    assert "by SIGKILL" in replayed.stderr
