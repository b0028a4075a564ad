"""Plants a wrong decision in a run of `graph_shop`, and asks `dejarun blame` for it.

At one step the model misquotes a price. It believes that from then on, so the refund that it makes later is wrong.
"""

import json
import random

import dejarun
from support import graph_shop
from support.project import DEJARUN
from support.service import Service

MISQUOTE, WRONG_AMOUNT = "That one cost 999. ", 999
CHECK = """
def pays_the_price(recorded, new):
    paid = [call["arguments"] for step in new.decisions for call in step.tool_calls if call["name"] == "refund"]
    return len(paid) == 1 and paid[0]["amount"] == 10 + paid[0]["order"]
"""
TALK = "import sys\nfrom shop.agent import answer\nfor text in sys.argv[1:]:\n    print(answer('c', text))\n"

# The same service with no framework, and with a table of its own for the history. It starts much sooner.
LIGHT = {
    "shop/tools.py": graph_shop.FILES["shop/tools.py"].replace("from langchain_core.tools", "from dejarun"),
    "shop/agent.py": """
import json, os, sqlite3, urllib.request
from shop import tools

db = sqlite3.connect("history.db", isolation_level=None)
db.execute("create table if not exists history (id integer primary key, conversation, message)")

def load(conversation):
    rows = db.execute("select message from history where conversation = ? order by id", (conversation,)).fetchall()
    return [json.loads(message) for message, in rows]

def answer(conversation, text):
    def add(message):
        messages.append(message)
        db.execute("insert into history (conversation, message) values (?, ?)", (conversation, json.dumps(message)))

    messages = load(conversation)
    add({"role": "user", "content": text})
    while messages[-1]["role"] != "assistant":
        body = json.dumps({"model": "m", "messages": messages}).encode()
        with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as response:
            add(json.load(response)["choices"][0]["message"])
        for call in messages[-1].get("tool_calls", ()):
            result = getattr(tools, call["function"]["name"])(**json.loads(call["function"]["arguments"]))
            add({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return {"reply": messages[-1]["content"], "messages": len(load(conversation))}
""",
    "shop/api.py": """
import json
from shop.agent import answer

async def app(scope, receive, send):
    if scope["type"] == "http":
        message = json.loads((await receive())["body"])
        body = json.dumps(answer(message["user"], message["text"])).encode()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})
""",
}


def _record_a_request(project, orders):
    service = Service(project, graph_shop.SERVER, each="shop.api:app")
    assert service.post("/chat", text=f"Look at the orders {orders}, and refund the last.")[0] == 200, service.log
    service.stop()
    return next((project.path / ".dejarun").glob("*.tape"))


def _record_two_turns(project, orders):
    project.write("talk.py", TALK)
    recorded = project.record("talk.py", f"Where are the orders {orders}?", "Please refund the last.")
    assert recorded.code == 0, recorded.stderr
    return project.tape


# How each is recorded. A step is planted among the look-ups or in the reply after them: the refund, or a turn's end.
SCENARIOS = {"a service's request": _record_a_request, "a two-turn conversation": _record_two_turns}


def blame(project, world, scenario, seed, *, trials, slips, most_orders=3, is_light=False):
    """Returns the planted step, and the JSON of `blame`. `slips` is how often that step goes wrong again when live."""
    graph_shop.open_shop(project, world)
    for name, source in LIGHT.items() if is_light else ():
        project.write(name, source)
    rng, chance = random.Random(f"{scenario} {seed}"), 1.0
    orders = rng.sample(range(100), rng.randint(1, most_orders))
    planted = rng.randint(0, len(orders))

    @world.route(graph_shop.MODEL)
    def _(request):
        messages = request.json()["messages"]
        said, call = (
            [each["content"] for each in messages if each["role"] == "assistant"],
            graph_shop.next_call(messages),
        )
        text = MISQUOTE * (len(said) == planted and rng.random() < chance)
        if call and call[0] == "refund" and MISQUOTE in "".join([*said, text]):
            call[1]["amount"] = WRONG_AMOUNT
        return graph_shop.reply(call, text)

    tape = SCENARIOS[scenario](project, orders)
    chance = slips
    project.write("checks.py", CHECK)
    flags = ["--check", "checks.py:pays_the_price", "--default", 'tool:refund={"receipt": "r"}', "--trials", trials]
    process = project.start(*DEJARUN, "blame", tape, *flags, "--json", env=project.live_env)
    output, said = process.communicate(timeout=600)
    assert output, said.decode()
    return dejarun.open(tape).decisions[planted].step.n, json.loads(output)
