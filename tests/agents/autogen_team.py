"""AutoGen: two agents take turns on its message-passing runtime, and the team's state is saved."""

import asyncio
import json
import random
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from autogen_ext.models.openai import OpenAIChatCompletionClient


def quote(item: str) -> float:
    """The price of an item."""
    return round(random.uniform(5, 50), 2)


async def delivery_days(city: str) -> int:
    """How long delivery takes."""
    await asyncio.sleep(random.random() / 50)
    return random.randint(1, 9)


async def main():
    client = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06")
    buyer = AssistantAgent("buyer", client, tools=[quote, delivery_days])
    critic = AssistantAgent("critic", client, model_client_stream=True)
    team = RoundRobinGroupChat([buyer, critic], termination_condition=MaxMessageTermination(4))
    await Console(team.run_stream(task="Buy a kettle."), output_stats=True)
    Path("team.json").write_text(json.dumps(await team.save_state(), default=str))
    await client.close()


asyncio.run(main())
