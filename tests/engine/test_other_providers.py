"""Forks with `--model PROVIDER:NAME`, from the official SDKs and from each HTTP client."""

import json

import pytest
from support.strict_providers import ANSWER, MODEL, USAGE, StrictProviders
from support.world import Reply

from dejarun._analysis import Tape
from dejarun._providers import write_reply

pytestmark = pytest.mark.frameworks

COMMON = """
import json, os
URL, KEY = os.environ["WORLD_URL"], os.environ["OWN_API_KEY"]
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
SPEC = {"name": "lookup", "description": "Finds an order.", "parameters": SCHEMA}
SYSTEM, ASKED = "Be brief.", "What did I buy?"

def lookup(order):
    return f"kettle of order {order}"
"""
SDKS = """
import anthropic, openai
from google import genai
from google.genai import types

def chat(stream, client=openai.OpenAI(base_url=URL + "/v1", api_key=KEY)):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASKED}]
    while True:
        given = dict(model="m", messages=messages, tools=[{"type": "function", "function": SPEC}], temperature=0)
        if stream:
            with client.chat.completions.stream(**given) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**given).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = lookup(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

def responses(stream, client=openai.OpenAI(base_url=URL + "/v1", api_key=KEY)):
    turn = {"input": ASKED}
    while True:
        given = dict(model="m", instructions=SYSTEM, tools=[{"type": "function"} | SPEC], **turn)
        if stream:
            with client.responses.stream(**given) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**given)
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return client.responses.retrieve(reply.id).output_text
        results = [{"call_id": c.call_id, "output": lookup(**json.loads(c.arguments))} for c in calls]
        turn = {"input": [{"type": "function_call_output"} | r for r in results], "previous_response_id": reply.id}

def claude(stream, client=anthropic.Anthropic(base_url=URL, api_key=KEY)):
    messages = [{"role": "user", "content": ASKED}]
    while True:
        given = dict(model="m", system=SYSTEM, messages=messages, tools=[{"name": "lookup", "input_schema": SCHEMA}])
        assert client.messages.count_tokens(**given).input_tokens > 0
        if stream:
            with client.messages.stream(**given, max_tokens=99) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**given, max_tokens=99)
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": lookup(**c.input)} for c in reply.content]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

def gemini(stream, client=genai.Client(api_key=KEY, http_options={"base_url": URL})):
    config = {"system_instruction": SYSTEM, "tools": [{"function_declarations": [SPEC]}]}
    talk, turn = client.chats.create(model="m", config=config), ASKED
    while True:
        [reply] = list(talk.send_message_stream(turn)) if stream else [talk.send_message(turn)]
        if not reply.function_calls:
            return reply.text
        results = [(call.name, {"result": lookup(**call.args)}) for call in reply.function_calls]
        turn = [types.Part.from_function_response(name=name, response=result) for name, result in results]

for agent in (chat, responses, claude, gemini):
    for stream in (False, True):
        print(agent(stream))
"""
CLIENTS = """
import asyncio, aiohttp, boto3, botocore.config, httpx, ollama, requests

aws = boto3.client(
    "bedrock-runtime", "us-east-1", endpoint_url=URL, aws_access_key_id="own", aws_secret_access_key=KEY,
    config=botocore.config.Config(retries={"total_max_attempts": 1}),
)
tools = {"tools": [{"toolSpec": {"name": "lookup", "inputSchema": {"json": SCHEMA}}}]}
messages = [{"role": "user", "content": [{"text": ASKED}]}]
messages.append(aws.converse(modelId="m", messages=messages, toolConfig=tools)["output"]["message"])
use = messages[-1]["content"][0]["toolUse"]
result = {"toolUseId": use["toolUseId"], "content": [{"text": lookup(**use["input"])}]}
messages.append({"role": "user", "content": [{"toolResult": result}]})
events = aws.converse_stream(modelId="m", messages=messages, toolConfig=tools)["stream"]
print("".join(event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event))

local, messages = ollama.Client(URL), [{"role": "user", "content": ASKED}]
messages.append(local.chat("m", messages, tools=[{"type": "function", "function": SPEC}]).message)
messages.append({"role": "tool", "content": lookup(**messages[-1].tool_calls[0].function.arguments)})
print("".join(part.message.content for part in local.chat("m", messages, stream=True)))

body = {"model": "m", "messages": [{"role": "user", "content": ASKED}]}
bearer = {"Authorization": f"Bearer {KEY}"}
print(requests.post(URL + "/v2/chat", json=body, headers=bearer).json()["message"]["content"][0]["text"])

async def by_aiohttp(session, stream):
    async with session.post(URL + "/v1/chat/completions", json=body | {"stream": stream}) as reply:
        if not stream:
            return (await reply.json())["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

async def by_httpx(client):
    return (await client.post(URL + "/v1/messages", json=body)).json()["content"][0]["text"]

async def main():
    async with aiohttp.ClientSession(headers=bearer) as session, httpx.AsyncClient(headers=bearer) as client:
        print(*await asyncio.gather(by_aiohttp(session, False), by_aiohttp(session, True), by_httpx(client)), sep="\\n")
        print(await by_aiohttp(session, False))

asyncio.run(main())
try:
    aws.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "too often"}]}])
except aws.exceptions.ThrottlingException as error:
    print(error.response["ResponseMetadata"]["HTTPHeaders"]["retry-after"], error.response["Error"]["Message"])
"""


@pytest.fixture
def other():
    other = StrictProviders()
    yield other
    other.stop()


@pytest.fixture
def own(project, world):
    """The recording's provider speaks every format. It looks order 1 up, where the other one looks up order 7."""
    asked, stored = [], {}

    def answer(request):
        asked.append(request)
        if request.method == "GET":
            return Reply(stored["last"], headers={"content-type": "application/json"})
        if request.path.endswith("count_tokens"):
            return {"input_tokens": 5}
        calls = b'"lookup"' in request.body and b"kettle" not in request.body
        said = {"tool_calls": [{"name": "lookup", "arguments": {"order": 1}}]} if calls else "Recorded."
        url = request.path + "?alt=sse" * ("alt" in request.query)
        kind, pieces = write_reply.reply(url, request.body, said)
        plain = json.dumps(request.json() | {"stream": False}).encode()
        stored["last"] = write_reply.reply(url, plain, said)[1][0]
        return Reply(iter(pieces), headers={"content-type": kind})

    world.answer = answer
    project.live_env = {"WORLD_URL": world.url, "OWN_API_KEY": project.keys["OPENAI_API_KEY"]}
    return asked


def fork_to(project, other, prefix, own):
    before, fork = len(own), project.outside / f"{prefix}.tape"
    flags = ("--model", f"{prefix}:target", "--allow", "tool:lookup", "-o", fork)
    result = project.replay(*flags, env=other.env_for(prefix))
    assert (other.faults, result.code) == ([], 0), result.stderr
    assert len(own) == before and result.report["drift"] == []
    return result, fork


def test_each_sdk_completes_a_tool_loop_on_each_provider(project, own, other):
    assert project.record(COMMON + SDKS).stdout == "Recorded.\n" * 8
    for prefix in ("openai", "openai-responses", "gemini", "anthropic"):
        result, fork = fork_to(project, other, prefix, own)

        assert result.stdout == f"{ANSWER}\n" * 8
        steps = [step for step in Tape(fork).steps if step.kind == "model"]
        really = (prefix.partition("-")[0], "target", MODEL, USAGE | {"cache_read_tokens": 60})
        assert [(s.provider, s.requested_model, s.model, s.usage) for s in steps] == [really] * 16
        assert steps[0].request["body"]["model"] == "m"
    assert all(b"Be brief." in request.body and b"What did I buy?" in request.body for request in other.asked)
    assert "for anthropic:target, the parameter temperature is left out" in result.stderr

    flags = ("--model", "anthropic:target", "--allow", "tool:lookup")
    tested = project.dejarun("test", project.tape, *flags, env=other.env_for("anthropic"))
    assert "For anthropic:target, the parameter temperature is left out." in tested.stderr

    asked = len(other.asked)
    again = project.dejarun("replay", fork)
    assert (again.code, again.stdout, len(other.asked)) == (0, result.stdout, asked), again.stderr


def test_each_client_gets_replies_and_errors_in_its_own_format(project, own, other):
    assert project.record(COMMON + CLIENTS).stdout == "Recorded.\n" * 7
    for prefix in ("ollama", "bedrock"):
        result, fork = fork_to(project, other, prefix, own)
        assert result.stdout.startswith(f"{ANSWER}\n" * 7 + f"7 {prefix}: Slow down")
    assert result.stdout.endswith("Slow down, [key].\n")

    again = project.dejarun("replay", fork)
    assert (again.code, again.stdout) == (0, result.stdout), again.stderr
