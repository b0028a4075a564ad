"""Things made before a block, and used inside it."""

import pytest

BLOCKS = """
import dejarun
with dejarun.record("block.tape"):
    work()
try:
    with dejarun.replay("block.tape"):
        work()
except dejarun.Divergence as divergence:
    print("diverged", divergence)
"""
WORKER = """
import os, queue, threading, httpx
jobs = queue.Queue()
def serve():
    while True:
        print(jobs.get(), httpx.post(os.environ["WORLD_URL"] + "/random").text)
        jobs.task_done()
threading.Thread(target=serve, daemon=True).start()
def work():
    jobs.put("job")
    jobs.join()
"""
SOCKET = """
import os, socket
connection = socket.create_connection(("127.0.0.1", int(os.environ["WORLD_URL"].rpartition(":")[2])))
def work():
    connection.sendall(b"HEAD /random HTTP/1.1\\r\\n\\r\\n")
    connection.recv(9999)
"""


@pytest.mark.parametrize(("program", "diverges"), [(WORKER, False), (SOCKET, True)], ids=["worker", "socket"])
def test_the_effect_happens_once(project, world, program, diverges):
    result = project.python(program + BLOCKS)
    assert (result.code, world.hits, "diverged" in result.stdout) == (0, 1, diverges), result.stderr


def test_an_older_sqlite_connection_is_refused(project):
    program = """
import sqlite3
db = sqlite3.connect("shop.db")
db.execute("create table t(x)")
def work():
    with db:
        db.execute("insert into t values (1)")
"""
    result = project.python(program + BLOCKS + "print(db.execute('select count(*) from t').fetchone())")
    assert "diverged" in result.stdout and result.stdout.endswith("(1,)\n")
    assert "a sqlite connection from before the block" in result.stderr


LATER = """
import asyncio, atexit, logging.handlers, queue, sys, threading, time, urllib.request, os, dejarun
ledger, log, ended = open("ledger", "a"), logging.getLogger("audit"), threading.Event()
def act(*_):
    ended.wait()
    print(end="x", file=ledger, flush=True)
    urllib.request.urlopen(os.environ["WORLD_URL"] + "/echo", b"refund").close()
def serve(jobs):
    while job := jobs.get():
        try:
            job()
        except OSError:
            pass
def start(target, *args):
    (thread := threading.Thread(target=target, args=args)).start()
    return thread
{}
with getattr(dejarun, sys.argv[1])("block.tape"):
    {}
ended.set()
{}
"""
HANDED = {
    "exit": ("", "atexit.register(act)", ""),
    "timer": ("", "threading.Timer(0.3, act).start()", ""),
    "queue": ("start(serve, jobs := queue.Queue())", "jobs.put(act)", "jobs.put(None)"),
    "simple queue": ("start(serve, jobs := queue.SimpleQueue())", "jobs.put(int); jobs.put(act)", "jobs.put(None)"),
    "loop": (
        "start((loop := asyncio.new_event_loop()).run_forever); loop.call_soon_threadsafe(ended.wait)",
        "loop.call_soon_threadsafe(act)",
        "time.sleep(0.3); loop.call_soon_threadsafe(loop.stop)",
    ),
    "log buffer": (
        "(h := logging.Handler()).emit = act; log.addHandler(logging.handlers.MemoryHandler(9, target=h))",
        "log.warning('refund')",
        "",
    ),
    "log queue": (
        "(h := logging.Handler()).emit = act; log.addHandler(logging.handlers.QueueHandler(q := queue.Queue()))\n"
        "(listener := logging.handlers.QueueListener(q, h)).start()",
        "log.warning('refund')",
        "listener.stop()",
    ),
    "list": (
        "woken = threading.Lock(); woken.acquire(); ended.set()\n"
        "start(lambda: (woken.acquire(), sum(range(10**6)), act()))",
        "sys.argv[1] == 'record' or woken.release()",
        "sys.argv[1] == 'replay' or woken.release()",
    ),
}


@pytest.mark.parametrize("way", HANDED)
def test_work_that_is_handed_over_stays_sealed_after_the_block(project, world, way):
    project.write("agent.py", LATER.format(*HANDED[way]))
    for mode in ("record", "replay"):
        result = project.python("agent.py", mode)
        assert (result.code, world.hits, (project.path / "ledger").read_text()) == (0, 1, "x"), result.stderr


def test_the_programs_own_work_goes_on_after_the_block(project, world):
    after = "jobs.put(act); jobs.put(None); atexit.register(act); act()"
    project.write("agent.py", LATER.format("start(serve, jobs := queue.SimpleQueue())", "jobs.put(int)", after))
    for mode in ("record", "replay"):
        project.python("agent.py", mode)
    assert (world.hits, (project.path / "ledger").read_text()) == (6, "x" * 6)
