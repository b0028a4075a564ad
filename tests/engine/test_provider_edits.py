import json

import pytest

from dejarun import DejarunError
from dejarun._providers import reading, rewrite, write_reply

PARAMS = {"top_p": 0.5, "temperature": None}


def request(path, body):
    return {"url": f"http://host{path}", "headers": [["content-length", "1"]], "body": json.dumps(body).encode()}


@pytest.mark.parametrize(
    ("path", "body", "new_path", "new_body"),
    [
        ("/v1/messages", {"model": "a", "temperature": 1}, "/v1/messages", {"model": "b:0", "top_p": 0.5}),
        ("/api/chat", {"model": "a"}, "/api/chat", {"model": "b:0", "options": {"top_p": 0.5}}),
        ("/models/a:generateContent?x", {}, "/models/b%3A0:generateContent?x", {"generationConfig": {"topP": 0.5}}),
        ("/v1/interactions", {}, "/v1/interactions", {"model": "b:0", "generation_config": {"top_p": 0.5}}),
        ("/model/a/converse", {}, "/model/b%3A0/converse", {"inferenceConfig": {"topP": 0.5}}),
    ],
)
def test_model_and_parameters_go_where_the_provider_keeps_them(path, body, new_path, new_body):
    new = rewrite.rewrite(request(path, body), "b:0", PARAMS)

    assert (new["url"], json.loads(new["body"])) == (f"http://host{new_path}", new_body)
    assert new["headers"] == [["Content-Length", str(len(new["body"]))]]
    assert rewrite.requested_model(new) == "b:0"
    assert rewrite.rewrite(new, "b:0", PARAMS) is None


@pytest.mark.parametrize(
    ("path", "name", "body"),
    [
        ("/v1/messages", "stop", {"stop_sequences": 1}),
        ("/api/chat", "top_logprobs", {"top_logprobs": 1}),
        ("/models/a:generateContent", "service_tier", {"serviceTier": 1}),
        ("/model/a/converse", "service_tier", {"serviceTier": 1}),
        ("/model/a/converse", "output_config", {"outputConfig": 1}),
        ("/model/a/converse", "tool_choice", {"toolConfig": {"toolChoice": 1}}),
        ("/model/a/converse", "top_k", {"additionalModelRequestFields": {"top_k": 1}}),
    ],
)
def test_a_parameter_outside_the_usual_place(path, name, body):
    assert json.loads(rewrite.rewrite(request(path, {}), None, {name: 1})["body"]) == body


def test_embeddings_keep_their_model():
    assert rewrite.rewrite(request("/v1/embeddings", {"model": "a"}), "b", PARAMS) is None


def test_only_a_name_that_can_be_requested_is_pinned():
    assert rewrite.pinned("gpt-4o", "gpt-4o-2024-08-06") == "gpt-4o-2024-08-06"
    assert rewrite.pinned("claude-3-5-haiku-latest", "claude-3-5-haiku-20241022") == "claude-3-5-haiku-20241022"
    assert rewrite.pinned("gpt-4o", "gpt-4o-2024-08-06", "http://host/openai/deployments/gpt-4o/completions") is None
    assert rewrite.pinned("qwen", "qwen-q4.gguf") is None


def test_a_gateway_takes_any_model():
    rewrite.check_model("https://openrouter.ai/api/v1/chat/completions", "openrouter", "claude-x", "gpt-x")
    rewrite.check_model("http://host/v1/chat/completions", "openai", "claude-x", "llama")
    with pytest.raises(DejarunError, match="--model openai:gpt-x"):
        rewrite.check_model("http://host/v1/messages", "anthropic", "gpt-x", "claude-x")


@pytest.mark.parametrize(
    "value",
    [
        {"tool_calls": "f"},
        {"tool_calls": [{}]},
        {"tool_calls": [], "txt": ""},
        b"x",
        {"tool_calls": [{"name": "f", "arguments": "text"}]},
    ],
)
def test_a_malformed_reply_is_refused(value):
    with pytest.raises(DejarunError, match="Give text"):
        write_reply.check_reply("http://host/v1/messages", value)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        *(
            "/chat/completions",
            "/responses",
            "/v1/messages",
            "/api/chat",
            "/model/m/converse-stream",
            "/v1/interactions",
            "/v2/chat",
        ),
        *("/models/m:streamGenerateContent?alt=sse", "/model/anthropic.m/invoke-with-response-stream"),
    ],
)
def test_a_written_reply_reads_back(path, stream):
    asked = request(path, {"model": "m", "messages": [], "stream": stream})
    value = {"text": "é", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}

    pieces = write_reply.reply(asked["url"], asked["body"], value)[1]

    read = reading.read(asked["url"], asked["body"], 200, [], b"".join(pieces))
    assert (read.text, [(call["name"], call["arguments"]) for call in read.tool_calls]) == ("é", [("f", {"a": 1})])
