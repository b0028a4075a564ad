"""The tapes of a checkpointed LangGraph service are kept green through a year of its changes.

Each fork imports LangGraph anew, which takes seconds. So by default two of the 30 tapes follow every change, and the
others catch up with the first four in one update. With EVERY_TAPE=1 all of them follow every change.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import graph_shop
from support.plain_model import edit
from support.project import DEJARUN
from support.service import Service

import dejarun

pytestmark = pytest.mark.frameworks

# Each is at least a minor release behind the lock file. This checkpointer has no column `task_path`.
OLDER = [
    "langchain-core==1.8.5",
    "langchain-openai==1.7.4",
    "langgraph==1.2.25",
    "langgraph-checkpoint==4.3.2",
    "langgraph-checkpoint-sqlite==3.0.3",
    "langgraph-prebuilt==1.1.3",
]
EVERY = ["tapes"]
FEW = ["tapes/01.tape", "tapes/02.tape"]  # a second turn that refunds, and a first that looks up and refunds
NEW_TOOL = '''
@tool
def opening_hours() -> str:
    """When the shop is open."""
    return "9 to 5"

TOOLS = [opening_hours, '''


@pytest.fixture
def older_libraries(tmp_path):
    folder = tmp_path / "older" / "site-packages"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--compile-bytecode"]
    done = subprocess.run([*install, "--no-deps", "--target", folder, *OLDER], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"uv cannot install the older releases of LangGraph: {done.stderr.strip()}")
    return folder


class Team:
    """Keeps a service's tapes, and does only what the output of `dejarun test` advises."""

    def __init__(self, project, world):
        self.project, self.tools = project, "shop/tools.py"
        self.some = EVERY if os.environ.get("EVERY_TAPE") else FEW
        self._world, self._payments = world, graph_shop.open_shop(project, world)

    def record(self):
        service = Service(self.project, graph_shop.SERVER, each="shop.api:app")
        folder = self.project.path / "tapes"
        folder.mkdir()
        for n in range(10):
            turns = [("a", f"Where is order {n}?"), ("a", "Please refund it."), ("b", f"Please refund order {n + 50}.")]
            for user, text in turns:
                assert service.post("/chat", user=f"{user}{n}", text=text)[0] == 200, service.log
        service.stop()
        tapes = sorted(
            (self.project.path / ".dejarun").glob("*.tape"), key=lambda path: dejarun.open(path).header["started"]
        )
        for n, path in enumerate(tapes):
            shutil.move(path, folder / f"{n:02}.tape")
        assert (len(tapes), len(self._payments)) == (30, 20)

    def _state(self, pattern):
        return {path: path.read_bytes() for path in self.project.path.glob(pattern)}

    def test(self, *words, code):
        """The output of `dejarun test`, which must write to no database, pay nothing, and call only what it may."""
        before, hits = (self._state("*.db*"), len(self._payments)), self._world.hits
        process = self.project.start(*DEJARUN, "test", *words, env=self.project.live_env, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=600)[0].decode()
        print("$ dejarun test", *words, f"\n{output}")
        assert process.returncode == code, output
        assert (self._state("*.db*"), len(self._payments)) == before
        assert "--allow" in words or self._world.hits == hits
        return output

    def is_green(self, tapes):
        output = self.test(*tapes, code=0)
        assert f": {30 if tapes == EVERY else len(tapes)} same" in output
        self._catches_a_regression()
        return output

    def follows_the_advice(self, says, flags, tapes=None, code=1):
        """The few tapes are red, and the first command that is advised, with these flags, turns `tapes` green."""
        output = self.test(*FEW, code=code)
        assert says in output
        advised = re.search(r"^  dejarun test (.*)", output, re.MULTILINE)
        assert advised and shlex.split(advised[1]) == [*FEW, *flags]
        self._catches_a_regression(*flags)
        self.test(*tapes or self.some, *flags, code=0)  # which replays each new tape strictly
        self.is_green(self.some)

    def _catches_a_regression(self, *flags):
        right, wrong, tapes = "(receipt, order, amount,", "(receipt, order, amount * 100,", self._state(FEW[0])
        edit(self.project, self.tools, right, wrong)
        assert "leaves the tape at db insert into refunds" in self.test(FEW[0], *flags, code=1)
        assert self._state(FEW[0]) == tapes
        edit(self.project, self.tools, wrong, right)

    def move(self, old, new):
        (self.project.path / old).rename(self.project.write(new, ""))


def test_thirty_tapes_last_through_edits_refactoring_and_upgrades(project, world, older_libraries):
    project.env["PYTHONPATH"] = older_libraries
    team = Team(project, world)
    team.record()
    asks_the_model = ["--update", "--allow", "model"]

    edit(project, "shop/agent.py", "the shop's support agent", "a friendly agent of the shop")
    team.follows_the_advice("in $.messages[0].content", asks_the_model)

    edit(project, team.tools, "TOOLS = [", NEW_TOOL)
    team.follows_the_advice("$.tools[0]   recorded (absent)", asks_the_model)

    edit(project, team.tools, '{"receipt": receipt}', '{"receipt": receipt, "days": 3}')
    team.follows_the_advice("tool refund gives a new field: days", asks_the_model)

    edit(project, team.tools, "price, status from", "price, status, carrier from")
    team.follows_the_advice("has gained a column", [*asks_the_model, "--allow", "db:read"], EVERY)
    last_prompt = str(dejarun.open(project.path / "tapes/29.tape").decisions[-1].step.messages)
    assert all(word in last_prompt for word in ("friendly", "days", "carrier"))

    team.move(team.tools, "shop/support/actions.py")
    team.move("shop/agent.py", "shop/support/graph.py")
    team.tools = "shop/support/actions.py"
    project.write("shop/support/__init__.py", "")
    edit(project, "shop/support/graph.py", "shop.tools", "shop.support.actions")
    edit(project, "shop/api.py", "shop.agent", "shop.support.graph")
    team.is_green(EVERY)

    team.move("shop/api.py", "shop/web.py")
    edit(project, "shop/web.py", "app", "service")
    team.follows_the_advice("seems to have moved", ["--update", "--entry", "shop.web:service"], EVERY, code=2)

    del project.env["PYTHONPATH"]
    assert "On 30 tapes, an upgraded library's own bookkeeping differs" in team.is_green(EVERY)


def test_a_resumed_interrupt_lasts_through_the_upgrade(project, older_libraries):
    source = """
        import sqlite3, sys
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import StateGraph
        from langgraph.types import Command, interrupt

        builder = StateGraph(dict).add_node("ask", lambda state: {"approved": interrupt("Refund?")})
        saver = SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False))
        graph, config = builder.set_entry_point("ask").compile(saver), {"configurable": {"thread_id": "a"}}
        print([each.value for each in graph.get_state(config).interrupts])
        print(graph.invoke(Command(resume=sys.argv[1]) if sys.argv[1:] else {}, config))
        """
    older = {"PYTHONPATH": older_libraries}
    assert project.python(source, env=older).code == 0
    recorded = project.record(source, "yes", env=older)
    assert recorded.stdout == "['Refund?']\n{'approved': 'yes'}\n", recorded.stderr

    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert replayed.report["other_bookkeeping"] and replayed.report["drift"] == []
