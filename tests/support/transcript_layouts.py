"""One conversation, written in each layout that has messages: a question, a call, its result and an answer."""

import io
import json
import zipfile

TIMES = [f"2026-01-02T03:04:0{n}+00:00" for n in range(1, 6)]
# What each layout's counts mean, as a recording would give them.
USAGE = {"input_tokens": 100, "output_tokens": 9, "cache_read_tokens": 60}
WORDS = {"question": "How many mugs?", "sku": "A1", "result": "7 left", "answer": "Seven."}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, value in files.items():
            archive.writestr(name, value if isinstance(value, str) else json.dumps(value))
    return content.getvalue()


def said(n, role, content, parent=None, **more):
    """A line of Claude Code's."""
    message = {"role": role, "content": content}
    if role == "assistant":
        usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": more.pop("tokens", 9)}
        message |= {"id": more.pop("reply", f"m{n}"), "model": "m-1", "usage": usage}
    parent = f"u{n - 1 if parent is None else parent}"
    return {"type": role, "uuid": f"u{n}", "parentUuid": parent, "timestamp": TIMES[n % 5], "message": message} | more


def claude_code(question, sku, result, answer):
    call = {"type": "tool_use", "id": "c1", "name": "stock", "input": {"sku": sku}}
    return [
        {"type": "file-history-snapshot", "snapshot": {}},
        said(0, "user", [{"type": "text", "text": question}]),
        said(1, "assistant", [{"type": "thinking", "thinking": "", "signature": "s"}], reply="m", tokens=1),
        said(2, "assistant", [call], reply="m"),
        said(3, "user", [{"type": "tool_result", "tool_use_id": "c1", "content": result}]),
        said(4, "assistant", [{"type": "text", "text": answer}]),
    ]


def codex(question, sku, result, answer, counts_first=False):
    def count(n):
        last = {"input_tokens": 100, "cached_input_tokens": 60, "output_tokens": 9}
        info = {"last_token_usage": last, "total_token_usage": {key: value * n for key, value in last.items()}}
        return [("event_msg", {"type": "token_count", "info": info})] * 2

    def text(role, words):
        return "response_item", {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}

    call = {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": json.dumps({"sku": sku})}
    output = {"type": "function_call_output", "call_id": "c1", "output": result}
    one, two = [("response_item", call), ("response_item", output)], [text("assistant", answer)]
    rest = [*count(1), *one, *count(2), *two] if counts_first else [*one, *count(1), *two, *count(2)]
    start = [("session_meta", {"id": "s"}), ("turn_context", {"model": "m-1"}), text("user", question)]
    return [{"timestamp": TIMES[0], "type": kind, "payload": payload} for kind, payload in start + rest]


def atif(question, sku, result, answer):
    metrics = {"prompt_tokens": 100, "cached_tokens": 60, "completion_tokens": 9}
    agent = {"source": "agent", "timestamp": TIMES[1], "metrics": metrics}
    call = {"tool_call_id": "c1", "function_name": "stock", "arguments": {"sku": sku}}
    seen = {"results": [{"source_call_id": "c1", "content": result}]}
    steps = [
        {"source": "user", "message": [{"type": "text", "text": question}]},
        agent | {"message": "", "tool_calls": [call], "observation": seen},
        agent | {"message": answer},
    ]
    return {"schema_version": "ATIF-v1.6", "agent": {"name": "shop", "model_name": "m-1"}, "steps": steps}


def inspect(question, sku, result, answer, fresh=40):
    chat = [
        {"role": "user", "content": "attachment://q"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c1", "function": "stock", "arguments": {"sku": sku}}],
        },
        {"role": "tool", "tool_call_id": "c1", "function": "stock", "content": result},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    usage = {"input_tokens": fresh, "input_tokens_cache_read": 60, "output_tokens": 9, "total_tokens": 109}

    def model(at):
        output = {"model": "m-1", "choices": [{"message": chat[at]}], "usage": usage}
        return {
            "event": "model",
            "model": "openai/m-1",
            "timestamp": TIMES[at],
            "input_refs": [[0, at]],
            "output": output,
        }

    tool = {"event": "tool", "id": "c1", "function": "stock", "arguments": {"sku": sku}, "result": result}
    sample = {"id": 1, "epoch": 1, "messages": chat, "events": [model(1), tool, model(3)]}
    sample |= {"attachments": {"q": question}, "events_data": {"messages": chat[:3]}, "scores": {"f1": {"value": 1}}}
    return {"version": 2, "eval": {"task": "mugs", "model": "openai/m-1"}, "samples": [sample]}


def langsmith(question, sku, result, answer):
    def message(kind, **fields):
        return {"lc": 1, "type": "constructor", "id": ["langchain", f"{kind}Message"], "kwargs": fields}

    facts = {"usage_metadata": {"input_tokens": 100, "output_tokens": 9, "input_token_details": {"cache_read": 60}}}
    facts["response_metadata"] = {"model_name": "m-1"}
    chat = [
        message("Human", content=[{"type": "text", "text": question}]),
        message("AI", content="", tool_calls=[{"id": "c1", "name": "stock", "args": {"sku": sku}}], **facts),
        message("Tool", content=result, tool_call_id="c1"),
        message("AI", content=answer, **facts),
    ]

    def run(at, kind, inputs, outputs):
        return {"id": f"r{at}", "name": "stock", "run_type": kind, "start_time": TIMES[at]} | {
            "inputs": inputs,
            "outputs": outputs,
        }

    one, two = (run(at, "llm", {"messages": [chat[:at]]}, {"generations": [[{"message": chat[at]}]]}) for at in (1, 3))
    tool = run(2, "tool", {"input": repr({"sku": sku})}, {"output": chat[2]})
    return run(0, "chain", {"input": question}, {"output": answer}) | {"child_runs": [two, tool, one]}


def phoenix(question, sku, result, answer):
    call = {"tool_call": {"id": "c1", "function": {"name": "stock", "arguments": json.dumps({"sku": sku})}}}
    chat = [
        {"message": {"role": "user", "content": question}},
        {"message": {"role": "assistant", "tool_calls": [call]}},
        {"message": {"role": "tool", "tool_call_id": "c1", "content": result}},
        {"message": {"role": "assistant", "content": answer}},
    ]
    counts = {"prompt": 100, "completion": 9, "prompt_details": {"cache_read": 60}}

    def span(at):
        llm = {"model_name": "m-1", "input_messages": chat[:at], "output_messages": [chat[at]], "token_count": counts}
        ids = {"context": {"trace_id": "t1", "span_id": f"s{at}"}, "name": "chat", "span_kind": "LLM"}
        return ids | {"start_time": TIMES[at], "end_time": TIMES[at], "attributes": {"llm": llm}}

    return {"data": [span(1), span(3)]}


def sharegpt(question, sku, result, answer, tagged=False):
    call = json.dumps({"name": "stock", "arguments": {"sku": sku}})
    middle = [("function_call", call), ("observation", result)]
    if tagged:
        middle = [
            ("gpt", f"<tool_call>\n{call}\n</tool_call>"),
            ("tool", f"<tool_response>\n{result}\n</tool_response>"),
        ]
    turns = [("human", question), *middle, ("gpt", answer)]
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


COUNTED = {
    "claude code": claude_code,
    "codex": codex,
    "codex, counts first": lambda **words: codex(**words, counts_first=True),
    "atif": atif,
    "inspect": inspect,
    "inspect, cached tokens within": lambda **words: inspect(**words, fresh=100),
    "langsmith": langsmith,
    "phoenix": phoenix,
}
ALL = COUNTED | {"sharegpt": sharegpt, "sharegpt, tagged": lambda **words: sharegpt(**words, tagged=True)}
