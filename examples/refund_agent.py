"""Refunds an order, with two tools. Its bug is the subject of docs/tutorial.md."""

import json
import os

from openai import OpenAI


def lookup(order):
    return {"order": order, "item": "kettle", "price": "$24.99"}


def refund(amount):
    cents = round(float(amount) * 100)
    with open("refunds.txt", "a") as ledger:
        ledger.write(f"{cents}\n")
    return f"refunded {cents} cents"


def offer(name, field):
    parameters = {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


FUNCTIONS = {"lookup": lookup, "refund": refund}
TOOLS = [offer("lookup", "order"), offer("refund", "amount")]
client, model = OpenAI(), os.environ.get("MODEL", "gpt-5-mini")
messages = [{"role": "user", "content": "The kettle of order A-17 arrived broken. Please refund it."}]
while True:
    reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
print(reply.content)
