"""Pydantic AI: one agent delegates to another from a tool, the answer is streamed, and the history is saved."""

import asyncio
import random
from pathlib import Path

from pydantic_ai import Agent, RunContext

writer = Agent("anthropic:claude-sonnet-4-5")
editor = Agent("openai-chat:gpt-4o")


@editor.tool
async def commission(context: RunContext, topic: str) -> str:
    """Have a piece written."""
    return (await writer.run(topic, usage=context.usage)).output


@editor.tool_plain
def budget(section: str) -> int:
    """How many words a section may have."""
    return random.randrange(100, 900)


async def main():
    async with editor.run_stream("Make today's issue.") as result:
        async for text in result.stream_text(debounce_by=0.002):
            print(text)
    Path("history.json").write_bytes(result.all_messages_json())
    print(result.all_messages_json().decode())


asyncio.run(main())
