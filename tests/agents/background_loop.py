"""A synchronous front over an event loop on a thread of its own, which streams tokens back through a queue."""

import asyncio
import atexit
import queue
import threading
import time

from anthropic import AsyncAnthropic

loop, client = asyncio.new_event_loop(), AsyncAnthropic()
threading.Thread(target=loop.run_forever, daemon=True).start()
atexit.register(lambda: asyncio.run_coroutine_threadsafe(client.close(), loop).result())


async def speak(topic, tokens):
    messages = [{"role": "user", "content": topic}]
    async with client.messages.stream(model="claude", max_tokens=99, messages=messages) as stream:
        async for text in stream.text_stream:
            tokens.put((topic, text))
    tokens.put(None)


tokens, started = queue.SimpleQueue(), time.perf_counter()
jobs = [asyncio.run_coroutine_threadsafe(speak(topic, tokens), loop) for topic in ("tides", "moss")]
for _ in jobs:
    for token in iter(tokens.get, None):
        print(token, f"{time.perf_counter() - started:.4f}")
print([job.result() for job in jobs])
