"""One tape for each request of an ASGI or WSGI app, under real servers."""

import sys
from dataclasses import replace

import pytest
from support.service import GUNICORN, UVICORN, Service, assert_all_replay, new_user, replay, rows, users_on

import dejarun
from dejarun._tape.reader import read

FASTAPI = """
import asyncio, contextlib, functools, json, os, random, time, uuid
from concurrent.futures import ThreadPoolExecutor
import dejarun, httpx, openai
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

URL = os.environ["WORLD_URL"]
INSTANCE = uuid.uuid4().hex
model, web, plain = openai.AsyncOpenAI(), httpx.AsyncClient(), httpx.Client()
limit, pool, audits = asyncio.Semaphore(2), ThreadPoolExecutor(2), asyncio.Queue()
TOOLS = [{"type": "function", "function": {"name": "check_stock", "parameters": {"type": "object"}}}]
seen = {}

class Ticket(BaseModel):
    user: str

@functools.cache
def token():
    return httpx.get(f"{URL}/random?token").json()["value"]

async def audit():
    while True:
        await web.post(f"{URL}/echo", json=await audits.get())

async def heartbeat():
    while True:
        await asyncio.sleep(0.05)
        with contextlib.suppress(Exception):
            await web.get(f"{URL}/random?heartbeat")

@contextlib.asynccontextmanager
async def lifespan(app):
    tasks = [asyncio.create_task(audit()), asyncio.create_task(heartbeat())]
    yield {"config": (await web.get(f"{URL}/random?config")).json()}
    await web.post(f"{URL}/echo?goodbye")

app = FastAPI(lifespan=lifespan)

async def check_stock():
    return (await web.get(f"{URL}/random?stock")).json()

async def fetch(user, n, order):
    async with limit:
        await web.get(f"{URL}/random?{user}&n={n}")
    await asyncio.sleep(random.random() / 100)
    order.append(n)

@app.post("/agent")
async def agent(ticket: Ticket, request: Request):
    import decimal
    dejarun.label(user=ticket.user)
    order = []
    await asyncio.gather(*(fetch(ticket.user, n, order) for n in range(4)))
    order += await asyncio.gather(asyncio.wait_for(asyncio.Event().wait(), 0.01), return_exceptions=True)
    prompt = f"{ticket.user} {order} {token()} {INSTANCE} {request.state.config} {time.time()}"
    messages = [{"role": "user", "content": prompt}]
    reply = await model.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    return {"asked": reply.choices[0].message.tool_calls[0].id, "stock": await check_stock(), "run": dejarun.run_id()}

@app.post("/threads")
def threads(ticket: Ticket, later: BackgroundTasks):
    later.add_task(plain.post, f"{URL}/echo", json=ticket.user)
    return list(pool.map(lambda n: plain.get(f"{URL}/random?{ticket.user}&n={n}").json(), range(3)))

@app.post("/stream")
async def stream(ticket: Ticket):
    async def words():
        messages = [{"role": "user", "content": ticket.user}]
        async for chunk in await model.chat.completions.create(model="m", messages=messages, stream=True):
            yield chunk.choices and chunk.choices[0].delta.content or ""
    return StreamingResponse(words())

@app.post("/later")
async def later(ticket: Ticket):
    audits.put_nowait(ticket.user)
    seen[0] = asyncio.create_task(fetch(ticket.user, 9, []))
    return await asyncio.to_thread(lambda: plain.get(f"{URL}/random?{ticket.user}").json())

@app.post("/crash")
async def crash(ticket: Ticket):
    return (await check_stock())["missing"]

async def rate(currency):
    if currency not in seen:
        seen[currency] = (await web.get(f"{URL}/random?{currency}")).json()
    return seen[currency]

@app.post("/cached")
async def cached(ticket: Ticket):
    return await rate("EUR")
"""
FLASK = """
import functools, os, random, threading, uuid
import flask, openai, requests

URL = os.environ["WORLD_URL"]
model, web, limit = openai.OpenAI(), requests.Session(), threading.Semaphore(1)

def create_app():
    app = flask.Flask(__name__)
    config = [web.get(f"{URL}/random?config").json(), uuid.uuid4().hex]
    web.close()  # or forked workers would share its connection, and take each other's replies

    @app.post("/agent")
    def agent():
        user = flask.request.json["user"]
        with limit:
            stock = web.get(f"{URL}/random?{user}").json()
        messages = [{"role": "user", "content": f"{user} {stock} {config} {random.random()}"}]
        return model.chat.completions.create(model="m", messages=messages).choices[0].message.content

    @app.post("/stream")
    def stream():
        user = flask.request.json["user"]
        return (web.get(f"{URL}/random?{user}").text for _ in range(3))

    @app.post("/crash")
    def crash():
        return web.get(f"{URL}/random?{flask.request.json['user']}").json()["missing"]

    return app

app = create_app()
"""


def assert_apart_and_replayable(project, world, count):
    tapes = [row["path"] for row in rows(project)]
    assert len(tapes) == count and all(len(users_on(tape)) == 1 for tape in tapes)
    assert not any(dejarun.open(tape).uncaptured for tape in tapes)
    hits = world.hits
    assert_all_replay(project, tapes)
    assert world.hits == hits


def test_neighbours_on_one_loop_share_everything_and_each_replays_alone(project, world):
    project.write("app.py", FASTAPI)
    service = Service(project, UVICORN)
    paths = ["/agent", "/threads", "/stream", "/later", "/crash"] * 6
    answers = service.post_all(paths)
    assert [status for status, _ in answers] == [200, 200, 200, 200, 500] * 6, service.log
    service.wait_for(lambda: not any(row["running"] for row in rows(project)))
    assert "not captured" not in service.stop() and len(rows(project, "--failed")) == 6
    project.move()
    assert_apart_and_replayable(project, world, len(paths))

    row = rows(project, "--tool", "check_stock")[-1]
    assert (row["models"], row["tokens"], row["status"]) == (["m"], {"input": 11, "output": 5}, 200)
    result = replay(project, row["path"])
    assert row["id"] in result.stdout and result.stdout.splitlines()[-1] in [body for _, body in answers]
    later = dejarun.open(rows(project, "--grep", "/later")[0]["path"])
    assert sorted(step.name.rpartition("/")[2] for step in later.steps) == ["echo", "later", "random", "random"]
    crash = replay(project, rows(project, "--failed")[0]["path"])
    assert (crash.code, crash.report["verdict"]) == (1, "reproduced") and "KeyError: 'missing'" in crash.stderr


def test_a_fix_is_checked_against_a_failed_request_and_a_fork_replays_by_itself(project, world):
    project.write("app.py", FASTAPI)
    service = Service(project, UVICORN, "--keep", "failures")
    service.post_all(["/crash", "/stream"])
    service.stop()
    (failed,) = (row["path"] for row in rows(project) if row["path"])
    project.write("checks.py", "def ends_well(recorded, new): return not new.outcome.failed")
    assert project.dejarun("test", failed, "--check", "checks.py:ends_well").code == 1
    project.write("app.py", FASTAPI.replace('["missing"]', '["value"]'))
    assert project.dejarun("test", failed, "--check", "checks.py:ends_well").code == 0
    assert replay(project, failed).code == 123
    fork = replay(project, failed, "--set", '2={"value": 7}')
    assert (fork.code, fork.stdout) == (0, "POST /crash -> 200\n7\n"), fork.stderr
    assert replay(project, fork.report["tape"]).report["verdict"] == "reproduced"
    assert "no longer raises KeyError" in project.dejarun("diff", failed, project.tape, "--level", "outcome").stdout


def test_a_request_goes_live_where_it_is_told_to(project, world):
    project.write("app.py", FASTAPI)
    service = Service(project, UVICORN)
    service.post_all(["/agent"] * 3)
    service.stop()
    project.tape = tape = rows(project)[-1]["path"]
    request = project.show()["steps"][0]
    assert {request["request"]["body"]["user"]} == users_on(tape) and request["response"]["status"] == 200
    for flags, calls in [(("--live", "model"), 1), (("--live", "all"), 6), (("--reorder", "1", "--loose"), 0)]:
        hits = world.hits
        result = project.replay(*flags, env=project.live_env)
        assert (result.code, world.hits - hits) == (0, calls), result.stderr


def test_a_live_call_that_cancels_its_own_task_is_not_taken_for_the_server(project):
    project.write(
        "app.py",
        """
        import asyncio, contextlib, dejarun
        @dejarun.boundary
        async def look():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.01):
                    await asyncio.Event().wait()
            return "nothing"
        async def app(scope, receive, send):
            if scope["type"] == "http":
                found = await look()
                await send(dict(type="http.response.start", status=200, headers=[]))
                await send(dict(type="http.response.body", body=found.encode()))
        """,
    )
    service = Service(project, UVICORN)
    assert service.post("/") == (200, "nothing"), service.log
    service.stop()
    project.tape = rows(project)[0]["path"]
    assert "caller.cancel" not in repr(read(project.tape).records)
    assert (forked := project.replay("--live", "all")).code == 0, forked.stderr


def test_state_left_by_an_earlier_request_is_named_and_has_a_cure(project):
    project.write("app.py", FASTAPI)
    for is_cured in (False, True):
        service = Service(project, UVICORN)
        service.post("/cached"), service.post("/cached")
        service.stop()
        result = replay(project, rows(project)[-1]["path"])
        assert result.code == (0 if is_cured else 123), result.stderr
        assert is_cured or ("an earlier request" in result.stderr and '["app:rate"]' in result.stderr)
        project.write("pyproject.toml", '[tool.dejarun]\nboundaries = ["app:rate"]')


def test_a_client_that_leaves_amid_a_stream(project, world):
    world.route("/v1/chat/completions", lambda request: world.answer(replace(request, path="/open-stream")))
    project.write("app.py", FASTAPI.replace('chunk.choices and chunk.choices[0].delta.content or ""', '"word"'))
    service = Service(project, UVICORN)
    connection = service.connect()
    connection.request("POST", "/stream", f'{{"user": "{new_user()}"}}', {"content-type": "application/json"})
    assert connection.getresponse().read(4) == b"word"
    connection.close()
    service.wait_for(lambda: not any(row["running"] for row in rows(project)))
    service.stop()
    assert_apart_and_replayable(project, world, 1)


@pytest.mark.parametrize(
    ("each", "command"),
    [
        ("app:app", (*GUNICORN, "--workers", "2", "--threads", "4", "--preload")),
        ("app:create_app()", (*GUNICORN[:3], "app:create_app()", *GUNICORN[4:], "--workers", "2")),
    ],
)
def test_forked_workers_of_a_wsgi_app(project, world, each, command):
    project.write("app.py", FLASK)
    service = Service(project, command, each=each)
    answers = service.post_all(["/agent", "/stream", "/crash"] * 4)
    assert [status for status, _ in answers] == [200, 200, 500] * 4, service.log
    assert "not captured" not in service.stop()
    assert len(rows(project, "--failed")) == 4
    assert_apart_and_replayable(project, world, 12)


@pytest.mark.parametrize(
    ("each", "first", "last"),
    [
        ("app:app", "", 'uvicorn.run("app:app", port=int(sys.argv[1]), workers=2)'),
        (None, 'import dejarun; dejarun.install(each="app:app")', "uvicorn.run(app, port=int(sys.argv[1]))"),
    ],
    ids=["spawned workers", "install"],
)
def test_a_script_that_starts_its_own_server(project, world, each, first, last):
    project.write("app.py", f'{first}\n{FASTAPI}\nif __name__ == "__main__":\n    import sys, uvicorn\n    {last}\n')
    service = Service(project, (sys.executable, "app.py", "{port}"), each=each, env={"PYTHONHASHSEED": "5"})
    assert [status for status, _ in service.post_all(["/agent"] * 3)] == [200] * 3, service.log
    service.stop()
    assert_apart_and_replayable(project, world, 3)
