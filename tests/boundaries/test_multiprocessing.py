from textwrap import dedent, indent

import pytest

HEAD = """
import asyncio, dataclasses, os, queue, sys, time
import concurrent.futures as cf, multiprocessing as mp, multiprocessing.connection

@dataclasses.dataclass
class Finding:
    topic: object
    text: str

def work(topic, other=None):
    time.sleep(os.urandom(1)[0] / 10000)
    if topic == "bad":
        raise KeyError(os.urandom(3).hex())
    print("working on", topic, os.urandom(2).hex(), flush=True)
    return Finding(topic, os.urandom(4).hex())

def serve(jobs, results, pipe, done, total):
    for topic in iter(jobs.get, None):
        results.put(work(topic))
        with total.get_lock():
            total.value += os.urandom(1)[0]
    pipe.send(work(pipe.recv()))
    done.set()
    sys.exit(4)

def fill(table, items, lock):
    with lock:
        table["found"] = work("shared")
        items.append(os.urandom(2))

def unstorable():
    return work
"""


def program(body, method="fork"):
    return f"{HEAD}\nif __name__ == '__main__':\n    mp.set_start_method({method!r})\n{indent(dedent(body), '    ')}"


CASES = {
    "pool": """
        print("starting")
        with mp.Pool(3, initializer=work, initargs=("setup",)) as pool:
            print(pool.map(work, range(20)), pool.starmap(work, [(1, 2), (3, 4)]), list(pool.imap(work, "ab")))
            for finding in pool.imap_unordered(work, (n for n in range(6))):
                print(finding, flush=True)
            for result in [pool.apply_async(work, (t,), {}, print, print) for t in ("a", "bad", "c")]:
                result.wait()
            try:
                pool.apply(work, ("bad",))
            except KeyError as error:
                print(error, error.__cause__)
            try:
                pool.apply_async(time.sleep, (60,)).get(0.05)
            except mp.TimeoutError:
                print("too slow")
        pool = mp.Pool(1, maxtasksperchild=1)
        results = [pool.apply_async(print, (n,)) for n in range(2)]
        pool.close()
        pool.join()
        print([result.ready() for result in results])
        left_open = mp.Pool(1)
        print(left_open.apply(work, (9,)))
    """,
    "executor": """
        async def in_loop(pool):
            loop = asyncio.get_running_loop()
            for done in asyncio.as_completed([loop.run_in_executor(pool, work, n) for n in range(3)]):
                print(await done)
        with cf.ProcessPoolExecutor(2) as pool:
            for future in cf.as_completed([pool.submit(work, topic) for topic in ("a", "bad", "c")]):
                print(future.exception() or future.result(), flush=True)
            print(list(pool.map(work, range(5), chunksize=2)))
            asyncio.run(in_loop(pool))
            print(type(pool.submit(os._exit, 1).exception()))
        left_open = cf.ProcessPoolExecutor(1)
        for n in range(3):
            left_open.submit(work, n).add_done_callback(lambda future: print(future.result()))
    """,
    "process": """
        jobs, results, (ours, theirs), done, total = mp.SimpleQueue(), mp.Queue(), mp.Pipe(), mp.Event(), mp.Value("i")
        child = mp.Process(target=serve, args=(jobs, results, theirs, done, total))
        child.start()
        for topic in "ab":
            jobs.put(topic)
            print(results.get(), results.empty(), done.is_set(), child.is_alive())
        try:
            results.get(timeout=0.01)
        except queue.Empty:
            jobs.put(None)
        ours.send("piped")
        print(mp.connection.wait([ours]) == [ours], ours.recv(), done.wait(), total.value)
        mp.connection.wait([child.sentinel])
        child.join()
        print(child.name, child.pid, child.exitcode)
        mp.Process(target=time.sleep, args=(60,), daemon=True).start()
        mp.Process(target=work, args=("joined at exit",)).start()
    """,
    "manager": """
        with mp.Manager() as manager:
            table, items, lock, inbox = manager.dict(a=1), manager.list(), manager.Lock(), manager.Queue()
            with mp.Pool(2) as pool:
                pool.starmap(fill, [(table, items, lock)] * 2)
            table["nested"] = manager.list([1])
            inbox.put(3)
            print(table["found"], list(items), [key for key in table], table["nested"][0], inbox.get(), items)
    """,
}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("case", CASES)
def test_replays(roundtrip, project, case, method):
    recorded, replayed = roundtrip(program(CASES[case], method))
    assert recorded.code == 0, recorded.stderr
    assert "working on" in recorded.stdout
    assert "Traceback" not in recorded.stderr + replayed.stderr
    assert project.show()["uncaptured"] == []


def test_other_arguments_diverge_and_other_code_drifts(project):
    source = program("with mp.Pool(1) as pool:\n    print(list(pool.imap(work, ['tea'])))")
    project.record(source)
    project.write("agent.py", source.replace("working on", "busy with"))
    assert "ran in a child process" in project.replay().report["drift"][0]["message"]
    project.write("agent.py", source.replace("tea", "coffee"))
    replayed = project.replay()
    assert replayed.code == 123
    assert "coffee" in replayed.stderr


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ("with mp.Pool(1) as pool:\n    pool.apply(unstorable)", "cannot be stored"),
        ("raw = mp.RawValue('i')\nmp.Process(target=work, args=(1,)).start()", "raw memory"),
        ("mp.util.spawnv_passfds(b'/bin/sh', [b'sh', b'-c', b':'], [])", "own means"),
    ],
)
def test_what_is_not_captured_is_reported(project, body, what):
    recorded = project.record(program(f"{body}\nprint('unharmed')"))
    assert "unharmed" in recorded.stdout
    assert any(what in each["what"] for each in project.show()["uncaptured"])
    assert project.replay().code == 123


@pytest.mark.parametrize("ending", ["list(results)", "next(results)", "pool.close(); pool.join()"])
def test_a_thread_pool_shuts_down_as_it_did(roundtrip, ending):
    roundtrip(f"""
        import os, sys
        from multiprocessing.pool import ThreadPool

        sys.setswitchinterval(1e-6)
        for _ in range(60):
            with ThreadPool(2) as pool:
                results = pool.imap_unordered(os.urandom, [2] * 6)
                print(next(results))
                {ending}
    """)
