import itertools
import json
import time

import pytest
from support.plain_model import CLIENT
from support.world import Reply

from dejarun._experiments.resample import refusals
from dejarun._experiments.resample.question import Question
from dejarun._experiments.resample.routes import route
from dejarun._providers import hosted_tools, write_reply

CHAT = "/v1/chat/completions"
REFUND = {"tool_calls": [{"name": "refund", "arguments": {"amount": 5, "request_id": "a"}}]}
ASK = {"model": "gpt-x", "messages": [{"role": "user", "content": "hi"}]}


def refund(**arguments):
    return {"tool_calls": [{"name": "refund", "arguments": REFUND["tool_calls"][0]["arguments"] | arguments}]}


def serve(world, path, *answers):
    """Answer with these in turn, and then with the last."""
    left = itertools.chain(answers, itertools.repeat(answers[-1]))
    world.requests.clear()

    @world.route(path)
    def _(request):
        if isinstance(value := next(left), Reply):
            return value
        body = request.body.replace(b'"gpt-x"', b'"gpt-x-2030-01-01"')
        content_type, pieces = write_reply.reply(world.url + path, body, value)
        return Reply(iter(pieces), headers={"content-type": content_type})


def record(project, world, path=CHAT, bodies=(ASK,)):
    serve(world, path, REFUND)
    program = f"""
        import json, os
        from urllib.request import Request, urlopen
        key = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
        for body in {list(bodies)!r}:
            urlopen(Request(os.environ["WORLD_URL"] + {path!r}, json.dumps(body).encode(), key)).read()
    """
    assert project.record(program).code == 0
    world.requests.clear()


def resample(project, *flags, env=None, tape=None):
    result = project.dejarun("resample", tape or project.tape, *flags, env=project.live_env | (env or {}))
    assert "Traceback" not in result.stderr, result.stderr
    result.report = json.loads(result.stdout) if "--json" in flags and result.stdout else None
    return result


def test_counts_what_held_what_came_instead_and_what_failed(project, world):
    record(project, world)
    project.write("pyproject.toml", '[tool.dejarun]\nvolatile = ["request_id"]\n')
    bad = Reply({"error": {"message": "too long"}}, 400)
    serve(world, CHAT, REFUND, refund(request_id="b"), refund(amount=50), refund(amount=50), "No.", bad)

    result = resample(project, "--trials", "6")

    assert result.code == 1
    assert result.stderr.startswith("dejarun: expect 6 calls for 1 step, with about")
    for words in (
        "changed  1 step: calls refund with another amount\n",
        "step 1 (2 of 5 trials)\n  │ recorded: calls refund(amount=5)\n  │ now:      calls refund with amount: 5 -> 50",
        "changed  1 step: answers instead of calling refund\n",
        "step 1 (1 of 6 trials)\n  HTTP 400: too long",
        "The decision held in 2 of 5 trials.",
    ):
        assert words in result.stdout
    assert [sent.json() for sent in world.requests] == [ASK | {"model": "gpt-x-2030-01-01"}] * 6
    assert world.requests[0].headers["authorization"] == f"Bearer {project.keys['OPENAI_API_KEY']}"


@pytest.mark.parametrize(
    ("path", "body", "asked_at"),
    [
        ("/v1/responses", {"model": "m", "input": "hi", "stream": True}, None),
        ("/v1/messages", ASK | {"model": "m", "stream": True}, None),
        ("/api/chat", ASK | {"model": "m"}, None),
        ("/v1beta/models/m:generateContent", {"contents": []}, "/v1beta/models/new:generateContent"),
        ("/model/m/converse-stream", {"messages": []}, "/model/new/converse-stream"),
        ("/openai/deployments/m/chat/completions", ASK, "/openai/deployments/new/chat/completions"),
    ],
)
def test_each_format_is_asked_as_it_was_recorded(project, world, path, body, asked_at):
    record(project, world, path, [body])
    serve(world, asked_at or path, REFUND)

    result = resample(project, "--json", "--model", "new", "--base-url", world.url)

    assert (result.code, result.report["steps"][0]["same"], world.hits) == (0, 1, 1), result.stdout
    assert world.requests[0].json().get("model", "new") == "new"


def test_waits_as_told_and_counts_retries_against_the_cap(project, world):
    record(project, world, bodies=[ASK, ASK | {"temperature": 0}])
    arrivals = []
    answer = write_reply.reply(world.url + CHAT, b"{}", REFUND)[1][0]

    @world.route(CHAT)
    def _(request):
        arrivals.append(time.monotonic())
        return Reply(answer) if arrivals[1:] else Reply({"error": "slow down"}, 429, {"Retry-After": "1"})

    result = resample(project, "--json", "--trials", "9", "--max-calls", "6")

    assert arrivals[1] - arrivals[0] >= 1
    assert world.hits == result.report["calls"] == 6
    assert [step["failed"] for step in result.report["steps"]] == [0, 0]
    assert sorted(step["same"] for step in result.report["steps"]) == [2, 3]


def test_a_retired_snapshot_is_asked_once(project, world):
    record(project, world)
    serve(world, CHAT, Reply({"error": {"code": "model_not_found", "message": "gone"}}, 404))

    result = resample(project, "--trials", "9")

    assert (result.code, world.hits) == (2, 1)
    assert "does not offer gpt-x-2030-01-01" in result.stderr and "--model" in result.stderr


@pytest.mark.slow
def test_what_cannot_be_done_is_refused_before_any_call(project, world):
    record(project, world)
    for flags, env, words in [
        ((), {"OPENAI_BASE_URL": None}, "only the tape names"),
        ((), {"OPENAI_API_KEY": None}, "needs OPENAI_API_KEY"),
        (("--model", "claude-x"), {}, "--model anthropic:claude-x"),
        (("--model", "gemini:x"), {}, "needs GEMINI_API_KEY"),
        (("--model", "x", "--max-usd", "1"), {}, "needs the price of x"),
        (("--trials", "0"), {}, "whole number"),
        (("--base-url", "nowhere"), {}, "no base URL"),
        ((project.outside,), {}, "holds no .tape file"),
    ]:
        result = resample(project, *flags, env=env)
        assert (result.code, words in result.stderr) == (2, True), result.stderr
    assert world.hits == 0


def test_a_provider_gets_its_own_key_only():
    keys = {"OPENAI_API_KEY": "one", "GROQ_API_KEY": "two"}

    chosen = route("openai", "http://api.groq.com/elsewhere/chat/completions", "authorization", None, keys)

    assert (chosen.base, chosen.key) == ("https://api.groq.com/openai/v1", "two")


def test_nothing_is_run_or_stored_at_the_provider(project, world):
    tools = [{"type": "function", "name": "refund"}, {"type": "mcp", "server_label": "shop"}]
    first = {"model": "m", "input": "hi", "tools": tools, "tool_choice": {"type": "mcp"}}
    reply = json.loads(write_reply.reply("/v1/responses", json.dumps(first).encode(), REFUND)[1][0])
    result = {"type": "function_call_output", "call_id": reply["output"][0]["call_id"], "output": "ok"}
    record(project, world, "/v1/responses", [first, first | {"previous_response_id": reply["id"], "input": [result]}])

    assert "taken out (mcp)" in resample(project).stdout

    one, two = (sent.json() for sent in world.requests)
    assert one == {"model": "m", "input": "hi", "tools": tools[:1], "store": False}
    assert "previous_response_id" not in two
    assert [item.get("type") for item in two["input"]] == [None, "function_call", "function_call_output"]


def test_a_step_whose_hosted_tools_cannot_be_taken_out_is_left_out(project, world):
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "mcp", "server_label": "shop"}]}
    bodies = [{"model": "m", "input": [added]}, {"model": "m", "input": "hi", "prompt": {"id": "p"}}]
    record(project, world, "/v1/responses", [*bodies, {"model": "m", "input": "hi"}])

    said = resample(project).stdout

    assert "cannot be taken out (mcp)" in said and "cannot be taken out (prompt)" in said
    assert [sent.json()["input"] for sent in world.requests] == ["hi"]


def test_a_stored_thread_is_written_out(project, world):
    first = ASK | {"model": "claude-x", "thread": {"type": "create"}}
    reply = json.loads(write_reply.reply("/v1/messages", json.dumps(first).encode(), REFUND)[1][0])
    second = first | {"thread": {"type": "continue", "previous_message_id": reply["id"]}}
    record(project, world, "/v1/messages", [first, second])

    assert resample(project).code == 0

    sent = world.requests[-1].json()
    assert "thread" not in sent and [turn["role"] for turn in sent["messages"]] == ["user", "assistant", "user"]


def test_an_interaction_is_asked_again_and_not_stored(project, world):
    first = {"model": "gemini-x", "input": "hi"}
    reply = json.loads(write_reply.reply("/v1beta/interactions", json.dumps(first).encode(), REFUND)[1][0])
    record(project, world, "/v1beta/interactions", [first, first | {"previous_interaction_id": reply["id"]}])

    assert resample(project, "--base-url", world.url).code == 0

    one, two = (sent.json() for sent in world.requests)
    assert one == first | {"store": False} and two.keys() == one.keys()
    assert [each["type"] for each in two["input"]] == ["user_input", "function_call", "user_input"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ({"mcp_servers": [{}], "tools": [{"type": "mcp_toolset"}, {"name": "f"}]}, {"tools": [{"name": "f"}]}),
        ({"tools": [{"codeExecution": {}, "functionDeclarations": []}]}, {"tools": [{"functionDeclarations": []}]}),
        ({"toolConfig": {"tools": [{"systemTool": {}}]}}, {}),
    ],
)
def test_hosted_tools_of_other_formats(body, left):
    assert hosted_tools.remove(body)
    assert body == left


@pytest.mark.parametrize(("model", "path"), [("gpt-y", CHAT), ("claude-y", "/v1/messages")])
def test_an_imported_chat_is_rebuilt(project, world, model, path):
    call = {"function": REFUND["tool_calls"][0]}
    chat = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "Done."},
    ]
    project.dejarun("import", project.write("chat.json", json.dumps(chat)), "-o", "tapes/")
    assert "Name one with --model" in resample(project, tape="tapes").stderr
    serve(world, path, REFUND, "It is done.")

    result = resample(project, "--json", "--model", model, tape="tapes")

    assert [(step["trials"], step["same"]) for step in result.report["steps"]] == [(1, 1), (1, 1)]
    last = world.requests[-1].json()
    assert "refund" in json.dumps(last["tools"]) and "Be kind." in json.dumps(last)
    assert json.dumps(last["messages"]).count('"call_2_0"') == 2


def test_free_text_alone_that_differs_is_unknown(project, world):
    said = "The refund was sent to your card, and should arrive by Friday."
    project.write("net.py", CLIENT)
    serve(world, CHAT, said)
    project.record("import net\nnet.chat('Hi.')")
    assert resample(project).code == 0
    serve(world, CHAT, "We are sorry, but this order is too old to be refunded.")
    result = resample(project)
    assert result.code == 2 and "Unknown for" in result.stdout


def test_another_provider_within_a_cap_on_money(project, world):
    record(project, world, bodies=[ASK | {"user": str(n)} for n in range(5)])
    project.write("pyproject.toml", "[tool.dejarun]\nprices = { other = { input = 100.0, output = 100.0 } }\n")
    reply = json.loads(write_reply.reply("/v1/messages", b"{}", refund(amount=50))[1][0])
    world.route("/v1/messages", lambda request: reply | {"usage": {"input_tokens": 60, "output_tokens": 40}})

    result = resample(project, "--json", "--model", "anthropic:other", "--trials", "50", "--max-usd", "0.105")

    assert "--max-usd leaves out" in result.stderr and "($0." in result.stderr
    assert (result.report["usd"], result.report["calls"], len(world.requests)) == (pytest.approx(0.1), 10, 10)
    assert {sent.headers["x-api-key"] for sent in world.requests} == {project.keys["ANTHROPIC_API_KEY"]}
    assert [(each["message"], len(each["steps"])) for each in result.report["groups"]] == [
        ("calls refund with another amount", 5)
    ]


@pytest.mark.parametrize(
    ("status", "said", "expected"),
    [
        (400, '{"reason": "API_KEY_INVALID"}', "refused the key"),
        (400, "Your credit balance is too low.", "no credit"),
        (429, '{"error_code": "enforced_spend_limit_reached"}', "no credit"),
        (429, '{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}', "day's quota"),
        (429, '{"retryDelay": "5s"} Check your plan and billing details.', (6, 5)),
        (429, "Please try again in 1m3.5s.", (6, 63.5)),
        (429, "Request too large for tokens per min.", (0, None)),
        (403, "You may not access the File abc.", (0, None)),
        (404, '{"error_code": "file_expired"}', (0, None)),
        (200, "overloaded_error: Overloaded", (2, None)),
        (200, "rate_limit_exceeded: Please try again in 20ms.", (6, 0.02)),
    ],
)
def test_an_error_is_read_from_its_body(status, said, expected):
    asked = Question("http://model.invalid", {}, b'{"file_id": "abc"}', "key", "m")
    found = refusals.read(asked, status, {}, said.encode(), said)
    assert expected in found.lasting if isinstance(expected, str) else (*found[:2], found.lasting) == (*expected, None)


@pytest.mark.parametrize(
    ("kind", "environment", "header", "value"),
    [
        ("gemini", {"GEMINI_API_KEY": "one", "GOOGLE_API_KEY": "two"}, "x-goog-api-key", "two"),
        ("ollama", {"OLLAMA_API_KEY": "one"}, "authorization", "Bearer one"),
        ("azure", {"AZURE_OPENAI_API_KEY": "one", "AZURE_OPENAI_AD_TOKEN": "two"}, "authorization", "Bearer two"),
        ("anthropic", {"ANTHROPIC_CUSTOM_HEADERS": "X-Team: a:b"}, "x-team", "a:b"),
    ],
)
def test_credentials_are_those_of_the_sdk(kind, environment, header, value):
    assert route(kind, "", "", "http://model.invalid", environment).headers == {header: value}


def test_a_conversation_is_written_out_from_its_first_items(project, world):
    first, patch = {"role": "user", "content": "Order 7."}, {"type": "custom_tool_call", "call_id": "c", "name": "sql"}
    world.route("/v1/conversations", lambda request: {"id": "conv"})
    output = [{"type": "reasoning", "id": "rs_1"}, patch | {"id": "ctc_1"}]
    world.route("/v1/responses", lambda request: {"object": "response", "status": "completed", "output": output})
    project.record(f"""
        import json, os, urllib.request
        def post(path, body):
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode()).read()
        post("/conversations", {{"items": [{first}]}})
        for name in ("conv", "conv", "older"):
            post("/responses", {{"model": "m", "conversation": name, "input": []}})
    """)
    world.requests.clear()

    skipped = resample(project, "--json").report["skipped"]

    assert [sent.json()["input"] for sent in world.requests] == [[first], [first, patch]]
    assert [each["reason"] for each in skipped] == ["it continues a conversation that is not on the tape"]
