"""Works through a graph of sub-questions as each becomes ready, and hedges every call with a second one."""

import asyncio
import graphlib

from openai import AsyncOpenAI

NEEDS = {"report": {"costs", "risks"}, "costs": {"facts"}, "risks": {"facts", "law"}}


async def ask(client, topic, known):
    messages = [{"role": "user", "content": f"{topic}, given {known}"}]
    calls = [asyncio.create_task(client.chat.completions.create(model="gpt-4o", messages=messages)) for _ in range(2)]
    done, late = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    for call in late:
        call.cancel()
    return next(call for call in calls if call in done).result().choices[0].message.content


async def main():
    plan, known, finished = graphlib.TopologicalSorter(NEEDS), {}, asyncio.Queue()
    plan.prepare()

    async def work(topic):
        known[topic] = await ask(client, topic, dict(known))
        await finished.put(topic)

    async with AsyncOpenAI() as client, asyncio.timeout(60), asyncio.TaskGroup() as group:
        while plan.is_active():
            for topic in plan.get_ready():
                group.create_task(work(topic))
            plan.done(await finished.get())
    print(known)


asyncio.run(main())
