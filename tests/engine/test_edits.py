"""What a replay tolerates, and what it stops at."""

import pytest

AGENT = """
import logging, os, openai, httpx
PROMPT = "You are the support agent of a small shop. Be brief and kind, and never promise a refund."
client = openai.OpenAI()
def ask(question):
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    return client.chat.completions.create(model="m", messages=messages).choices[0].message.content
print(ask("Where is my parcel?"))
print(httpx.post(os.environ["WORLD_URL"] + "/echo", json={"sku": "A", "cents": 1999, "tags": [1, 2]}).json()["value"])
"""


@pytest.fixture
def after(project, world):
    """Record the agent, edit it, and replay."""
    recorded = project.record(AGENT)

    def after(old, new):
        assert old in AGENT
        project.write("agent.py", AGENT.replace(old, new))
        replayed = project.replay()
        assert world.hits == 2
        return replayed

    after.recorded = recorded
    return after


def test_added_prints_and_log_lines_replay(after):
    replayed = after("    messages =", "    print('asking'); logging.warning('asking')\n    messages =")
    assert (replayed.code, replayed.stdout) == (0, "asking\n" + after.recorded.stdout)
    assert replayed.report["verdict"] == "drifted" and "stdout differs" in replayed.stderr


def test_an_edited_prompt_shows_the_words_and_the_line(after):
    replayed = after("and kind", "and curt")
    assert replayed.code == 123 and "Traceback" not in replayed.stderr
    assert (replayed.report["divergence"]["step"], replayed.report["divergence"]["site"]) == (1, "agent.py:6")
    for words in ("$.messages[0].content", "brief and kind", "brief and curt", "agent.py:6"):
        assert words in replayed.stderr


def test_a_swallowed_divergence_counts(after):
    replayed = after('print(ask("Where', 'try: ask("new")\nexcept BaseException: pass\nprint(ask("Where')
    assert (replayed.code, replayed.stdout) == (123, after.recorded.stdout)


@pytest.mark.slow
def test_json_is_compared_as_json(after):
    same = """content=b'{ "tags": [1,2], "cents": 1999, "sku": "A" }', headers={"content-type": "application/json"}"""
    assert after('json={"sku": "A", "cents": 1999, "tags": [1, 2]}', same).code == 0
    assert "$.tags[0]   recorded 1   now 2" in after("[1, 2]", "[2, 1]").stderr
    assert '$.cents   recorded 1999   now "1999"' in after("1999", "'1999'").stderr


@pytest.mark.slow
def test_headers_count_but_credentials_and_a_models_origin_do_not(after):
    other = "OpenAI(api_key='sk-other', base_url='http://127.0.0.1:1/v1', default_headers={'User-Agent': 'x'})"
    assert after("OpenAI()", other).code == 0
    assert "headers.x-tenant" in after("json={", "headers={'X-Tenant': 'b'}, json={").stderr


@pytest.mark.slow
def test_a_repeat_says_where_the_call_was_used(after):
    replayed = after("print(httpx", 'ask("Where is my parcel?")\nprint(httpx')
    assert replayed.code == 123 and "already used, at step 1" in replayed.stderr


def test_a_new_side_effect_is_refused(after, project):
    assert after("print(httpx", "httpx.delete(os.environ['WORLD_URL'] + '/orders/1')\nprint(httpx").code == 123
    assert after("print(httpx", f"open('{project.outside}/new', 'w').write('x')\nprint(httpx").code == 123
    assert not list(project.outside.iterdir())


def test_an_unused_step_diverges(after):
    replayed = after("print(httpx", "# print(httpx")
    assert replayed.code == 123 and replayed.report["divergence"]["step"] == 2


def test_another_order_diverges(after):
    first, second = AGENT.splitlines()[-2:]
    replayed = after(f"{first}\n{second}", f"{second}\n{first}")
    assert replayed.code == 123 and "ending before step 2" in replayed.stderr


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "raise ValueError('new')"])
@pytest.mark.slow
def test_another_ending_diverges(after, ending):
    assert after('["value"])\n', f'["value"])\n{ending}').code == 123


def test_unchanged_code_that_prints_something_else_diverges(project):
    project.record("import ctypes\nlibc = ctypes.CDLL(None)\nprint(libc.getpid())\n")
    replayed = project.replay()
    assert replayed.code == 123 and "Standard output differs" in replayed.stderr


def test_a_librarys_own_traffic_is_named_and_can_be_left_out(project, world):
    project.write(
        "lib/site-packages/prices.py",
        f"import httpx\ndef load():\n    try: httpx.get('{world.url}/random')\n    except httpx.HTTPError: pass",
    )
    source = "import sys\nsys.path.append('lib/site-packages')\nimport prices\n{}\nprint('ok')\n"
    project.record(source.format("pass"))
    project.write("agent.py", source.format("prices.load()"))
    rule = f'ignore_hosts = ["127.0.0.1:{world.port}"]'
    assert rule in (stderr := project.replay().stderr) and "through prices" in stderr
    project.write("pyproject.toml", f"[tool.dejarun]\n{rule}\n")
    assert project.replay().code == world.hits == 0


def test_the_projects_path_in_a_request_moves_with_it(project):
    project.record("import os, httpx\nhttpx.post(os.environ['WORLD_URL'] + '/echo', json=[os.getcwd(), __file__])")
    project.move()
    assert project.replay().report["verdict"] == "reproduced"


def test_the_clean_up_of_an_old_run_leaves_a_new_one_alone(project, world):
    result = project.python("""
        import gc, os, dejarun, httpx
        url = os.environ["WORLD_URL"]
        def pieces():
            with httpx.stream("GET", url + "/open-stream") as response:
                yield from response.iter_raw()
        with dejarun.record("a.tape"):
            cycle = [pieces()]
            cycle.append(cycle), next(cycle[0])
        with dejarun.record("b.tape"):
            del cycle
            gc.collect()
            recorded = httpx.get(url + "/random").text
        with dejarun.replay("b.tape"):
            assert httpx.get(url + "/random").text == recorded
    """)
    assert (result.code, world.hits) == (0, 2), result.stderr
