"""Exports conform, a real collector takes them, and importing one gives the run back."""

import json
import os
import pty
import re
import select
import shutil
import socket
import termios
import time
from base64 import b64encode

import httpx
import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.project import TIME_LIMIT

from dejarun._analysis import Tape

CALLS = [{"id": "c1", "function": {"name": "stock", "arguments": '{"$": 1e400, "n": 99999999999999999999}'}}]
CHAT = {
    "model": "m",
    "ticket": 7,
    "messages": [
        {"role": "user", "content": "half an emoji: \ud83d"},
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": CALLS},
        {"role": "tool", "tool_call_id": "c1", "content": '{"left": 3}'},
        {"role": "assistant", "content": '{"role": "text that is JSON"}'},
    ],
}
AGENT = """
import os, urllib.request
import dejarun, openai

@dejarun.tool
def fetch(n):
    open("out.txt", "w").close()
    return len(urllib.request.urlopen(os.environ["WORLD_URL"]).read()) + n

openai.OpenAI().chat.completions.create(model="m", temperature=0, messages=[{"role": "user", "content": "Hi"}])
fetch(1)
raise ValueError("late")
"""
KEPT = (
    "kind", "name", "inside", "site", "started", "ended", "error", "model", "params", "messages", "text", "reasoning",
    "tool_calls", "usage", "arguments", "result", "derived",
)  # fmt: skip


def export(importer, tape, format):
    code, out = importer.run("export", tape.path, "--format", format)
    assert code == 0, importer.said
    return out


def test_export_then_import(importer, project):
    project.record(AGENT)
    recorded = Tape(project.tape)
    assert {"model", "tool", "http", "file"} <= {step.kind for step in recorded.steps}
    for before in (recorded, importer.one(CHAT)):
        for format in ("otlp", "jsonl"):
            after = importer.one(export(importer, before, format))
            for old, new in zip(before.steps, after.steps, strict=True):
                assert [getattr(new, key, None) for key in KEPT] == [getattr(old, key, None) for key in KEPT]
            assert (after.outcome, after.labels) == (before.outcome, before.labels)


def test_otlp_fits_the_protobuf_definitions(importer):
    document = json.loads(export(importer, importer.one(CHAT), "otlp"))
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        assert type(span["kind"]) is int and span["startTimeUnixNano"].isdecimal()
        # OTLP departs from protobuf's JSON in its ids, which are hex.
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = b64encode(bytes.fromhex(span[key])).decode()
    root, *spans = json_format.ParseDict(document, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    assert [span.name for span in spans] == ["chat m", "execute_tool stock", "chat m"]
    assert {(len(s.trace_id), len(s.span_id), s.parent_span_id) for s in spans} == {(16, 8, root.span_id)}


def test_a_cut_export_is_refused(importer):
    lines = export(importer, importer.one(CHAT), "jsonl").splitlines()
    assert "promises 3 steps" in importer.refuses("\n".join(lines[:-1]))


def test_only_an_export_is_replaced(importer):
    tape = importer.one(CHAT)
    assert importer.run("export", tape.path, "--format", "otlp", "-o", tape.path)[0] == 2
    assert Tape(tape.path).complete
    for format in ("otlp", "jsonl"):
        assert importer.run("export", tape.path, "--format", format, "-o", "out")[0] == 0
    assert "replaced" in importer.said and (importer.folder / "out").stat().st_mode & 0o077 == 0


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@pytest.mark.skipif(not shutil.which("otel-tui"), reason="otel-tui, an OpenTelemetry Collector, is not on PATH")
def test_a_real_collector_accepts_otlp(importer, project):
    document = export(importer, importer.one(CHAT), "otlp")
    http, grpc = free_ports()
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 200))
    ports = ("--host", "127.0.0.1", "--http", http, "--grpc", grpc, "--disable-internal-metrics")
    # A session's leader takes the first terminal that it opens for its own, and otel-tui needs one.
    command = ("sh", "-c", 'exec "$@" <"$0" >"$0"', os.ttyname(terminal), "otel-tui", *ports)
    collector = project.start(*command, env={"TERM": "xterm"})
    shown, deadline = bytearray(), time.monotonic() + TIME_LIMIT

    def watch():
        assert collector.poll() is None and time.monotonic() < deadline, shown
        if select.select([screen], [], [], 0.05)[0]:
            shown.extend(os.read(screen, 1 << 16))

    def post(text):
        url, headers = f"http://127.0.0.1:{http}/v1/traces", {"content-type": "application/json"}
        while True:
            try:
                return httpx.post(url, content=text, headers=headers, trust_env=False, timeout=TIME_LIMIT)
            except httpx.ConnectError:
                watch()

    try:
        assert post(re.sub(r'(?<="spanId": ")\w+', "baWWOnbwA5k=", document)).status_code == 400
        accepted = post(document)
        assert accepted.status_code == 200 and not accepted.json().get("partialSuccess")
        while b"invoke_agent" not in shown:
            watch()
    finally:
        os.close(screen)
        os.close(terminal)
