"""A replay under pytest repeats nothing that a wider fixture, an older file or an older thread would do."""

import shutil
import sys

import pytest

from dejarun._engine import seal_kernel

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
NET = """
    import urllib.request
    def post(what):
        with urllib.request.urlopen("{url}/" + what, b"order") as reply:
            return reply.read().decode()
"""


@pytest.fixture(autouse=True)
def shop(project, world):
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


@pytest.mark.skipif(not seal_kernel.can_ask_a_watcher(), reason="needs seccomp's listener")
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
