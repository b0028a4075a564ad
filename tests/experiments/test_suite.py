"""`dejarun test`, on an agent that checks stock and then refunds."""

import json
import shlex
import shutil
import signal
import sys
import threading
from xml.etree import ElementTree

import pytest
from support.project import DEJARUN
from support.world import Reply

AGENT = """
import json, os, sys, urllib.request

PROMPT = "Be careful."

def post(url, data):
    return json.load(urllib.request.urlopen(url, json.dumps(data).encode()))

def check_stock(order):
    return {"left": 3}

def refund(order):
    return post(os.environ["WORLD_URL"] + "/refund", {"order": order})

tools = [{"type": "function", "function": {"name": name}} for name in ("check_stock", "refund")]
messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": sys.argv[1]}]
while True:
    asked = {"model": "good", "messages": messages, "tools": tools}
    message = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", asked)["choices"][0]["message"]
    if not message.get("tool_calls"):
        break
    call = message["tool_calls"][0]
    result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}]
print(result["receipt"])
"""
CHECKS = """
def ends_well(recorded, new):
    print("checking")
    return not new.outcome.failed

def always(recorded, new):
    return True

async def never(recorded, new):
    return False

def with_reason(recorded, new):
    return False, "why"

def raises(recorded, new):
    raise ValueError("no such field")
"""


class Shop:
    """The model `hasty`, and any under a hasty prompt, skips `check_stock`. `wild` refunds another order."""

    def __init__(self, project, world):
        self.project, self.calls, self.refunds, self.on_call = project, 0, 0, lambda: None
        world.route("/v1/chat/completions", self._model)
        world.route("/refund", self._refund)
        project.write("agent.py", AGENT)
        project.write("checks.py", CHECKS)
        (project.path / "tapes").mkdir()

    def _refund(self, request):
        self.refunds += 1
        return {"error": "declined"} if request.json()["order"] == "declined" else {"receipt": "R1"}

    def _model(self, request):
        self.calls += 1
        if reply := self.on_call():
            return reply
        asked = request.json()
        prompt, order = (message["content"] for message in asked["messages"][:2])
        names = ["check_stock", "refund"][asked["model"] == "hasty" or "hasty" in prompt :]
        message = {"role": "assistant", "content": "Done."}
        if left := names[sum(each["role"] == "tool" for each in asked["messages"]) :]:
            order = "other" if (asked["model"], left[0]) == ("wild", "refund") else order
            function = {"name": left[0], "arguments": json.dumps({"order": order})}
            message |= {"content": None, "tool_calls": [{"id": left[0], "type": "function", "function": function}]}
        usage = {"prompt_tokens": 90, "completion_tokens": 10}
        return {"model": asked["model"], "choices": [{"index": 0, "message": message}], "usage": usage}

    def record(self, order="A1", copies=1):
        result = self.project.record("agent.py", order)
        for n in range(copies):
            shutil.copy(self.project.tape, self.project.path / "tapes" / f"{order}-{n}.tape")
        self.calls = self.refunds = 0
        return result

    def edit(self, old, new):
        self.project.write("agent.py", AGENT.replace(old, new))

    def test(self, *flags):
        return self.project.dejarun("test", "tapes", *flags, env=self.project.live_env)

    def json(self, *flags):
        result = self.test("--json", *flags)
        found = json.loads(result.stdout)
        return result.code, [tape["verdict"] for tape in found["tapes"]], found


@pytest.fixture
def shop(project, world):
    return Shop(project, world)


def test_a_production_failure_becomes_a_check_that_fails_before_the_fix_and_passes_after(shop):
    assert "KeyError" in shop.record("declined").stderr
    assert shop.json()[:2] == (0, ["same"])  # the crash is reproduced
    assert shop.json("--check", "checks.py:ends_well")[:2] == (1, ["changed"])
    shop.edit('result["receipt"]', 'result.get("receipt", "The refund was declined.")')
    assert shop.json("--check", "checks.py:ends_well")[:2] == (0, ["same"])
    assert shop.json("--check", "checks.py:never")[:2] == (1, ["changed"])
    assert shop.json()[:2] == (1, ["changed"])
    assert shop.calls == shop.refunds == 0


@pytest.mark.slow
def test_a_run_that_leaves_the_tape_or_drifts_never_passes(shop):
    shop.record(copies=2)
    shop.edit("careful", "kind")
    code, verdicts, found = shop.json("--check", "checks.py:always")
    assert (code, verdicts) == (1, ["changed"] * 2)
    assert [("$.messages[0].content" in group["message"], len(group["tapes"])) for group in found["groups"]] == [(1, 2)]
    code, verdicts, found = shop.json("--loose")
    assert (code, verdicts, found["tapes"][0]["step"]) == (1, ["unknown"] * 2, 1)
    code, verdicts, found = shop.json("--model", "wild", "--check", "checks.py:always")
    assert (code, verdicts, shop.refunds) == (1, ["unknown"] * 2, 0)
    assert "refund" in found["groups"][0]["message"]


def test_changes_are_grouped_with_their_cost_and_an_example_that_opens(shop, project):
    shop.record("A1"), shop.record("B2")
    result = shop.test("--model", "hasty", "--junit", "out/junit.xml", "--markdown", "summary.md")
    assert result.code == 1 and result.stderr.startswith("dejarun: expect about 6 live model calls and 600 tokens")
    assert "2 tapes: now skips check_stock" in result.stdout and "tokens 300 → 200" in result.stdout
    assert "skips check_stock" in (project.path / "summary.md").read_text()
    assert len(ElementTree.parse(project.path / "out/junit.xml").findall(".//failure")) == 2
    (saved,) = project.path.glob(".dejarun/suites/*/results.json")
    (group,) = json.loads(saved.read_text())["groups"]
    assert "skips check_stock" in project.dejarun(*shlex.split(group["example"]["open"])[1:]).stdout
    assert shop.json("--model", "hasty", "--level", "outcome")[:2] == (0, ["same"] * 2)
    assert "holds no .tape" in project.dejarun("test").stderr  # the examples are no tapes of the store


def test_a_tool_without_a_schema_is_known_by_its_arguments(shop):
    shop.record()
    code, verdicts, _ = shop.json("--model", "wild", "--default", 'tool:refund={"receipt": "none"}')
    assert (code, verdicts, shop.refunds) == (1, ["changed"], 0)
    assert shop.json("--model", "wild", "--allow", "tool:refund", "--max-calls", "1")[1] == ["unknown"]
    assert (shop.calls, shop.refunds) == (3 + 1, 0)


def test_the_store_stands_for_its_recordings_and_not_for_forks(shop, project):
    project.dejarun("record", "--", sys.executable, "agent.py", "A1", env=project.live_env)
    assert project.dejarun("replay", "last", "--model", "wild", env=project.live_env).code == 123
    assert len(list(project.path.glob(".dejarun/*.tape"))) == 2
    result = project.dejarun("test", "--json")
    assert (result.code, len(json.loads(result.stdout)["tapes"])) == (0, 1)


def test_a_broken_tape_and_one_that_hangs_do_not_stop_the_rest(shop, project):
    shop.record("A1"), shop.record("hangs")
    project.write("tapes/0.tape", b"not a tape")
    shop.edit("PROMPT =", 'while sys.argv[1] == "hangs": pass\nPROMPT =')
    code, verdicts, found = shop.json("--timeout", "3", "--jobs", "2")
    assert (code, verdicts) == (2, ["error", "same", "error"]) and "3 s" in found["tapes"][2]["message"]


@pytest.mark.slow
def test_bad_input_is_trouble(shop):
    assert "holds no .tape" in shop.test().stderr
    shop.record()
    for flags, cause in [
        (("--check", "absent.py:f"), "no Python file"),
        (("--check", "checks.py:raises"), "no such field"),
        (("--check", "checks.py:with_reason"), "returned a tuple"),
        (("--set", "tool:absent=1"), "no tool 'absent'"),
        (("--junit", "tapes/A1-0.tape"), "would destroy"),
        (("--trials", "0"), "at least 1"),
    ]:
        result = shop.test(*flags)
        assert result.code == 2 and cause in result.stderr, flags
    shop.on_call = lambda: Reply({"error": {"message": "down"}}, 503)
    assert shop.json("--live", "model")[:2] == (2, ["error"])


def test_max_calls_is_obeyed_and_what_it_left_is_resumed(shop):
    shop.record()
    flags = ("--live", "model", "--trials", "3", "--jobs", "2")
    code, verdicts, found = shop.json(*flags, "--max-calls", "4")
    assert (code, verdicts, found["tapes"][0]["trials"], shop.calls) == (1, ["unknown"], 1, 4)
    assert shop.json(*flags)[:2] == (0, ["same"]) and shop.calls == 4 + 6
    shop.test("--live", "model", "--jobs", "2")  # it was over, so this is paid for anew
    assert shop.calls == 10 + 3


@pytest.mark.parametrize(("live", "edited", "calls"), [("model", False, 3), ("model", True, 6), ("all", False, 0)])
@pytest.mark.slow
def test_an_interrupted_suite_pays_once_for_each_run_and_repeats_no_side_effect(shop, project, live, edited, calls):
    shop.record(copies=2)
    flags = ("--live", live, "--jobs", "1")
    second_run, over = threading.Event(), threading.Event()

    def hold_the_second_run():
        if shop.calls == 4:
            second_run.set()
            over.wait(60)

    shop.on_call = hold_the_second_run
    process = project.start(*DEJARUN, "test", "tapes", *flags, env=project.live_env)
    assert second_run.wait(60)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    if edited:
        shop.edit("careful", "kind")
    verdicts = shop.json(*flags)[1]
    assert (verdicts, shop.calls - 4) == (["same", "error" if live == "all" else "same"], calls)
    over.set()


def test_a_baseline_tells_a_regression_from_chance(shop, project):
    shop.record(copies=5)
    code, _, found = shop.json("--model", "hasty", "--baseline")
    assert (code, found["baseline"]["before"], found["baseline"]["after"]) == (1, 1, 0)
    one = ("test", "tapes/A1-0.tape", "--model", "hasty", "--baseline", "--junit", "junit.xml")
    result = project.dejarun(*one, env=project.live_env)
    assert result.code == 1 and "Cannot tell" in result.stdout
    assert ElementTree.parse(project.path / "junit.xml").findall(".//failure")


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.slow
def test_the_baseline_of_an_edited_prompt_is_the_recorded_prompt(shop, project, in_place):
    shop.record()
    project.write("agent.py" if in_place else "new.py", AGENT.replace("careful", "hasty"))
    command = () if in_place else ("--", sys.executable, "new.py", "A1")
    paired = shop.json("--live", "model", "--baseline", *command)[2]["baseline"]
    assert (paired["before"], paired["after"]) == (1, 0)
