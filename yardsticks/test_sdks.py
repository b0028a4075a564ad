"""The sample cassettes, served from loopback to the official SDKs, record, replay and read as expected."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.project import Project

from dejarun._analysis import Tape
from dejarun._cli import main

SAMPLES = Path(os.environ.get("SHARED") or Path(__file__).parents[2] / "shared") / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
SDKS = {
    "groq": r"api\.groq\.com",
    "openai": r"/(chat/completions|responses)$",
    "anthropic": r"/v1/messages$",
    # Made by the older Vertex SDK, which asks for enums as numbers. google-genai cannot read those.
    "requests": r"aiplatform\.googleapis\.com",
    "google": r"[gG]enerateContent$",
    "boto3": r"/model/",
    "ollama": r"/api/chat$",
}

AGENT = """
import json, sys
from urllib.parse import unquote

def openai(base, path, body, stream):
    import openai
    client = openai.OpenAI(base_url=base + "/v1", api_key="none", max_retries=0)
    if path.endswith("/responses"):
        return client.responses.create(model=body["model"], stream=stream, extra_body=body)
    return client.chat.completions.create(model=body["model"], messages=[], stream=stream, extra_body=body)

def groq(base, path, body, stream):
    import groq
    client = groq.Groq(base_url=base, api_key="none", max_retries=0)
    return client.chat.completions.create(model=body["model"], messages=[], stream=stream, extra_body=body)

def anthropic(base, path, body, stream):
    import anthropic
    client = anthropic.Anthropic(base_url=base, api_key="none", max_retries=0)
    return client.messages.create(model=body["model"], messages=[], max_tokens=1, stream=stream, extra_body=body)

def google(base, path, body, stream):
    from google import genai
    global client  # which closes its connections when it is collected
    client = genai.Client(api_key="none", http_options={"base_url": base, "extra_body": body})
    send = client.models.generate_content_stream if stream else client.models.generate_content
    return send(model=path.rpartition("/")[2].partition(":")[0], contents="replaced by the extra body")

def requests(base, path, body, stream):
    import requests
    return requests.post(base + path, json=body).json()

def boto3(base, path, body, stream):
    import boto3
    client = boto3.client(
        "bedrock-runtime", "us-east-1", endpoint_url=base, aws_access_key_id="none", aws_secret_access_key="none"
    )
    model = unquote(path.split("/")[2])
    if "/invoke" in path:
        return client.invoke_model_with_response_stream(modelId=model, body=json.dumps(body))["body"]
    if stream:
        return client.converse_stream(modelId=model, **body)["stream"]
    return client.converse(modelId=model, **body)["output"]

def ollama(base, path, body, stream):
    import ollama
    return ollama.Client(base).chat(**body | {"stream": stream})

for call in json.load(open("calls.json")):
    try:
        reply = globals()[call["sdk"]](call["base"], call["path"], call["body"], call["stream"])
        print("reply", [repr(event) for event in reply] if call["stream"] else [repr(reply)])
    except Exception as error:
        print("error", type(error).__name__, repr(str(error)))
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """Every model call of the samples, with the bytes of its reply."""
    folder, found = tmp_path_factory.mktemp("imported"), []
    for index, sample in enumerate(EXPECTED):
        tape = folder / f"{index}.tape"
        assert main(["import", str(SAMPLES / sample), "-o", str(tape)]) == 0
        for step in (step for step in Tape(tape).steps if step.kind == "model"):
            url, body = step.request["url"].partition("?")[0].partition("#")[0], step.request["body"]
            path = "/" + url.split("/", 3)[3]
            found.append({
                "sample": sample,
                "sdk": next(name for name, pattern in SDKS.items() if re.search(pattern, url)),
                "path": path,
                "body": body,
                "stream": bool(body.get("stream") or "stream" in path.lower()),
                "failed": bool(step.error),
                "head": step._head(),
                "reply": b"".join(piece.value for piece in step._pieces()),
            })  # fmt: skip
    return found


@pytest.fixture
def server(calls):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            call = calls[int(self.path.split("/")[1])]
            served.append(call)
            self.send_response(call["head"]["status"])
            for name, value in call["head"]["headers"]:
                if name.lower() in ("content-type", "content-encoding", "x-amzn-errortype"):
                    self.send_header(name, value)
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            # In pieces that end amid events and amid characters.
            pieces = [call["reply"][at : at + 211] for at in range(0, len(call["reply"]), 211)]
            self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""]))

        def log_message(self, *args):
            pass

    served = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{running.server_port}", served=served, ca_file=None)
        running.shutdown()


def test_the_sdks_record_and_replay_every_sample(calls, server, tmp_path):
    project = Project(tmp_path.resolve(), server)
    asked = [
        {key: call[key] for key in ("sdk", "path", "body", "stream")} | {"base": f"{server.url}/{index}"}
        for index, call in enumerate(calls)
    ]
    project.write("calls.json", json.dumps(asked).encode())

    recorded = project.record(AGENT)
    replayed = project.replay()

    assert recorded.code == 0, recorded.stderr
    for call, line in zip(calls, recorded.stdout.removesuffix("\n").split("\n"), strict=True):
        assert line.startswith("error" if call["failed"] else "reply ["), (call["sample"], line[:500])
        assert line != "reply []", call["sample"]
    assert replayed.report["verdict"] == "reproduced", replayed.stderr
    assert replayed.stdout == recorded.stdout
    assert server.served == calls
    steps = [step for step in project.show()["steps"] if step["kind"] == "model"]
    for sample, expected in EXPECTED.items():
        own = [step for call, step in zip(calls, steps, strict=True) if call["sample"] == sample]
        assert {
            "model_calls": len(own),
            "models": [step["model"] for step in own if step["model"]],
            "tool_calls": [[call["name"], call["arguments"]] for step in own for call in step["tool_calls"]],
            "final_text": own[-1]["text"],
        } == expected, sample
        assert all(step["messages"] and not step["warning"] for step in own), sample
