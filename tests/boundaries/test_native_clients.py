"""Native network clients: a tool's result stands in, and a replay notices every other attempt."""

import pytest
from support.plain_model import completion, serve

pytestmark = pytest.mark.frameworks
pytest.importorskip("curl_cffi")
START = "import asyncio, contextlib, dejarun, os, curl_cffi\nURL = os.environ['WORLD_URL'] + '/random'\n"


@pytest.mark.parametrize(
    "source",
    [
        "session = curl_cffi.Session()\n"
        "@dejarun.tool\ndef look(n): return session.get(URL).text\n"
        "print(look(1), look(2))",
        "@dejarun.tool\nasync def look(n): return (await session.get(URL)).text\n"
        "async def main():\n global session\n async with curl_cffi.AsyncSession() as session:\n"
        "  print(await look(1), await look(2))\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "awaited"],
)
def test_a_tools_result_stands_in_also_on_a_connection_that_is_kept(project, world, source):
    recorded, replayed = project.record(START + source), project.replay()
    assert "the recorded result of the tool look stands in" in recorded.stderr
    assert (replayed.code, replayed.stdout, world.hits) == (0, recorded.stdout, 2), replayed.stderr


def test_a_replay_diverges_though_the_error_is_swallowed(project, world):
    recorded = project.record(START + "with contextlib.suppress(Exception): curl_cffi.get(URL)")
    assert f"agent.py:3: a connection to 127.0.0.1:{world.port}, made by native code" in recorded.stderr
    replayed = project.replay()
    assert (replayed.code, world.hits) == (123, 1) and "Refused: a connection to 127.0.0.1" in replayed.stderr


def test_a_fork_lets_a_named_tool_connect(project, world):
    source = "@dejarun.tool\ndef look(): return curl_cffi.get(URL).text\nprint(look())"
    recorded = project.record(START + source)
    forked = project.replay("--live", "tool:look", "-o", fork := project.outside / "fork.tape", env=project.live_env)
    assert (forked.code, world.hits) == (0, 2) and forked.stdout != recorded.stdout
    assert (project.dejarun("replay", fork).stdout, world.hits) == (forked.stdout, 2)


def test_a_live_model_opens_nothing_to_a_native_client(project, world):
    asked = serve(project, world, lambda _: completion("Hello."))
    project.record(START + "import net\nnet.chat('Hi.')\nwith contextlib.suppress(Exception): curl_cffi.post(URL)")
    forked = project.replay("--live", "model", env=project.live_env)
    assert (forked.code, len(asked), world.hits) == (123, 2, 3) and "made by native code" in forked.stderr
