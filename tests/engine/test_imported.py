"""A cassette from another tool replays a program."""

import json
import sys

import pytest

PROGRAMS = {
    "requests": "import requests\nprint(requests.get(URL).json())",
    "httpx": "import httpx\nprint(httpx.get(URL).json())",
    "aiohttp": """
import asyncio, aiohttp
async def main():
    async with aiohttp.ClientSession() as session, session.get(URL) as response:
        print(await response.json())
asyncio.run(main())
""",
}


@pytest.mark.parametrize("client", PROGRAMS)
def test_it_answers_http_reads_the_rest_live_and_writes_nothing(project, world, client):
    request = {"method": "GET", "uri": f"{world.url}/stock", "headers": {}, "body": None}
    response = {"status": {"code": 200, "message": "OK"}, "body": {"string": '{"left": 3}'}}
    response["headers"] = {"content-type": ["application/json"]}
    cassette = project.write("c.json", json.dumps({"interactions": [{"request": request, "response": response}]}))
    assert project.dejarun("import", cassette, "-o", project.tape).code == 0
    (project.outside / "in").write_text("today")
    files = f"print(open('{project.outside}/in').read(), input())\nopen('{project.outside}/out', 'w').write('x')"
    project.write("agent.py", f"URL = '{world.url}/stock'\n{PROGRAMS[client]}\n{files}")
    replayed = project.replay("--", sys.executable, "agent.py", stdin="typed\n")
    assert (replayed.code, replayed.stdout) == (0, "{'left': 3}\ntoday typed\n"), replayed.stderr
    assert "read live" in replayed.report["drift"][0]["message"]
    assert world.hits == 0 and not (project.outside / "out").exists()
