"""What cannot be captured is traced to a function, and the `boundaries` line that is printed cures it."""

import re
import sys

import pytest

pytestmark = pytest.mark.frameworks
FETCH = """
import os
from curl_cffi import requests

def fetch(path):
    return requests.get(os.environ["WORLD_URL"] + path).text
"""


def apply_the_line(project, said):
    [line] = re.findall(r"boundaries = \[.*\]", said)
    project.write("pyproject.toml", f"[tool.dejarun]\n{line}\n")
    return line


def test_one_line_names_each_cause_once(project, roundtrip):
    pytest.importorskip("curl_cffi")
    source = FETCH + "class Shop:\n    def stock(self): return requests.get(os.environ['WORLD_URL'] + '/random').text\n"
    source += "exec('x = 1')\nprint([fetch('/random') for _ in range(3)], Shop().stock())\n"
    said = project.record(source).stderr
    assert said.count("made by native code") == 2
    assert apply_the_line(project, said) == 'boundaries = ["agent:fetch", "agent:Shop.stock"]'
    assert "Not captured" not in roundtrip(source)[0].stderr


def test_the_function_may_be_installed_code(project):
    pytest.importorskip("curl_cffi")
    (installed := project.outside / "site-packages" / "shopper").mkdir(parents=True)
    (installed / "web.py").write_text(FETCH)
    (installed / "__main__.py").write_text("from shopper import web\nprint(web.fetch('/random'))")
    env, command = {"PYTHONPATH": installed.parent}, ("--", sys.executable, "-m", "shopper")

    def record():
        return project.dejarun("record", "-o", project.tape, *command, env=project.live_env | env)

    said = record().stderr
    assert "shopper/web.py:6: a connection" in said
    assert apply_the_line(project, said) == 'boundaries = ["shopper.web:fetch"]'
    recorded, replayed = record(), project.dejarun("replay", project.tape, *command, env=env)
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout)


def test_the_function_may_await_a_native_client(project, roundtrip):
    pytest.importorskip("curl_cffi")
    source = """
        import asyncio, os
        from curl_cffi import AsyncSession
        async def fetch():
            async with AsyncSession() as session:
                return (await session.get(os.environ["WORLD_URL"] + "/random")).text
        async def main():
            print(await fetch())
        asyncio.run(main())
    """
    assert apply_the_line(project, project.record(source).stderr) == 'boundaries = ["agent:fetch"]'
    assert "Not captured" not in roundtrip(source)[0].stderr


def test_a_nested_function_in_a_pool_is_traced_to_the_one_that_defined_it(project, roundtrip):
    pytest.importorskip("curl_cffi")
    source = """
        import os, curl_cffi
        from concurrent.futures import ThreadPoolExecutor
        def fetch_all():
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda _: curl_cffi.get(os.environ["WORLD_URL"] + "/random").text, range(3)))
        print(fetch_all())
    """
    assert apply_the_line(project, project.record(source).stderr) == 'boundaries = ["agent:fetch_all"]'
    assert "Not captured" not in roundtrip(source)[0].stderr


def test_the_function_that_defined_it_is_found_while_its_thread_is_busy(project):
    pytest.importorskip("curl_cffi")
    source = """
        import os, zlib, curl_cffi
        from concurrent.futures import ThreadPoolExecutor
        def work(depth):
            return sum(map(work, [depth - 1])) if depth else len(zlib.compress(bytes(range(256)) * 12))
        def fetch():
            with ThreadPoolExecutor(1) as pool:
                job, turns = pool.submit(lambda: curl_cffi.get(os.environ["WORLD_URL"] + "/random").text), 0
                while not job.done():
                    work((turns := turns + 1) % 9)
                return job.result()
        print(fetch())
    """
    assert apply_the_line(project, project.record(source).stderr) == 'boundaries = ["agent:fetch"]'


def test_a_named_function_that_gives_no_data_leads_to_its_caller(project, roundtrip):
    source = """
        import os, threading
        def make(): return threading.Lock()
        def use(): return make().locked()
        print(use())
    """
    apply_the_line(project, 'boundaries = ["agent:make"]')
    assert apply_the_line(project, project.record(source).stderr) == 'boundaries = ["agent:make", "agent:use"]'
    assert "Not captured" not in roundtrip(source)[0].stderr


def test_a_divergence_names_the_function_whose_native_code_is_random(project, roundtrip):
    pytest.importorskip("duckdb")
    source = """
        import duckdb
        def title():
            return "sample"
        def sample():
            return duckdb.sql("select * from range(50) order by random()").fetchall()
        print(title(), sample())
    """
    project.record(source)
    replayed = project.replay()
    assert replayed.code == 123 and "The likely cause is agent:sample." in replayed.stderr
    apply_the_line(project, replayed.stderr)
    roundtrip(source)
