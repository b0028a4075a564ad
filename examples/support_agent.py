"""A support agent for a small shop. It works with any server that speaks OpenAI's chat API.

    OPENAI_BASE_URL=http://127.0.0.1:8080/v1 MODEL=my-model python support_agent.py "My kettle came broken."

The model chooses an action, the agent carries it out by adding a line to a ledger, and the model writes the reply.
Nothing here knows about dejarun.
"""

import argparse
import json
import os
import uuid
from datetime import UTC, datetime
from pathlib import Path

from openai import OpenAI

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
ACTIONS = {
    "refund": "We have refunded the order.",
    "replace": "We are sending a replacement.",
    "escalate": "A colleague will call today.",
}
DECISION = {
    "type": "object",
    "properties": {"action": {"type": "string", "enum": list(ACTIONS)}, "urgent": {"type": "boolean"}},
    "required": ["action", "urgent"],
    "additionalProperties": False,
}


def decide(client: OpenAI, complaint: str) -> dict:
    reply = client.chat.completions.create(
        model=MODEL,
        messages=[
            {"role": "system", "content": f"You handle complaints for a shop. Choose one of: {', '.join(ACTIONS)}."},
            {"role": "user", "content": complaint},
        ],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "decision", "strict": True, "schema": DECISION},
        },
    )
    return json.loads(reply.choices[0].message.content)


def open_case(ledger: Path, decision: dict) -> dict:
    """The side effect: a real shop would move money or stock here."""
    case = {"id": uuid.uuid4().hex[:8], "opened": datetime.now(UTC).isoformat(timespec="seconds"), **decision}
    with ledger.open("a") as file:
        print(json.dumps(case), file=file)
    return case


def write_reply(client: OpenAI, complaint: str, case: dict) -> None:
    request = f'A customer wrote: "{complaint}"\nApologize in two sentences, and say: {ACTIONS[case["action"]]}'
    stream = client.chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": request}], max_completion_tokens=80, stream=True
    )
    for chunk in stream:
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Handle one complaint.")
    parser.add_argument("complaint", nargs="?", default="My kettle came with a cracked lid, and it leaks.")
    parser.add_argument("--ledger", type=Path, default=Path("ledger.jsonl"))
    args = parser.parse_args()

    client = OpenAI(api_key=os.environ.get("OPENAI_API_KEY", "local"))
    case = open_case(args.ledger, decide(client, args.complaint))
    print(f"Case {case['id']} at {case['opened']}: {case['action']}{' (urgent)' if case['urgent'] else ''}")
    write_reply(client, args.complaint, case)


if __name__ == "__main__":
    main()
