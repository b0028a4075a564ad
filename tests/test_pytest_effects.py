"""A replay under pytest repeats nothing that a wider fixture, an older file or an older thread would do."""

import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from dejarun._seal import kernel

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
NET = """
    import urllib.request
    def post(what):
        with urllib.request.urlopen("{url}/" + what, b"order") as reply:
            return reply.read().decode()
"""


@pytest.fixture(autouse=True)
def net(project, world):
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p dejarun"}
    project.write("net.py", NET.format(url=world.url))


def passes(project, *args):
    result = project.run(*PYTEST, *args)
    assert result.code == 0, result.stdout + result.stderr
    return result


ORDERS = """
    import net, pytest

    @pytest.fixture(scope="session")
    def order(tmp_path_factory):
        (tmp_path_factory.mktemp("orders") / "draft").write_text("1")
        yield {"id": net.post("random"), "uses": 0}
        net.post("echo")

    @pytest.fixture(scope="module")
    def label(order):
        return order["id"].upper()

    def test_live(order):
        order["uses"] += 1

    @pytest.mark.dejarun
    def test_refund(label):
        import urllib.request
        urllib.request.urlopen("URL/echo", label.encode()).close()

    @pytest.mark.dejarun
    def test_return(order):
        import urllib.request
        urllib.request.urlopen("URL/echo", order["id"].encode()).close()

    def test_live_again(order):
        assert order["uses"] == 1
"""


@pytest.mark.slow
def test_a_wider_fixture_is_replayed_for_marked_tests_and_live_for_others(project, world):
    project.write("test_shop.py", ORDERS.replace("URL", world.url))
    passes(project, "--dejarun=record")
    assert world.hits == 4
    passes(project, "-m", "dejarun")
    assert world.hits == 4
    passes(project)
    assert world.hits == 6  # one live set-up and teardown, for both unmarked tests

    passes(project, "--dejarun=record", "-k", "test_return")  # now each test has an order of its own
    passes(project, "-m", "dejarun")
    assert world.hits == 9
    kept = project.path / "tapes/test_shop/fixtures"
    passes(project, "--dejarun=record", "-m", "dejarun")
    assert len({tape.name.split(".")[1] for tape in kept.iterdir()}) == 1

    shutil.rmtree(kept)
    hits, refused = world.hits, project.run(*PYTEST, "test_shop.py::test_return", "test_shop.py::test_live")
    assert "1 passed, 1 error" in refused.stdout and "needs the fixture `order`" in refused.stdout
    assert world.hits == hits + 2


@pytest.mark.slow
def test_set_up_methods_are_taped_and_an_edit_of_one_diverges(project, world):
    tests = """
        import net, pytest, unittest
        pytestmark = pytest.mark.dejarun

        def setup_module():
            net.post("echo")

        class TestShop(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.order = net.post("random")

            def test_order(self):
                assert self.order
    """
    project.write("test_shop.py", tests)
    passes(project, "--dejarun=record")
    passes(project)
    project.write("test_shop.py", tests.replace('"echo"', '"other"'))
    edited = project.run(*PYTEST)
    assert (edited.code, world.hits) == (1, 2) and "Replay diverged" in edited.stdout


@pytest.mark.slow
def test_a_fixture_that_serves_or_works_for_tests_goes_on_doing_so(project, world):
    project.write(
        "test_shop.py",
        """
        import http.server, net, queue, threading, urllib.request, pytest

        @pytest.fixture(scope="module")
        def server():
            server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            urllib.request.urlopen(url := f"http://127.0.0.1:{server.server_port}").close()
            yield url
            server.shutdown()

        @pytest.fixture(scope="module")
        def jobs():
            net.post("echo")
            jobs = queue.Queue()
            def work():
                while job := jobs.get():
                    net.post(job)
                    jobs.task_done()
            (worker := threading.Thread(target=work)).start()
            yield jobs
            jobs.put(None)
            worker.join()

        @pytest.mark.dejarun
        def test_marked(server, jobs):
            jobs.put("random")
            jobs.join()

        def test_live(server):
            urllib.request.urlopen(server).close()
        """,
    )
    passes(project, "--dejarun=record")
    passes(project)
    assert world.hits == 2
    assert {tape.name[:4] for tape in (project.path / "tapes/test_shop/fixtures").iterdir()} == {"jobs"}


@pytest.mark.slow
def test_a_fixture_has_real_temporary_files_with_or_without_tapes_of_its_own(project):
    project.write(
        "test_shop.py",
        """
        import ctypes, os, pytest, tempfile

        @pytest.fixture(scope="module")
        def store():
            with tempfile.TemporaryDirectory() as folder:
                assert ctypes.CDLL(None).mkdir(f"{folder}/index".encode(), 0o700) == 0
                yield folder

        @pytest.fixture(scope="module")
        def draft():
            with tempfile.NamedTemporaryFile("w") as file:
                yield file.write("order")

        @pytest.mark.dejarun
        def test_store(store, draft):
            assert ctypes.CDLL(None).mkdir(f"{store}/index/part".encode(), 0o700) == 0
            with open(f"{store}/note", "w") as note:
                note.write(f"{draft}")
        """,
    )
    passes(project, "--dejarun=record")
    passes(project)
    shutil.rmtree(project.path / "tapes/test_shop/fixtures")  # as with tapes from before fixtures had any
    passes(project)


def test_files_from_import_are_compared_and_not_written(project):
    shop = """
        import csv, logging
        audit = logging.getLogger("audit")
        audit.addHandler(logging.FileHandler("audit.txt"))
        rows = csv.writer(open("ledger.csv", "a"))
        def refund(order):
            audit.warning(order)
            rows.writerow([order, 25])
    """
    project.write("shop.py", shop)
    project.write(
        "test_shop.py",
        """
        import pytest, shop
        def test_before():
            shop.refund("live")
        @pytest.mark.dejarun
        def test_refund():
            shop.refund("taped")
        def test_after():
            shop.refund("live")
        """,
    )
    passes(project, "--dejarun=record")
    passes(project)
    for name in ("audit.txt", "ledger.csv"):
        text = (project.path / name).read_text()
        assert (text.count("taped"), text.count("live")) == (1, 4)
    project.write("shop.py", shop.replace("25", "2500"))
    edited = project.run(*PYTEST, "-m", "dejarun")
    assert edited.code == 1 and "2500" in edited.stdout and "2500" not in (project.path / "ledger.csv").read_text()
    assert "ledger.csv" in project.dejarun("show", "tapes/test_shop/test_refund.tape").stdout


def test_a_pool_that_starts_at_import_works_on_the_tape(project, world):
    project.write(
        "test_shop.py",
        """
        import concurrent.futures, net, pytest
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()

        @pytest.mark.dejarun
        def test_order():
            assert pool.submit(net.post, "random").result()
        """,
    )
    passes(project, "--dejarun=record")
    passes(project)
    assert world.hits == 1


@pytest.mark.slow
def test_an_older_thread_is_sealed_from_marked_tests_only(project, world):
    project.write(
        "test_shop.py",
        """
        import collections, net, pytest, threading, time
        jobs = collections.deque()
        def work():
            while True:
                if jobs:
                    try:
                        net.post("echo")
                    except OSError:
                        pass
                    jobs.pop().release()
                time.sleep(0.01)
        threading.Thread(target=work, daemon=True).start()

        @pytest.mark.parametrize("_", [pytest.param(1, marks=pytest.mark.dejarun), 2])
        def test_mail(_):
            import _thread
            (done := _thread.allocate_lock()).acquire()
            jobs.append(done)
            done.acquire()
        """,
    )
    passes(project, "--dejarun=record")
    assert "was refused a socket connection" in passes(project).stdout and world.hits == 3


@pytest.mark.skipif(not kernel.can_ask_a_watcher(), reason="needs seccomp's listener")
@pytest.mark.slow
def test_native_code_changes_only_temporary_files_in_a_marked_test(project):
    project.write(
        "test_shop.py",
        """
        import ctypes, pytest, subprocess
        libc = ctypes.CDLL(None)
        def append(path):
            fd = libc.open(str(path).encode(), 0o2101, 0o600)
            libc.write(fd, b"x", 1)
            return libc.close(fd)

        @pytest.mark.dejarun
        def test_temporary(tmp_path):
            assert append(tmp_path / "store") == 0
        @pytest.mark.dejarun
        def test_swallows():
            append("taped")
        def test_live():
            assert append("live") == subprocess.call(["true"]) == 0
        """,
    )
    passes(project, "--dejarun=record")
    replayed = project.run(*PYTEST).stdout
    assert "1 failed, 2 passed" in replayed and "an attempt to write to taped, made by native code" in replayed
    assert [(project.path / name).read_text() for name in ("taped", "live")] == ["x", "xx"]


MARKED = "import pytest, shop\n@pytest.mark.dejarun\ndef test_shop():\n    pass\n"
LIBC = "import ctypes, os, threading\nlibc = ctypes.CDLL(None)\n"
AT_IMPORT = {
    "post": "try:\n    net.post('echo')\nexcept OSError:\n    pass",
    "pool": "import concurrent.futures\nconcurrent.futures.ThreadPoolExecutor().submit(net.post, 'echo').result()",
    "thread": "import threading\n(thread := threading.Thread(target=net.post, args=['echo'])).start()\nthread.join()",
    "append": "print(end='x', file=open('ledger', 'a'))",
    "command": "import subprocess\nsubprocess.run('printf x >> ledger', shell=True)",
    "native": "import ctypes\nctypes.CDLL(None).system(b'printf x >> ledger')",
    "native write": f"{LIBC}libc.write(libc.open(b'ledger', os.O_WRONLY | os.O_APPEND), b'x', 1)",
    "native write, older descriptor": f"{LIBC}libc.write((ledger := open('ledger', 'a')).fileno(), b'x', 1)",
    "native worker": f"""{LIBC}file, thread = ctypes.c_char_p(b'ledger'), ctypes.c_ulong()
if os.path.getsize('ledger') == 0:
    libc.write(libc.open(file, os.O_WRONLY), b'x', 1)
else:
    libc.pthread_create(ctypes.byref(thread), None, libc.unlink, file)
    threading.Event().wait(0.3)""",
    "insert": "import sqlite3\nwith sqlite3.connect('db') as db:\n    db.execute('insert into t values (1)')",
}


@pytest.mark.parametrize(
    "act", [pytest.param(act, marks=[pytest.mark.slow] * (act not in ("post", "append"))) for act in AT_IMPORT]
)
def test_an_effect_at_import_is_refused_and_other_tests_still_run(project, world, act):
    if act.startswith("native") and not kernel.can_ask_a_watcher():
        pytest.skip("needs seccomp's listener")
    ledger = project.write("ledger", "")
    project.write("shop.py", "import net\n" + AT_IMPORT[act])
    project.write("test_a.py", MARKED)
    project.write("test_b.py", "import net\ndef test_plain():\n    pass")
    with closing(sqlite3.connect(project.path / "db")) as db:
        db.execute("create table t(x)")
        passes(project, "--dejarun=record")
        replayed = project.run(*PYTEST).stdout
        assert "1 passed" in replayed and "1 error" in replayed and "Move the call into a fixture" in replayed, replayed
        assert world.hits + len(ledger.read_text()) + len(db.execute("select * from t").fetchall()) == 1


@pytest.mark.slow
def test_an_import_that_unmarked_tests_need_is_theirs(project, world):
    project.write("shop.py", "import net\nnet.post('echo')")
    project.write("helpers.py", "import shop")
    project.write("test_a.py", MARKED)
    project.write("test_b.py", "from helpers import shop\ndef test_plain():\n    pass")
    passes(project, "--dejarun=record")
    assert "2 passed" in passes(project).stdout and world.hits == 2
    assert "1 skipped, 1 error" in project.run(*PYTEST, "-m", "dejarun").stdout and world.hits == 2
    project.write("conftest.py", "import shop")
    refused = project.run(*PYTEST, "test_a.py")
    assert "Move the call into a fixture" in refused.stderr and world.hits == 2


@pytest.mark.slow
def test_an_import_may_set_things_up(project, world):
    shop = """
        import atexit, logging, multiprocessing, net, openai, os, requests, shutil, sqlite3, subprocess, sys, tempfile
        client = openai.OpenAI(api_key="none", base_url="URL/v1")
        os.makedirs("logs", exist_ok=True)
        for mode in "aw":
            logging.getLogger("shop").addHandler(logging.FileHandler(f"logs/{mode}", mode))
        logging.getLogger("shop").warning("loaded")
        ledger = open("ledger", "a")
        sqlite3.connect("db").execute("create table if not exists t(x)")
        sqlite3.connect(":memory:").executescript("create table t(x); insert into t values (1)")
        subprocess.run([sys.executable, "--version"], check=True)
        requests.get("URL/random").raise_for_status()
        with open(os.path.join(folder := tempfile.mkdtemp(), "draft"), "w") as draft:
            draft.write("x")
        assert __import__("ctypes").CDLL(None).creat(os.fsencode(folder + "/store"), 0o600) > 0
        atexit.register(shutil.rmtree, folder)
        atexit.register(net.post, "echo")
    """
    project.write("shop.py", shop.replace("URL", world.url))
    project.write("test_a.py", MARKED)
    project.env["TMPDIR"] = project.outside
    passes(project, "--dejarun=record")
    passes(project, "-p", "xdist", "-n", "1")
    assert [(project.path / "logs" / mode).read_text() for mode in "aw"] == ["loaded\n"] * 2
    assert world.hits == 3 and not list(project.outside.glob("tmp*"))  # the POST once, and the GET in both runs


@pytest.mark.slow
def test_an_import_may_connect_to_postgresql_and_not_change_it(project, shop):
    project.env["DATABASE_URL"] = project.live_env["DATABASE_URL"]
    project.write("test_a.py", MARKED)
    connect = "import os, {0}\ndb = {0}.connect(os.environ['DATABASE_URL'])\ndb.cursor().execute({1!r})\ndb.commit()\n"
    project.write("shop.py", "".join(connect.format(driver, "select 1") for driver in ("psycopg", "psycopg2")))
    passes(project, "--dejarun=record")
    passes(project)
    for driver in ("psycopg", "psycopg2"):
        project.write("shop.py", connect.format(driver, "update item set price = 0"))
        assert "a statement that changes a database" in project.run(*PYTEST).stdout
    assert shop.query("select count(*) from item where price = 0") == [(0,)]


@pytest.mark.slow
def test_the_fixtures_of_a_plugin_are_taped_for_marked_tests(project, world):
    plugin = """
        import net, pytest
        @pytest.fixture(scope="session")
        def account():
            return net.post("random")
        @pytest.fixture
        def order(account):
            yield net.post("random")
            net.post("echo")
    """
    project.write("site-packages/orders.py", plugin)
    project.env |= {"PYTHONPATH": project.path / "site-packages", "PYTEST_PLUGINS": "orders"}
    tests = """
        import pytest, urllib.request
        @pytest.mark.parametrize("n", [1, 2])
        @pytest.mark.dejarun
        def test_order(order, n):
            urllib.request.urlopen("URL/echo", order.encode()).close()
        def test_live(order):
            pass
    """
    project.write("test_a.py", tests.replace("URL", world.url))
    passes(project, "--dejarun=record")
    passes(project, "-m", "dejarun")
    assert world.hits == 9
    passes(project)
    assert world.hits == 12
