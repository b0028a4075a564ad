"""Requests and replies from one provider's format into another's."""

import json
from base64 import b64encode, urlsafe_b64encode

import pytest
from support.provider_types import check_request

from dejarun import DejarunError
from dejarun._providers import reading, translation
from dejarun._providers.translation import Untranslatable

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "MISTRAL_API_KEY")
ENVIRONMENT = {name: f"key-of-{name}" for name in KEYS} | {"AWS_REGION": "eu-west-1"}
TARGETS = ("openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "ollama")
CHAT, RESPONSES, MESSAGES, GEMINI = "/chat/completions", "/responses", "/v1/messages", "/models/m:generateContent"
PICTURE = b"\x89PNG\xfb\xff\xfe"
IMAGE = b64encode(PICTURE).decode()
SCHEMA = {
    "type": "object", "properties": {"left": {"type": ["integer", "null"]}}, "required": ["left"],
    "additionalProperties": False,
}  # fmt: skip
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}


def translated(path, body, prefix, **changes):
    request = {"url": f"https://own.example{path}", "headers": [], "body": json.dumps(body).encode()}
    return translation.translate(request, translation.parse(f"{prefix}:m"), ENVIRONMENT, changes)


@pytest.mark.parametrize(
    "name",
    ["gpt-5", "llama3:8b", "mistral:7b", "qwen:latest", "ft:gpt-4o:org::id", "anthropic.claude-v2:1", "a/b:free",
     "arn:aws:bedrock:us-east-1:1:inference-profile/x"],
)  # fmt: skip
def test_a_colon_in_a_plain_name_names_no_provider(name):
    assert translation.parse(name) is None


def test_a_provider_is_named_before_the_first_colon():
    assert translation.parse("ollama:llama3:8b")[1:] == ("ollama", "ollama", "llama3:8b")
    assert translation.parse("mistral:mistral-large-latest").provider == "mistral"
    assert translation.parse("acme:big", takes_tags=True) is None
    for name in ("my-model:prod", "ours:staging", "support_bot:blue", "llama:latest", "openchat:7b"):
        assert translation.parse(name) is None
    for name, says in (
        ("antropic:x", "Did you mean anthropic:x"),
        ("antropic:latest", "Did you mean anthropic:latest"),
        ("open-ai:big", "Did you mean openai:big"),
        ("my-cloud:gpt-4o", "does not know"),
        ("acme:big", "does not know"),
        ("groq:", "no model"),
    ):
        with pytest.raises(DejarunError, match=says):
            translation.parse(name)


def test_a_key_goes_only_to_its_own_provider():
    asking = translated(CHAT, HELLO, "mistral")
    assert (asking.url, asking.headers["Authorization"]) == (
        f"https://api.mistral.ai/v1{CHAT}",
        f"Bearer key-of-{KEYS[4]}",
    )
    with pytest.raises(DejarunError, match="GROQ_API_KEY, which is not set"):
        translation.parse("groq:m").route(ENVIRONMENT | {"OPENAI_BASE_URL": "https://api.groq.com/openai/v1"})
    assert not translation.parse("openai:m").serves(f"https://api.groq.com/openai/v1{CHAT}", {})
    assert translation.parse("anthropic:m").serves(f"https://api.anthropic.com{MESSAGES}/count_tokens", {})


RICH = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [
                {"type": "text", "text": "Before."},
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
                {"type": "text", "text": "After."},
            ]},
        ],
        "tools": [{"type": "function", "function": {"name": "count", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "stock", "schema": SCHEMA}},
        "max_completion_tokens": 77,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [
            {"type": "input_text", "text": "Before."},
            {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE}"},
            {"type": "input_text", "text": "After."},
        ]}],
        "tools": [{"type": "function", "name": "count", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "count"},
        "text": {"format": {"type": "json_schema", "name": "stock", "schema": SCHEMA}},
        "max_output_tokens": 77,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": "user", "content": [
            {"type": "text", "text": "Before."},
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}},
            {"type": "text", "text": "After."},
        ]}],
        "tools": [{"name": "count", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "count"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 77,
    },
    GEMINI: {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"parts": [
            {"text": "Before."},
            {"inline_data": {"mime_type": "image/png", "data": urlsafe_b64encode(PICTURE).decode()}},
            {"text": "After."},
        ]}],
        "tools": [{"functionDeclarations": [{"name": "count", "parametersJsonSchema": SCHEMA}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["count"]}},
        "generationConfig": {
            "responseMimeType": "application/json", "maxOutputTokens": 77,
            "responseSchema": {
                "type": "OBJECT", "properties": {"left": {"type": "INTEGER", "nullable": True}}, "required": ["left"],
                "additional_properties": False, "property_ordering": ["left"],
            },
        },
    },
    "/model/m/converse": {
        "system": [{"text": "Be brief."}],
        "messages": [{"role": "user", "content": [
            {"text": "Before."}, {"image": {"format": "png", "source": {"bytes": IMAGE}}}, {"text": "After."},
        ]}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "count", "inputSchema": {"json": SCHEMA}}}],
            "toolChoice": {"tool": {"name": "count"}},
        },
        "outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}},
        "inferenceConfig": {"maxTokens": 77},
    },
}  # fmt: skip


@pytest.mark.frameworks
@pytest.mark.parametrize("path", RICH)
def test_images_tool_choice_and_structured_output_are_carried(path):
    for prefix in TARGETS[:-1]:
        asking = translated(path, RICH[path], prefix)
        check_request(asking.target.format, asking.body)
        text = asking.body.decode()
        assert text.index("Before.") < text.index(IMAGE) < text.index("After.")
        # Read back and written for one format, every target's request asks the same.
        back = json.loads(translated(asking.url.partition(".com")[2], json.loads(text), "anthropic").body)
        assert back == RICH[MESSAGES] | {"model": "m", "system": "Be brief."}, prefix


@pytest.mark.parametrize(
    ("path", "more", "prefix", "what"),
    [
        (CHAT, {"n": 3}, "anthropic", "the parameter n"),
        (CHAT, {"logprobs": True}, "gemini", "the parameter logprobs"),
        (CHAT, RICH[CHAT], "ollama", "a tool choice that forces a call"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "anthropic", "input_audio"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "openai", "the bash_20250124 tool"),
        (MESSAGES, {"messages": [*HELLO["messages"], {"role": "assistant", "content": "{"}]}, "openai", "prefill"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "gemini",
            "keeps",
        ),
        ("/completions", {}, "anthropic", "a text completion"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(path, more, prefix, what):
    body = more if path == RESPONSES else HELLO | more
    with pytest.raises(Untranslatable, match=what) as refused:
        translated(path, body, prefix)
    if param := refused.value.param:
        assert translated(path, body, prefix, **{param: None}).body


def test_what_is_harmless_is_listed_and_a_parameter_goes_to_the_target():
    asking = translated(CHAT, HELLO | {"seed": 1, "user": "u", "temperature": 0, "n": 1}, "anthropic", temperature=1)
    assert asking.losses == ["the parameter user is left out", "the parameter seed is left out"]
    assert json.loads(asking.body)["temperature"] == 1


def test_a_reply_keeps_the_programs_tool_names_and_says_that_it_was_cut():
    body = {"contents": [{"parts": [{"text": "Go."}]}], "tools": [{"functionDeclarations": [{"name": "shop.find"}]}]}
    asking = translated(GEMINI, body, "anthropic")
    use = {"type": "tool_use", "id": "t", "name": json.loads(asking.body)["tools"][0]["name"], "input": {}}
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 2, "output_tokens": 3}
    reply = {"role": "assistant", "model": "real", "content": [use], "stop_reason": "max_tokens", "usage": usage}

    status, headers, pieces = asking.answer(200, [], json.dumps(reply).encode())

    read = reading.read(f"https://own.example{GEMINI}", json.dumps(body).encode(), status, headers, b"".join(pieces))
    assert "." not in use["name"] and read.tool_calls[0]["name"] == "shop.find"
    assert (read.provider, read.model, read.finish_reason) == ("anthropic", "real", "MAX_TOKENS")
    assert read.usage == {"input_tokens": 3, "output_tokens": 3, "cache_write_tokens": 2}


@pytest.mark.parametrize(
    ("status", "body", "given"),
    [
        (200, b'{"error": {"code": 429, "message": "Busy."}}', 429),
        (200, b"<html>", 502),
        (307, b"", 502),
        (401, b"No.", 401),
    ],
)
def test_a_failure_comes_back_with_a_status(status, body, given):
    answer = translated(MESSAGES, HELLO, "openai").answer(status, [], body)
    assert (answer.status, json.loads(answer.pieces[0])["type"]) == (given, "error")


@pytest.mark.frameworks
def test_bedrock_is_signed_as_botocore_signs():
    from botocore import auth, awsrequest, credentials

    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_SESSION_TOKEN": "session"}
    target = translation.parse("bedrock:amazon.nova-lite-v1:0")
    asking = translation.translate_prompt(HELLO["messages"], [], {}, target, keys | {"AWS_REGION": "eu-west-1"})
    ours = asking.headers

    theirs = awsrequest.AWSRequest("POST", asking.url, {k: v for k, v in ours.items() if "amz" in k}, asking.body)
    theirs.context["timestamp"] = ours["x-amz-date"]
    signer = auth.SigV4Auth(credentials.Credentials(*keys.values()), "bedrock", "eu-west-1")
    assert ours["Authorization"].endswith(
        signer.signature(signer.string_to_sign(theirs, signer.canonical_request(theirs)), theirs)
    )


@pytest.mark.frameworks
@pytest.mark.parametrize("model, is_enforced", [("gemini-2.5-flash", False), ("gemini-3-pro-preview", True)])
def test_a_gemini_that_refuses_a_schema_beside_tools_is_told_the_schema(model, is_enforced):
    request = {"url": f"https://own.example{CHAT}", "headers": [], "body": json.dumps(HELLO | RICH[CHAT]).encode()}
    asking = translation.translate(request, translation.parse(f"gemini:{model}"), ENVIRONMENT, {})
    check_request("gemini", asking.body)
    body = json.loads(asking.body)
    assert ("responseMimeType" in body["generationConfig"]) == is_enforced
    assert (json.dumps(SCHEMA) in body["systemInstruction"]["parts"][0]["text"]) != is_enforced
    assert ("JSON is asked for in the system prompt, and not enforced" in asking.losses) != is_enforced
