"""One tape for each call of a function, as in a queue's consumer."""

import sys

import pytest
from support.service import UVICORN, Service, assert_all_replay, replay, rows, users_on

import dejarun

HEAD = """
import asyncio, dataclasses, os, queue, random, secrets, sys, threading
import dejarun, httpx

URL = os.environ["WORLD_URL"]
web, async_web = httpx.Client(), httpx.AsyncClient()
SALT = web.get(f"{URL}/random?start").json()["value"]

@dataclasses.dataclass
class Job:
    user: str
    fails: bool = False

def jobs(count):
    return [Job(f"user-{secrets.token_hex(6)}", n == 1) for n in range(count)]
"""
CONSUMERS = {
    "threads": """
        def handle(client, job):
            got = client.get(f"{URL}/random?{job.user}&{SALT}").json()
            print(got, random.random())
            return got["missing"] if job.fails else got

        def consume(work):
            while job := work.get():
                try:
                    handle(web, job=job)
                except KeyError:
                    pass

        work = queue.Queue()
        threads = [threading.Thread(target=consume, args=(work,)) for _ in range(2)]
        for job in [*jobs(4), None, None]:
            work.put(job)
        for thread in threads:
            thread.start()
    """,
    "a caller's timeout": """
        async def handle(job):
            try:
                return (await async_web.get(f"{URL}/{'hang' if job.fails else 'random'}?{job.user}")).json()
            finally:
                await async_web.post(f"{URL}/echo", json=job.user)

        async def main():
            await asyncio.gather(*(asyncio.wait_for(handle(job), 3) for job in jobs(4)), return_exceptions=True)

        if __name__ == "__main__":
            asyncio.run(main())
    """,
    "a generator": """
        def handle(job):
            for n in range(3):
                yield web.get(f"{URL}/random?{job.user}").json()["missing" if job.fails else "value"]

        for n, job in enumerate(jobs(4)):
            try:
                print(list(zip(range(n + 1), handle(job))))
            except KeyError:
                pass
    """,
    "an async generator": """
        async def handle(job):
            other = asyncio.ensure_future(async_web.get(f"{URL}/random?{job.user}"))
            for n in range(3):
                yield other.done(), (await async_web.get(f"{URL}/random")).json()["missing" if job.fails else "value"]

        async def consume(job):
            async for item in handle(job):
                await asyncio.sleep(random.random() / 100)

        async def main():
            await asyncio.gather(*map(consume, jobs(4)), return_exceptions=True)
            await asyncio.sleep(0.5)

        asyncio.run(main())
    """,
}


def record(project, source, *flags, each="worker:handle", env=None):
    project.write("worker.py", HEAD + project.write("worker.py", source).read_text())
    command = ("record", "--each", each, *flags, "--", sys.executable, "worker.py")
    return project.dejarun(*command, env=project.live_env | (env or {}))


@pytest.mark.parametrize("kind", CONSUMERS)
def test_each_call_has_a_tape_that_replays_without_the_consumer(project, world, kind):
    result = record(project, CONSUMERS[kind])
    assert result.code == 0 and "requests: 4" in result.stderr, result.stderr
    found = rows(project)
    assert sorted(row["failed"] for row in found) == [False, False, False, True]
    assert all(len(users_on(row["path"])) == 1 for row in found)
    world.stop()
    assert_all_replay(project, [row["path"] for row in found])


def test_a_method_of_an_object_that_start_up_made(project):
    source = """
        class Agent:
            def __init__(self):
                self.lock = threading.Lock()

            def handle(self, job):
                with self.lock:
                    return web.get(f"{URL}/random?{job.user}").json()

        agent = Agent()
        if __name__ == "__main__":
            print(agent.handle(jobs(1)[0]))
    """
    recorded = record(project, source, each="worker:Agent.handle")
    result = replay(project, rows(project)[0]["path"])
    assert result.code == 0 and result.stdout == "Agent.handle -> " + recorded.stdout.replace("'", '"'), result.stderr


def test_only_failures_flags_and_a_sample_are_kept_and_all_are_listed(project):
    source = """
        import openai
        from opentelemetry.sdk.trace import TracerProvider
        tracer, model = TracerProvider().get_tracer("shop"), openai.OpenAI()

        def handle(n):
            dejarun.label(ticket=n)
            if n == 0:
                model.chat.completions.create(model="small", messages=[{"role": "user", "content": "a needle"}])
                dejarun.flag("rude answer")
            if n == 1:
                raise ValueError(f"see {dejarun.run_id()}")

        if __name__ == "__main__":
            for n in range(200):
                with tracer.start_as_current_span("job") as span:
                    try:
                        handle(n)
                    except ValueError as error:
                        print(error, f"{span.get_span_context().trace_id:032x}", dejarun.run_id())
    """
    flags = ("--keep", "failures", "--sample", "0.25", "--label", "tier=gold")
    _, run_id, trace_id, outside = record(project, source, *flags, env={"OTEL_SDK_DISABLED": None}).stdout.split()
    found = rows(project)
    assert [row["labels"]["ticket"] for row in found] == [str(n) for n in range(200)] and outside == "None"
    assert [(row["failed"], bool(row["path"])) for row in found[:2]] == [(True, True)] * 2
    assert 20 < sum(bool(row["path"]) for row in found) == len(list(project.path.glob(".dejarun/*.tape"))) < 90
    assert dejarun.open(found[0]["path"]).outcome.failed and found[0]["tokens"] == {"input": 11, "output": 5}
    for flags, expected in [
        (["--failed"], found[:2]),
        (["--label", f"trace_id={trace_id}", "--label", "tier=gold"], found[1:2]),
        (["--model", "small", "--since", "1h"], found[:1]),
        (["--grep", "A NEEDLE"], found[:1]),
        (["--tool", "refund"], []),
        (["--since", "2999-01-01"], []),
    ]:
        assert rows(project, *flags) == expected, flags
    table = project.dejarun("ls", "--failed").stdout
    assert "flagged" in table and "'rude answer'" in table and "ValueError" in table
    result = replay(project, run_id)
    assert (result.code, result.report["verdict"]) == (1, "reproduced") and f"see {run_id}" in result.stderr


def test_arguments_that_cannot_be_stored_and_other_protocols_are_reported_at_once(project, world):
    source = f"""
        import socket
        def handle(lock):
            socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", {world.port}))

        if __name__ == "__main__":
            handle(threading.Lock()), handle(threading.Lock())
            print("served", file=sys.stderr)
    """
    said = record(project, source).stderr.partition("served")[0]
    assert said.count("argument 1 of handle") == said.count("a socket connection") == 1, said
    result = replay(project, rows(project)[0]["path"])
    assert result.code == 125 and "argument 1 of handle" in result.stderr


def test_an_mcp_session_that_start_up_opened(project):
    project.write(
        "server.py",
        """
        import random
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("shop")

        @server.tool()
        def look_up(user: str) -> str:
            return f"{user} {random.random()}"

        server.run()
        """,
    )
    project.write(
        "app.py",
        """
        import contextlib, sys
        from mcp import ClientSession, StdioServerParameters
        from mcp.client.stdio import stdio_client
        from starlette.applications import Starlette
        from starlette.responses import PlainTextResponse
        from starlette.routing import Route

        @contextlib.asynccontextmanager
        async def lifespan(app):
            server = StdioServerParameters(command=sys.executable, args=["server.py"])
            async with stdio_client(server) as streams, ClientSession(*streams) as session:
                await session.initialize()
                yield {"session": session}

        async def ask(request):
            result = await request.state.session.call_tool("look_up", await request.json())
            return PlainTextResponse(result.content[0].text)

        app = Starlette(routes=[Route("/", ask, methods=["POST"])], lifespan=lifespan)
        """,
    )
    service = Service(project, UVICORN)
    answers = service.post_all(["/"] * 2) + service.post_all(["/"])
    assert [status for status, _ in answers] == [200] * 3, service.log
    service.stop()
    tapes = [row["path"] for row in rows(project, "--tool", "look_up")]
    assert [len(users_on(tape)) for tape in tapes] == [1] * 3
    assert_all_replay(project, tapes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--each", "worker"], "MODULE:NAME"),
        (["--each", "absent:handle"], "there is no module absent"),
        (["--each", "worker:handel"], "It has Agent, handle"),
        (["--each", "worker:Agent.absent"], "defines no Agent.absent"),
        (["--each", "worker:handle", "-o", "x.tape"], "DEJARUN_STORE"),
        (["--each", "worker:handle", "--sample", "0.1"], "--keep failures"),
        (["--each", "worker:handle", "--keep", "failures", "--sample", "5"], "from 0 to 1"),
        (["--keep", "failures"], "--each"),
    ],
)
def test_bad_input_is_refused_before_the_service_starts(project, flags, cause):
    project.write("worker.py", "print('started')\ndef handle(): pass\nclass Agent: pass")
    result = project.dejarun("record", *flags, "--", sys.executable, "worker.py")
    assert (result.code, result.stdout) == (125, "") and cause in result.stderr, result.stderr


def test_a_tape_cannot_name_a_function_that_is_not_the_projects(project):
    project.write("worker.py", "from shlex import quote\nif __name__ == '__main__': quote('a')")
    assert project.dejarun("record", "--each", "worker:quote", "--", sys.executable, "worker.py").code == 0
    result = replay(project, rows(project)[0]["path"])
    assert result.code == 125 and "not the project's own" in result.stderr
    assert replay(project, project.tape, "--", sys.executable).code == 0
