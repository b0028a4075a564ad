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
