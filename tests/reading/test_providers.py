import base64
import json
import struct
import zlib

import pytest

from dejarun._providers import reading
from dejarun._providers.history import Histories
from dejarun._providers.parts import Unreadable
from dejarun._providers.reading import read

CHAT = "https://api.openai.com/v1/chat/completions"
MESSAGES = "https://api.anthropic.com/v1/messages"
RESPONSES = "https://api.openai.com/v1/responses"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/g:streamGenerateContent"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/arn%3Aa%2Fb/"
INTERACTIONS = "https://generativelanguage.googleapis.com/v1beta/interactions"
ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def sse(*events):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode()


def frame(kind, payload, header=":event-type"):
    head = bytes([len(header)]) + header.encode() + b"\x07" + struct.pack(">H", len(kind)) + kind.encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    start = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return start + struct.pack(">I", zlib.crc32(start))


def chunks(*events):
    return b"".join(frame("chunk", {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events)


def exchange(url, reply, asked=ASK, status=200, headers=()):
    body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    return read(url, json.dumps(asked).encode(), status, list(headers), body)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def piece(name=None, arguments=None, **rest):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **rest}])


def calls(found):
    return [(call["name"], call["arguments"]) for call in found.tool_calls]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("a", "", index=0, id="1"), piece("b", "{}", index=1, id="2"), piece(None, '{"x":1}', index=0)],
        [piece("a", '{"x"', id="1"), piece(None, ":1}"), piece("b", "", id="2")],
        [piece("a", '{"x":1}', index=0, id="1"), piece("b", "{}", index=0, id="2")],
        [piece("a", '{"x":1}', index=0, id=""), piece("b", "{}", index=0, id="")],
        [piece("a", '{"x"', index=0, id="1"), piece("a", ":1}", index=0, id="1"), piece("b", index=1, id="2")],
        [piece("a", "{}", index=0, id="1"), piece("", '{"x":1}', index=0), piece("b", None, index=1, id="2")],
        [piece("a", {"x": 1}, id="null"), piece("b", {}, id="null")],
        [piece("a", json.dumps('{"x":1}'), index=1, id="1"), piece("b", "null", index=2, id="2")],
    ],
    ids=["interleaved", "no index", "all 0", "no ids", "repeated", "opens empty", "objects", "encoded twice"],
)
def test_streamed_calls_are_joined(pieces):
    assert calls(exchange(CHAT, sse(*pieces) + b"data: [DONE]\n\n")) == [("a", {"x": 1}), ("b", {})]


@pytest.mark.parametrize(
    "respell",
    [
        lambda body: body.replace(b"\n", b"\r\n"),
        lambda body: body.replace(b"\n", b"\r"),
        lambda body: body.replace(b"\n\n", b"\n"),
        lambda body: body.replace(b"data: ", b"data:"),
        lambda body: body.replace(b'"choices":', b'"choices":\ndata: '),
        lambda body: body.replace(b"data: ", b""),
        lambda body: b"\xef\xbb\xbf: waiting\n\n" + body.rstrip(),
        lambda body: body + b'data: {"choices": [{"del',
    ],
)
def test_framings(respell):
    assert exchange(CHAT, respell(sse(delta(content="a\u2028"), delta(content="é")))).text == "a\u2028é"


def test_only_the_first_choice_is_read():
    other = {"choices": [{"index": "1", "delta": {"content": "no"}}]}
    used = {"choices": [], "model": "m-1", "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    found = exchange(CHAT, sse({"choices": [], "model": ""}, other, delta(content="yes", reasoning="hm"), used))
    assert (found.text, found.reasoning, found.model) == ("yes", "hm", "m-1")
    assert found.usage == {"input_tokens": 3, "output_tokens": 2}


def gemini(*parts, **rest):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **rest}]}


def block(index, kind, **fields):
    return {"type": f"content_block_{kind}", "index": index, "content_block" if kind == "start" else "delta": fields}


WHOLE = [
    (CHAT.replace("chat/", ""), {"choices": [{"text": "ab"}]}),
    ("http://gateway/team/llm", {"model": "m", "choices": [{"message": {"content": "ab"}}]}),
    (CHAT, {"role": "assistant", "content": [{"type": "text", "text": "ab"}]}),
    (MESSAGES, sse(block(0, "start", type="text", text="a"), block(0, "delta", text="b"))),
    (RESPONSES, sse(*({"type": "response.output_text.delta", "output_index": 0, "delta": d} for d in "ab"))),
    (GEMINI, json.dumps([gemini({"text": "x", "thought": True}, {"text": "a"}), gemini({"text": "b"})]).encode()),
    (INTERACTIONS, {"status": "completed", "steps": [{"type": "model_output", "content": [{"text": "ab"}]}]}),
    (INTERACTIONS, sse(*({"event_type": "step.delta", "delta": {"type": "text", "text": d}} for d in "ab"))),
    (BEDROCK + "converse-stream", frame("contentBlockDelta", {"delta": {"text": "ab"}})),
    (BEDROCK + "invoke", {"results": [{"outputText": "ab"}]}),
    (BEDROCK + "invoke", {"outputs": [{"text": "ab"}]}),
    (BEDROCK + "invoke", {"generations": [{"text": "ab"}]}),
    (BEDROCK + "invoke", {"completions": [{"data": {"text": "ab"}}]}),
    (BEDROCK + "invoke", {"completion": "ab"}),
    (BEDROCK + "invoke", {"output": {"message": {"content": [{"text": "ab"}]}}}),
    (BEDROCK + "invoke-with-response-stream", chunks({"generation": "a"}, {"generation": "b"})),
    ("http://localhost:11434/api/generate", b'{"model":"m","response":"a"}\n{"model":"m","response":"b","done":true}'),
]


@pytest.mark.parametrize(("url", "reply"), WHOLE)
def test_each_format_gives_its_text_and_survives_a_cut_anywhere(url, reply):
    assert exchange(url, reply).text == "ab"
    body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    for end in range(len(body)):
        answered = reading.read_reply(url, lambda: json.dumps(ASK).encode(), 200, [], body[:end], cut=True)
        assert answered is None or "ab".startswith(answered.reply.text)


@pytest.mark.parametrize(
    ("url", "reply"),
    [
        (CHAT, sse(delta(content="a"), {"error": {"message": "boom"}})),
        (CHAT, {"error": "boom"}),
        (CHAT, sse(delta(content="a"), {"choices": [], "x_groq": {"error": "boom"}})),
        (INTERACTIONS, sse({"event_type": "error", "error": {"code": "x", "message": "boom"}})),
        (INTERACTIONS, {"object": "interaction", "status": "failed", "errors": [{"message": "boom"}]}),
        (MESSAGES, b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"boom"}}\n\n'),
        (RESPONSES, sse({"type": "response.failed", "response": {"error": {"code": "x", "message": "boom"}}})),
        (GEMINI, sse(gemini({"text": "a"})) + b'{\n "error": {"message": "boom"}\n}\n'),
        (BEDROCK + "converse-stream", frame("throttlingException", {"message": "boom"}, ":exception-type")),
    ],
)
def test_an_error_under_status_200(url, reply):
    assert exchange(url, reply).error["message"] == "boom"


def test_an_http_error_is_still_a_model_call():
    found = exchange(BEDROCK + "converse", b"<html>down</html>", {"messages": []}, 502)
    assert (found.error, found.requested_model) == ({"type": "HTTP 502", "message": "<html>down</html>"}, "arn:a/b")


@pytest.mark.parametrize(
    ("url", "asked", "reply"),
    [
        ("http://polls/new", {"prompt": "Lunch?"}, {"choices": [{"text": "yes"}]}),
        ("http://sms/v1/messages", {"to": "1"}, {"text": "sent"}),
        ("http://survey/responses", {"input": "x"}, {"ok": True}),
        (MESSAGES + "/count_tokens", ASK, {"input_tokens": 1}),
        (RESPONSES + "/compact", ASK, {"output": [{"type": "message"}, {"type": "function_call"}]}),
        ("http://crm/v1/interactions", {"input": "x"}, {"status": "ok"}),
    ],
)
def test_other_services_are_no_model_calls(url, asked, reply):
    assert exchange(url, reply, asked) is None


@pytest.mark.parametrize(
    "reply", [b"<html>", b"", b'{"new": 1}', b"[" * 100_000, b"data: {x\n\n" + sse(delta(content="a"))], ids=range(5)
)
def test_an_unknown_reply_is_unreadable(reply):
    with pytest.raises(Unreadable):
        exchange(CHAT, reply)


def test_embeddings_and_counts_in_headers():
    asked, counted = {"inputText": "a", "dimensions": 1}, [["X-Amzn-Bedrock-Input-Token-Count", "4"]]
    found = exchange(BEDROCK + "invoke", {"embedding": [0.5]}, asked, headers=counted)
    assert (found.messages, found.params) == ([{"role": "user", "content": "a"}], {"dimensions": 1})
    assert found.usage == {"input_tokens": 4, "output_tokens": 0}


def test_arguments_that_vertex_streams_by_path():
    paths = [("$.to[0].city", "Ro"), ("$.to[0].city", "me")]
    rest = [gemini({"functionCall": {"partialArgs": [{"jsonPath": p, "stringValue": v}]}}) for p, v in paths]
    found = exchange(GEMINI, sse(gemini({"functionCall": {"name": "go"}}), *rest, gemini(finishReason=2)))
    assert (calls(found), found.finish_reason) == ([("go", {"to": [{"city": "Rome"}]})], "MAX_TOKENS")


def turn_of(format, text):
    call, result = {"id": "1", "name": "f"}, text
    return {
        "openai": [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ],
        "anthropic": [
            {"role": "assistant", "content": [{"type": "tool_use", "input": {}, **call}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        ],
        "responses": [
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ],
        "gemini": [
            {"role": "model", "parts": [{"function_call": call}]},
            {"role": "user", "parts": [{"functionResponse": {"id": "1", "response": result}}]},
        ],
        "interactions": [
            {"type": "function_call", "arguments": {}, **call},
            {"type": "function_result", "call_id": "1", "result": result},
        ],
        "converse": [
            {"role": "assistant", "content": [{"toolUse": {"toolUseId": "1", "name": "f", "input": {}}}]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": result}]}}]},
        ],
    }[format]


@pytest.mark.parametrize(
    ("format", "key", "system"),
    [
        ("openai", "messages", {}),
        ("anthropic", "messages", {"system": "s"}),
        ("responses", "input", {"instructions": "s"}),
        ("gemini", "contents", {"system_instruction": {"parts": [{"text": "s"}]}}),
        ("interactions", "input", {"system_instruction": "s"}),
        ("converse", "messages", {"system": [{"text": "s"}]}),
    ],
)
def test_every_format_gives_the_same_messages_however_long_the_history(format, key, system):
    histories, items, prompts = Histories(), [], []
    expected = [{"role": "system", "content": "s"}] if system else []
    for turn in range(12):
        items += turn_of(format, text := f"{turn}" * 5000)
        expected += [
            {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "f", "arguments": {}}]},
            {"role": "tool", "content": text, "tool_call_id": "1"},
        ]
        body = json.dumps({key: items, **system, "seed": turn}, indent=1).encode()
        prompts.append(reading.read_prompt(CHAT, body, format, histories))
        assert (prompts[-1].messages, prompts[-1].params) == (expected, {"seed": turn})
    assert prompts[-1].messages[2] is prompts[-2].messages[2]


def test_a_known_history_that_stands_elsewhere_in_a_request_is_not_taken_for_its_own():
    histories, known = Histories(), [{"role": "user", "content": f"→{n}" * 2000} for n in range(9)]
    other = [{"role": "user", "content": "Something else."}]
    for body in (
        {"messages": known},
        {"metadata": {"messages": known}, "messages": other},
        {"messages": other, "metadata": {"messages": known}},
        {"metadata": {"input": [1]}, "messages": known + other},
    ):
        sent = json.dumps(body, ensure_ascii=False).encode()
        prompt = reading.read_prompt(CHAT, sent, "openai", histories)
        assert (prompt.messages, prompt) == (body["messages"], reading.read_prompt(CHAT, sent, "openai"))


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param(
            [("a", "f", '{"x"', 0), ("b", "g", '{"y"', 0), ("a", "", ":1}", 0), ("b", "", ":2}", 0)], id="mixed"
        ),
        pytest.param([("a", "f", '{"x":1}', 0), ("a", "g", '{"y":2}', 0)], id="one id"),
        pytest.param(
            [("a", "f", '{"x":1}', 0), ("b", "", "", 1), (None, "g", "", 1), (None, "", '{"y":2}', 1)], id="late"
        ),
        pytest.param([("a", "f", '{"x"', 0), ("a", "f", '{"x":1}', 0), ("b", "g", '{"y":2}', 1)], id="so far"),
        pytest.param([("a", "f", '{"x":1}', 0), ("a", "f", '{"x":1}', 0), ("b", "g", '{"y":2}', 1)], id="twice"),
        pytest.param([(None, "f", '{"x":1}', 0), (None, "g", "", 0), (None, "", '{"y":2}', 0)], id="names alone"),
    ],
)
def test_streamed_calls_are_told_apart_when_ids_and_indexes_mislead(pieces):
    stream = sse(*(piece(name, text, id=call_id, index=index) for call_id, name, text, index in pieces))
    calls = exchange(CHAT, stream).tool_calls
    assert [(call["name"], call["arguments"]) for call in calls] == [("f", {"x": 1}), ("g", {"y": 2})]


def test_a_stream_without_deltas_joins_its_messages():
    stream = chunks(*({"choices": [{"message": {"content": text}}]} for text in ("one ", "two")))
    assert exchange(BEDROCK + "invoke-with-response-stream", stream).text == "one two"


@pytest.mark.parametrize(
    ("url", "reply"),
    [
        (CHAT, {"choices": [], "usage": {
            "prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 2},
            "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 4},
        }}),
        (RESPONSES, {"object": "response", "usage": {
            "input_tokens": 10, "input_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 2},
            "output_tokens": 5, "output_tokens_details": {"reasoning_tokens": 4},
        }}),
        (MESSAGES, {"role": "assistant", "content": [], "usage": {
            "input_tokens": 1, "cache_read_input_tokens": 3, "cache_creation_input_tokens": 2,
            "output_tokens": 4, "output_tokens_details": {"thinking_tokens": 4},
            "iterations": [
                {"type": "compaction", "input_tokens": 4, "output_tokens": 1},
                {"type": "message", "input_tokens": 1, "output_tokens": 4},
            ],
        }}),
    ],
)  # fmt: skip
def test_cached_and_reasoning_tokens(url, reply):
    parts = {"cache_read_tokens": 3, "cache_write_tokens": 2, "reasoning_tokens": 4}
    assert exchange(url, reply).usage == {"input_tokens": 10, "output_tokens": 5, **parts}


def test_a_fallback_model_takes_over_amid_a_call():
    found = exchange(
        MESSAGES,
        sse(
            {"type": "message_start", "message": {"model": "first", "content": []}},
            block(0, "start", type="tool_use", id="1", name="refund", input={}),
            block(0, "delta", partial_json='{"amo'),
            {"type": "content_block_stop", "index": 0, "incomplete": True},
            block(0, "start", type="fallback", to={"model": "second"}),
            block(1, "start", type="text", text="No."),
        ),
    )
    assert (found.model, found.text, found.tool_calls) == ("second", "No.", [])


def test_responses_tells_the_clients_calls_from_the_providers():
    items = [
        {"type": "clock_call", "call_id": "0"},
        {"type": "clock_call_output", "call_id": "0", "output": "noon"},
        {"type": "video_metadata_call", "call_id": "1", "execution": "client", "video_id": "v"},
        {"type": "tool_search_call", "call_id": "2", "execution": "client", "arguments": {"q": "x"}},
    ]
    results = [
        {"type": "video_metadata_call_output", "call_id": "1", "execution": "client", "output": "9 s"},
        {"type": "tool_search_output", "call_id": "2", "tools": [{"name": "f"}]},
    ]
    found = exchange(RESPONSES, {"object": "response", "output": items}, {"model": "m", "input": items + results})
    assert calls(found) == [("video_metadata", {"video_id": "v"}), ("tool_search", {"q": "x"})]
    assert [(each.get("tool_call_id"), each["content"]) for each in found.messages] == [
        (None, ""), ("1", "9 s"), ("2", '[{"name": "f"}]'),
    ]  # fmt: skip


def test_guarded_text_is_part_of_a_converse_prompt():
    asked = {"messages": [{"role": "user", "content": [{"guardContent": {"text": {"text": "hi"}}}]}]}
    assert exchange(BEDROCK + "converse", {"output": {"message": {}}}, asked).messages == ASK["messages"]


def test_an_interaction_with_thoughts_and_usage():
    thought = {"type": "thought_summary", "content": {"type": "text", "text": "hm"}}
    used = {"total_input_tokens": 9, "total_output_tokens": 1, "total_thought_tokens": 2, "total_cached_tokens": 3}
    stream = sse(
        {"event_type": "interaction.created", "interaction": {"id": "b", "model": "g", "status": "in_progress"}},
        {"event_type": "step.start", "index": 0, "step": {"type": "thought"}},
        {"event_type": "step.delta", "index": 0, "delta": thought},
        {"event_type": "interaction.completed", "interaction": {"status": "completed", "usage": used}},
    )
    asked = {"model": "g", "input": "hi", "previous_interaction_id": "a", "generation_config": {"seed": 1}}
    found = exchange(INTERACTIONS, stream, asked)
    assert (found.provider, found.id, found.continues, found.reasoning) == ("gemini", "b", "a", "hm")
    assert (found.messages, found.params, found.finish_reason) == (ASK["messages"], {"seed": 1}, "completed")
    assert found.usage == {"input_tokens": 9, "output_tokens": 3, "cache_read_tokens": 3, "reasoning_tokens": 2}
