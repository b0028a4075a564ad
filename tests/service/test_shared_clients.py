"""Requests that share a Redis pool, a gRPC channel and an SMTP connection, whichever of them opened it."""

from support.other_servers import OtherServers
from support.service import UVICORN, Service, assert_all_replay, replay, rows, users_on

APP = """
import asyncio, json, os, smtplib, dejarun, grpc, redis, redis.asyncio as aio
URL, SMTP = os.environ["REDIS_URL"], int(os.environ["SMTP"])
r = aio.Redis(connection_pool=aio.BlockingConnectionPool.from_url(URL, max_connections=3))
blocking = redis.from_url(URL)
echo = r.register_script("return ARGV[1]")
shout = grpc.insecure_channel("127.0.0.1:" + os.environ["GRPC"]).unary_unary("/shop/One")
mail = smtplib.SMTP(local_hostname="me")

@dejarun.tool
def ask():
    return shout(b"hello").decode()

@dejarun.tool
def tell():
    if mail.sock is None:
        mail.connect("127.0.0.1", SMTP)
    return mail.noop()[0]

async def count(user):
    async with r.lock("count", sleep=0.002), r.pipeline() as pipe:
        await pipe.watch(user)
        pipe.multi()
        return await pipe.incr("total").execute()

async def app(scope, receive, send):
    if scope["type"] == "http":
        user = json.loads((await receive())["body"])["user"]
        if scope["path"] == "/tools":
            said = ask(), tell()
        elif scope["path"] == "/bare":
            said = shout(b"bare")
        else:
            said = await asyncio.gather(count(user), echo(args=[user]), asyncio.to_thread(blocking.incr, "other"))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": repr(said).encode()})
"""


def test_cold_and_warm_requests_replay_with_the_servers_gone(project, redis_server):
    project.write("app.py", APP)
    with OtherServers() as servers:
        service = Service(project, UVICORN, env=servers.env)
        answers = service.post_all(["/redis"] * 6) + [service.post(path) for path in ("/tools", "/tools", "/bare")]
        assert {status for status, _ in answers} == {200}, service.log
        service.stop()
    redis_server.stop()

    tapes = {path: [row["path"] for row in rows(project, "--grep", path)] for path in ("/redis", "/tools", "/bare")}
    assert [len(users_on(tape)) for tape in tapes["/redis"]] == [1] * 6
    assert_all_replay(project, tapes["/redis"])
    for replayed in [replay(project, tape) for tape in tapes["/tools"]]:
        assert (replayed.code, replayed.stdout) == (0, "POST /tools -> 200\n('HELLO', 250)\n"), replayed.stderr
    assert_all_replay(project, tapes["/bare"])
