"""Pieces that the writer searches together, and pieces that a replay keeps on the disk."""

import gc
import random
import re

import pytest
from support.world import Reply

from dejarun._redaction import scanner
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape import reader, spilling
from dejarun._tape.pieces import Pieces
from dejarun._tape.records import Answer, Begin, Values
from dejarun._tape.writer import Writer

KEY = b"sk-" + b"Ab3dE6gH9jK2mN5p" * 2


@pytest.mark.parametrize("seed", range(20))
def test_pieces_keep_their_lengths_and_order_and_lose_their_keys(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(spilling, "_KEPT", 2000)
    monkeypatch.setattr(spilling, "_SMALLEST", 10)
    rng, path = random.Random(seed), tmp_path / "run.tape"
    writer = Writer.create(path, {}, Redactor(Settings()))
    bodies = [b" ".join(rng.choice([KEY, b"data:\n", b"word " * 40]) for _ in range(200)) for _ in range(2)]
    for id in (0, 1):
        writer.append(Begin(id, 0, "http", "GET /", {}, None, 0, True))
    written, left, id = [], list(bodies), 0
    while left[id] or left[id := 1 - id]:
        size = rng.randint(1, 200)
        written.append(Answer(id, "body", left[id][:size], None, len(written), rng.choice([None] * 5 + [[0, 1, 0]])))
        if rng.random() < 0.5 or not writer.defer(written[-1]):
            writer.append(written[-1], flush=rng.random() < 0.1)
        left[id], id = left[id][size:], id ^ (rng.random() < 0.1)
    writer.close()

    for spill in (None, str(tmp_path)):
        read = [each for each in reader.read(path, spill=spill).records if isinstance(each, Answer)]
        assert [(a.id, len(a.value), a[3:]) for a in read] == [(a.id, len(a.value), a[3:]) for a in written]
        assert spill or not any(type(each) is spilling.Spilled for each in read)
        for id, body in enumerate(bodies):
            words = zip(b"".join(a.value for a in read if a.id == id).split(b" "), body.split(b" "), strict=True)
            assert all((now == was) == (was != KEY) for now, was in words)
    assert list(tmp_path.iterdir()) == [path]


def test_a_replay_keeps_long_bodies_and_rows_of_pieces_on_the_disk(tmp_path, monkeypatch, write):
    monkeypatch.setattr(spilling, "_KEPT", 0)
    pieces = [Answer(0, "body", b"data: %d\n" % n, None, n) for n in range(500)]
    long = Answer(1, "body", b"word " * 500 + b"\n", None, 600)
    begins = [Begin(id, 0, "http", "GET /", {}, None, 0, True) for id in (0, 1)]
    recording = reader.read(write([*begins, *pieces, long], flush=False), spill=str(tmp_path))
    row, spilled = recording.packed[2:]
    assert type(row) is Pieces and callable(row.data) and recording.records[2:-1] == pieces
    assert type(spilled) is spilling.Spilled and spilled.value == long.value


def test_a_replay_keeps_all_but_its_first_rows_and_reads_on_the_disk(tmp_path, monkeypatch, write):
    monkeypatch.setattr(spilling, "_KEPT_ITEMS", 200)
    reads = [Values(0, "bits70 - a b c", [n << 63 for n in range(at, at + 100)]) for at in (0, 100)]
    pages = [
        Answer(0, "rows", {"rows": [[n, f"text {at}", b"\0", None] for n in range(100)]}, None, at) for at in (0, 1)
    ]
    records = [Begin(0, 0, "db", "select", {}, None, 0, True), reads[0], pages[0], reads[1], pages[1]]
    read = reader.read(write(records, flush=False), spill=str(tmp_path)).records
    assert read[:3] == records[:3] and callable(read[3][2]) and callable(read[4][2])
    assert (read[3].values, read[4].value) == (reads[1].values, pages[1].value)


@pytest.mark.parametrize("seed", range(10))
def test_every_long_run_is_found_in_binary_data(seed):
    rng = random.Random(seed)
    runs = [bytes(rng.choices(scanner.KEY_BYTES, k=rng.randint(14, 19))) for _ in range(100)]
    data = runs[0] + b"\0" + rng.randbytes(5000) + b"".join(rng.randbytes(rng.randint(1, 4)) + run for run in runs)
    expected = [found.span() for found in re.finditer(rb"[\w+/=.%-]{16,}", data)]
    assert list(scanner._spans_of_runs(data)) == expected


def test_a_key_deep_in_a_download_is_hidden_and_the_rest_is_kept(tmp_path):
    rng, path = random.Random(0), tmp_path / "run.tape"
    body = b"".join(rng.randbytes(rng.randint(1, 200_000)) + b"\0" + KEY + b"\0" for _ in range(60))
    writer = Writer.create(path, {}, Redactor(Settings()))
    writer.append(Begin(0, 0, "http", "GET /", {}, None, 0, True))
    for at in range(0, len(body), 50_000):
        if not writer.defer(piece := Answer(0, "body", body[at : at + 50_000], None, at)):
            writer.append(piece, flush=False)
    writer.close()
    read = b"".join(each.value for each in reader.read(path).records[1:])
    assert read == body.replace(KEY, b"sk-REDACTED1".ljust(len(KEY), b"x"))


@pytest.mark.parametrize("seed", range(40))
def test_skipping_what_events_repeat_hides_no_secret(monkeypatch, seed):
    rng = random.Random(seed)
    secrets = [KEY, b"x/" + KEY, b"%20" + KEY, b"\\n" + KEY, b"password=Tr0ub4dor-3x", b"https://ann:s3cr3t-pw@db/x"]
    secrets += [b"Bearer " + KEY[3:], b'","api_key":"' + KEY[3:]]
    frame = b'data: {"id":"%b","object":"chat.completion.chunk","delta":{"content":"%%b"},"finish_reason":null}\n\n'
    frame %= KEY if seed % 10 == 0 else b"chatcmpl-1"
    texts = [rng.choice([b"a", b"word", b"", b'\\"']) + b"%d" % n for n in range(100)]
    texts[rng.randrange(100)] = secrets[seed % len(secrets)]
    events = b"".join(frame % text for text in texts)
    assert len(scanner._without_repeats(events)) < len(events) / 2
    redacted = Redactor(Settings()).settled(events, 0, True)
    monkeypatch.setattr(scanner, "_without_repeats", lambda text: text)
    assert events != redacted == Redactor(Settings()).settled(events, 0, True)


@pytest.mark.parametrize("filler", [b"0.12345678901234567, ", b"\0\xff\n", b"some words "])
@pytest.mark.parametrize("secret", [KEY, b"PASSWORD=Tr0ub4dor-3x", b"https://ann:s3cr3t-pw@db/x", b'"pin2": "a1b2c3"'])
def test_a_secret_is_found_among_much_else(filler, secret):
    def redacted(count):
        return Redactor(Settings(redact_names=("pin2",))).data(filler * count + b" " + secret + b"\n" + filler * count)

    assert secret not in redacted(1) and redacted(1) in redacted(2000)


def test_a_long_download_replays(roundtrip, world):
    world.route("/big", lambda request: Reply(random.Random(0).randbytes(6 << 20)))
    roundtrip("""
        import hashlib, os, tempfile, urllib.request
        print(hashlib.sha256(urllib.request.urlopen(os.environ["WORLD_URL"] + "/big").read()).hexdigest())
        print(tempfile.gettempdir())
    """)


def test_reading_many_tapes_keeps_none_in_memory(tmp_path):
    writer = Writer.create(path := tmp_path / "run.tape", {}, Redactor(Settings()))
    writer.append(Begin(0, 0, "http", "GET /", {}, None, 0, True))
    writer.close()

    def alive():
        assert len(reader.read(path).records) == 1
        gc.collect()
        return sum(type(each).__module__ == reader.__name__ for each in gc.get_objects())

    assert alive() == alive()
