"""Model calls over gRPC and WebSocket read as model steps, and fork."""

import json
import re
import secrets

import pytest

pytestmark = pytest.mark.frameworks

HEAD = """
import asyncio, json, os
def refund(sku):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(sku)
    return f"Refunded {sku}."
SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}
"""
XAI = """
import xai_sdk
from xai_sdk.chat import tool, tool_result, user
async def main():
    client = xai_sdk.Client(api_host=os.environ["MODEL_HOST"])
    chat = client.chat.create(model="first", tools=[tool("refund", "Refund an item.", SCHEMA)])
    chat.append(user("Refund A1."))
    while True:
        response = chat.sample()
        chat.append(response)
        if not response.tool_calls:
            return print(response.content)
        chat.append(tool_result(refund(**json.loads(response.tool_calls[0].function.arguments))))
"""
XAI_STREAMED = XAI.replace(".Client", ".AsyncClient").replace(
    "response = chat.sample()", "async for response, chunk in chat.stream(): pass"
)
GEMINI = """
import grpc
from google.ai import generativelanguage_v1beta as gemini
from google.ai.generativelanguage_v1beta.services.generative_service import transports
async def main():
    transport = transports.GenerativeServiceGrpcTransport(channel=grpc.insecure_channel(os.environ["MODEL_HOST"]))
    client = gemini.GenerativeServiceClient(transport=transport)
    schema = {"type_": "OBJECT", "properties": {"sku": {"type_": "STRING"}}}
    tools = [{"function_declarations": [{"name": "refund", "parameters": schema}]}]
    contents = [{"role": "user", "parts": [{"text": "Refund A1."}]}]
    while True:
        request = {"model": "models/first", "contents": contents, "tools": tools}
        replies = list(client.stream_generate_content(request))
        parts = [part for reply in replies for part in reply.candidates[0].content.parts]
        if not (call := parts[0].function_call):
            return print("".join(part.text for part in parts))
        result = {"name": call.name, "response": {"result": refund(**call.args)}}
        contents += [{"role": "model", "parts": parts}, {"role": "user", "parts": [{"function_response": result}]}]
"""
REALTIME = """
import openai
async def main():
    client = openai.AsyncOpenAI(websocket_base_url=os.environ["MODEL_URL"])
    async with client.realtime.connect(model="first") as socket:
        tools = [{"type": "function", "name": "refund", "parameters": SCHEMA}]
        await socket.session.update(session={"type": "realtime", "model": "first", "tools": tools})
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Refund A1."}]}
        await socket.conversation.item.create(item=item); await socket.response.create()
        async for event in socket:
            if event.type == "response.output_text.delta":
                print(event.delta, end="")
            elif event.type == "response.done":
                if (call := event.response.output[0]).type != "function_call":
                    return print()
                item = {"type": "function_call_output", "call_id": call.call_id}
                await socket.conversation.item.create(item=item | {"output": refund(**json.loads(call.arguments))})
                await socket.response.create()
"""
SPOKEN = REALTIME.replace(
    "await socket.conversation.item.create(item=item); await socket.response.create()",
    "await socket.input_audio_buffer.append(audio='AAAA')",
)
RESPONSES = """
import openai
async def main():
    client = openai.AsyncOpenAI(websocket_base_url=os.environ["MODEL_URL"])
    async with client.responses.connect() as socket:
        asked = {"model": "first", "tools": [{"type": "function", "name": "refund", "parameters": SCHEMA}]}
        await socket.response.create(**asked, input=[{"role": "user", "content": "Refund A1."}])
        async for event in socket:
            if event.type == "response.output_text.delta":
                print(event.delta, end="")
            elif event.type == "response.completed":
                if (call := event.response.output[0]).type != "function_call":
                    return print()
                item = {"type": "function_call_output", "call_id": call.call_id}
                item["output"] = refund(**json.loads(call.arguments))
                await socket.response.create(**asked, previous_response_id=event.response.id, input=[item])
"""


def awaited(source):
    return f"{HEAD}{source}asyncio.run(main())\n"


def blocking(source):
    return HEAD + re.sub(r"async |await |Async", "", source) + "main()\n"


PROGRAMS = {
    "xai streamed": ("Xai", awaited(XAI_STREAMED)),
    "gemini streamed": ("Gemini", blocking(GEMINI)),
    "realtime blocking": ("socket", blocking(REALTIME)),
    "responses": ("socket", awaited(RESPONSES)),
}


@pytest.fixture
def start(request, project):
    def start(kind):
        if kind == "socket":
            from support.model_sockets import ModelSockets

            server = ModelSockets()
            project.live_env["MODEL_URL"] = server.url
        else:
            from support import grpc_servers

            server = getattr(grpc_servers, kind)()
            project.live_env["MODEL_HOST"] = server.secure_address if kind == "Xai" else server.address
        request.addfinalizer(server.stop)
        project.live_env |= {"LEDGER": project.outside / "ledger", "XAI_API_KEY": f"xai-{secrets.token_hex(20)}"}
        return server

    return start


def requests_to(server):
    return [json.dumps(each) for each in server.asked] if hasattr(server, "asked") else list(map(str, server.heard))


def fork(project, *flags):
    """Fork, check that the new tape replays by itself, and give what was printed."""
    path = project.outside / "fork.tape"
    path.unlink(missing_ok=True)
    forked = project.replay(*flags, "-o", path, env=project.live_env)
    assert forked.report["verdict"] == "forked" and "Traceback" not in forked.stderr, forked.stderr
    again = project.dejarun("replay", path)
    assert (again.code, again.stdout) == (0, forked.stdout), again.stderr
    return forked.stdout


@pytest.mark.parametrize("program", PROGRAMS)
def test_model_steps_read_and_fork(project, world, start, program):
    kind, source = PROGRAMS[program]
    server = start(kind)
    recorded = project.record(source)
    assert recorded.stdout.startswith("Done "), recorded.stderr
    steps = project.show()["steps"]
    first, last = (step for step in steps if step["kind"] == "model")
    assert [(call["name"], call["arguments"]) for call in first["tool_calls"]] == [("refund", {"sku": "A1"})]
    assert (first["requested_model"], first["tools"][0]["name"]) == ("first", "refund")
    assert (last["usage"]["input_tokens"], last["usage"]["output_tokens"]) == (20, 7)
    assert [message["role"] for message in last["messages"]] == ["user", "assistant", "tool"]
    assert last["text"] == recorded.stdout.strip()
    assert [step["asked_by"] for step in steps if step["kind"] == "tool"] == [first["n"]]

    project.dejarun("resample", project.tape, "--trials", "1", env=project.live_env)
    assert sorted(len(each.json()["messages"]) for each in world.requests) == [1, 3]

    said = fork(project, "--from", last["n"], "--model", "second", "--param", "temperature=0.25")
    assert said.startswith("Done ") and said != recorded.stdout
    [live] = requests_to(server)[2:]
    assert "second" in live and "first" not in live and "0.25" in live and "Refunded A1." in live
    assert "Refund A1." in live or "previous_response_id" in live

    call = json.dumps({"tool_calls": [{"name": "refund", "arguments": {"sku": "B2"}}]})
    flags = "--set", f"{first['n']}={call}", "--default", "tool:refund=Refused B2.", "--live", "model"
    assert fork(project, *flags).startswith("Done ")
    [live] = requests_to(server)[3:]
    assert "Refused B2." in live

    assert fork(project, "--set", f"{last['n']}=Sorry.") == "Sorry.\n"
    assert len(requests_to(server)) == 4 and (project.outside / "ledger").read_text() == "A1"


def test_a_key_in_a_channels_credentials_is_the_callers(project, start):
    server = start("Xai")
    project.record(blocking(XAI))
    keyless = project.replay("--live", "model", env=project.live_env | {"XAI_API_KEY": None})
    assert keyless.code == 125 and "XAI_API_KEY" in keyless.stderr and len(server.heard) == 2, keyless.stderr
    assert project.replay("--live", "model", env=project.live_env | {"XAI_API_KEY": "xai-new"}).code in (0, 1)
    assert [metadata["authorization"] for *_, metadata in server.heard[2:]] == ["Bearer xai-new"] * 2


def test_a_response_that_speech_began(project, start):
    server = start("socket")
    recorded = project.record(awaited(SPOKEN))
    first, last = (step for step in project.show()["steps"] if step["kind"] == "model")
    assert first["messages"][0]["content"] == "Refund A1." and first["tool_calls"], recorded.stderr
    assert fork(project, "--live", "model").startswith("Done ") and len(server.asked) == 4
    assert fork(project, "--from", last["n"]).startswith("Done ")
    assert len(server.asked) == 5
    assert server.asked[-1]["input"][0]["content"] == [{"type": "input_audio", "audio": "AAAA"}]
    assert fork(project, "--from", first["n"]).startswith("Done ") and len(server.asked) == 7


def test_a_changed_session_is_a_changed_prompt(project, start):
    server, source = start("socket"), awaited(REALTIME)
    recorded = project.record(source)
    project.write("agent.py", source.replace('"realtime",', '"realtime", "instructions": "Be kind.",'))
    loose = project.replay("--loose")
    assert (loose.stdout, loose.report["verdict"], len(server.asked)) == (recorded.stdout, "drifted", 2), loose.stderr
    assert project.replay("--allow", "model", env=project.live_env).report["verdict"] == "forked"
    assert [(each["instructions"], len(each["input"])) for each in server.asked[2:]] == [
        ("Be kind.", n) for n in (1, 3)
    ]


def test_a_session_that_offers_a_tool_that_acts_is_not_sent(project, start):
    server = start("socket")
    project.record(awaited(SPOKEN.replace("tools = [", 'tools = [{"type": "mcp", "server_label": "billing"}, ')))
    stopped = project.replay("--live", "model", env=project.live_env)
    assert stopped.code == 123 and "--allow tool:billing" in stopped.stderr and len(server.asked) == 2
