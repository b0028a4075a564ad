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
