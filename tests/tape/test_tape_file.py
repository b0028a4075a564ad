import json
import os
import random
import re
import signal
import threading

import msgpack
import pytest
import zstandard

from dejarun._errors import TapeError
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape import framing, header, reader, writer
from dejarun._tape.encoding import build_frame
from dejarun._tape.records import Answer, Begin, End, Fact, LaneStart, Output, Sent, Turn, Values
from dejarun._tape.writer import Writer


def some_data(rng, depth=0):
    makers = [
        lambda: rng.choice([None, True, False, 0.5, -1, "", "é\ud800"]),
        lambda: rng.randrange(-(10 ** rng.randrange(40)), 10 ** rng.randrange(40)),
        lambda: rng.randbytes(rng.randrange(30)),
        lambda: [some_data(rng, depth + 1) for _ in range(rng.randrange(4))],
        lambda: {f"k{n}": some_data(rng, depth + 1) for n in range(rng.randrange(4))},
    ]
    return rng.choice(makers[: 5 if depth < 3 else 3])()


def some_records(rng, count):
    records, body = [], rng.randbytes(600)
    for n in range(count):
        time = rng.randrange(2**51)
        cut = rng.randrange(len(body))
        body = body[:cut] + rng.randbytes(rng.randrange(40)) + body[cut + rng.randrange(20) :]
        records += rng.sample(
            [
                LaneStart(n, 0, "task", 1),
                Begin(n, 0, "http", "POST /", {"body": body, "x": some_data(rng)}, "a.py:1", time, True),
                Answer(n, "result", some_data(rng), None, time, [0, 1, 0], rng.random() < 0.5),
                Sent(n, "stdin", some_data(rng), time),
                Turn(0, "lock", some_data(rng)),
                Values(None, "time", [some_data(rng), 1.5]),
                Fact("package", "p", some_data(rng)),
                Output(rng.randbytes(9)),
            ],
            4,
        )
    return [*records, End(3, 5)]


def whole(recording):
    return [r._replace(request=recording.request(r)) if isinstance(r, Begin) else r for r in recording.records]


@pytest.mark.parametrize("seed", range(10))
def test_records_round_trip(write, seed):
    records = some_records(random.Random(seed), 60)
    recording = reader.read(write(records, flush=seed % 2))
    assert whole(recording) == records
    assert recording.complete
    assert recording.header == {"format": 1, "min_reader": 1, "id": "run"}


def test_a_tape_cut_at_any_byte_opens_as_incomplete_and_resumes(write, redactor):
    records = [r for r in some_records(random.Random(1), 5) if not isinstance(r, Output | Sent | Answer)]
    header_size = write([]).stat().st_size
    path = write(records)
    content, counts = path.read_bytes(), set()
    for size in range(len(content)):
        path.unlink()  # rewriting a file in place makes some file systems wait for the disk
        path.write_bytes(content[:size])
        if size < header_size:
            with pytest.raises(TapeError, match=r"empty|cut short"):
                reader.read(path)
            continue
        recording = reader.read(path)
        kept = whole(recording)
        assert not recording.complete
        assert kept == records[: len(kept)]
        counts.add(len(kept))
        resumed = Writer.resume(path, redactor)
        resumed.append(End(-9, 77))
        resumed.close()
        assert whole(reader.read(path)) == [*kept, End(-9, 77)]
    assert counts == set(range(len(records)))


def test_any_flipped_byte_is_refused_with_its_place(write):
    rng = random.Random(2)
    path = write(some_records(rng, 4))
    content = path.read_bytes()
    for at in range(len(content)):
        path.unlink()  # rewriting a file in place makes some file systems wait for the disk
        path.write_bytes(content[:at] + bytes([content[at] ^ rng.randrange(1, 256)]) + content[at + 1 :])
        with pytest.raises(TapeError, match="damaged at byte") as caught:
            reader.read(path)
        assert 0 <= at - int(re.search(r"byte (\d+)", str(caught.value))[1]) < 900


def handmade(path, content=None, min_reader=1):
    frame, link = build_frame(framing.FIRST_LINK, 0, msgpack.packb({"format": 7, "min_reader": min_reader}))
    if content is not None:
        frame += build_frame(link, framing.NEW_STREAM, zstandard.compress(content))[0]
    path.write_bytes(framing.MAGIC + frame)
    return path


def test_files_that_are_no_tape_get_a_clear_message(tmp_path):
    (tmp_path / "foreign").write_text('{"interactions": []}')
    cases = {
        tmp_path / "missing": "does not exist",
        tmp_path: "is a folder",
        tmp_path / "foreign": "not a dejarun tape",
        handmade(tmp_path / "newer", min_reader=2): "Upgrade dejarun",
    }
    for path, message in cases.items():
        for read in (reader.read, header.read_header):
            with pytest.raises(TapeError, match=message):
                read(path)


@pytest.mark.parametrize(
    "content",
    [bytes(3 << 20), b"\x91" * 5000, b"\xc1", msgpack.packb([1, "x"]), msgpack.packb([9, 2, 0, "body", b"x"])],
    ids=["too large", "too deep", "not msgpack", "wrong fields", "nothing owed"],
)
def test_malformed_content_is_damage(tmp_path, content):
    with pytest.raises(TapeError, match="damaged at byte"):
        reader.read(handmade(tmp_path / "t", content))


@pytest.mark.parametrize(
    "fields",
    [
        (b"ab", [1], [0]),
        (b"ab", [2, 0], [0, 0]),
        (b"ab", [1, 1], [0]),
        (b"ab", [3, -1], [0, 0]),
        ("ab", [2], [0]),
        (b"", [], []),
        (b"ab", [2]),
    ],
)
def test_pieces_that_do_not_add_up_are_damage(tmp_path, fields):
    with pytest.raises(TapeError, match="damaged at byte"):
        reader.read(handmade(tmp_path / "t", msgpack.packb([11, 1, *fields])))


def test_a_tape_is_resumed_from_its_known_end_only_if_it_still_ends_there(tmp_path, redactor):
    first = Writer.create(tmp_path / "t", {}, redactor)
    first.close()
    for n in range(2):
        resumed = Writer.resume(first.path, redactor, first.end)
        resumed.append(Turn(n, "lock"))
        resumed.close()
    assert reader.read(first.path).records == [Turn(0, "lock"), Turn(1, "lock")]


def test_what_a_later_format_adds_is_skipped(tmp_path):
    path = handmade(tmp_path / "t", msgpack.packb([40, "new"]) + msgpack.packb([8, 0, 1, "new"]))
    assert reader.read(path).records == [End(0, 1)]


def test_only_the_owner_can_read_a_tape(tmp_path, write):
    (tmp_path / "0.tape").touch(0o644)
    assert write([]).stat().st_mode & 0o777 == 0o600


def test_a_record_larger_than_a_frame(write):
    records = [Answer(1, "result", random.Random(0).randbytes(5 << 20), None, 1, None, True)]
    assert reader.read(write(records)).records == records


def test_interleaved_conversations_store_each_turn_once(write):
    rng = random.Random(3)
    histories = [["system " * 200] for _ in range(6)]
    records = []
    for n in range(600):
        history = rng.choice(histories)
        history.append(rng.randbytes(300).hex(" "))
        records.append(
            Begin(n, 0, "http", "chat", {"body": json.dumps({"m": history, "n": 1}).encode()}, None, n, True)
        )
    recording = reader.read(write(records))
    bodies = [record.request["body"] for record in recording.records]
    assert sum(len(getattr(body, "middle", body)) for body in bodies) < 600 * 1000
    for n in rng.sample(range(600), 100):
        assert recording.request(recording.records[n]) == records[n].request
    for begin, written in zip(recording.records, records, strict=True):
        body = written.request["body"]
        at = rng.choice([0, -1, -100, rng.randrange(len(body))]) % len(body)
        assert not recording.has_body(begin, body[:at] + b"\0" + body[at + 1 :])
        assert not recording.has_body(begin, body + body[-1:])
        assert recording.has_body(begin, body)


def test_threads_and_signal_handlers_lose_no_record(tmp_path, redactor, monkeypatch):
    tape = Writer.create(tmp_path / "t", {}, redactor)
    threads = [threading.Thread(target=lambda n=n: [tape.append(Turn(n, "k", i)) for i in range(300)]) for n in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    def interrupted_write(fd, data):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return os.write(fd, data)

    previous = signal.signal(signal.SIGUSR1, lambda *_: tape.append(Turn(3, "handler")))
    monkeypatch.setattr(writer, "write", interrupted_write)
    tape.append(Turn(3, "main"))
    signal.signal(signal.SIGUSR1, previous)

    records = reader.read(tape.path).records
    tape.close()
    assert [[r.value for r in records if r.lane == n] for n in (1, 2)] == [list(range(300))] * 2
    assert records[-2:] == [Turn(3, "main"), Turn(3, "handler")]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_write_that_stops_halfway_is_repeated(tmp_path, redactor, monkeypatch, error):
    def half(fd, data):
        monkeypatch.undo()
        os.write(fd, data[:7])
        raise error

    tape = Writer.create(tmp_path / "t", {}, redactor)
    tape.append(Sent(1, "a", "first", 10))
    monkeypatch.setattr(writer, "write", half)
    with pytest.raises(error):
        tape.append(Sent(1, "a", "second", 20))
    tape.append(End(0, 30))
    tape.close()
    assert reader.read(tape.path).records == [Sent(1, "a", "first", 10), Sent(1, "a", "second", 20), End(0, 30)]


def test_a_reused_descriptor_is_never_written_to(tmp_path, redactor):
    tape = Writer.create(tmp_path / "t", {}, redactor)
    with open(tmp_path / "other", "wb") as other:
        taken = os.dup2(other.fileno(), tape._fd)
    with pytest.raises(OSError, match="closed the tape"):
        tape.append(End(0, 1))
    os.close(taken)
    assert (tmp_path / "other").read_bytes() == b""


def test_compression_comes_back_after_bytes_that_do_not_shrink(tmp_path):
    rng = random.Random(4)
    pieces = [rng.randbytes(1 << 20) for _ in range(6)] + [b"A line of text.\n" * 50_000] * 2
    tape = Writer.create(tmp_path / "big.tape", {}, Redactor(Settings()))
    for n, piece in enumerate(pieces):
        tape.append(Fact("big", str(n), piece))
    tape.close()
    assert list(reader.read(tmp_path / "big.tape").facts["big"].values()) == pieces
    assert tape.size < 6.01 * (1 << 20)
