"""The real SDKs read the replies that `--set` writes, and check them against their types where they can."""

import json

import pytest
from support.world import Reply

from dejarun._providers import write_reply
from dejarun._providers.reading import read

VALUE = {"text": "é", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
STRICT = {"api_key": "x", "_strict_response_validation": True}


@pytest.fixture
def serve(world):
    def serve(*paths, value=VALUE):
        def answer(request):
            url = world.url + request.path + ("?alt=sse" if "alt" in request.query else "")
            content_type, pieces = write_reply.reply(url, request.body, value)
            found = read(url, request.body, 200, [], b"".join(pieces)).tool_calls
            assert [{key: call[key] for key in ("name", "arguments")} for call in found] == value["tool_calls"]
            return Reply(iter(pieces), headers={"content-type": content_type})

        for path in paths:
            world.route(path, answer)
        return world.url

    return serve


def test_openai_chat_and_groq(serve):
    from groq import Groq
    from openai import OpenAI

    url = serve("/chat/completions", "/openai/v1/chat/completions")
    for make in (OpenAI, Groq):
        with make(base_url=url, **STRICT) as client:
            message = client.chat.completions.create(**ASK).choices[0].message
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ASK, stream=True)]
        (call,), (streamed,) = message.tool_calls, deltas[2].tool_calls
        assert message.content == deltas[1].content == "é"
        assert call.function.arguments == streamed.function.arguments == '{"a": 1}'
        assert len(call.id) == 9 and call.id.isalnum()  # as Mistral demands


def test_a_custom_tool_in_openai_chat(serve):
    from openai import OpenAI

    url = serve("/chat/completions", value={"tool_calls": [{"name": "sql", "arguments": "select 1"}]})
    with OpenAI(base_url=url, **STRICT) as client:
        reply = client.chat.completions.create(**ASK, tools=[{"type": "custom", "custom": {"name": "sql"}}])
    assert reply.choices[0].message.tool_calls[0].custom.input == "select 1"


FUNCTION = {"type": "function", "name": "f"}


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "fields"),
    [
        (FUNCTION, "f", {"a": 1}, {"type": "function_call", "arguments": '{"a": 1}'}),
        (FUNCTION, "f", '{"a": ', {"type": "function_call", "arguments": '{"a": '}),
        ({"type": "namespace", "name": "crm", "tools": [FUNCTION]}, "f", {}, {"namespace": "crm"}),
        ({"type": "custom", "name": "sql"}, "sql", "select 1", {"type": "custom_tool_call", "input": "select 1"}),
        ({"type": "function", "name": "shell"}, "shell", {}, {"type": "function_call"}),
        ({"type": "shell"}, "shell", {"commands": ["ls"]}, {"type": "shell_call"}),
        ({"type": "apply_patch"}, "apply_patch", {"type": "delete_file", "path": "a"}, {"type": "apply_patch_call"}),
        ({"type": "computer_use_preview"}, "computer", {"type": "wait"}, {"action": {"type": "wait"}}),
        ({"type": "computer"}, "computer", {"actions": [{"type": "wait"}]}, {"actions": [{"type": "wait"}]}),
    ],
)
def test_each_kind_of_call_in_openai_responses(serve, tool, name, arguments, fields):
    from openai import OpenAI

    url = serve("/responses", value={"text": "é", "tool_calls": [{"name": name, "arguments": arguments}]})
    with OpenAI(base_url=url, **STRICT) as client:
        plain = client.responses.create(model="m", input="hi", tools=[tool])
        with client.responses.stream(model="m", input="hi", tools=[tool]) as stream:
            streamed = stream.get_final_response()
    for reply in (plain, streamed):
        assert reply.output_text == "é" and fields.items() <= reply.output[1].to_dict().items()


def test_anthropic(serve):
    from anthropic import Anthropic

    with Anthropic(base_url=serve("/v1/messages"), **STRICT) as client:
        for messages in (client.messages, client.beta.messages):
            with messages.stream(**ASK, max_tokens=9) as stream:
                replies = [stream.get_final_message(), messages.create(**ASK, max_tokens=9)]
            assert [(reply.content[0].text, reply.content[1].input) for reply in replies] == [("é", {"a": 1})] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gemini(serve):
    from google import genai

    url = serve("/v1/models/m:generateContent", "/v1/models/m:streamGenerateContent", "/v1/interactions")
    with genai.Client(api_key="x", http_options={"base_url": url}) as client:
        ask = {"model": "m", "contents": "hi"}
        for reply in (client.models.generate_content(**ask), *client.models.generate_content_stream(**ask)):
            assert (reply.parts[0].text, reply.function_calls[0].args) == ("é", {"a": 1})
        whole = client.interactions.create(model="m", input="hi")
        events = list(client.interactions.create(model="m", input="hi", stream=True))
    assert (whole.steps[0].content[0].text, whole.steps[1].arguments) == ("é", {"a": 1})
    text, call = (event.delta for event in events if event.event_type == "step.delta")
    assert (text.text, call.arguments, events[-1].interaction.status) == ("é", '{"a": 1}', "requires_action")


def test_bedrock(serve):
    import boto3

    url = serve("/model/m/converse", "/model/m/converse-stream", "/model/anthropic.m/invoke-with-response-stream")
    client = boto3.Session("x", "y", region_name="us-east-1").client("bedrock-runtime", endpoint_url=url)
    ask = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
    text, call = client.converse(**ask)["output"]["message"]["content"]
    events = list(client.converse_stream(**ask)["stream"])
    chunks = list(client.invoke_model_with_response_stream(modelId="anthropic.m", body=json.dumps(ASK))["body"])
    client.close()
    assert (text, call["toolUse"]["input"]) == ({"text": "é"}, {"a": 1})
    deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
    assert deltas == [text, {"toolUse": {"input": '{"a": 1}'}}]
    assert json.loads(chunks[2]["chunk"]["bytes"])["delta"]["text"] == "é"


def test_ollama(serve):
    from ollama import Client

    with Client(serve("/api/chat")) as client:
        replies = [client.chat(**ASK), *client.chat(**ASK, stream=True)]
    said = [(reply.message.content, reply.message.tool_calls[0].function.arguments) for reply in replies[:2]]
    assert said == [("é", {"a": 1})] * 2 and replies[2].done


def test_an_interaction_is_recorded_and_forked(serve, project, world):
    serve("/v1/interactions")
    program = """
        import os
        from google import genai
        client = genai.Client(api_key="x", http_options={"base_url": os.environ["WORLD_URL"]})
        print(client.interactions.create(model="m", input="hi").steps[0].content[0].text)
    """
    assert project.record(program).stdout == "é\n"
    assert [step["kind"] for step in project.show()["steps"]] == ["model", "tool"]
    assert (project.replay("--set", "1=other").stdout, world.hits) == ("other\n", 1)
