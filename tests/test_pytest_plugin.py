"""The plugin, in pytest runs of a user's project."""

import re
import sys

import pytest

from dejarun._pytest_plugin.names import file_name

PYTEST = (sys.executable, "-m", "pytest", "-q", "-rA", "-p", "no:cacheprovider")
AGENT = """
    import functools, json, os, urllib.request

    def get(path="/random"):
        return json.load(urllib.request.urlopen(os.environ["WORLD_URL"] + path))["value"]

    @functools.cache
    def token():
        return get()
"""


def record(project, *args, passes=True):
    result = project.run(*PYTEST, "--dejarun=record", *args, env=project.live_env)
    assert (result.code == 0) == passes, result.stdout + result.stderr
    return result


def outcomes(result):
    found = re.findall(r"(?m)^(PASSED|FAILED|ERROR) \S+::(\S+)", result.stdout)
    return {name: " ".join(word for word, other in found if other == name) for _, name in found}


def test_sdk_tests_replay_anywhere_in_any_order_without_keys(project, world):
    project.write(
        "sdk_agent.py",
        """
        import datetime, json, random, uuid
        from openai import OpenAI

        client = OpenAI()
        TOOLS = [{"type": "function", "function": {"name": "check_stock", "parameters": {"type": "object"}}}]

        def check_stock():
            return random.randrange(10**6)

        def ask(client=client):
            words = " ".join({"a", "b", "c", "d", "e", "f", "g", "h"} | {str(datetime.datetime.now())})
            messages = [{"role": "user", "content": f"{words} {uuid.uuid4()}"}]
            reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
            answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": str(check_stock())}
            client.chat.completions.create(model="m", messages=[*messages, reply, answer], tools=TOOLS)
            return answer["content"]
        """,
    )
    project.write(
        "tests/conftest.py",
        """
        import os, pytest, sdk_agent

        def pytest_collection_modifyitems(items):
            if os.environ.get("PYTEST_BACKWARDS"):
                items.reverse()
        """,
    )
    project.write(
        "tests/test_sdk.py",
        """
        import asyncio, os, openai, pytest, pytest_asyncio
        from concurrent.futures import ThreadPoolExecutor
        import dejarun, sdk_agent

        @pytest.fixture(scope="session")
        def shared():
            return openai.OpenAI()

        @pytest.fixture
        def own():
            with openai.OpenAI() as client:
                yield client

        @pytest_asyncio.fixture
        async def async_client():
            async with openai.AsyncOpenAI() as client:
                await chat(client)
                yield client
                await chat(client)

        async def chat(client, words="hi"):
            reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": words}])
            return reply.choices[0].message.content

        async def race(client):
            words = [await each for each in asyncio.as_completed([chat(client, str(n)) for n in range(3)])]
            await chat(client, " ".join(words))

        def test_module_client(dejarun_tape):
            assert dejarun_tape.steps == []
            stock = sdk_agent.ask()
            assert [step.kind for step in dejarun_tape.steps] == ["model", "tool", "model"]
            assert dejarun_tape.steps[1].result == int(stock) and not dejarun_tape.outcome.failed
            assert dejarun_tape.decisions[0].tool_calls[0]["name"] == "check_stock"

        @pytest.mark.dejarun
        class TestClients:
            def test_shared(self, shared):
                with ThreadPoolExecutor(2) as pool:
                    list(pool.map(lambda _: print(sdk_agent.ask(shared)), range(2)))

            def test_own(self, own):
                sdk_agent.ask(own)

        @pytest.mark.dejarun
        @pytest.mark.asyncio
        async def test_asyncio(async_client):
            await race(async_client)

        @pytest.mark.dejarun
        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio"])
        async def test_anyio(anyio_backend):
            await race(openai.AsyncOpenAI())

        @pytest.mark.skipif(not os.getenv("OPENAI_API_KEY"), reason="needs a key")
        def test_live():
            sdk_agent.ask()
        """,
    )
    assert "6 passed" in record(project).stdout
    tapes = {path.name: path.read_bytes() for path in project.path.rglob("*.tape")}
    assert len(tapes) == 5 and world.hits > 15
    hits = world.hits
    project.move()
    for args, env, summary in [
        (["-s"], {"PYTEST_BACKWARDS": "1", "TZ": "Asia/Tokyo"}, "5 passed, 1 skipped"),
        (["tests/test_sdk.py::TestClients::test_own"], {}, "1 passed"),
        (["-n", "2"], {}, "5 passed, 1 skipped"),
    ]:
        result = project.run(*PYTEST, *args, env=env)
        assert result.code == 0 and summary in result.stdout and "drift" not in result.stdout, result.stdout
    assert world.hits == hits
    assert tapes == {path.name: path.read_bytes() for path in project.path.rglob("*.tape")}


@pytest.mark.slow
def test_fixtures_caches_and_temporary_folders_do_not_tie_tests_together(project, world):
    project.write("agent.py", AGENT)
    project.write("lazy.py", "import os, time\nKEY = os.environ['OPENAI_API_KEY']\nLOADED = time.time()\n")
    project.write(
        "test_it.py",
        """
        import logging, os, unittest, pytest, agent
        pytestmark = pytest.mark.dejarun

        @pytest.fixture
        def ticket(request):
            request.addfinalizer(agent.get)
            yield agent.get()
            agent.get()

        @pytest.mark.parametrize("name", ["first", "../second", __file__])
        def test_work(name, ticket, tmp_path, monkeypatch, caplog, capsys):
            import lazy
            (tmp_path / "note").write_text(str(agent.token()))
            monkeypatch.chdir(tmp_path)
            agent.get(f"/echo?ticket={ticket}&note={open('note').read()}&in={tmp_path}")
            logging.warning("logged"), print("printed")
            assert os.listdir(tmp_path) == ["note"]
            assert "logged" in caplog.text and capsys.readouterr().out == "printed\\n"

        def test_subtests(subtests):
            for n in range(2):
                with subtests.test(n=n):
                    agent.get()

        class Old(unittest.TestCase):
            def setUp(self):
                self.value = agent.get()

            def test_case(self):
                agent.get(f"/echo?value={self.value}")
        """,
    )
    record(project)
    hits = world.hits
    project.move()
    for args, count in [([], 5), (["-k", "second"], 1)]:
        result = project.run(*PYTEST, *args)
        assert result.code == 0 and f"{count} passed" in result.stdout, result.stdout
    assert world.hits == hits


def test_no_way_off_the_tape_is_a_pass(project, world):
    source = """
        import contextlib, pytest, agent
        EDITED = False
        pytestmark = pytest.mark.dejarun

        @pytest.fixture
        def cleaned():
            yield
            agent.get("/echo")

        def test_swallowed():
            with contextlib.suppress(BaseException):
                agent.get("/echo" if EDITED else "/random")

        @pytest.mark.xfail
        def test_excused():
            agent.get("/echo" if EDITED else "/random")

        def test_unused():
            EDITED or agent.get()

        def test_unused_before_teardown(cleaned):
            EDITED or agent.get()

        def test_assertion():
            assert not EDITED, "the test's own words"
            agent.get()
    """
    project.write("agent.py", AGENT)
    project.write("test_it.py", source)
    record(project)
    added = """
        def test_missing(cleaned):
            agent.get()

        @pytest.mark.dejarun(lives="model")
        def test_misspelt():
            agent.get()
    """
    project.write("test_it.py", source.replace("False", "True") + added)
    hits, tapes = world.hits, {path: path.read_bytes() for path in project.path.rglob("*.tape")}
    result = project.run(*PYTEST, env=project.live_env)
    assert list(outcomes(result).values()) == ["FAILED"] * 7, result.stdout
    for words in ("no tape tapes/test_it/test_missing.tape", "has no `lives`", "AssertionError: the test's own words"):
        assert words in result.stdout
    assert world.hits == hits
    assert "is kept" in record(project, "-k", "assertion", passes=False).stdout
    assert tapes == {path: path.read_bytes() for path in project.path.rglob("*.tape") if ".dejarun" not in path.parts}


def test_changes_and_a_production_failure(project, world):
    shop = """
        import dejarun, agent

        @dejarun.tool
        def price():
            return f"{agent.get()} EUR"

        def quote():
            return price() + 1

        if __name__ == "__main__":
            quote()
    """
    project.write("agent.py", AGENT)
    project.write("shop.py", shop)
    project.write("tests/demo.tape", 'Output demo.gif\nType "ls"\n')
    project.tape = project.path / "tests" / "crash.tape"
    assert project.record("shop.py").code == 1
    project.write(
        "tests/test_shop.py",
        """
        import pytest, shop

        @pytest.mark.dejarun("crash.tape")
        def test_crash():
            assert shop.quote().endswith("EUR")

        @pytest.mark.dejarun(set={"tool:price": 5})
        def test_changed(dejarun_tape):
            assert shop.price() == 5
            assert dejarun_tape.steps[0].result == 5 != dejarun_tape.recorded.steps[0].result
        """,
    )
    assert "its changes apply in a replay" in record(project, "-k", "changed").stdout
    hits = world.hits
    before = project.run(*PYTEST)
    assert outcomes(before) == {"test_crash": "FAILED", "test_changed": "PASSED"}, before.stdout
    assert outcomes(project.run(*PYTEST, "tests/crash.tape")) == {"replay": "PASSED"}
    project.write("shop.py", shop.replace(" + 1", ""))
    project.write("tests/torn.tape", b"")
    after = project.run(*PYTEST)
    expected = {"replay": "FAILED", "test_crash": "PASSED", "test_changed": "PASSED"}
    assert outcomes(after) == expected, after.stdout
    assert world.hits == hits


def test_unused_it_loads_and_patches_nothing(project):
    project.write(
        "test_it.py",
        """
        import os, sys

        def test_plain():
            loaded = {name for name in sys.modules if name.startswith("dejarun")}
            assert loaded == {"dejarun", "dejarun._errors", "dejarun._pytest_plugin", "dejarun._pytest_plugin.names"}
            assert "PYTHONHASHSEED" not in os.environ
        """,
    )
    result = project.run(*PYTEST)
    assert result.code == 0, result.stdout


def test_the_tapes_of_other_programs_are_left_alone(project):
    project.write("test_it.py", "import sys\ndef test_plain(): assert 'dejarun._boundaries' not in sys.modules")
    project.write("tapes/test_it/cassette.yaml", "interactions: []")
    project.write("data/boot.tape", b"\x13\0\0\3ROM")
    result = project.run(*PYTEST)
    assert result.code == 0 and "1 passed" in result.stdout, result.stdout


def test_under_an_old_pluggy_only_taped_tests_are_refused(project):
    project.write(
        "old_pluggy.py",
        """
        import sys, pytest

        marker = pytest.hookimpl
        pytest.hookimpl = lambda hookwrapper=False, tryfirst=False: marker(hookwrapper=hookwrapper, tryfirst=tryfirst)
        import dejarun._pytest_plugin
        pytest.hookimpl = marker
        sys.exit(pytest.main(["-p", "dejarun._pytest_plugin", *sys.argv[1:]]))
        """,
    )
    project.write("test_it.py", "def test_plain(): ...\ndef test_taped(dejarun_tape): ...")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in project.run(sys.executable, "old_pluggy.py", "-k", "plain", env=env).stdout
    assert "pip install -U pytest pluggy" in project.run(sys.executable, "old_pluggy.py", env=env).stderr


def test_a_pool_outlives_the_test_that_started_its_thread(project):
    project.write(
        "test_it.py",
        """
        import asyncio, time, pytest
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)

        @pytest.mark.dejarun
        @pytest.mark.asyncio
        async def test_loop():
            await asyncio.to_thread(int)
            await asyncio.sleep(0.05)

        @pytest.mark.dejarun
        def test_pool():
            pool.submit(int).result()
            time.sleep(0.05)

        def test_later():
            pool.submit(int).result()
        """,
    )
    record(project)
    assert "3 passed" in project.run(*PYTEST).stdout


@pytest.mark.slow
def test_tests_that_share_a_pool_replay_alone_and_together(project):
    project.write("agent.py", AGENT)
    project.write(
        "test_it.py",
        """
        import agent, pytest
        from concurrent.futures import ThreadPoolExecutor

        pools = {"early": ThreadPoolExecutor(2)}

        @pytest.mark.dejarun
        @pytest.mark.parametrize("n", ["first", "second"])
        @pytest.mark.parametrize("name", ["early", "lazy"])
        def test_pool(name, n):
            if name not in pools:
                pools[name] = ThreadPoolExecutor(2)
            assert len(set(pools[name].map(agent.get, ["/random"] * 3))) == 3
        """,
    )
    record(project)
    assert "2 passed" in project.run(*PYTEST, "-k", "second").stdout
    assert "4 passed" in project.run(*PYTEST).stdout


def test_a_divergence_advises_a_marker_that_works(project, world):
    project.write("agent.py", AGENT)
    test = "import agent, pytest\n{}\ndef test_it():\n    {}\n"
    project.write("test_it.py", test.format("@pytest.mark.dejarun", "pass"))
    record(project)
    project.write("test_it.py", test.format("@pytest.mark.dejarun", "agent.get()"))
    advice = re.search(r"Carry on: add +(@.*?)   ", project.run(*PYTEST, env=project.live_env).stdout)[1]
    project.write("test_it.py", test.format(advice, "agent.get()"))
    assert "1 passed" in project.run(*PYTEST, env=project.live_env).stdout and world.hits == 1


def test_a_test_may_import_what_was_recorded_as_a_script(project):
    project.write(
        "agent.py",
        """
        import dejarun, uuid

        @dejarun.tool
        def tool():
            return uuid.uuid4().hex

        def draw():
            return uuid.uuid4().hex + tool()

        if __name__ == "__main__":
            print(draw())
        """,
    )
    drawn = project.run(sys.executable, "-m", "dejarun", "record", "-o", "made.tape", "--", sys.executable, "agent.py")
    test = f"@pytest.mark.dejarun('made.tape')\ndef test_it(): assert agent.draw() == {drawn.stdout.strip()!r}"
    project.write("test_it.py", f"import agent, pytest\n{test}")
    assert "1 passed" in project.run(*PYTEST, "test_it.py").stdout


def test_names_are_safe_and_unique():
    ids = ["test[a/b]", "test[a:b]", "test[A/b]", "test_a", "test_A", "con", "..", "\ud800é\0"]
    names = [file_name(each) for each in (*ids, "test" + "x" * 999, "test" + "x" * 998)]
    assert len({name.lower() for name in names}) == len(names) and "con.tape" not in names
    assert all(re.fullmatch(r"\w[\w-]{0,99}\.tape", name, re.ASCII) for name in names)
