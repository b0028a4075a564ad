"""redis-py against a real server, which is gone by the time of the replay."""

import re

import pytest
from support.redis_server import RedisServer

import dejarun

# Written for asyncio. The blocking client's program is the same without `await` and `async`.
TOUR = """
    import asyncio, os, sys
    if sys.argv[2] == "python":
        sys.modules["hiredis"] = None
    import redis, redis.asyncio as client

    async def attempt(function, *args):
        try:
            print(await function(*args))
        except redis.RedisError as error:
            print(type(error), error, repr(error))

    async def main():
        options = {"protocol": int(sys.argv[1]), "health_check_interval": 30}
        if redis.VERSION < (5,):
            del options["protocol"]
        r = client.from_url(os.environ["REDIS_URL"], **options)
        print(redis.utils.HIREDIS_AVAILABLE, await r.set("n", 1), await r.incrbyfloat("n", 0.5), await r.get("none"))
        await r.hset("h", mapping={"a": b"\\xff\\x00", "b": 2})
        await r.sadd("s", *range(200))
        await r.zadd("z", {"a": 1.5, "b": float("inf")})
        print(await r.hgetall("h"), await r.smembers("s"), await r.zrange("z", 0, -1, withscores=True))
        print(await r.time(), await r.lastsave(), (await r.info("server"))["process_id"])
        print([member async for member in r.sscan_iter("s", count=50)], [key async for key in r.scan_iter()])
        await r.rpush("jobs", "one")
        print(await r.blpop("jobs", 1), await r.blpop("jobs", 0.01))
        await r.xadd("log", {"said": "hello"})
        await r.xgroup_create("log", "readers", 0)
        print(await r.xreadgroup("readers", "me", {"log": ">"}, block=10), await r.xpending("log", "readers"))
        await attempt(r.lpush, "n", 1)
        await attempt(r.set, "n", None)
        await attempt(r.evalsha, "0" * 40, 0)

        double = r.register_script("return {KEYS[1], ARGV[1] * 2}")
        print(await double(["k"], [2]), await double(["k"], [3]))
        async with r.pipeline(transaction=False) as pipe:
            await r.register_script("return 7")(client=pipe)
            print(await pipe.get("n").lpush("n", 1).smembers("s").execute(raise_on_error=False), len(pipe))
            await attempt(pipe.lpush("n", 1).execute)
        async with r.pipeline() as pipe:
            for interfere in (True, False):
                await pipe.watch("c")
                print(await pipe.get("c"), pipe.watching)
                if interfere:
                    await r.incr("c")
                pipe.multi()
                await attempt(pipe.incr("c").execute)
            await pipe.watch("c")
        print(pipe.watching)

        async with r.lock("lock", timeout=60) as lock:
            print(await lock.extend(5), await r.lock("lock", sleep=0.005).acquire(blocking_timeout=0.02))
        async with r.pubsub() as subscriber:
            await subscriber.subscribe("news")
            print(await subscriber.get_message(timeout=60), await r.publish("news", "hello"))
            async for message in subscriber.listen():
                print(message)
                await subscriber.unsubscribe()
            await subscriber.psubscribe("*")
        print(subscriber.subscribed)
        async with r.client() as single:
            print(await single.select(1), await single.get("n"))
        await getattr(r, "aclose", r.close)()

    asyncio.run(main())
"""


def written_for(style, source):
    if style == "asyncio":
        return source
    source = source.replace("redis.asyncio as", "redis as").replace("asyncio.run(main())", "main()")
    return re.sub(r"\b(await|async) ", "", source).replace("aclose", "close")


@pytest.mark.parametrize(
    ("style", "protocol", "parser"),
    [
        ("blocking", "2", "python"),
        ("blocking", "3", "hiredis"),
        ("asyncio", "2", "hiredis"),
        ("asyncio", "3", "python"),
    ],
)
def test_commands_replay_with_the_server_gone(project, roundtrip, redis_server, style, protocol, parser):
    recorded, _ = roundtrip(written_for(style, TOUR), protocol, parser, between=redis_server.stop)
    assert recorded.code == 0 and "agent.py:" not in recorded.stderr, recorded.stderr
    assert recorded.stdout.startswith(f"{parser == 'hiredis'} True 1.5 None")
    assert "WatchError" in recorded.stdout and "NoScriptError" in recorded.stdout
    names = [step.name for step in dejarun.open(project.tape).steps]
    assert names[:2] == ["SET n", "INCRBYFLOAT n"] and names.count("EVALSHA k") == 2 and "transaction INCRBY" in names
    assert not [name for name in names if name.startswith(("HELLO", "AUTH", "CLIENT", "PING", "SCRIPT", "UNWATCH"))]


def test_no_password_is_on_the_tape(project, roundtrip, redis_server):
    project.live_env.pop("REDIS_URL")
    source = f"""
        import redis
        r = redis.Redis("127.0.0.1", {redis_server.port}, password="{redis_server.password}")
        r.auth("{redis_server.password}")
        r.config_get("requirepass")
        r.acl_setuser("ann", enabled=True, passwords=["+annsword"])
        r.pipeline(transaction=False).config_set("masterauth", "mastersword").execute()
    """
    assert roundtrip(source, between=redis_server.stop)[0].code == 0
    tape = repr([(step.name, step.request, step.response) for step in dejarun.open(project.tape).steps])
    assert "masterauth" in tape
    assert not [word for word in (redis_server.password, "annsword", "mastersword") if word in tape]


@pytest.mark.parametrize("style", ["blocking", "asyncio"])
def test_a_server_that_was_down_is_down_again(roundtrip, redis_server, style):
    redis_server.stop()
    source = """
        import asyncio, os, redis, redis.asyncio as client
        async def main():
            r = client.from_url(os.environ["REDIS_URL"])
            try:
                await r.get("k")
            except redis.ConnectionError as error:
                print(error)
            pipe = r.pipeline().incr("k")
            for _ in range(2):
                try:
                    await pipe.execute()
                except redis.ConnectionError:
                    print(len(pipe), "kept")
            async with r.client():
                pass
        asyncio.run(main())
    """
    recorded, replayed = roundtrip(written_for(style, source), code=1)
    assert recorded.stdout.count("1 kept") == 2
    assert "connecting to 127.0.0.1" in recorded.stdout and "redis.exceptions.ConnectionError" in replayed.stderr


def test_tasks_that_share_a_small_pool_keep_their_order(roundtrip, redis_server):
    source = """
        import asyncio, os, redis.asyncio as redis
        async def work(r, n):
            async with r.lock("turn", sleep=0.001), r.pipeline() as pipe:
                await pipe.watch("total")
                print(n, await r.incr("total"))
            try:
                print(n, await asyncio.wait_for(r.blpop("nothing"), 0.005))
            except TimeoutError:
                print(n, "gave up")
        async def main():
            pool = redis.BlockingConnectionPool.from_url(os.environ["REDIS_URL"], max_connections=3)
            async with redis.Redis(connection_pool=pool) as r:
                await asyncio.gather(*(work(r, n) for n in range(12)))
            await pool.disconnect()
        asyncio.run(main())
    """
    assert roundtrip(source, between=redis_server.stop)[0].stdout.count("gave up") == 12


def test_threads_and_a_subscriber_in_a_thread(roundtrip, redis_server):
    source = """
        import os, queue, redis
        from concurrent.futures import ThreadPoolExecutor
        r, heard = redis.from_url(os.environ["REDIS_URL"], decode_responses=True), queue.Queue()
        subscriber = r.pubsub()
        subscriber.subscribe(news=heard.put)
        subscriber.get_message(timeout=60)
        thread = subscriber.run_in_thread(0.01)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: r.publish("news", f"{n} {r.incr('count')}"), range(12)))
        print([heard.get()["data"] for _ in range(12)])
        thread.stop()
        thread.join()
    """
    assert roundtrip(source, between=redis_server.stop)[0].code == 0


PARSING = """
    import os, redis
    r = redis.from_url(os.environ["REDIS_URL"], db=0)
    r.set_response_callback("GET", int)
    r.set("n", 41)
    print(r.get("n"), r.pipeline().get("n").execute())
"""


def test_the_programs_own_parser_runs_in_a_replay_and_another_request_diverges(project, roundtrip, redis_server):
    assert roundtrip(PARSING, between=redis_server.stop)[0].stdout == "41 [41]\n"
    project.write("agent.py", PARSING.replace("int)", "float)"))
    assert project.replay().stdout == "41.0 [41.0]\n"
    for old, new in [("41", "42"), ("db=0", "decode_responses=True"), ("e()", "e(False)")]:
        project.write("agent.py", PARSING.replace(old, new))
        assert project.replay().code == 123, new


def test_an_edit_to_how_a_reply_is_parsed_is_noticed(project, redis_server):
    source = """
        import os, redis
        r = redis.from_url(os.environ["REDIS_URL"], decode_responses=True)
        r.zrange("z", 0, -1, withscores=True, score_cast_func=lambda score: float(score) * 2)
        r.sort("l", get=["#", "#"], groups=True)
        r.execute_command("GET", "k")
    """
    project.record(source)
    project.write("agent.py", source.replace("* 2", "* 3"))
    assert "parser <lambda> was edited" in project.replay().report["drift"][0]["message"]
    project.write("agent.py", source + "    len('a harmless edit')")
    assert project.replay().report["verdict"] == "reproduced"
    lenient = ("decode_responses=True", 'decode_responses=True, encoding_errors="replace"')
    for old, new in [("groups=True", "groups=False"), ('"k"', '"k", NEVER_DECODE=[]'), lenient]:
        project.write("agent.py", source.replace(old, new))
        assert project.replay().code == 123, new


@pytest.mark.parametrize("style", ["blocking", "asyncio"])
def test_a_fork_makes_redis_live(project, redis_server, style):
    source = """
        import asyncio, os, redis.asyncio as client
        async def main():
            async with client.from_url(os.environ["REDIS_URL"]) as r, r.pipeline() as pipe:
                await pipe.watch("n")
                pipe.multi()
                print(await pipe.incr("n").execute(), await r.register_script("return redis.call('get', 'n')")())
        asyncio.run(main())
    """
    project.record(written_for(style, source))
    redis_server.client.script_flush()
    fork = project.outside / "fork.tape"
    keyless = project.replay("--live", "db", "-o", fork)
    assert keyless.code != 0 and "only a placeholder for the password" in keyless.stderr
    forked = project.replay("--live", "db", "-o", fork, env={"REDIS_URL": redis_server.url})
    assert (forked.code, forked.stdout) == (0, "[2] b'2'\n"), forked.stderr
    redis_server.stop()
    again = project.dejarun("replay", fork)
    assert (again.code, again.stdout) == (0, forked.stdout), again.stderr


def test_a_connection_taken_from_the_pool_is_reported_and_then_refused(project, redis_server):
    recorded = project.record("""
        import os, redis
        r = redis.from_url(os.environ["REDIS_URL"])
        r.ping()
        r.connection_pool.get_connection(*["PING"] * (redis.VERSION < (5, 3))).send_command("PING")
    """)
    assert "agent.py:4: a socket connection to 127.0.0.1" in recorded.stderr
    replayed = project.replay()
    assert replayed.code == 123 and "socket connect 127.0.0.1" in replayed.stderr


@pytest.fixture
def sentinel_port(tmp_path, redis_server):
    watched = (
        f"sentinel monitor shop 127.0.0.1 {redis_server.port} 1",
        f"sentinel auth-pass shop {redis_server.password}",
    )
    (tmp_path / "sentinel.conf").write_text("\n".join(watched))
    sentinel = RedisServer(tmp_path, "sentinel.conf", "--sentinel", ready="+monitor", password=redis_server.password)
    yield sentinel.port
    sentinel.stop()


@pytest.mark.parametrize("style", ["blocking", "asyncio"])
def test_a_master_behind_sentinel_is_not_written_to_again(project, roundtrip, redis_server, sentinel_port, style):
    source = f"""
        import asyncio, os, urllib.parse, redis.asyncio as client
        async def main():
            login = {{"password": urllib.parse.urlsplit(os.environ["REDIS_URL"]).password}}
            sentinel = client.Sentinel([("127.0.0.1", {sentinel_port})], sentinel_kwargs=login, **login)
            r = sentinel.master_for("shop")
            print(await sentinel.discover_master("shop"), await r.incr("n"), await r.pipeline().incr("n").execute())
        asyncio.run(main())
    """
    recorded, _ = roundtrip(written_for(style, source))
    assert recorded.stdout == f"('127.0.0.1', {redis_server.port}) 1 [2]\n" and project.uncaptured() == []
    assert redis_server.client.get("n") == b"2"


def test_set_gives_a_reply_in_the_form_that_the_client_has(project, redis_server):
    project.record("""
        import os, redis
        raw, text = (redis.from_url(os.environ["REDIS_URL"], decode_responses=decodes) for decodes in (False, True))
        print(raw.hgetall("h"), text.get("k"), raw.pipeline().incr("n").get("k").execute())
    """)
    fork = project.replay("--set", '1={"a": "b"}', "--set", "2=c", "--set", '3=[7, "d"]')
    assert fork.stdout == "{b'a': b'b'} c [7, b'd']\n", fork.stderr
    assert project.dejarun("replay", fork.report["tape"]).stdout == fork.stdout
    assert "one reply for each of its 2 commands" in project.replay("--set", "3=[7]").stderr
