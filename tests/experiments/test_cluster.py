"""`dejarun test --cluster`, on a real Dask scheduler and worker processes."""

import json
import os
import shutil
import socket
import sys
import threading

import pytest

from dejarun._experiments.cluster import project_copy
from dejarun._experiments.cluster.scheduler import _Task
from dejarun._experiments.suite.jobs import Job, Result
from dejarun._experiments.suite.verdicts import CUT, Verdict

distributed = pytest.importorskip("distributed")

AGENT = """
import json, os, sys, urllib.request
from shop import greeting

def post(url, data):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(data).encode(), headers)))

prompt = open("prompt.txt").read() + greeting(sys.argv[1])
asked = {"model": "good", "messages": [{"role": "user", "content": prompt}]}
post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", asked)
post(os.environ["WORLD_URL"] + "/refund", {"order": sys.argv[1]})
"""
WORKER_KEY = "sk-" + "0f3a9c71e2" * 4
IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
# The scheduler's HTTP server is kept on loopback too.
SCHEDULER = """
import asyncio, distributed
async def main():
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as it:
        print(it.address, flush=True)
        await it.finished()
asyncio.run(main())
"""
WORKER = """
import asyncio, sys, distributed
async def main():
    options = {"host": "127.0.0.1", "nthreads": 1, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with distributed.Worker(sys.argv[1], **options) as it:
        print(it.address, flush=True)
        await it.finished()
asyncio.run(main())
"""


class Shop:
    """An agent's tapes, and a cluster that starts outside the project, with a key of its own."""

    def __init__(self, project, world):
        self.project, self.asked, self.refunds, self.workers = project, [], [], []
        self.on_call = self.on_refund = lambda: None
        self.local = {"PYTHONPATH": project.path / "src"}
        self.scratch = project.outside / "tmp"
        self.scratch.mkdir()
        world.route("/v1/chat/completions", self._model)
        world.route("/refund", self._refund)
        project.write("src/shop.py", "def greeting(order): return order")
        project.write("prompt.txt", "Refund ")
        (project.path / "tapes").mkdir()

    def _model(self, request):
        self.asked.append({name.lower(): value for name, value in dict(request.headers).items()}["authorization"])
        self.on_call()
        return {"model": "good", "choices": [{"index": 0, "message": {"role": "assistant", "content": "Yes."}}]}

    def _refund(self, request):
        self.refunds.append(request.json()["order"])
        self.on_refund()
        return {}

    def record(self, *orders, copies=1):
        for order in orders:
            assert self.project.record(AGENT, order, env=self.local).code == 0
            for n in range(copies):
                shutil.copy(self.project.tape, self.project.path / "tapes" / f"{order}{n}.tape")
        self.asked, self.refunds = [], []

    def _start(self, *words):
        env = self.project.live_env | {"OPENAI_API_KEY": WORKER_KEY, "TMPDIR": self.scratch}
        with open(self.project.outside / "dask.log", "ab") as log:
            return self.project.start(sys.executable, "-c", *words, env=env, cwd=self.project.outside, stderr=log)

    def start(self, workers):
        self.scheduler = self._start(SCHEDULER)
        self.address = self.scheduler.stdout.readline().decode().strip()
        self.workers = [self._start(WORKER, self.address) for _ in range(workers)]
        assert all(each.stdout.readline() for each in self.workers), (self.project.outside / "dask.log").read_text()

    def kill_a_busy_worker(self):
        def descendants(pid):
            found = []
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children") as file:
                    found += file.read().split()
            return found

        busy = next(each for each in self.workers if any(map(descendants, descendants(each.pid))))
        self.workers.remove(busy)
        busy.kill()
        busy.wait()

    def test(self, *flags, cluster=True, env=None):
        """With a cluster, the command itself has no key."""
        where, keys = (("--cluster", self.address), {}) if cluster else ((), self.project.live_env)
        result = self.project.dejarun("test", "tapes", "--json", *where, *flags, env=self.local | keys | (env or {}))
        result.report = json.loads(result.stdout or "null")
        return result


def told(result):
    names = ("tape", "verdict", "trials", "passed", "summary", "message", "step")
    tapes = [[tape[name] for name in names] for tape in result.report["tapes"]]
    return result.code, tapes, [(group["message"], group["tapes"]) for group in result.report["groups"]]


def verdicts(result):
    return [tape["verdict"] for tape in result.report["tapes"]]


def at(count, seen, action):
    """Does `action` once, when `seen` has grown to `count`."""
    once = threading.Lock()
    return lambda: len(seen) >= count and once.acquire(blocking=False) and action()


@pytest.fixture
def shop(project, world):
    return Shop(project, world)


def test_a_cluster_that_loses_a_worker_midway_gives_the_local_result(shop, project):
    shop.record("A", "B", copies=3)
    project.write("tapes/broken.tape", b"not a tape")
    project.write("src/shop.py", "def greeting(order): return order.replace('B', 'b')")
    project.write("checks.py", "def no_b(recorded, new): return 'Refund b' not in str(new.steps[-2].messages)")
    shop.start(workers=2)
    strict = shop.test("--", sys.executable, str(project.path / "agent.py"), "A")
    assert told(strict) == told(shop.test("--", sys.executable, "agent.py", "A", cluster=False))
    assert verdicts(strict) == ["same"] * 3 + ["changed"] * 3 + ["error"]
    assert list(shop.scratch.glob("dejarun-*")) == []

    flags = ("--live", "model", "--check", "checks.py:no_b")
    shop.on_call = at(3, shop.asked, shop.kill_a_busy_worker)
    remote = shop.test(*flags)
    assert len(shop.workers) == 1 and set(shop.asked) == {f"Bearer {WORKER_KEY}"}
    assert told(remote) == told(shop.test(*flags, cluster=False))
    assert verdicts(remote) == verdicts(strict) and shop.refunds == []
    assert project.dejarun("show", remote.report["tapes"][3]["new_tape"]).code == 0


def test_a_lost_worker_never_repeats_a_side_effect(shop):
    shop.record("A", "B", "C")
    shop.start(workers=2)
    shop.on_refund = at(2, shop.refunds, shop.kill_a_busy_worker)
    result = shop.test("--live", "http:127.0.0.1")
    assert shop.refunds == ["A", "B", "C"]
    assert (result.code, verdicts(result)) == (2, ["same", "error", "same"])
    assert "tapes/B0.tape: its worker was lost, and it is not run again" in result.stderr


def test_max_calls_holds_across_workers_and_their_loss(shop):
    shop.record("A", copies=4)
    shop.start(workers=2)
    result = shop.test("--live", "model", "--max-calls", "1")
    assert (result.code, len(shop.asked), result.report["not_run"]) == (1, 1, 3)
    shop.on_call = at(2, shop.asked, shop.kill_a_busy_worker)
    result = shop.test("--live", "model", "--max-calls", "1")
    assert (result.code, len(shop.asked), result.report["not_run"]) == (1, 2, 3)

    shop.on_call = at(4, shop.asked, shop.scheduler.kill)
    result = shop.test("--live", "model", env=IMPATIENT)
    assert (result.code, verdicts(result)) == (2, ["same", "same", "error", "unknown"])
    assert shop.address in result.stderr and "Traceback" not in result.stderr and "--max-calls" not in result.stderr


def test_a_lost_attempt_is_charged_its_share_and_a_run_that_outgrows_it_gets_the_rest():
    task = _Task(Job(0, "a.tape", [], {"live": ["model"]}, max_calls=100), share=25)
    assert task.settle(None) is None and (task.spent, task.allowed) == (25, 25)
    assert task.settle(Result(0, Verdict(CUT), 25)) is None and task.allowed == 50
    assert task.settle(Result(0, Verdict("same"), 30)).calls == 80


def test_a_cluster_that_cannot_be_used_is_trouble_with_its_cause(shop, project):
    shop.record("A")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        shop.address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        result = shop.test(env=IMPATIENT)
        assert (result.code, result.stdout) == (2, "") and f"reach a Dask scheduler at {shop.address}" in result.stderr
        (project.outside / "distributed.py").write_text("raise ModuleNotFoundError('distributed')")
        result = shop.test(env={"PYTHONPATH": project.outside})
        assert result.code == 2 and "pip install 'dejarun[dask]'" in result.stderr
        (project.outside / "distributed.py").unlink()
    shop.start(workers=0)
    result = shop.test(env=IMPATIENT)
    assert (result.code, result.stdout) == (2, "") and "has had no worker" in result.stderr


def test_an_edit_counts_in_a_file_that_git_tracks_and_ignores_and_code_that_is_not_sent_is_an_error(shop, project):
    project.write(".gitignore", "*.txt")
    for words in (("init",), ("add", "-f", "prompt.txt")):
        assert project.run("git", *words).code == 0
    shop.record("A")
    shop.start(workers=1)
    project.write("prompt.txt", "Deny ")
    assert verdicts(shop.test()) == ["changed"]
    project.write(".gitignore", "shop.py")
    result = shop.test()
    assert result.code == 2 and "src/shop.py is not sent to the cluster" in result.stderr


def test_no_key_and_nothing_that_git_ignores_is_sent(project, monkeypatch):
    files = {
        ".gitignore": "private/\n*.log",
        ".env": "DB_PASSWORD=horse.battery.9!x",
        "agent.py": 'password = "test"\ndef a_function_with_a_rather_long_name_2(): pass',
        "prompts/a.txt": "Be kind.",
        "private/notes.py": "",
        "run.log": "",
        "old.tape": "",
        "env/pyvenv.cfg": "",
        ".aws/config": "",
        "credentials.json": "{}",
        "server.pem": "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBgkq" * 4,
        "by_form.py": f"KEY = '{project.keys['ANTHROPIC_API_KEY']}'",
        "from_env_file.txt": "horse.battery.9!x",
        "from_environment.txt": "staple.correct.7!y",
    }
    for name, text in files.items():
        project.write(name, text)
    (project.outside / "file").write_text("")
    (project.path / "outer").symlink_to(project.outside / "file")
    (project.path / "inner").symlink_to(project.path / "prompts")
    monkeypatch.setenv("SHOP_SECRET", "staple.correct.7!y")
    monkeypatch.chdir(project.path)
    project_copy.Project().copy.unpack(str(copy := project.outside / "copy"))
    sent = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file() or path.is_symlink()}
    assert sent == {".gitignore", "agent.py", "inner", "prompts/a.txt", "pyproject.toml"}
    assert (copy / "inner").resolve() == copy / "prompts"
