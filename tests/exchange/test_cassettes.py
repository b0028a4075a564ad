"""Cassettes and HAR files, and the real clients that replay them."""

import gzip
import json
import secrets
import sys
from base64 import b64encode

import pytest
import yaml

URL = "https://llm.invalid/v1/chat/completions"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
REPLY = {"model": "m-1", "choices": [{"index": 0, "message": {"role": "assistant", "content": "Héllo"}}]}
BODY = json.dumps(REPLY, ensure_ascii=False)
ZIPPED = gzip.compress(BODY.encode())
REQUEST = {"method": "POST", "uri": URL, "body": json.dumps(ASKED), "headers": {}}
OK = {"code": 200, "message": "OK"}
STALE = {"Content-Encoding": ["gzip"], "Content-Length": ["7"]}
STREAM = "".join(
    f"data: {json.dumps({'model': 'm-1', 'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n" for text in "ab"
)


def cassette(response, request=REQUEST):
    return {"interactions": [{"request": request, "response": response}], "version": 1}


def har(content, status=200):
    request = {"method": "POST", "url": URL, "headers": [], "postData": {"text": json.dumps(ASKED)}}
    headers = [{"name": ":status", "value": "200"}, {"name": "content-encoding", "value": "gzip"}]
    response = {"status": status, "httpVersion": "h2", "headers": headers, "content": content}
    entry = {"startedDateTime": "2025-01-02T03:04:05.000Z", "time": 250, "request": request, "response": response}
    return {"log": {"entries": [entry]}}


def b64(data):
    return b64encode(data).decode()


TAGGED = f"""
- request: !!python/object:vcr.request.Request
    body: !!python/unicode '{json.dumps(ASKED)}'
    headers: !!python/object/apply:__builtin__.frozenset
    - - !!python/tuple [Accept, '*/*']
    host: llm.invalid
    method: POST
    path: /v1/chat/completions
    port: 443
    protocol: https
    unused: !!python/object/apply:os.mkdir [constructed]
  response:
    body: {{string: !!binary {b64(ZIPPED)} }}
    headers: ["Content-Encoding: gzip\\r\\n"]
    status: {{code: 200, message: OK}}
"""
LAYOUTS = {
    "json": cassette({"status": OK, "headers": STALE, "body": {"string": BODY}}),
    "binary": yaml.safe_dump(cassette({"status": OK, "headers": STALE, "body": {"string": ZIPPED}})),
    "no headers": yaml.safe_dump(cassette({"status": OK, "headers": {}, "body": {"string": ZIPPED}})),
    "parsed": cassette({"status": OK, "headers": STALE, "parsed_body": REPLY}),
    "httpx": cassette({"status_code": 200, "http_version": "HTTP/2", "content": BODY}),
    "go": cassette({"status": "200 OK", "code": 200, "body": BODY}),
    "betamax": cassette({"status": OK, "headers": STALE, "body": {"string": "", "base64_string": b64(ZIPPED)}}),
    "lists": {"requests": [REQUEST], "responses": [{"status": OK, "body": {"string": BODY}}]},
    "tagged": TAGGED,
    "har": har({"text": BODY}),
    "har in base64": har({"text": b64(ZIPPED), "encoding": "base64"}),
    "har in chunks": har({"text": json.dumps([b64(ZIPPED[:10]), b64(ZIPPED[10:])]), "encoding": "base64"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(importer, layout):
    tape = importer.one(LAYOUTS[layout])
    [step] = tape.steps
    assert (step.model, step.text, step.messages, step.request["url"]) == ("m-1", "Héllo", ASKED["messages"], URL)
    headers = dict(step.response["headers"])
    assert headers == {"content-type": "application/json", "content-length": str(len(step._received()))}
    assert tape.header["imported"]["replayable"] and not (importer.folder / "constructed").exists()


def test_a_body_in_an_unknown_place_is_an_error(importer):
    assert "interaction 1: expected the response's body" in importer.refuses(cassette({"status": OK, "data": BODY}))


def test_what_a_har_lacks_is_said(importer):
    importer.one(har({"size": 90}))
    assert "body is missing from 1" in importer.said
    importer.one(har({"text": BODY[:40]}))
    assert "1 response is cut short" in importer.said
    assert importer.one(har({}, status=0)).steps[0].error["type"] == "ConnectionError"


def test_no_key_reaches_a_tape_or_an_export(importer):
    key, cookie = secrets.token_hex(16), secrets.token_hex(16)
    request = REQUEST | {"headers": {"Authorization": [f"Bearer {key}"]}}
    response = {"status": OK, "headers": {"SET-Cookie": [f"sid={cookie}"]}, "body": BODY.replace("Héllo", key)}
    tape = importer.one(cassette(response, request))
    for command in (("show", "--all", "--json"), ("export", "--format", "otlp"), ("export", "--format", "jsonl")):
        code, out = importer.run(*command, tape.path)
        assert code == 0 and "m-1" in out and key not in out and cookie not in out


def test_real_clients_replay_a_cassette(importer, project):
    plain = cassette({"status": OK, "headers": STALE, "body": {"string": BODY}})["interactions"]
    streamed = cassette({"status": OK, "headers": STALE, "body": {"string": STREAM}})["interactions"]
    importer.one({"interactions": (plain + streamed) * 2}, "-o", project.tape)
    project.write(
        "agent.py",
        f"""
        import httpx, requests

        for client in (httpx, requests):
            print(client.post({URL!r}, json={ASKED!r}).json()["choices"][0]["message"]["content"])
            if client is httpx:
                with httpx.stream("POST", {URL!r}, json={ASKED!r}) as response:
                    print(len(list(response.iter_raw())))
        print(len(list(requests.post({URL!r}, json={ASKED!r}, stream=True).iter_content(None))))
        """,
    )
    replayed = project.replay("--", sys.executable, "agent.py")
    assert (replayed.code, replayed.stdout.split()) == (0, ["Héllo", "2"] * 2), replayed.stderr


def test_a_cassette_with_durations_and_no_dates_is_shown_with_no_start(importer):
    response = {"code": 200, "body": "OK", "duration": "1.5s"}
    interaction = {"request": {"url": "http://shop.test/", "method": "GET"}, "response": response}
    shown = importer.run("show", importer.one({"version": 2, "interactions": [interaction]}).path)[1]
    assert "1.5 s" in shown and "started" not in shown
