"""A first draft: plain classes with no repr, debugging prints, and a tool whose traceback goes to the model."""

import json
import logging
import sys
import traceback

from openai import OpenAI

logging.basicConfig(stream=sys.stdout, level="INFO", format="%(relativeCreated)d %(process)d %(thread)d %(message)s")


class Order:
    def __init__(self, number):
        self.number = number


def find_order(number):
    return Order(number)


def cancel_order(number):
    return find_order(number).cancel()


TOOLS = {tool.__name__: tool for tool in (find_order, cancel_order)}
parameters = {"type": "object", "properties": {"number": {"type": "integer"}}}
specs = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in TOOLS]
client = OpenAI()
print("using", client, TOOLS, file=sys.stderr)
messages = [{"role": "user", "content": "Cancel my order."}]
while (
    said := client.chat.completions.create(model="gpt-4o", messages=messages, tools=specs).choices[0].message
).tool_calls:
    messages.append(said)
    for call in said.tool_calls:
        try:
            result = str(TOOLS[call.function.name](**json.loads(call.function.arguments)))
        except Exception:
            result = traceback.format_exc()
        logging.info("called %s with %s", call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(said.content)
