"""An edit that a replay does not exercise is never "same", and one beside it does no harm."""

import json

import pytest
from support.plain_model import completion, edit, serve

import dejarun

RATES = "RATE = 2\nOTHER = 5\ndef rounded(x):\n    return round(x, 1)\n"
AGENT = '''
import sqlite3, dejarun, rates
from rates import rounded

class Shelf:
    def __init__(self, name):
        self.name, self.calls = name, 0
    def size(self):
        return len(self.name)
    def unused(self):
        return 10
    @dejarun.boundary
    def count(self):
        self.calls += 1
        return self.size()

@dejarun.boundary
def charge(amount):
    """Charge it."""
    return rounded(amount * rates.RATE)

def half(x):
    return x / 4

db, shelf = sqlite3.connect(":memory:"), Shelf("users")
db.create_function("half", 1, half)
print(charge(10), shelf.count(), shelf.count(), db.execute("select half(8)").fetchall())
'''


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("agent.py", "amount *", "amount /", "the boundary agent:charge was edited"),
        ("rates.py", "RATE = 2", "RATE = 3", "RATE in rates.py"),
        ("rates.py", "x, 1", "x, 0", "rounded in rates.py"),
        ("agent.py", "len(self.name)", "1", "Shelf.size in agent.py"),
        ("agent.py", "x / 4", "x / 2", "the SQL function half was edited"),
        ("agent.py", "users", "orders", "is called on another object"),
    ],
)
def test_an_edit_that_is_not_run_is_unknown(project, file, old, new, said):
    project.write("rates.py", RATES)
    assert project.record(AGENT).code == 0
    edit(project, file, old, new)
    [result] = json.loads(project.dejarun("test", project.tape, "--json").stdout)["tapes"]
    assert result["verdict"] == "unknown" and said in result["message"]


PARTS = """
import dataclasses
class Base:
    FEE = 1
    def tax(self): return 2
class Rates:
    def lookup(self): return 3
    def unused(self): return 4
@dataclasses.dataclass
class Order:
    def total(self): return 5
"""
TILL = """
import dejarun, parts
class Till(parts.Base):
    def __init__(self):
        self.rates = parts.Rates()
    @dejarun.boundary
    def charge(self, orders):
        return self.FEE + super().tax() + self.rates.lookup() + sum(order.total() for order in orders)
print(Till().charge([parts.Order()]))
"""


def test_the_methods_of_what_a_boundary_is_given_count_as_its_code(project):
    project.write("parts.py", PARTS)
    assert project.record(TILL).code == 0
    edit(project, "parts.py", "return 4", "return 40")
    assert project.replay().report["verdict"] == "reproduced"
    for old in ("FEE = 1", "return 2", "return 3", "return 5"):
        edit(project, "parts.py", old, f"{old}0")
    [drift] = project.replay().report["drift"]
    assert all(name in drift["message"] for name in ("Base.FEE", "Base.tax", "Rates.lookup", "Order.total"))


LATER = """
import dejarun
class Card:
    def fee(self): return 1
class Cash:
    def fee(self): return 2
    def __len__(self): return 3
@dejarun.boundary
def charge(ways):
    return ways[-1].fee()
charge([Card()]), charge([Card()] * 60 + [Cash()])
"""


def test_the_classes_of_later_calls_count_and_no_check_passes_for_them(project):
    project.write("checks.py", "def fine(recorded, new):\n    return True\n")
    assert project.record(LATER).code == 0
    project.write("agent.py", LATER + "print('more')")
    assert project.dejarun("test", project.tape, "--check", "checks.py:fine").code == 0
    project.write("agent.py", LATER.replace("return 2", "return 20").replace("return 3", "return 30"))
    [result] = json.loads(project.dejarun("test", project.tape, "--check", "checks.py:fine", "--json").stdout)["tapes"]
    assert result["verdict"] == "unknown" and "Cash.fee" in result["message"] and "Cash.__len__" in result["message"]


def test_no_check_passes_for_an_edited_tool_whose_result_stands_in(project):
    project.write("checks.py", "def fine(recorded, new):\n    return True\n")
    source = "import dejarun, os\n@dejarun.tool\ndef pay():\n    os.fork() or os._exit(0)\n    return 1\npay()\n"
    project.record(source)
    for new, code in ((source + "print('more')", 0), (source.replace("return 1", "return 2"), 1)):
        project.write("agent.py", new)
        assert project.dejarun("test", project.tape, "--check", "checks.py:fine").code == code
    assert project.dejarun("test", project.tape, "--check", "checks.py:fine", "--set", "tool:pay=3").code == 0


@pytest.mark.frameworks
def test_a_fork_does_not_pass_for_an_edit_to_what_native_code_writes(project):
    source = "import duckdb\ndef save():\n    duckdb.sql(\"copy (select 1) to 'out.csv'\")\n"
    project.write("store.py", source)
    project.record("import store\nstore.save()")
    edit(project, "agent.py", "save()", "save()  # a comment")
    assert project.replay("--allow", "model").report["drift"] == []
    edit(project, "store.py", "select 1", "select 2")
    assert "store.py has changed" in project.replay("--allow", "model").stderr


def test_an_older_tape_notices_a_changed_prompt_beside_the_project(project):
    for name in ("system.txt", "notes.txt"):
        (project.outside / name).write_text("Be kind.")
    for command in ("init -q", "add outside"):
        assert project.run("git", *command.split(), cwd="..").code == 0
    job = """
        def run():
            open("../outside/system.txt").read(), open("../outside/notes.txt").read()
            with open("../outside/notes.txt", "w") as file: file.write("new")
    """
    project.write("job.py", job)
    project.python("""
        import dejarun, job
        from dejarun._session import lifecycle
        from dejarun._engine import run
        lifecycle.RULES = run.RULES = 1
        with dejarun.record("a.tape"):
            job.run()
    """)
    replay = "import dejarun, job\nwith dejarun.replay('a.tape') as run:\n    job.run()\nprint(run.report['drift'])"
    assert project.python(replay).stdout == "[]\n"
    (project.outside / "system.txt").write_text("Be brief.")
    assert "../outside/system.txt has changed" in project.python(replay).stdout


def test_edits_beside_it_are_reproduced(project):
    project.write("rates.py", RATES)
    project.record(AGENT)
    edit(project, "rates.py", "OTHER = 5", "OTHER = 6")
    edit(project, "agent.py", "return 10", "return 11")
    edit(project, "agent.py", '"""Charge it."""', '"""Take the money."""  # at once')
    replayed = project.replay()
    assert replayed.report["verdict"] == "reproduced", replayed.stderr


@pytest.mark.slow
def test_a_tracked_prompt_elsewhere_in_the_repository_is_code(project, world):
    asked = serve(project, world, lambda _: completion("Hello."))
    (project.outside / "system.txt").write_text("Be kind.")
    (project.outside / "state.txt").write_text("old")
    for command in ("init -q", "add outside/system.txt"):
        assert project.run("git", *command.split(), cwd="..").code == 0
    project.record("import net\nnet.chat(open('../outside/system.txt').read() + open('../outside/state.txt').read())")
    (project.outside / "state.txt").write_text("new")
    assert project.replay().report["verdict"] == "reproduced"

    (project.outside / "system.txt").write_text("Be brief.")
    replayed = project.replay()
    assert replayed.code == 123 and "Changed since the recording: ../outside/system.txt" in replayed.stderr
    assert project.replay("--allow", "model", env=project.live_env).code == 0
    assert asked[-1]["messages"][0]["content"] == "Be brief.old"


@pytest.mark.parametrize("call", ["refund(**given)", "if name == 'refund': net.post('/echo', given)"])
def test_a_call_that_the_code_declines_is_no_step(project, world, call):
    serve(project, world, lambda _: completion(refund={"cents": 900}))
    function = "def refund(cents):\n    return 'paid'\n" * call.startswith("refund")
    project.record(
        f"import json, net\n{function}for call in net.chat('Hi.', 'refund')['tool_calls']:\n"
        f"    name, given = call['function']['name'], json.loads(call['function']['arguments'])\n    {call}\n"
    )
    project.write("checks.py", "def none(recorded, new):\n    return all(s.name != 'refund' for s in new.steps)\n")
    assert project.dejarun("test", project.tape, "--check", "checks.py:none").code == 1
    edit(project, "agent.py", f"    {call}", f"    if given['cents'] > 100: continue\n    {call}")
    assert project.dejarun("test", project.tape, "--check", "checks.py:none").code == 0


BRANCHES = """
import net
messages, owed = [{"role": "user", "content": "Hi."}], []
while (reply := net.chat(messages, "add", "refund"))["tool_calls"]:
    messages.append(reply)
    for call in reply["tool_calls"]:
        if call["function"]["name"] == "add":
            result = "3"
        else:
            net.post("/echo", {}); result = "paid"
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
for each in owed:
    net.post("/echo", each)
"""


@pytest.mark.parametrize(
    ("branch", "ran"),
    [
        ('result = "not allowed"', ["add"]),
        ('owed.append({}); result = "queued"', ["add", "refund"]),
        ('net.post("/random", {}); result = "sent"', ["add", "refund"]),
        ('result = "paid"', ["add", "refund"]),
    ],
)
def test_a_branch_that_is_declined_in_mid_run_is_no_step_of_a_fork(project, world, branch, ran):
    replies = {1: completion(add={}), 3: completion(refund={"cents": 900}), 5: completion("Done.")}
    serve(project, world, lambda body: replies[len(body["messages"])])
    project.record(BRANCHES)
    edit(project, "agent.py", 'net.post("/echo", {}); result = "paid"', branch)
    edit(project, "agent.py", '"3"', '"three"')
    forked = project.replay("--allow", "model", "--allow", "http:127.0.0.1", "-o", "a.tape", env=project.live_env)
    assert forked.code == 0, forked.stderr
    assert [step.name for step in dejarun.open(project.path / "a.tape").steps if step.kind == "tool"] == ran
    changes = dejarun.diff(project.tape, project.path / "a.tape").changes
    assert [each.summary for each in changes] == ["no longer runs refund when the model asks for it"] * (ran == ["add"])
    assert all(each.writes for each in changes)


def test_a_call_that_is_only_asked_for_never_claims_to_have_run(project, world):
    replies = {1: completion(refund={"cents": 900}), 3: completion("Done.")}
    serve(project, world, lambda body: replies[len(body["messages"])])
    project.record(BRANCHES)
    paid = project.tape.rename(project.path / "paid.tape")
    project.record(BRANCHES.replace('net.post("/echo", {}); result = "paid"', 'result = "not allowed"'))
    assert [(step["name"], step["ran"]) for step in project.show()["steps"] if "ran" in step] == [("refund", None)]
    assert "not known to have run" in project.dejarun("show", project.tape).stdout
    assert dejarun.diff(paid, project.tape).first.summary == "no longer runs refund when the model asks for it"

    edit(project, "agent.py", "not allowed", "noted")
    tested = project.dejarun("test", project.tape, "--allow", "model", "--json", env=project.live_env)
    [result] = json.loads(tested.stdout)["tapes"]
    assert result["verdict"] == "unknown" and "may have declined it" in result["message"]
