"""Our parsers as functions of bytes, with inputs to start from. Each may refuse its input, and do nothing else."""

import json
from contextlib import suppress
from pathlib import Path

import zstandard

from dejarun._analysis import Tape
from dejarun._analysis.diff import LEVELS, compare
from dejarun._errors import DejarunError
from dejarun._formats.read import importing
from dejarun._formats.write import jsonl, otlp
from dejarun._providers import reading
from dejarun._providers.parts import Unreadable
from dejarun._tape import framing, reader, wire
from dejarun._tape.encoding import build_frame
from dejarun._viewer import page

FROZEN = Path(__file__).parents[1] / "frozen" / "format-1"
PATHS = [
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/api/chat"),
    *("/v1beta/models/m:streamGenerateContent", "/model/m/converse-stream", "/model/m/invoke"),
]


def _use(path, folder):
    with suppress(DejarunError, RecursionError):  # the commands turn the second into the first
        tape = Tape(path)
        json.dumps([step.to_json() for step in tape.steps], allow_nan=False)
        for level in LEVELS:
            compare(tape, tape, level)
        page.export([tape], str(folder), withholding=False)


def tape(data, folder):
    """`data` is the records: damage to the frames around them is caught by their checksums."""
    header, link = build_frame(framing.FIRST_LINK, 0, wire.packer().pack({"format": 1, "min_reader": 1}))
    stream = zstandard.ZstdCompressor().compressobj()
    payload = stream.compress(data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    frame, _ = build_frame(link, framing.NEW_STREAM | framing.NEW_WRITER, payload)
    (folder / "fuzzed.tape").write_bytes(framing.MAGIC + header + frame)
    _use(folder / "fuzzed.tape", folder)


def tape_seeds():
    for path in sorted(FROZEN.glob("*.tape")):
        content = reader._Content()
        with path.open("rb") as file:
            yield b"".join(bytes(content.of(frame)) for frame in list(framing.scan(str(path), file.read))[1:])


def stream(data, folder):
    """The first byte chooses the provider."""
    url, body = f"https://example.test{PATHS[sum(data[:1]) % len(PATHS)]}", data[1:]
    with suppress(Unreadable):
        reading.read_reply(url, lambda: b"{}", 200, [], body)
    with suppress(Unreadable):
        reading.read_prompt(url, body, "")


def stream_seeds():
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    streams = {
        0: [{"choices": [{"index": 0, "delta": {"content": "a", "tool_calls": [call]}}], "usage": {}}],
        1: [{"type": "response.output_item.added", "output_index": 0, "item": item}],
        2: [
            {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "name": "f"}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
        ],
        4: [{"message": {"role": "assistant", "content": "a"}, "done": True}],
        5: [{"candidates": [{"content": {"parts": [{"text": "a"}, {"functionCall": {"name": "f", "args": {}}}]}}]}],
        6: [{"output": {"message": {"content": [{"text": "a"}, {"toolUse": {"name": "f", "input": {}}}]}}}],
    }
    for provider, events in streams.items():
        yield bytes([provider]) + "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
        yield bytes([provider]) + json.dumps(events[0]).encode()


def imported(data, folder):
    (source := folder / "fuzzed.json").write_bytes(data)
    with suppress(DejarunError):
        for each in importing.write(importing.read(str(source))[:1], str(source), str(folder / "imported.tape")):
            _use(each.path, folder)


def import_seeds():
    for export in (jsonl.export, otlp.export):
        yield "".join(export(Tape(FROZEN / "imported.tape"))).encode()
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    yield json.dumps([*chat, {"role": "tool", "tool_call_id": "c", "content": "b"}]).encode()
    request = {"method": "POST", "url": f"https://example.test{PATHS[0]}", "postData": {"text": "{}"}, "headers": []}
    response = {"status": 200, "headers": [], "content": {"text": '{"choices": []}'}}
    yield json.dumps({"log": {"entries": [{"request": request, "response": response, "time": 3}]}}).encode()
    yield b"""interactions:
- request: {method: GET, uri: "https://example.test/", body: null, headers: {Accept: [a]}}
  response: {status: {code: 200, message: OK}, headers: {}, body: {string: !!binary aGk=}}
"""


TARGETS = {"tape": (tape, tape_seeds), "stream": (stream, stream_seeds), "import": (imported, import_seeds)}
