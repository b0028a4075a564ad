"""Work that a request hands to threads and tasks that it did not start, and what only a first request does."""

import sys

import pytest
from support.service import UVICORN, Service, assert_all_replay, replay, rows, users_on

APP = """
import asyncio, logging, operator, sqlite3
from contextlib import asynccontextmanager
from typing import Annotated
from fastapi import Body, FastAPI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import StateGraph

log = logging.getLogger("app")
log.addHandler(logging.FileHandler("app.log", delay=True))
graph = StateGraph(Annotated[list, operator.add]).add_node("a", lambda users: ["seen"]).set_entry_point("a")
blocking = graph.compile(SqliteSaver(sqlite3.connect("blocking.db", check_same_thread=False)))
watchers = []

@asynccontextmanager
async def lifespan(app):
    async with AsyncSqliteSaver.from_conn_string("awaited.db") as saver:
        app.state.graph = graph.compile(saver)
        yield

app = FastAPI(lifespan=lifespan)

@app.post("/")
async def handle(user: str = Body(embed=True)):
    log.warning(user)
    if not watchers:
        watchers.append(asyncio.create_task(asyncio.Event().wait()))
    config = {"configurable": {"thread_id": user}}
    return await app.state.graph.ainvoke([user], config), blocking.invoke([user], config)
"""
SCRIPT = """
import os, queue, sys, threading, urllib.request, flask
from concurrent.futures import Future

app, jobs = flask.Flask(__name__), queue.SimpleQueue()

def work():
    while future := jobs.get():
        with app.app_context():
            future.set_result(urllib.request.urlopen(os.environ["WORLD_URL"] + "/random").read())

threading.Thread(target=work, daemon=True).start()

@app.post("/")
def handle():
    jobs.put(future := Future())
    return future.result()

app.run(port=int(sys.argv[1]))
"""


def test_checkpointers_a_log_file_and_a_watcher_that_the_first_request_started(project):
    project.write("app.py", APP)
    service = Service(project, UVICORN)
    assert [service.post("/")[0] for _ in range(2)] == [200, 200], service.log
    service.stop()
    for tape in [row["path"] for row in rows(project)]:
        result = replay(project, tape)
        assert "reproduced" in result.stderr and len(users_on(tape)) == 1, result.stderr


def test_a_script_that_starts_a_worker_before_it_adds_its_routes(project, world):
    project.write("app.py", SCRIPT)
    service = Service(project, (sys.executable, "app.py", "{port}"))
    assert [status for status, _ in service.post_all(["/"] * 3)] == [200] * 3, service.log
    service.wait_for(lambda: not any(row["running"] for row in rows(project)))
    service.stop()
    world.stop()
    tapes = [row["path"] for row in rows(project)]
    assert len(tapes) == 3
    assert_all_replay(project, tapes)


def test_an_aiohttp_server_is_refused_and_a_function_behind_it_is_recorded(project):
    project.write(
        "app.py",
        """
        import random, sys
        from aiohttp import web

        app, routes = web.Application(), web.RouteTableDef()

        def answer(data):
            return [data, random.random()]

        @routes.post("/")
        async def view(request):
            return web.json_response(answer(await request.json()))

        app.add_routes(routes)
        web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
        """,
    )
    refused = project.dejarun("record", "--each", "app:app", "--", sys.executable, "app.py", "0")
    assert refused.code != 0 and "neither ASGI nor WSGI" in refused.stderr
    service = Service(project, (sys.executable, "app.py", "{port}"), each="app:answer")
    assert service.post("/")[0] == 200
    service.stop()
    assert "reproduced" in replay(project, rows(project)[0]["path"]).stderr


def test_child_processes_under_uvloop(project):
    project.write(
        "app.py",
        """
        import asyncio
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(1)

        async def app(scope, receive, send):
            if scope["type"] == "http":
                child = await asyncio.create_subprocess_exec("echo", "hi", stdout=asyncio.subprocess.PIPE)
                await child.wait()
                await asyncio.sleep(0.1)  # its pipes have closed by then
                said = await asyncio.get_running_loop().run_in_executor(pool, bytes.upper, await child.stdout.read())
                await send({"type": "http.response.start", "status": 200, "headers": []})
                await send({"type": "http.response.body", "body": said})
            else:
                for event in ("startup", "shutdown"):
                    await receive()
                    if event == "shutdown":
                        pool.shutdown()
                    await send({"type": f"lifespan.{event}.complete"})
        """,
    )
    service = Service(project, UVICORN)
    assert service.post("/") == (200, "HI\n"), service.log
    assert "not captured" not in service.stop()
    assert "reproduced" in replay(project, rows(project)[0]["path"]).stderr


BATCHING = """
import json, os, queue, sys, threading, urllib.request, flask
from concurrent.futures import Future

app, jobs = flask.Flask(__name__), queue.Queue()

def work():
    while batch := [jobs.get() for _ in range(int(sys.argv[2]))]:
        body = json.dumps([user for user, _ in batch]).encode()
        urllib.request.urlopen(os.environ["WORLD_URL"] + "/echo", body).read()
        for _, future in batch:
            future.set_result("done")

threading.Thread(target=work, daemon=True).start()

@app.post("/")
def handle():
    jobs.put((flask.request.json["user"], future := Future()))
    return future.result()

app.run(port=int(sys.argv[1]))
"""


@pytest.mark.parametrize("size", [3, 1])
def test_a_batch_of_several_requests_is_on_no_tape(project, size):
    project.write("app.py", BATCHING)
    service = Service(project, (sys.executable, "app.py", "{port}", size))
    assert service.post_all(["/"] * 3) == [(200, "done")] * 3, service.log
    service.wait_for(lambda: not any(row["running"] for row in rows(project)))
    assert ("one call for several requests" in service.stop()) == (size > 1)
    assert [len(users_on(row["path"])) for row in rows(project)] == [1, 1, 1]
