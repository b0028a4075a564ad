"""Pieces that the writer searches together, and pieces that a replay keeps on the disk."""

import gc
import random

import pytest
from support.world import Reply

from dejarun._settings import Settings
from dejarun._tape import _spilling, reader
from dejarun._tape.records import Answer, Begin
from dejarun._tape.redaction import Redactor
from dejarun._tape.writer import Writer

KEY = b"sk-" + b"Ab3dE6gH9jK2mN5p" * 2


@pytest.mark.parametrize("seed", range(20))
def test_pieces_keep_their_lengths_and_order_and_lose_their_keys(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_spilling, "_KEPT", 2000)
    monkeypatch.setattr(_spilling, "_SMALLEST", 10)
    rng, path = random.Random(seed), tmp_path / "run.tape"
    writer = Writer.create(path, {}, Redactor(Settings()))
    bodies = [b" ".join(rng.choice([KEY, b"data:\n", b"word " * 40]) for _ in range(200)) for _ in range(2)]
    for id in (0, 1):
        writer.append(Begin(id, 0, "http", "GET /", {}, None, 0, True))
    written, left, id = [], list(bodies), 0
    while left[id] or left[id := 1 - id]:
        size = rng.randint(1, 200)
        written.append(Answer(id, "body", left[id][:size], None, len(written)))
        writer.append(written[-1], flush=rng.random() < 0.05)
        left[id], id = left[id][size:], id ^ (rng.random() < 0.1)
    writer.close()

    for spill in (None, str(tmp_path)):
        read = [each for each in reader.read(path, spill=spill).records if isinstance(each, Answer)]
        assert [(a.id, a.time, len(a.value)) for a in read] == [(a.id, a.time, len(a.value)) for a in written]
        assert any(type(each) is _spilling.Spilled for each in read) == bool(spill)
        for id, body in enumerate(bodies):
            words = zip(b"".join(a.value for a in read if a.id == id).split(b" "), body.split(b" "), strict=True)
            assert all((now == was) == (was != KEY) for now, was in words)
    assert list(tmp_path.iterdir()) == [path]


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
