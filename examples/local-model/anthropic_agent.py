"""Sorts a complaint and answers it, on Anthropic's SDK. Nothing here knows about dejarun or any other provider."""

import json
import os

from anthropic import Anthropic

MODEL = os.environ.get("MODEL", "claude-haiku-4-5")
SYSTEM = "You handle complaints for a shop."
COMPLAINT = "My kettle came with a cracked lid, and it leaks."
DECISION = {
    "type": "object",
    "properties": {"action": {"type": "string", "enum": ["refund", "replace", "escalate"]}},
    "required": ["action"],
    "additionalProperties": False,
}

client = Anthropic()
messages = [{"role": "user", "content": f"{COMPLAINT} Choose an action."}]
format = {"type": "json_schema", "schema": DECISION}
reply = client.messages.create(
    model=MODEL, max_tokens=60, system=SYSTEM, messages=messages, output_config={"format": format}
)
try:
    print("Action:", json.loads(reply.content[0].text)["action"])
except ValueError:  # a local server may not enforce the schema in this format
    print("Action: none")

messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Apologize in one sentence."}]
with client.messages.stream(model=MODEL, max_tokens=40, system=SYSTEM, messages=messages) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()
