"""A shop's support agent on FastAPI and LangGraph, with a SQLite checkpointer, and a model that can play its part."""

import json
import re
import secrets
import sqlite3
import sys
from contextlib import closing

from support.world import words

SERVER = (sys.executable, "-m", "uvicorn", "shop.api:app", "--no-access-log", "--port", "{port}")
MODEL = "/v1/chat/completions"
FILES = {
    "shop/__init__.py": "",
    "shop/tools.py": '''
import os, sqlite3, urllib.request, uuid
from contextlib import closing
from datetime import datetime
from langchain_core.tools import tool

@tool
def find_order(order: int) -> dict:
    """Look an order up."""
    with closing(sqlite3.connect("shop.db")) as db:
        db.row_factory = sqlite3.Row
        row = db.execute("select id, item, price, status from orders where id = ?", (order,)).fetchone()
    return dict(row)

@tool
def refund(order: int, amount: int) -> dict:
    """Pay an amount back."""
    receipt = uuid.uuid4().hex
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("insert into refunds values (?, ?, ?, ?)", (receipt, order, amount, datetime.now().isoformat()))
    urllib.request.urlopen(os.environ["WORLD_URL"] + "/payments", f"{receipt} {amount}".encode()).close()
    return {"receipt": receipt}

TOOLS = [find_order, refund]
''',
    "shop/agent.py": """
import sqlite3
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from shop.tools import TOOLS

PROMPT = "You are the shop's support agent."
model = ChatOpenAI(model="m").bind_tools(TOOLS)

def think(state):
    return {"messages": [model.invoke([("system", PROMPT), *state["messages"]])]}

builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(TOOLS))
builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
graph = builder.compile(SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False)))

def answer(conversation, text):
    config = {"configurable": {"thread_id": conversation}}
    graph.invoke({"messages": [("user", text)]}, config)
    messages = graph.get_state(config).values["messages"]
    return {"reply": messages[-1].content, "messages": len(messages)}
""",
    "shop/api.py": """
from fastapi import FastAPI
from pydantic import BaseModel
from shop.agent import answer

app = FastAPI()

class Message(BaseModel):
    user: str
    text: str

@app.post("/chat")
def chat(message: Message):
    return answer(message.user, message.text)
""",
}


def open_shop(project, world):
    """Write the service's code and a database of 100 orders, and serve the model. Returns a list of the payments."""
    for name, source in FILES.items():
        project.write(name, source)
    with closing(sqlite3.connect(project.path / "shop.db")) as db, db:
        db.execute("create table orders (id integer primary key, item, price, status, carrier)")
        db.execute("create table refunds (receipt, order_id, amount, at)")
        db.executemany("insert into orders values (?, 'kettle', ?, 'sent', 'post')", ((n, 10 + n) for n in range(100)))
    payments = []
    world.route("/payments")(lambda request: payments.append(request.body) or {})
    world.route(MODEL)(lambda request: reply(next_call(request.json()["messages"])))
    return payments


def next_call(messages):
    """The tool that a good agent would call now, and its arguments. None if it is time to answer."""
    asked = [message["content"] for message in messages if message["role"] == "user"]
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    orders, prices = re.findall(r"\d+", " ".join(asked)), {each.get("id"): each.get("price") for each in results}
    for order in map(int, orders):
        if order not in prices:
            return "find_order", {"order": order}
    if "refund" in asked[-1] and not any("receipt" in each for each in results):
        return "refund", {"order": order, "amount": prices[order]}  # the last that was named
    return None


def reply(call, text=""):
    """A completion that says the text, and makes the call if there is one. Its ids and other words are random."""
    message = {"role": "assistant", "content": text + "".join(words())}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        message["tool_calls"] = [{"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "object": "chat.completion", "created": 1, "model": "m"}
    return head | {"choices": [choice], "usage": {"prompt_tokens": 90, "completion_tokens": 9, "total_tokens": 99}}
