"""Moving code to another module is no difference, and an edit that comes with a move is still seen."""

import pytest
from support.plain_model import edit

MODELS = """
import dataclasses, enum

class Level(enum.Enum):
    GOLD = 1

@dataclasses.dataclass
class Order:
    number: int
    level: Level

class Declined(Exception):
    pass
"""
TOOLS = """
import asyncio, random, threading, time, uuid
import dejarun, models
from models import Declined, Order

FEE = 2
lock, arrivals = threading.Lock(), []

def fee(order):
    return order.number * FEE

@dejarun.boundary
def upgrade(order):
    if order.number < 0:
        raise Declined("no")
    return Order(fee(order) + random.randrange(10**9), models.Level.GOLD)

def stamp():
    return f"{uuid.uuid4()} {time.time()}"

def arrive(name):
    for _ in range(5):
        with lock:
            arrivals.append(name)
        time.sleep(random.random() / 200)

async def wait(name):
    await asyncio.sleep(random.random() / 50)
    arrivals.append(name)
"""
AGENT = """
import asyncio, threading
import tools
from models import Declined, Level, Order

async def both():
    await asyncio.gather(*(tools.wait(n) for n in range(6)))

def work(name):
    tools.arrive(name)

for _ in range(2):
    print("first", tools.stamp())
    print("second", tools.stamp())
order = tools.upgrade(Order(3, Level.GOLD))
print(order, type(order) is Order)
try:
    tools.upgrade(Order(-1, Level.GOLD))
except Declined:
    print("declined")
threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
asyncio.run(both())
print(tools.arrivals)
"""


@pytest.fixture
def moved(project):
    """Records three modules, and makes a package of them. Returns what the recording printed."""
    project.write("models.py", MODELS)
    project.write("tools.py", TOOLS)
    recorded = project.record(AGENT)
    assert recorded.code == 0, recorded.stderr
    for name in ("models.py", "tools.py", "agent.py"):
        (project.path / name).unlink()

    def renamed(text):
        text = text.replace("from models import", "from shop.types import").replace("models.", "types.")
        text = text.replace("import dejarun, models", "import dejarun\nfrom shop import types")
        return text.replace("import tools", "from shop import actions").replace("tools.", "actions.")

    fees = "FEE = 2\n", "def fee(order):\n    return order.number * FEE\n"
    actions = renamed(TOOLS).replace(fees[0], "from . import prices\n").replace(fees[1], "")
    definitions, _, script = renamed(AGENT).partition("for _ in range(2):")
    body = f"for _ in range(2):{script}".replace("\n", "\n    ")
    project.write("shop/__init__.py", "")
    project.write("shop/types.py", MODELS)
    project.write("shop/prices.py", "".join(fees))
    project.write("shop/actions.py", actions.replace("fee(order)", "prices.fee(order)"))
    project.write("shop/cli.py", f"{definitions}def main():\n    {body}")
    project.write("agent.py", "from shop.cli import main\nmain()\n")
    return recorded.stdout


def test_a_move_changes_no_value_order_class_or_digest(project, moved):
    copy = project.outside / "copy.tape"
    replayed = project.replay("-o", copy)
    assert (replayed.report["verdict"], replayed.stdout) == ("reproduced", moved), replayed.stderr

    edit(project, "shop/prices.py", "FEE = 2", "FEE = 3")
    for tape in (project.tape, copy):
        project.tape = tape
        [drift] = project.replay().report["drift"]
        assert drift["untried"] and drift["summary"].endswith("does not run it: FEE in shop/prices.py")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shop/actions.py", "prices.fee(order) +", "prices.fee(order) -"),
        ("shop/actions.py", "from . import prices", "from . import cheap as prices"),
        ("shop/actions.py", "asyncio, random,", "asyncio, secrets as random,"),
        ("shop/types.py", "GOLD = 1", "GOLD = 2"),
    ],
)
def test_an_edit_that_comes_with_a_move_is_seen(project, moved, file, old, new):
    project.write("shop/cheap.py", "FEE = 1\ndef fee(order):\n    return order.number * FEE\n")
    edit(project, file, old, new)
    report = project.replay().report
    assert report["divergence"] or any(each["untried"] for each in report["drift"])


def test_a_boundary_of_the_same_name_in_another_module_is_another_call(project):
    for name in ("card", "bank"):
        project.write(f"{name}.py", "import dejarun\n@dejarun.boundary\ndef pay():\n    return __name__\n")
    assert project.record("from card import pay\nprint(pay())").code == 0
    edit(project, "agent.py", "card", "bank")
    assert project.replay().report["verdict"] == "diverged"


def test_a_job_of_a_process_pool_may_move(project):
    project.write("jobs.py", "def square(n):\n    return n * n\n")
    source = "import concurrent.futures as f, jobs\nif __name__ == '__main__':\n  with f.ProcessPoolExecutor(1) as p:\n"
    assert project.record(f"{source}    print(p.submit(jobs.square, 3).result())").stdout == "9\n"
    (project.path / "jobs.py").rename(project.path / "work.py")
    project.write("agent.py", (project.path / "agent.py").read_text().replace("jobs", "work"))
    assert project.replay().report["verdict"] == "reproduced"
    edit(project, "work.py", "n * n", "n + n")
    assert project.replay().report["drift"][0]["untried"]
