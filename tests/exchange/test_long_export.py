"""The export of a long conversation holds neither its output nor its prompts in memory."""

import json
import tracemalloc

from dejarun import _cli, _settings
from dejarun._redaction.redactor import Redactor
from dejarun._tape.records import Answer, Begin, End
from dejarun._tape.writer import Writer

URL, HEADERS = "https://api.openai.com/v1/chat/completions", [["Content-Type", "application/json"]]


def write_conversation(path, turns, result_size):
    """Each request repeats all the turns before it. Returns the size of the last."""
    writer = Writer.create(str(path), {"id": "long", "command": ["agent.py"]}, Redactor(_settings.Settings()))
    history = json.dumps({"role": "user", "content": "Go → on."}, ensure_ascii=False).encode()
    for n in range(1, turns + 1):
        body = b'{"model": "m", "messages": [%b]}' % history
        request = {"method": "POST", "url": URL, "headers": HEADERS, "body": body}
        call = {"id": f"call_{n:012}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        reply = {"role": "assistant", "content": f"Turn {n}", "tool_calls": [call]}
        writer.append(Begin(n, 0, "http", "POST", request, None, n, True, None))
        writer.append(Answer(n, "head", {"status": 200, "headers": HEADERS}, None, n, None, False))
        writer.append(Answer(n, "body", json.dumps({"choices": [{"message": reply}]}).encode(), None, n, None, True))
        result = {"role": "tool", "tool_call_id": call["id"], "content": f"{n:04} " * (result_size // 5)}
        history += b", %b, %b" % (json.dumps(reply).encode(), json.dumps(result).encode())
    writer.append(End(0, turns))
    writer.close()
    return len(body)


def test_otlp_needs_a_few_times_the_memory_of_one_prompt(tmp_path):
    tape, output = tmp_path / "long.tape", tmp_path / "long.json"
    last_prompt = write_conversation(tape, 60, 20_000)
    write_conversation(short := tmp_path / "short.tape", 1, 5)
    assert _cli.main(["export", str(short), "--format", "otlp", "-o", str(output)]) == 0  # it imports the code

    tracemalloc.start()
    try:
        assert _cli.main(["export", str(tape), "--format", "otlp", "-o", str(output)]) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert output.stat().st_size > 30 * last_prompt
    assert peak < 10 * last_prompt
    last = json.loads(output.read_text())["resourceSpans"][0]["scopeSpans"][0]["spans"][-2]
    messages = json.loads(last["attributes"][0]["value"]["stringValue"])
    assert len(messages) == 119
    assert messages[0]["parts"][0]["content"] == "Go → on."
    assert messages[-1]["parts"][0]["response"] == "0059 " * 4000
