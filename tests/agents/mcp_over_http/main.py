"""Starts an MCP server, and gives its tools to an OpenAI Agents agent over streamable HTTP."""

import asyncio
import subprocess
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def main(port):
    async with MCPServerStreamableHttp(
        {"url": f"http://127.0.0.1:{port}/mcp"}, client_session_timeout_seconds=60
    ) as mcp:
        agent = Agent("concierge", model=OpenAIChatCompletionsModel("gpt-4o", AsyncOpenAI()), mcp_servers=[mcp])
        result = Runner.run_streamed(agent, "Book me a room.")
        async for event in result.stream_events():
            if event.type == "run_item_stream_event":
                print(event.name, getattr(event.item, "output", ""))
        print(result.final_output)


with subprocess.Popen([sys.executable, "server.py"], stdout=subprocess.PIPE, text=True) as server:
    try:
        asyncio.run(main(int(server.stdout.readline())))
    finally:
        server.terminate()
