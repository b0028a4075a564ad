import io
import json
from argparse import Namespace

import pytest

import dejarun
from dejarun._analysis import Tape
from dejarun._boundaries.functions.tools.arguments import chosen, signature_of
from dejarun._cli import main
from dejarun._cli.render import run_text
from dejarun._cli.render.terminal import Terminal, width_of
from dejarun._providers import reading
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape.reader import Recording
from dejarun._tape.records import Answer, Begin, End
from dejarun._tape.writer import Writer
from dejarun._values import values


class Run:
    """Builds a tape's records. Each step takes a second."""

    def __init__(self):
        self.records = []

    def step(self, kind, name, request, answers, lane=0, start=None):
        at = len(self.records)
        time = (at if start is None else start) * 10**6
        self.records.append(Begin(at, lane, kind, name, request, "a.py:1", time, True))
        for place, (op, value) in enumerate(answers, 1):
            self.records.append(Answer(at, op, value, None, time + 10**6, None, place == len(answers)))

    def post(self, path, asked, reply, status=200, **where):
        request = {"method": "POST", "url": f"http://host{path}", "headers": [], "body": json.dumps(asked).encode()}
        answers = [("head", {"status": status, "headers": []}), ("body", json.dumps(reply).encode()), ("body", None)]
        self.step("http", f"POST host{path}", request, answers, **where)

    def chat(self, messages, message, **where):
        reply = {
            "model": "m-1",
            "choices": [{"message": message}],
            "usage": {"prompt_tokens": 5, "completion_tokens": 2},
        }
        self.post("/v1/chat/completions", {"model": "m", "messages": messages}, reply, **where)

    def tool(self, name, arguments, value):
        self.step("tool", name, {"name": name, "arguments": values.dump(arguments)}, [("result", values.dump(value))])

    @property
    def tape(self):
        return Tape(Recording("run.tape", {"id": "run", "format": 1}, [*self.records, End(0, 0)]))

    def shown(self, step=None, stream=None):
        tape, terminal = self.tape, Terminal(stream := stream or io.StringIO())
        for line in run_text.lines(tape, "last", step and tape.steps[step - 1], False, terminal):
            terminal.write(line)
        return stream.getvalue()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    return Run()


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def asks(*calls):
    wire = [{"id": id, "function": {"name": name, "arguments": json.dumps(given)}} for id, name, given in calls]
    return {"role": "assistant", "tool_calls": wire}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def test_recorded_calls_are_paired_and_the_rest_derived(run):
    reply = asks(("1", "pay", {"cents": "5"}), ("2", "pay", {"cents": 6}), ("3", "mail", {}), ("4", "srv_ls", {}))
    run.chat([user("go")], reply)
    run.tool("pay", {"cents": 6, "note": None}, "six")
    run.tool("pay", {"cents": 5.0, "note": None}, "five")
    run.tool("ls", {}, [])
    run.chat([user("go"), reply, result("3", "sent")], says("done"))

    tape = run.tape

    tools = [(step.n, step.call_id, step.derived, step.result) for step in tape.steps if step.kind == "tool"]
    assert tools == [(2, "3", True, "sent"), (3, "2", False, "six"), (4, "1", False, "five"), (5, "4", False, [])]
    assert [(d.step.n, len(d.tool_calls), d.text) for d in tape.decisions] == [(1, 4, ""), (6, 0, "done")]


def test_a_reused_id_gets_the_result_of_its_own_turn_and_conversation(run):
    poll = asks(("call_0", "poll", {}))
    run.chat([user("a")], poll)
    run.chat([user("b")], poll)
    run.chat([user("b"), poll, result("call_0", "b1")], says("ok"))
    run.chat(history := [user("a"), poll, result("call_0", "a1")], poll)
    run.chat([*history, poll, result("call_0", "a2")], poll)

    tools = [step for step in run.tape.steps if step.kind == "tool"]
    assert [step.result for step in tools] == ["a1", "b1", "a2", None]
    assert not tools[-1].answered


def test_an_mcp_request_nests_in_its_derived_step(run):
    run.chat([user("go")], asks(("1", "wiki_ask", {"q": 1})))
    run.post("/mcp", {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "ask", "arguments": {"q": 1}}}, {})

    assert [(step.kind, step.inside) for step in run.tape.steps] == [("model", None), ("tool", None), ("http", 2)]


def test_turns_that_the_provider_keeps_are_resolved(run):
    for turn in range(3):
        asked = {"model": "m", "instructions": f"s{turn}", "input": f"q{turn}", "previous_response_id": f"r{turn - 1}"}
        output = [{"type": "message", "content": [{"type": "output_text", "text": f"a{turn}"}]}]
        run.post("/v1/responses", asked, {"id": f"r{turn}", "object": "response", "output": output})

    first, _, last = run.tape.steps

    assert [message["content"] for message in last.messages] == ["s2", "q0", "a0", "q1", "a1", "q2"]
    assert "r-1, which is not on this tape" in first.to_json()["warning"]


def test_loading_parses_no_prompt(run, monkeypatch):
    run.chat([user("go")], asks(("1", "f", {})))
    monkeypatch.setattr(reading, "read_prompt", pytest.fail)

    assert [step.kind for step in run.tape.steps] == ["model", "tool"]


def test_retries_are_marked_and_decide_nothing(run):
    for status in (429, 500):
        run.post("/v1/chat/completions", {"model": "m", "messages": [user("go")]}, {"error": "busy"}, status)
    run.chat([user("go")], says("a"))
    run.chat([user("go")], says("b"))

    assert [step.retry_of for step in run.tape.steps] == [None, 1, 1, None]
    assert [decision.text for decision in run.tape.decisions] == ["a", "b"]
    assert "4 model · 2 failed · 2 retried\nTokens: 10 in, 4 out" in run.shown()


def test_an_unreadable_reply_stays_http_with_a_warning(run, tmp_path, capsys):
    run.post("/v1/chat/completions", {"model": "m", "messages": []}, {"novel": 1})
    writer = Writer.create(tmp_path / "a.tape", {"id": "run"}, Redactor(Settings()))
    for record in run.records:
        writer.append(record)
    writer.close()

    assert main(["show", str(tmp_path / "a.tape"), "--json"]) == 0

    out, err = capsys.readouterr()
    [step] = json.loads(out)["steps"]
    assert (step["kind"], step["response"]["body"]) == ("http", {"novel": 1})
    assert f"step 1: {step['warning']}" in err


def test_the_timeline_tells_what_each_prompt_gained_and_lost(run):
    run.chat([user("one"), user("two")], says("fine"))
    run.chat([user("elsewhere")], says("other"))
    run.chat([user("two"), says("fine"), user("three")], says("done"))

    last = run.shown().split(" 3  model")[1].split("\n\n")[0]

    assert [" ".join(line.split()) for line in last.splitlines()[1:]] == ["- user one", "+ user three", "← says done"]
    assert "Dropped since step 1\n- user\n    one" in run.shown(3)


def test_lanes_are_drawn_where_they_overlap(run):
    run.chat([user("a")], says("a"), lane=1, start=0)
    assert "●" not in run.shown()
    run.chat([user("b")], says("b"), lane=2, start=0)
    assert " 2 │● model" in run.shown()


@pytest.mark.parametrize("columns", [40, 72, 200])
def test_rows_fit_the_terminal(run, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    run.chat([user("東京 " * 200)], asks(("1", "f" * 60, {"x": "y" * 300})))

    assert max(width_of([line]) for line in run.shown().split("\n\n")[1].splitlines()) <= columns


@pytest.mark.parametrize(("tty", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)])
def test_colour(run, monkeypatch, tty, no_color, coloured):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    run.chat([user("\x1b[2J")], says("a"))
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: tty})()

    shown = run.shown(stream=stream)

    assert ("\x1b[" in shown, "\x1b[2J" in shown) == (coloured, False)


def test_an_anthropic_thread_is_resolved_with_its_system_prompt_and_tools():
    run = Run()
    begins = {"thread": {"type": "create"}, "system": "Be brief.", "tools": [{"name": "f"}]}
    for n, fields in enumerate([begins, *({"thread": {"previous_message_id": f"msg{n}"}} for n in range(2))]):
        asked = {"model": "m", "messages": [{"role": "user", "content": f"q{n}"}]} | fields
        run.post(
            "/v1/messages", asked, {"id": f"msg{n}", "role": "assistant", "content": [{"type": "text", "text": "a"}]}
        )
    first, _, last = run.tape.steps
    assert [message["content"] for message in last.messages] == ["Be brief.", "q0", "a", "q1", "a", "q2"]
    assert (last.tools, last.params) == (first.tools, {})


def test_a_shared_object_is_shown_in_each_place_within_bounds():
    run, shared, loop, wide = Run(), Namespace(x=1), Namespace(), Namespace()
    loop.me = loop
    for _ in range(25):
        wide = Namespace(a=wide, b=wide)
    for value in ([shared, shared], loop, wide):
        run.tool("f", {}, value)
    twice, itself, huge = (step.result for step in run.tape.steps)
    assert twice == [{"x": 1}, {"x": 1}]
    assert itself == {"me": "<the same object as before>"}
    assert len(json.dumps(huge)) < 10**7


def test_arguments_have_the_names_that_the_model_used():
    def find(q, limit, connection): ...

    run = Run()
    calls = [{"id": q, "function": {"name": "find", "arguments": {"query": q, "limit": 2}}} for q in "ab"]
    run.chat([], {"tool_calls": calls})
    for q in "ba":
        run.tool("find", chosen(signature_of(find), ("query", "limit"), (q, 2, object()), {}), None)
    assert [(s.call_id, s.arguments) for s in run.tape.steps[1:]] == [(q, {"query": q, "limit": 2}) for q in "ba"]


def test_an_mcp_request_nests_under_the_call_in_progress():
    run = Run()
    run.tool("book", {"room": 1}, "done")
    for start in (0, 5):
        run.post(
            "/mcp", {"method": "tools/call", "params": {"name": "book", "arguments": {"room": 1}}}, {}, start=start
        )
    assert [step.inside for step in run.tape.steps] == [None, 1, None]


def test_a_tool_that_wrote_nothing_is_no_change_against_an_imported_run():
    run = Run()
    run.tool("ponder", {"about": 1}, 2)
    imported = Tape(Recording("b.tape", {"id": "b", "format": 1, "imported": {}}, [*run.records, End(0, 0)]))
    assert dejarun.diff(run.tape, imported, level="outcome").same
