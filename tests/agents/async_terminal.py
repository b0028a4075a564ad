"""An asyncio chat that reads the terminal on a thread, shows a spinner, and cancels the slower of two providers."""

import asyncio
import contextlib
import itertools

import aiosqlite
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI


async def spin():
    for mark in itertools.cycle("|/-\\"):
        print(mark, end="\r", flush=True)
        await asyncio.sleep(0.005)


async def gpt(messages):
    return (await AsyncOpenAI().chat.completions.create(model="gpt-4o", messages=messages)).choices[0].message.content


async def claude(messages):
    return (await AsyncAnthropic().messages.create(model="claude", max_tokens=50, messages=messages)).content[0].text


async def main():
    async with aiosqlite.connect("chat.db") as db:
        await db.execute("create table if not exists turns (at default current_timestamp, question, answer)")
        with contextlib.suppress(EOFError):
            while line := await asyncio.to_thread(input, "> "):
                spinner = asyncio.create_task(spin())
                racers = [asyncio.create_task(ask([{"role": "user", "content": line}])) for ask in (gpt, claude)]
                done, pending = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
                for task in (spinner, *pending):
                    task.cancel()
                await db.execute("insert into turns (question, answer) values (?, ?)", (line, done.pop().result()))
                await db.commit()
        print(await db.execute_fetchall("select * from turns"))


asyncio.run(main())
