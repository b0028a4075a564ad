"""The three levels, on tapes that are written here."""

import itertools
import json
import random

import pytest

import dejarun
from dejarun._analysis.diff import LEVELS, compare
from dejarun._cli import main
from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape.records import Answer, Begin, End, Fact, Output
from dejarun._tape.writer import Writer

SERIAL = itertools.count(1)
PROSE = "The customer has waited for a long time, and so deserves {}."


class Run:
    def __init__(self, folder, **header):
        self.path, self.header, self.records = folder / f"{next(SERIAL)}.tape", header, []

    def step(self, kind, name, request, *answers, lane=0, inside=None):
        id = next(SERIAL)
        self.records.append(Begin(id, lane, kind, name, request, None, next(SERIAL), True, inside))
        answers = answers or [("result", None)]
        for at, (op, value) in enumerate(answers, 1):
            self.records.append(Answer(id, op, value, None, next(SERIAL), last=at == len(answers)))
        return id

    def http(self, method, url, body=None, reply=None, status=200, headers=(), **where):
        request = {"method": method, "url": url, "headers": list(headers), "body": json.dumps(body).encode()}
        head = {"status": status, "headers": [["content-type", "application/json"], ["date", str(next(SERIAL))]]}
        answers = ("head", head), ("body", json.dumps(reply).encode()), ("body", None)
        return self.step("http", f"{method} {url}", request, *answers, **where)

    def tool(self, name, **arguments):
        return self.step("tool", name, {"name": name, "arguments": arguments})

    def chat(self, *replies, task="Refund it.", system="Be kind.", result="ok", model="m-1", lane=0, ids=None, **more):
        """Yields after each turn. A reply is text, a call as `(name, arguments)`, or a list of calls."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        for reply in replies:
            calls = [] if isinstance(reply, str) else [reply] if isinstance(reply, tuple) else reply
            message = {"role": "assistant", "content": None if calls else reply}
            message["tool_calls"] = [
                {"id": ids or f"call_{next(SERIAL):012}", "function": {"name": name, "arguments": json.dumps(given)}}
                for name, given in calls
            ]
            answer = {"model": model, "created": next(SERIAL), "choices": [{"message": message}]}
            body = {"model": "m", "messages": messages, **more}
            self.http("POST", "http://model.test/v1/chat/completions", body, answer, lane=lane)
            results = [{"role": "tool", "tool_call_id": c["id"], "content": result} for c in message["tool_calls"]]
            messages += [message, *(results or [{"role": "user", "content": "Go on."}])]
            yield True

    def says(self, *replies, **how):
        list(self.chat(*replies, **how))
        return self

    def end(self, code=0, stdout="", raises=None):
        writer = Writer.create(self.path, {"id": "run", **self.header}, Redactor(Settings()))
        ending = [Output(stdout.encode())] * bool(stdout) + [End(code, next(SERIAL))] * (code is not None)
        raised = [Fact("outcome", "exception", {"type": raises, "message": str(next(SERIAL))})] * bool(raises)
        for record in self.records + raised + ending:
            writer.append(record, False)
        writer.close()
        return dejarun.open(self.path)


@pytest.fixture
def run(tmp_path):
    return lambda **header: Run(tmp_path, **header)


def summaries(a, b, level="decision", volatile=()):
    return [change.summary for change in compare(a, b, level, volatile).changes]


LOOK, STOCK, REFUND = ("look", {"id": 1}), ("check_stock", {"sku": "a"}), ("refund", {"id": 1, "amount": 5})
MORE = ("refund", {"id": 1, "amount": 50})


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([[STOCK, LOOK], ("refund", {"amount": 5.0, "id": 1}), "All done!"], []),
        ([LOOK, REFUND, "Done."], ["now skips check_stock"]),
        ([[LOOK, STOCK], MORE, "Done."], ["calls refund with another amount"]),
        ([[LOOK, STOCK], ("refund", {"id": True, "amount": 5}), "Done."], ["calls refund with another id"]),
        ([[LOOK, STOCK], ("ask", {}), REFUND, "Done."], ["now also calls ask"]),
        ([[LOOK, STOCK], ("deny", {}), "Done."], ["calls deny instead of refund"]),
        ([[LOOK, STOCK], "Done."], ["now skips refund"]),
        ([[LOOK, STOCK, STOCK], REFUND, "Done."], ["now also calls check_stock"]),
        ([[LOOK, STOCK], "Sure?", REFUND, "Done."], ["gives one more answer"]),
        ([REFUND, [LOOK, STOCK], "Done."], ["calls check_stock and look at another point"]),
    ],
)
def test_decisions(run, replies, expected):
    assert summaries(run().says([LOOK, STOCK], REFUND, "Done.").end(), run().says(*replies).end()) == expected


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({}, "the model sampled differently"),
        ({"system": "Be curt."}, 'system prompt: "Be kind." -> "Be curt."'),
        ({"result": "late"}, 'result of look: "ok" -> "late"'),
        ({"model": "m-2"}, "model snapshot: m-1 -> m-2"),
        ({"temperature": 1}, "parameters: temperature: (absent) -> 1"),
        ({"tools": [{"type": "function", "function": {"name": "deny"}}]}, "tools now offered: deny"),
    ],
)
def test_the_report_leads_with_the_decision_and_its_cause(run, how, cause):
    diff = compare(run().says(LOOK, REFUND, "Done.").end(), run().says(LOOK, MORE, "Done.", **how).end(), "decision")
    assert diff.to_json()["first"] == {"a": 3, "b": 3}
    assert "amount: 5 -> 50" in str(diff)
    assert cause in diff.cause[-1]
    assert len(diff.cause) == 1 + bool(how)


@pytest.mark.parametrize("same_task", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_the_order_of_concurrent_conversations_is_no_change(run, seed, same_task):
    rng = random.Random(seed)
    scripts = [[("look", {"id": rng.randrange(3)}) for _ in range(rng.randint(1, 4))] + ["Done."] for _ in range(4)]

    def interleaved():
        tape = run()
        lanes = rng.sample(range(1, 5), 4)
        chats = [tape.chat(*s, task="Go" if same_task else f"Task {n}", lane=lanes[n]) for n, s in enumerate(scripts)]
        while chats:
            if not next(chat := rng.choice(chats), False):
                chats.remove(chat)
        return tape.end()

    a = interleaved()
    assert compare(a, interleaved(), "decision").same
    scripts[2].insert(1, STOCK)
    assert summaries(a, interleaved()) == ["now also calls check_stock"]


def test_answers_swapped_between_conversations_are_changes(run):
    a = run().says(LOOK, task="first", lane=1).says(REFUND, task="second", lane=2).end()
    b = run().says(LOOK, task="second", lane=1).says(REFUND, task="first", lane=2).end()
    assert len(summaries(a, b)) == 2


def test_a_retry_is_a_change_only_at_the_exact_level(run):
    b = run()
    b.http("POST", "http://model.test/v1/chat/completions", {"messages": []}, {"error": {"message": "busy"}}, 429)
    a, b = run().says(LOOK, "Done.", ids="c").end(), b.says(LOOK, "Done.", ids="c").end()
    assert compare(a, b, "decision").same
    assert [(change.a, change.b) for change in compare(a, b, "exact").changes] == [(None, 1)]


def test_a_long_conversation_with_one_more_turn(run):
    replies = [("look", {"id": n % 9}) for n in range(150)]
    a, b = run().says(*replies).end(), run().says(*replies[:120], STOCK, *replies[120:]).end()
    assert summaries(a, b) == ["now also calls check_stock"]


def test_structured_answers_are_data_but_for_their_prose(run):
    def answering(verdict, why):
        return run().says(json.dumps({"verdict": verdict, "why": PROSE.format(why)})).end()

    for level in ("decision", "outcome"):
        assert compare(answering("yes", "it"), answering("yes", "a refund"), level).same
        assert "another verdict" in summaries(answering("yes", "it"), answering("no", "it"), level)[0]
    queries = (json.dumps({"sql": f"SELECT name, total FROM orders ORDER BY total {way}"}) for way in ("ASC", "DESC"))
    assert summaries(*(run().says(query).end() for query in queries)) == ["answers with another sql"]


def test_a_tool_asked_for_in_text_is_a_decision(run):
    a, b = run().says("Action: refund 5"), run().says("Action: refund 50")
    a.tool("refund", amount=5), b.tool("refund", amount=50)
    assert summaries(a.end(), b.end()) == ["calls refund with another amount"]


@pytest.mark.parametrize(
    ("glob", "same"),
    [
        ("at", True),
        ("meta", True),
        ("send.meta", True),
        ("send.meta.at", True),
        ("*.meta.a?", True),
        ("other.meta", False),
        ("send.at", False),
        ("send", False),
        ("s*", False),
    ],
)
def test_volatile(run, glob, same):
    a, b = (run().says(("send", {"to": "x", "meta": [{"at": at}]})).end() for at in (1, 2))
    assert compare(a, b, "decision", (glob,)).same is same


def test_exact_ignores_timings_credentials_and_transport(run):
    def fetching(key, reply=1, language="en"):
        tape = run().says(LOOK, "Done.", ids="c")
        headers = [["Authorization", f"Bearer {key}"], ["User-Agent", key], ["Accept-Language", language]]
        tape.http("GET", "http://shop.test/stock", None, {"left": reply}, headers=headers)
        return tape.end()

    assert compare(fetching("one"), fetching("two"), "exact").same
    assert "body.left: 1 -> true" in compare(fetching("one"), fetching("one", True), "exact").first.message
    assert summaries(fetching("one"), fetching("one", language="fr"), "exact") == ["the http step has another request"]
    prompts = (run().says("Done.", system=system).end() for system in ("Be kind.", "Be curt."))
    assert "messages[0].content" in compare(*prompts, "exact").first.message


EFFECTS = [
    (True, "http", {"method": "POST", "url": "http://shop.test/", "headers": [], "body": b""}),
    (False, "http", {"method": "GET", "url": "http://shop.test/", "headers": [], "body": b""}),
    (True, "file", {"op": "write", "path": "a"}),
    (False, "file", {"op": "read", "path": "a"}),
    (True, "db", {"op": "execute", "sql": "with x as (select 1) update t set a = 1"}),
    (False, "db", {"op": "execute", "sql": "select replace(a, 'update', '') from t -- delete"}),
    (True, "db", {"op": "pipeline", "commands": [["GET", "a"], ["GETDEL", "a"]]}),
    (True, "db", {"op": "command", "commands": [["SORT", "a", "STORE", "b"]]}),
    (False, "db", {"op": "transaction", "commands": [["HGETALL", "set"], ["SORT", "store"], ["JSON.GET", "a"]]}),
    (True, "process", {"argv": ["git"]}),
]


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("wrote", "kind", "asked"), EFFECTS)
def test_outcome_counts_the_calls_that_wrote(run, wrote, kind, asked, recorded):
    def calling(call):
        tape = run()
        chat = tape.chat(call, "Done.")
        next(chat)
        tape.step(kind, "effect", asked, inside=tape.tool(call[0], **call[1]) if recorded else None)
        next(chat)
        return tape.end()

    assert summaries(calling(REFUND), calling(MORE), "outcome") == ["calls refund with another amount"] * wrote


def test_outcome_of_endings_and_free_text(run):
    def ending(text="Done.", **how):
        return run().says(LOOK, text).end(**how)

    assert compare(ending(), ending("Finished."), "outcome").same is None
    assert compare(ending(), run().says("Done.").end(), "outcome").same
    assert summaries(ending(), ending(code=3), "outcome") == ["exits with another status"]
    assert summaries(ending(), ending(code=1, raises="KeyError"), "outcome") == ["now raises KeyError"]
    assert compare(ending(code=1, raises="KeyError"), ending("I cannot.", code=1, raises="KeyError"), "outcome").same
    assert compare(ending(stdout='a\n{"n": 1}'), ending("No.", stdout='b\n{"n": 1}'), "outcome").same
    assert summaries(ending(stdout='{"n": 1}'), ending(stdout='{"n": 2}'), "outcome") == ["the result has another n"]


def test_outcome_of_imported_chats_says_what_it_assumes(run):
    def imported(*replies):
        return run(imported={"format": "messages"}).says(*replies).end()

    diff = compare(imported(LOOK, REFUND, "Done."), imported(STOCK, REFUND, "It is paid."), "outcome")
    assert diff.same
    assert any(note.endswith("assumed to: refund.") for note in diff.notes)


def test_an_mcp_tool_is_judged_by_its_name_and_not_by_its_posts(run):
    def calling(name, id):
        tape = run()
        asked = {"name": name, "arguments": {"id": id}}
        call = tape.step("tool", name, asked, ("result", {"content": [], "isError": False}))
        tape.http("POST", "http://mcp.test/", {"jsonrpc": "2.0", "method": "tools/call", "params": asked}, inside=call)
        return tape.end()

    assert compare(calling("get_order", 1), calling("get_order", 2), "outcome").same
    assert summaries(calling("refund", 1), calling("refund", 2), "outcome") == ["calls refund with another id"]


@pytest.mark.parametrize("level", LEVELS)
def test_an_incomplete_tape_is_never_the_same(run, level):
    whole, cut = run().says(LOOK, REFUND, "Done.", ids="c").end(), run().says(LOOK, ids="c").end(None)
    for a, b in ((whole, cut), (cut, whole), (cut, cut)):
        assert compare(a, b, level).same is None
        assert "incomplete" in str(compare(a, b, level))


def test_tapes_without_decisions(run):
    a, b = run(), run()
    a.http("GET", "http://shop.test/a"), b.http("GET", "http://shop.test/b")
    a, b = a.end(), b.end()
    assert compare(a, b, "decision").same is None
    assert "Neither tape holds a decision" in str(compare(a, a, "decision"))


@pytest.mark.parametrize("level", LEVELS)
def test_escape_codes_are_spelled_out(run, level):
    codes = "\x1b[2J\x9b\u202e\r"
    b = run(imported={}).says((codes, {codes: codes}), codes, system=codes, model=codes).end(1, raises=codes)
    diff = compare(run().says(LOOK, "Done.").end(), b, level)
    assert "\\x1b" in str(diff)
    assert not set(str(diff) + "".join(c.message + c.summary for c in diff.changes)) & set("\x1b\x9b\u202e\r")


def test_the_command(run, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    a, b = run().says(REFUND, "Done.").end().path, run().says(MORE, "It is paid.").end().path
    assert main(["diff", a, b, "--json"]) == 1
    shown = json.loads(capsys.readouterr().out)
    assert (shown["same"], shown["first"], len(shown["changes"])) == (False, {"a": 1, "b": 1}, 1)
    assert main(["diff", a, a]) == 0
    assert main(["diff", a, b, "--level", "outcome"]) == 1
    assert "It is unknown whether" in capsys.readouterr().out
    assert main(["diff", a, "missing.tape"]) == 2
    (tmp_path / "pyproject.toml").write_text('[tool.dejarun]\nvolatile = ["refund.amount"]')
    assert main(["diff", a, b]) == 0


def test_two_recordings_of_a_real_program(project):
    source = """
        import dejarun, os

        @dejarun.tool
        def save(text):
            with open("out.txt", "w") as file:
                file.write(text)

        save(os.environ["TEXT"])
    """
    tapes = []
    for text in ("one", "one", "two"):
        assert project.record(source, env={"TEXT": text}).code == 0
        tapes.append(dejarun.open(project.tape))
    assert all(compare(tapes[0], tapes[1], level).same for level in LEVELS)
    assert summaries(tapes[0], tapes[2], "outcome") == ["calls save with another text"]
    assert "the file step has another content" in summaries(tapes[0], tapes[2], "exact")


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("APPROVE", "DENY", False),
        ("needs human review", "all clear", False),
        ("Score: 7.", "Score: 8.", False),
        ("-3", "3", False),
        ("是", "否", False),
        ("DENY. " + PROSE.format("nothing"), "APPROVE. " + PROSE.format("tea"), False),
        ("**Yes.**", "yes", True),
        ("7.50", "7.5", True),
        (PROSE.format("tea"), PROSE.format("cake"), True),
        ("APPROVE", PROSE.format("cake"), None),
    ],
)
@pytest.mark.parametrize("level", ["decision", "outcome"])
def test_an_answer_that_is_the_decision_is_compared(tmp_path, old, new, same, level):
    def tape(answer):
        run = Run(tmp_path)
        turns = run.chat(("refund", {"id": 1}), answer)
        next(turns)
        run.http("POST", "http://shop.test/refunds", inside=run.tool("refund", id=1))
        next(turns)
        return run.end()

    assert compare(tape(old), tape(new), level).same is same


def test_free_text_alone_is_unknown(tmp_path):
    a, b = (Run(tmp_path).says(PROSE.format(what)).end() for what in ("tea", "cake"))
    assert compare(a, b, "decision").same is None and compare(a, a, "decision").same is True


@pytest.mark.parametrize("where", ["two calls", "within one call", "outside any call"])
def test_two_refunds_are_not_one(tmp_path, where):
    def tape(refunds):
        run = Run(tmp_path)
        call = run.tool("refund", id=1) if where == "within one call" else None
        for _ in range(refunds):
            call = run.tool("refund", id=1) if where == "two calls" else call
            run.http("POST", "http://shop.test/refunds", {"id": 1}, inside=call)
        return run.end(stdout="{}")

    diff = compare(tape(1), tape(2), "outcome")
    assert diff.same is False and "twice" in diff.first.message and compare(tape(2), tape(2), "outcome").same


@pytest.mark.parametrize("system", ["Be kind.", "Be curt."])
def test_a_call_that_the_code_added_is_not_blamed_on_the_model(run, system):
    def tape(extra, **how):
        made = run()
        turns = made.chat(LOOK, "Done.", **how)
        for _ in range(extra == "before"):
            made.tool("refund", id=1)
        next(turns), made.tool("look", id=1)
        for _ in range(extra == "after"):
            made.tool("refund", id=1)
        next(turns)
        return made.end()

    diff = compare(tape(None), tape("after", system=system), "decision")
    assert diff.cause == ["The model's reply was the same: the code made the difference."]
    assert summaries(tape(None), tape("before")) == ["now runs refund though no reply asks for it"]


def test_a_prompt_that_the_code_sends_again_is_not_blamed_on_the_model(run):
    diff = compare(run().says(LOOK, "Done.").end(), run().says(LOOK).says(LOOK, "Done.").end(), "decision")
    assert diff.same is False and "sampled" not in str(diff)


def test_an_outcome_is_unknown_where_something_was_not_captured(run):
    lossy = run().says(LOOK, "Done.")
    lossy.records.append(Fact("uncaptured", "1", {"site": None, "what": "SSH", "cure": ""}))
    assert compare(run().says(LOOK, "Done.").end(), lossy.end(), "outcome").same is None
