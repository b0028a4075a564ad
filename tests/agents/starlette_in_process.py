"""A chat service, driven by its own smoke test through Starlette's test client."""

import time
import uuid

from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient


def audit(request_id):
    with open("audit.log", "a") as log:
        print(time.time(), request_id, file=log)


async def chat(request):
    request_id, messages = str(uuid.uuid4()), await request.json()

    async def words():
        async with AsyncOpenAI() as client:
            async for chunk in await client.chat.completions.create(model="gpt-4o", messages=messages, stream=True):
                yield chunk.choices[0].delta.content or ""

    return StreamingResponse(words(), headers={"x-id": request_id}, background=BackgroundTask(audit, request_id))


with TestClient(Starlette(routes=[Route("/chat", chat, methods=["POST"])])) as browser:
    for text in ("Hello", "Goodbye"):
        response = browser.post("/chat", json=[{"role": "user", "content": text}])
        print(response.headers["x-id"], response.text, response.elapsed)
