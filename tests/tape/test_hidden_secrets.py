"""Known secrets that reach a tape packed, wrapped, computed, drawn, in great numbers or at great length."""

import base64
import bz2
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
import textwrap
import zipfile
import zlib

import pytest
import zstandard

from dejarun._engine.paths import Paths
from dejarun._engine.record.recorder import Recorder
from dejarun._session.lifecycle import finish_recording
from dejarun._settings import Settings
from dejarun._store.search import Search
from dejarun._tape import reader
from dejarun._tape.records import Answer, Begin, Values
from dejarun._tape.writer import Writer, restore

S = "q7Zp2Lx9Vb4Nc8Rt5Wm1Hd6Ty3Ue0Ia"
SEND = """
import os, subprocess, sys, time, urllib.request
def ask(query="", **headers):
    urllib.request.urlopen(urllib.request.Request(os.environ["WORLD_URL"] + "/random" + query, headers=headers)).read()
def send(key): ask(Authorization=f"Bearer {key}")
"""


def holds(path, text):
    return Search(text).in_tape(reader.read(path))


@pytest.fixture
def recorder(tmp_path, redactor):
    return Recorder(Writer.create(tmp_path / "t", {}, redactor), Paths(str(tmp_path)), Settings(), redactor)


def stream(recorder, pieces, kind="http", request=None, ends=True):
    recorder.write(Begin(1, 0, kind, "GET", request or {"url": "/", "headers": [], "body": b""}, None, 0, True))
    for piece in pieces:
        recorder.write(Answer(1, "body", piece, None, 0), flush=True)
    if ends:
        recorder.write(Answer(1, "body", None, None, 0, None, True), flush=True)


def reveal(recorder, secret):
    recorder.write(Begin(2, 0, "http", "GET", {"url": "/", "headers": [["x-api-key", secret]]}, None, 0, True), True)


def taped(path):
    return [each.value for each in reader.read(path).records if type(each) is Answer and each.value]


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def zipped(data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("first", "nothing")
        archive.writestr("note", data)
    return file.getvalue()


def unzipped(data):
    return zipfile.ZipFile(io.BytesIO(data)).read("note")


def tarred(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("note")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def untarred(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.extractfile("note").read()


FORMS = {
    "zip": (zipped, unzipped),
    "stored zip": (lambda data: zipped(data, zipfile.ZIP_STORED), unzipped),
    "bzip2 zip": (lambda data: zipped(data, zipfile.ZIP_BZIP2), unzipped),
    "gzip": (gzip.compress, gzip.decompress),
    "zlib": (zlib.compress, zlib.decompress),
    "bz2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zstd": (zstandard.compress, zstandard.decompress),
    "tar": (tarred, untarred),
    "nested": (lambda data: zipped(gzip.compress(data)), lambda data: gzip.decompress(unzipped(data))),
    "zip in base64": (lambda data: base64.b64encode(zipped(data)), lambda data: unzipped(base64.b64decode(data))),
    "mime": (base64.encodebytes, base64.b64decode),
    "mime in json": (
        lambda data: json.dumps(base64.encodebytes(data).decode().replace("\n", "\r\n")).encode(),
        lambda data: base64.b64decode(json.loads(data)),
    ),
}


@pytest.mark.parametrize("known", ["before", "after"])
@pytest.mark.parametrize("size", [3, 90, 9000])
@pytest.mark.parametrize("form", FORMS)
def test_a_packed_secret_is_replaced_and_the_rest_still_opens(recorder, redactor, tmp_path, form, size, known):
    pack, unpack = FORMS[form]
    if known == "before":
        redactor.learn("SHOP_API_KEY", S)
    packed = pack(text := f"{'Dear all, ' * 10}it is {S}, as you asked. {'Regards. ' * 20}".encode())
    stream(recorder, cut(packed, size))
    reveal(recorder, S)
    recorder.finish(0)
    body = b"".join(taped(tmp_path / "t"))
    assert len(body) == len(packed) and unpack(body) == text.replace(S.encode(), redactor.data(S).encode())
    assert unpack(redactor.data({"value": packed})["value"]) == unpack(body) and redactor.data(body) == body


def test_an_archive_without_a_secret_is_untouched(redactor):
    packed = zipped(b"Dear all" * 99)
    assert redactor.data(packed) == packed and not redactor.traces.notes


def test_a_part_that_does_not_fit_is_left_out_and_said_so(recorder, redactor, tmp_path, capfd):
    redactor.learn("password", "a1" * 20)
    stream(recorder, [packed := zlib.compress(b"so it is " + b"a1" * 20, 9)])
    finish_recording(recorder, None, 0)
    assert taped(tmp_path / "t") == [bytes(len(packed))] and "left off the tape" in capfd.readouterr().err


def test_a_large_zip_file_replays_without_its_secret(project, roundtrip):
    key = project.keys["OPENAI_API_KEY"]
    (project.outside / "a.zip").write_bytes(zipped(random.Random(1).randbytes(600_000) + f" {key} ".encode()))
    runs = roundtrip("import zipfile\nfor _ in 1, 2: print(zipfile.ZipFile('../outside/a.zip').read('note')[-9:-9])")
    assert "an archive held a secret" in runs[0].stderr and not holds(project.tape, key)


KEYS = {
    "choices": "''.join(random.choices(string.ascii_letters + string.digits, k=32))",
    "choice": "'app_' + ''.join(random.choice(string.ascii_letters + string.digits) for _ in range(32))",
    "bits": "'%032x' % random.getrandbits(128)",
    "bytes": "random.randbytes(16).hex()",
    "own generator": "random.Random().randbytes(16).hex()",
    "salted digest": "hashlib.sha256(b'salt' + os.urandom(16)).hexdigest()",
    "digest of a float": "hashlib.md5(str(random.random()).encode()).hexdigest()",
}


@pytest.mark.parametrize("how", KEYS)
def test_a_key_made_from_draws_is_another_in_a_replay(project, roundtrip, how):
    other = "''.join(random.choices(string.ascii_lowercase, k=20))" if "choice" in how else "''"
    runs = roundtrip(f"""{SEND}
import hashlib, random, string, uuid
key = {KEYS[how]}
ask(f"?id={{uuid.uuid4()}}&n={{random.randint(1, 1000)}}&other=" + {other})
ask("?note=" + key)
send(key)
os.write(2, f"<{{key}}>".encode())
""")
    then, now = (run.stderr.split("<")[1].split(">")[0] for run in runs)
    assert then[-12:] not in now and not holds(project.tape, then) and "random draws" in runs[0].stderr


@pytest.mark.parametrize("secret", ["q7Zp2L", S])
def test_a_computed_secret_that_was_sent_earlier_goes_and_the_tape_replays(project, roundtrip, secret):
    roundtrip(f"""{SEND}
key, other = {secret[::-1]!r}[::-1], {secret[::-1]!r}[::-1] + "2"
ask("?note=" + key)
with open("../outside/kept", "w") as file: file.write(f"It is {{other}}.\\n")
send(key), send(other)
""")
    assert not holds(project.tape, secret)


def test_a_service_cleans_and_signs_again_the_tapes_that_it_closed(project):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from dejarun._tape.signing import signature_of

    key = Ed25519PrivateKey.generate().private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    project.write("key.pem", key.decode())
    project.write("pyproject.toml", '[tool.dejarun]\nsign_key = "key.pem"')
    source = """
        import glob
        shared = os.environ["SHOP"]
        def handle(n): send(shared) if n == 3 else ask()
        if __name__ == "__main__":
            handle(1)
            os.rename(glob.glob(".dejarun/*.tape")[0], "../outside/gone.tape")
            handle(2), handle(3)
    """
    project.write("worker.py", SEND + textwrap.dedent(source))
    env = project.live_env | {"SHOP": S}
    done = project.dejarun("record", "--each", "worker:handle", "--", sys.executable, "worker.py", env=env)
    assert reader.read(project.outside / "gone.tape").header["id"] in done.stderr.partition("Rotate")[0]
    tapes = list(project.path.glob(".dejarun/*.tape"))
    assert len(tapes) == 2
    for tape in tapes:
        assert not holds(tape, S) and signature_of(str(tape)) and tape.name not in done.stderr
        assert "reproduced" in (replayed := project.dejarun("replay", tape)).stderr, replayed.stderr


@pytest.mark.parametrize("events", [3, 12])
def test_a_stream_that_stops_anywhere_leaves_no_fragments(recorder, redactor, tmp_path, events):
    redactor.learn("SHOP_API_KEY", S)
    texts = ["It", " is ", *cut(S + " now", 3)[:events]]
    stream(recorder, [b"data: %b\n\n" % json.dumps({"delta": each}).encode() for each in texts], ends=False)
    assert not holds(tmp_path / "t", S[:6]) and holds(tmp_path / "t", "It is ")


def test_a_secret_that_ends_with_an_event(recorder, redactor, tmp_path):
    redactor.learn("SHOP_API_KEY", S)
    stream(recorder, [b"data: %b\n\n" % json.dumps({"delta": each}).encode() for each in ["It ", *cut(S, 3), " is"]])
    assert not holds(tmp_path / "t", S[:6]) and holds(tmp_path / "t", "It REDACTED")


def test_the_launcher_does_a_search_that_was_waiting_at_a_kill(project):
    (project.outside / "note").write_text(S)
    waits = "import dejarun._tape.late_secrets as late\nlate._ALLOWANCE = -99\nimport secrets\n"
    used = (
        "send(open('../outside/note').read())\nsend(key := secrets.token_hex(16))\nos.write(2, f'<{key}>'.encode())\n"
    )
    done = project.record(f"{SEND}{waits}{used}os.kill(os.getpid(), 9)")
    made, records = bytes.fromhex(done.stderr.split("<")[1].split(">")[0]), reader.read(project.tape).records
    assert not holds(project.tape, S) and not any(made in each.values for each in records if type(each) is Values)


def test_a_rewrite_in_place_that_is_cut_off_is_finished(recorder, tmp_path, monkeypatch):
    def killed(fd, size):
        (tmp_path / "t").write_bytes(b"")
        raise KeyboardInterrupt

    recorder.is_sealed, recorder._writer.spare = True, str(tmp_path / "spare")
    stream(recorder, [f"It is {S}.".encode()])
    monkeypatch.setattr("dejarun._tape.writer.ftruncate", killed)
    with pytest.raises(KeyboardInterrupt):
        reveal(recorder, S)
    restore(str(tmp_path / "t"), str(tmp_path / "spare"))
    assert taped(tmp_path / "t")[0].startswith(b"It is REDACTED")


def test_no_secret_is_forgotten(redactor):
    rng = random.Random(1)
    secrets = [rng.randbytes(12).hex() + "!" * (n % 2) for n in range(700)]
    for secret in secrets:
        redactor.data({"headers": [["x-api-key", secret]]})
    for n, secret in enumerate(secrets):
        assert secret[:20] not in redactor.data(f"{'so ' * (n % 8)}it is {secret} now")


def test_a_very_long_secret(recorder, tmp_path):
    secret = random.Random(1).randbytes(40_000).hex()
    stream(recorder, cut(json.dumps({"private_key": secret, "again": secret}).encode(), 9000))
    assert secret[-20:].encode() not in (body := b"".join(taped(tmp_path / "t"))) and len(json.loads(body)) == 2


@pytest.mark.parametrize("is_text", [True, False])
def test_a_secret_over_the_frames_of_a_websocket(recorder, redactor, tmp_path, is_text):
    redactor.learn("SHOP_API_KEY", S)

    def frames(secret):
        pieces = cut(f"It is {secret}.".encode(), 5)
        return [each + b"\n" if is_text else {"opcode": 2, "data": each, "final": True} for each in pieces]

    stream(recorder, frames(S), "socket", {"protocol": "websocket"})
    assert taped(tmp_path / "t") == frames(redactor.data(S))


def test_a_block_that_forks_takes_a_late_secret_off_its_tape(project):
    source = f"""{SEND}
import dejarun
@dejarun.boundary
def login(): return {S[::-1]!r}
with dejarun.record("a.tape"): send(login())
with dejarun.replay("a.tape", set={{1: {S[::-1]!r}[::-1]}}, output="b.tape"): send(login())
"""
    assert (done := project.python(source)).code == 0, done.stderr
    assert not holds(project.path / "b.tape", S) and reader.read(project.path / "b.tape").complete


def test_draws_stay_when_the_secret_is_an_input_or_a_signature(project, roundtrip):
    (project.outside / "note").write_text(S)
    runs = roundtrip(f"""{SEND}
import hashlib, random
ask("?order=" + "-".join(map(str, random.sample(range(50), 20))))
send(open("../outside/note").read()), send("{S[::-1]}")
ask("?signature=" + hashlib.sha256(b"order").hexdigest())
""")
    assert "random draws" not in runs[0].stderr


def test_what_is_too_large_to_search_is_left_off(recorder, redactor, tmp_path, monkeypatch):
    for module in ("unpacking", "streams"):
        monkeypatch.setattr(f"dejarun._redaction.{module}.MOST_PACKED", 1 << 20)
    redactor.learn("SHOP_API_KEY", S)
    bomb = gzip.compress(bytes(8 << 20) + S.encode())
    assert redactor.data(bomb) == bytes(len(bomb))
    assert "more than 1 MiB cannot be searched for secrets, so it is left off" in "".join(redactor.traces.notes)
    large = gzip.compress(random.Random(1).randbytes(3 << 19) + f" {S} ".encode() * 9)
    stream(recorder, cut(large, 1 << 18))
    assert b"".join(taped(tmp_path / "t")) == bytes(len(large))


def two_members(method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.txt", f"It is {S}, as it was.")
        archive.writestr("b.txt", "No secret")
    return file.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2])
def test_a_zip_member_is_searched_whatever_packed_it(redactor, method):
    redactor.learn("SHOP_API_KEY", S)
    with zipfile.ZipFile(io.BytesIO(redactor.data(two_members(method)))) as archive:
        assert archive.read("a.txt").decode() == f"It is {redactor.data(S)}, as it was."
        assert archive.read("b.txt") == b"No secret"


def test_a_zip_member_that_cannot_be_unpacked_is_left_off(redactor):
    deflate64 = bytearray(two_members(zipfile.ZIP_DEFLATED))
    deflate64[8], size = 9, deflate64[18]
    assert redactor.data(bytes(deflate64)) == deflate64[:35] + bytes(size) + deflate64[35 + size :]
    assert "unusual way cannot be searched" in "".join(redactor.traces.notes)


def test_a_secret_of_many_megabytes_in_a_stream(recorder, tmp_path):
    secret = random.Random(1).randbytes(5 << 20).hex()
    stream(recorder, cut(json.dumps({"private_key": secret, "again": secret}).encode(), 1 << 20))
    body = json.loads(b"".join(taped(tmp_path / "t")))
    assert {text.rstrip("x") for text in body.values()} == {"REDACTED1"}


@pytest.mark.parametrize("rest", ["", " now"])
@pytest.mark.parametrize("size", [2, 7, 30])
@pytest.mark.parametrize(("kind", "asked"), [("call", {}), ("socket", {"protocol": "websocket"})])
def test_items_that_stop_anywhere_leave_no_fragments(recorder, redactor, tmp_path, kind, asked, size, rest):
    redactor.learn("SHOP_API_KEY", S)
    text = S + rest if rest else S[:-2]
    stream(recorder, [{"delta": each} for each in ["It", " is ", *cut(text, size)]], kind, asked, ends=False)
    written = "".join(item["delta"] for item in taped(tmp_path / "t"))
    assert written == (f"It is {redactor.data(S)} now" if rest else "It is " + S[:2] * (size == 2))
