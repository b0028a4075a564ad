"""A library that mocks HTTP runs in a replay as it did in the recording. Only what it lets through is a step."""

import pytest

pytestmark = pytest.mark.frameworks

HEAD = """
import asyncio, os
MOCKED, REAL = "http://127.0.0.1:9/mail", os.environ["WORLD_URL"] + "/echo"
"""
MOCKS = {
    "respx": """
import httpx, respx
with respx.mock() as mock:
    route = mock.post(MOCKED).respond(json="mocked")
    mock.post(REAL).pass_through()
    print(httpx.post(MOCKED).json(), route.call_count, httpx.post(REAL, json=[1]).json())
""",
    "respx with asyncio": """
import httpx, respx
async def main():
    async with respx.mock() as mock, httpx.AsyncClient() as client:
        route = mock.post(MOCKED).respond(json="mocked")
        mock.post(REAL).pass_through()
        mocked, real = await asyncio.gather(client.post(MOCKED), client.post(REAL, json=[1]))
        print(mocked.json(), route.call_count, real.json())
asyncio.run(main())
""",
    "responses": """
import requests, responses
with responses.RequestsMock(passthru_prefixes=(REAL,)) as mock:
    route = mock.post(MOCKED, json="mocked")
    print(requests.post(MOCKED).json(), route.call_count, requests.post(REAL, json=[1]).json())
""",
    "requests-mock": """
import requests, requests_mock
with requests_mock.Mocker(real_http=True) as mock:
    route = mock.post(MOCKED, json="mocked")
    print(requests.post(MOCKED).json(), route.call_count, requests.post(REAL, json=[1]).json())
""",
    "aioresponses": """
import aiohttp, aioresponses, unittest.mock
class Response(aiohttp.ClientResponse):  # aioresponses 0.7.9 leaves out an argument that aiohttp 3.14 needs
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{"stream_writer": unittest.mock.Mock(output_size=0)} | kwargs)
async def main():
    with aioresponses.aioresponses(passthrough=[REAL]) as mock:
        mock.post(MOCKED, payload="mocked", response_class=Response)
        async with aiohttp.ClientSession() as session:
            mocked, real = await session.post(MOCKED), await session.post(REAL, json=[1])
            print(await mocked.json(), len(mock.requests), await real.json())
asyncio.run(main())
""",
}


@pytest.mark.parametrize("name", MOCKS)
def test_the_mock_answers_and_what_passes_it_is_taped(project, roundtrip, world, name):
    recorded, _ = roundtrip(HEAD + MOCKS[name])
    assert recorded.stdout.startswith("mocked 1 {")
    assert [(request.path, request.json()) for request in world.requests] == [("/echo", [1])]
    assert [step["name"].rpartition("/")[2] for step in project.show()["steps"] if step["kind"] == "http"] == ["echo"]

    project.write("agent.py", HEAD + MOCKS[name].replace('"mocked"', '"edited"'))
    assert project.replay().stdout == recorded.stdout.replace("mocked", "edited")


def test_requests_are_steps_again_once_the_mock_has_gone(roundtrip, world):
    roundtrip(HEAD + "import httpx, respx\nwith respx.mock():\n    pass\nprint(httpx.get(REAL).json())")
    assert world.hits == 1


@pytest.mark.parametrize("client", ["httpx", "requests"])
def test_a_cassette_that_is_written_and_then_played(roundtrip, world, client):
    source = f"""{HEAD}
import {client}, vcr
with vcr.use_cassette("cassette.yaml") as cassette:
    print({client}.get(REAL).json(), cassette.play_count)
"""
    written, played = (roundtrip(source)[0].stdout for _ in range(2))
    assert (written[-2:], played[-2:], world.hits) == ("0\n", "1\n", 1) and written[:-2] == played[:-2]
