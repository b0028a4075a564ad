"""One model call, as each tracer reports it and each backend stores it."""

import json
from base64 import b64encode

import pytest

TRACE, SPAN, START = "ab" * 16, "cd" * 8, 1_750_000_000 * 10**9
CALL = {"id": "c1", "name": "stock", "arguments": {"sku": 7}}
FUNCTION = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"sku": 7}'}}
CONTENT = {
    "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "tool_call", **CALL}]}]),
}
BARE = {"gen_ai.operation.name": "chat", "gen_ai.response.model": "m-1", "gen_ai.usage.input_tokens": 25}
CURRENT = BARE | CONTENT
OLD = {"gen_ai.system": "openai", "gen_ai.response.model": "m-1", "gen_ai.usage.prompt_tokens": 25}
EVENTS = {"gen_ai.user.message": {"content": "Hi"}, "gen_ai.choice": {"message": {"tool_calls": [FUNCTION]}}}
OPENLLMETRY = OLD | {
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": "Hi",
    "gen_ai.completion.0.tool_calls.0.id": "c1",
    "gen_ai.completion.0.tool_calls.0.name": "stock",
    "gen_ai.completion.0.tool_calls.0.arguments": '{"sku": 7}',
}
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.model_name": "m-1",
    "llm.token_count.prompt": 25,
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.contents.0.message_content.text": "Hi",
    "llm.output_messages.0.message.tool_calls.0.tool_call.id": "c1",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "stock",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": '{"sku": 7}',
}
PHOENIX = {
    "openinference": {"span": {"kind": "LLM"}},
    "llm": {
        "model_name": "m-1",
        "token_count": {"prompt": 25},
        "input_messages": [{"message.role": "user", "message.content": "Hi"}],
        "output_messages": [{"message": {"role": "assistant", "tool_calls": [{"tool_call": FUNCTION}]}}],
    },
}
GENERATION = {
    "id": "g", "traceId": "t", "type": "GENERATION", "startTime": "2025-06-15T15:06:40Z", "model": "m-1",
    "input": json.dumps(json.dumps({"messages": [{"role": "user", "content": "Hi"}]})),
    "output": {"role": "assistant", "content": None, "tool_calls": [FUNCTION]},
    "usageDetails": {"input": 20, "input_cached_tokens": 5},
}  # fmt: skip


def value(data):
    if isinstance(data, dict):
        return {"kvlistValue": {"values": pairs(data)}}
    if isinstance(data, list):
        return {"arrayValue": {"values": list(map(value, data))}}
    return {"intValue": str(data)} if isinstance(data, int) else {"stringValue": data}


def pairs(attributes):
    return [{"key": key, "value": value(data)} for key, data in attributes.items()]


def span(attributes, id=SPAN, parent="", at=0, until=9, **rest):
    times = {"startTimeUnixNano": str(START + at * 10**9), "endTimeUnixNano": START + until * 10**9}
    ids = {"traceId": TRACE, "spanId": id, "parentSpanId": parent}
    return ids | {"name": "span", "attributes": pairs(attributes)} | times | rest


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def logs():
    records = [
        {"traceId": TRACE, "spanId": SPAN, "timeUnixNano": START, "eventName": name, "body": value(body)}
        for name, body in EVENTS.items()
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


CONSOLE = {"name": "chat", "context": {"trace_id": f"0x{TRACE}", "span_id": f"0x{SPAN}"}}
CONSOLE |= {"start_time": "2025-06-15T15:06:40.000000Z", "attributes": CURRENT}
JAEGER = {"traceID": TRACE, "spanID": SPAN, "operationName": "chat", "startTime": START // 1000, "duration": 5}
JAEGER |= {"tags": [{"key": key, "type": "string", "value": data} for key, data in CURRENT.items()]}
ZIPKIN = {"traceId": TRACE, "id": SPAN, "name": "chat", "timestamp": START // 1000}
DETAILS = {"name": "gen_ai.client.inference.operation.details"}
DETAILS |= {"attributes": pairs({key: json.loads(text) for key, text in CONTENT.items()})}
SOURCES = {
    "current": otlp(span(CURRENT)),
    "details event": otlp(span(BARE, events=[DETAILS])),
    "span events": otlp(span(OLD, events=[{"name": name, "attributes": pairs(b)} for name, b in EVENTS.items()])),
    "logs, base64 ids": f"{json.dumps(logs())}\n{json.dumps(otlp(span(OLD, b64encode(bytes.fromhex(SPAN)).decode())))}",
    "openllmetry": otlp(span(OPENLLMETRY)),
    "openinference": otlp(span(OPENINFERENCE)),
    "phoenix": [CONSOLE | {"attributes": PHOENIX}],
    "console": json.dumps(CONSOLE, indent=4) + json.dumps(CONSOLE, indent=4),
    "jaeger": {"data": [{"traceID": TRACE, "spans": [JAEGER]}]},
    "zipkin": [[ZIPKIN | {"tags": {key: str(data) for key, data in CURRENT.items()}}]],
    "wrapped": otlp(span(BARE, "01" * 8), span({}, "02" * 8, "01" * 8), span(OLD | CONTENT, SPAN, "02" * 8)),
    "side by side": otlp(*(span(CURRENT | {"gen_ai.response.id": "r"}, id) for id in (SPAN, "01" * 8))),
    "langfuse": {"trace": {"id": "t"}, "observations": [GENERATION]},
    "langfuse, langchain": [
        GENERATION | {"input": [{"role": "user", "content": "Hi"}, {"role": "tool", "content": FUNCTION}]}
    ],
    "langfuse api": {"data": [GENERATION], "meta": {}},
}


@pytest.mark.parametrize("source", SOURCES)
def test_one_call(importer, source):
    [decision] = importer.one(SOURCES[source]).decisions
    step = decision.step
    assert (step.model, step.usage["input_tokens"], step.started[:19]) == ("m-1", 25, "2025-06-15T15:06:40")
    assert (step.messages, step.tool_calls) == ([{"role": "user", "content": "Hi"}], [CALL])
    assert "missing" not in importer.said


def test_logs_alone(importer):
    assert importer.one(logs()).decisions[0].tool_calls == [CALL]


def test_tools_nest_overlap_and_fail(importer):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "stock", "gen_ai.tool.call.id": "c1"}
    failing = span({"gen_ai.tool.name": "pay"}, "03" * 8, at=3, until=4, status={"code": 2, "message": "declined"})
    inner = span(BARE, "02" * 8, "01" * 8, at=5, until=6)
    tape = importer.one(otlp(inner, failing, span(tool, "01" * 8, at=2), span(CURRENT, until=1)))
    assert [(step.name, step.inside, step.finish_order) for step in tape.steps] == [
        ("chat", None, 1), ("stock", None, 4), ("pay", None, 2), ("chat", 2, 3),
    ]  # fmt: skip
    assert (tape.steps[1].arguments, tape.steps[2].error["message"]) == ({"sku": 7}, "declined")
    assert "The reply, and so the decision, is missing from 1 of 2" in importer.said


def test_each_trace_is_a_run_and_cuts_are_said(importer):
    cut = CURRENT | {"gen_ai.input.messages": CONTENT["gen_ai.input.messages"][:30]}
    tapes = importer.all(otlp(span(CURRENT), span(cut, traceId="ef" * 16)))
    assert [any("cut short" in lack for lack in tape.header["imported"]["lacks"]) for tape in tapes] == [False, True]


def test_traces_with_nothing_to_import(importer):
    assert "no call of a model or a tool" in importer.refuses(otlp(span({"http.method": "GET"})))
    assert "its own ancestor" in importer.refuses(otlp(span(CURRENT, SPAN, SPAN)))
    assert "without their observations" in importer.refuses({"id": "t", "observations": ["g"]})


def test_console_records_amid_other_output_give_each_result_once(importer):
    ids = {"trace_id": f"0x{TRACE}", "span_id": f"0x{SPAN}"}
    blocks = [{"json": {"left": 3}}]
    told = {
        "gen_ai.assistant.message": {"tool_calls": [FUNCTION]},
        "gen_ai.tool.message": {"id": "c1", "content": blocks},
        "gen_ai.user.message": {"content": [{"toolResult": {"toolUseId": "c1", "content": blocks}}]},
        "gen_ai.choice": {"message": {"content": "Three."}},
    }
    records = (json.dumps({"body": body, "event_name": name} | ids, indent=4) for name, body in told.items())
    printed = "Starting: now\n" + "\n{'a': 1}\n".join(records)
    [step] = importer.one(printed).steps
    assert ([message["content"] for message in step.messages], step.text) == (["", '{"left": 3}'], "Three.")
    assert "cut short" in importer.refuses(printed[:-9])


def test_a_langchain_tool_message_is_read_as_its_content(importer):
    output = json.dumps({"type": "tool", "data": {"content": "sun", "tool_call_id": "c1"}})
    attributes = {"openinference.span.kind": "TOOL", "output.value": output}
    [step] = importer.one({"name": "weather", "trace_id": TRACE, "span_id": SPAN, "attributes": attributes}).steps
    assert (step.result, step.call_id) == ("sun", "c1")


def test_only_claude_codes_request_spans_are_model_calls(importer):
    def span(n, name, **attributes):
        ids = {"traceId": "t", "spanId": f"s{n}", "startTime": 1_700_000_000 + n}
        return ids | {"name": f"claude_code.{name}", "attributes": {"gen_ai.request.model": "m-1"} | attributes}

    counts = {"input_tokens": 50, "output_tokens": 2, "cache_read_tokens": 30, "cache_creation_tokens": 0}
    spans = [span(1, "llm_request", **counts), span(2, "tool", tool_name="Bash"), span(3, "tool.execution")]
    model, tool = importer.one(spans).steps
    assert (model.usage, tool.name) == ({"input_tokens": 80, "output_tokens": 2, "cache_read_tokens": 30}, "Bash")


FRAME = [
    {
        "name": "chat", "span_kind": "LLM", "context.span_id": "a", "context.trace_id": TRACE, "start_time": START,
        "attributes.llm.input_messages": [{"message.role": "user", "message.content": "Hi"}],
        "attributes.llm.output_messages": [{
            "message.role": "assistant",
            "message.tool_calls": [{"tool_call.function.name": "stock", "tool_call.function.arguments": '{"sku": 7}'}],
        }],
    },
    {
        "name": "stock", "span_kind": "TOOL", "context.span_id": "b", "context.trace_id": TRACE,
        "start_time": START + 10**9, "attributes.input.value": '{"sku": 7}', "attributes.output.value": "none left",
        "attributes.openinference.span.kind": float("nan"), "parent_id": float("nan"),
    },
]  # fmt: skip


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_data_frame_from_phoenix(importer, by_columns):
    columns = {name: {str(n): row.get(name) for n, row in enumerate(FRAME)} for name in FRAME[0] | FRAME[1]}
    tape = importer.one(columns if by_columns else FRAME)
    asks, tool = tape.steps
    assert [(call["name"], call["arguments"]) for call in asks.tool_calls] == [("stock", {"sku": 7})]
    assert (tool.name, tool.result, tape.header["imported"]["left_out"]) == ("stock", "none left", [])
