"""A refund desk: FastAPI, an OpenAI-compatible model, PostgreSQL and Redis. It knows nothing of dejarun.

It has a bug. A few orders have no payment on file, and the refund then crashes.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

import asyncpg
import redis.asyncio as redis
from fastapi import FastAPI
from openai import AsyncOpenAI
from pydantic import BaseModel

SCHEMA = """
create table if not exists orders (id int primary key, total numeric(8, 2), payment text);
create table if not exists refunds (id serial, customer text, order_id int, amount numeric(8, 2));
insert into orders select n, n * 1.25, case when n % 100 > 0 then 'card-' || n end from generate_series(1, 2000) n
on conflict do nothing;
"""
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS: Any = [{"type": "function", "function": {"name": "refund_policy", "parameters": ORDER}}]

model = AsyncOpenAI()
cache = redis.from_url(os.environ["REDIS_URL"], max_connections=200)
model_calls = asyncio.Semaphore(20)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=2, max_size=10) as app.state.pool:
        await app.state.pool.execute(SCHEMA)
        yield


app = FastAPI(lifespan=lifespan)


class Ticket(BaseModel):
    user: str
    order: int


async def refund_policy(order: int) -> str:
    return "Refund in full." if await cache.incr("refunds today") < 10_000 else "Offer a voucher."


async def ask(messages: list[Any]) -> Any:
    async with model_calls:
        reply = await model.chat.completions.create(model=os.getenv("MODEL", "small"), messages=messages, tools=TOOLS)
    return reply.choices[0].message


@app.post("/refunds")
async def refund(ticket: Ticket) -> dict[str, str | Decimal]:
    order, earlier = await asyncio.gather(
        app.state.pool.fetchrow("select total, payment from orders where id = $1", ticket.order),
        cache.incr(f"tickets of {ticket.user}"),
    )
    messages: list[Any] = [{"role": "user", "content": f"{ticket.user}, ticket {earlier}: refund {ticket.order}"}]
    while (message := await ask(messages)).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = await refund_policy(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    async with app.state.pool.acquire() as connection, connection.transaction():
        insert = "insert into refunds (customer, order_id, amount) values ($1, $2, $3)"
        await connection.execute(insert, ticket.user, ticket.order, order["total"])
        return {"reply": message.content, "amount": order["total"], "to": order["payment"].upper()}
