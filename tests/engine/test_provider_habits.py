"""Live forks against the habits of real providers: polls, short-lived tokens, and ids that must be their own."""

import json

import pytest
from support.world import Reply

from dejarun._analysis import Tape
from dejarun._providers import made_up_turns, reading, rewrite, write_reply

CLIENT = """
import json, os, time, urllib.request
def ask(path, body=None, **headers):
    request = urllib.request.Request(os.environ["WORLD_URL"] + path, body and json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))
"""
CHAT = CLIENT + 'print(ask("/v1/chat/completions", {"model": "m", "messages": [{"content": "Hi"}], %s})["choices"])'


def response(id, text=None):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    done = {"status": "completed", "output": [said], "usage": {"input_tokens": 3, "output_tokens": 4}}
    return {"id": id, "object": "response", "model": "m", "status": "queued", "output": []} | (done if text else {})


def test_a_token_and_the_polls_follow_a_live_model(project, world):
    tokens, polls = [], []

    def answer(request):
        if request.path == "/oauth2/token":
            tokens.append(f"issued{len(tokens)}Zk3Qw9Lm2Xv8Rt5Yb7Nc4Hd6")
            return {"access_token": tokens[-1]}
        if request.headers["Authorization"] != f"Bearer {tokens[-1]}":
            return Reply({}, 401)
        polls.append(request.method)
        return response(f"resp_{len(tokens)}", f"answer {len(tokens)}" if len(polls) % 3 == 0 else None)

    world.answer, secret = answer, {"CLIENT_SECRET": "Q8x2Lr7Tn4Wb9Kd3Vm6Zc1Hy5"}
    agent = """
token = ask("/oauth2/token", {"client_secret": os.environ["CLIENT_SECRET"]})["access_token"]
reply = ask("/v1/responses", {"model": "m", "input": "Hi", "background": True}, Authorization=f"Bearer {token}")
while reply["status"] == "queued":
    reply = ask("/v1/responses/" + reply["id"], Authorization=f"Bearer {token}")
print(reply["output"][0]["content"][0]["text"])
"""
    assert project.record(CLIENT + agent, env=secret).stdout == "answer 1\n"

    fork = project.replay("--live", "model", "-o", project.outside / "fork.tape", env=project.live_env | secret)

    assert (fork.code, fork.stdout) == (0, "answer 2\n"), fork.stderr
    step = Tape(project.outside / "fork.tape").steps[1]
    assert (step.text, step.usage["output_tokens"]) == ("answer 2", 4)
    without_secret = project.replay("--live", "model", env=project.live_env)
    assert without_secret.code == 125 and "step 1 fetched" in without_secret.stderr and len(tokens) == 2


def test_a_reply_that_was_set_is_written_out_and_never_named(project, world):
    asked = []
    world.answer = lambda request: asked.append(request.json()) or response(f"resp_{len(asked)}", "Real.")
    agent = """
turn = {}
for words in ("One.", "Two.", "Three."):
    turn = {"previous_response_id": ask("/v1/responses", {"model": "m", "input": words} | turn)["id"]}
"""
    project.record(CLIENT + agent)

    assert project.replay("--set", "2=Set.", "--allow", "model", env=project.live_env).code == 0

    sent = reading.read_prompt("/responses", json.dumps(asked[3]).encode(), "responses")
    assert (sent.continues, [message["content"] for message in sent.messages]) == ("resp_1", ["Two.", "Set.", "Three."])


def test_bad_input_is_refused_before_the_first_call(project, world):
    project.record(CHAT % '"n": 2')
    keys = {"ANTHROPIC_API_KEY": "any", "ANTHROPIC_BASE_URL": world.url}
    asked = []
    world.answer = lambda request: asked.append(request) or Reply({}, 500)

    for model, env, says in (
        ("acme:big", {}, "'acme', which dejarun does not know"),
        ("anthropic:m", {}, "needs ANTHROPIC_API_KEY"),
        ("anthropic:m", keys, "step 1 holds the parameter n, which cannot be carried"),
    ):
        result = project.replay("--model", model, env=env)
        assert (result.code, result.stdout, asked) == (125, "", []) and says in result.stderr

    world.stop()
    result = project.replay("--model", "anthropic:m", "--param", "n=null", env=keys)
    assert result.code == 125 and f"anthropic:m cannot be reached at {world.url}" in result.stderr


def set_reply(path, asked):
    pieces = write_reply.reply(path, json.dumps(asked).encode(), {"tool_calls": [{"name": "f"}]})[1]
    return json.loads(pieces[0])


def test_a_call_that_was_set_bears_what_its_provider_insists_on():
    message = set_reply("/chat/completions", {"model": "gemini-3-pro"})["choices"][0]["message"]
    assert message["tool_calls"][0]["extra_content"]["google"]["thought_signature"]

    def fitted(path, body):
        request, losses = made_up_turns.fitted({"url": path, "headers": [], "body": json.dumps(body).encode()})
        return json.loads(request["body"]) if request else body, losses

    assert fitted("/v1/interactions", {"input": set_reply("/v1/interactions", {})["steps"]})[0]["input"][0]["signature"]
    assert "id" not in fitted("/responses", {"input": set_reply("/responses", {})["output"]})[0]["input"][0]
    turn = [set_reply("/v1/messages", {}), {"role": "user", "content": [{"type": "tool_result"}]}]
    body = {"thinking": {"type": "enabled"}, "messages": turn}
    assert "thinking" not in fitted("/v1/messages", body)[0]
    assert "thinking" in fitted("/v1/messages", body | {"messages": [*turn, {"role": "user", "content": "And?"}]})[0]


@pytest.mark.parametrize(
    ("status", "message", "is_unknown"),
    [
        (400, "`temperature` is deprecated for this model.", False),
        (400, "Unsupported parameter: 'top_p' is no longer supported with this model.", False),
        (401, "Incorrect API key for model m", False),
        (400, "The model `m` has been deprecated.", True),
        (404, "This resource has no such deployment.", True),
        (404, "models/m is not found for API version v1beta, or is not supported for generateContent.", True),
        (401, "key not allowed to access model", True),
    ],
)
def test_a_refused_parameter_is_no_retired_model(status, message, is_unknown):
    assert rewrite.is_unknown_model(status, json.dumps({"error": {"message": message}}).encode()) == is_unknown


def test_no_snapshot_is_pinned_behind_a_gateway():
    names = ("gpt-4o", "gpt-4o-2024-11-20")
    assert rewrite.pinned(*names, "https://gateway/openai/v1/chat/completions") is None
    assert rewrite.pinned(*names, "https://gateway/v1/chat/completions", [["X-LiteLLM-Model-Id", "1"]]) is None


@pytest.mark.parametrize(
    ("used", "read"),
    [
        ({"total_tokens": 940}, {"output_tokens": 910, "reasoning_tokens": 900}),
        ({"total_tokens": 40, "cached_tokens": 20}, {"cache_read_tokens": 20}),
        ({"cache_read_input_tokens": 70}, {"input_tokens": 100, "cache_read_tokens": 70}),
        (
            {"citation_tokens": 5, "reasoning_tokens": 7},
            {"input_tokens": 35, "output_tokens": 17, "reasoning_tokens": 7},
        ),
    ],
)
def test_usage_holds_all_that_is_billed(used, read):
    reply = json.dumps({"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 10} | used}).encode()
    assert (
        reading.read("/chat/completions", b"{}", 200, [], reply).usage
        == {"input_tokens": 30, "output_tokens": 10} | read
    )
