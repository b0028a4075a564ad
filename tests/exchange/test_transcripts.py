"""Agents' transcripts, evaluation logs and other tools' runs."""

import gzip
import io
import json
import struct
import zipfile
import zlib

import pytest
import zstandard
from support import transcript_layouts as layouts
from support.transcript_layouts import WORDS, lines, said, zipped

from dejarun._analysis.effects import effects
from dejarun._analysis.effects.asked import asked
from dejarun._formats.read import archives
from dejarun._formats.write import otlp


def models(tape):
    return [step for step in tape.steps if step.kind == "model"]


def contents(step):
    return [message["content"] for message in step.messages]


@pytest.mark.parametrize("layout", layouts.ALL)
def test_one_conversation_in_any_layout(importer, layout):
    tape = importer.one(layouts.ALL[layout](**WORDS))
    asks, tool, answers = tape.steps
    assert (asks.text, tool.name, tool.arguments, tool.result) == ("", "stock", {"sku": "A1"}, "7 left")
    assert (contents(answers), answers.text, tool.asked_by) == (["How many mugs?", "", "7 left"], "Seven.", 1)
    assert tape.header["imported"]["left_out"] == []
    if layout in layouts.COUNTED:
        assert [(step.model, step.usage) for step in (asks, answers)] == [("m-1", layouts.USAGE)] * 2
        assert answers.started.startswith("2026-01-02T03:04")
        assert not any(word in importer.said for word in ("model names", "token counts", "times"))
    else:
        assert "It has no model names, token counts or times." in importer.said


def test_claude_codes_rewinds_compactions_and_subagents(importer):
    task = {"type": "tool_use", "id": "c1", "name": "Task", "input": {"prompt": "Count."}}
    tape = importer.one(
        lines([
            said(0, "user", "Hello."), said(1, "assistant", "Hi."), said(1, "assistant", "Hi."),
            said(2, "user", "Cups?"), said(3, "assistant", "None."),
            said(4, "user", "Mugs?", parent=1), said(5, "assistant", [task]),
            said(6, "user", "Count.", isSidechain=True, parentUuid=None), said(7, "assistant", "7", isSidechain=True),
            said(8, "user", [{"type": "tool_result", "tool_use_id": "c1", "content": "7"}], parent=5),
            {"type": "system", "subtype": "compact_boundary", "uuid": "u9"},
            said(10, "user", "So far: seven."), said(11, "assistant", "Overloaded", isApiErrorMessage=True),
        ])
    )  # fmt: skip
    _, _, rewound, subagent, compacted = models(tape)
    assert contents(rewound) == ["Hello.", "Hi.", "Mugs?"]
    assert (contents(subagent), tape.steps[subagent.inside - 1].name) == (["Count."], "Task")
    assert (contents(compacted), compacted.error["message"]) == (["So far: seven."], "Overloaded")


def test_codex_before_its_envelope(importer):
    items = [line["payload"] for line in layouts.codex(**WORDS) if line["type"] == "response_item"]
    start = [{"id": "s", "timestamp": layouts.TIMES[0], "instructions": "Be brief."}, {"record_type": "state"}]
    assert contents(importer.one(lines(start + items)).steps[-1]) == ["Be brief.", "How many mugs?", "", "7 left"]


def test_a_long_transcript_is_stored_once_and_read_whole(importer):
    chat = [{"role": role, "content": f"{role} {n}"} for n in range(60) for role in ("user", "assistant")]
    tape = importer.one(chat)
    assert [step.messages for step in tape.steps] == [chat[:at] for at in range(1, 120, 2)]
    assert tape.steps[-1]._begin.request["messages"] == [chat[-2]]


def test_a_tool_that_the_provider_ran_is_a_step(importer):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "mugs"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [{"title": "Mugs"}]}
    reply, tool = importer.one([said(0, "user", "Look."), said(1, "assistant", [search, found, "Found."])]).steps
    assert (reply.text, reply.tool_calls, tool.name, tool.result) == ("Found.", [], "web_search", [{"title": "Mugs"}])
    for format in ("jsonl", "otlp"):
        again = importer.one(importer.run("export", reply._recording.path, "--format", format)[1]).steps[1]
        assert (again.hosted, again.arguments, again.result) == (True, {"query": "mugs"}, tool.result)


def test_an_inspect_sample_whose_only_events_are_its_graders(importer):
    log = layouts.inspect(**WORDS)
    output = {"choices": [{"message": {"role": "assistant", "content": "GRADE: C"}}]}
    log["samples"][0]["events"] = [{"event": "model", "model": "openai/judge", "input": [], "output": output}]
    assert [step.text for step in models(importer.one(log))] == ["", "Seven.", "GRADE: C"]


def with_zstandard(files):
    """A ZIP archive as Inspect writes one: stored members, relabelled as what they are."""
    plain = {name: json.dumps(value).encode() for name, value in files.items()}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in plain.items():
            archive.writestr(name, zstandard.compress(data))
        for entry in archive.infolist():
            entry.compress_type, entry.CRC = 93, zlib.crc32(plain[entry.filename])
    return content.getvalue()


@pytest.mark.parametrize("pack", [zipped, with_zstandard])
def test_an_eval_archive_gives_its_samples_in_order(importer, pack):
    log = layouts.inspect(**WORDS)
    [sample] = log.pop("samples")
    tapes = importer.all(
        pack({f"samples/{n}_epoch_1.json": sample | {"id": n} for n in (10, 2)} | {"header.json": log})
    )
    assert [tape.labels["sample"] for tape in tapes] == ["2", "10"]
    assert (tapes[0].labels["score.f1"], tapes[0].steps[-1].text) == ("1", "Seven.")


@pytest.mark.parametrize("pack", [zipped, with_zstandard])
def test_an_archive_is_limited_as_a_whole(importer, monkeypatch, pack):
    monkeypatch.setattr(archives, "MAX_BYTES", 1 << 20)
    assert "more than 1 MiB" in importer.refuses(pack({f"samples/{n}.json": " " * 400_000 for n in range(3)}))


def test_other_archives(importer):
    chat = layouts.sharegpt(**WORDS)
    assert importer.one(zipped({"chat.json": chat, "__MACOSX/._chat.json": "x"})).steps[-1].text == "Seven."
    assert "ZIP archive of 2 files" in importer.refuses(zipped({"a.json": chat, "b.json": chat}))
    assert "ZIP archive is damaged" in importer.refuses(zipped({"a.json": chat})[:-30])
    assert "neither deflate nor" in importer.refuses(zipped({"a.json": chat}, zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("source", [{"rows": [1]}, "a: b: c", struct.pack("<3f", 1, -2, 3) + b"\xff"])
def test_an_unknown_file_is_told_which_layouts_are_read(importer, source):
    told = importer.refuses(source)
    assert all(name in told for name in ("Claude Code", "Codex", "ATIF", "Inspect", "LangSmith", "Phoenix", "nock"))


ASKED = {"model": "m-1", "messages": [{"role": "user", "content": "How many mugs?"}]}
REPLY = {"object": "chat.completion", "choices": [{"message": {"role": "assistant", "content": "Seven."}}]}


def test_nocks_bodies(importer):
    packed = gzip.compress(json.dumps(REPLY).encode()).hex()
    call = {"scope": "https://api.openai.com:443", "method": "POST", "path": "/v1/chat/completions", "body": ASKED}
    file = {"scope": "http://shop.test:80", "method": "GET", "path": "/logo", "status": 200}
    plain, encoded, binary, text = importer.one([
        call | {"status": 200, "response": REPLY, "rawHeaders": {"content-type": "application/json"}},
        call | {"status": 200, "response": [packed[:20], packed[20:]], "rawHeaders": ["Content-Encoding", "gzip"]},
        file | {"response": "ff00", "responseIsBinary": True},
        file | {"response": "ff00", "responseIsBinary": False},
    ]).steps  # fmt: skip
    assert (plain.text, encoded.text, binary.request["url"]) == ("Seven.", "Seven.", "http://shop.test/logo")
    assert (binary._received(), text._received()) == (b"\xff\x00", b"ff00")


def test_go_vcrs_durations_and_forms(importer):
    headers = {"Content-Type": ["application/x-www-form-urlencoded"]}
    request = {"method": "POST", "url": "http://shop.test/find", "body": "", "form": {"q": ["mug"]}, "headers": headers}
    responses = [{"code": 200, "body": "7", "duration": took} for took in ("1m1.5s", "250ms", 2_000_000)]
    tape = importer.one({"version": 2, "interactions": [{"request": request, "response": each} for each in responses]})
    assert [step.seconds for step in tape.steps] == [61.5, 0.25, 0.002]
    assert tape.steps[0]._posted() == b"q=mug" and "how long" not in importer.said


def test_a_large_otlp_export_comes_in_small_pieces_and_says_so(importer, monkeypatch, capfd):
    tape = importer.one([{"role": role, "content": f"{n} " * 500} for n in range(30) for role in ("user", "assistant")])
    monkeypatch.setattr(otlp, "LARGE", 1_000_000)
    pieces = list(otlp.export(tape))
    assert max(map(len, pieces)) < 5000 and "this export is 1 MB" in capfd.readouterr().err
    assert importer.one("".join(pieces)).steps[-1].messages == tape.steps[-1].messages


def test_an_old_codex_rollout_tells_what_was_asked_and_which_commands_failed(importer):
    results = [
        ('{"output": "no rule", "metadata": {"exit_code": 2}}', "failed"),
        ("Exit code: 128\nWall time: 0.1 seconds\nOutput:\nno remote", "failed"),
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 1\nOutput:\n", "failed"),
        ("Exit code: 0\nOutput:\nExit code: 1", "done"),
    ]
    rollout = [{"id": "s", "timestamp": "2026-01-02T03:04:05Z"}]
    for text in ("# AGENTS.md instructions for /shop\n\nUse tabs.", "Fix the build."):
        rollout.append({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]})
    for n, (output, _) in enumerate(results):
        rollout.append({"type": "function_call", "call_id": f"c{n}", "name": "shell", "arguments": "{}"})
        rollout.append({"type": "function_call_output", "call_id": f"c{n}", "output": output})
    tape = importer.one(lines(rollout))
    assert [turn.text for turn in asked(tape)] == ["Fix the build."]
    assert [each.state for each in effects(tape).work] == [state for _, state in results]
