"""litellm with its cache, a cost callback, and Anthropic's tools in OpenAI's shape."""

import json
import os
import secrets
import sqlite3

import litellm

litellm.cache = litellm.Cache(type="local")
litellm.success_callback = [lambda call, *_: costs.append(call["response_cost"])]
costs, db = [], sqlite3.connect(os.path.join(os.environ["DATA_DIR"], "coupons.db"))
db.execute("create table coupons (code, customer)")
parameters = {"type": "object", "properties": {"customer": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "issue_coupon", "parameters": parameters}}]


def issue_coupon(customer):
    with db:
        return db.execute(
            "insert into coupons values (?, ?) returning code", (secrets.token_urlsafe(6), customer)
        ).fetchone()[0]


def complete(messages):
    return litellm.completion("anthropic/claude-sonnet-4-5", messages, tools=tools, api_base=os.environ["WORLD_URL"])


for _ in range(2):
    messages = [{"role": "user", "content": "Say sorry with a coupon."}]
    while (reply := complete(messages)).choices[0].message.tool_calls:
        messages.append(reply.choices[0].message.model_dump())
        for call in reply.choices[0].message.tool_calls:
            code = issue_coupon(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": code})
            print(call.id, code)
    print(reply.id, reply.created, reply.choices[0].message.content)
