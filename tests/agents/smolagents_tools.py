"""smolagents: its own console log, with step timings, and tools that run in a thread pool."""

import os
from pathlib import Path

import requests
from smolagents import OpenAIServerModel, ToolCallingAgent, tool


@tool
def stock(sku: str) -> str:
    """Look up the stock of an item.

    Args:
        sku: The item's code.
    """
    return requests.get(f"{os.environ['WORLD_URL']}/echo", params={"sku": sku}, timeout=10).text


@tool
def shift_notes(topic: str) -> str:
    """Read the warehouse's notes.

    Args:
        topic: What to look for.
    """
    return (Path(os.environ["DATA_DIR"]) / "notes.txt").read_text()


model = OpenAIServerModel("gpt-4o", api_base=os.environ["OPENAI_BASE_URL"])
agent = ToolCallingAgent([stock, shift_notes], model, max_steps=2)
del agent.tools["final_answer"]
result = agent.run("Can we ship ten kettles today?", return_full_result=True)
print(result.output, result.timing.duration, result.token_usage)
