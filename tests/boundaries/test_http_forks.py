"""Live and edited HTTP in a fork, through each client."""

import json

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support.world import Reply, World

from dejarun._providers import write_reply

LIVE = ("--live", "model", "--model", "other", "--param", "temperature=0")
ASKED = """
import asyncio, json, os
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
BODY = {"model": "first", "temperature": 1, "messages": [{"role": "user", "content": "hi"}]}
"""
CLIENTS = {
    "openai": """
import openai
client = openai.OpenAI()
print(client.chat.completions.create(**BODY).model)
print({chunk.model for chunk in client.chat.completions.create(**BODY, stream=True)}.pop())
""",
    "httpx async": """
import httpx
async def main():
    async with httpx.AsyncClient() as client:
        for _ in range(2):
            print((await client.post(URL, json=BODY)).json()["model"])
asyncio.run(main())
""",
    "requests": """
import requests
with requests.Session() as session:
    print(session.post(URL, json=BODY, timeout=30).json()["model"])
    print(session.post(URL, data=iter([json.dumps(BODY).encode()])).json()["model"])
""",
    "urllib": """
from urllib.request import urlopen
for _ in range(2):
    print(json.load(urlopen(URL, json.dumps(BODY).encode()))["model"])
""",
    "aiohttp": """
import aiohttp
async def main():
    async with aiohttp.ClientSession() as session:
        for _ in range(2):
            async with session.post(URL, json=BODY) as response:
                print((await response.json())["model"])
asyncio.run(main())
""",
    "lm15": """
from dspy._vendor.lm15.transports import StdlibAsyncTransport, StdlibTransport, TransportRequest
request = TransportRequest(method="POST", url=URL, headers=[], body=json.dumps(BODY).encode())
with StdlibTransport().stream(request) as response:
    print(json.loads(response.read())["model"])
async def main():
    async with StdlibAsyncTransport() as transport, transport.stream(request) as response:
        print(json.loads(await response.read())["model"])
asyncio.run(main())
""",
}


@pytest.fixture
def fork(project, world):
    """Forks the latest recording, checks that the new tape replays by itself, and returns the fork's result."""

    def fork(*flags, env=None, server=world):
        server.requests.clear()
        forked = project.replay(*flags, "-o", "fork.tape", env=project.live_env | (env or {}))
        assert (forked.code, forked.report["verdict"]) == (0, "forked"), forked.stderr
        hits = server.hits
        again = project.dejarun("replay", "fork.tape")
        assert (again.code, again.stdout) == (0, forked.stdout), again.stderr
        assert "reproduced" in again.stderr.lower()
        assert server.hits == hits
        return forked

    return fork


@pytest.mark.parametrize("client", CLIENTS)
def test_the_rewritten_request_is_the_one_sent(project, world, fork, client):
    assert project.record(ASKED + CLIENTS[client]).stdout.split() == ["first", "first"]

    assert fork(*LIVE).stdout.split() == ["other", "other"]

    assert [(sent.json()["model"], sent.json()["temperature"]) for sent in world.requests] == [("other", 0)] * 2


@pytest.mark.parametrize("client", ["requests", "aiohttp"])
def test_a_connection_from_the_tape_is_really_made_over_tls(project, tls_world, fork, client):
    project.record(ASKED + CLIENTS[client])

    assert fork(*LIVE, "--from", "2", server=tls_world).stdout.split() == ["first", "other"]

    assert tls_world.hits == 1


FETCHES = {
    "requests": """
import os, requests
def fetch(url):
    try:
        return requests.post(url, json={"model": "m", "messages": []}).status_code
    except requests.ConnectionError as error:
        return type(error).__name__
""",
    "aiohttp": """
import aiohttp, asyncio, os
async def post(url):
    try:
        async with aiohttp.request("POST", url, json={"model": "m", "messages": []}) as response:
            return response.status
    except aiohttp.ClientConnectorError:
        return "ConnectionError"
def fetch(url):
    return asyncio.run(post(url))
""",
}


@pytest.fixture
def gone():
    world = World()
    world.stop()
    return world.url


@pytest.mark.parametrize("client", FETCHES)
def test_a_connection_that_failed_can_be_tried_again(project, world, fork, gone, client):
    program = FETCHES[client] + "print(fetch(os.environ['SHOP_URL'] + '/random'))"
    assert project.record(program, env={"SHOP_URL": gone}).stdout == "ConnectionError\n"

    assert fork("--live", "http:127.0.0.1", env={"SHOP_URL": gone}).stdout == "ConnectionError\n"
    assert fork("--live", "http:127.0.0.1", env={"SHOP_URL": world.url}).stdout == "200\n"
    assert world.hits == 1


@pytest.mark.parametrize("client", FETCHES)
def test_a_failed_connection_that_is_not_live_fails_again(project, world, fork, gone, client):
    calls = f"print(fetch(os.environ['OPENAI_BASE_URL'] + '/chat/completions'), fetch('{gone}/random'))"
    project.record(FETCHES[client] + calls)

    assert fork("--live", "model").stdout == "200 ConnectionError\n"
    assert world.hits == 1


def test_aws_signs_the_request_that_is_sent(project, world, fork):
    for model in ("first", "other%3A0"):
        answer = write_reply.reply(f"{world.url}/model/{model}/converse", b"{}", model)[1][0]
        world.route(f"/model/{model}/converse", lambda _, answer=answer: Reply(answer))
    keys = {"AWS_ACCESS_KEY_ID": "FAKEKEYID", "AWS_SECRET_ACCESS_KEY": "fake-aws-0123456789abcdef"}
    program = """
import boto3, os
client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=os.environ["WORLD_URL"])
reply = client.converse(modelId="first", messages=[{"role": "user", "content": [{"text": "hi"}]}])
print(reply["output"]["message"]["content"][0]["text"])
"""
    project.record(program, env=keys)

    assert fork("--model", "other:0", "--param", "temperature=0", env=keys).stdout == "other%3A0\n"

    (sent,) = world.requests
    assert sent.json()["inferenceConfig"] == {"temperature": 0}
    names = sent.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    seen = AWSRequest("POST", world.url + sent.path, {name: sent.headers[name] for name in names}, sent.body)
    seen.context["timestamp"] = sent.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(*keys.values()), "bedrock", "us-east-1")
    signature = signer.signature(signer.string_to_sign(seen, signer.canonical_request(seen)), seen)
    assert sent.headers["authorization"].endswith(f"Signature={signature}")


SDKS = """
import anthropic, json, openai
o, a = openai.OpenAI(), anthropic.Anthropic()
ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
def chat(reply):
    said = reply.choices[0].message
    print(said.content, [(c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls or ()])
def response(reply):
    print(reply.output_text, [(c.name, json.loads(c.arguments)) for c in reply.output[1:]])
def message(reply):
    print(reply.content[0].text, [(c.name, c.input) for c in reply.content[1:]])
chat(o.chat.completions.parse(**ask))
with o.chat.completions.stream(**ask) as stream:
    chat(stream.get_final_completion())
response(o.responses.parse(model="m", input="hi"))
with o.responses.stream(model="m", input="hi") as stream:
    response(stream.get_final_response())
message(a.messages.create(**ask, max_tokens=9))
with a.messages.stream(**ask, max_tokens=9) as stream:
    message(stream.get_final_message())
"""


def test_each_sdk_reads_set_and_live_replies_plain_and_streamed(project, world, fork):
    @world.route("/v1/responses")
    def _(request):
        content_type, pieces = write_reply.reply(world.url + request.path, request.body, "recorded")
        return Reply(iter(pieces), headers={"content-type": content_type})

    project.record(SDKS)
    assert project.dejarun("resample", project.tape, env=project.live_env).code == 0
    assert world.hits == 6 + 6
    value = json.dumps({"text": "é", "tool_calls": [{"name": "f", "arguments": {"a": 1}}, {"name": "g"}]})

    edited = fork(*(f"--set={n}={value}" for n in range(1, 7)))

    assert edited.stdout.splitlines() == ["é [('f', {'a': 1}), ('g', {})]"] * 6
    assert world.hits == 0
    fork(*LIVE)
    assert [(sent.json()["model"], sent.json()["temperature"]) for sent in world.requests] == [("other", 0)] * 6


@pytest.mark.parametrize("client", ["requests", "aiohttp"])
def test_a_set_reply_reaches_clients_that_parse_their_own_bytes(project, world, fork, client):
    project.record(ASKED + CLIENTS[client].replace('["model"]', '["choices"][0]["message"]["content"]'))

    assert fork("--set", "1=one", "--set", "2=two").stdout.split() == ["one", "two"]
    assert world.hits == 0
