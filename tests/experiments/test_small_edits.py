"""Seeded small edits to agents. Each that changes a real run's requests or effects must keep `test` from passing."""

import ast
import copy
import random
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
from support.plain_model import completion, serve

from dejarun._experiments.suite import jobs
from dejarun._experiments.suite.trial import Runner

pytestmark = pytest.mark.slow
EDITS_OF_EACH = 51

AGENTS = {
    "tools": """
        import json, os, sqlite3, net
        LIMIT, NOTE = 500, "paid"
        db = sqlite3.connect(os.environ["OUT"] + "/db")
        db.execute("create table refunds(id, cents, note)")
        def lookup(id):
            order = net.post("/shop/orders", {"id": id, "fields": ["total", "state"]})
            return {"total": order["size"] * 10, "late": order["size"] > 30}
        def refund(id, cents):
            if cents > LIMIT:
                net.post("/shop/escalations", {"id": id, "over": cents - LIMIT})
                cents = LIMIT
            net.post("/shop/refunds", {"id": id, "cents": cents, "currency": "EUR"})
            db.execute("insert into refunds values (?, ?, ?)", (id, cents + 1, NOTE))
            db.commit()
            return "refunded " + str(cents // 100)
        messages = [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "Order 7 is late."}]
        for turn in range(3):
            reply = net.chat(messages, "lookup", "refund", model="large")
            messages.append(reply)
            for call in reply["tool_calls"]:
                result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        net.post("/shop/mail", {"to": "ann", "turns": len(messages) - 2})
    """,
    "boundaries": """
        import os, dejarun, net
        FEE, REGION = 3, "north"
        def gross(cents):
            return cents * 2 + FEE
        def audit(what, level):
            net.post("/shop/audit", {"what": what, "level": level + 1, "region": REGION})
        class Ledger:
            def __init__(self, name, scale):
                self.name = name
                self.scale = scale * 10
            def line(self, cents):
                return self.name + ":" + str(cents * self.scale) + ";"
            @dejarun.boundary
            def add(self, cents):
                with open(os.environ["OUT"] + "/ledger", "a") as file:
                    file.write(self.line(cents - 1))
                audit("added", 2)
        @dejarun.boundary
        def charge(customer, cents):
            if cents > 50:
                audit("large", 4)
            return net.post("/shop/charges", {"who": customer + "@shop", "cents": gross(cents), "try": 1})["size"]
        sales, returns = Ledger("sales", 2), Ledger("returns", 5)
        for customer, cents in [("ann", 40), ("bob", 70)]:
            size = charge(customer, cents + 5)
            sales.add(size * 3)
        returns.add(9)
        net.chat("Say thanks to " + str(2) + " customers.", model="small")
    """,
    "files": """
        import csv, json, os, shutil, sqlite3, subprocess, net
        os.chdir(os.environ["OUT"])
        def bonus(score):
            return score * 3 + 1 if score > 4 else score - 2
        db = sqlite3.connect("db")
        db.create_function("bonus", 1, bonus)
        db.execute("create table scores(name, score)")
        db.executemany("insert into scores values (?, bonus(?))", [("ann", 3), ("bob", 5), ("cy", 8)])
        db.commit()
        rows = db.execute("select name, score from scores where score > ?", (1,)).fetchall()
        os.mkdir("reports")
        with open("reports/top.csv", "w") as file:
            csv.writer(file).writerows([("name", "score")] + rows[:1])
        shutil.copy("reports/top.csv", "latest.csv")
        with open("summary.json", "w") as file:
            json.dump({"count": len(rows) + 10, "title": "Top", "final": True}, file, indent=2)
        with open("history.txt", "a") as file:
            file.write("ran " + str(7 * 6))
        os.rename("history.txt", "kept.txt")
        subprocess.run(["touch", "done", "stamp" + str(1)])
        net.chat("Praise " + rows[0][0] + " in " + str(20) + " words.", model="mid")
    """,
    "concurrent": """
        import asyncio, os, net
        from concurrent.futures import ThreadPoolExecutor
        TOPICS, WORDS, TONE = ["tea", "rye", "oak"], 30, "dry"
        def draft(topic, rank):
            prompt = "Write " + str(WORDS * rank) + " words on " + topic
            return net.chat([{"role": "system", "content": TONE}, {"role": "user", "content": prompt}])["content"]
        async def publish(topic, text):
            body = {"title": topic + "!", "length": len(text) - 1, "public": len(topic) > 2, "tags": ["new", 5]}
            await asyncio.to_thread(net.post, "/shop/posts", body)
        async def main(texts):
            await asyncio.gather(*(publish(topic, text) for topic, text in zip(TOPICS[:2], texts)))
            await publish("index", "all " * 4)
        with ThreadPoolExecutor(3) as pool:
            texts = list(pool.map(draft, TOPICS, [1, 2, 3 + 1]))
        asyncio.run(main(texts))
        if len(texts) == 3 and WORDS < 31:
            net.post("/shop/counters", {"name": "drafts", "by": len(texts) * 2, "reset": False})
        with open(os.environ["OUT"] + "/log.txt", "w") as file:
            file.write("topics: " + "+".join(TOPICS[1:]))
    """,
}
OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.FloorDiv: ast.Mult, ast.And: ast.Or}
OTHER_COMPARISON = {ast.Gt: ast.LtE, ast.Lt: ast.GtE, ast.Eq: ast.NotEq}


def edits_of(node):
    """Functions that each make one small edit to such a node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield lambda each: setattr(each, "value", not each.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | str):
        yield lambda each: setattr(each, "value", each.value + (1 if isinstance(each.value, int) else "s"))
    elif type(getattr(node, "op", None)) in OTHER_OPERATOR:
        yield lambda each: setattr(each, "op", OTHER_OPERATOR[type(each.op)]())
    elif isinstance(node, ast.Compare):
        yield lambda each: setattr(each, "ops", [OTHER_COMPARISON[type(each.ops[0])]()])
    elif isinstance(node, ast.Expr):
        yield lambda each: setattr(each, "value", ast.Constant(None))
        yield lambda each: setattr(each, "value", ast.Tuple([each.value, each.value], ast.Load()))


def edited_sources(source, seed):
    tree = ast.parse(source)
    choices = [(at, change) for at, node in enumerate(ast.walk(tree)) for change in edits_of(node)]
    random.Random(seed).shuffle(choices)
    for at, change in choices:
        edited = copy.deepcopy(tree)
        change(list(ast.walk(edited))[at])
        yield ast.unparse(edited)


def model(body):
    results = sum(message.get("role") == "tool" for message in body["messages"])
    if not body["tools"] or results > 1:
        return completion("Here you are, with our thanks.")
    return completion(refund={"id": 7, "cents": 640}) if results else completion(lookup={"id": 7})


def contents(path):
    if path.name == "db":
        with closing(sqlite3.connect(path)) as db:
            return list(db.iterdump())
    return path.read_bytes() if path.is_file() else None


@pytest.mark.parametrize("name", AGENTS)
def test_no_edit_that_changes_a_real_run_is_green(project, world, monkeypatch, name):
    serve(project, world, model)
    for path in ("orders", "escalations", "refunds", "mail", "audit", "charges", "posts", "counters"):
        world.route(f"/shop/{path}")(lambda request: {"size": len(request.body)})
    project.live_env["OUT"] = project.outside

    def real_run():
        """What the program sent, and what it left on the disk."""
        shutil.rmtree(project.outside)
        project.outside.mkdir()
        before = len(world.requests)
        project.python("agent.py")
        sent = sorted((request.path, request.body) for request in world.requests[before:])
        return sent, {path: contents(path) for path in project.outside.rglob("*")}

    def verdict():
        with Runner() as runner:
            return jobs.execute(jobs.Job(0, str(project.tape), [sys.executable, "agent.py"], {}), runner).verdict

    source = ast.unparse(ast.parse(project.write("agent.py", AGENTS[name]).read_text()))
    assert project.record(source).code == 0
    original = real_run()
    monkeypatch.chdir(project.path)
    project.write("agent.py", f"{source}\nUNUSED = 1")
    assert real_run() == original and verdict().name == "same"

    tried, green = 0, []
    for edited in edited_sources(source, seed=14):
        project.write("agent.py", edited)
        if real_run() != original:
            if verdict().name not in ("changed", "unknown"):
                green += set(edited.splitlines()) - set(source.splitlines())
            if (tried := tried + 1) == EDITS_OF_EACH:
                break
    assert (tried, green) == (EDITS_OF_EACH, [])
