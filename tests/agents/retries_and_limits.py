"""Concurrent calls behind a rate limiter, with jittered retries from tenacity and backoff; aiofiles writes them."""

import asyncio
import os
import time

import aiofiles
import aiofiles.os
import aiohttp
import backoff
from aiolimiter import AsyncLimiter
from openai import AsyncOpenAI
from tenacity import retry, stop_after_delay, wait_random_exponential

FLAKY = f"{os.environ['WORLD_URL']}/flaky?fail=5"
limiter = AsyncLimiter(2, 0.05)


@backoff.on_exception(backoff.expo, aiohttp.ClientError, factor=0.01, on_backoff=lambda d: print("wait", d["wait"]))
async def fetch(session):
    async with limiter, session.get(FLAKY, raise_for_status=True) as response:
        return (await response.json())["value"]


@retry(wait=wait_random_exponential(0.01), stop=stop_after_delay(30), before_sleep=lambda s: print(s.idle_for))
async def confirm(session):
    async with session.post(FLAKY, raise_for_status=True) as response:
        return response.status


async def handle(n, session, client):
    value, _ = await asyncio.gather(fetch(session), confirm(session))
    async with limiter:
        reply = await client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": value}])
    async with aiofiles.open(f"out/{n}.tmp", "w") as file:
        await file.write(reply.choices[0].message.content)
    await aiofiles.os.rename(f"out/{n}.tmp", f"out/{n}.txt")
    print(n, value, time.monotonic())


async def main():
    await aiofiles.os.makedirs("out", exist_ok=True)
    async with aiohttp.ClientSession() as session, AsyncOpenAI() as client, asyncio.TaskGroup() as group:
        for n in range(5):
            group.create_task(handle(n, session, client))
    for name in await aiofiles.os.listdir("out"):
        async with aiofiles.open(f"out/{name}") as file:
            print(name, await file.read())


asyncio.run(main())
