"""Chat lists, files as other programs save them, bad input, and where tapes go."""

import gzip
import json

import pytest

from dejarun._formats.read import archives
from dejarun._tape.writer import Writer

CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"sku": "é"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "In stock?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3"},
    {"role": "assistant", "content": "Yes."},
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        CHAT[1],
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "stock", "input": {"sku": "é"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [{"text": "3"}]}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
    ],
}
RESPONSES = [
    *CHAT[:2],
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "id": "fc", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "3"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
]
LANGCHAIN = [
    {"type": "system", "data": {"content": "Be brief."}},
    {"type": "human", "content": "In stock?"},
    {"type": "ai", "content": "", "tool_calls": [{"id": "c1", "name": "stock", "args": {"sku": "é"}}]},
    {"type": "tool", "content": "3", "tool_call_id": "c1"},
    {"lc": 1, "type": "constructor", "id": ["langchain", "AIMessage"], "kwargs": {"content": "Yes."}},
]
TEXT = json.dumps(CHAT, indent=1, ensure_ascii=False)
FORMS = {
    "plain": TEXT,
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-be"),
    "gzip": gzip.compress(TEXT.encode()),
    "lines": "\n\n".join(map(json.dumps, CHAT)),
    "nested": {"runs": [{"result": {"log": CHAT}}]},
    "encoded twice": {"messages": TEXT},
    "anthropic": ANTHROPIC,
    "responses": RESPONSES,
    "langchain": LANGCHAIN,
}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD = {
    "it is empty": " \n",
    "keys 'rows'. Expected": {"rows": [1]},
    "plain text. Expected": "a,b\n1,2\n",
    "it is empty. Expected": [],
    "cut short at line": TEXT[:-30],
    "not valid at line 2": '{"role": "user"}\n{oops}\n',
    "line 1 opens a Markdown fence": f"```json\n{TEXT}\n```\n",
    "line 3 opens a Markdown fence": f"Here is the log:\n\n```\n{TEXT}\n```\n",
    "gzip data is damaged": gzip.compress(TEXT.encode())[:-20],
    "not UTF-8": TEXT.encode("cp1252"),
    "100 levels": "[" * 100_000,
    "nested more than": "a: " + "[" * 100_000,
    "aliases repeat": LAUGHS,
    "recursive": "a: &a [*a]",
    "no interactions": "interactions: []",
    "no reply from the assistant": CHAT[:2],
    "message 6 has the role 'critic'": [*CHAT, {"role": "critic", "content": "No."}],
    "record 2: expected a list of messages": [{"messages": CHAT}, {"note": "lost"}],
}


@pytest.mark.parametrize("form", FORMS)
def test_one_chat_in_any_form(importer, form):
    tape = importer.one(FORMS[form])
    asks, tool, answers = tape.steps
    assert asks.tool_calls == [{"id": "c1", "name": "stock", "arguments": {"sku": "é"}}]
    assert (tool.name, tool.result, answers.text) == ("stock", "3", "Yes.")
    assert [message["content"] for message in answers.messages] == ["Be brief.", "In stock?", "", "3"]
    assert tape.complete and not tape.header["imported"]["replayable"] and "not for replay" in importer.said


def test_what_follows_the_last_reply_is_kept(importer):
    tape = importer.one([*CHAT[:4], {"role": "user", "content": "Bye."}])
    assert [step.kind for step in tape.steps] == ["model", "tool"] and tape.steps[1].result == "3"
    assert "Bye." in str(tape.facts)


@pytest.mark.parametrize("flags", [(), ("-o", "new/runs")])
def test_records_sort_in_order_and_keep_labels(importer, flags):
    tapes = importer.all([{"trial": n, "ok": True, "info": {"a": 1}, "traj": CHAT} for n in range(12)], *flags)
    tapes.sort(key=lambda tape: tape.path)
    assert [tape.labels for tape in tapes] == [{"trial": str(n), "ok": "true"} for n in range(12)]


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_writes_nothing(importer, message):
    assert message in importer.refuses(BAD[message], "-o", "out")


def test_size_is_limited_after_gzip(importer, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 1 << 20)
    assert "more than 1 MiB" in importer.refuses(gzip.compress(b" " * (2 << 20)))


def test_only_a_tape_is_replaced(importer):
    (importer.folder / "notes").write_text("mine")
    assert "not a tape" in importer.refuses(CHAT, "-o", "notes")
    assert "must name a folder" in importer.refuses([CHAT, CHAT], "-o", "notes")
    assert (importer.folder / "notes").read_text() == "mine"
    importer.one(CHAT, "-o", "a.tape")
    importer.one(CHAT, "-o", "a.tape")
    assert "replaced the tape" in importer.said


def test_a_full_disk_leaves_nothing(importer, monkeypatch):
    real, made = Writer.create, []

    def create(*args):
        made.append(real(*args))
        if len(made) == 2:
            made[-1].close()
            raise OSError(28, "No space left on device")
        return made[-1]

    monkeypatch.setattr(Writer, "create", create)
    assert "No space" in importer.refuses([CHAT, CHAT], "-o", "out")
