"""What one marked test leaves behind in the process: a library's table in memory, or work in the background."""

import shutil
import sys

import pytest

PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "-W",
    "error::pytest.PytestUnhandledThreadExceptionWarning",
)


@pytest.fixture(autouse=True)
def no_other_plugins(project):
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p dejarun"}


# It keeps its table in memory and in a file, as tokenizers do.
LIBRARY = """
    import json, os, urllib.request, uuid
    TABLES = {}

    def fetch(url):
        with urllib.request.urlopen(url) as reply:
            return reply.read()

    def count(url, folder):
        if url not in TABLES:
            if not os.path.exists(path := os.path.join(folder, "table")):
                with open(partial := f"{path}.{uuid.uuid4()}", "wb") as file:
                    file.write(fetch(url))
                os.rename(partial, path)
            with open(path) as file:
                TABLES[url] = json.load(file)
        return TABLES[url]["words"]
"""
TESTS = """
    import counting, pytest
    pytestmark = pytest.mark.dejarun

    def test_first():
        assert counting.count("{url}/table", "{folder}") == 7
        counting.fetch("{url}/random")

    def test_second():
        assert counting.count("{url}/table", "{folder}") == 7
        # more
"""


@pytest.mark.slow
def test_a_table_that_a_library_keeps_ties_no_tests_together(project, world):
    def run(*args):
        return project.run(*PYTEST, *args, env={"PYTHONPATH": project.path / "vendor/site-packages"})

    world.route("/table", lambda _: {"words": 7})
    project.write("vendor/site-packages/counting.py", LIBRARY)
    project.write("test_shop.py", tests := TESTS.format(url=world.url, folder=project.outside))
    project.write(
        "test_till.py", tests.partition("def test_first")[0] + "def test_second" + tests.split("test_second")[1]
    )
    assert run("--dejarun=record", "test_shop.py", "test_till.py").code == 0
    shutil.rmtree(project.outside)

    assert run("test_till.py").code == 0
    backwards = run("test_shop.py::test_second", "test_shop.py::test_first")
    assert backwards.code == 0 and "2 passed" in backwards.stdout, backwards.stdout
    # What the library does not keep is lent to nobody, and a load that nobody made is missed.
    edited = tests.replace("# more", f'counting.fetch("{world.url}/random")').replace("assert", "assert True or", 1)
    project.write("test_shop.py", edited)
    assert "2 failed" in run("test_shop.py").stdout
    assert world.hits == 2 and not project.outside.exists()


STARTS = {
    "thread": "threading.Thread(target=lambda: (time.sleep(0.5), mail())).start()",
    "timer": "threading.Timer(0.5, mail).start()",
    "pool": "POOL.submit(lambda: (time.sleep(0.5), mail()))",
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.slow
def test_work_that_outlives_a_replayed_test_ends_and_reaches_nothing(project, world, start):
    project.write(
        "test_shop.py",
        f"""
        import concurrent.futures, threading, time, urllib.request, pytest
        POOL = concurrent.futures.ThreadPoolExecutor()

        def mail():
            urllib.request.urlopen("{world.url}/echo", b"receipt").close()

        @pytest.mark.dejarun
        def test_refund():
            {STARTS[start]}

        def test_later():
            time.sleep(1)
        """,
    )
    assert project.run(*PYTEST, "--dejarun=record").code == 0 and world.hits == 1
    replayed = project.run(*PYTEST)
    assert (replayed.code, replayed.stderr, world.hits) == (0, "", 1), replayed.stdout


@pytest.mark.slow
def test_a_loop_that_a_replayed_test_started_serves_a_live_test(project, world):
    project.write(
        "test_shop.py",
        f"""
        import asyncio, threading, urllib.request, pytest
        loops = []

        async def get():
            urllib.request.urlopen("{world.url}/random").close()

        @pytest.mark.dejarun
        def test_marked():
            loops.append(asyncio.new_event_loop())
            threading.Thread(target=loops[0].run_forever, daemon=True).start()
            asyncio.run_coroutine_threadsafe(get(), loops[0]).result()

        def test_live():
            asyncio.run_coroutine_threadsafe(get(), loops[0]).result(30)
        """,
    )
    for flags, hits in ((["--dejarun=record"], 2), ([], 3)):
        result = project.run(*PYTEST, *flags)
        assert (result.code, world.hits) == (0, hits), result.stdout
