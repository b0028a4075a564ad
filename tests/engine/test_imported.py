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


def test_keys_that_the_recorder_filtered_do_not_count_but_other_fields_do(project, world):
    def exchange(method, path, body=None):
        request = {"method": method, "uri": world.url + path, "body": body}
        return {"request": request, "response": {"status": {"code": 200}, "body": {"string": "ok"}}}

    recorded = [
        exchange("GET", "/a?key=mug"),
        exchange("GET", "/b?key=%3CFILTERED%3E"),
        exchange("POST", "/c", '{"q": "mug", "login": {"api_key": "XXXX"}}'),
        exchange("POST", "/d", "q=mug"),
    ]
    cassette = project.write("c.json", json.dumps({"interactions": recorded}))
    assert project.dejarun("import", cassette, "-o", project.tape).code == 0
    program = f"""
import sys, requests
url, key = {world.url!r}, "sk-proj-" + "4f9Kq2Zx7Lm3" * 4
requests.get(url + "/a", params=dict(key=sys.argv[1], api_key=key))
requests.get(url + "/b", params=dict(key=key))
requests.post(url + "/c", json=dict(q="mug", login=dict(api_key=key)))
requests.post(url + "/d", data=dict(q="mug", client_secret=key))
"""
    project.write("agent.py", program)
    replayed = project.replay("--", sys.executable, "agent.py", "mug")
    assert (replayed.code, world.hits) == (0, 0), replayed.stderr
    assert project.replay("--", sys.executable, "agent.py", "cup").code == 123
