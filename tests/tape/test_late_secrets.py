"""Secrets that are on a tape before they are known: as they are, as random draws, and as fragments of a stream."""

import base64
import gzip
import json
import signal
import sys
import zlib

import pytest

from dejarun._engine.paths import Paths
from dejarun._engine.record.recorder import Recorder
from dejarun._providers.framing import events
from dejarun._redaction import http
from dejarun._settings import Settings
from dejarun._tape import reader
from dejarun._tape.records import Answer, Begin, Output, Values
from dejarun._tape.store import is_being_written
from dejarun._tape.writer import Writer

S = "q7Zp2Lx9Vb4Nc8Rt5Wm1Hd6"
KEY = f"sk-proj-{S}{S[::-1]}"
SEND = """
import os, subprocess, sys, time, urllib.request
def send(key):
    asked = urllib.request.Request(os.environ["WORLD_URL"] + "/random", headers={"Authorization": f"Bearer {key}"})
    urllib.request.urlopen(asked).read()
def login(): return subprocess.check_output(["cat", "../outside/note"], text=True)
"""


def stored(path):
    tape = reader.read(path)
    return repr([tape.header, tape.records])


@pytest.fixture
def recorder(tmp_path, redactor):
    return Recorder(Writer.create(tmp_path / "t", {}, redactor), Paths(str(tmp_path)), Settings(), redactor)


def get(id, *headers):
    return Begin(id, 0, "http", "GET", {"url": "http://shop/", "headers": list(headers), "body": b""}, None, 0, True)


def reply(recorder, id, pieces, *headers):
    recorder.write(get(id))
    recorder.write(Answer(id, "head", {"status": 200, "headers": list(headers)}, None, 0))
    for piece in pieces:
        recorder.write_piece(Answer(id, "body", piece, None, 0))


def body(path, id):
    answers = [each for each in reader.read(path).records if type(each) is Answer and each.id == id]
    return http.decode_body(answers[0].value["headers"], b"".join(each.value or b"" for each in answers[1:]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_token(project, number):
    (project.outside / "note").write_text(S)
    assert project.record(f"{SEND}send(login())\nos.kill(os.getpid(), {int(number)})\ntime.sleep(30)").code != 0
    assert S not in stored(project.tape) and len(project.show()["steps"]) == 2


def test_a_fork_leaves_no_token(project):
    project.record(f"{SEND}send(input())", stdin=S[::-1] + "\n")
    fork = project.outside / "fork.tape"
    forked = project.replay("--set", f"1={S}", "-o", fork)
    assert forked.code == 0, forked.stderr
    tape = reader.read(fork)
    assert tape.complete and S not in repr(tape.records)


def test_a_service_leaves_no_token_of_a_request_or_of_its_start(project):
    (project.outside / "note").write_text(S)
    source = f"""{SEND}
import secrets
early, made = login() + "early", secrets.token_hex(16)
shared = os.environ["SHOP"]
send(early[:-5]), send(made)
def handle(n):
    if n == 1: send(shared)
    send(os.environ[f"SHOP{{n}}"])
if __name__ == "__main__":
    handle(1), handle(2)
    os.write(2, f"<{{made}}>".encode())
"""
    project.write("worker.py", source)
    env = project.live_env | {"SHOP": f"a{S[::-1]}", "SHOP1": f"b{S[::-1]}", "SHOP2": f"c{S[::-1]}"}
    done = project.dejarun("record", "--each", "worker:handle", "--", sys.executable, "worker.py", env=env)
    made = bytes.fromhex(done.stderr.split("<")[1].split(">")[0])
    tapes = list(project.path.glob(".dejarun/*.tape"))
    assert len(tapes) == 2
    for tape in tapes:
        assert S not in stored(tape) and S[::-1] not in stored(tape)
        assert not any(made in each.values for each in reader.read(tape).records if type(each) is Values)
        assert "reproduced" in (replayed := project.dejarun("replay", tape)).stderr, replayed.stderr


@pytest.mark.slow
def test_the_tape_goes_on_after_it_is_rewritten(recorder, redactor, tmp_path):
    """Amid a compressed body, and amid a key in the output. There are so many secrets that searches wait."""
    redactor.traces.tell = list
    packed = gzip.compress(text := b"".join(b"line %d\n" % n for n in range(5000)))
    reply(recorder, 1, [packed[:4000]], ["content-encoding", "gzip"])
    recorder.write(Output(KEY[:35].encode()))
    reply(recorder, 2, [json.dumps([f"{S}{n:04}" for n in range(600)]).encode()])
    recorder.write(get(3, ["authorization", f"Bearer {S}0000"]), flush=True)
    assert f"{S}0000" not in stored(tmp_path / "t") and is_being_written(str(tmp_path / "t"))
    recorder.write(Output(KEY[35:].encode() + b"\n"))
    recorder.write(Answer(1, "body", packed[4000:], None, 0, None, True))
    for n in range(1, 600):
        recorder.write(get(3 + n, ["authorization", f"Bearer {S}{n:04}"]), flush=True)
    recorder.finish(0)
    assert recorder.problem is None and body(tmp_path / "t", 1) == text
    assert S[:12] not in stored(tmp_path / "t") and S[::-1][8:] not in stored(tmp_path / "t")
    assert [path.name for path in tmp_path.iterdir()] == ["t"]


def aws(kind, value):
    header, payload = b"\x0b:event-type\x07" + len(kind).to_bytes(2) + kind, json.dumps(value).encode()
    start = (16 + len(header) + len(payload)).to_bytes(4) + len(header).to_bytes(4)
    message = start + zlib.crc32(start).to_bytes(4) + header + payload
    return message + zlib.crc32(message).to_bytes(4)


def sse(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def call(index, text):
    return sse(
        {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": index, "function": {"arguments": text}}]}}]}
    )


FORMATS = {
    "chat": lambda text: sse({"id": "c", "choices": [{"index": 0, "delta": {"content": text}}]}),
    "calls in turn": lambda text: call(0, text) + call(1, "other "),
    "responses": lambda text: b"event: d\n" + sse({"output_index": 0, "delta": text, "obfuscation": "zz"}),
    "anthropic": lambda text: b"event: d\n" + sse({"index": 1, "delta": {"type": "j", "partial_json": text}}),
    "gemini": lambda text: json.dumps({"candidates": [{"parts": [{"text": text}]}]}, indent=2).encode() + b",\r\n",
    "lines": lambda text: json.dumps({"message": {"role": "assistant", "content": text}}).encode() + b"\n",
    "converse": lambda text: aws(b"contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}),
    "invoke": lambda text: aws(b"chunk", {"bytes": base64.b64encode(json.dumps({"text": text}).encode()).decode()}),
    "plain": lambda text: b"data: %b\n\n" % text.encode(),
    "quoted": lambda text: b'0:"%b"\n' % text.encode(),
}


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("known", ["before", "after", "by its form", "compressed"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_secret_in_fragments(recorder, redactor, tmp_path, form, known, size):
    secret = KEY if known == "by its form" else S + S[::-1]
    if known in ("before", "compressed"):
        redactor.learn("SHOP_API_KEY", secret)

    def stream(secret):
        text = f"{'Well,then,' * 40}it,is,{secret},as,you,asked."
        return [FORMATS[form](text[at : at + size]) for at in range(0, len(text), size)]

    encoding = [["content-encoding", "gzip"]] * (known == "compressed")
    reply(recorder, 1, http.encode(["gzip"] * len(encoding), stream(secret)), *encoding)
    recorder.write(Answer(1, "body", b"", None, 0, None, True))
    if known == "after":
        recorder.write(get(2, ["x-api-key", secret]))
    assert redactor.data(secret) != secret
    taped = body(tmp_path / "t", 1)  # the run has not ended
    placeholder = redactor.data(secret)  # its number may differ where a fragment was first taken for the whole
    assert taped in [b"".join(stream(placeholder.replace("REDACTED1", f"REDACTED{n}"))) for n in (1, 2)]
    assert form in ("plain", "quoted") or len(events(taped)) >= len(stream(secret))


def test_the_items_of_a_list_are_not_taken_for_fragments(recorder, tmp_path):
    rows = [{"text": f"Article {n} tells a customer what to write after password:"} for n in range(99)]
    rows[1::2] = [{"text": "Chapter7b9c2 is about the return of damaged goods"}] * 49
    reply(recorder, 1, [listed := json.dumps(rows, indent=1).encode()])
    recorder.finish(0)
    assert body(tmp_path / "t", 1) == listed


def test_a_generator_of_fragments_and_what_is_made_of_them_replay(project):
    source = """
        import dejarun, json, os
        @dejarun.boundary
        def ask():
            text = f"It is {os.environ['OPENAI_API_KEY']} today"
            yield from ({"delta": text[at : at + 4]} for at in range(0, len(text), 4))
        for event in ask():
            print("data:", json.dumps(event), end="\\n\\n")
    """
    assert project.record(source).code == 0
    replayed = project.replay()
    said = "".join(event["delta"] for event in events(replayed.stdout.encode()))
    assert replayed.report["verdict"] == "reproduced" and said.startswith("It is sk-REDACTED")
    assert project.keys["OPENAI_API_KEY"][10:14] + '"' not in stored(project.tape)


GENERATING = """
import base64, hashlib, json, secrets, sqlite3, string, uuid
keys = [
    secrets.token_hex(24), "app_" + secrets.token_urlsafe(32), base64.b64encode(os.urandom(32)).decode(),
    str(uuid.uuid4()), uuid.uuid4().hex, secrets.token_hex(32)[:20], base64.b32encode(os.urandom(20)).decode(),
    "".join(secrets.choice(string.ascii_letters + string.digits + "!#") for _ in range(24)),
]
db = sqlite3.connect(":memory:")
db.execute("create table account (note, api_key)")
for key in keys:
    db.execute("insert into account (note) values (?)", [f"made {key} {hashlib.sha256(key.encode()).hexdigest()}"])
    db.execute("insert into account (api_key) values (?)", [key])
    db.execute("insert into account (note) values (?)", [hashlib.sha256(key.encode()).hexdigest()])
print([key for key, in db.execute("select api_key from account where note is null")] == keys, uuid.uuid4())
os.write(2, f"<{json.dumps(keys)}>".encode())
"""


def test_a_generated_key_is_another_in_a_replay(project, roundtrip):
    runs = roundtrip(SEND + GENERATING)
    then, now = (json.loads(run.stderr.split("<")[1].split(">")[0]) for run in runs)
    assert runs[1].stdout.startswith("True") and "a secret" not in runs[0].stderr
    for old, new in zip(then, now, strict=True):
        assert len(old) == len(new) and old[-12:] not in new and old[4:16] not in stored(project.tape)
    again = project.outside / "again.tape"
    assert project.replay("-o", again).code == 0
    assert (replayed := project.dejarun("replay", again)).stdout == runs[0].stdout and replayed.code == 0
