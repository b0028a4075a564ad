import gzip
import json
import socket
import threading
from importlib.metadata import version

import pytest
from support.world import HangUp, Reply

# Each client as `fetch(method, path, body)`, which describes all that the program can see of the response.
CLIENTS = {
    "httpx": """
import httpx
client = httpx.Client(timeout=TIMEOUT, follow_redirects=True)
def fetch(method, url, body=None):
    r = client.request(method, url, content=body)
    return r.status_code, r.reason_phrase, r.http_version, r.headers.raw, r.content, r.elapsed, len(r.history)
""",
    "httpx2 async": """
import asyncio, httpx2
runner, client = asyncio.Runner(), httpx2.AsyncClient(timeout=TIMEOUT, follow_redirects=True)
async def pieces(body):
    for piece in body:
        yield piece
def fetch(method, url, body=None):
    r = runner.run(client.request(method, url, content=pieces(body) if hasattr(body, "send") else body))
    return r.status_code, r.reason_phrase, r.http_version, r.headers.raw, r.content, r.elapsed, len(r.history)
""",
    "requests": """
import requests
session = requests.Session()
def fetch(method, url, body=None):
    r = session.request(method, url, data=body, timeout=TIMEOUT)
    return r.status_code, r.reason, r.raw.version, r.headers, r.content, r.elapsed, len(r.history), dict(r.cookies)
""",
    "urllib": """
import urllib.request, urllib.error
def fetch(method, url, body=None):
    try:
        r = urllib.request.urlopen(urllib.request.Request(url, body, method=method), timeout=TIMEOUT)
    except urllib.error.HTTPError as error:
        r = error
    return r.status, r.reason, r.headers.items(), r.read()
""",
    "aiohttp": """
import asyncio, aiohttp, atexit
runner = asyncio.Runner()
async def start():
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=TIMEOUT))
session = runner.run(start())
atexit.register(lambda: runner.run(session.close()))
async def pieces(body):
    for piece in body:
        yield piece
async def get(method, url, body):
    async with session.request(method, url, data=pieces(body) if hasattr(body, "send") else body) as r:
        return r.status, r.reason, r.version, r.raw_headers, await r.read(), len(r.history)
def fetch(method, url, body=None):
    return runner.run(get(method, url, body))
""",
}
every_client = pytest.mark.parametrize("client", CLIENTS)


def program(client, body, timeout=30):
    return f"import os\nURL, TIMEOUT = os.environ['WORLD_URL'], {timeout}\n{CLIENTS[client]}\n{body}"


@every_client
def test_methods_bodies_and_statuses(roundtrip, project, world, client):
    body = """
for method, path, body in [
    ("GET", "/random", None), ("HEAD", "/random", None), ("DELETE", "/status/204", None), ("GET", "/gzip", None),
    ("POST", "/echo?a=1&b=%C3%A9", bytes(range(256))), ("PUT", "/echo", (part for part in [b"one", b"two"])),
    ("GET", "/redirect", None), ("GET", "/status/503", None), ("GET", "/bytes?n=300000", None),
    ("GET", "/stream", None),
]:
    print(fetch(method, URL + path, body))
"""
    roundtrip(program(client, body))
    assert [r.body for r in world.requests if r.path == "/echo"] == [bytes(range(256)), b"onetwo"]
    steps = [step for step in project.show()["steps"] if step["kind"] == "http"]
    assert [step["response"]["status"] for step in steps] == [200, 200, 204, 200, 200, 200, 302, 200, 503, 200, 200]
    assert not any(step["partial"] for step in steps)
    assert "value" in steps[3]["response"]["body"]  # decoded once


@every_client
def test_tls(roundtrip, tls_world, client):
    recorded, _ = roundtrip(program(client, "for _ in 1, 2: print(fetch('GET', URL + '/random'))"))
    assert recorded.stdout.count("value") == tls_world.hits == 2


DESCRIBE = """
def describe(error):
    return error and (type(error), str(error), getattr(error, "errno", None), describe(error.__cause__))
def attempt(url):
    try:
        print(fetch("GET", url))
    except Exception as error:
        print("raised", re.sub("0x[0-9a-f]+", "", str(describe(error))))
import re
"""


@every_client
def test_failures_are_what_the_client_raised(roundtrip, project, world, client):
    world.route("/short", lambda _: Reply(hang_up_after(b"abc"), headers={"content-length": "10"}))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        body = f"for url in [URL + p for p in ('/drop', '/cut', '/short', '/hang')] + [{refused!r}]: attempt(url)"
        source = program(client, DESCRIBE + body, timeout=1)
        live = project.python(source)
        recorded, _ = roundtrip(source)
    is_lenient = client == "requests" and version("urllib3").startswith("1.")  # it accepts a body that is too short
    assert recorded.stdout.count("raised (") == 5 - is_lenient
    assert [line.split(",")[0] for line in recorded.stdout.splitlines()] == [
        line.split(",")[0] for line in live.stdout.splitlines()
    ]


def hang_up_after(piece):
    yield piece
    raise HangUp


@every_client
def test_an_untrusted_certificate_fails_again(roundtrip, tls_world, client):
    unset = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    recorded, _ = roundtrip(program(client, DESCRIBE + "attempt(URL + '/random')"), env=unset)
    assert "CERTIFICATE_VERIFY_FAILED" in recorded.stdout or "certificate" in recorded.stdout


STREAMS = {
    "httpx": "import httpx\nwith httpx.stream('GET', URL) as r: print(next(r.iter_raw()))",
    "requests": "import requests\nwith requests.get(URL, stream=True) as r: print(next(r.iter_content(None)))",
    "urllib": "import urllib.request\nprint(urllib.request.urlopen(URL).readline())",
    "httpx async": """
import asyncio, httpx
async def main():
    async with httpx.AsyncClient() as client, client.stream('GET', URL) as r:
        async for piece in r.aiter_raw():
            return print(piece)
asyncio.run(main())
""",
    "aiohttp": """
import asyncio, aiohttp
async def main():
    async with aiohttp.ClientSession() as session, session.get(URL) as r:
        print(await r.content.readline())
asyncio.run(main())
""",
}


@pytest.mark.parametrize("client", STREAMS)
def test_a_stream_that_stays_open_gives_its_event_and_is_partial(roundtrip, project, client):
    recorded, _ = roundtrip(f"import os\nURL = os.environ['WORLD_URL'] + '/open-stream'\n{STREAMS[client]}")
    assert "value" in recorded.stdout
    (step,) = (step for step in project.show()["steps"] if step["kind"] == "http")
    assert step["partial"]


def test_aiohttp_gives_every_byte_in_its_chunks(roundtrip, world):
    world.route("/pieces", lambda _: Reply(iter([b"a" * 10, b"b" * 200_000, b"c"])))
    recorded, _ = roundtrip("""
        import asyncio, os, aiohttp
        async def main():
            async with aiohttp.ClientSession() as s, s.get(os.environ["WORLD_URL"] + "/pieces") as r:
                print(sum([len(piece) async for piece in r.content.iter_chunked(4096)]))
                async with s.post(os.environ["WORLD_URL"] + "/echo", data=b"x", expect100=True) as r:
                    print(await r.json())
        asyncio.run(main())
    """)
    assert recorded.stdout.startswith("200011\n") and "'body': 'x'" in recorded.stdout


def test_multipart_uploads(roundtrip, world):
    roundtrip("""
        import os, httpx, requests
        for client in httpx, requests:
            print(client.post(os.environ["WORLD_URL"] + "/echo", files={"f": ("a.bin", os.urandom(50))}).json())
    """)
    assert all(b'filename="a.bin"' in request.body for request in world.requests)


def test_every_route_of_the_sdk(roundtrip, project):
    recorded, _ = roundtrip("""
        import asyncio, openai
        ask = dict(model="m", messages=[{"role": "user", "content": "hi"}])
        chat = openai.OpenAI().chat.completions
        raw = chat.with_raw_response.create(**ask)
        print(type(raw).__name__, raw.parse().id)
        print([c.choices[0].delta.content for c in chat.with_raw_response.create(**ask, stream=True).parse()])
        with chat.with_streaming_response.create(**ask, stream=True) as response:
            print(list(response.iter_lines()))
        async def main():
            chat = openai.AsyncOpenAI().chat.completions
            print((await chat.with_raw_response.create(**ask)).parse().id)
            async with chat.with_streaming_response.create(**ask, stream=True) as response:
                print([line async for line in response.iter_lines()])
        asyncio.run(main())
    """)
    assert recorded.stdout.count("[DONE]") == 2
    assert len(project.show()["steps"]) == 5


@pytest.mark.slow
def test_an_error_inside_a_stream_raises_as_the_sdk_would(roundtrip, world):
    body = b'data: {"error": {"message": "overloaded"}}\n\n'
    world.route("/v1/chat/completions", lambda _: Reply(body, headers={"content-type": "text/event-stream"}))
    source = """
        import openai
        list(openai.OpenAI().chat.completions.create(model="m", messages=[], stream=True))
    """
    _, replayed = roundtrip(source, code=1)
    assert "openai.APIError: " in replayed.stderr


def test_a_key_in_a_compressed_reply_is_not_written_and_the_tape_replays(project, world):
    key = project.keys["OPENAI_API_KEY"]
    headers = {"content-encoding": "gzip", "sEt-CooKie": "session=c00kie-0123456789abcdef; Path=/"}
    world.route("/leak", lambda _: Reply(gzip.compress(json.dumps({"echo": key, "n": 7}).encode()), headers=headers))
    project.record("import os, requests\nprint(requests.get(os.environ['WORLD_URL'] + '/leak').json()['n'])")
    dump = json.dumps(project.show("--all"))
    assert key not in dump and "c00kie" not in dump
    assert project.replay().stdout == "7\n"


@every_client
def test_what_is_not_http_is_rejected_by_the_client_itself(roundtrip, client):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def babble():
            with server.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(b"SSH-2.0-Something\r\n")

        threading.Thread(target=babble, daemon=True).start()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        recorded, _ = roundtrip(program(client, f"{DESCRIBE}attempt({url!r})", timeout=2))
    assert recorded.stdout.startswith("raised")


def test_a_traceback_shown_to_the_model_is_the_recorded_one(roundtrip):
    recorded, _ = roundtrip("""
        import os, traceback, httpx
        try:
            httpx.get(os.environ["WORLD_URL"] + "/drop")
        except httpx.HTTPError:
            print(httpx.post(os.environ["WORLD_URL"] + "/echo", content=traceback.format_exc()).json())
    """)
    assert "httpcore" in recorded.stdout and "_boundaries" not in recorded.stdout


@pytest.mark.parametrize("client", ["requests", "aiohttp", "httpx"])
def test_a_cookie_is_kept_only_if_it_is_printed_and_guards_nothing(project, world, client):
    cookies = ["visit=a1b2c3d4e5f6a7b8", "quiet=0f1e2d3c4b5a6978", "me=99aa88bb77cc66dd; HttpOnly"]
    world.route("/cookies", lambda _: Reply(b"", headers=[("Set-Cookie", cookie) for cookie in cookies]))
    body = "import re\nprint(re.findall(r'(?:visit|me)=\\w+', str(fetch('GET', URL + '/cookies'))))"
    project.record(program(client, body))
    replayed = project.replay()
    assert replayed.code == 0 and cookies[0] in replayed.stdout and "99aa88" not in replayed.stdout
    assert list(project.show("--all")["facts"]["printed cookie"].values()) == [list(cookies[0].encode())]
