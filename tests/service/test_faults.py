"""Whatever befalls the recorder, every request is served."""

import os
import resource
import shutil
import signal
import threading
from contextlib import suppress

from support.service import GUNICORN, UVICORN, Service, replay, rows

import dejarun

APP = """
import json, os, urllib.request

def app(environ, start_response):
    asked = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
    if asked.get("break"):
        from dejarun._tape import encoding
        encoding.Encoder._answer, app.mend = (lambda *_: 1 / 0), encoding.Encoder._answer
    answers = [urllib.request.urlopen(os.environ["WORLD_URL"] + path).read() for path in asked.get("get", ["/random"])]
    if asked.get("break"):
        encoding.Encoder._answer = app.mend
    start_response("200 OK", [])
    return [str(os.getpid() if asked.get("pid") else len(answers)).encode()]
"""


def test_a_killed_worker_leaves_a_tape_that_opens_and_replays_as_far_as_it_goes(project, world):
    project.write("app.py", APP)
    service = Service(project, GUNICORN, "--keep", "failures")
    worker = int(service.post("/", pid=True)[1])

    def doomed():
        with suppress(OSError):
            service.post("/", get=["/random", "/hang"])

    (client := threading.Thread(target=doomed)).start()
    service.wait_for(lambda: world.hits == 3)
    assert [(row["running"], row["failed"]) for row in rows(project)] == [(False, False), (True, False)]
    os.kill(worker, signal.SIGKILL)
    client.join()
    assert service.post("/") == (200, "1")
    service.stop()
    (killed,) = rows(project, "--failed")
    tape = dejarun.open(killed["path"])
    assert not tape.complete and [step.answered for step in tape.steps] == [True, True, False]
    result = replay(project, killed["path"])
    assert result.code == 123 and result.report["divergence"]["step"] == 3 and "incomplete" in result.stderr


def test_a_full_disk_is_said_once_and_counted(project, world):
    world.route("/large", lambda request: {"noise": os.urandom(200_000).hex()})
    project.write("app.py", APP)
    # A limit on the size of files fails a write as a full disk does, and needs no privilege.
    service = Service(project, GUNICORN, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2))
    assert [service.post("/", get=[path, "/random"]) for path in ("/large", "/large", "/random")] == [(200, "2")] * 3
    log = service.stop()
    assert log.count("File too large") == 1 and "tapes cut short: 2" in log, log
    found = rows(project)
    assert [dejarun.open(row["path"]).complete for row in found] == [False, False, True]
    assert replay(project, found[2]["path"]).code == 0


def test_a_store_that_breaks_and_is_mended(project):
    project.write("app.py", APP)
    service = Service(project, GUNICORN)
    shutil.rmtree(store := project.path / ".dejarun")
    store.write_text("no folder")
    assert service.post_all(["/"] * 3) == [(200, "1")] * 3
    store.unlink()
    assert service.post("/") == (200, "1")
    log = service.stop()
    assert log.count("Not a directory") == 1 and "tapes lost: 3" in log and len(rows(project)) == 1, log


def test_a_fault_of_the_recorder_and_a_run_past_the_cap(project, world):
    world.route("/large", lambda request: {"noise": os.urandom(200_000).hex()})
    project.write("app.py", APP)
    service = Service(project, GUNICORN, "--keep", "failures", env={"DEJARUN_MAX_RUN_MB": "0.25"})
    assert [service.post("/", **{"break": True}) for _ in range(2)] == [(200, "1")] * 2
    assert service.post("/", get=["/large"] * 8) == (200, "8") and service.post("/") == (200, "1")
    log = service.stop()
    assert log.count("ZeroDivisionError") == log.count("max_run_mb") == 1 and "tapes cut short: 3" in log, log
    *_, capped, last = rows(project)
    assert not dejarun.open(capped["path"]).complete and os.path.getsize(capped["path"]) < 600_000
    assert (last["path"], last["problem"]) == (None, None)


def test_one_variable_turns_everything_off(project):
    source = """
        import sys, dejarun
        dejarun.install(each="app:app")

        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"%d" % ("dejarun._boundaries" in sys.modules)})
    """
    project.write("app.py", source)
    service = Service(project, (*UVICORN, "--lifespan", "off"), env={"DEJARUN_OFF": "1"})
    assert service.post("/") == (200, "0")
    service.stop()
    assert not (project.path / ".dejarun").exists()
