"""Programs whose output depends on who finishes first."""

import random
import signal
import time

import pytest
from support.project import DEJARUN


@pytest.fixture(autouse=True)
def jitter(world):
    world.route("/jitter", lambda _: time.sleep(random.random() * 0.01) or {"value": random.random()})


ASYNC_HEAD = """
import asyncio, os, random, threading, time, anyio, httpx
URL, log = os.environ["WORLD_URL"], []
async def get(client, name):
    log.append((name, (await client.get(URL + "/jitter")).json()["value"]))
    return name
"""
ASYNC = {
    "hops": """
async def busy(client, name):
    for _ in range(5):
        await get(client, name)
        for hop in range(random.randrange(60)):
            await asyncio.sleep(0)
            log.append(name)
async def work(client):
    await asyncio.gather(*(busy(client, name) for name in "abcde"))
""",
    "timeouts and cancellation": """
async def racer(client, name):
    try:
        async with asyncio.timeout(random.random() * 0.03):
            await get(client, name)
    except TimeoutError:
        log.append(name + " late")
async def work(client):
    for _ in range(4):
        await asyncio.gather(*(racer(client, name) for name in "abcd"))
        tasks = [asyncio.create_task(get(client, name)) for name in "wxyz"]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        log.append([task.get_name() for task in done])
        for task in pending:
            task.cancel()
        log.append(await asyncio.gather(*tasks, return_exceptions=True))
""",
    "queues and semaphores": """
async def work(client):
    queue, limit = asyncio.Queue(2), asyncio.Semaphore(2)
    async def worker(name):
        while True:
            item = await queue.get()
            async with limit:
                await get(client, (name, item))
            await asyncio.sleep(random.random() * 0.003)
            queue.task_done()
    workers = [asyncio.create_task(worker(name)) for name in "abcd"]
    for item in {"p", "q", "r", "s", "t", "u", "v", "w"}:
        await queue.put(item)
    await queue.join()
    for finished in asyncio.as_completed([get(client, name) for name in "xyz"]):
        log.append(await finished)
""",
    "threads and the loop": """
def blocking(name, loop, client):
    value = httpx.get(URL + "/jitter").json()
    loop.call_soon_threadsafe(log.append, name)
    return value, asyncio.run_coroutine_threadsafe(get(client, name), loop).result(), threading.current_thread().name
async def one(client, name):
    log.append(await asyncio.to_thread(blocking, name, asyncio.get_running_loop(), client))
    log.append(await anyio.to_thread.run_sync(lambda: (time.sleep(random.random() / 200), name)))
async def work(client):
    await asyncio.gather(*(one(client, name) for name in "abcde"), *(get(client, n) for n in range(4)))
""",
    "anyio scopes": """
async def one(client, name, group):
    try:
        with anyio.move_on_after(random.random() * 0.03):
            await get(client, name)
            group.cancel_scope.cancel()
        await anyio.sleep(60)
    finally:
        log.append(name + " out")
async def work(client):
    for _ in range(4):
        async with anyio.create_task_group() as group:
            for name in "abcd":
                group.start_soon(one, client, name, group)
            await get(client, "host")
            group.cancel_scope.cancel()
""",
}


def async_program(name, loop):
    run = "import uvloop\nuvloop.run(main())" if loop == "uvloop" else "asyncio.run(main())"
    main = "async def main():\n    async with httpx.AsyncClient() as client:\n        await work(client)\n"
    return f"{ASYNC_HEAD}{ASYNC[name]}{main}{run}\nprint(log)\n"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("name", ASYNC)
def test_tasks(roundtrip, name, loop):
    recorded, _ = roundtrip(async_program(name, loop))
    assert recorded.code == 0, recorded.stderr


THREAD_HEAD = """
import logging, os, queue, random, sys, threading, time, requests
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed, wait
session = requests.Session()
def get(_=None):
    return session.get(os.environ["WORLD_URL"] + "/jitter").json()["value"], threading.current_thread().name
"""
THREADS = {
    "pool": """
with ThreadPoolExecutor(3) as pool:
    for future in as_completed([pool.submit(get) for _ in range(12)]):
        print(future.result())
    pending = {pool.submit(get) for _ in range(9)}
    while pending:
        done, pending = wait(pending, timeout=0.004, return_when=FIRST_COMPLETED)
        print([future.result() for future in done])
    futures = [pool.submit(get) for _ in range(9)]
    futures[0].result()
    print([future.cancel() for future in futures])
""",
    "queue workers": """
jobs, results = queue.Queue(), queue.SimpleQueue()
def work():
    while True:
        results.put((jobs.get(), get()))
        jobs.task_done()
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
for n in range(16):
    jobs.put(n)
jobs.join()
while not results.empty():
    print(results.get())
""",
    "replies appended with no lock": """
import openai
client, replies = openai.OpenAI(), []
def ask(n):
    replies.append(client.chat.completions.create(model="m", messages=[{"role": "user", "content": str(n)}]))
with ThreadPoolExecutor(6) as pool:
    list(pool.map(ask, range(24)))
print([reply.id for reply in replies])
""",
    "prints and logs": """
logging.basicConfig(stream=sys.stdout, level="INFO", format="%(asctime)s %(threadName)s %(process)d %(message)s")
def work(n):
    for _ in range(4):
        print(n, get(), "done")
        logging.info("%s", get())
threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()
""",
    "spinner, timer and daemon": """
stop, limit, total, lock = threading.Event(), threading.Semaphore(2), [], threading.RLock()
def spin():
    while not stop.is_set():
        print(".", end="")
        time.sleep(0.002)
def heartbeat():
    while True:
        time.sleep(600)
        get()
def work(n):
    with limit:
        value = get()
    with lock, lock:
        total.append((n, value))
threading.Thread(target=heartbeat, daemon=True).start()
spinner = threading.Thread(target=spin); spinner.start()
with ThreadPoolExecutor(5) as pool:
    list(pool.map(work, range(10)))
threading.Timer(0.01, stop.set).start()
while spinner.is_alive():
    spinner.join(0.003)
    print("waiting")
print(total)
""",
}


@pytest.mark.parametrize("name", THREADS)
def test_threads(roundtrip, name):
    recorded, _ = roundtrip(THREAD_HEAD + THREADS[name])
    assert recorded.code == 0, recorded.stderr


def test_a_race_with_no_lock_is_reproduced_or_reported(project):
    recorded = project.record(
        THREAD_HEAD
        + """
found = []
def work(n):
    get()
    sum(range(random.randrange(2_000_000)))
    found.append(n)
    sum(range(random.randrange(2_000_000)))
with ThreadPoolExecutor(6) as pool:
    list(pool.map(work, range(12)))
print(found)
"""
    )
    replayed = project.replay()
    assert (replayed.code, replayed.stdout == recorded.stdout) in [(0, True), (123, False)]


def test_the_later_call_finishes_first_again(roundtrip, world):
    import threading

    seen = threading.Event()
    world.route("/slow", lambda _: seen.wait() and {})
    world.route("/seen", lambda _: seen.set() or {})
    recorded, _ = roundtrip("""
        import asyncio, os, httpx
        async def main():
            finished = []
            async with httpx.AsyncClient(base_url=os.environ["WORLD_URL"]) as client:
                async def slow():
                    await client.get("/slow")
                    finished.append("slow")
                async def quick():
                    await client.get("/random")
                    finished.append("quick")
                    await client.get("/seen")
                await asyncio.gather(slow(), quick())
            print(finished)
        asyncio.run(main())
    """)
    assert recorded.stdout == "['quick', 'slow']\n"


def test_calls_started_from_a_set_of_coroutines_get_their_own_replies(project):
    source = """
        import asyncio, os, httpx
        async def main():
            async with httpx.AsyncClient(base_url=os.environ["WORLD_URL"]) as client:
                replies = await asyncio.gather(*[client.get("/echo", params={"n": n}) for n in ORDER])
            print(sorted((r.json()["query"]["n"], r.json()["value"]) for r in replies))
        asyncio.run(main())
    """
    recorded = project.record(source.replace("ORDER", "'abc'"))
    project.write("agent.py", source.replace("ORDER", "'cab'"))
    assert (replayed := project.replay()).code == 0 and replayed.stdout == recorded.stdout


def test_sleeps_are_skipped(project):
    source = "import asyncio, time\nWAIT = {}\ntime.sleep(WAIT)\nasyncio.run(asyncio.sleep(WAIT))\nprint('up')\n"
    project.record(source.format(0.01))
    project.write("agent.py", source.format(10**6))
    assert project.replay().stdout == "up\n"


def test_added_sleeps_return_and_added_timeouts_fire(project):
    source = """
        import asyncio, os, httpx
        async def main():
            async with httpx.AsyncClient() as client:
                pass  # here
                print((await client.get(os.environ["WORLD_URL"] + "/random")).json())
        asyncio.run(main())
    """
    recorded = project.record(source)
    added = """await asyncio.sleep(5000)
                try:
                    await asyncio.wait_for(asyncio.sleep(9000), 1000)
                except TimeoutError:
                    print("timed out")"""
    project.write("agent.py", source.replace("pass  # here", added))
    assert (replayed := project.replay()).code == 0 and replayed.stdout == "timed out\n" + recorded.stdout


def test_a_removed_timeout_ends_in_a_report(project):
    source = """
        import asyncio, os, httpx
        async def main():
            try:
                await asyncio.wait_for(httpx.AsyncClient().get(os.environ["WORLD_URL"] + "/hang"), 0.5)
            except TimeoutError:
                print("late")
        asyncio.run(main())
    """
    assert project.record(source).stdout == "late\n"
    project.write("agent.py", source.replace("0.5", "None"))
    replayed = project.replay()
    assert replayed.code == 123 and "cancelled in the recording" in replayed.stderr


@pytest.mark.parametrize(
    "edit",
    [
        ("    for future", "    print('added')\n    logging.warning('added')\n    for future"),
        ("Executor(3)", "Executor(8)"),
    ],
)
def test_threads_still_replay_after_an_edit(project, edit):
    source = THREAD_HEAD.replace(", threading.current_thread().name", "") + THREADS["pool"].partition("    pending")[0]
    recorded = project.record(source)
    project.write("agent.py", source.replace(*edit))
    replayed = project.replay()
    assert replayed.code == 0, replayed.stderr
    assert sorted(replayed.stdout.replace("added\n", "").split()) == sorted(recorded.stdout.split())


def test_an_alarm_rings_where_it_did(roundtrip):
    recorded, _ = roundtrip("""
        import os, signal, urllib.request
        class Late(Exception):
            pass
        def ring(*_):
            raise Late
        signal.signal(signal.SIGALRM, ring)
        for path, seconds in ("/random", 60), ("/hang", 0.3), ("/random", 60):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                print(urllib.request.urlopen(os.environ["WORLD_URL"] + path).read())
            except Late:
                print("late")
            signal.alarm(0)
    """)
    assert recorded.stdout.splitlines()[1] == "late"


WAITS = {
    "request": "import httpx\nhttpx.get(URL)",
    "task": "import asyncio, httpx\nasyncio.run(httpx.AsyncClient().get(URL))",
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_replays(project, world, name):
    body = WAITS[name].replace("\n", "\n    ")
    source = "import os\nURL = os.environ['WORLD_URL'] + '/stop'\n"
    source += f"try:\n    {body}\nexcept KeyboardInterrupt:\n    print('bye')"
    script = project.write("agent.py", source)

    def interrupt(_):
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        world.stopped.wait()
        return {}

    world.route("/stop", interrupt)
    process = project.start(*DEJARUN, "record", "-o", project.tape, "--", "python", script, env=project.live_env)
    assert process.communicate(timeout=60)[0] == b"bye\n"
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, "bye\n"), replayed.stderr
