import gzip
import json

import pytest

from dejarun._analysis import Tape
from dejarun._cli import main
from dejarun._tape.records import Answer, Begin, Fact, Output, Values
from dejarun._values import values

ESCAPES = "\x1b[2J\x9b\r\u202e\ud800"


@pytest.fixture
def tape(write):
    body = gzip.compress(b'{"ok": true}')
    request = {"method": "POST", "url": "http://shop/a", "headers": [["a", ESCAPES]], "body": b"\xff"}
    records = [
        Begin(0, 0, "file", "stat cache", {}, None, 0, False),
        Begin(1, 0, "call", f"outer{ESCAPES}", {"args": values.dump((1, float("nan")))}, "a.py:1", 0, True),
        Begin(2, 1, "http", "POST shop/a", request, "a.py:2", 1_000_000, True, 1),
        Answer(2, "head", {"status": 200, "headers": [["content-encoding", "gzip"]]}, None, 0),
        Answer(2, "body", body[:9], None, 0),
        Answer(2, "body", body[9:], None, 0),
        Answer(2, "body", None, None, 2_000_000, None, True),
        Answer(1, "result", None, values.dump_error(ValueError(ESCAPES)), 0, None, True),
        Begin(3, 0, "process", "ls", {}, None, 0, True),
        Answer(3, "stdout", b"a\n", None, 0),
        Answer(3, "stdout", b"b\n", None, 0),
        Answer(3, "closed", None, None, 0, None, True),
        Begin(4, 0, "http", "POST shop/pay", request, None, 0, True),
        Values(0, "time", [1.5]),
        Fact("label", "ticket", "7"),
        Output(b"\x1b[31mhi\n"),
    ]
    return str(write(records, {"id": "run", "labels": {"env": ESCAPES}, "command": ["python", ESCAPES]}))


def test_json(tape, capsys):
    assert main(["show", tape, "--json", "--all"]) == 0
    shown = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    call, post, process, unanswered = shown["steps"]

    assert (shown["complete"], shown["exit_code"], shown["labels"]) == (False, None, {"env": ESCAPES, "ticket": "7"})
    assert (call["request"], call["error"]["type"], call["finish_order"]) == ({"args": [1, "nan"]}, "ValueError", 2)
    assert (post["n"], post["inside"], post["finish_order"]) == (2, 1, 1)
    assert post["ended"] == "1970-01-01T00:00:02.000000+00:00"
    assert post["request"]["body"] == {"base64": "/w=="}
    assert post["response"] == {"status": 200, "headers": [["content-encoding", "gzip"]], "body": {"ok": True}}
    assert (process["response"], process["partial"]) == ({"stdout": "a\nb\n"}, True)
    assert (unanswered["response"], unanswered["ended"], unanswered["answered"]) == (None, None, False)
    assert [step["name"] for step in shown["housekeeping"]] == ["stat cache"]
    assert shown["values"] == [{"lane": 0, "key": "time", "values": [1.5]}]
    assert Tape(tape).steps[1].response == post["response"]


@pytest.mark.parametrize("flags", [[], ["--all"], ["--step", "1"], ["--step", "2"], ["--json"]])
def test_escapes_never_reach_the_terminal(tape, capsys, flags):
    assert main(["show", tape, *flags]) == 0
    out = capsys.readouterr().out
    assert "[2J" in out
    assert out.replace("\n", "").isprintable()


def test_an_unfinished_run_says_so(tape, capsys):
    main(["show", tape])
    out = capsys.readouterr().out
    assert "incomplete" in out
    assert "sent, no answer seen" in next(line for line in out.splitlines() if "shop/pay" in line)
    assert "stat cache" not in out


def test_a_step_that_does_not_exist(tape, capfd):
    assert main(["show", tape, "--step", "0"]) == 2
    assert "steps are 1 to 4" in capfd.readouterr().err
